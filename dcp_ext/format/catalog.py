"""Where each of a checkpoint's items lies, and each copy of it.

DCP's metadata has room for one location per item: the *original*. Another rank's *copy* is either
a replica, with the same bytes, or that rank's own value under a key whose values differ.

Under stock's writer a copy is an extra `storage_data` entry with an alias for a key. Our writer
packs those entries into one table per rank.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import msgspec
import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format import names
from dcp_ext.format.blocks import Count, FileRecord, RawFile
from dcp_ext.format.index import Row, count_items, table_of
from dcp_ext.format.manifest import Manifest, headers_of, manifest_of

_ALIAS_START = "__dcp_ext__/"
_ALIAS = re.compile(_ALIAS_START + r"(replica|own)/([0-9]{1,9})/(.*)", re.DOTALL)

_OF_MESH = "@dcp_ext_mesh_"

Shape: TypeAlias = tuple[int, ...] | None  # None for a value that is not a tensor
# Copies hang on their original's file and offset, so that a subclass may rename keys.
ItemAddress: TypeAlias = tuple[str, int]
_Table = list[tuple[Count, Count, Count, Count, tuple[Count, ...] | None]]


class Copy(NamedTuple):
    """Where a rank's replica, or its own value, lies."""

    location: StorageInfo
    shape: Shape  # of an own value


@dataclass(frozen=True, slots=True)
class ItemCopy:
    """A chunk of a tensor or another value, in one of the places where it is stored."""

    index: MetadataIndex
    shape: Shape
    location: StorageInfo
    copy_of_rank: int | None = None  # None for the original

    @property
    def key(self) -> str:
        return self.index.fqn

    @property
    def rank(self) -> int:
        """The rank whose file it is in."""
        return names.writer_of(self.location.relative_path) or 0

    @property
    def end(self) -> int:
        return self.location.offset + self.location.length


class Catalog:
    """Answers every question about one checkpoint's metadata, whichever writer made it.

    Each answer is worked out when it is first needed, so no rank pays for other ranks' items.
    """

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.manifest = manifest_of(metadata)
        self.directories = self.manifest.directories if self.manifest else 1
        self.bases = self.manifest.bases if self.manifest else []
        self._packed = dict(self.manifest.copies) if self.manifest else {}

    # Files

    @functools.cached_property
    def records(self) -> dict[str, FileRecord]:
        """The files that have a block table, by name. Stock's have none."""
        return {file.name: file for file in self.manifest.files} if self.manifest else {}

    @property
    def raw_files(self) -> dict[str, RawFile]:
        """Safetensors files, whose headers the metadata was made from."""
        headers = headers_of(self.metadata)
        return headers.files if headers else {}

    def record_of(self, name: str) -> FileRecord | RawFile | None:
        return self.records.get(name) or self.raw_files.get(name)

    @functools.cached_property
    def file_names(self) -> set[str]:
        """The names of all data files, with those that hold only copies."""
        if (table := table_of(self.metadata.storage_data)) is not None:
            return {*self.records, *(name for name, _ in table.files)}
        return {*self.records, *(at.relative_path for at in self.metadata.storage_data.values())}

    @functools.cached_property
    def world_size(self) -> int:
        if self.manifest:
            return self.manifest.world_size
        return 1 + max((names.writer_of(name) or 0 for name in self.file_names), default=0)

    def files_of_rank(self, rank: int) -> frozenset[str]:
        files = self.records or self.file_names
        return frozenset(name for name in files if names.writer_of(name) == rank)

    def file_sizes(self) -> dict[str, int]:
        """The size with which each file was saved, in the order of the ranks."""
        sizes = {name: record.size for name, record in self.records.items()}
        for at in () if sizes else self.metadata.storage_data.values():
            sizes[at.relative_path] = max(sizes.get(at.relative_path, 0), at.offset + at.length)
        return {name: sizes[name] for name in _by_rank(sizes)}

    def transforms(self) -> list[str]:
        if self.records:
            return sorted({each for record in self.records.values() for each in record.transforms})
        locations = self.metadata.storage_data.values()
        return sorted({each for at in locations for each in at.transform_descriptors or ()})

    @functools.cached_property
    def by_file(self) -> dict[str, list[ItemCopy]]:
        """Each file's items, in the order of their bytes. Tied keys have an entry each."""
        files: dict[str, list[ItemCopy]] = defaultdict(list, {name: [] for name in self.records})
        for key in self.keys:
            for item in self.items_of(key):
                files[item.location.relative_path].append(item)
        return {name: sorted(files[name], key=lambda item: item.end) for name in _by_rank(files)}

    # Keys and items

    @functools.cached_property
    def keys(self) -> list[str]:
        """The keys in the state dict's order, which the paths have kept, unlike the entries."""
        entries, paths = self.metadata.state_dict_metadata, self.metadata.planner_data
        ordered = dict.fromkeys([*(paths if isinstance(paths, dict) else ()), *entries])
        return [key for key in ordered if key in entries]

    @functools.cached_property
    def mesh_keys(self) -> dict[str, set[str]]:
        """For a key under which meshes saved different tensors, the other meshes' `mesh_key`s."""
        keys: dict[str, set[str]] = {}
        for key in self.metadata.state_dict_metadata:
            if without_mesh(key) != key:
                keys.setdefault(without_mesh(key), set()).add(key)
        return keys

    def tensor_entry(self, key: str) -> TensorStorageMetadata | None:
        entry = self.metadata.state_dict_metadata.get(key)
        return entry if isinstance(entry, TensorStorageMetadata) else None

    def is_complete(self, key: str) -> bool:
        """Whether all of the value was saved. Some ranks' shards of a tensor may be missing."""
        entry = self.tensor_entry(key)
        return not entry or sum(chunk.sizes.numel() for chunk in entry.chunks) >= entry.size.numel()

    def location_of(self, index: MetadataIndex) -> StorageInfo:
        """Where the item's original lies."""
        try:
            location: StorageInfo = self.metadata.storage_data[index]
        except KeyError:
            message = f"The metadata lists {index.fqn!r} but no data for it."
            raise CorruptCheckpointError(message) from None
        return location

    def shape_of(self, index: MetadataIndex) -> torch.Size | None:
        """The shape of the chunk at `index`, or None for a value that is not a tensor."""
        if not (entry := self.tensor_entry(index.fqn)):
            return None
        hinted = [] if index.index is None else entry.chunks[index.index : index.index + 1]
        for chunks in (hinted, entry.chunks):
            for chunk in chunks:
                if chunk.offsets == index.offset:
                    return chunk.sizes
        return None

    def originals_of(self, key: str) -> Iterator[ItemCopy]:
        if not (entry := self.tensor_entry(key)):
            yield ItemCopy(MetadataIndex(key), None, self.location_of(MetadataIndex(key)))
            return
        for number, chunk in enumerate(entry.chunks):
            index = MetadataIndex(key, chunk.offsets, number)
            yield ItemCopy(index, tuple(chunk.sizes), self.location_of(index))

    def items_of(self, key: str) -> Iterator[ItemCopy]:
        """The originals, each followed by its replicas or by the other ranks' own values."""
        is_per_rank = key in self.per_rank_keys
        for item in self.originals_of(key):
            yield item
            for rank, copy in self.copies_of(item.location).items():
                shape = copy.shape if is_per_rank else item.shape
                yield ItemCopy(item.index, shape, copy.location, rank)

    # Copies

    def copies_in_rank(self, rank: int) -> dict[ItemAddress, Copy]:
        """The copies in a rank's files, by the address of their originals."""
        tables, _ = self._aliased
        if rank in self._packed:
            tables[rank].update(self._unpack(self._packed.pop(rank)))
        return tables[rank]

    def copies_of(self, original: StorageInfo) -> dict[int, Copy]:
        """The copies of an item, by rank, the lowest first."""
        return self._by_original.get(address_of(original), {})

    def equals_of(self, item: ItemCopy) -> list[StorageInfo]:
        """Every location that has the item's bytes, its own first."""
        if item.key in self.per_rank_keys:
            return [item.location]
        original = self.location_of(item.index)
        replicas = self.copies_of(original).values()
        return [item.location, original, *(copy.location for copy in replicas)]

    @functools.cached_property
    def per_rank_keys(self) -> frozenset[str]:
        """The keys under which ranks saved different values."""
        metadata, (_, differing) = self.metadata, self._aliased
        if self.manifest:
            files, originals = self.manifest.files, self.manifest.originals
            differing = differing | {(files[n].name, at) for n, at, is_own in originals if is_own}
        return frozenset(
            key
            for key, entry in (metadata.state_dict_metadata.items() if differing else ())
            if count_items(entry) == 1
            and (location := metadata.storage_data.get(whole_index(metadata, key)))
            and address_of(location) in differing
        )

    def own_values(self, key: str) -> dict[int, Copy]:
        """Each rank's value of a per-rank key, the lowest rank's first."""
        lowest = self._lowest_value(key)
        rank = names.writer_of(lowest.location.relative_path) or 0
        return {rank: lowest, **self.copies_of(lowest.location)}

    def value_for(self, key: str, rank: int) -> Copy:
        """The value that `rank` saved under a per-rank key, or else the lowest rank's."""
        lowest = self._lowest_value(key)
        return self.copies_in_rank(rank).get(address_of(lowest.location), lowest)

    def _lowest_value(self, key: str) -> Copy:
        index = whole_index(self.metadata, key)
        original, shape = self.location_of(index), self.shape_of(index)
        return Copy(original, None if shape is None else tuple(shape))

    @functools.cached_property
    def _aliased(self) -> tuple[dict[int, dict[ItemAddress, Copy]], set[ItemAddress]]:
        """The copies that `storage_data` lists, and the originals whose values differ."""
        tables: dict[int, dict[ItemAddress, Copy]] = defaultdict(dict)
        differing, locations = set(), self.metadata.storage_data
        for index, location in locations.items() if isinstance(locations, dict) else ():
            alias = parse_alias(self.metadata, index.fqn, index.offset)
            if alias and (original := locations.get(alias.original)):
                tables[alias.rank][address_of(original)] = Copy(location, alias.shape)
                if alias.is_own_value:
                    differing.add(address_of(original))
        return tables, differing

    @functools.cached_property
    def _by_original(self) -> dict[ItemAddress, dict[int, Copy]]:
        """Each item's copies. To ask each rank's table about each shard would be quadratic."""
        by_original: dict[ItemAddress, dict[int, Copy]] = defaultdict(dict)
        for rank in sorted({*self._aliased[0], *self._packed}):
            for address, copy in self.copies_in_rank(rank).items():
                by_original[address][rank] = copy
        return by_original

    def _unpack(self, table: bytes) -> dict[ItemAddress, Copy]:
        assert self.manifest
        files, originals = self.manifest.files, self.manifest.originals
        copies = {}
        try:
            for original, number, offset, size, shape in msgspec.msgpack.decode(table, type=_Table):
                original_file, original_offset, _ = originals[original]
                file = files[number]
                location = StorageInfo(file.name, offset, size, file.transforms or None)
                copies[files[original_file].name, original_offset] = Copy(location, shape)
        except (IndexError, ValueError, msgspec.DecodeError) as error:
            raise CorruptCheckpointError(f"A table of copies is malformed ({error}).") from None
        return copies


def _by_rank(files: Iterable[str]) -> list[str]:
    return sorted(files, key=lambda name: (names.writer_of(name) or 0, name))


def address_of(location: StorageInfo) -> ItemAddress:
    """Identifies a stored item. An empty one is told from the next, whose offset it shares."""
    return location.relative_path, location.offset if location.length else ~location.offset


def mesh_key(key: str, lowest_rank: int) -> str:
    """The key for a mesh's tensor, where a lower mesh has saved another under `key`."""
    return f"{key}{_OF_MESH}{lowest_rank}"


def without_mesh(key: str) -> str:
    return key.partition(_OF_MESH)[0] if isinstance(key, str) else key


def replica_alias(index: MetadataIndex, rank: int) -> MetadataIndex:
    return MetadataIndex(f"{_ALIAS_START}replica/{rank}/{index.fqn}", index.offset)


def own_alias(key: str, rank: int, shape: Sequence[int] | None) -> MetadataIndex:
    """The index of a rank's own value. That is whole, so the offset is free to hold its shape."""
    return MetadataIndex(f"{_ALIAS_START}own/{rank}/{key}", shape)


def whole_index(metadata: Metadata, key: str) -> MetadataIndex:
    """The index of a value that is stored as one item."""
    entry = metadata.state_dict_metadata.get(key)
    origin = [0] * len(entry.size) if isinstance(entry, TensorStorageMetadata) else None
    return MetadataIndex(key, origin)


def is_alias(key: str) -> bool:
    return isinstance(key, str) and key.startswith(_ALIAS_START)


class Alias(NamedTuple):
    """What the key of a copy's `storage_data` entry says."""

    rank: int
    original: MetadataIndex
    is_own_value: bool
    shape: Shape  # of an own value


def parse_alias(metadata: Metadata, alias: str, offset: Sequence[int] | None) -> Alias | None:
    if not (match := _ALIAS.fullmatch(alias)):
        return None
    own, rank, key = match[1] == "own", int(match[2]), match[3]
    index = whole_index(metadata, key) if own else MetadataIndex(key, offset)
    return Alias(rank, index, own, tuple(offset) if own and offset is not None else None)


def pack_copies(aliases: Sequence[Row], metadata: Metadata, manifest: Manifest) -> list[Row]:
    """Puts the items that were written under `aliases` into `manifest`, and returns them."""
    file_numbers = {file.name: number for number, file in enumerate(manifest.files)}
    originals: dict[tuple[int, int, bool], int] = {}
    tables: dict[int, _Table] = defaultdict(list)
    packed = []
    for row in aliases:
        alias = parse_alias(metadata, *row[:2])
        at = alias and metadata.storage_data.get(alias.original)
        if alias and at and at.relative_path in file_numbers:
            original = file_numbers[at.relative_path], address_of(at)[1], alias.is_own_value
            number = originals.setdefault(original, len(originals))
            tables[alias.rank].append((number, *row[2:], alias.shape))
            packed.append(row)
    manifest.originals, manifest.copies = list(originals), encode_copies(tables)
    return packed


def encode_copies(tables: Mapping[int, _Table]) -> dict[int, bytes]:
    return {rank: msgspec.msgpack.encode(table) for rank, table in tables.items()}
