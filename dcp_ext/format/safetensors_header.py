"""The header of a safetensors file.

The library writes only from tensors that are all in memory, and reads only local files. So it
names the dtypes, and the header is built and checked here. Ours has checksums in a note that other
readers ignore; see docs/format.md.
"""

import functools
import json
import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import safetensors.torch
import torch

from dcp_ext.errors import CorruptCheckpointError, UnsupportedFormatError
from dcp_ext.format.blocks import Count
from dcp_ext.tensors.buffers import BLOCK_SIZE, checksum_of
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.tensors.views import DTYPES

LENGTH = struct.Struct("<Q")
LARGEST_HEADER = 100_000_000  # the library's limit

_NOTES = "__metadata__"
_FORMAT_NOTE = {"format": "pt"}  # by which transformers knows torch's layout
_CHECKSUMS, _SAVE = "dcp_ext_checksums", "dcp_ext_save"
_ESCAPE = "dcp_ext_tie:"  # before a tied key that would be taken for another note
# A program that rewrites the file may keep the note and change the tensors. It drops the space.
_SIGNATURE = f'"{_CHECKSUMS}" :"'.encode()
_DIGITS = 16  # of a checksum


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class _Code(NamedTuple):
    name: str
    packing: int  # The header counts fp4's values, and torch their pairs.


class Header(NamedTuple):
    tensors: dict[str, tuple[TensorStub, int]]  # each with its offset in the data
    ties: dict[str, str]  # from a key that was left out to the one that may hold its tensor
    checksums: list[int] | None  # of each tensor's blocks, in the order of the data
    save_id: str | None  # the same in all files of one export


def block_count(size: int) -> int:
    return math.ceil(size / BLOCK_SIZE)


@functools.cache
def _codes() -> dict[torch.dtype, _Code]:
    codes = {}
    for name, dtype in DTYPES.items():
        if name.startswith("q") or name == "complex32":  # Creating these warns.
            continue
        with suppress(KeyError, ValueError, safetensors.SafetensorError):
            sample = torch.zeros(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)
            entry = json.loads(safetensors.torch.save({"": sample})[LENGTH.size : -sample.nbytes])
            codes[dtype] = _Code(entry[""]["dtype"], entry[""]["shape"][0])
    return codes


def can_hold(key: str, value: object) -> bool:
    if not isinstance(value, TensorStub) or value.dtype not in _codes() or key == _NOTES:
        return False
    return bool(value.shape) or _codes()[value.dtype].packing == 1


def encode_header(
    tensors: Mapping[str, TensorStub],
    ties: Mapping[str, str],
    checksums: Sequence[int],
    save_id: str | None = None,
) -> bytes:
    """For data that follows in the order of `tensors`. Ties are noted as `save_model` does.

    Its length does not depend on the values of `checksums`.
    """
    note = "".join(f"{each:016x}" for each in (0, *checksums))
    of_save = {_SAVE: save_id} if save_id else {}
    of_ties = {_note_of_tie(key): kept for key, kept in ties.items()}
    entries: dict[str, object] = {_NOTES: {_CHECKSUMS: note, **of_save, **of_ties, **_FORMAT_NOTE}}
    offset = 0
    for key, tensor in tensors.items():
        name, packing = _codes()[tensor.dtype]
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
    """The note begins with the checksum of the rest of the header."""
    head, signature, note = text.partition(_SIGNATURE)
    rest = note[_DIGITS:]
    return b"%s%s%016x%s" % (head, signature, checksum_of(head + rest), rest)


def decode_header(text: bytes, data_size: int) -> Header:
    if (is_ours := _SIGNATURE in text) and _sealed(text) != text:
        raise CorruptCheckpointError("its header fails its checksum")
    try:
        fields = msgspec.json.decode(text, type=dict[str, object])
        notes = msgspec.convert(fields.pop(_NOTES, None) or {}, dict[str, str])
        entries = msgspec.convert(fields, dict[str, _Entry])
        note = notes.pop(_CHECKSUMS, "")[_DIGITS:] if is_ours else ""
        checksums = [int(note[at : at + _DIGITS], 16) for at in range(0, len(note), _DIGITS)]
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"its header is malformed ({error})") from None
    dtypes = {code.name: (dtype, code.packing) for dtype, code in _codes().items()}
    tensors, end = {}, 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in dtypes:
            raise UnsupportedFormatError(f"{key!r} has the unknown dtype {entry.dtype!r}")
        dtype, packing = dtypes[entry.dtype]
        shape = (*entry.shape[:-1], *(size // packing for size in entry.shape[-1:]))
        stub = TensorStub(dtype, shape)
        if entry.data_offsets != (end, end + stub.size):
            raise CorruptCheckpointError(f"the offsets of {key!r} do not fit its shape")
        tensors[key] = stub, end
        end += stub.size
    if end != data_size:
        raise CorruptCheckpointError(f"it has {data_size} bytes of data, and not {end}")
    if is_ours and len(checksums) != sum(block_count(stub.size) for stub, _ in tensors.values()):
        raise CorruptCheckpointError("its checksums do not fit its tensors")
    save_id = notes.pop(_SAVE, None)
    # `save_model` notes a tied key "format" as any other, unless it is given the usual note.
    ties = {
        key.removeprefix(_ESCAPE): kept
        for key, kept in notes.items()
        if kept != _FORMAT_NOTE.get(key)
    }
    in_order = {key: tensors[key] for key in entries}
    return (
        Header(in_order, ties, checksums, save_id)
        if is_ours
        else Header(in_order, ties, None, None)
    )
