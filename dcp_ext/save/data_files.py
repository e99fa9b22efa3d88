"""Writes one rank's data files: workers encode blocks side by side, and append them in turn."""

import functools
import heapq
import io
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple, TypeAlias

import msgspec
import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from dcp_ext.engine.pipeline import Pipeline, Task, Worker, caller_event
from dcp_ext.engine.resources import REMOTE_THREADS, Budget, fair_share, most_open_files
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StateMismatchError
from dcp_ext.format.archive import envelope
from dcp_ext.format.blocks import BlockRecord, ItemRecord, decode_footer, encode_footer
from dcp_ext.format.codec import Codec, plane_count
from dcp_ext.format.manifest import FileRecord
from dcp_ext.format.transform import DELTA, FRAMED, BlockCutter
from dcp_ext.fs.direct_io import DirectIO
from dcp_ext.fs.directory import Appender, Directory
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.fs.remote.upload import Senders
from dcp_ext.save.base import Comparison, ItemComparison
from dcp_ext.tensors.buffers import BLOCK_SIZE, Arena, Bytes, MiB, as_bytes, checksum
from dcp_ext.tensors.views import (
    DTYPE_NAMES,
    Layout,
    copy_range,
    copy_range_as_planes,
    is_dense,
    memory_of,
)

# Wraps the stream that an item is written to, and names the transforms that it applies.
Transform: TypeAlias = Callable[[io.IOBase], tuple[IO[bytes], list[str]]]
_Encoded: TypeAlias = tuple[list[BlockRecord], list[Bytes]]  # blocks, and their stored bytes

_MOST_SPANS_PER_TASK = 768

_BYTES_PER_EXTRA_FILE = 32 * MiB
_DIRECT_THREADS = 4  # They wait for the disk, which needs several requests at a time.
_LARGEST_DIRECT_WRITE = 16 * MiB


class Source(msgspec.Struct, frozen=True):
    """An item to be written. `read` is called on the calling thread, when its turn has come."""

    index: MetadataIndex
    size: int | None  # of a tensor's bytes; that of another value is not known yet
    read: Callable[[], torch.Tensor | io.BytesIO]
    transform: Transform | None = None


class _StagedTensor:
    """A tensor whose bytes must be gathered first: it is strided, or on a device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._ready = caller_event(tensor)

    def __len__(self) -> int:
        return self._tensor.nbytes

    @property
    def is_on_device(self) -> bool:
        return self._ready is not None

    def stage(self, start: int, stop: int, worker: Worker, planes: int) -> Bytes:
        staging = worker.staging(stop - start, self._ready)
        with worker.copying(self._ready):
            if planes > 1:
                copy_range_as_planes(self._tensor, start, torch.from_numpy(staging), planes)
            else:
                copy_range(self._tensor, start, torch.from_numpy(staging))
        return staging


@dataclass
class OutgoingItem:
    source: Source
    raw_size: int
    record: ItemRecord  # its offset and blocks are filled in as it is written
    transforms: list[str] = field(default_factory=list)
    comparison: ItemComparison | None = None


class Span(msgspec.Struct, frozen=True):
    """Whole blocks of one item. Half of an envelope is `bytes`, the same for all like tensors."""

    item: OutgoingItem
    content: bytes | Bytes | _StagedTensor
    start: int
    stop: int
    planes: int = 1
    is_last: bool = False

    @property
    def splits_on_device(self) -> bool:
        """A comparison needs the bytes in their own order."""
        is_on_device = isinstance(self.content, _StagedTensor) and self.content.is_on_device
        return is_on_device and self.item.comparison is None

    def data(self, worker: Worker, *, compress: bool) -> bytes | Bytes:
        """Valid after `worker.await_copies()`."""
        if isinstance(self.content, _StagedTensor):
            planes = self.planes if compress and self.splits_on_device else 1
            return self.content.stage(self.start, self.stop, worker, planes)
        return self.content[self.start : self.stop]


def spans_of(source: Source, size: int, comparison: Comparison | None = None) -> Iterator[Span]:
    """Reads `source`, and cuts it into spans of at most `size` bytes."""
    data = source.read()
    if isinstance(data, torch.Tensor) and is_dense(data):
        return _tensor_spans(
            source, data.detach() if data.requires_grad else data, size, comparison
        )
    return _stream_spans(source, data if isinstance(data, io.BytesIO) else _saved(data), size)


def _tensor_spans(
    source: Source, tensor: torch.Tensor, size: int, comparison: Comparison | None
) -> Iterator[Span]:
    dtype, shape, body = tensor.dtype, tuple(tensor.shape), _bytes_of(source, tensor)
    item = OutgoingItem(source, len(body), ItemRecord(0, [], DTYPE_NAMES[dtype], shape))
    item.comparison = comparison.of(source.index, Layout(dtype, shape)) if comparison else None
    # Only stock reads an envelope, and it reads no delta.
    head, tail = (b"", b"") if item.comparison and item.comparison.base else envelope(dtype, shape)
    yield Span(item, head, 0, len(head))
    for start in range(0, item.raw_size, size):
        yield Span(item, body, start, min(start + size, item.raw_size), plane_count(dtype))
    yield Span(item, tail, 0, len(tail), is_last=True)


def _stream_spans(source: Source, stream: io.BytesIO, size: int) -> Iterator[Span]:
    content = as_bytes(stream.getvalue())
    item = OutgoingItem(source, len(content), ItemRecord(0, []))
    for start in range(0, len(content) or 1, size):
        stop = min(start + size, len(content))
        yield Span(item, content, start, stop, is_last=stop == len(content))


def _bytes_of(source: Source, tensor: torch.Tensor) -> Bytes | _StagedTensor:
    try:
        if tensor.is_meta and tensor.numel():
            raise ValueError("it is on the meta device and has no values")
        memory = memory_of(tensor)
    except ValueError as error:
        raise StateMismatchError(f"Cannot save {source.index.fqn!r}: {error}.") from None
    if memory is not None:
        return memory
    return _StagedTensor(tensor) if tensor.numel() else as_bytes(b"")


def _saved(tensor: torch.Tensor) -> io.BytesIO:
    """Quantized and sparse tensors and wrapper subclasses are stored as stock stores them."""
    stream = io.BytesIO()
    torch.save(tensor.detach().cpu(), stream)
    return stream


@dataclass(frozen=True)
class WriteJob:
    """What the files of one rank's save have in common."""

    pipeline: Pipeline
    create: Callable[[str, int], Appender]
    one_at_a_time: bool  # finish each item before the next is read
    compress: bool
    advance: Callable[[int], None]
    comparison: Comparison | None = None


class FileWriter:
    def __init__(self, name: str, sources: Sequence[Source]) -> None:
        self.name = name
        self.items: list[OutgoingItem] = []
        self.record = FileRecord(name, 0, 0, 0, [])
        self._sources = sources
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
        for source in self._sources:
            for span in spans_of(source, limit, job.comparison):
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
            self._file = job.create(self.name, total_size(self._sources))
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
        if not self._transformed:
            self._file.write([part for _, parts in encoded for part in parts])

    def _begin(self, item: OutgoingItem, job: WriteJob) -> None:
        self.items.append(item)
        item.record.offset = self._size
        if transform := item.source.transform:
            # What comes out of a user's transform is opaque, and gets blocks of its own.
            item.record = ItemRecord(self._size, [])
            self._cutter = BlockCutter(self._append_opaque)
            self._transformed, descriptors = transform(self._cutter)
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
        assert previous
        job.pipeline.wait_for(previous)
        assert self._file
        compared = {item.record.offset: item.comparison for item in self.items if item.comparison}
        of_delta = job.comparison.footer_fields(compared) if job.comparison else {}
        footer = encode_footer([item.record for item in self.items], **of_delta)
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
    blocks = [content[start : start + BLOCK_SIZE] for start in range(0, len(content), BLOCK_SIZE)]
    comparison, is_split = span.item.comparison, span.splits_on_device
    if comparison and comparison.base:
        frames = comparison.encode(span.start, blocks, span.planes, worker)
    elif compress:
        frames = [
            worker.codec.encode(b, span.planes, worker.arena, is_split=is_split) for b in blocks
        ]
    else:
        frames = [[block] for block in blocks]
    if comparison:
        comparison.keep(span.start, content)
    records = [
        BlockRecord(sum(map(len, parts)), len(block), checksum(parts))
        for block, parts in zip(blocks, frames, strict=True)
    ]
    return records, [part for parts in frames for part in parts]


@functools.lru_cache(maxsize=2048)
def _encode_envelope(half: bytes, compress: bool) -> _Encoded:
    parts = Codec().encode(as_bytes(half), 1, Arena(0)) if compress else [as_bytes(half)]
    return [BlockRecord(sum(map(len, parts)), len(half), checksum(parts))], parts


class WriteResources(NamedTuple):
    budget: Budget
    most_open: int
    most_files: int


def plan_resources(
    directories: Sequence[Directory],
    size: int,
    memory_limit: int,
    thread_count: int | None,
    ranks_on_host: int,
    *,
    is_direct: bool = False,
    in_background: bool = False,
) -> WriteResources:
    """Shares out a rank's memory and threads. Remote directories get half, for their parts."""
    remotes = [each for each in directories if isinstance(each, RemoteDirectory)]
    if remotes:
        resources = _for_uploads(remotes, size, memory_limit, thread_count or REMOTE_THREADS)
    else:
        threads = fair_share(ranks_on_host, spare=in_background)
        threads = thread_count or (max(threads, _DIRECT_THREADS) if is_direct else threads)
        budget = Budget.of(memory_limit, threads, ranks_on_host, remote=False)
        # With one to spare, a thread that is ahead does not wait for another's file.
        files = min(budget.threads + (budget.threads > 1), most_open_files())
        resources = WriteResources(budget, files, files)
    for each in (each for each in directories if isinstance(each, LocalDirectory)):
        each.asks_for_huge_pages = not in_background  # Each request would interrupt the loop.
        if is_direct:  # The buffers take what is set aside for data on its way.
            room = resources.budget.in_flight // len(directories) // resources.most_open
            each.direct_io = DirectIO(min(_LARGEST_DIRECT_WRITE, room))
    return resources


def _for_uploads(
    remotes: Sequence[RemoteDirectory], size: int, memory_limit: int, threads: int
) -> WriteResources:
    for remote in remotes:
        remote.senders = Senders(memory_limit // 2 // len(remotes), threads)
    senders = remotes[0].senders
    # Where parts go side by side, one file keeps all connections busy and is cheapest to load.
    needs_files = any(remote.service.sends_in_order for remote in remotes)
    files = max(senders.most_files if needs_files else 1, math.ceil(size / senders.largest_file))
    return WriteResources(Budget.for_uploads(memory_limit // 2, threads), senders.most_files, files)


def total_size(sources: Sequence[Source]) -> int:
    return sum(source.size or 0 for source in sources)


def partition(items: Sequence[Source], most_files: int) -> list[list[Source]]:
    """Files of even size. Threads need several, as a file takes only one write at a time."""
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
                if next(steps, StopIteration) is not StopIteration:
                    active.append(steps)
                elif waiting:
                    active.append(waiting.popleft())
    except BaseException:
        job.pipeline.stop()
        for file in files:
            file.discard()
        raise
