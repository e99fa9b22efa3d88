"""The values of a checkpoint or of a single file, by dotted key, each read when it is asked for."""

import functools
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dcp_ext.errors import CorruptCheckpointError, UntrustedPickleError
from dcp_ext.format.copies import ItemAddress, address_of
from dcp_ext.format.envelope import DTYPE_NAMES
from dcp_ext.format.values import load_value
from dcp_ext.inspection.checkpoint import Checkpoint, ItemCopy, open_directories
from dcp_ext.inspection.keys import TypedPath, key_of, typed_paths
from dcp_ext.inspection.nesting import Ending, nesting_of
from dcp_ext.inspection.piece_reader import PieceReader
from dcp_ext.single_file.files import SingleFile, kind_of
from dcp_ext.single_file.tree import LazyTensor, TensorStub, mapped
from dcp_ext.storage.locations import PathLike


@dataclass(frozen=True, eq=False)
class LazyObject:
    """Any value but a dense tensor."""

    stored: Callable[[], torch.Tensor | bytes]  # runs no unpickler
    read: Callable[[], Any]
    size: int = 0


Value: TypeAlias = LazyTensor | LazyObject
Openable: TypeAlias = Checkpoint | SingleFile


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
        self._reader = PieceReader(checkpoint)
        self._trusts = trust_pickle
        self._by_address: dict[ItemAddress, tuple[str, LazyTensor]] = {}

    def contents(self) -> Contents:
        checkpoint, contents = self._checkpoint, Contents()
        contents.typed_paths, contents.empty_mappings = nesting_of(checkpoint)
        for key in checkpoint.keys:
            contents.values[key] = self._value(key)
            if key in checkpoint.copies.per_rank_keys:
                by_rank = {piece.rank: self._object(piece) for piece in checkpoint.pieces(key)}
                contents.per_rank[key] = {**by_rank}
        return contents

    def _value(self, key: str) -> Value:
        entry = self._checkpoint.metadata.state_dict_metadata[key]
        first = next(self._checkpoint.originals(key), None)
        if not isinstance(entry, TensorStorageMetadata):
            assert first
            return self._object(first)
        dtype = entry.properties.dtype
        is_dense = entry.properties.layout == torch.strided and DTYPE_NAMES[dtype][0] != "q"
        if first and not is_dense and len(entry.chunks) == 1:
            return self._object(first)
        stub = TensorStub(dtype, tuple(entry.size))
        lazy = LazyTensor(dtype, stub.shape, functools.partial(self._assemble, key, stub))
        if first is None:
            return lazy
        other, its_lazy = self._by_address.setdefault(address_of(first.location), (key, lazy))
        return its_lazy if other != key and self._addresses(other) == self._addresses(key) else lazy

    def _addresses(self, key: str) -> list[ItemAddress]:
        """Tied keys have the same."""
        return [address_of(piece.location) for piece in self._checkpoint.originals(key)]

    def _assemble(self, key: str, stub: TensorStub) -> torch.Tensor:
        if not self._checkpoint.is_complete(key):
            raise CorruptCheckpointError(f"The checkpoint holds only part of {key!r}.")
        pieces, tensor = list(self._checkpoint.originals(key)), stub.empty()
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
