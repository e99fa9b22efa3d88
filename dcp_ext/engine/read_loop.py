"""The one way from a file's blocks to a sink: few requests, each block verified.

`ReadQueue` groups blocks into tasks for the workers, and each task runs `fill_sinks`.
"""

import bisect
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias, TypeVar

from dcp_ext.engine.pipeline import Pipeline, Worker
from dcp_ext.format.blocks import Block
from dcp_ext.tensors.buffers import BLOCK_SIZE, LARGE_BLOCK_SIZE, Bytes

T = TypeVar("T")

_LARGEST_GAP = 16 * 1024  # cheaper to read across than to ask again
_MOST_BLOCKS = 768
_SLACK = BLOCK_SIZE // 8  # So little, such as an envelope, is not worth a group of its own.
_START, _STOP, _COST = map(operator.itemgetter, range(3))


class BlockFile(Protocol):
    """What the read loop needs of a file."""

    @property
    def is_local(self) -> bool: ...

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        """Fills the buffers with consecutive bytes, in one request."""

    def read_again(self, key: str, block: Block, buffer: Bytes) -> None:
        """Fetches a block that has failed its checksum, or raises."""


Landing: TypeAlias = tuple[list[Bytes], Callable[[], None] | None]


class Sink:
    """Where one item's blocks go. This one drops them, once they are verified.

    Workers bring them in any order, in *runs* of blocks that follow each other in the item.
    """

    key = ""
    takes_whole_tasks = False  # if a run costs it many calls, as where it launches kernels

    def reads_of(self, blocks: Iterable[Block]) -> "list[BlockRead]":
        """Each block with its cost, which bounds the memory that it takes on its way."""
        return [(self, block, block.size) for block in blocks]

    def landing_for(self, run: list[Block], worker: Worker) -> Landing:
        """The buffers to read a run into, and what is left to do once they are verified."""
        stored = [worker.arena.take(block.size) for block in run]
        return stored, functools.partial(self.take, run, stored, worker)

    def take(self, run: list[Block], stored: list[Bytes], worker: Worker) -> None:
        """Gets verified blocks. Their buffers are valid only during the call."""


class BufferSink(Sink):
    """Has blocks read into buffers, given by the blocks' numbers."""

    def __init__(self, key: str, buffers: dict[int, Bytes]) -> None:
        self.key, self._buffers = key, buffers

    def landing_for(self, run: list[Block], worker: Worker) -> Landing:
        return [self._buffers[block.number] for block in run], None


BlockRead: TypeAlias = tuple[Sink, Block, int]  # and its cost


def coalesce(
    reads: Iterable[tuple[T, Block, int]], limit: int, *, adjacent: bool = True
) -> Iterator[tuple[list[tuple[T, Block, int]], int]]:
    """Groups `reads`, in order, up to a cost of about `limit`, and gives each group's cost.

    With `adjacent`, one request can fetch a group, and the gaps that it reads across count too.
    """
    group: list[tuple[T, Block, int]] = []
    total = end = count = 0
    for read in reads:
        _, block, cost = read
        gap = block.offset - end if adjacent and group else 0
        # Rounded up, or a request of 7 MiB would hold only one block of 4.
        room = limit + -limit % LARGE_BLOCK_SIZE if LARGE_BLOCK_SIZE <= cost < limit else limit
        is_full = total > _SLACK and total + cost > room + _SLACK
        if is_full or count == _MOST_BLOCKS or not 0 <= gap <= _LARGEST_GAP:
            yield group, total
            group, total, gap, count = [], 0, 0, 0
        group += (read,)
        total, end, count = total + gap + cost, block.offset + block.size, count + 1
    if group:
        yield group, total


def fill_sinks(
    file: BlockFile, reads: Iterable[BlockRead], request_size: int, worker: Worker
) -> None:
    """Reads blocks into their sinks, in requests of about `request_size` bytes."""
    for request, _ in coalesce(reads, request_size):
        _read(file, request, worker)
        worker.arena.reset()  # The next request finds its scratch memory in the cache.


def _read(file: BlockFile, request: list[BlockRead], worker: Worker) -> list[Bytes]:
    """Reads and verifies one request's blocks, gives them to their sinks, and returns them."""
    start = end = request[0][1].offset
    buffers: list[Bytes] = []  # with those for the gaps
    stored: list[Bytes] = []
    last_steps: list[Callable[[], None] | None] = []
    for sink, run in _runs(request):
        if run[0].offset > end:
            buffers.append(worker.arena.take(run[0].offset - end))
        of_run, last_step = sink.landing_for(run, worker)
        buffers += of_run
        stored += of_run
        last_steps += (last_step,)
        end = run[-1].offset + run[-1].size
    file.read_into(start, buffers)
    for (sink, block, _), buffer in zip(request, stored, strict=True):
        if not block.is_intact(buffer):
            file.read_again(sink.key, block, buffer)
    for step in filter(None, last_steps):
        step()
    return stored


def _runs(request: list[BlockRead]) -> list[tuple[Sink, list[Block]]]:
    runs: list[tuple[Sink, list[Block]]] = []
    last_sink, run, number, end = None, list[Block](), 0, 0
    for sink, block, _ in request:
        if sink is not last_sink or block.number != number or block.offset != end:
            run = []
            runs += ((sink, run),)
        run += (block,)
        last_sink, number, end = sink, block.number + 1, block.offset + block.size
    return runs


class ReadQueue:
    """Collects the calling thread's reads until they make up a task, and submits that."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._task_size = pipeline.budget.task_size
        self._local_request = pipeline.budget.local_request
        self._file: BlockFile | None = None
        self._waiting: list[BlockRead] = []
        self._waiting_cost = self._submitted = 0
        self._callbacks: deque[tuple[int, Callable[[], object]]] = deque()  # after how many reads
        self._claimed: list[tuple[int, int, str]] = []

    def read(self, file: BlockFile, sink: Sink, blocks: Iterable[Block]) -> None:
        if file is not self._file:
            self.flush()
            self._file = file
        reads = sink.reads_of(blocks)
        self._waiting += reads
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
        """Queues an item that one worker must `consume` from its start."""

        def verified(worker: Worker) -> Iterator[Bytes]:
            bare = Sink()
            bare.key = sink.key
            for request, _ in coalesce(bare.reads_of(blocks), self._request_size(file, bare)):
                yield from _read(file, request, worker)
                worker.arena.reset()

        self.flush()
        cost = max(map(_COST, sink.reads_of(blocks)), default=0)
        self.pipeline.submit(lambda worker: consume(verified(worker), worker), cost)

    def then(self, callback: Callable[[], object]) -> None:
        """Calls `callback` on the calling thread once everything so far has been read."""
        if self._waiting:
            self._callbacks.append((self._submitted + len(self._waiting), callback))
        else:
            self.pipeline.then(callback)

    def flush(self) -> None:
        self._submit(keep_last=False)

    def claim(self, key: str, start: int, stop: int) -> None:
        """Reserves a target's addresses. It first waits if another key's has some, as ties do.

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

    def _request_size(self, file: BlockFile, sink: Sink) -> int:
        is_small = file.is_local and not sink.takes_whole_tasks
        return self._local_request if is_small else self._task_size

    def _submit(self, *, keep_last: bool) -> None:
        tasks = list(coalesce(self._waiting, self._task_size))
        self._waiting, self._waiting_cost = tasks.pop() if keep_last else ([], 0)
        for reads, cost in tasks:
            assert self._file
            request_size = self._request_size(self._file, reads[0][0])
            work = functools.partial(fill_sinks, self._file, reads, request_size)
            self.pipeline.submit(work, cost)
            self._submitted += len(reads)
            while self._callbacks and self._callbacks[0][0] <= self._submitted:
                self.pipeline.then(self._callbacks.popleft()[1])
