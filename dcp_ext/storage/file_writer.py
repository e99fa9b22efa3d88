"""Writes one data file: workers encode its blocks side by side and append them in turn."""

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, TypeAlias

from torch.distributed.checkpoint.planner import SavePlanner, WriteItem

from dcp_ext.errors import CheckpointError, CorruptCheckpointError
from dcp_ext.format.buffers import BLOCK_SIZE, Arena, Bytes, as_bytes, checksum
from dcp_ext.format.codec import Codec
from dcp_ext.format.footer import BlockRecord, ItemRecord, decode_footer, encode_footer
from dcp_ext.format.manifest import FileRecord
from dcp_ext.format.streams import BlockCutter
from dcp_ext.format.transform import FRAMED
from dcp_ext.planning.replicas import planned_size
from dcp_ext.storage.directory import Appender
from dcp_ext.storage.outgoing import OutgoingItem, Span, spans_of
from dcp_ext.storage.pipeline import Pipeline, Task
from dcp_ext.storage.worker import Worker

# Stock's `transform_save_stream`.
Transform: TypeAlias = Callable[[WriteItem, io.IOBase], tuple[IO[bytes], list[str]]]
_Encoded: TypeAlias = tuple[list[BlockRecord], list[Bytes]]  # blocks, and their stored bytes

_MOST_SPANS_PER_TASK = 768


@dataclass(frozen=True)
class WriteJob:
    """What the files of one rank's save have in common."""

    planner: SavePlanner
    pipeline: Pipeline
    create: Callable[[str, int], Appender]
    one_at_a_time: bool  # finish each item before the next is resolved
    compress: bool
    transform: Transform | None
    advance: Callable[[int], None]


class FileWriter:
    def __init__(self, name: str, write_items: Sequence[WriteItem]) -> None:
        self.name = name
        self.items: list[OutgoingItem] = []
        self.record = FileRecord(name, 0, 0, 0, [])
        self._write_items = write_items
        self._file: Appender | None = None
        self._size = 0
        self._transformed: IO[bytes] | None = None

    def submit(self, job: WriteJob) -> Iterator[None]:
        """Submits one task for each step of the iterator, so that files can take turns."""
        previous: Task | None = None
        for spans, size in self._batches(job):
            work = functools.partial(self._write, job, spans, previous)
            previous = job.pipeline.submit(work, size, previous)
            job.pipeline.then(functools.partial(job.advance, size))
            yield
        job.pipeline.submit(functools.partial(self._close, job, previous), 0, previous)

    def discard(self) -> None:
        if self._file:
            self._file.discard()

    def _batches(self, job: WriteJob) -> Iterator[tuple[list[Span], int]]:
        limit = job.pipeline.budget.task_size
        batch: list[Span] = []
        size = 0
        for write_item in self._write_items:
            for span in spans_of(write_item, job.planner.resolve_data(write_item), limit):
                length = span.stop - span.start
                # Envelopes may overshoot, or each would be a task between two full ones.
                if size + length > limit + BLOCK_SIZE // 8 or len(batch) == _MOST_SPANS_PER_TASK:
                    yield batch, size
                    batch, size = [], 0
                batch.append(span)
                size += length
            if job.one_at_a_time:
                yield batch, size
                batch, size = [], 0
                job.pipeline.drain()
        yield batch, size

    def _write(
        self, job: WriteJob, spans: list[Span], previous: Task | None, worker: Worker
    ) -> None:
        contents = [span.data(worker, compress=job.compress) for span in spans]
        worker.await_copies()
        encoded = [
            _encode(content, span, worker, compress=job.compress)
            for span, content in zip(spans, contents, strict=True)
        ]
        if previous:
            job.pipeline.wait_for(previous)
        if self._file is None:
            self._file = job.create(self.name, sum(map(planned_size, self._write_items)))
        for span, (blocks, parts) in zip(spans, encoded, strict=True):
            item = span.item
            if not self.items or self.items[-1] is not item:
                self._begin(item, job)
            if self._transformed:
                for part in parts:
                    self._transformed.write(part.data)
                if span.is_last:
                    self._transformed.close()
                    self._cutter.close()
            else:
                item.record.blocks += blocks
                self._size += sum(map(len, parts))
        if not job.transform:
            self._file.write([part for _, parts in encoded for part in parts])

    def _begin(self, item: OutgoingItem, job: WriteJob) -> None:
        self.items.append(item)
        item.record.offset = self._size
        if job.transform:
            # What comes out of a user's transform is opaque, and gets blocks of its own.
            item.record = ItemRecord(self._size, [])
            self._cutter = BlockCutter(self._append_opaque)
            self._transformed, descriptors = job.transform(item.write_item, self._cutter)
            # Stock lists them in the order of applying, but undoes them in the order listed.
            item.transforms += reversed(descriptors)
        if job.compress:
            item.transforms.append(FRAMED)

    def _append_opaque(self, block: Bytes) -> None:
        assert self._file
        self.items[-1].record.blocks.append(BlockRecord(len(block), len(block), checksum([block])))
        self._file.write([block])
        self._size += len(block)

    def _close(self, job: WriteJob, previous: Task | None, _: Worker) -> None:
        assert previous
        job.pipeline.wait_for(previous)
        assert self._file
        footer = encode_footer([item.record for item in self.items])
        try:
            decode_footer(footer)
        except CorruptCheckpointError as error:
            raise CheckpointError(f"No reader would accept {self.name!r}: {error}.") from None
        self._file.write([footer])
        self._file.close()
        transforms = self.items[0].transforms
        self.record = FileRecord(self.name, self._size, len(footer), checksum([footer]), transforms)


def _encode(content: bytes | Bytes, span: Span, worker: Worker, *, compress: bool) -> _Encoded:
    if isinstance(content, bytes):
        return _encode_envelope(content, compress)
    records, stored = [], []
    for start in range(0, len(content), BLOCK_SIZE):
        block = content[start : start + BLOCK_SIZE]
        parts = [block]
        if compress:
            is_split = span.splits_on_device
            parts = worker.codec.encode(block, span.planes, worker.arena, is_split=is_split)
        records.append(BlockRecord(sum(map(len, parts)), len(block), checksum(parts)))
        stored += parts
    return records, stored


@functools.lru_cache(maxsize=2048)
def _encode_envelope(half: bytes, compress: bool) -> _Encoded:
    parts = Codec().encode(as_bytes(half), 1, Arena(0)) if compress else [as_bytes(half)]
    return [BlockRecord(sum(map(len, parts)), len(half), checksum(parts))], parts
