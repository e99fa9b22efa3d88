"""One data file that is being read. It turns to other copies for what is missing or damaged."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Protocol, TypeVar

from dcp_ext.audit import records
from dcp_ext.compat.internals import StorageInfo
from dcp_ext.engine.read_loop import coalesce
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StorageError, located, logger
from dcp_ext.format import names
from dcp_ext.format.archive import HEAD_SIZE, find_tensor
from dcp_ext.format.blocks import (
    Block,
    FileRecord,
    ItemRecord,
    RawFile,
    StoredItem,
    decode_footer,
    from_record,
    raw_tensor,
    stock_stream,
    stock_tensor,
)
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
