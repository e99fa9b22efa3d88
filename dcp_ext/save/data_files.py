"""Writes one rank's data files: workers encode blocks side by side, and append them in turn."""

import functools
import heapq
import io
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple, TypeAlias

import msgspec
import numpy as np
import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from dcp_ext.engine.pipeline import Pipeline, Task, Worker
from dcp_ext.engine.resources import (
    DEFAULT_MEMORY_LIMIT,
    REMOTE_THREADS,
    Budget,
    fair_share,
    most_open_files,
)
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StateMismatchError
from dcp_ext.format.archive import envelope
from dcp_ext.format.blocks import (
    BlockRecord,
    FileRecord,
    ItemRecord,
    block_size_for,
    decode_footer,
    encode_footer,
)
from dcp_ext.format.codec import Codec, plane_count
from dcp_ext.format.transform import DELTA, FRAMED, BlockCutter
from dcp_ext.fs.directory import Appender, Directory
from dcp_ext.fs.local import DirectIO, LocalDirectory
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.fs.remote.upload import Senders
from dcp_ext.save.base import ItemComparison, RankComparison
from dcp_ext.tensors.buffers import BLOCK_SIZE, Arena, Bytes, MiB, as_bytes, checksum, cut
from dcp_ext.tensors.views import DTYPE_NAMES, DeviceBytes, Layout, copy_range, is_dense, memory_of

# Wraps the stream that an item is written to, and names the transforms that it applies.
Transform: TypeAlias = Callable[[io.IOBase], tuple[IO[bytes], list[str]]]
_Encoded: TypeAlias = tuple[BlockRecord, list[Bytes]]  # a block, and its stored bytes

_MOST_SPANS_PER_TASK = 768
_ENVELOPES = BLOCK_SIZE // 8

_BYTES_PER_EXTRA_FILE = 32 * MiB
_DIRECT_THREADS = 4  # They wait for the disk, which needs several requests at a time.
_LARGEST_DIRECT_WRITE = 16 * MiB


class WriteSource(msgspec.Struct, frozen=True):
    """An item to be written. `read` is called on the calling thread, when its turn has come."""

    index: MetadataIndex
    size: int | None  # of a tensor's bytes; that of another value is not known yet
    read: Callable[[], torch.Tensor | io.BytesIO]
    transform: Transform | None = None


@dataclass
class OutgoingItem:
    """An item that has been read from its source, and how it is being stored."""

    source: WriteSource
    raw_size: int
    record: ItemRecord  # its offset and blocks are filled in as it is written
    block_size: int = BLOCK_SIZE
    planes: int = 1
    comparison: ItemComparison | None = None
    transforms: list[str] = field(default_factory=list)


class BlockSpan(msgspec.Struct, frozen=True):
    """Whole blocks of one item. Half of an envelope is `bytes`, the same for all like tensors."""

    item: OutgoingItem
    content: bytes | Bytes | torch.Tensor | DeviceBytes  # A tensor is a strided one on the host.
    start: int
    stop: int
    is_last: bool = False

    @property
    def splits_on_device(self) -> bool:
        """Whether the device splits the planes for compression. A comparison needs them joined."""
        item = self.item
        return type(self.content) is DeviceBytes and item.planes > 1 and not item.comparison

    def data(self, worker: Worker, *, compress: bool) -> bytes | Bytes:
        """Returns the span's bytes on the host. They are valid after `worker.await_device()`."""
        content, start, item = self.content, self.start, self.item
        if isinstance(content, bytes | np.ndarray):
            return content[start : self.stop]
        stream = content.stream if isinstance(content, DeviceBytes) else None
        staging = worker.staging(self.stop - start, stream)
        with worker.on(stream):
            if isinstance(content, torch.Tensor):
                copy_range(content, start, torch.from_numpy(staging))
            elif compress and self.splits_on_device:
                content.download_planes(start, staging, item.planes, item.block_size)
            else:
                content.download(start, staging)
        return staging


def spans_of(
    source: WriteSource, budget: Budget, comparison: RankComparison | None
) -> Iterator[BlockSpan]:
    """Reads `source`, and cuts it into spans that fit into a task."""
    data = source.read()
    if isinstance(data, torch.Tensor) and is_dense(data):
        tensor = data.detach() if data.requires_grad else data
        return _tensor_spans(source, tensor, budget, comparison)
    if isinstance(data, io.BytesIO):
        return _stream_spans(source, data, budget.task_size)
    stream = io.BytesIO()  # Quantized, sparse and wrapper tensors are stored as stock stores them.
    torch.save(data.detach().cpu(), stream)
    return _stream_spans(source, stream, budget.task_size)


def _tensor_spans(
    source: WriteSource, tensor: torch.Tensor, budget: Budget, comparison: RankComparison | None
) -> Iterator[BlockSpan]:
    dtype, shape, total = tensor.dtype, tuple(tensor.shape), tensor.nbytes
    body = _bytes_of(source, tensor)
    compared = comparison.of(source.index, Layout(dtype, shape), body) if comparison else None
    base = compared.base if compared else None
    block_size = base.block_size if base else block_size_for(total, budget.largest_block)
    record = ItemRecord(0, [], DTYPE_NAMES[dtype], shape)
    item = OutgoingItem(source, total, record, block_size, plane_count(dtype), compared)
    # Only stock reads an envelope, and it reads no delta.
    head, tail = (b"", b"") if base else envelope(dtype, shape)
    size = max(1, budget.task_size // block_size) * block_size
    yield BlockSpan(item, head, 0, len(head))
    for start in range(0, total, size):
        yield BlockSpan(item, body, start, min(start + size, total))
    yield BlockSpan(item, tail, 0, len(tail), is_last=True)


def _stream_spans(source: WriteSource, stream: io.BytesIO, size: int) -> Iterator[BlockSpan]:
    content = as_bytes(stream.getvalue())
    item = OutgoingItem(source, len(content), ItemRecord(0, []))
    for start in range(0, len(content) or 1, size):
        stop = min(start + size, len(content))
        yield BlockSpan(item, content, start, stop, is_last=stop == len(content))


def _bytes_of(source: WriteSource, tensor: torch.Tensor) -> Bytes | torch.Tensor | DeviceBytes:
    try:
        if not tensor.nbytes:
            return as_bytes(b"")
        if tensor.is_meta:
            raise ValueError("it is on the meta device and has no values")
        if not tensor.is_cpu:
            return DeviceBytes(tensor)
        memory = memory_of(tensor)
        return tensor if memory is None else memory
    except ValueError as error:
        raise StateMismatchError(f"Cannot save {source.index.fqn!r}: {error}.") from None


@dataclass(frozen=True)
class WriteJob:
    """What the files of one rank's save have in common."""

    pipeline: Pipeline
    create: Callable[[str, int], Appender]
    one_at_a_time: bool  # finish each item before the next is read
    compress: bool
    advance: Callable[[int], None]
    comparison: RankComparison | None = None


class FileWriter:
    """Writes one data file. Workers encode its tasks side by side, and append them in order."""

    def __init__(self, name: str, sources: Sequence[WriteSource]) -> None:
        self.name = name
        self.items: list[OutgoingItem] = []
        self.record = FileRecord(name, 0, 0, 0, [])
        self._sources = sources
        self._file: Appender | None = None
        self._size = 0
        self._transformed: IO[bytes] | None = None

    def submit(self, job: WriteJob) -> Iterator[bool]:
        """Submits one task for each step of the iterator, so that files can take turns."""
        previous: Task | None = None
        for spans, size in self._batches(job):
            work = functools.partial(self._write, job, spans, previous)
            previous = job.pipeline.submit(work, size, previous)
            job.pipeline.then(functools.partial(job.advance, size))
            yield True
        job.pipeline.submit(functools.partial(self._close, job, previous), 0, previous)

    def discard(self) -> None:
        if self._file:
            self._file.discard()

    def _batches(self, job: WriteJob) -> Iterator[tuple[list[BlockSpan], int]]:
        """Groups the spans of all sources into tasks, and gives each task's size."""
        limit = job.pipeline.budget.write_size  # A large tensor's span may be a task by itself.
        batch: list[BlockSpan] = []
        size = 0
        for source in self._sources:
            for span in spans_of(source, job.pipeline.budget, job.comparison):
                length = span.stop - span.start
                # Envelopes may overshoot, or each would be a task between two full ones.
                is_full = size > _ENVELOPES and size + length > limit + _ENVELOPES
                if is_full or len(batch) == _MOST_SPANS_PER_TASK:
                    yield batch, size
                    batch, size = [], 0
                batch.append(span)
                size += length
            if job.one_at_a_time:
                yield batch, size
                job.pipeline.drain()
                batch.clear()  # The caller still refers to it, and would keep the item's memory.
                size = 0
        yield batch, size

    def _write(
        self, job: WriteJob, spans: list[BlockSpan], previous: Task | None, worker: Worker
    ) -> None:
        """One task: fetches and encodes `spans`, and appends them after the `previous` task's."""
        contents = [span.data(worker, compress=job.compress) for span in spans]
        worker.await_device()
        encoded: list[Iterable[_Encoded]] = [
            _encode_envelope(content, job.compress)
            if isinstance(content, bytes)
            else _encode_blocks(content, span, worker, job.compress)
            for span, content in zip(spans, contents, strict=True)
        ]
        # Unless the file is busy, blocks are encoded as they are written, while still in the cache.
        if previous and not previous.is_set:
            encoded = [list(blocks) for blocks in encoded]
        if previous:
            job.pipeline.wait_for(previous)
        self._append(job, zip(spans, encoded, strict=True))

    def _append(self, job: WriteJob, spans: Iterable[tuple[BlockSpan, Iterable[_Encoded]]]) -> None:
        file = self._file = self._file or job.create(self.name, total_size(self._sources))
        unwritten: list[Bytes] = []
        written, enough = self._size, job.pipeline.budget.write_size
        for span, blocks in spans:
            if not self.items or self.items[-1] is not span.item:
                self._begin(span.item, job)
            if self._transformed:
                self._transform(span, blocks, self._transformed)
                continue
            for record, parts in blocks:
                span.item.record.blocks += (record,)
                unwritten += parts
                self._size += record.stored_size
                if self._size - written >= enough:
                    file.write(unwritten)
                    unwritten, written = [], self._size
        if unwritten:
            file.write(unwritten)

    def _transform(self, span: BlockSpan, blocks: Iterable[_Encoded], stream: IO[bytes]) -> None:
        for _, parts in blocks:
            for part in parts:
                stream.write(part.data)
        if span.is_last:
            stream.close()
            self._cutter.close()

    def _begin(self, item: OutgoingItem, job: WriteJob) -> None:
        self.items.append(item)
        item.record.offset = self._size
        if item.source.transform:
            # What comes out of a user's transform is opaque, and gets blocks of its own.
            item.record = ItemRecord(self._size, [])
            self._cutter = BlockCutter(self._append_opaque)
            self._transformed, descriptors = item.source.transform(self._cutter)
            # Stock lists them in the order of applying, but undoes them in the order listed.
            item.transforms += reversed(descriptors)
        if job.compress:
            item.transforms.append(DELTA if job.comparison and job.comparison.is_delta else FRAMED)

    def _append_opaque(self, block: Bytes) -> None:
        assert self._file
        self.items[-1].record.blocks.append(BlockRecord(len(block), len(block), checksum([block])))
        self._file.write([block])
        self._size += len(block)

    def _close(self, job: WriteJob, previous: Task | None, _: Worker) -> None:
        """The last task: writes the footer, and notes the file's `record`."""
        assert previous
        job.pipeline.wait_for(previous)
        assert self._file
        compared = {item.record.offset: item.comparison for item in self.items if item.comparison}
        table = job.comparison.delta_table(compared) if job.comparison else None
        footer = encode_footer([item.record for item in self.items], table)
        try:
            decode_footer(footer)
        except CorruptCheckpointError as error:
            raise CheckpointError(f"No reader would accept {self.name!r}: {error}.") from None
        self._file.write([footer])
        self._file.close()
        transforms = self.items[0].transforms
        self.record = FileRecord(self.name, self._size, len(footer), checksum([footer]), transforms)


def _encode_blocks(
    data: Bytes, span: BlockSpan, worker: Worker, compress: bool
) -> Iterator[_Encoded]:
    item, comparison, frames = span.item, span.item.comparison, None
    if comparison and comparison.base:
        on_device = span.content if isinstance(span.content, DeviceBytes) else None
        frames = comparison.encode(span.start, data, item.planes, worker, on_device)
    elif compress:
        frames = worker.codec.encode_blocks(
            data, item.block_size, item.planes, worker.arena, is_split=span.splits_on_device
        )
    if comparison:
        comparison.keep(span.start, data)
    for number, block in enumerate(cut(data, item.block_size)):
        parts = frames[number] if frames else [block]
        size = sum(map(len, parts)) if frames else block.size
        yield BlockRecord(size, block.size, checksum(parts)), parts


@functools.lru_cache(maxsize=2048)
def _encode_envelope(half: bytes, compress: bool) -> list[_Encoded]:
    parts = Codec().encode(as_bytes(half), 1, Arena(0)) if compress else [as_bytes(half)]
    return [(BlockRecord(sum(map(len, parts)), len(half), checksum(parts)), parts)]


class WriteResources(NamedTuple):
    """A save's budget, how many files it has open at once, and how many it may write."""

    budget: Budget
    most_open: int
    most_files: int


def plan_resources(
    directories: Sequence[Directory],
    size: int,
    memory_limit: int | None,
    thread_count: int | None,
    ranks_on_host: int,
    *,
    is_direct: bool = False,
    is_delta: bool = False,
    in_background: bool = False,
) -> WriteResources:
    """Shares out a rank's memory and threads. Remote directories get half, for their parts."""
    threads = fair_share(ranks_on_host, spare=in_background)
    remotes = [each for each in directories if isinstance(each, RemoteDirectory)]
    if remotes:
        memory = (memory_limit or DEFAULT_MEMORY_LIMIT) // 2 // len(remotes)
        for remote in remotes:
            remote.senders = senders = Senders(memory, thread_count or REMOTE_THREADS)
        # Where parts go side by side, one file keeps all connections busy and is cheapest to load.
        # Elsewhere each file has one connection, for which a thread waits.
        needed = senders.most_files if any(r.service.sends_in_order for r in remotes) else 1
        threads = min(max(threads, needed, 2), thread_count or REMOTE_THREADS)
        budget = Budget.for_threads(memory_limit and memory_limit // 2, threads, is_delta=is_delta)
        most_open, files = senders.most_files, max(needed, math.ceil(size / senders.largest_file))
    else:
        threads = thread_count or (max(threads, _DIRECT_THREADS) if is_direct else threads)
        budget = Budget.for_threads(memory_limit, threads, is_delta=is_delta)
        # With one to spare, a thread that is ahead does not wait for another's file.
        most_open = files = min(budget.threads + (budget.threads > 1), most_open_files())
    for each in [each for each in directories if isinstance(each, LocalDirectory)]:
        # Each request interrupts all cores, and so a training loop or many threads.
        each.asks_for_huge_pages = budget.has_few_threads and not in_background
        if is_direct:  # The buffers take what is set aside for data on its way.
            room = budget.in_flight // len(directories) // most_open
            each.direct_io = DirectIO(min(_LARGEST_DIRECT_WRITE, room))
    return WriteResources(budget.for_size(size), most_open, files)


def total_size(sources: Sequence[WriteSource]) -> int:
    return sum(source.size or 0 for source in sources)


def partition(items: Sequence[WriteSource], most_files: int) -> list[list[WriteSource]]:
    """Shares items out among files of even size. A file takes only one write at a time."""
    sizes = [source.size or 0 for source in items]
    count = max(1, min(most_files, math.ceil(sum(sizes) / _BYTES_PER_EXTRA_FILE)))
    lightest = [(0, file) for file in range(count)]
    files: list[list[int]] = [[] for _ in range(count)]
    for number in sorted(range(len(items)), key=lambda number: -sizes[number]):
        size, file = lightest[0]
        heapq.heapreplace(lightest, (size + sizes[number], file))
        files[file].append(number)
    # Objects go last, because their odd lengths would put the tensors out of alignment.
    return [
        sorted((items[number] for number in sorted(numbers)), key=lambda item: item.size is None)
        for numbers in files
        if numbers
    ]


def write_files(files: Sequence[FileWriter], job: WriteJob, most_open: int) -> None:
    """Writes all of `files`, or removes them all."""
    waiting = deque(file.submit(job) for file in files)
    active = deque(waiting.popleft() for _ in range(min(most_open, len(files))))
    try:
        with job.pipeline:
            while active:
                steps = active.popleft()
                if next(steps, False):
                    active.append(steps)
                elif waiting:
                    active.append(waiting.popleft())
    except BaseException:
        job.pipeline.stop()
        for file in files:
            file.discard()
        raise
