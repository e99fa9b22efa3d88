"""How a checkpoint records that more than one rank stored an item.

DCP's metadata has room for one location per item: the *original*. Another rank's *copy* is either
a replica, with the same bytes, or that rank's own value under a key whose values differ.

Under stock's writer a copy is an extra `storage_data` entry with an alias for a key. Our writer
packs those entries into one table per rank.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import msgspec
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format import names
from dcp_ext.format.blocks import Count
from dcp_ext.format.index import Row, count_items
from dcp_ext.format.manifest import Manifest
from dcp_ext.format.metadata import files_named_by, stored_shape

_ALIAS_START = "__dcp_ext__/"
_ALIAS = re.compile(_ALIAS_START + r"(replica|own)/([0-9]{1,9})/(.*)", re.DOTALL)

Shape: TypeAlias = tuple[int, ...] | None  # None for a value that is not a tensor
# Copies hang on their original's file and offset, so that a subclass may rename keys.
ItemAddress: TypeAlias = tuple[str, int]
_Table = list[tuple[Count, Count, Count, Count, tuple[Count, ...] | None]]


class Copy(NamedTuple):
    location: StorageInfo
    shape: Shape  # of an own value


def address_of(location: StorageInfo) -> ItemAddress:
    # An empty item shares its offset with the next one.
    return location.relative_path, location.offset if location.length else ~location.offset


def replica_alias(index: MetadataIndex, rank: int) -> MetadataIndex:
    return MetadataIndex(f"{_ALIAS_START}replica/{rank}/{index.fqn}", index.offset)


def own_alias(key: str, rank: int, shape: Sequence[int] | None) -> MetadataIndex:
    # An own value is a whole tensor, which leaves the offset free to hold its shape.
    return MetadataIndex(f"{_ALIAS_START}own/{rank}/{key}", shape)


def whole_index(metadata: Metadata, key: str) -> MetadataIndex:
    """The index of a value that is stored as one item."""
    entry = metadata.state_dict_metadata.get(key)
    is_tensor = isinstance(entry, TensorStorageMetadata)
    return MetadataIndex(key, [0] * len(entry.size) if is_tensor else None)  # type: ignore[union-attr]


def is_alias(key: str) -> bool:
    return key.startswith(_ALIAS_START)


class _Alias(NamedTuple):
    rank: int
    original: ItemAddress
    is_own_value: bool
    shape: Shape  # of an own value


def _resolve(metadata: Metadata, alias: str, offset: Sequence[int] | None) -> _Alias | None:
    if not (match := _ALIAS.fullmatch(alias)):
        return None
    own, rank, key = match[1] == "own", int(match[2]), match[3]
    index = whole_index(metadata, key) if own else MetadataIndex(key, offset)
    if (original := metadata.storage_data.get(index)) is None:
        return None
    shape = tuple(offset) if own and offset is not None else None
    return _Alias(rank, address_of(original), own, shape)


def pack_copies(aliases: Sequence[Row], metadata: Metadata, manifest: Manifest) -> list[Row]:
    """Puts the items that were written under `aliases` into `manifest`, and returns them."""
    file_numbers = {file.name: number for number, file in enumerate(manifest.files)}
    originals: dict[tuple[int, int, bool], int] = {}
    tables: dict[int, _Table] = defaultdict(list)
    packed = []
    for row in aliases:
        alias = _resolve(metadata, *row[:2])
        if alias and (name := alias.original[0]) in file_numbers:
            original = file_numbers[name], alias.original[1], alias.is_own_value
            number = originals.setdefault(original, len(originals))
            tables[alias.rank].append((number, *row[2:], alias.shape))
            packed.append(row)
    manifest.originals = list(originals)
    manifest.copies = {rank: msgspec.msgpack.encode(table) for rank, table in tables.items()}
    return packed


class Copies:
    """A checkpoint's copies, in either form. A rank's table is expanded when first asked for."""

    def __init__(self, metadata: Metadata, manifest: Manifest | None) -> None:
        self._metadata = metadata
        self._manifest = manifest
        self._packed = dict(manifest.copies) if manifest else {}
        self._tables: dict[int, dict[ItemAddress, Copy]] = defaultdict(dict)
        self._differing: set[ItemAddress] = set()
        locations = metadata.storage_data if isinstance(metadata.storage_data, dict) else {}
        for index, location in locations.items():
            if alias := _resolve(metadata, index.fqn, index.offset):
                self._tables[alias.rank][alias.original] = Copy(location, alias.shape)
                if alias.is_own_value:
                    self._differing.add(alias.original)
        if manifest:
            self._differing.update(
                (manifest.files[file].name, offset)
                for file, offset, own in manifest.originals
                if own
            )
        self._ranks = sorted({*self._tables, *self._packed})

    def of_rank(self, rank: int) -> dict[ItemAddress, Copy]:
        if rank in self._packed:
            self._tables[rank].update(self._unpack(self._packed.pop(rank)))
        return self._tables[rank]

    def of_item(self, original: StorageInfo) -> dict[int, Copy]:
        address = address_of(original)
        return {rank: copy for rank in self._ranks if (copy := self.of_rank(rank).get(address))}

    @functools.cached_property
    def per_rank_keys(self) -> frozenset[str]:
        """The keys under which ranks saved different values."""
        if not self._differing:
            return frozenset()
        metadata = self._metadata
        return frozenset(
            key
            for key, entry in metadata.state_dict_metadata.items()
            if count_items(entry) == 1
            and (location := metadata.storage_data.get(whole_index(metadata, key)))
            and address_of(location) in self._differing
        )

    def own_values(self, key: str) -> dict[int, Copy]:
        """Each rank's value of a per-rank key, the lowest rank's first."""
        index = whole_index(self._metadata, key)
        original = self._metadata.storage_data[index]
        shape = stored_shape(self._metadata, index)
        lowest = Copy(original, None if shape is None else tuple(shape))
        return {names.writer_of(original.relative_path) or 0: lowest, **self.of_item(original)}

    def _unpack(self, table: bytes) -> dict[ItemAddress, Copy]:
        assert self._manifest
        files, originals = self._manifest.files, self._manifest.originals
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


def original_of(metadata: Metadata, index: MetadataIndex) -> StorageInfo:
    try:
        location: StorageInfo = metadata.storage_data[index]
    except KeyError:
        message = f"The metadata lists {index.fqn!r} but no data for it."
        raise CorruptCheckpointError(message) from None
    return location


def saved_world_size(metadata: Metadata, manifest: Manifest | None) -> int:
    if manifest:
        return manifest.world_size
    files = files_named_by(metadata)
    return 1 + max((names.writer_of(file) or 0 for file in files), default=0)


def files_of_rank(metadata: Metadata, manifest: Manifest | None, rank: int) -> frozenset[str]:
    files = {file.name for file in manifest.files} if manifest else files_named_by(metadata)
    return frozenset(name for name in files if names.writer_of(name) == rank)
