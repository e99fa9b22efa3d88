"""Finds a tensor's bytes in a `torch.save` archive from its first few kilobytes.

That lets an item which has no block table be read in pieces, like one that has.
"""

import collections
import functools
import io
import math
import pickle
import struct
import zipfile
import zlib
from typing import Any, NamedTuple

import torch

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.envelope import DTYPES, LOCAL_HEADER, LOCAL_SIGNATURE, row_major_strides
from dcp_ext.format.pickles import check_pickle
from dcp_ext.torch_compat import storage_class_dtype

HEAD_SIZE = 2048
DESCRIPTOR = struct.Struct("<4sI")  # signature and CRC of the record before it

_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_HAS_DESCRIPTOR = 0x08
_CRC_POLYNOMIAL = 0xEDB88320


class Layout(NamedTuple):
    """How a dense tensor lies in memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None  # dimensions from slowest to fastest, unless row-major

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def find_tensor(head: bytes) -> tuple[Layout, int] | None:
    """The layout of an archive's tensor and the offset of its bytes.

    None if it is not one dense little-endian tensor; only `torch.load` can read those.
    """
    records: dict[bytes, bytes] = {}
    position = 0
    while head.startswith(LOCAL_SIGNATURE, position) and position + LOCAL_HEADER.size <= len(head):
        _, _, flags, method, _, _, crc, size, _, name_size, extra_size = LOCAL_HEADER.unpack_from(
            head, position
        )
        name_at = position + LOCAL_HEADER.size
        name = head[name_at : name_at + name_size].partition(b"/")[2]
        start = name_at + name_size + extra_size
        if method or start > len(head):
            return None
        if name == b"data/0":
            little_endian = records.get(b"byteorder", b"little") == b"little"
            layout = _layout(records.get(b"data.pkl", b"")) if little_endian else None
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
    if power < 32:
        return 1 << 31 - power
    return _multiply(_x_to_the(power // 2), _x_to_the(power - power // 2))


@functools.lru_cache(maxsize=1024)
def _layout(tensor_pickle: bytes) -> Layout | None:
    try:
        check_pickle(tensor_pickle)
        layout = _LayoutUnpickler(io.BytesIO(tensor_pickle)).load()
    except Exception:
        return None
    return layout if isinstance(layout, Layout) else None


def _describe(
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
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return functools.partial(_describe)
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if name == "UntypedStorage":
            return torch.uint8
        return DTYPES[name] if name in DTYPES else storage_class_dtype(name)

    def persistent_load(self, pid: Any) -> tuple[torch.dtype, int]:
        _, dtype, _, _, count = pid
        return dtype, count
