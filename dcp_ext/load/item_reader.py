"""Reads stored items, as a load does, but without plans or ranks."""

import dataclasses
import io
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from dcp_ext.engine.data_file import StoredFile, stored_file
from dcp_ext.engine.pipeline import Pipeline, Task
from dcp_ext.engine.read_loop import ReadQueue
from dcp_ext.engine.resources import Budget
from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.archive import HEAD_SIZE, find_tensor
from dcp_ext.format.blocks import StoredItem
from dcp_ext.format.catalog import Catalog, ItemCopy, address_of
from dcp_ext.format.values import load_value
from dcp_ext.fs.directory import Directory
from dcp_ext.load.sinks import CheckingSink, Destination, ItemSink, Target
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import BLOCK_SIZE, CACHE_LINE, Arena
from dcp_ext.tensors.tree import TensorStub

_BATCHES_AHEAD = 4  # that share the budget of `read_ahead`
_SMALL_TENSOR = BLOCK_SIZE // 8


class _Chunk(NamedTuple):
    """A stored item, and the part of a tensor that it fills."""

    piece: ItemCopy
    target: Target


class _Batch(NamedTuple):
    """Tensors that are being read. They are complete once the task `end` has retired."""

    tensors: deque[torch.Tensor]
    size: int
    end: Task


def budget_for(directories: Sequence[Directory], memory_limit: int | None = None) -> Budget:
    return Budget.of(memory_limit, None, 1, remote=not all(each.is_local for each in directories))


def _submit(file: StoredFile, item: StoredItem, wanted: Destination, queue: ReadQueue) -> None:
    sink = ItemSink.of(item, file.url, wanted)
    sink.read(file, queue)
    queue.then(sink.commit)
    queue.then(file.close)


def _empty(stub: TensorStub, device: torch.device, arena: Arena) -> torch.Tensor:
    """On the host a batch shares one array, whose huge pages are far quicker to fault in.

    A small tensor stays out of it, since a caller may well keep only those.
    """
    if device.type != "cpu" or stub.size < _SMALL_TENSOR:
        return torch.empty(stub.shape, dtype=stub.dtype, device=device)
    return torch.from_numpy(arena.take(stub.size)).view(stub.dtype).view(stub.shape)


class ItemReader:
    def __init__(
        self, catalog: Catalog, directories: Sequence[Directory], memory_limit: int | None = None
    ) -> None:
        self._catalog, self._directories = catalog, directories
        self._budget = budget_for(directories, memory_limit)
        self.files: dict[str, StoredFile] = {}

    def assemble(
        self, key: str, box: Box | None = None, *, trust_pickle: bool = False
    ) -> torch.Tensor:
        """A tensor, or a box of it, from its chunks. A replica replaces one whose file is gone."""
        entry = self._catalog.tensor_entry(key)
        assert entry
        box = box or Box.whole(entry.size)
        out = torch.empty(box.sizes, dtype=entry.properties.dtype, device="cpu")
        chunks = self._chunks_of(key, box, out)
        with self._queue(self._budget_for([chunk.piece for chunk in chunks])) as queue:
            self._submit_chunks(chunks, queue, trust_pickle=trust_pickle)
        return out

    def read_ahead(
        self, dtypes: Mapping[str, torch.dtype], device: torch.device
    ) -> Generator[torch.Tensor, None, None]:
        """Yields the whole tensor of each key in turn, while workers read those that follow."""
        # One thread would be the caller's own, which reads nothing while the caller works.
        threads = max(2, self._budget.threads)
        # More than two tasks for each thread would only take fresh memory.
        in_flight = min(self._budget.in_flight, 2 * threads * self._budget.task_size)
        budget = dataclasses.replace(self._budget, threads=threads, in_flight=in_flight)
        self._open_files_of(dtypes)
        ahead, batch_size = deque[_Batch](), budget.in_flight // _BATCHES_AHEAD

        def oldest() -> Iterator[torch.Tensor]:
            tensors, _, end = ahead.popleft()
            queue.pipeline.drain(until=end)
            while tensors:
                yield tensors.popleft()

        with self._queue(budget) as queue:
            for stubs in self._batches(dtypes, batch_size):
                ahead.append(self._start(stubs, device, queue.pipeline))
                while sum(batch.size for batch in ahead) + batch_size > budget.in_flight:
                    yield from oldest()
            while ahead:
                yield from oldest()

    def read(self, piece: ItemCopy) -> torch.Tensor | bytes:
        """A dense tensor, or else the bytes of `torch.save`, which are not unpickled."""
        file, item = self._locate(piece)
        results: list[torch.Tensor | bytes] = []
        wanted = Destination(take_bytes=results.append)
        if layout := item.layout:
            results.append(out := torch.empty(layout.shape, dtype=layout.dtype, device="cpu"))
            wanted = Destination([Target(piece.key, Box.whole(layout.shape), out)])
        with self._queue(self._budget_for([piece])) as queue:
            _submit(file, item, wanted, queue)
        [result] = results
        is_tensor = piece.shape is not None
        if is_tensor and isinstance(result, bytes) and find_tensor(result[:HEAD_SIZE]):
            tensor: torch.Tensor = load_value(io.BytesIO(result), map_location="cpu")
            return tensor.detach()
        return result

    def rebuild(self, piece: ItemCopy) -> None:
        """Decodes and verifies the blocks of that very copy, and keeps none."""
        file = self._open(piece.location.relative_path)
        item = file.item(piece.key, piece.location, self._budget.task_size, in_part=False)
        with self._queue(self._budget_for([piece])) as queue:
            CheckingSink(item, file.url, Destination()).read(file, queue)
            queue.then(file.close)

    def _batches(
        self, dtypes: Mapping[str, torch.dtype], limit: int
    ) -> Iterator[dict[str, TensorStub]]:
        """Groups the keys in order, up to `limit` bytes. A larger tensor is alone."""
        batch, size = dict[str, TensorStub](), 0
        for key, dtype in dtypes.items():
            entry = self._catalog.tensor_entry(key)
            assert entry
            stub = TensorStub(dtype, tuple(entry.size))
            if batch and size + stub.size > limit:
                yield batch
                batch, size = {}, 0
            batch[key], size = stub, size + stub.size
        yield batch

    def _start(
        self, stubs: Mapping[str, TensorStub], device: torch.device, pipeline: Pipeline
    ) -> _Batch:
        size = sum(stub.size for stub in stubs.values())
        tensors, chunks, arena = deque[torch.Tensor](), [], Arena(size + CACHE_LINE * len(stubs))
        for key, stub in stubs.items():
            tensors.append(_empty(stub, device, arena))
            chunks += self._chunks_of(key, Box.whole(stub.shape), tensors[-1])
        # An older queue would take reused memory for a shared target, and wait for all tasks.
        self._submit_chunks(chunks, queue := ReadQueue(pipeline))
        queue.flush()
        end = pipeline.submit(lambda _: None, 0)
        return _Batch(tensors, size, end)

    def _chunks_of(self, key: str, box: Box, out: torch.Tensor) -> list[_Chunk]:
        """Returns those from which `out` gets this box of a tensor."""
        if not self._catalog.is_complete(key):
            raise CorruptCheckpointError(f"The checkpoint holds only part of {key!r}.")
        chunks = []
        for piece in self._catalog.originals_of(key):
            stored = Box(tuple(piece.index.offset or ()), piece.shape or ())
            if common := stored.intersection(box):
                part = out if common == box else common.relative_to(box).of(out)
                target = Target(key, common.relative_to(stored), part, checks_casts=True)
                chunks.append(_Chunk(piece, target))
        return chunks

    def _submit_chunks(
        self, chunks: Sequence[_Chunk], queue: ReadQueue, *, trust_pickle: bool = False
    ) -> None:
        """Queues them in the files' order, so that neighbours share a request."""
        for piece, target in sorted(chunks, key=lambda chunk: address_of(chunk.piece.location)):
            file, item = self._locate(piece, in_part=target.box.sizes != piece.shape)
            _submit(file, item, Destination([target], trust_pickle=trust_pickle), queue)

    def _budget_for(self, pieces: Sequence[ItemCopy]) -> Budget:
        budget = self._budget.for_size(sum(piece.location.length for piece in pieces))
        is_local = all(directory.is_local for directory in self._directories)
        is_small = all(piece.location.length < BLOCK_SIZE for piece in pieces)
        if is_local and is_small and not self._catalog.bases:
            return dataclasses.replace(budget, threads=1)  # Threads would only cost time.
        return budget

    @contextmanager
    def _queue(self, budget: Budget) -> Iterator[ReadQueue]:
        try:
            with Pipeline(budget) as pipeline:
                yield (queue := ReadQueue(pipeline))
                queue.flush()
        except BaseException:
            for file in self.files.values():
                file.close()
            raise

    def _locate(self, piece: ItemCopy, *, in_part: bool = False) -> tuple[StoredFile, StoredItem]:
        failures = []
        for location in self._catalog.equals_of(piece):
            try:
                file = self._open(location.relative_path)
            except CorruptCheckpointError as error:
                failures.append(error)
                continue
            return file, file.item(piece.key, location, self._budget.task_size, in_part=in_part)
        raise failures[0]

    def _open_files_of(self, keys: Iterable[str]) -> None:
        """Opens them side by side. For one that fails, `_locate` looks for a replica."""

        def try_to_open(name: str) -> None:
            with suppress(CorruptCheckpointError):
                self._open(name)

        pieces = (piece for key in keys for piece in self._catalog.originals_of(key))
        names = {piece.location.relative_path for piece in pieces}
        self._directories[0].for_each(sorted(names), try_to_open)

    def _open(self, name: str) -> StoredFile:
        if name not in self.files:
            holders = [each for each in self._directories if each.size(name) is not None]
            first, *others = holders or self._directories[:1]
            record = self._catalog.record_of(name)
            if self._catalog.bases:  # Those may lie on a node that lacks this file.
                others += (each for each in self._directories if each not in (first, *others))
            file = stored_file(name, self._catalog, first, others)
            file.open(0 if record else self._catalog.by_file[name][-1].end)
            self.files[name] = file
        return self.files[name]
