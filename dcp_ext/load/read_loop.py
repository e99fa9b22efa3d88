"""Turns the items that a rank needs into tasks: few requests, each of many blocks."""

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from dcp_ext.engine.pipeline import Pipeline, Worker
from dcp_ext.format.blocks import Block
from dcp_ext.load.data_file import DataFile
from dcp_ext.load.sinks import IncomingItem
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, empty_bytes
from dcp_ext.tensors.views import address_range

_LARGEST_GAP = 16 * 1024  # cheaper to read across than to ask again
MOST_BLOCKS_PER_TASK = 768
# A system call costs little, so local blocks are checked and decoded while still in the cache.
CACHE_SIZED = BLOCK_SIZE // 2


def continues(last: Block, block: Block) -> bool:
    return 0 <= block.offset - (last.offset + last.size) <= _LARGEST_GAP


class Reading:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._file: DataFile | None = None
        self._batch: list[tuple[IncomingItem, Block]] = []
        self._size = 0
        self._callbacks: list[Callable[[], object]] = []
        self._claimed: list[tuple[int, int, str]] = []

    def read(self, file: DataFile, incoming: IncomingItem, blocks: Sequence[Block]) -> None:
        self.claim_targets(incoming)
        if file is not self._file:
            self.flush()
            self._file = file
        if incoming.item.is_long_stream:
            self.flush()
            self.pipeline.submit(
                functools.partial(_read_stream, file, incoming), _guess_size(incoming)
            )
            return
        limit = self.pipeline.budget.task_size + BLOCK_SIZE // 8
        for block in blocks:
            size = (
                block.raw_size if incoming.item.layout else max(block.size, _guess_size(incoming))
            )
            if self._batch and not (
                self._size + size <= limit
                and len(self._batch) < MOST_BLOCKS_PER_TASK
                and continues(self._batch[-1][1], block)
            ):
                self.flush()
            if self._batch:
                last = self._batch[-1][1]
                self._size += block.offset - last.offset - last.size
            self._batch.append((incoming, block))
            self._size += size

    def then(self, callback: Callable[[], object]) -> None:
        """Calls `callback` on the calling thread once everything so far has been read."""
        if self._batch:
            self._callbacks.append(callback)
        else:
            self.pipeline.then(callback)

    def flush(self) -> None:
        batch, callbacks, size = self._batch, self._callbacks, self._size
        self._batch, self._callbacks, self._size = [], [], 0
        if batch and self._file:
            self.pipeline.submit(functools.partial(_read_batch, self._file, batch), size)
        for callback in callbacks:
            self.pipeline.then(callback)

    def claim_targets(self, incoming: IncomingItem) -> None:
        """Waits if another key's target shares memory with these, as tied weights do.

        Blocks are checked and decoded in place, so two workers must never meet in one target.
        """
        for target in incoming.targets:
            start, stop = (0, 0) if target.tensor is None else address_range(target.tensor)
            key = target.read.dest_index.fqn
            first = bisect.bisect_right(self._claimed, start, key=lambda claim: claim[1])
            last = bisect.bisect_left(self._claimed, stop, key=lambda claim: claim[0])
            overlapping = self._claimed[first:last]
            if any(other != key for _, _, other in overlapping):
                self.flush()
                self.pipeline.drain()
                self._claimed = [(start, stop, key)]
            elif overlapping:
                merged = (min(start, overlapping[0][0]), max(stop, overlapping[-1][1]), key)
                self._claimed[first:last] = [merged]
            elif start < stop:
                self._claimed.insert(first, (start, stop, key))


def _guess_size(stream: IncomingItem) -> int:
    """A stream's dtype is not known before it is decoded, and most take four bytes or fewer."""
    if not stream.item.location.transform_descriptors:
        return stream.item.location.length if stream.targets else 0
    return 4 * sum(target.box.volume for target in stream.targets)


def _read_batch(file: DataFile, batch: list[tuple[IncomingItem, Block]], worker: Worker) -> None:
    enough = CACHE_SIZED if file.is_local else math.inf
    request, takes, size = [], [], 0
    for number, (incoming, block) in enumerate(batch, 1):
        buffer, in_place = incoming.landing(block, worker)
        request.append((incoming.item.key, block, buffer))
        takes.append(functools.partial(incoming.take, block, buffer, worker, in_place=in_place))
        size += block.size
        if size >= enough or number == len(batch):
            file.read(request, worker.arena.take)
            for take in takes:
                take()
            request, takes, size = [], [], 0


def _read_stream(file: DataFile, incoming: IncomingItem, worker: Worker) -> None:
    def blocks() -> Iterator[Bytes]:
        for block in incoming.item.blocks:
            buffer = empty_bytes(block.size)
            file.read([(incoming.item.key, block, buffer)], empty_bytes)
            yield buffer

    incoming.take_stream(blocks(), worker)
