"""The one way from a file's blocks to a sink: few requests, each block verified.

`ReadQueue` groups blocks into tasks for the workers, and each task runs `read_blocks`.
"""

import bisect
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias, TypeVar

from dcp_ext.engine.pipeline import Pipeline, Worker
from dcp_ext.format.blocks import Block
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes

T = TypeVar("T")

_LARGEST_GAP = 16 * 1024  # cheaper to read across than to ask again
_MOST_BLOCKS = 768
_SLACK = BLOCK_SIZE // 8  # So little, such as an envelope, is not worth a group of its own.
# A system call costs little, so local blocks are checked and decoded while still in the cache.
_CACHE_SIZED = BLOCK_SIZE // 2
_START, _STOP, _COST = map(operator.itemgetter, range(3))


class BlockFile(Protocol):
    @property
    def is_local(self) -> bool: ...

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        """With one request."""

    def read_again(self, key: str, block: Block, buffer: Bytes) -> None:
        """For a block that has failed its checksum."""


class Sink:
    """Where one item's blocks go. This one drops them, once they are verified."""

    key = ""

    def reads_of(self, blocks: Iterable[Block], file: BlockFile) -> "list[BlockRead]":
        """Each block with its cost, which bounds the memory that it takes on its way."""
        return [(self, block, block.size) for block in blocks]

    def buffer_for(self, block: Block, worker: Worker) -> tuple[Bytes, bool]:
        """Where to read `block`, and whether that is its place in the target."""
        return worker.arena.take(block.size), False

    def take(self, block: Block, stored: Bytes, worker: Worker, in_place: bool = False) -> None:
        """Gets each verified block, on any worker and in any order."""


class BufferSink(Sink):
    """Has blocks read into buffers, given by the blocks' numbers."""

    def __init__(self, key: str, buffers: dict[int, Bytes]) -> None:
        self.key, self._buffers = key, buffers

    def buffer_for(self, block: Block, worker: Worker) -> tuple[Bytes, bool]:
        return self._buffers[block.number], True


BlockRead: TypeAlias = tuple[Sink, Block, int]  # and its cost


def coalesce(
    reads: Iterable[tuple[T, Block, int]], limit: int, *, adjacent: bool = True
) -> Iterator[tuple[list[tuple[T, Block, int]], int]]:
    """Groups `reads`, in order, up to a cost of about `limit`, and gives each group's cost.

    With `adjacent`, one request can fetch a group, and the gaps that it reads across count too.
    """
    group: list[tuple[T, Block, int]] = []
    total = end = 0
    for read in reads:
        _, block, cost = read
        gap = block.offset - end if adjacent and group else 0
        is_full = total > _SLACK and total + cost > limit + _SLACK
        if is_full or len(group) == _MOST_BLOCKS or not 0 <= gap <= _LARGEST_GAP:
            yield group, total
            group, total, gap = [], 0, 0
        group.append(read)
        total, end = total + gap + cost, block.offset + block.size
    if group:
        yield group, total


def read_blocks(
    file: BlockFile, reads: Iterable[BlockRead], task_size: int, worker: Worker
) -> Iterator[tuple[Sink, Block, Bytes, bool]]:
    """Each block, verified, in its sink's buffer. That is valid until the next is asked for."""
    for request, _ in coalesce(reads, _CACHE_SIZED if file.is_local else task_size):
        start = end = request[0][1].offset
        buffers, landed = [], []
        for sink, block, _ in request:
            if block.offset > end:
                buffers.append(worker.arena.take(block.offset - end))
            buffer, in_place = sink.buffer_for(block, worker)
            buffers.append(buffer)
            landed.append((sink, block, buffer, in_place))
            end = block.offset + block.size
        file.read_into(start, buffers)
        for sink, block, buffer, in_place in landed:
            if not block.is_intact(buffer):
                file.read_again(sink.key, block, buffer)
            yield sink, block, buffer, in_place
        worker.arena.reset()  # The next request finds its scratch memory in the cache.


def fill_sinks(file: BlockFile, reads: Iterable[BlockRead], task_size: int, worker: Worker) -> None:
    for sink, block, stored, in_place in read_blocks(file, reads, task_size, worker):
        sink.take(block, stored, worker, in_place)


class ReadQueue:
    """For the calling thread. Blocks wait here until they make up a task."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._task_size = pipeline.budget.task_size
        self._file: BlockFile | None = None
        self._waiting: list[BlockRead] = []
        self._waiting_cost = self._submitted = 0
        self._callbacks: deque[tuple[int, Callable[[], object]]] = deque()  # after how many reads
        self._claimed: list[tuple[int, int, str]] = []

    def read(self, file: BlockFile, sink: Sink, blocks: Iterable[Block]) -> None:
        if file is not self._file:
            self.flush()
            self._file = file
        self._waiting += (reads := sink.reads_of(blocks, file))
        self._waiting_cost += sum(map(_COST, reads))
        if self._waiting_cost > self._task_size + _SLACK or len(self._waiting) > 2 * _MOST_BLOCKS:
            self._submit(keep_last=True)

    def stream(
        self,
        file: BlockFile,
        sink: Sink,
        blocks: Sequence[Block],
        consume: Callable[[Iterator[Bytes], Worker], None],
    ) -> None:
        """For an item that one worker must decode from its start."""

        def work(worker: Worker) -> None:
            reads = ((sink, block, block.size) for block in blocks)
            verified = read_blocks(file, reads, self._task_size, worker)
            consume((stored for _, _, stored, _ in verified), worker)

        self.flush()
        self.pipeline.submit(work, max(map(_COST, sink.reads_of(blocks, file)), default=0))

    def then(self, callback: Callable[[], object]) -> None:
        """Calls `callback` on the calling thread once everything so far has been read."""
        if self._waiting:
            self._callbacks.append((self._submitted + len(self._waiting), callback))
        else:
            self.pipeline.then(callback)

    def flush(self) -> None:
        self._submit(keep_last=False)

    def claim(self, key: str, start: int, stop: int) -> None:
        """Waits if another key's target has some of these addresses, as tied weights do.

        Blocks are checked and decoded in place, so two workers must never meet in one target.
        """
        first = bisect.bisect_right(self._claimed, start, key=_STOP)
        last = bisect.bisect_left(self._claimed, stop, first, key=_START)
        overlapping = self._claimed[first:last]
        if overlapping and any(other != key for _, _, other in overlapping):
            self.flush()
            self.pipeline.drain()
            self._claimed = [(start, stop, key)]
        elif overlapping:
            merged = (min(start, overlapping[0][0]), max(stop, overlapping[-1][1]), key)
            self._claimed[first:last] = [merged]
        elif start < stop:
            self._claimed.insert(first, (start, stop, key))

    def _submit(self, *, keep_last: bool) -> None:
        tasks = list(coalesce(self._waiting, self._task_size))
        self._waiting, self._waiting_cost = tasks.pop() if keep_last else ([], 0)
        for reads, cost in tasks:
            assert self._file
            work = functools.partial(fill_sinks, self._file, reads, self._task_size)
            self.pipeline.submit(work, cost)
            self._submitted += len(reads)
            while self._callbacks and self._callbacks[0][0] <= self._submitted:
                self.pipeline.then(self._callbacks.popleft()[1])
