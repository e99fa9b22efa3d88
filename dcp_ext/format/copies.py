"""How a checkpoint records that more than one rank stored an item.

DCP's metadata has room for one location per item: the *original*. Another rank's *copy* is either
a replica, with the same bytes, or that rank's own value under a key whose values differ.

Under stock's writer a copy is an extra `storage_data` entry with an alias for a key. Our writer
packs those entries into one table per rank.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format import names
from dcp_ext.format.footer import Count
from dcp_ext.format.manifest import Manifest
from dcp_ext.format.metadata import stored_shape
from dcp_ext.torch_compat import StorageInfo

_ALIAS_START = "__dcp_ext__/"
_ALIAS = re.compile(_ALIAS_START + r"(replica|own)/([0-9]+)/(.*)", re.DOTALL)

Shape: TypeAlias = tuple[int, ...] | None  # None for a value that is not a tensor
# Copies hang on their original's file and offset, so that a subclass may rename keys.
Place: TypeAlias = tuple[str, int]
_Table = list[tuple[Count, Count, Count, Count, tuple[Count, ...] | None]]


class Copy(NamedTuple):
    location: StorageInfo
    shape: Shape  # of an own value


def place_of(location: StorageInfo) -> Place:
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


class CopyIndex(MetadataIndex):
    """The index of a copy while it is being written.

    Planner hooks see the true key. The alias takes its place when the write's result is pickled
    to the coordinator, so that even stock's writer files the copy apart from the original.
    """

    alias: MetadataIndex

    def __init__(self, index: MetadataIndex, alias: MetadataIndex) -> None:
        super().__init__(index.fqn, index.offset, index.index)
        object.__setattr__(self, "alias", alias)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MetadataIndex):
            return NotImplemented
        return (self.fqn, self.offset) == (other.fqn, other.offset)

    __hash__ = MetadataIndex.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return MetadataIndex, (self.alias.fqn, self.alias.offset)


def _aliased(metadata: Metadata) -> Iterator[tuple[MetadataIndex, int, Place, bool, Copy]]:
    """Each alias, with its rank, its original's place, whether it is an own value, and the copy."""
    locations = metadata.storage_data if isinstance(metadata.storage_data, dict) else {}
    for alias, location in locations.items():
        if match := _ALIAS.fullmatch(alias.fqn):
            own, rank, key = match[1] == "own", int(match[2]), match[3]
            index = whole_index(metadata, key) if own else MetadataIndex(key, alias.offset)
            if original := locations.get(index):
                shape = tuple(alias.offset) if own and alias.offset is not None else None
                yield alias, rank, place_of(original), own, Copy(location, shape)


def pack_copies(metadata: Metadata, manifest: Manifest) -> None:
    """Moves the aliases of `metadata.storage_data` into tables in `manifest`."""
    file_numbers = {file.name: number for number, file in enumerate(manifest.files)}
    originals: dict[tuple[int, int, bool], int] = {}
    tables: dict[int, _Table] = defaultdict(list)
    for alias, rank, (name, offset), own, (location, shape) in list(_aliased(metadata)):
        if name in file_numbers and location.relative_path in file_numbers:
            original = originals.setdefault((file_numbers[name], offset, own), len(originals))
            file = file_numbers[location.relative_path]
            tables[rank].append((original, file, location.offset, location.length, shape))
            del metadata.storage_data[alias]
    manifest.originals = list(originals)
    manifest.copies = {rank: msgspec.msgpack.encode(table) for rank, table in tables.items()}


class Copies:
    """A checkpoint's copies, in either form. A rank's table is expanded when first asked for."""

    def __init__(self, metadata: Metadata, manifest: Manifest | None) -> None:
        self._metadata = metadata
        self._manifest = manifest
        self._packed = dict(manifest.copies) if manifest else {}
        self._tables: dict[int, dict[Place, Copy]] = defaultdict(dict)
        self._differing: set[Place] = set()
        for _, rank, place, own, copy in _aliased(metadata):
            self._tables[rank][place] = copy
            if own:
                self._differing.add(place)
        if manifest:
            self._differing.update(
                (manifest.files[file].name, offset)
                for file, offset, own in manifest.originals
                if own
            )
        self._ranks = sorted({*self._tables, *self._packed})

    def of_rank(self, rank: int) -> dict[Place, Copy]:
        if rank in self._packed:
            self._tables[rank].update(self._unpack(self._packed.pop(rank)))
        return self._tables[rank]

    def of_item(self, original: StorageInfo) -> dict[int, Copy]:
        place = place_of(original)
        return {rank: copy for rank in self._ranks if (copy := self.of_rank(rank).get(place))}

    @functools.cached_property
    def per_rank_keys(self) -> frozenset[str]:
        """The keys under which ranks saved different values."""
        if not self._differing:
            return frozenset()
        return frozenset(
            index.fqn
            for index, location in self._metadata.storage_data.items()
            if place_of(location) in self._differing
        )

    def own_values(self, key: str) -> dict[int, Copy]:
        """Each rank's value of a per-rank key, the lowest rank's first."""
        index = whole_index(self._metadata, key)
        original = self._metadata.storage_data[index]
        shape = stored_shape(self._metadata, index)
        lowest = Copy(original, None if shape is None else tuple(shape))
        return {names.writer_of(original.relative_path) or 0: lowest, **self.of_item(original)}

    def _unpack(self, table: bytes) -> dict[Place, Copy]:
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
