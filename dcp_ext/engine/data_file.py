"""Data files that are being read. They turn to other copies for what is missing or damaged."""

import bisect
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from dcp_ext.audit import records
from dcp_ext.compat.internals import StorageInfo
from dcp_ext.engine.discovery import find_base
from dcp_ext.engine.pipeline import Worker
from dcp_ext.engine.read_loop import BlockRead, BufferSink, coalesce, fill_sinks
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StorageError, located, logger
from dcp_ext.format import names
from dcp_ext.format.archive import HEAD_SIZE, find_tensor
from dcp_ext.format.blocks import (
    BaseFile,
    Block,
    DeltaTable,
    FileRecord,
    ItemRecord,
    RawFile,
    StoredItem,
    decode_delta_table,
    decode_footer,
    from_record,
    raw_tensor,
    stock_stream,
    stock_tensor,
)
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.codec import raw_header
from dcp_ext.format.manifest import Base
from dcp_ext.fs.directory import Directory, RangeReader, with_fallback
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, checksum, empty_bytes

T = TypeVar("T")

ADVICE = "Restore the file, or load an earlier checkpoint."


class FileHolder(Protocol):
    """A `Directory`, or what stands in for one, such as a rank that reads its own on request."""

    is_local: bool

    def url_of(self, name: str) -> str: ...

    def sibling(self, name: str) -> "FileHolder": ...

    def size(self, name: str) -> int | None: ...

    def reader(self, name: str) -> RangeReader: ...


class _Tier:
    """One of the places that may have the file."""

    def __init__(self, directory: FileHolder, name: str, *, is_fallback: bool) -> None:
        self.directory, self.is_fallback = directory, is_fallback
        self.url, self.reader = directory.url_of(name), directory.reader(name)


class DataFile:
    """Reads a data file from `directory`, or else from `others`. After `open`, any thread may."""

    def __init__(
        self,
        name: str,
        record: FileRecord | RawFile | None,
        directory: FileHolder,
        others: Sequence[FileHolder] = (),
    ) -> None:
        self.name = name
        self.counts = records.File(file=name, writer_rank=names.writer_of(name))
        self._record = record
        self._tiers = [_Tier(directory, name, is_fallback=False)]
        for each in others:
            self._tiers.append(_Tier(each, name, is_fallback=isinstance(each, Directory)))
        self.footer = empty_bytes(0)
        self._items: dict[int, ItemRecord] = {}
        self._counting = threading.Lock()

    @property
    def url(self) -> str:
        return self._tiers[0].url

    @property
    def is_local(self) -> bool:
        return self._tiers[0].directory.is_local

    def open(self, needed_size: int) -> None:
        """Checks that the file is there, whole, and of this save."""
        sound = self._first_success(lambda tier: self._check(tier, needed_size))
        self._tiers = self._tiers[self._tiers.index(sound) :]

    def close(self) -> None:
        for tier in self._tiers:
            tier.reader.close()

    def item(self, key: str, location: StorageInfo, task_size: int, *, in_part: bool) -> StoredItem:
        """Returns the item at `location`. `in_part` says that only some of it is wanted."""
        with NamingDamage(key, self.url):
            if isinstance(self._record, RawFile):
                block_size = task_size if self.is_local else BLOCK_SIZE
                return raw_tensor(key, location, self._record, block_size)
            if self._record:
                return from_record(key, location, self._items.get(location.offset))
            # Finding the tensor in a stock archive costs a request, which a small one is not worth.
            worth_finding = location.length > (16 * HEAD_SIZE if in_part else task_size)
            if worth_finding and not location.transform_descriptors:
                head = empty_bytes(HEAD_SIZE)
                self.read_into(location.offset, [head])
                if found := find_tensor(head.tobytes()):
                    return stock_tensor(key, location, *found)
            return stock_stream(key, location, task_size)

    def item_at(self, key: str, offset: int) -> StoredItem:
        """Returns the item at `offset`, for a delta, which knows no more of its base's items."""
        assert isinstance(self._record, FileRecord)
        record, transforms = self._items.get(offset), self._record.transforms or None
        length = record.stored_size if record else 1
        return from_record(key, StorageInfo(self.name, offset, length, transforms), record)

    def chunks(self, size: int) -> Iterator[Bytes]:
        """Yields all bytes of a file that has a block table, verified, about `size` at a time."""
        record = self._record
        assert isinstance(record, FileRecord)
        try:
            self.open(record.size)
            for group, total in coalesce(self._all_blocks(record), size):
                start, chunk = group[0][1].offset, empty_bytes(total)
                self.read_into(start, [chunk])
                for _, block, length in group:
                    part = chunk[block.offset - start :][:length]
                    if not block.is_intact(part):
                        self.read_again(None, block, part)
                yield chunk
        finally:
            self.close()

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        self._first_success(lambda tier: self._read(tier, offset, buffers))

    def read_again(self, key: str | None, block: Block, buffer: Bytes) -> None:
        """Fetches a block that failed its checksum. Even the first tier gets a second chance."""

        def attempt(tier: _Tier) -> None:
            self._read(tier, block.offset, [buffer])
            if block.is_intact(buffer):
                return
            if key is None:
                raise _damage(f"{tier.url!r} fails its checksum at byte {block.offset}", tier.url)
            raise _damage(
                f"Block {block.number} of {key!r} in {tier.url!r} fails its checksum. "
                "Any state dict that was being filled is now partly loaded",
                tier.url,
                key,
            )

        self._first_success(attempt)

    def _all_blocks(self, record: FileRecord) -> Iterator[tuple[None, Block, int]]:
        """The whole file as reads for `coalesce`, in which the footer is one more block."""
        stored = [(b.stored_size, b.checksum) for item in self._items.values() for b in item.blocks]
        stored.append((record.footer_size, record.footer_checksum))
        offset = 0
        for number, (size, known) in enumerate(stored):
            yield None, Block(number, offset, size, -1, size, known), size
            offset += size

    def _first_success(self, attempt: Callable[[_Tier], T]) -> T:
        """Tries each tier in turn. If all fail, it raises their errors as one."""
        failures: list[CheckpointError] = []
        for tier in self._tiers:
            if failures:
                logger.info("Turning to the fallback %r. %s", tier.url, failures[-1])
            try:
                return attempt(tier)
            except (CorruptCheckpointError, StorageError) as error:
                if len(self._tiers) == 1:
                    raise
                failures.append(error)
        raise functools.reduce(with_fallback, failures)

    def _read(self, tier: _Tier, offset: int, buffers: Sequence[Bytes]) -> None:
        tier.reader.read_into(offset, buffers)
        size = sum(map(len, buffers))
        with self._counting:
            self.counts.requests += 1
            self.counts.stored_bytes += size
            self.counts.fallback_bytes += size if tier.is_fallback else 0

    def _check(self, tier: _Tier, needed_size: int) -> _Tier:
        size, record = tier.directory.size(self.name), self._record
        if size is None:
            raise _damage(f"{tier.url!r} is missing", tier.url)
        if size < needed_size or (record and size != record.size):
            expected = record.size if record else f"at least {needed_size}"
            raise _damage(
                f"{tier.url!r} has {size} bytes, not {expected}: it was cut short, or it is from "
                "another rank or save",
                tier.url,
            )
        if isinstance(record, FileRecord):
            with closing(tier.reader):
                self.footer = self._read_footer(tier, record)
            with NamingDamage(None, tier.url):
                self._items = decode_footer(self.footer)
        return tier

    def _read_footer(self, tier: _Tier, record: FileRecord) -> Bytes:
        footer = empty_bytes(record.footer_size)
        for _ in range(2):  # The damage may have happened on the way.
            self._read(tier, record.footer_offset, [footer])
            if checksum([footer]) == record.footer_checksum:
                return footer
        raise _damage(
            f"The block table of {tier.url!r} is not the one that was saved: the file is "
            "damaged, or it is from another rank or save",
            tier.url,
        )


class NamingDamage(AbstractContextManager[object]):
    """A context that adds the key and the file to a parser's `CorruptCheckpointError`."""

    def __init__(self, key: str | None, url: str) -> None:
        self._key, self._url = key, url

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CorruptCheckpointError) and error.file is None:
            subject = "The block table" if self._key is None else repr(self._key)
            named = type(error)(f"{subject} in {self._url!r} is damaged: {error}. {ADVICE}")
            raise located(named, file=self._url, key=self._key) from None


def _damage(problem: str, url: str, key: str | None = None) -> CorruptCheckpointError:
    return located(CorruptCheckpointError(f"{problem}. {ADVICE}"), file=url, key=key)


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
    """A delta's data file, read together with the files of its bases as if they were one.

    In that one file, a block is a *stack*: the frame that last stored it whole, then each
    difference since. So all that reads, routes or passes on blocks works on a delta as on any
    checkpoint. If the save `held` is a base, stacks are cut off just above it.
    """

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
