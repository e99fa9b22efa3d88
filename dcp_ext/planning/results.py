"""Where a rank has written its items, on its way to the coordinator's table of all locations.

It travels as packed columns. A column that the coordinator has from the last save is sent as its
digest alone, and the coordinator remembers which rows of the table it belongs in.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.errors import CheckpointError
from dcp_ext.format.blocks import FileRecord
from dcp_ext.format.catalog import Shape, encode_copies, is_alias, parse_alias
from dcp_ext.format.index import EncodedEntries, LocationTable, Offset, Row, RowNumbers, Rows
from dcp_ext.format.manifest import Manifest
from dcp_ext.planning.packing import pack, unpack
from dcp_ext.tensors.buffers import checksum_of

Column: TypeAlias = bytes | int  # packed, or the digest of that
Columns: TypeAlias = dict[int, Any]  # unpacked, by digest


class _Items(NamedTuple):
    """A rank's items of one kind. Tensors keep their places when other values grow."""

    keys: Column  # and the number of each one's chunk
    chunks: Column
    places: Column  # a file's number on this rank, an offset and a length


@dataclass(frozen=True)
class Written(WriteResult):
    file: FileRecord
    mirror_failure: CheckpointError | None


@dataclass
class Results(Sequence[WriteResult]):
    files: list[FileRecord]
    kinds: list[_Items]
    mirror_failure: CheckpointError | None = None
    raw_size: int = 0

    @classmethod
    def of(cls, files: list[FileRecord], rows: Iterable[Row], **more: Any) -> "Results":
        by_kind = defaultdict(list)
        for row in rows:
            by_kind[is_alias(row[0]), row[1] is None].append(row)
        return cls(files, list(map(_packed, by_kind.values())), **more)

    def without(self, known: Container[int]) -> "Results":
        def short(column: Any) -> Column:
            return digest if (digest := checksum_of(column)) in known else column

        return replace(self, kinds=[_Items(*map(short, items)) for items in self.kinds])

    def __len__(self) -> int:
        return len(self._results)

    @overload
    def __getitem__(self, at: int) -> WriteResult: ...

    @overload
    def __getitem__(self, at: slice) -> Sequence[WriteResult]: ...

    def __getitem__(self, at: Any) -> Any:
        return self._results[at]

    @functools.cached_property
    def _results(self) -> list[WriteResult]:
        return list(self.expanded({}))

    def expanded(self, known: Columns) -> Iterator[WriteResult]:
        for items in self.kinds:
            (keys, numbers), chunks, places = (
                known[each] if isinstance(each, int) else unpack(each) for each in items
            )
            for key, number, (at, offset, length) in zip(
                keys, numbers, places.tolist(), strict=True
            ):
                file, index = self.files[at], MetadataIndex(key, chunks[number])
                location = StorageInfo(file.name, offset, length, file.transforms or None)
                yield Written(index, length, location, file, self.mirror_failure)


def _packed(rows: Sequence[Row]) -> _Items:
    chunks: dict[Offset, int] = {}
    numbers = [chunks.setdefault(row[1], len(chunks)) for row in rows]
    offsets = [chunk if chunk is None else tuple(chunk) for chunk in chunks]
    places = np.array([row[2:] for row in rows], np.int64)
    return _Items(pack(([row[0] for row in rows], numbers)), pack(offsets), pack(places))


class _Keys(NamedTuple):
    """An item's row is its key's first, plus a position that all items of a group share."""

    firsts: Rows
    groups: Rows
    examples: list[tuple[str, int]]  # a key of each group, and the number of its chunk


class _Copies(NamedTuple):
    rank: int
    originals: Rows  # twice the original's row, and one more for an own value
    shapes: list[Shape]


class Locator:
    """The coordinator's side, for one set of entries. It may serve any number of saves."""

    def __init__(self, metadata: Metadata) -> None:
        self.numbers = RowNumbers(metadata.state_dict_metadata)
        self.known: list[Columns] = []  # what each rank sent for the last save
        self.encoded: EncodedEntries | None = None  # once a reader has accepted them
        self._keys: dict[int, _Keys] = {}
        self._found: dict[tuple[int, int], Rows | _Copies] = {}

    def locate(
        self,
        results: Sequence[Results],
        known: Sequence[Columns],
        metadata: Metadata,
        into: Manifest,
    ) -> LocationTable:
        """Builds the table. An unwritten item gets the file -1, and an unlisted one a KeyError."""
        rows = np.full((self.numbers.count, 3), -1, np.int64)
        files: list[FileRecord] = []
        copies, all_columns = [], []
        unpacked: Columns = {}
        for of_rank, earlier in zip(results, known, strict=True):
            columns: Columns = {}
            for items in of_rank.kinds:
                digests = [each if isinstance(each, int) else checksum_of(each) for each in items]
                for digest, column in zip(digests, items, strict=True):
                    if digest not in unpacked:
                        is_known = isinstance(column, int)
                        unpacked[digest] = earlier[digest] if is_known else unpack(column)  # type: ignore[arg-type]
                    columns[digest] = unpacked[digest]
                found = self._find(digests[0], digests[1], columns, metadata)
                places = columns[digests[2]] + (len(files), 0, 0)
                if isinstance(found, _Copies):
                    copies.append((found, places))
                else:
                    rows[found] = places
            files += of_rank.files
            all_columns.append(columns)
        self.known, into.files = all_columns, files
        _put_copies(copies, rows, into)
        return LocationTable(self.numbers, [(file.name, file.transforms) for file in files], rows)

    def _find(self, keys: int, chunks: int, columns: Columns, metadata: Metadata) -> Rows | _Copies:
        if (keys, chunks) not in self._found:
            (names, numbers), offsets = columns[keys], columns[chunks]
            if is_alias(names[0]):
                items = zip(names, map(offsets.__getitem__, numbers), strict=True)
                self._found[keys, chunks] = self._copies(items, metadata)
            else:
                if keys not in self._keys:
                    self._keys[keys] = self._grouped(names, numbers)
                firsts, groups, examples = self._keys[keys]
                positions = [self.numbers.position(key, offsets[at]) for key, at in examples]
                self._found[keys, chunks] = firsts + np.array(positions)[groups]
        return self._found[keys, chunks]

    def _grouped(self, keys: Sequence[str], numbers: Sequence[int]) -> _Keys:
        entries, examples, groups = self.numbers.entries, dict[object, Any](), []
        for key, number in zip(keys, numbers, strict=True):
            layout = id(getattr(entries[key], "chunks", None)), number
            groups.append(examples.setdefault(layout, (len(examples), (key, number)))[0])
        firsts = np.array([self.numbers.first[key] for key in keys])
        return _Keys(firsts, np.array(groups), [example for _, example in examples.values()])

    def _copies(self, items: Iterable[tuple[str, Offset]], metadata: Metadata) -> _Copies:
        ranks, originals, shapes = set[int](), [], []
        for key, offset in items:
            if not (alias := parse_alias(metadata, key, offset)) or ranks - {alias.rank}:
                raise KeyError(key)
            ranks.add(alias.rank)
            row = self.numbers.find(alias.original.fqn, alias.original.offset)
            originals.append(2 * row + alias.is_own_value)
            shapes.append(alias.shape)
        return _Copies(ranks.pop(), np.array(originals), shapes)


def _put_copies(copies: list[tuple[_Copies, Rows]], rows: Rows, manifest: Manifest) -> None:
    if not copies:
        return
    originals = np.unique(np.concatenate([each.originals for each, _ in copies]))
    manifest.originals = [
        (file, offset if length else ~offset, bool(code % 2))
        for code, (file, offset, length) in zip(
            originals, rows[originals // 2].tolist(), strict=True
        )
    ]
    tables: dict[int, list[Any]] = defaultdict(list)
    for each, places in copies:
        numbers = originals.searchsorted(each.originals).tolist()
        tables[each.rank] += zip(numbers, *places.T.tolist(), each.shapes, strict=True)
    manifest.copies = encode_copies(tables)
