"""The only imports of torch's private names. Checked against torch 2.11 to 2.14."""

import copy
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import _weights_only_unpickler
from torch.distributed._shard.sharded_tensor import (
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
)
from torch.distributed.checkpoint import (
    _async_process_executor,
    _storage_utils,
    format_utils,
    state_dict_loader,
    state_dict_saver,
)
from torch.distributed.checkpoint._async_process_executor import (
    _ProcessBasedAsyncCheckpointExecutor,
)
from torch.distributed.checkpoint._async_thread_executor import _ThreadBasedAsyncCheckpointExecutor
from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension
from torch.distributed.checkpoint._fsspec_filesystem import FileSystem as FsspecAdapter
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.checkpoint.planner_helpers import _create_chunk_list as local_chunks
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict as load_plain_state
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict as save_plain_state
from torch.distributed.distributed_c10d import _get_default_store as default_store
from torch.distributed.distributed_c10d import _get_default_timeout, _world
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

__all__ = [
    "CURRENT_DCP_VERSION",
    "ExtensionRegistry",
    "FlatUnit",
    "FsspecAdapter",
    "ShardedTensor",
    "StorageInfo",
    "StreamTransformExtension",
    "all_groups",
    "background_process",
    "called_by_dcp_load",
    "chosen_timeout",
    "default_store",
    "flat_units",
    "fsdp1_hooks_muted",
    "funnels",
    "global_shape",
    "gloo_world",
    "has_cpu_backend",
    "is_whole_tensor",
    "layout_key",
    "load_plain_state",
    "local_chunks",
    "register_world",
    "save_plain_state",
    "set_element",
    "set_timeout",
    "shard_tags",
    "sharded_tensor",
    "storage_class_dtype",
    "storage_namespaces",
    "unregister",
    "user_safe_globals",
    "weights_only_globals",
    "with_local_tensors",
]

# What makes a plain tensor a shard from torch 2.14 on.
_SHARD_TAGS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")
_HAS_SHARD_TAGS = torch.__version__ >= "2.14"


def called_by_dcp_load() -> bool:
    """Whether the caller runs inside the planning step of one of DCP's load functions."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__")
        if module == "torch.distributed.checkpoint.state_dict_loader":
            return frame.f_code.co_name == "local_step"
        frame = frame.f_back
    return False


def is_async_save_thread(thread: threading.Thread) -> bool:
    """DCP starts one for each async save of the thread type."""
    return thread.name.startswith("AsyncCheckpointExecutor")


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
        or _is_tagged(tensor)
    )


def global_shape(tensor: Any) -> torch.Size:
    return torch.Size(tensor.global_shape if _is_tagged(tensor) else tensor.size())


def layout_key(tensor: object) -> Hashable | None:
    """Equal for DTensors whose local chunk is the same, which is slow to work out."""
    if type(tensor) is DTensor and type(tensor._local_tensor) is torch.Tensor:
        spec = tensor._spec
        return id(spec.mesh), spec.placements, spec.shape
    return None


def _is_tagged(tensor: object) -> bool:
    return _HAS_SHARD_TAGS and all(hasattr(tensor, tag) for tag in _SHARD_TAGS)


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


def shard_tags(tensor: torch.Tensor) -> dict[str, Any]:
    return {tag: getattr(tensor, tag) for tag in _SHARD_TAGS if hasattr(tensor, tag)}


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


class FlatUnit(NamedTuple):
    """Parameters that FSDP1 keeps in one flat tensor, of which each rank has an equal run."""

    flat: torch.nn.Parameter
    local: torch.Tensor
    group: torch.distributed.ProcessGroup | None  # None if it is not sharded
    # Each parameter's names, its shape, its start in the flat tensor, and the optimizer's handle.
    members: list[tuple[list[str], torch.Size, int, torch.nn.Parameter]]
    gathered: list[torch.Tensor]  # copies that a forward pass may have left behind
    is_tensor_parallel: bool


def flat_units(model: torch.nn.Module) -> Iterator[FlatUnit]:
    for path, module in model.named_modules():
        if not isinstance(module, FullyShardedDataParallel) or not (handle := module._handle):
            continue
        flat: Any = handle.flat_param
        names: dict[object, list[str]] = {}
        owners = [(info.module, info.param_name) for info in flat._param_infos]
        owners += [(info.prim_module, info.prim_param_name) for info in flat._shared_param_infos]
        for owner, info in zip(
            owners, (*flat._param_infos, *flat._shared_param_infos), strict=True
        ):
            parts = filter(None, (path, info.module_name, info.param_name))
            names.setdefault(owner, []).append(".".join(parts))
        spans = zip(handle._get_flat_param_offsets(), flat._is_padding_mask, strict=True)
        starts = [start for (start, _), is_padding in spans if not is_padding]
        handles = flat._params or [flat] * len(starts)
        copies = ("_full_param_padded", "_full_prec_full_param_padded")
        yield FlatUnit(
            flat,
            getattr(flat, "_local_shard", flat).detach(),
            handle.process_group if handle.uses_sharded_strategy else None,
            list(zip(names.values(), flat._shapes, starts, handles, strict=True)),
            [getattr(flat, name) for name in copies if hasattr(flat, name)],
            any(each is not None for each in flat._param_extensions),
        )


@contextmanager
def fsdp1_hooks_muted(model: torch.nn.Module) -> Iterator[None]:
    """FSDP1's hooks gather every parameter, whichever kind of state dict is asked for."""
    registries = [
        (vars(module), f"_{kind}_hooks")
        for module in model.modules()
        if isinstance(module, FullyShardedDataParallel)
        for kind in ("state_dict", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post")
    ]
    before = [attributes[name] for attributes, name in registries]
    for (attributes, name), hooks in zip(registries, before, strict=True):
        attributes[name] = {key: hook for key, hook in hooks.items() if not _is_fsdp1s(hook)}
    try:
        yield
    finally:
        for (attributes, name), hooks in zip(registries, before, strict=True):
            attributes[name] = hooks


def _is_fsdp1s(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def sharded_tensor(
    shape: torch.Size,
    boxes: list[tuple[int, tuple[int, ...], tuple[int, ...]]],
    own: list[torch.Tensor],
    like: torch.Tensor,
    group: torch.distributed.ProcessGroup,
) -> torch.Tensor:
    """From each box's global rank, offsets and sizes, and this rank's. Does not communicate."""
    described = [
        ShardMetadata(list(offsets), list(sizes), f"rank:{rank}/{like.device}")
        for rank, offsets, sizes in boxes
    ]
    rank = torch.distributed.get_rank()
    mine = [each for each, box in zip(described, boxes, strict=True) if box[0] == rank]
    properties = TensorProperties(like.dtype, pin_memory=like.is_pinned())
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        [Shard(*pair) for pair in zip(own, mine, strict=True)],
        ShardedTensorMetadata(described, shape, properties),
        group,
    )


def storage_namespaces() -> list[Any]:
    """The modules in which DCP and its users look up `FileSystemWriter` and `FileSystemReader`."""
    return [torch.distributed.checkpoint, _storage_utils, format_utils]


def funnels() -> list[tuple[Any, str]]:
    """Where DCP looks up the functions that get every save's and load's storage and planner."""
    return [
        (state_dict_saver, "_save_state_dict"),
        (state_dict_loader, "_load_state_dict"),
        (format_utils, "_save_state_dict"),
        (format_utils, "_load_state_dict"),
        (_ThreadBasedAsyncCheckpointExecutor, "execute_save"),
        (_ProcessBasedAsyncCheckpointExecutor, "execute_save"),
    ]
