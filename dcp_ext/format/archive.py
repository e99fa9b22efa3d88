"""A tensor as a `torch.save` archive, which is how stock stores every item.

The writer puts a zip envelope round a tensor's raw bytes. The reader finds those bytes in any such
archive from its first few kilobytes, so an item without a block table can be read in parts too.
"""

import collections
import functools
import io
import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from dcp_ext.compat.internals import storage_class_dtype
from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.pickles import check_pickle
from dcp_ext.tensors.views import DTYPE_NAMES, DTYPES, Layout

_LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
LOCAL_SIGNATURE = b"PK\x03\x04"
_CENTRAL_HEADER = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_END64_LOCATOR = struct.Struct("<4sIQI")

_ZIP_VERSION = 45
_IN_ZIP64_FIELD = 0xFFFFFFFF
_ZIP64_FROM = 1 << 31
_ALIGNMENT = 64

HEAD_SIZE = 2048
DESCRIPTOR = struct.Struct("<4sI")  # signature and CRC of the record before it

_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_HAS_DESCRIPTOR = 0x08
_CRC_POLYNOMIAL = 0xEDB88320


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
    padding = -(len(head) + _LOCAL_HEADER.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    head += _local_header(fields, name, extra)
    return head, _tail(directory, len(records) + 1, len(head) + size, zip64)


def _local_header(fields: tuple[int, ...], name: bytes, extra: bytes) -> bytes:
    header = _LOCAL_HEADER.pack(LOCAL_SIGNATURE, _ZIP_VERSION, 0, 0, 0, 0, *fields, len(extra))
    return header + name + extra


def _central_header(fields: tuple[int, ...], offset: int, name: bytes, extra: bytes) -> bytes:
    header = _CENTRAL_HEADER.pack(
        b"PK\x01\x02", 0, _ZIP_VERSION, 0, 0, 0, 0, *fields, len(extra), 0, 0, 0, 0, offset
    )
    return header + name + extra


def _tail(directory: bytes, entries: int, offset: int, zip64: bool) -> bytes:
    """The central directory and the zip's end records, padded with a comment."""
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


def find_tensor(head: bytes) -> tuple[Layout, int] | None:
    """Returns the layout of an archive's tensor and the offset of its bytes, from its first bytes.

    Returns None unless it is one dense little-endian tensor. Only `torch.load` reads the others.
    """
    records: dict[bytes, bytes] = {}
    position = 0
    while head.startswith(LOCAL_SIGNATURE, position) and position + _LOCAL_HEADER.size <= len(head):
        fields = _LOCAL_HEADER.unpack_from(head, position)
        _, _, flags, method, _, _, crc, size, _, name_size, extra_size = fields
        name_at = position + _LOCAL_HEADER.size
        name = head[name_at : name_at + name_size].partition(b"/")[2]
        start = name_at + name_size + extra_size
        if method or start > len(head):
            return None
        if name == b"data/0":
            little_endian = records.get(b"byteorder", b"little") == b"little"
            layout = _layout_of_pickle(records.get(b"data.pkl", b"")) if little_endian else None
            return (layout, start) if layout else None
        end = head.find(_DESCRIPTOR_SIGNATURE, start) if flags & _HAS_DESCRIPTOR else start + size
        if not 0 <= end <= len(head) - DESCRIPTOR.size:
            return None
        records[name] = head[start:end]
        check_crc(zlib.crc32(records[name]), head[end:], crc)
        position = head.find(LOCAL_SIGNATURE, end)
    return None


def check_crc(computed: int, following: bytes, declared: int = 0) -> None:
    """Checks a record's CRC against the descriptor, if any, in the bytes `following` it."""
    if len(following) < DESCRIPTOR.size:
        raise CorruptCheckpointError("the archive is cut short")
    signature, crc = DESCRIPTOR.unpack_from(following)
    if signature == _DESCRIPTOR_SIGNATURE:
        declared = crc
    elif signature not in (LOCAL_SIGNATURE, b"PK\x01\x02"):
        raise CorruptCheckpointError("a record of the archive does not end where it should")
    if declared not in (0, computed):  # 0: torch was told to write no CRCs
        raise CorruptCheckpointError("the archive fails its CRC")


def check_crcs(content: bytes) -> None:
    """Checks every record of a whole `torch.save` archive. A planner may store other bytes."""
    if not content.startswith(LOCAL_SIGNATURE):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for record in archive.infolist():
            if record.file_size > 64 * len(content):  # torch itself compresses nothing
                raise CorruptCheckpointError("a record of the archive declares an impossible size")
            if record.CRC:
                archive.read(record)


def append_crc(crc: int, next_crc: int, next_size: int) -> int:
    """The CRC-32 of two buffers joined, so that threads can each take a part of a record."""
    return _multiply(crc, _x_to_the(8 * next_size)) ^ next_crc


def _multiply(left: int, right: int) -> int:
    """Product modulo the CRC polynomial, in which bit 31 is the constant term."""
    product = 0
    for bit in range(31, -1, -1):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_CRC_POLYNOMIAL if right & 1 else 0)
    return product


@functools.lru_cache(maxsize=1024)
def _x_to_the(power: int) -> int:
    """x**power modulo the CRC polynomial. Multiplying a CRC by it appends `power` zero bits."""
    if power < 32:
        return 1 << 31 - power
    return _multiply(_x_to_the(power // 2), _x_to_the(power - power // 2))


@functools.lru_cache(maxsize=1024)
def _layout_of_pickle(tensor_pickle: bytes) -> Layout | None:
    try:
        check_pickle(tensor_pickle)
        layout = _LayoutUnpickler(io.BytesIO(tensor_pickle)).load()
    except Exception:
        return None
    return layout if isinstance(layout, Layout) else None


def _layout_of_call(
    storage: tuple[torch.dtype, int],
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    hooks: object,
    dtype: torch.dtype | None = None,
) -> Layout | None:
    """Stands in for torch's `_rebuild_tensor_v2` and `_v3`."""
    storage_dtype, count = storage
    shape = tuple(torch.Size(shape))
    order = tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    expected = row_major_strides([shape[dim] for dim in order])
    dense = all(shape[dim] == 1 or strides[dim] == expected[at] for at, dim in enumerate(order))
    layout = Layout(dtype or storage_dtype, shape, None if order == tuple(sorted(order)) else order)
    fills_storage = offset == 0 and 0 < layout.size == count * storage_dtype.itemsize
    return layout if dense and fills_storage and min(shape, default=1) > 0 else None


class _LayoutUnpickler(pickle.Unpickler):
    """Reads an archive's `data.pkl` as a `Layout`, without building the tensor."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return functools.partial(_layout_of_call)
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if name == "UntypedStorage":
            return torch.uint8
        return DTYPES[name] if name in DTYPES else storage_class_dtype(name)

    def persistent_load(self, pid: Any) -> tuple[torch.dtype, int]:
        _, dtype, _, _, count = pid
        return dtype, count
