"""`Metadata.storage_data` as a table, so that no rank builds objects for other ranks' items.

The table is stored twice: as stock's pickle, and as an index that opens in a fraction of the time.
"""

import copy
import functools
import itertools
import pickle
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt
import torch
import zstandard
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.format.blocks import Count
from dcp_ext.format.manifest import decompress
from dcp_ext.format.pickles import PROTOCOL, unpickle_metadata
from dcp_ext.pauses import collector_paused

Offset: TypeAlias = tuple[int, ...] | None  # of a chunk in its tensor; None for any other value
DataFileName: TypeAlias = tuple[str, list[str]]  # and the transforms of its items
Row: TypeAlias = tuple[str, Offset, int, int, int]  # an item, its file's number, offset and length
Rows: TypeAlias = npt.NDArray[np.int64]  # those three numbers for many items

_Sizes = tuple[Count, ...]
_Paths = list[tuple[str | int, ...]]
_ANY_TEXT = ("utf-8", "surrogatepass")

_FIRST_SLOT = 256  # the small pickles of shared values use the memo below it
_INTEGERS = struct.Struct("<2sq2sq")
_INT64 = pickle.LONG1 + b"\x08"


def offsets_of(entry: STORAGE_TYPES) -> list[Offset]:
    if isinstance(entry, TensorStorageMetadata):
        return [chunk.offsets for chunk in entry.chunks]
    return [None]


def count_items(entry: STORAGE_TYPES) -> int:
    return len(entry.chunks) if isinstance(entry, TensorStorageMetadata) else 1


class RowNumbers:
    """Numbers the stored items of `entries`: key by key, and each key's chunks in order."""

    def __init__(self, entries: Mapping[str, STORAGE_TYPES]) -> None:
        self.entries = dict(entries)
        self.count = 0
        self._first: dict[str, int] = {}
        self._positions: dict[int, dict[Offset, int]] = {}  # like tensors share a list of chunks
        for key, entry in entries.items():
            self._first[key] = self.count
            self.count += count_items(entry)

    def find(self, key: str, offset: Offset) -> int:
        entry = self.entries[key]
        layout = id(getattr(entry, "chunks", None))
        if layout not in self._positions:
            self._positions[layout] = {at: number for number, at in enumerate(offsets_of(entry))}
        return self._first[key] + self._positions[layout][offset]

    def __iter__(self) -> Iterator[tuple[str, Offset]]:
        return ((key, at) for key, entry in self.entries.items() for at in offsets_of(entry))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowNumbers, (self.entries,)


class LocationTable(MutableMapping[MetadataIndex, StorageInfo]):
    """Looks items up in `rows`. Any other use first turns it into the dict that it stands for."""

    def __init__(self, numbers: RowNumbers, files: Sequence[DataFileName], rows: Rows) -> None:
        self.numbers, self.files, self.rows = numbers, files, rows
        self._looked_up: dict[int, StorageInfo] = {}
        self._whole: dict[MetadataIndex, StorageInfo] | None = None

    @property
    def is_expanded(self) -> bool:
        return self._whole is not None

    def __getitem__(self, index: MetadataIndex) -> StorageInfo:
        if self._whole is not None:
            return self._whole[index]
        if not isinstance(index, MetadataIndex):
            raise KeyError(index)
        row = self.numbers.find(index.fqn, index.offset)
        if row not in self._looked_up:
            self._looked_up[row] = self._location(*self.rows[row].tolist())
        return self._looked_up[row]

    def __setitem__(self, index: MetadataIndex, location: StorageInfo) -> None:
        self.expanded()[index] = location

    def __delitem__(self, index: MetadataIndex) -> None:
        del self.expanded()[index]

    def __iter__(self) -> Iterator[MetadataIndex]:
        return iter(self.expanded())

    def __len__(self) -> int:
        return len(self.rows if self._whole is None else self._whole)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._whole is not None:
            return dict, (self._whole,)
        return LocationTable, (self.numbers, self.files, self.rows)

    @collector_paused
    def expanded(self) -> dict[MetadataIndex, StorageInfo]:
        if self._whole is None:
            rows = enumerate(zip(self.numbers, self.rows.tolist(), strict=True))
            self._whole = {
                MetadataIndex(*item): self._looked_up.get(number) or self._location(*row)
                for number, (item, row) in rows
            }
        return self._whole

    def _location(self, file: int, offset: int, length: int) -> StorageInfo:
        name, transforms = self.files[file]
        return StorageInfo(name, offset, length, transforms or None)


def table_of(storage_data: object) -> LocationTable | None:
    """`storage_data`, if it is a table that nobody can have changed."""
    is_table = isinstance(storage_data, LocationTable) and not storage_data.is_expanded
    return storage_data if is_table else None  # type: ignore[return-value]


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


class _Shared:
    """Puts each value into the unpickler's memo once, and gives the opcode that fetches it."""

    def __init__(self) -> None:
        self.definitions: list[bytes] = []
        self._slots = itertools.count(_FIRST_SLOT)
        self.fetch = functools.cache(self._define)

    def _define(self, value: object) -> bytes:
        slot = struct.pack("<I", next(self._slots))
        # Protocol 3, because its opcodes name their memo slots.
        self.definitions += pickle.dumps(value, 3)[2:-1], pickle.LONG_BINPUT, slot, pickle.POP
        return pickle.LONG_BINGET + slot


def _list(members: Iterable[bytes]) -> bytes:
    return pickle.EMPTY_LIST + pickle.MARK + b"".join(members) + pickle.APPENDS


def pickle_with_table(metadata: Metadata, table: LocationTable) -> bytes:
    """The pickle of the rest, continued by a second BUILD that sets `storage_data`."""
    rest = copy.copy(metadata)
    rest.storage_data = None
    shared = _Shared()
    fetch = shared.fetch
    index_class, location_class = fetch(MetadataIndex), fetch(StorageInfo)
    starts = [location_class + pickle.MARK + fetch(name) for name, _ in table.files]
    ends = [
        (_list(map(fetch, transforms)) if transforms else b"") + pickle.TUPLE + pickle.REDUCE
        for _, transforms in table.files
    ]
    call = pickle.TUPLE2 + pickle.REDUCE
    items = b"".join(
        index_class
        + fetch(key)
        + fetch(chunk)
        + call
        + starts[file]
        + _INTEGERS.pack(_INT64, offset, _INT64, length)
        + ends[file]
        for (key, chunk), (file, offset, length) in zip(
            table.numbers, table.rows.tolist(), strict=True
        )
    )
    state = fetch("storage_data") + pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    frame = b"".join([*shared.definitions, state, pickle.SETITEM, pickle.BUILD, pickle.STOP])
    # One opcode takes the place of STOP, so that the frame around it keeps its length.
    head = pickle.dumps(rest, PROTOCOL)[:-1] + pickle.EMPTY_DICT
    return head + pickle.FRAME + struct.pack("<Q", len(frame)) + frame
