"""The snapshot that an async save takes: training waits for one copy to the host, and no more."""

import copy
import functools
import io
import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dcp_ext.compat.internals import (
    ShardedTensor,
    is_declared_shard,
    with_inner_tensors,
    with_local_tensors,
)
from dcp_ext.pauses import autograd_paused
from dcp_ext.tensors.shards import tags_of
from dcp_ext.tensors.tree import KeyPath, fold, members_if
from dcp_ext.tensors.views import copy_whole, identity, is_dense

_ALIGNMENT = 64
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
        self._slab = torch.empty(0, dtype=torch.uint8, device="cpu")

    @autograd_paused
    def snapshot(self, state: Any) -> Any:
        free = [buffer.memory for buffer in self._buffers if buffer.user() is None]
        self._buffers = []
        copier = _Copier(free)
        del free
        snapshot = copier.copy(state)
        for device in copier.devices:
            torch.accelerator.current_stream(device).synchronize()
        if self._keeps_buffers:
            self._buffers = copier.buffers
        return snapshot

    def share(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Moves the latest snapshot into one slab of shared memory, and gives that and its tensors.

        torch would share each tensor by a file descriptor of its own. Needs `keeps_buffers`.
        """
        pairs = [(each.memory, each.user()) for each in self._buffers if each.memory.numel()]
        live = [(memory, alias) for memory, alias in pairs if alias is not None]
        start = self._slab.data_ptr()
        if not all(0 <= memory.data_ptr() - start < len(self._slab) for memory, _ in live):
            sizes = [-(-memory.nbytes // _ALIGNMENT) * _ALIGNMENT for memory, _ in live]
            slab = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu").share_memory_()
            for (memory, alias), offset in zip(live, accumulate([0, *sizes]), strict=False):
                moved = part_of_slab(slab, offset, memory.dtype, memory.shape).copy_(memory)
                memory.data = alias.data = moved
            self._slab = slab
        return self._slab, [alias for _, alias in live]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Stager, keeps_buffers=self._keeps_buffers), ()


def part_of_slab(
    slab: torch.Tensor, offset: int, dtype: torch.dtype, shape: torch.Size
) -> torch.Tensor:
    """It has a storage of its own, or `torch.save` would take the whole slab along."""
    data = slab.numpy()[offset : offset + shape.numel() * dtype.itemsize]
    return torch.from_numpy(data).view(dtype).view(shape)


class _Copier:
    def __init__(self, free: list[torch.Tensor]) -> None:
        self.buffers: list[_Buffer] = []
        self.devices: set[torch.device] = set()
        self._free: dict[Hashable, list[torch.Tensor]] = defaultdict(list)
        self._copies: dict[Hashable, torch.Tensor] = {}  # so that tied tensors stay tied
        for memory in free:
            # DCP's background process takes a buffer over into shared memory, which is not pinned.
            self._free[memory.shape, memory.dtype, memory.is_pinned()].append(memory)

    def copy(self, state: Any) -> Any:
        members = members_if(lambda each: type(each) in (list, tuple) or isinstance(each, Mapping))
        return fold(state, self._leaf, _like, members)

    def _leaf(self, _: KeyPath, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        return value if type(value) in _IMMUTABLE else copy.deepcopy(value)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, DTensor | ShardedTensor):
            staged = with_local_tensors(tensor, self._tensor)
        elif tensor.is_meta:
            return tensor  # The writer refuses it, by name.
        elif not is_dense(tensor):
            staged = self._opaque(tensor)
        else:
            staged = self._dense(tensor, None if is_declared_shard(tensor) else identity(tensor))
        vars(staged).update(tags_of(tensor))
        return staged

    def _dense(self, tensor: torch.Tensor, same: Hashable | None) -> torch.Tensor:
        if same in self._copies:
            return self._copies[same]
        staged = self._buffer_like(tensor)
        copy_whole(tensor, staged)
        if same:
            self._copies[same] = staged
        if not tensor.is_cpu:
            self.devices.add(tensor.device)
        return staged

    def _opaque(self, tensor: torch.Tensor) -> torch.Tensor:
        """A subclass's own `to` and `clone` may return its live memory, or not exist."""
        if (like := with_inner_tensors(tensor, self._tensor)) is not None:
            return like
        torch.save(tensor.detach(), stream := io.BytesIO())
        stream.seek(0)
        loaded: torch.Tensor = torch.load(stream, map_location="cpu", weights_only=False)
        return loaded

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


def _like(original: Any, members: dict[Any, Any]) -> Any:
    """Keeps a dict's class and attributes, unless it is read-only or cannot be copied."""
    if not isinstance(original, Mapping):
        return type(original)(members.values())
    if isinstance(original, dict) and type(original) is not dict:
        with suppress(Exception):
            like = copy.copy(original)
            for key, member in members.items():
                like[key] = member
            return like
    return members
