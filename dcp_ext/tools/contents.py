"""The values of a checkpoint or of a single file, by dotted key, each read when it is asked for."""

import dataclasses
import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dcp_ext.engine.pipeline import Pipeline
from dcp_ext.engine.resources import Budget
from dcp_ext.errors import CorruptCheckpointError, UntrustedPickleError
from dcp_ext.format.archive import HEAD_SIZE, find_tensor
from dcp_ext.format.blocks import StoredItem
from dcp_ext.format.catalog import ItemAddress, ItemCopy, address_of
from dcp_ext.format.values import load_value
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import PathLike
from dcp_ext.full_state.single_file import SingleFile, kind_of
from dcp_ext.load.data_file import DataFile
from dcp_ext.load.read_loop import ReadQueue
from dcp_ext.load.sinks import Destination, ItemSink, Target
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import BLOCK_SIZE, MiB
from dcp_ext.tensors.tree import LazyTensor, TensorStub, mapped
from dcp_ext.tensors.views import DTYPE_NAMES
from dcp_ext.tools.checkpoint import Checkpoint, open_directories
from dcp_ext.tools.keys import Ending, TypedPath, key_of, nesting_of, typed_paths

MEMORY_LIMIT = 128 * MiB
Openable: TypeAlias = Checkpoint | SingleFile


def budget_for(directories: Sequence[Directory]) -> Budget:
    return Budget.of(MEMORY_LIMIT, None, 1, remote=not all(each.is_local for each in directories))


def _whole(key: str, tensor: torch.Tensor) -> Target:
    return Target(key, Box((0,) * tensor.dim(), tuple(tensor.shape)), tensor)


def _queue(file: DataFile, item: StoredItem, wanted: Destination, queue: ReadQueue) -> None:
    sink = ItemSink.of(item, file.url, wanted)
    sink.read(file, queue)
    queue.then(sink.commit)
    queue.then(file.close)


class ItemReader:
    """Reads a checkpoint's items as a load does, but without plans or ranks."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._budget = budget_for(checkpoint.directories)
        self._files: dict[str, DataFile] = {}

    def assemble(
        self, pieces: Sequence[ItemCopy], out: torch.Tensor, *, trust_pickle: bool
    ) -> None:
        """Fills `out` from its chunks. A replica replaces one whose file is not here."""
        with self._queue_for(pieces) as queue:
            for piece in pieces:
                if (box := Box(tuple(piece.index.offset or ()), piece.shape or ())).volume:
                    wanted = Destination(
                        [_whole(piece.key, box.of(out))], trust_pickle=trust_pickle
                    )
                    _queue(*self._locate(piece), wanted, queue)

    def read(self, piece: ItemCopy) -> torch.Tensor | bytes:
        """A dense tensor, or else the bytes of `torch.save`, which are not unpickled."""
        file, item = self._locate(piece)
        results: list[torch.Tensor | bytes] = []
        wanted = Destination(take_bytes=results.append)
        if layout := item.layout:
            results.append(out := torch.empty(layout.shape, dtype=layout.dtype, device="cpu"))
            wanted = Destination([_whole(piece.key, out)])
        with self._queue_for([piece]) as queue:
            _queue(file, item, wanted, queue)
        [result] = results
        if (
            isinstance(result, bytes)
            and piece.shape is not None
            and find_tensor(result[:HEAD_SIZE])
        ):
            tensor: torch.Tensor = load_value(io.BytesIO(result), map_location="cpu")
            return tensor.detach()
        return result

    @contextmanager
    def _queue_for(self, pieces: Sequence[ItemCopy]) -> Iterator[ReadQueue]:
        budget = self._budget
        is_local = all(directory.is_local for directory in self._checkpoint.directories)
        if is_local and all(piece.location.length < BLOCK_SIZE for piece in pieces):
            budget = dataclasses.replace(budget, threads=1)  # Threads would only cost time.
        try:
            with Pipeline(budget) as pipeline:
                yield (queue := ReadQueue(pipeline))
                queue.flush()
        except BaseException:
            for file in self._files.values():
                file.close()
            raise

    def _locate(self, piece: ItemCopy) -> tuple[DataFile, StoredItem]:
        failures = []
        for location in self._checkpoint.catalog.equals_of(piece):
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
            record = checkpoint.catalog.records.get(name)
            file = DataFile(name, record, first, others[0] if others else None)
            file.open(0 if record else checkpoint.catalog.by_file[name][-1].end)
            self._files[name] = file
        return self._files[name]


@dataclass(frozen=True, eq=False)
class LazyObject:
    """Any value but a dense tensor."""

    stored: Callable[[], torch.Tensor | bytes]  # runs no unpickler
    read: Callable[[], Any]
    size: int = 0


@dataclass(frozen=True, eq=False)
class ChunkedTensor(LazyTensor):
    """A checkpoint's. Only its chunks tell whether it is of a subclass, and so is pickled."""

    stored: Callable[[], list[torch.Tensor | bytes]]


Value: TypeAlias = LazyTensor | LazyObject


@dataclass
class Contents:
    values: dict[str, Value] = field(default_factory=dict)  # of a per-rank key, the lowest rank's
    per_rank: dict[str, dict[int, Value]] = field(default_factory=dict)
    typed_paths: dict[str, TypedPath] = field(default_factory=dict)
    empty_mappings: list[Ending] = field(default_factory=list)


def single_file_among(paths: Sequence[PathLike], options: Mapping[str, Any]) -> SingleFile | None:
    """None if the paths are a checkpoint's directories, whose names may end in anything."""
    files = [SingleFile(path, options) for path in paths if kind_of(path)]
    files = [file for file in files if not file.is_directory()]
    if files and len(paths) > 1:
        raise ValueError(f"{files[0].url!r} is a file, and only node directories can be combined.")
    return files[0] if files else None


def open_source(paths: Sequence[PathLike], options: Mapping[str, Any]) -> Openable:
    return single_file_among(paths, options) or Checkpoint(open_directories(paths, options))


def contents_of(source: Openable, *, trust_pickle: bool = False, check: bool = True) -> Contents:
    if isinstance(source, Checkpoint):
        return _CheckpointValues(source, trust_pickle).contents()
    contents = Contents()
    for typed_path, value in typed_paths(source.read(trust_pickle=trust_pickle, check=check)):
        if isinstance(value, Mapping):
            contents.empty_mappings.append((typed_path, dict(value)))
            continue
        if contents.typed_paths.setdefault(key := key_of(typed_path), typed_path) is not typed_path:
            raise ValueError(f"Two values in {source.url!r} have the dotted key {key!r}.")
        contents.values[key] = value if isinstance(value, LazyTensor) else _held(value)
    return contents


def _held(value: Any) -> LazyObject:
    def read() -> Any:
        return mapped(value, lambda _, lazy: lazy.read(), lambda each: isinstance(each, LazyTensor))

    def stored() -> bytes:
        torch.save(read(), stream := io.BytesIO())
        return stream.getvalue()

    return LazyObject(stored, read)


class _CheckpointValues:
    def __init__(self, checkpoint: Checkpoint, trust_pickle: bool) -> None:
        self._checkpoint = checkpoint
        self._reader = ItemReader(checkpoint)
        self._trusts = trust_pickle
        self._by_address: dict[ItemAddress, tuple[str, LazyTensor]] = {}

    def contents(self) -> Contents:
        checkpoint, contents = self._checkpoint, Contents()
        contents.typed_paths, contents.empty_mappings = nesting_of(checkpoint.catalog)
        for key in checkpoint.catalog.keys:
            contents.values[key] = self._value(key)
            if key in checkpoint.catalog.per_rank_keys:
                by_rank = {
                    piece.rank: self._object(piece) for piece in checkpoint.catalog.items_of(key)
                }
                contents.per_rank[key] = {**by_rank}
        return contents

    def _value(self, key: str) -> Value:
        entry = self._checkpoint.catalog.metadata.state_dict_metadata[key]
        first = next(self._checkpoint.catalog.originals_of(key), None)
        if not isinstance(entry, TensorStorageMetadata):
            assert first
            return self._object(first)
        dtype = entry.properties.dtype
        is_dense = entry.properties.layout == torch.strided and DTYPE_NAMES[dtype][0] != "q"
        if first and not is_dense and len(entry.chunks) == 1:
            return self._object(first)
        stub = TensorStub(dtype, tuple(entry.size))
        lazy = ChunkedTensor(
            dtype,
            stub.shape,
            functools.partial(self._assemble, key, stub),
            lambda: list(map(self._reader.read, self._checkpoint.catalog.originals_of(key))),
        )
        if first is None:
            return lazy
        other, its_lazy = self._by_address.setdefault(address_of(first.location), (key, lazy))
        return its_lazy if other != key and self._addresses(other) == self._addresses(key) else lazy

    def _addresses(self, key: str) -> list[ItemAddress]:
        """Tied keys have the same."""
        return [address_of(piece.location) for piece in self._checkpoint.catalog.originals_of(key)]

    def _assemble(self, key: str, stub: TensorStub) -> torch.Tensor:
        if not self._checkpoint.catalog.is_complete(key):
            raise CorruptCheckpointError(f"The checkpoint holds only part of {key!r}.")
        pieces, tensor = list(self._checkpoint.catalog.originals_of(key)), stub.empty()
        self._reader.assemble(pieces, tensor, trust_pickle=self._trusts)
        return tensor

    def _object(self, piece: ItemCopy) -> LazyObject:
        stored = functools.partial(self._reader.read, piece)
        return LazyObject(stored, lambda: self._load(piece.key, stored()), piece.location.length)

    def _load(self, key: str, stored: torch.Tensor | bytes) -> Any:
        if isinstance(stored, torch.Tensor):
            return stored
        if self._trusts:
            return torch.load(io.BytesIO(stored), map_location="cpu", weights_only=False)
        try:
            return load_value(io.BytesIO(stored), map_location="cpu")
        except UntrustedPickleError as error:
            raise UntrustedPickleError(
                f"The value of {key!r} was not loaded: {error}, which could run code. Leave it "
                "out with --exclude, or pass --trust-pickle if you trust the checkpoint."
            ) from None
