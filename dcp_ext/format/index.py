"""`Metadata.storage_data` as a table, so that no rank builds objects for other ranks' items.

The table is stored twice: as stock's pickle, and as an index that opens in a fraction of the time.
"""

import copy
import itertools
import pickle
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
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
from dcp_ext.format.manifest import MANIFEST_ATTRIBUTE, check_unpacked_size, decompress
from dcp_ext.format.pickles import common_fields, pickle_metadata, unpickle_metadata
from dcp_ext.pauses import collector_paused
from dcp_ext.tensors.buffers import Bytes, as_bytes

Offset: TypeAlias = tuple[int, ...] | None  # of a chunk in its tensor; None for any other value
DataFileName: TypeAlias = tuple[str, list[str]]  # and the transforms of its items
Row: TypeAlias = tuple[str, Offset, int, int, int]  # an item, its file's number, offset and length
Rows: TypeAlias = npt.NDArray[np.int64]  # those three numbers for many items

_Sizes = tuple[Count, ...]
_Paths = list[tuple[str | int, ...]]
_ANY_TEXT = ("utf-8", "surrogatepass")

_FIRST_SLOT = 256  # the small pickles of shared values use the memo below it
_INT64 = pickle.LONG1 + b"\x08"
_ROWS_IN_CACHE = 8192
_OF_EACH_SAVE = ("storage_meta", MANIFEST_ATTRIBUTE)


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
        self.first: dict[str, int] = {}
        self._positions: dict[int, dict[Offset, int]] = {}  # like tensors share a list of chunks
        for key, entry in entries.items():
            self.first[key] = self.count
            self.count += count_items(entry)

    def find(self, key: str, offset: Offset) -> int:
        return self.first[key] + self.position(key, offset)

    def position(self, key: str, offset: Offset) -> int:
        entry = self.entries[key]
        layout = id(getattr(entry, "chunks", None))
        if layout not in self._positions:
            self._positions[layout] = {at: number for number, at in enumerate(offsets_of(entry))}
        return self._positions[layout][offset]

    def __iter__(self) -> Iterator[tuple[str, Offset]]:
        return ((key, at) for key, entry in self.entries.items() for at in offsets_of(entry))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowNumbers, (self.entries,)


class LocationTable(MutableMapping[MetadataIndex, StorageInfo]):
    """A `storage_data` that looks items up in `rows`. Any other use first turns it into a dict."""

    def __init__(self, numbers: RowNumbers, files: Sequence[DataFileName], rows: Rows) -> None:
        self.numbers, self.files, self.rows = numbers, files, rows
        self._looked_up: dict[int, StorageInfo] = {}
        self.as_dict: dict[MetadataIndex, StorageInfo] | None = None

    def __getitem__(self, index: MetadataIndex) -> StorageInfo:
        if self.as_dict is not None:
            return self.as_dict[index]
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
        return len(self.rows if self.as_dict is None else self.as_dict)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.as_dict is not None:
            return dict, (self.as_dict,)
        return LocationTable, (self.numbers, self.files, self.rows)

    @collector_paused
    def expanded(self) -> dict[MetadataIndex, StorageInfo]:
        if self.as_dict is None:
            rows = enumerate(zip(self.numbers, self.rows.tolist(), strict=True))
            self.as_dict = {
                MetadataIndex(*item): self._looked_up.get(number) or self._location(*row)
                for number, (item, row) in rows
            }
        return self.as_dict

    def _location(self, file: int, offset: int, length: int) -> StorageInfo:
        name, transforms = self.files[file]
        return StorageInfo(name, offset, length, transforms or None)


def table_of(storage_data: object) -> LocationTable | None:
    """`storage_data`, if it is a table that nobody can have changed."""
    if isinstance(storage_data, LocationTable) and storage_data.as_dict is None:
        return storage_data
    return None


class _TensorForm(msgspec.Struct, array_like=True, frozen=True):
    """What like tensors have in common."""

    properties: Count
    size: _Sizes
    chunks: tuple[tuple[_Sizes, _Sizes], ...]  # offsets and sizes


class _Index(msgspec.Struct):
    """The index as it is stored; see docs/format.md."""

    rest: bytes  # a pickle of the Metadata without its two dicts, and of the TensorProperties
    forms: list[_TensorForm]
    keys: list[tuple[bytes, Count | None]]  # with its form, if it is a tensor's
    files: list[DataFileName]
    columns: bytes
    paths: bytes | None = None  # each key's, from `planner_data`, which is then not in `rest`


class EncodedEntries:
    """Encodes metadata, and keeps what depends only on the plan for later saves."""

    def __init__(self, metadata: Metadata, numbers: RowNumbers) -> None:
        lasting = copy.copy(metadata)
        vars(lasting).update(dict.fromkeys(vars(lasting).keys() & {*_OF_EACH_SAVE, "storage_data"}))
        # One opcode takes the place of STOP, so that the frame around it keeps its length.
        self._head = pickle_metadata(lasting)[:-1] + pickle.EMPTY_DICT
        self._memo, layouts = _Memo(_FIRST_SLOT), dict[int, Rows]()
        self._classes = self._memo.slot(MetadataIndex), self._memo.slot(StorageInfo)
        by_key = [np.empty(0, np.uint32)]
        for entry in numbers.entries.values():
            layout = id(getattr(entry, "chunks", None))
            if layout not in layouts:
                layouts[layout] = np.array([*map(self._memo.slot, offsets_of(entry))], np.uint32)
            by_key.append(layouts[layout])  # type: ignore[arg-type]
        keys = np.array([*map(self._memo.slot, numbers.entries)], np.uint32)
        self._keys = keys.repeat([len(each) for each in by_key[1:]])
        self._chunks = np.concatenate(by_key)
        self._index = _index_of(metadata, numbers) if _is_indexable(metadata) else None

    def pickle(self, metadata: Metadata, table: LocationTable) -> list[Bytes]:
        """The pickle of the entries, continued by a second BUILD that sets the rest."""
        memo = _Memo(self._memo.end)
        items = self._pickled_items(table, memo)
        of_save = {name: vars(metadata)[name] for name in _OF_EACH_SAVE if name in vars(metadata)}
        start = [pickle.MARK, *(_small_pickle(each) for pair in of_save.items() for each in pair)]
        start += [_small_pickle("storage_data"), *self._memo.definitions, *memo.definitions]
        opening = b"".join([*start, pickle.EMPTY_DICT, pickle.MARK])
        closing = pickle.SETITEMS * 2 + pickle.BUILD + pickle.STOP
        frame = pickle.FRAME + struct.pack("<Q", len(opening) + len(items) + len(closing))
        return [as_bytes(self._head), as_bytes(frame + opening), items, as_bytes(closing)]

    def _pickled_items(self, table: LocationTable, memo: "_Memo") -> Bytes:
        """The opcodes that build each row's `MetadataIndex` and `StorageInfo`."""
        file, *numbers = table.rows.T
        names = np.array([memo.slot(name) for name, _ in table.files], np.uint32)
        get, call = pickle.LONG_BINGET, pickle.TUPLE2 + pickle.REDUCE
        index_class, location_class = (get + struct.pack("<I", each) for each in self._classes)
        columns: list[Any] = [index_class + get, self._keys, get, self._chunks]
        columns += call + location_class + pickle.MARK + get, names[file]
        for column in numbers:
            is_small = column.max(initial=0) < 1 << 31
            columns += (pickle.BININT, column.astype("<i4")) if is_small else (_INT64, column)
        if any(transforms for _, transforms in table.files):
            lists = [memo.slot(tuple(transforms) or None, list) for _, transforms in table.files]
            columns += get, np.array(lists, np.uint32)[file]
        return _interleaved([*columns, pickle.TUPLE + pickle.REDUCE], len(table.rows))

    def index(self, metadata: Metadata, table: LocationTable) -> bytes | None:
        """Returns the index, or None if a planner has put its own objects among the entries."""
        if self._index is None:
            return None
        index, properties = self._index
        rest = copy.copy(metadata)
        rest.state_dict_metadata, rest.storage_data = {}, {}
        if index.paths:
            rest.planner_data = None
        columns = np.ascontiguousarray(table.rows.T).data.cast("B") if len(table) else b""
        pickled, files = pickle_metadata((rest, properties)), list(table.files)
        index = msgspec.structs.replace(index, rest=pickled, files=files, columns=columns)
        encoded = msgspec.msgpack.encode(index)
        check_unpacked_size(len(encoded))
        return zstandard.compress(encoded, 1)


def _is_indexable(metadata: Metadata) -> bool:
    return all(
        type(entry) is BytesStorageMetadata
        or (type(entry) is TensorStorageMetadata and len(vars(entry)) == 3)
        for entry in metadata.state_dict_metadata.values()
    )


def _index_of(metadata: Metadata, numbers: RowNumbers) -> tuple[_Index, list[TensorProperties]]:
    """An index without a save's locations, and the properties that its forms refer to."""
    properties: dict[tuple[Any, ...], tuple[int, Any]] = {}
    forms: dict[_TensorForm, int] = {}
    by_identity: dict[tuple[int, int, torch.Size], int] = {}

    def form_of(entry: TensorStorageMetadata) -> int:
        identity = id(entry.properties), id(entry.chunks), entry.size
        if identity not in by_identity:
            described = common_fields(entry.properties)
            number, _ = properties.setdefault(described, (len(properties), entry.properties))
            chunks = tuple((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks)
            form = _TensorForm(number, tuple(entry.size), chunks)
            by_identity[identity] = forms.setdefault(form, len(forms))
        return by_identity[identity]

    keys = [
        (key.encode(*_ANY_TEXT), form_of(entry) if type(entry) is TensorStorageMetadata else None)
        for key, entry in numbers.entries.items()
    ]
    paths = _encode_paths(metadata.planner_data, numbers.entries)
    return _Index(b"", list(forms), keys, [], b"", paths), [each for _, each in properties.values()]


def _encode_paths(paths: object, keys: Mapping[str, object]) -> bytes | None:
    """Encodes `planner_data`, if it is just the paths of `keys`, in their order."""
    if type(paths) is not dict or list(paths) != list(keys):
        return None
    try:
        in_order = list(paths.values())
        encoded = msgspec.msgpack.encode(in_order)
        return encoded if msgspec.msgpack.decode(encoded, type=_Paths) == in_order else None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError):
        return None


def decode_index(packed: bytes) -> Metadata:
    """Returns the metadata that an index stands for, with a `LocationTable`."""
    index = msgspec.msgpack.decode(decompress(packed), type=_Index)
    rest: tuple[Metadata, list[TensorProperties]] = unpickle_metadata(index.rest, is_verified=True)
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


class _Memo:
    """Puts each value into the unpickler's memo once, and gives the slot to fetch it from."""

    def __init__(self, first: int) -> None:
        self.definitions: list[bytes] = []
        self.end = first
        self._slots: dict[Hashable, int] = {}

    def slot(self, value: Hashable, convert: Callable[[Any], object] | None = None) -> int:
        if value not in self._slots:
            self._slots[value], self.end = self.end, self.end + 1
            pickled = _small_pickle(convert(value) if convert and value else value)
            put = pickle.LONG_BINPUT + struct.pack("<I", self._slots[value])
            self.definitions.append(pickled + put + pickle.POP)
        return self._slots[value]


def _small_pickle(value: object) -> bytes:
    return pickle_metadata(value, 3)[2:-1]  # Protocol 3's opcodes name their memo slots.


def _interleaved(columns: Sequence[bytes | npt.NDArray[Any]], count: int) -> Bytes:
    """`count` rows, each of the bytes that are given and of one number from each array."""
    blank = [each if isinstance(each, bytes) else bytes(each.itemsize) for each in columns]
    rows = np.empty((count, sum(map(len, blank))), np.uint8)
    starts = list(itertools.accumulate(map(len, blank), initial=0))
    pattern = np.tile(as_bytes(b"".join(blank)), (min(count, _ROWS_IN_CACHE), 1))
    for first in range(0, count, _ROWS_IN_CACHE):
        part = rows[first : first + _ROWS_IN_CACHE]
        part[:] = pattern[: len(part)]
        for each, start in zip(columns, starts, strict=False):
            if not isinstance(each, bytes):
                place = part[:, start : start + each.itemsize].view(each.dtype)
                place[:, 0] = each[first : first + len(part)]
    return rows.reshape(-1)
