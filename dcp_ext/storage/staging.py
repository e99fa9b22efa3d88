"""The snapshot that an async save takes: training waits for one copy to the host, and no more."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dcp_ext.format.tensors import copy_whole, identity, is_dense
from dcp_ext.torch_compat import ShardedTensor, shard_tags, with_local_tensors

_IMMUTABLE = (str, bytes, int, float, bool, type(None))


class _Buffer(NamedTuple):
    memory: torch.Tensor
    user: "weakref.ref[torch.Tensor]"  # the snapshot's alias of it


class Stager:
    """Device tensors go to pinned memory, which torch's allocator keeps from save to save.

    With `keeps_buffers`, so does this object, which spares host tensors their page faults. A
    buffer is used again only once nothing refers to the snapshot that it belongs to.
    """

    def __init__(self, *, keeps_buffers: bool) -> None:
        self._keeps_buffers = keeps_buffers
        self._buffers: list[_Buffer] = []

    def snapshot(self, state: Any) -> Any:
        free = [buffer.memory for buffer in self._buffers if buffer.user() is None]
        self._buffers = []
        copier = _Copier(free)
        del free
        with torch.no_grad():
            snapshot = copier.copy(state)
        for device in copier.devices:
            torch.accelerator.current_stream(device).synchronize()
        if self._keeps_buffers:
            self._buffers = copier.buffers
        return snapshot

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffers": []}


class _Copier:
    def __init__(self, free: list[torch.Tensor]) -> None:
        self.buffers: list[_Buffer] = []
        self.devices: set[torch.device] = set()
        self._free: dict[Hashable, list[torch.Tensor]] = defaultdict(list)
        self._copies: dict[Hashable, torch.Tensor] = {}  # so that tied tensors stay tied
        for memory in free:
            # DCP's background process takes a buffer over into shared memory, which is not pinned.
            self._free[memory.shape, memory.dtype, memory.is_pinned()].append(memory)

    def copy(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if type(value) in _IMMUTABLE:
            return value
        if isinstance(value, Mapping):
            return _like(value, {key: self.copy(member) for key, member in value.items()})
        if type(value) in (list, tuple):
            return type(value)(map(self.copy, value))
        return copy.deepcopy(value)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, DTensor | ShardedTensor):
            return with_local_tensors(tensor, self._tensor)
        if tensor.is_meta:
            return tensor  # The writer refuses it, by name.
        if not is_dense(tensor):
            return tensor.detach().to("cpu", copy=True)
        tags = shard_tags(tensor)
        if (same := None if tags else identity(tensor)) in self._copies:
            return self._copies[same]
        staged = self._buffer_like(tensor)
        copy_whole(tensor, staged)
        vars(staged).update(tags)
        if same:
            self._copies[same] = staged
        if not tensor.is_cpu:
            self.devices.add(tensor.device)
        return staged

    def _buffer_like(self, tensor: torch.Tensor) -> torch.Tensor:
        shape, dtype, pinned = tensor.shape, tensor.dtype, not tensor.is_cpu
        if free := self._free.get((shape, dtype, pinned)):
            memory = free.pop()
        else:
            with torch.inference_mode(False):
                memory = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
        alias = memory.detach()
        self.buffers.append(_Buffer(memory, weakref.ref(alias)))
        return alias


def _like(original: Mapping[Any, Any], members: dict[Any, Any]) -> dict[Any, Any]:
    """Keeps a dict's class and attributes, unless it is read-only or cannot be copied."""
    if isinstance(original, dict) and type(original) is not dict:
        with suppress(Exception):
            like = copy.copy(original)
            for key, member in members.items():
                like[key] = member
            return like
    return members
