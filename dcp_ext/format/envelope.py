"""The zip envelope that makes a tensor's raw bytes a stream which `torch.load` accepts."""

import functools
import math
import pickle
import struct
import zlib
from collections.abc import Sequence

import torch

LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
LOCAL_SIGNATURE = b"PK\x03\x04"
_CENTRAL_HEADER = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_END64_LOCATOR = struct.Struct("<4sIQI")

_ZIP_VERSION = 45
_IN_ZIP64_FIELD = 0xFFFFFFFF
_ZIP64_FROM = 1 << 31
_ALIGNMENT = 64

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def envelope(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """The bytes before and after a tensor's row-major data.

    Both are padded, so that the data of items which follow each other starts on a cache line.
    The data's CRC is 0, as with torch's `set_crc32_options(False)`; the block table covers it.
    """
    size = math.prod(shape) * dtype.itemsize
    zip64 = size >= _ZIP64_FROM
    head, directory = b"", b""
    records = {
        b"a/data.pkl": _tensor_pickle(dtype, shape, size),
        b"a/byteorder": b"little",
        b"a/version": b"3\n",
    }
    for name, content in records.items():
        fields = (zlib.crc32(content), len(content), len(content), len(name))
        directory += _central_header(fields, len(head), name, b"")
        head += _local_header(fields, name, b"") + content

    name = b"a/data/0"
    short_size = _IN_ZIP64_FIELD if zip64 else size
    fields = (0, short_size, short_size, len(name))
    extra = struct.pack("<HHQQ", 1, 16, size, size) if zip64 else b""
    directory += _central_header(fields, len(head), name, extra)
    padding = -(len(head) + LOCAL_HEADER.size + len(name) + len(extra) + 4) % _ALIGNMENT
    head += _local_header(
        fields, name, extra + struct.pack("<2sH", b"FB", padding) + bytes(padding)
    )
    return head, _tail(directory, len(records) + 1, len(head) + size, zip64)


def _local_header(fields: tuple[int, ...], name: bytes, extra: bytes) -> bytes:
    header = LOCAL_HEADER.pack(LOCAL_SIGNATURE, _ZIP_VERSION, 0, 0, 0, 0, *fields, len(extra))
    return header + name + extra


def _central_header(fields: tuple[int, ...], offset: int, name: bytes, extra: bytes) -> bytes:
    header = _CENTRAL_HEADER.pack(
        b"PK\x01\x02", 0, _ZIP_VERSION, 0, 0, 0, 0, *fields, len(extra), 0, 0, 0, 0, offset
    )
    return header + name + extra


def _tail(directory: bytes, entries: int, offset: int, zip64: bool) -> bytes:
    tail = directory
    totals = (entries, entries, len(directory))
    if zip64:
        tail += _END64.pack(b"PK\x06\x06", _END64.size - 12, 0, _ZIP_VERSION, 0, 0, *totals, offset)
        tail += _END64_LOCATOR.pack(b"PK\x06\x07", 0, offset + len(directory), 1)
    comment = bytes(-(offset + len(tail) + _END.size) % _ALIGNMENT)
    short_offset = _IN_ZIP64_FIELD if zip64 else offset
    return tail + _END.pack(b"PK\x05\x06", 0, 0, *totals, short_offset, len(comment)) + comment


def _tensor_pickle(dtype: torch.dtype, shape: tuple[int, ...], size: int) -> bytes:
    """The call with which `torch.save` rebuilds a tensor from the archive's record `data/0`."""
    storage = _tuple(
        _text("storage"),
        _global("torch.storage", "UntypedStorage"),
        _text("0"),
        _text("cpu"),
        _integer(size),
    )
    arguments = _tuple(
        storage + pickle.BINPERSID,
        _integer(0),
        _tuple(*map(_integer, shape)),
        _tuple(*map(_integer, row_major_strides(shape))),
        pickle.NEWFALSE,
        _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
        _global("torch", DTYPE_NAMES[dtype]),
    )
    call = _global("torch._utils", "_rebuild_tensor_v3") + arguments + pickle.REDUCE
    return pickle.PROTO + b"\x02" + call + pickle.STOP


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*members: bytes) -> bytes:
    return pickle.MARK + b"".join(members) + pickle.TUPLE


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def _integer(value: int) -> bytes:
    size = value.bit_length() // 8 + 1
    return pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little")
