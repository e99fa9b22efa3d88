"""Torch's private names, and the functions that need them. Checked against torch 2.11 to 2.14."""

import copy
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import _weights_only_unpickler
from torch.distributed._shard.sharded_tensor import (
    ShardedTensor,
)
from torch.distributed.checkpoint import (
    _async_process_executor,
)
from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension
from torch.distributed.checkpoint._fsspec_filesystem import FileSystem as FsspecAdapter
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.checkpoint.planner_helpers import _create_chunk_list as stock_chunks
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict as load_plain_state
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict as save_plain_state
from torch.distributed.distributed_c10d import _get_default_store as default_store
from torch.distributed.distributed_c10d import _get_default_timeout, _world
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Names that other modules use as they are.
__all__ = [
    "CURRENT_DCP_VERSION",
    "ExtensionRegistry",
    "FsspecAdapter",
    "ShardedTensor",
    "StorageInfo",
    "StreamTransformExtension",
    "StridedShard",
    "default_store",
    "load_plain_state",
    "save_plain_state",
    "set_element",
    "stock_chunks",
]

# The attributes of torch 2.14's `CheckpointableTensor`, which declare a plain tensor a shard.
SHARD_TAGS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


def background_process() -> Any:
    """The `multiprocessing.Process` of async saves of the process type, once there is one."""
    running = _async_process_executor._CHECKPOINT_PROCESS
    return running and running._save_process


def has_cpu_backend(group: torch.distributed.ProcessGroup) -> bool:
    return torch.device("cpu") in group._device_types


def chosen_timeout(group: dist.ProcessGroup) -> timedelta | None:
    """The group's timeout, unless that is its backend's default. MPI has none."""
    with suppress(AttributeError, IndexError, RuntimeError):
        backend: Any = group._get_backend(group._device_types[0])
        timeout: timedelta = backend.options._timeout
        return None if timeout == _get_default_timeout(dist.get_backend(group)) else timeout
    return None


def all_groups() -> list[dist.ProcessGroup]:
    return list(_world.pg_group_ranks)


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """For a gloo group."""
    backend: Any = group._get_backend(torch.device("cpu"))
    backend._set_default_timeout(timeout)


def own_client(store: Any) -> Any:
    """One that blocks no other thread. A Store that was written in Python may have only one."""
    with suppress(RuntimeError):
        return store.clone()
    return store


def gloo_world(store: dist.Store, timeout: timedelta) -> dist.ProcessGroup:
    """A gloo group of all ranks, which collectives accept once it is passed to `register_world`.

    `new_group` names a group by counting calls, so one that is interrupted on some rank would keep
    every later group from connecting, the user's too.
    """
    rank, size, gloo = dist.get_rank(), dist.get_world_size(), dist.ProcessGroup.BackendType.GLOO
    group: Any = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(gloo)
    backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    group._register_backend(torch.device("cpu"), gloo, backend)
    return group  # type: ignore[no-any-return]


def register_world(group: dist.ProcessGroup) -> None:
    _world.pg_map[group] = (dist.Backend.GLOO, group.get_group_store())
    _world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}


def unregister(group: dist.ProcessGroup) -> None:
    _world.pg_map.pop(group, None)
    _world.pg_group_ranks.pop(group, None)


def is_whole_tensor(tensor: torch.Tensor) -> bool:
    """Whether DCP takes `tensor` for the whole value, and not for this rank's part of it."""
    return not (
        isinstance(tensor, ShardedTensor)
        or hasattr(tensor, "__create_chunk_list__")
        or is_declared_shard(tensor)
    )


def global_shape(tensor: Any) -> torch.Size:
    return torch.Size(tensor.global_shape if is_declared_shard(tensor) else tensor.size())


def layout_key(tensor: object) -> Hashable | None:
    """Equal for DTensors whose local chunk is the same, which is slow to work out."""
    if type(tensor) is DTensor and type(tensor._local_tensor) is torch.Tensor:
        spec = tensor._spec
        return id(spec.mesh), spec.placements, spec.shape, tensor._local_tensor.shape
    return None


def is_declared_shard(tensor: object) -> bool:
    return hasattr(tensor, "global_shape") and all(hasattr(tensor, tag) for tag in SHARD_TAGS)


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """As `to_local`, without autograd."""
    return tensor._local_tensor


def group_ranks(tensor: ShardedTensor) -> list[int]:
    return dist.get_process_group_ranks(tensor._process_group)


def unsaved_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Its own buffers that are not persistent."""
    named = ((name, module._buffers.get(name)) for name in module._non_persistent_buffers_set)
    return sorted((name, buffer) for name, buffer in named if buffer is not None)


def weights_only_globals() -> dict[str, Any]:
    """What `torch.load(weights_only=True)` lets a pickle name, by dotted name."""
    allowed: dict[str, Any] = _weights_only_unpickler._get_allowed_globals()
    return allowed


def user_safe_globals() -> dict[str, Any]:
    """What the user added with `torch.serialization.add_safe_globals`, by dotted name."""
    allowed: dict[str, Any] = _weights_only_unpickler._get_user_allowed_globals()
    return allowed


def storage_class_dtype(name: str) -> torch.dtype:
    """The dtype of a storage class such as `FloatStorage`; KeyError for any other name."""
    dtype: torch.dtype = torch.storage._storage_type_to_dtype_map()[name]
    return dtype


def with_inner_tensors(
    tensor: torch.Tensor, replace: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor | None:
    """A wrapper subclass around other tensors. None if it does not tell which it wraps."""
    if not is_traceable_wrapper_subclass(tensor):
        return None
    wrapper: Any = tensor
    names, context = wrapper.__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names}
    inner = {name: replace(each) if torch.is_tensor(each) else each for name, each in inner.items()}
    like: torch.Tensor = wrapper.__tensor_unflatten__(
        inner, context, wrapper.size(), wrapper.stride()
    )
    return like


def with_local_tensors(
    tensor: DTensor | ShardedTensor, replace: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The same sharding around other local tensors, which may be on another device."""
    if isinstance(tensor, DTensor):
        return DTensor(replace(tensor._local_tensor), tensor._spec, requires_grad=False)
    shards = [copy.copy(shard) for shard in tensor.local_shards()]
    for shard in shards:
        shard.tensor = replace(shard.tensor)
    like = torch.Tensor._make_wrapper_subclass(type(tensor), tensor.size(), dtype=tensor.dtype)
    vars(like).update(vars(tensor), _local_shards=shards)
    return like
