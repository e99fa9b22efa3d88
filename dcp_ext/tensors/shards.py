"""The parts of a tensor that this rank holds."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.utils import find_tensor_shard
from torch.distributed.tensor import DTensor

from dcp_ext.compat.internals import ShardedTensor, is_whole_tensor, layout_key, local_chunks
from dcp_ext.errors import StateMismatchError, warn
from dcp_ext.tensors.boxes import Box, box_of
from dcp_ext.tensors.tree import KeyPath, all_members, leaves
from dcp_ext.tensors.views import is_dense

_NEVER_SHARDED = {torch.Tensor, torch.nn.Parameter, DTensor, int, float, str}  # and most of a state


class LocalChunks:
    """This rank's chunks of each target: one list for all targets of one layout."""

    def __init__(self) -> None:
        self._by_layout: dict[Hashable, list[ChunkStorageMetadata]] = {}

    def of(self, target: Any) -> list[ChunkStorageMetadata]:
        is_whole = isinstance(target, torch.Tensor) and is_whole_tensor(target)
        layout = target.shape if is_whole else layout_key(target) or id(target)
        if layout not in self._by_layout:
            is_absent = isinstance(target, DTensor) and target.device_mesh.get_coordinate() is None
            self._by_layout[layout] = [] if is_absent else local_chunks(target)
        return self._by_layout[layout]


class Shard(NamedTuple):
    box: Box
    tensor: torch.Tensor


def has_sharded_tensor(state_dict: Mapping[str, Any]) -> bool:
    """Outside tuples, which DCP pickles whole."""

    def members(path: KeyPath, value: Any) -> Iterable[tuple[Any, Any]] | None:
        inner = None if isinstance(value, tuple) else all_members(path, value)
        return inner and [(key, each) for key, each in inner if type(each) not in _NEVER_SHARDED]

    return any(isinstance(value, ShardedTensor) for _, value in leaves(state_dict, members))


def is_shardable(value: object) -> bool:
    """Other tensors, such as sparse and quantized ones, travel whole like any other value."""
    return isinstance(value, torch.Tensor) and (not is_whole_tensor(value) or is_dense(value))


def local_shards(key: str, tensor: torch.Tensor) -> list[Shard]:
    """Those that are not empty."""
    if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
        raise ValueError(f"{key!r} has a Partial placement. Redistribute it first.")
    shards = []
    for number, chunk in enumerate(LocalChunks().of(tensor)):
        if not chunk.sizes.numel():
            continue
        local = find_tensor_shard(tensor, MetadataIndex(key, chunk.offsets, number))
        if local.is_meta:
            raise ValueError(f"{key!r} is on the meta device, where a tensor has no values.")
        if not is_dense(local) or local.shape != chunk.sizes:
            raise ValueError(f"The shards of {key!r} are not plain dense tensors.")
        shards.append(Shard(box_of(chunk), local.detach()))
    return shards


def warn_of_pickled_shards(key: str, value: Any) -> None:
    """DCP pickles a tuple whole, so a sharded tensor in one is stored as this rank's shard."""
    if any(_layouts(value)):
        warn(
            f"{key!r} has sharded tensors in a tuple, which DCP pickles whole. They will load "
            "only with the same sharding. Put them in a list or a dict."
        )


def check_pickled_shards(key: str, target: Any, loaded: Any) -> None:
    if any(saved != own for own, saved in zip(_layouts(target), _layouts(loaded), strict=False)):
        raise StateMismatchError(
            f"{key!r} has sharded tensors in a tuple, which DCP pickled whole and cannot reshard. "
            "Load it with the sharding that it was saved with. The state dict is now partly loaded."
        )


def _layouts(value: Any) -> Iterator[tuple[Any, ...]]:
    tensors = (each for _, each in leaves(value) if isinstance(each, DTensor))
    return ((each.device_mesh.shape, each.placements) for each in tensors)
