"""Verified reads of a checkpoint's pieces, with the machinery of a load but without its plans."""

import dataclasses
import io
from collections.abc import Sequence

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.archive import HEAD_SIZE, find_tensor
from dcp_ext.format.boxes import Box
from dcp_ext.format.buffers import BLOCK_SIZE, MiB
from dcp_ext.format.transform import extension_registry
from dcp_ext.format.values import load_value
from dcp_ext.inspection.checkpoint import Checkpoint, ItemCopy
from dcp_ext.storage.data_file import DataFile
from dcp_ext.storage.directory import Directory
from dcp_ext.storage.incoming import IncomingItem
from dcp_ext.storage.pipeline import Pipeline
from dcp_ext.storage.reading import Reading
from dcp_ext.storage.resources import Budget
from dcp_ext.storage.stored import StoredItem

MEMORY_LIMIT = 128 * MiB


def budget_for(directories: Sequence[Directory]) -> Budget:
    return Budget.of(MEMORY_LIMIT, None, 1, remote=not all(each.is_local for each in directories))


class _Sink(DefaultLoadPlanner):
    """Takes one piece."""

    def __init__(self, tensor: torch.Tensor | None, *, trust_pickle: bool = False) -> None:
        self.tensor, self.content, self._trust_pickle = tensor, b"", trust_pickle

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        assert self.tensor is not None
        return self.tensor

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.content = value.getvalue()


class PieceReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._budget = budget_for(checkpoint.directories)
        self._files: dict[str, DataFile] = {}
        stock = FileSystemReader("", extension_registry())
        self._untransform = stock.transforms.transform_load_stream

    def assemble(
        self, pieces: Sequence[ItemCopy], out: torch.Tensor, *, trust_pickle: bool
    ) -> None:
        """Fills `out` from its chunks. A replica stands in for one whose file is not here."""
        with self._pipeline(pieces) as pipeline:
            reading = Reading(pipeline)
            for piece in pieces:
                if (box := Box(tuple(piece.index.offset or ()), piece.shape or ())).volume:
                    sink = _Sink(box.of(out), trust_pickle=trust_pickle)
                    self._submit(reading, piece, *self._locate(piece), sink)
            reading.flush()

    def read(self, piece: ItemCopy) -> torch.Tensor | bytes:
        """A dense tensor, or else the bytes of `torch.save`, which are not unpickled."""
        file, item = self._locate(piece)
        sink = _Sink(None)
        if layout := item.layout:
            sink.tensor = torch.empty(layout.shape, dtype=layout.dtype, device="cpu")
        with self._pipeline([piece]) as pipeline:
            self._submit(reading := Reading(pipeline), piece, file, item, sink)
            reading.flush()
        if sink.tensor is not None:
            return sink.tensor
        if piece.shape is not None and find_tensor(sink.content[:HEAD_SIZE]):
            tensor: torch.Tensor = load_value(io.BytesIO(sink.content), map_location="cpu")
            return tensor.detach()
        return sink.content

    def _pipeline(self, pieces: Sequence[ItemCopy]) -> Pipeline:
        """Threads cost more than they save on small local pieces."""
        is_local = all(directory.is_local for directory in self._checkpoint.directories)
        if is_local and all(piece.location.length < BLOCK_SIZE for piece in pieces):
            return Pipeline(dataclasses.replace(self._budget, threads=1))
        return Pipeline(self._budget)

    def _submit(
        self, reading: Reading, piece: ItemCopy, file: DataFile, item: StoredItem, sink: _Sink
    ) -> None:
        kind, shape = LoadItemType.BYTE_IO, torch.Size([0])
        if sink.tensor is not None:
            kind, shape = LoadItemType.TENSOR, sink.tensor.shape
        origin = torch.Size([0] * len(shape))
        read = ReadItem(kind, piece.index, origin, piece.index, origin, shape)
        incoming = IncomingItem(item, file.url, [read], sink, self._untransform)
        reading.read(file, incoming, incoming.wanted_blocks())
        reading.then(incoming.commit)
        reading.then(file.close)

    def _locate(self, piece: ItemCopy) -> tuple[DataFile, StoredItem]:
        failures = []
        for location in self._checkpoint.equals_of(piece):
            try:
                file = self._open(location.relative_path)
            except CorruptCheckpointError as error:
                failures.append(error)
                continue
            return file, file.item(piece.key, location, self._budget.task_size, in_part=False)
        raise failures[0]

    def _open(self, name: str) -> DataFile:
        if name not in self._files:
            checkpoint = self._checkpoint
            holders = [each for each in checkpoint.directories if each.size(name) is not None]
            first, *others = holders or checkpoint.directories[:1]
            record = checkpoint.records.get(name)
            file = DataFile(name, record, first, others[0] if others else None)
            file.open(0 if record else checkpoint.by_file[name][-1].end)
            self._files[name] = file
        return self._files[name]
