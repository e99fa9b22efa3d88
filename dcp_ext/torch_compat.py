"""The only imports of torch's private names. Checked against torch 2.11 to 2.14."""

import inspect
import io
from collections.abc import Hashable
from typing import Any

import torch
from torch import _weights_only_unpickler
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension
from torch.distributed.checkpoint._fsspec_filesystem import FileSystem as FsspecAdapter
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.checkpoint.planner_helpers import _create_chunk_list as local_chunks
from torch.distributed.distributed_c10d import _get_default_store as default_store
from torch.distributed.tensor import DTensor

__all__ = [
    "CURRENT_DCP_VERSION",
    "ExtensionRegistry",
    "FsspecAdapter",
    "StorageInfo",
    "StreamTransformExtension",
    "called_by_dcp_load",
    "default_store",
    "global_shape",
    "has_cpu_backend",
    "is_whole_tensor",
    "layout_key",
    "local_chunks",
    "mend_snapshot",
    "set_element",
    "storage_class_dtype",
    "user_safe_globals",
    "weights_only_globals",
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


def has_cpu_backend(group: torch.distributed.ProcessGroup) -> bool:
    return torch.device("cpu") in group._device_types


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


def mend_snapshot(live: Any, staged: Any) -> Any:
    """Completes stock's async snapshot of `live`.

    Stock shares 0-d DTensors and `BytesIO` values with the running job, and drops shard tags.
    """
    if isinstance(live, dict):
        return {key: mend_snapshot(value, staged[key]) for key, value in live.items()}
    if isinstance(live, list | tuple):
        return type(staged)(map(mend_snapshot, live, staged))
    if isinstance(live, io.BytesIO):
        return io.BytesIO(live.getvalue())
    if isinstance(live, DTensor) and live.dim() == 0:
        local = live._local_tensor.detach().to("cpu", copy=True)
        return DTensor(local, live._spec, requires_grad=False)
    if type(staged) is torch.Tensor:
        vars(staged).update({tag: getattr(live, tag) for tag in _SHARD_TAGS if hasattr(live, tag)})
    return staged
