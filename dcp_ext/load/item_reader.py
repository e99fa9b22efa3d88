"""Reads stored items one at a time, as a load does, but without plans or ranks."""

import dataclasses
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dcp_ext.engine.delta_file import StoredFile, stored_file
from dcp_ext.engine.pipeline import Pipeline
from dcp_ext.engine.read_loop import ReadQueue
from dcp_ext.engine.resources import Budget
from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.archive import HEAD_SIZE, find_tensor
from dcp_ext.format.blocks import StoredItem
from dcp_ext.format.catalog import Catalog, ItemCopy
from dcp_ext.format.values import load_value
from dcp_ext.fs.directory import Directory
from dcp_ext.load.sinks import CheckingSink, Destination, ItemSink, Target
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import BLOCK_SIZE


def budget_for(directories: Sequence[Directory]) -> Budget:
    return Budget.of(None, None, 1, remote=not all(each.is_local for each in directories))


def _queue(file: StoredFile, item: StoredItem, wanted: Destination, queue: ReadQueue) -> None:
    sink = ItemSink.of(item, file.url, wanted)
    sink.read(file, queue)
    queue.then(sink.commit)
    queue.then(file.close)


class ItemReader:
    def __init__(self, catalog: Catalog, directories: Sequence[Directory]) -> None:
        self._catalog, self._directories = catalog, directories
        self._budget = budget_for(directories)
        self.files: dict[str, StoredFile] = {}

    def assemble(
        self, key: str, box: Box | None = None, *, trust_pickle: bool = False
    ) -> torch.Tensor:
        """A tensor, or a box of it, from its chunks. A replica replaces one whose file is gone."""
        entry, pieces = self._catalog.tensor_entry(key), list(self._catalog.originals_of(key))
        assert entry
        if not self._catalog.is_complete(key):
            raise CorruptCheckpointError(f"The checkpoint holds only part of {key!r}.")
        box = box or Box.whole(entry.size)
        out = torch.empty(box.sizes, dtype=entry.properties.dtype, device="cpu")
        with self._queue_for(pieces) as queue:
            for piece in pieces:
                chunk = Box(tuple(piece.index.offset or ()), piece.shape or ())
                if common := chunk.intersection(box):
                    target = Target(key, common.relative_to(chunk), common.relative_to(box).of(out))
                    wanted = Destination([target], trust_pickle=trust_pickle)
                    _queue(*self._locate(piece, in_part=common != chunk), wanted, queue)
        return out

    def read(self, piece: ItemCopy) -> torch.Tensor | bytes:
        """A dense tensor, or else the bytes of `torch.save`, which are not unpickled."""
        file, item = self._locate(piece)
        results: list[torch.Tensor | bytes] = []
        wanted = Destination(take_bytes=results.append)
        if layout := item.layout:
            results.append(out := torch.empty(layout.shape, dtype=layout.dtype, device="cpu"))
            wanted = Destination([Target(piece.key, Box.whole(layout.shape), out)])
        with self._queue_for([piece]) as queue:
            _queue(file, item, wanted, queue)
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
        with self._queue_for([piece]) as queue:
            CheckingSink(item, file.url, Destination()).read(file, queue)
            queue.then(file.close)

    @contextmanager
    def _queue_for(self, pieces: Sequence[ItemCopy]) -> Iterator[ReadQueue]:
        budget = self._budget.for_size(sum(piece.location.length for piece in pieces))
        is_local = all(directory.is_local for directory in self._directories)
        is_small = all(piece.location.length < BLOCK_SIZE for piece in pieces)
        if is_local and is_small and not self._catalog.bases:
            budget = dataclasses.replace(budget, threads=1)  # Threads would only cost time.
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
