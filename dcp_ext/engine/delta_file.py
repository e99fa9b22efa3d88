"""A delta's data file, read together with the files of its bases as if they were one.

In that one file, a block is a *stack*: the frame that last stored it whole, then each difference
since. So all that reads, routes or passes on blocks works on a delta as on any checkpoint.
"""

import bisect
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from dcp_ext.audit import records
from dcp_ext.compat.internals import StorageInfo
from dcp_ext.engine.data_file import ADVICE, DataFile, FileHolder, NamingDamage
from dcp_ext.engine.discovery import find_base
from dcp_ext.engine.pipeline import Worker
from dcp_ext.engine.read_loop import BlockRead, BufferSink, fill_sinks
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, located
from dcp_ext.format.blocks import (
    BaseFile,
    Block,
    DeltaTable,
    FileRecord,
    StoredItem,
    decode_delta_table,
)
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.codec import raw_header
from dcp_ext.format.manifest import Base
from dcp_ext.fs.directory import Directory
from dcp_ext.tensors.buffers import Bytes


@dataclass(eq=False)
class _Layer:
    """An open file of the delta itself or of one of its bases."""

    depth: int  # 0 for the delta itself, 1 for its base
    file: DataFile

    @functools.cached_property
    def table(self) -> DeltaTable:
        """The file's table of bases, decoded on demand, since a save needs only the top one."""
        with NamingDamage(None, self.file.url):
            return decode_delta_table(self.file.footer)


class _Part(NamedTuple):
    """A frame of a stack, or the header that makes a frame of an uncompressed block."""

    key: str
    layer: _Layer
    content: Block | Bytes


class DeltaFile:
    """A `DataFile` for a delta. If the save `held` is a base, stacks are cut off just above it."""

    def __init__(
        self,
        record: FileRecord,
        bases: Sequence[Base],
        directory: Directory,
        others: Sequence[FileHolder],
        held: str | None,
    ) -> None:
        self.own = DataFile(record.name, record, directory, others)
        self.name, self.counts, self.is_local = record.name, self.own.counts, directory.is_local
        self._top = _Layer(0, self.own)
        self._bases, self._directory, self._others = bases, directory, others
        self._cut = next((at for at, base in enumerate(bases, 1) if base.save_id == held), None)
        self._layers: dict[tuple[int, str], _Layer] = {}
        self._items: dict[int, StoredItem] = {}
        self._parts: list[_Part] = []
        self._edges = [0]  # of the parts
        self._stacking = threading.Lock()  # Threads may share an open checkpoint.

    @property
    def url(self) -> str:
        return self.own.url

    @property
    def table(self) -> DeltaTable:
        return self._top.table

    @property
    def base_counts(self) -> list[records.File]:
        return [layer.file.counts for layer in self._layers.values()]

    def open(self, needed_size: int) -> None:
        self.own.open(needed_size)
        with NamingDamage(None, self.url):
            if any(each.depth > len(self._bases) for each in self.table.base_files):
                raise CorruptCheckpointError("it has more bases than the metadata")
        needed = [each for each in self.table.base_files if not self._cut or each.depth < self._cut]
        self._directory.for_each(needed, self._open_base)

    def close(self) -> None:
        self.own.close()

    def item(self, key: str, location: StorageInfo, task_size: int, *, in_part: bool) -> StoredItem:
        """Returns an item of stacks. Items lie in the order in which they are first asked for."""
        with self._stacking:
            if location.length and location.offset in self._items:
                return self._items[location.offset]
            item = self.own.item(key, location, task_size, in_part=in_part)
            if item.blocks:
                with NamingDamage(key, self.url):
                    item = self._items[location.offset] = self._stacked(item)
            return item

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        """Reads stacks, with a request to each file that has a part. It verifies the parts."""
        reads: dict[_Layer, list[BlockRead]] = defaultdict(list)
        for (key, layer, content), place in self._parts_in(offset, buffers):
            if isinstance(content, Block):
                reads[layer].append((BufferSink(key, {content.number: place}), content, 0))
            else:
                place[:] = content
        self._directory.for_each(reads, lambda layer: self._read_layer(layer, reads[layer]))

    def read_again(self, key: str, block: Block, buffer: Bytes) -> None:
        raise AssertionError("A stack has no checksum to fail.")

    def _read_layer(self, layer: _Layer, reads: list[BlockRead]) -> None:
        reads.sort(key=lambda each: each[1].offset)
        try:
            fill_sinks(layer.file, reads, 0, Worker(0, has_own_thread=False))
        except CorruptCheckpointError as error:
            if layer is self._top:
                raise
            raise self._base_error(self._bases[layer.depth - 1], error) from None
        finally:
            if layer is not self._top:  # A long chain would use up the descriptors.
                layer.file.close()

    def _open_base(self, wanted: BaseFile) -> None:
        base, record = self._bases[wanted.depth - 1], wanted.record
        try:
            file = self._base_file(base, record)
        except CorruptCheckpointError as error:
            raise self._base_error(base, error) from None
        file.counts.file = f"../{base.name}/{record.name}"
        self._layers[wanted.depth, record.name] = _Layer(wanted.depth, file)

    def _base_file(self, base: Base, record: FileRecord) -> DataFile:
        """Opens a base's file by its folder's name, or by its save's id if that has changed."""
        others = [each.sibling(base.name) for each in self._others]
        file = DataFile(record.name, record, self._directory.sibling(base.name), others)
        try:
            file.open(0)
        except CorruptCheckpointError:
            tiers = [at for at in (self._directory, *self._others) if isinstance(at, Directory)]
            found = [folder for tier in tiers if (folder := find_base(tier, base))]
            if not found:
                raise
            file = DataFile(record.name, record, found[0], found[1:])
            file.open(0)
        return file

    def _stacked(self, top: StoredItem) -> StoredItem:
        """Makes stacks of the item's blocks, going down the chain until each is whole."""
        stacks: list[list[_Part]] = [[] for _ in top.blocks]
        layer, item, held_at = self._top, top, None
        rebuilt = checksums = layer.table.rebuilt_checksums(top)
        pending: Sequence[int] = range(len(stacks))
        while True:
            for number in pending:
                block = item.blocks[number]
                if block.size:
                    stacks[number].append(_Part(top.key, layer, block))
                if not item.location.transform_descriptors:
                    stacks[number].append(_Part(top.key, layer, raw_header(block.size)))
            pending = [number for number in pending if checksums[number] is not None]
            if not pending:
                break
            base, offset = layer.table.base_of(item)
            depth = layer.depth + base.depth
            if depth == self._cut:
                held_at = base.record.name, offset
                break
            if (depth, base.record.name) not in self._layers:
                raise CorruptCheckpointError("its block table lacks a file of its bases")
            layer = self._layers[depth, base.record.name]
            item = layer.file.item_at(top.key, offset)
            if _form(item) != _form(top):
                raise CorruptCheckpointError("its base has another form")
            checksums = layer.table.rebuilt_checksums(item)
        blocks = list(map(self._append, top.blocks, stacks, rebuilt))
        size = sum(block.size for block in blocks)
        return StoredItem(top.key, top.location, top.layout, blocks, True, False, size, held_at)

    def _append(self, block: Block, stack: list[_Part], rebuilt: int | None) -> Block:
        """Gives `stack` the next place in the joined file, and returns it as a block."""
        start = self._edges[-1]
        for part in reversed(stack):
            self._parts.append(part)
            self._edges.append(self._edges[-1] + part.content.size)
        size = self._edges[-1] - start
        return Block(block.number, start, size, block.start, block.raw_size, None, rebuilt)

    def _parts_in(self, offset: int, buffers: Sequence[Bytes]) -> Iterator[tuple[_Part, Bytes]]:
        at = bisect.bisect_left(self._edges, offset)
        for buffer in buffers:
            while len(buffer):
                size = self._edges[at + 1] - self._edges[at]
                yield self._parts[at], buffer[:size]
                buffer, at = buffer[size:], at + 1

    def _base_error(self, base: Base, error: CheckpointError) -> CheckpointError:
        cause = str(error).removesuffix(f" {ADVICE}")
        named = type(error)(
            f"{self._directory.url!r} is a delta, and needs its base {base.name!r} beside it, "
            f"which is missing, replaced or damaged: {cause} {ADVICE}"
        )
        return located(named, file=error.file, key=error.key)


StoredFile: TypeAlias = DataFile | DeltaFile


def stored_file(
    name: str,
    catalog: Catalog,
    directory: FileHolder,
    others: Sequence[FileHolder] = (),
    held: str | None = None,
) -> StoredFile:
    """Returns the data file `name`, not yet opened, as a `DeltaFile` if it is a delta's."""
    record = catalog.record_of(name)
    if isinstance(record, FileRecord) and record.is_delta:
        assert isinstance(directory, Directory)
        return DeltaFile(record, catalog.bases, directory, others, held)
    return DataFile(name, record, directory, others)


def _form(item: StoredItem) -> object:
    return item.layout, [block.raw_size for block in item.blocks[1:-1]]
