"""The index: what `.metadata`'s pickle says, as tables that open in a fraction of the time."""

import copy
import pickle
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
import torch
import zstandard
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from dcp_ext.format.footer import Count
from dcp_ext.format.location_table import DataFileName, LocationTable, RowNumbers
from dcp_ext.format.manifest import decompress
from dcp_ext.format.stock_pickle import PROTOCOL
from dcp_ext.format.unpickling import unpickle_metadata

_Sizes = tuple[Count, ...]
_Paths = list[tuple[str | int, ...]]
_ANY_TEXT = ("utf-8", "surrogatepass")


class _Form(msgspec.Struct, array_like=True, frozen=True):
    """What like tensors have in common."""

    properties: Count
    size: _Sizes
    chunks: tuple[tuple[_Sizes, _Sizes], ...]  # offsets and sizes


class _Index(msgspec.Struct):
    rest: bytes  # a pickle of the Metadata without its two dicts, and of the TensorProperties
    forms: list[_Form]
    keys: list[tuple[bytes, Count | None]]  # with its form, if it is a tensor's
    files: list[DataFileName]
    columns: bytes
    paths: bytes | None = None  # each key's, from `planner_data`, which is then not in `rest`


def is_indexable(metadata: Metadata) -> bool:
    """A planner may have put its own classes or attributes among the entries."""
    return all(
        type(entry) is BytesStorageMetadata
        or (type(entry) is TensorStorageMetadata and len(vars(entry)) == 3)
        for entry in metadata.state_dict_metadata.values()
    )


def encode_index(metadata: Metadata, table: LocationTable) -> bytes:
    properties: dict[tuple[Any, ...], tuple[int, Any]] = {}
    forms: dict[_Form, int] = {}
    by_identity: dict[tuple[int, int, torch.Size], int] = {}

    def form_of(entry: TensorStorageMetadata) -> int:
        identity = id(entry.properties), id(entry.chunks), entry.size
        if identity not in by_identity:
            described = tuple(vars(entry.properties).values())
            number, _ = properties.setdefault(described, (len(properties), entry.properties))
            chunks = tuple((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks)
            form = _Form(number, tuple(entry.size), chunks)
            by_identity[identity] = forms.setdefault(form, len(forms))
        return by_identity[identity]

    keys = [
        (key.encode(*_ANY_TEXT), form_of(entry) if type(entry) is TensorStorageMetadata else None)
        for key, entry in table.numbers.entries.items()
    ]
    rest = copy.copy(metadata)
    rest.state_dict_metadata, rest.storage_data = {}, {}
    if paths := _encode_paths(metadata.planner_data, table.numbers.entries):
        rest.planner_data = None
    pickled = pickle.dumps((rest, [each for _, each in properties.values()]), PROTOCOL)
    index = _Index(pickled, list(forms), keys, list(table.files), table.rows.T.tobytes(), paths)
    return zstandard.compress(msgspec.msgpack.encode(index), 1)


def _encode_paths(paths: object, keys: Collection[str]) -> bytes | None:
    """None unless `planner_data` is just the paths of `keys`, in their order."""
    if type(paths) is not dict or list(paths) != list(keys):
        return None
    try:
        in_order = list(paths.values())
        encoded = msgspec.msgpack.encode(in_order)
        return encoded if msgspec.msgpack.decode(encoded, type=_Paths) == in_order else None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError):
        return None


def decode_index(packed: bytes) -> Metadata:
    index = msgspec.msgpack.decode(decompress(packed), type=_Index)
    rest: tuple[Metadata, list[TensorProperties]] = unpickle_metadata(index.rest)
    metadata, properties = rest
    forms = [
        (
            properties[form.properties],
            torch.Size(form.size),
            [ChunkStorageMetadata(torch.Size(at), torch.Size(sizes)) for at, sizes in form.chunks],
        )
        for form in index.forms
    ]
    entries: dict[str, STORAGE_TYPES] = {
        key.decode(*_ANY_TEXT): (
            BytesStorageMetadata() if form is None else TensorStorageMetadata(*forms[form])
        )
        for key, form in index.keys
    }
    numbers = RowNumbers(entries)
    rows = np.frombuffer(index.columns, "<i8").reshape(3, numbers.count).T
    if rows.min(initial=0) < 0 or rows[:, 0].max(initial=-1) >= len(index.files):
        raise ValueError("a location in its index is out of range")
    if index.paths:
        paths = msgspec.msgpack.decode(index.paths, type=_Paths)
        metadata.planner_data = dict(zip(entries, paths, strict=True))
    metadata.state_dict_metadata = entries
    metadata.storage_data = LocationTable(numbers, index.files, rows)
    return metadata
