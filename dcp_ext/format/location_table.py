"""`Metadata.storage_data` as a table, so that no rank builds objects for other ranks' items."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    MetadataIndex,
    TensorStorageMetadata,
)

from dcp_ext.pauses import collector_paused
from dcp_ext.torch_compat import StorageInfo

Offset: TypeAlias = tuple[int, ...] | None  # of a chunk in its tensor; None for any other value
DataFileName: TypeAlias = tuple[str, list[str]]  # and the transforms of its items
Row: TypeAlias = tuple[str, Offset, int, int, int]  # an item, its file's number, offset and length
Rows: TypeAlias = npt.NDArray[np.int64]  # those three numbers for many items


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
