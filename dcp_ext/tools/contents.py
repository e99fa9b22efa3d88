"""The values of a checkpoint or of a single file, by dotted key, each read when it is asked for."""

import functools
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dcp_ext.errors import UntrustedPickleError
from dcp_ext.format.catalog import ItemAddress, ItemCopy, address_of
from dcp_ext.format.values import load_value
from dcp_ext.fs.locations import PathLike
from dcp_ext.full_state.single_file import SingleFile
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.tree import LazyTensor, SliceableTensor, Tree, mapped
from dcp_ext.tensors.views import DTYPE_NAMES
from dcp_ext.tools.checkpoint import Checkpoint, open_directories
from dcp_ext.tools.keys import Ending, TypedPath, key_of, nesting_of, typed_paths

Openable: TypeAlias = Checkpoint | SingleFile


@dataclass(frozen=True, eq=False)
class LazyObject:
    """Any value but a dense tensor, which is read when it is asked for."""

    stored: Callable[[], torch.Tensor | bytes]  # runs no unpickler
    read: Callable[[], Any]
    size: int = 0


@dataclass(frozen=True, eq=False)
class ChunkedTensor(SliceableTensor):
    """A checkpoint's tensor. Only its chunks tell whether it is a subclass, and so pickled."""

    stored: Callable[[], list[torch.Tensor | bytes]]


Value: TypeAlias = LazyTensor | LazyObject


@dataclass
class Contents:
    """The lazy values of a checkpoint or a file, and the containers that they were in."""

    values: dict[str, Value] = field(default_factory=dict)  # of a per-rank key, the lowest rank's
    per_rank: dict[str, dict[int, Value]] = field(default_factory=dict)
    typed_paths: dict[str, TypedPath] = field(default_factory=dict)
    empty_mappings: list[Ending] = field(default_factory=list)


def single_file_among(paths: Sequence[PathLike], options: Mapping[str, Any]) -> SingleFile | None:
    """Opens the file or model directory in `paths`. None for a checkpoint's directories."""
    files = list(filter(None, (SingleFile.existing(path, options) for path in paths)))
    if files and len(paths) > 1:
        raise ValueError(
            f"{files[0].url!r} is not a checkpoint, and only node directories can be combined."
        )
    return files[0] if files else None


def open_source(paths: Sequence[PathLike], options: Mapping[str, Any]) -> Openable:
    return single_file_among(paths, options) or Checkpoint(open_directories(paths, options))


def contents_of(source: Openable, *, trust_pickle: bool = False, check: bool = True) -> Contents:
    if isinstance(source, Checkpoint):
        return _CheckpointValues(source, trust_pickle).contents()
    return contents_in(source.read(trust_pickle=trust_pickle, check=check), source.url)


def contents_in(tree: Tree, origin: str) -> Contents:
    """Returns those of a state that has a `LazyTensor` for each dense tensor."""
    contents = Contents()
    for typed_path, value in typed_paths(tree):
        if isinstance(value, Mapping):
            contents.empty_mappings.append((typed_path, dict(value)))
            continue
        if contents.typed_paths.setdefault(key := key_of(typed_path), typed_path) is not typed_path:
            raise ValueError(f"Two values in {origin!r} have the dotted key {key!r}.")
        contents.values[key] = value if isinstance(value, LazyTensor) else _held(value)
    return contents


def _held(value: Any) -> LazyObject:
    """Wraps a value of a `.pt` file, which may hold lazy tensors."""

    def read() -> Any:
        return mapped(value, lambda _, lazy: lazy.read(), lambda each: isinstance(each, LazyTensor))

    def stored() -> bytes:
        torch.save(read(), stream := io.BytesIO())
        return stream.getvalue()

    return LazyObject(stored, read)


class _CheckpointValues:
    """Makes the `Contents` of a checkpoint. Tied keys get one object."""

    def __init__(self, checkpoint: Checkpoint, trust_pickle: bool) -> None:
        self._catalog = checkpoint.catalog
        self._reader = ItemReader(checkpoint.catalog, checkpoint.directories)
        self._trusts = trust_pickle
        self._by_address: dict[ItemAddress, tuple[str, LazyTensor]] = {}

    def contents(self) -> Contents:
        catalog, contents = self._catalog, Contents()
        contents.typed_paths, contents.empty_mappings = nesting_of(catalog)
        for key in catalog.keys:
            contents.values[key] = self._value(key)
            if key in catalog.per_rank_keys:
                contents.per_rank[key] = {p.rank: self._object(p) for p in catalog.items_of(key)}
        return contents

    def _value(self, key: str) -> Value:
        entry = self._catalog.metadata.state_dict_metadata[key]
        first = next(self._catalog.originals_of(key), None)
        if not isinstance(entry, TensorStorageMetadata):
            assert first
            return self._object(first)
        dtype = entry.properties.dtype
        is_dense = entry.properties.layout == torch.strided and DTYPE_NAMES[dtype][0] != "q"
        if first and not is_dense and len(entry.chunks) == 1:
            return self._object(first)
        read = functools.partial(self._reader.assemble, key, trust_pickle=self._trusts)
        stored = functools.partial(self._stored_chunks, key)
        lazy = ChunkedTensor(dtype, tuple(entry.size), read, read, stored)
        if first is None:
            return lazy
        other, its_lazy = self._by_address.setdefault(address_of(first.location), (key, lazy))
        return its_lazy if other != key and self._addresses(other) == self._addresses(key) else lazy

    def _stored_chunks(self, key: str) -> list[torch.Tensor | bytes]:
        return list(map(self._reader.read, self._catalog.originals_of(key)))

    def _addresses(self, key: str) -> list[ItemAddress]:
        """Returns where a key's chunks are stored, which is the same for tied keys."""
        return [address_of(piece.location) for piece in self._catalog.originals_of(key)]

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


def open_checkpoint(
    path: PathLike | Sequence[PathLike],
    *,
    storage_options: Mapping[str, Any] | None = None,
    trust_pickle: bool = False,
) -> "OpenCheckpoint":
    """A read-only mapping from dotted key to value. It needs no ranks, and holds no file open.

    Args:
        path: A checkpoint, a list of its nodes' directories, a model directory, or a
            `.safetensors` or `.pt` file. Each may be an fsspec URL.
        storage_options: Passed to fsspec.
        trust_pickle: Unpickle values without restriction, which may run their code.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    return OpenCheckpoint(paths, storage_options or {}, trust_pickle)


class OpenCheckpoint(Mapping[str, Any]):
    """A checkpoint as a mapping. Each look-up reads and verifies a whole value, on the CPU."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # A mapping's would read everything.

    def __init__(self, paths: list[PathLike], options: Mapping[str, Any], trusts: bool) -> None:
        source = open_source(paths, options)
        self._values = contents_of(source, trust_pickle=trusts, check=False).values
        self._check: Callable[[], object] = lambda: None
        if isinstance(source, SingleFile) and source.kind == "pt":
            self._check = functools.cache(lambda: bool(source.read(trust_pickle=trusts)))

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self._values[key], LazyTensor):
            return self.lazy(key)[...]
        self._check()
        return value.read()

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def is_tensor(self, key: str) -> bool:
        """Whether the value is a dense tensor, and so has a `lazy` form."""
        return isinstance(self._values[key], LazyTensor)

    def lazy(self, key: str) -> "StoredTensor":
        if not isinstance(value := self._values[key], LazyTensor):
            raise TypeError(f"{key!r} is not a dense tensor.")

        def read(box: Box) -> torch.Tensor:
            if isinstance(value, SliceableTensor):
                return value.read_box(box)
            self._check()
            return box.of(value.read()).clone()  # It lies in a mapped file.

        return StoredTensor(value.dtype, torch.Size(value.shape), read)


class StoredTensor:
    """A tensor's `shape` and `dtype`. An index of integers, slices and `...` reads that part."""

    def __init__(
        self, dtype: torch.dtype, shape: torch.Size, read: Callable[[Box], torch.Tensor]
    ) -> None:
        self.dtype, self.shape, self._read = dtype, shape, read

    def __repr__(self) -> str:
        return f"StoredTensor(shape={list(self.shape)}, dtype={self.dtype})"

    def __getitem__(self, index: Any) -> torch.Tensor:
        indices = list(index) if isinstance(index, tuple) else [index]
        if not all(each is ... or type(each) is slice or _is_integer(each) for each in indices):
            raise TypeError("A stored tensor takes integers, slices and `...` as its index.")
        torch.empty(self.shape, device="meta")[index]  # raises what a tensor would
        at = indices.index(...) if ... in indices else len(indices)
        given = [each for each in indices if each is not ...]
        given[at:at] = [slice(None)] * (len(self.shape) - len(given))
        picked = [range(size)[each] for size, each in zip(self.shape, given, strict=True)]
        runs = [each if isinstance(each, range) else range(each, each + 1) for each in picked]
        box = Box(
            tuple(run.start if run else 0 for run in runs),
            tuple(run[-1] + 1 - run.start if run else 0 for run in runs),
        )
        steps = (slice(None, None, each.step) if isinstance(each, range) else 0 for each in picked)
        return self._read(box)[tuple(steps)].contiguous()


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
