"""Torch's private names, and the functions that need them."""

import copy
import dataclasses
import importlib
import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from dcp_ext.compat.torch_version import (
    importing_private_names,
    uses_private_names,
    warn_if_untested,
)

warn_if_untested()

# What every save or load needs. The rest is imported where it is used.
with importing_private_names():
    from torch import _weights_only_unpickler
    from torch.distributed._shard.sharded_tensor import ShardedTensor
    from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension
    from torch.distributed.checkpoint._traverse import set_element
    from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
    from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
    from torch.distributed.checkpoint.planner_helpers import _create_chunk_list as stock_chunks
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict as load_plain_state
    from torch.distributed.distributed_c10d import _get_default_store as default_store
    from torch.distributed.distributed_c10d import _get_default_timeout, _world
    from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Names that other modules use as they are.
__all__ = [
    "CURRENT_DCP_VERSION",
    "ExtensionRegistry",
    "ShardedTensor",
    "StorageInfo",
    "StreamTransformExtension",
    "StridedShard",
    "default_store",
    "load_plain_state",
    "set_element",
    "stock_chunks",
]

# The attributes of torch 2.14's `CheckpointableTensor`, which declare a plain tensor a shard.
SHARD_TAGS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


@uses_private_names
def stream_transforms(
    extensions: Sequence[StreamTransformExtension] | None, registry: ExtensionRegistry | None
) -> tuple[Any, Any]:
    """Stock's `transform_save_stream` and `transform_load_stream`, for these extensions."""
    from torch.distributed.checkpoint import filesystem

    return (
        filesystem._StorageWriterTransforms(extensions).transform_save_stream,
        filesystem._StorageReaderTransforms(registry).transform_load_stream,
    )


@uses_private_names
def fsspec_adapter(fs: Any) -> Any:
    """Returns what stock's fsspec writer and reader have in `self.fs`."""
    package = "torch.distributed.checkpoint"
    try:
        adapter = importlib.import_module(f"{package}.fsspec_filesystem")._FileSystem()
    except ModuleNotFoundError:  # an older torch
        adapter = importlib.import_module(f"{package}._fsspec_filesystem").FileSystem()
    adapter.fs = fs
    return adapter


@uses_private_names
def has_cpu_backend(group: torch.distributed.ProcessGroup) -> bool:
    return torch.device("cpu") in group._device_types


def chosen_timeout(group: dist.ProcessGroup) -> timedelta | None:
    """Returns the group's timeout, or None if that is its backend's default. MPI has none."""
    with suppress(AttributeError, IndexError, RuntimeError):
        backend: Any = group._get_backend(group._device_types[0])
        timeout: timedelta = backend.options._timeout
        return None if timeout == _get_default_timeout(dist.get_backend(group)) else timeout
    return None


@uses_private_names
def all_groups() -> list[dist.ProcessGroup]:
    """The live groups that this rank is in. Torch's table also has a number for all others."""
    return [each for each in _world.pg_group_ranks if isinstance(each, dist.ProcessGroup)]


def own_client(store: Any) -> Any:
    """Returns a client that blocks no other thread. A Store in Python may have only one."""
    with suppress(RuntimeError):
        return store.clone()
    return store


@uses_private_names
def lazy_gloo_group(
    store: dist.Store, rank: int, size: int, timeout: timedelta
) -> dist.ProcessGroup:
    """A gloo group that connects two ranks when they first talk, and is in none of torch's tables.

    `new_group` would connect every pair, and inherit the default group's `device_id`. It also names
    a group by counting calls, so a restarted job would find the last one's addresses, and a call
    that is interrupted on some rank would keep every later group from connecting.
    """
    gloo: Any = dist.ProcessGroupGloo
    options, kind = gloo._Options(), dist.ProcessGroup.BackendType.GLOO
    # With several, gloo would take turns, and leave most of the sockets to be made later.
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options._timeout = timeout
    options._devices = [
        gloo.create_device(interface=interface, lazy_init=True)
        if interface
        else gloo.create_default_device(lazy_init=True)
    ]
    group: Any = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, gloo(store, rank, size, options))
    return group  # type: ignore[no-any-return]


def is_whole_tensor(tensor: torch.Tensor) -> bool:
    """Whether DCP takes `tensor` for the whole value, and not for this rank's part of it."""
    return not (
        isinstance(tensor, ShardedTensor)
        or hasattr(tensor, "__create_chunk_list__")
        or is_declared_shard(tensor)
    )


def global_shape(tensor: Any) -> torch.Size:
    return torch.Size(tensor.global_shape if is_declared_shard(tensor) else tensor.size())


@uses_private_names
def layout_key(tensor: object) -> Hashable | None:
    """Returns a key that is equal for DTensors with the same local chunk, which is slow to find."""
    if type(tensor) is DTensor and type(tensor._local_tensor) is torch.Tensor:
        spec = tensor._spec
        return id(spec.mesh), spec.placements, spec.shape, tensor._local_tensor.shape
    return None


def is_declared_shard(tensor: object) -> bool:
    return hasattr(tensor, "global_shape") and all(hasattr(tensor, tag) for tag in SHARD_TAGS)


@uses_private_names
def local_tensor(tensor: DTensor) -> torch.Tensor:
    """Works like `to_local`, without autograd."""
    return tensor._local_tensor


@uses_private_names
def group_ranks(tensor: ShardedTensor) -> list[int]:
    if isinstance(tensor, _ShardedCopy):
        return tensor.ranks
    return dist.get_process_group_ranks(tensor._process_group)


@uses_private_names
def unsaved_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Returns the module's own buffers that are not persistent."""
    named = ((name, module._buffers.get(name)) for name in module._non_persistent_buffers_set)
    return sorted((name, buffer) for name, buffer in named if buffer is not None)


def without_weights(module: torch.nn.Module) -> torch.nn.Module:
    """Returns a stand-in for `module`, whose saved tensors are whole and on the meta device."""

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.size(), device="meta")

    twin, unsaved = object.__new__(type(module)), dict(unsaved_buffers(module))
    vars(twin).update(
        {name: each for name, each in vars(module).items() if not torch.is_tensor(each)},
        _parameters={
            name: None if each is None else torch.nn.Parameter(on_meta(each))
            for name, each in module._parameters.items()
        },
        _buffers={name: on_meta(each) for name, each in module.named_buffers(recurse=False)}
        | {name: each.to("cpu", copy=True) for name, each in unsaved.items()},
        _modules={name: without_weights(each) for name, each in module.named_children()},
    )
    return twin


@uses_private_names
def has_own_saver(module: torch.nn.Module) -> bool:
    """Whether it has a hook or an override that may change what its state dict holds."""
    kind, plain = type(module), torch.nn.Module
    return (
        kind._save_to_state_dict is not plain._save_to_state_dict
        or kind.state_dict is not plain.state_dict
        or not all(map(_is_wrappers_hook, module._state_dict_hooks.values()))
    )


@uses_private_names
def has_own_loader(module: torch.nn.Module) -> bool:
    """Whether it has a hook or an override that sees a state dict as it is loaded."""
    is_overridden = type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
    hooks = module._load_state_dict_pre_hooks.values()
    return is_overridden or not all(map(_is_wrappers_hook, hooks))


def _is_wrappers_hook(hook: object) -> bool:
    """Whether it is FSDP2's or activation checkpointing's, which keep the values as they are."""
    origin = str(getattr(hook, "__module__", ""))
    return origin.startswith("torch.distributed.") and not origin.endswith("._state_dict_utils")


@uses_private_names
def weights_only_globals() -> dict[str, Any]:
    """Returns what `torch.load(weights_only=True)` lets a pickle name, by dotted name."""
    allowed: dict[str, Any] = _weights_only_unpickler._get_allowed_globals()
    return allowed


@uses_private_names
def user_safe_globals() -> dict[str, Any]:
    """Returns what the user added with `torch.serialization.add_safe_globals`, by dotted name."""
    allowed: dict[str, Any] = _weights_only_unpickler._get_user_allowed_globals()
    return allowed


@uses_private_names
def storage_class_dtype(name: str) -> torch.dtype:
    """Returns the dtype of a storage class such as `FloatStorage`, or raises `KeyError`."""
    dtype: torch.dtype = torch.storage._storage_type_to_dtype_map()[name]
    return dtype


@uses_private_names
def norms_of(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Returns each tensor's Euclidean norm, by the fused kernels that gradient clipping uses."""
    return torch._foreach_norm(tensors)


@uses_private_names
def shared_bytes(size: int) -> torch.Tensor:
    """New shared memory. `share_memory_` would first copy a private tensor into it."""
    storage = torch.UntypedStorage._new_shared(size)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def runs_step_hooks(optimizer: object) -> bool:
    """Whether its `step` begins with torch's hooks. That of a wrapper may not."""
    return bool(getattr(getattr(type(optimizer), "step", None), "hooked", False))


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Returns the tensors that a wrapper subclass wraps."""
    names = tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else ()
    return [each for name in names if torch.is_tensor(each := getattr(tensor, name))]


def with_inner_tensors(
    tensor: torch.Tensor, replace: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor | None:
    """Rebuilds a wrapper subclass around other tensors. None if it does not tell what it wraps."""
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
    tensor: DTensor | ShardedTensor,
    replace: Callable[[torch.Tensor], torch.Tensor],
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """The same sharding around other local tensors, which may have another device or `dtype`."""
    if isinstance(tensor, DTensor):
        spec = tensor._spec
        if dtype and spec.tensor_meta:
            spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=dtype))
        return DTensor(replace(tensor._local_tensor), spec, requires_grad=False)
    shards = [copy.copy(shard) for shard in tensor.local_shards()]
    for shard in shards:
        shard.tensor = replace(shard.tensor)
    fields = vars(tensor) | {"_local_shards": shards, "ranks": group_ranks(tensor)}
    if dtype:
        fields["_metadata"] = metadata = copy.copy(tensor.metadata())
        metadata.tensor_properties = dataclasses.replace(metadata.tensor_properties, dtype=dtype)
    return _sharded_copy(tensor.size(), dtype or tensor.dtype, fields)


class _ShardedCopy(ShardedTensor):
    """Unpickles in DCP's background process, which lacks the group if that is not all ranks."""

    ranks: list[int]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _sharded_copy, (self.size(), self.dtype, vars(self) | {"_process_group": None})


@uses_private_names
def _sharded_copy(size: torch.Size, dtype: torch.dtype, fields: dict[str, Any]) -> torch.Tensor:
    like = torch.Tensor._make_wrapper_subclass(_ShardedCopy, size, dtype=dtype)
    vars(like).update(fields)
    return like
