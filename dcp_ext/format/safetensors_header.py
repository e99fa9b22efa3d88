"""The header of a safetensors file.

The library writes only from tensors that are all in memory, and reads only local files. So the
header is built and checked here. Ours has checksums in a note that other readers ignore; see
docs/format.md.
"""

import math
import struct
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch

from dcp_ext.errors import CorruptCheckpointError, UnsupportedFormatError
from dcp_ext.format.blocks import Count, RawFile
from dcp_ext.tensors.buffers import BLOCK_SIZE, checksum_of
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.tensors.views import Layout

LENGTH = struct.Struct("<Q")
LARGEST_HEADER = 100_000_000  # the library's limit

_NOTES = "__metadata__"
_FORMAT_NOTE = {"format": "pt"}  # by which transformers knows torch's layout
_CHECKSUMS, _SAVE = "dcp_ext_checksums", "dcp_ext_save"
_ESCAPE = "dcp_ext_tie:"  # before a tied key that would be taken for another note
# A program that rewrites the file may keep the note and change the tensors. It drops the space.
_SIGNATURE = f'"{_CHECKSUMS}" :"'.encode()
_DIGITS = 16  # of a checksum

_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_PACKING = {torch.float4_e2m1fn_x2: 2}  # The header counts fp4's values, and torch their pairs.


class _Entry(msgspec.Struct):
    """One tensor, as the header's JSON has it."""

    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class SafetensorsHeader(NamedTuple):
    """What a file's header says. Only our own files have checksums and an id."""

    tensors: dict[str, tuple[TensorStub, int]]  # each with its offset in the file
    ties: dict[str, str]  # from a key that was left out to the one that may hold its tensor
    file: RawFile
    digest: int  # of the header
    save_id: str | None  # the same in all files of one export


def block_count(size: int) -> int:
    return math.ceil(size / BLOCK_SIZE)


def can_hold(key: str, value: object) -> bool:
    """Whether a safetensors file can store `value` under `key`."""
    if not isinstance(value, TensorStub) or value.dtype not in _NAMES or key == _NOTES:
        return False
    return bool(value.shape) or value.dtype not in _PACKING


def encode_header(
    tensors: Mapping[str, TensorStub],
    ties: Mapping[str, str],
    checksums: Sequence[int],
    save_id: str | None = None,
) -> bytes:
    """Returns the header for data in the order of `tensors`. Ties are noted as by `save_model`.

    Its length does not depend on the values of `checksums`.
    """
    note = "".join(f"{each:016x}" for each in (0, *checksums))
    of_save = {_SAVE: save_id} if save_id else {}
    of_ties = {_note_of_tie(key): kept for key, kept in ties.items()}
    entries: dict[str, object] = {_NOTES: {_CHECKSUMS: note, **of_save, **of_ties, **_FORMAT_NOTE}}
    offset = 0
    for key, tensor in tensors.items():
        name, packing = _NAMES[tensor.dtype], _PACKING.get(tensor.dtype, 1)
        shape = (*tensor.shape[:-1], *(size * packing for size in tensor.shape[-1:]))
        entries[key] = _Entry(name, shape, (offset, offset + tensor.size))
        offset += tensor.size
    text = msgspec.json.encode(entries).replace(_SIGNATURE.replace(b" ", b""), _SIGNATURE, 1)
    text += b" " * (-len(text) % LENGTH.size)
    if len(text) > LARGEST_HEADER:
        raise ValueError("There are too many keys for one safetensors file. Use smaller shards.")
    return LENGTH.pack(len(text)) + _sealed(text)


def _note_of_tie(key: str) -> str:
    is_taken = key in (_CHECKSUMS, _SAVE, *_FORMAT_NOTE) or key.startswith(_ESCAPE)
    return _ESCAPE + key if is_taken else key


def _sealed(text: bytes) -> bytes:
    """Returns the header with the checksum of all its other bytes at the start of our note."""
    head, signature, note = text.partition(_SIGNATURE)
    rest = note[_DIGITS:]
    return b"%s%s%016x%s" % (head, signature, checksum_of(head + rest), rest)


def decode_header(text: bytes, data_size: int) -> SafetensorsHeader:
    """Parses and checks the JSON of a file in which `data_size` bytes follow the header."""
    is_ours = _SIGNATURE in text
    if is_ours and _sealed(text) != text:
        raise CorruptCheckpointError("its header fails its checksum")
    try:
        fields = msgspec.json.decode(text, type=dict[str, object])
        notes = msgspec.convert(fields.pop(_NOTES, None) or {}, dict[str, str])
        entries = msgspec.convert(fields, dict[str, _Entry])
        note = notes.pop(_CHECKSUMS, "")[_DIGITS:] if is_ours else ""
        checksums = [int(note[at : at + _DIGITS], 16) for at in range(0, len(note), _DIGITS)]
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"its header is malformed ({error})") from None
    data_at = LENGTH.size + len(text)
    tensors, unused = _tensors_of(entries, data_at, data_size), deque(checksums)
    if is_ours and len(checksums) != sum(block_count(stub.size) for stub, _ in tensors.values()):
        raise CorruptCheckpointError("its checksums do not fit its tensors")
    file = RawFile(data_at + data_size, {}, has_checksums=is_ours)
    for stub, offset in tensors.values():
        if count := block_count(stub.size):
            own = [unused.popleft() for _ in range(count)] if is_ours else None
            file.tensors[offset] = Layout(stub.dtype, stub.shape), own
    save_id = notes.pop(_SAVE, None)
    # `save_model` notes a tied key "format" as any other, unless it is given the usual note.
    ties = {
        key.removeprefix(_ESCAPE): kept
        for key, kept in notes.items()
        if kept != _FORMAT_NOTE.get(key)
    }
    listed = {key: tensors[key] for key in entries}
    return SafetensorsHeader(listed, ties, file, checksum_of(text), save_id if is_ours else None)


def _tensors_of(
    entries: dict[str, _Entry], data_at: int, data_size: int
) -> dict[str, tuple[TensorStub, int]]:
    """Returns the tensors in the order of their bytes, and checks that they fill the data."""
    tensors, end = {}, 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise UnsupportedFormatError(f"{key!r} has the unknown dtype {entry.dtype!r}")
        dtype = _DTYPES[entry.dtype]
        last = [size // _PACKING.get(dtype, 1) for size in entry.shape[-1:]]
        stub = TensorStub(dtype, (*entry.shape[:-1], *last))
        if entry.data_offsets != (end, end + stub.size):
            raise CorruptCheckpointError(f"the offsets of {key!r} do not fit its shape")
        tensors[key] = stub, data_at + end
        end += stub.size
    if end != data_size:
        raise CorruptCheckpointError(f"it has {data_size} bytes of data, and not {end}")
    return tensors
