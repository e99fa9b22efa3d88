"""The snapshot that an async save takes: training waits for one copy to the host, and no more."""

import copy
import functools
import io
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dcp_ext.compat.internals import (
    ShardedTensor,
    is_declared_shard,
    with_inner_tensors,
    with_local_tensors,
)
from dcp_ext.pauses import autograd_paused
from dcp_ext.save.slab import SharedSnapshot, Slab, can_pin, tensor_at
from dcp_ext.tensors.buffers import CACHE_LINE, Bytes
from dcp_ext.tensors.shards import allocated_parts, tags_of
from dcp_ext.tensors.tree import KeyPath, leaves, members_if, reduce_tree
from dcp_ext.tensors.views import copy_whole, identity, is_dense

_MOST_WASTE = 1.05
_IMMUTABLE = (str, bytes, int, float, bool, type(None))

_members = members_if(lambda each: type(each) in (list, tuple) or isinstance(each, Mapping))


class Stager:
    """Takes snapshots into a slab, which is pinned if any tensor is on a CUDA device.

    With `keeps_buffers`, a slab is used again once nothing refers to its last snapshot. With
    `is_shared`, it is in shared memory.
    """

    def __init__(self, *, keeps_buffers: bool, is_shared: bool = False) -> None:
        self._keeps_buffers, self._is_shared = keeps_buffers, is_shared
        self.slab: Slab | None = None

    def snapshot_for_dcp(self, state: dict[str, Any]) -> dict[str, Any]:
        snapshot: dict[str, Any] = self._snapshot(state, leaves(state, _members))
        return SharedSnapshot(snapshot, self.slab) if self.slab and self._is_shared else snapshot

    def snapshot_of(self, named: list[tuple[str, Any]]) -> list[Any]:
        """Copies of the values, whose keys are for errors."""
        return self._snapshot([v for _, v in named], [((k,), v) for k, v in named])  # type: ignore[no-any-return]

    @autograd_paused
    def _snapshot(self, state: Any, of_state: Iterable[tuple[KeyPath, Any]]) -> Any:
        dense = [part for leaf in of_state for part in allocated_parts(*leaf)]
        distinct = {_identity(tensor) or at: tensor for at, tensor in enumerate(dense)}
        devices = {tensor.device for tensor in dense if not tensor.is_cpu}
        size = max(sum(map(_padded, distinct.values())), CACHE_LINE)
        slab = self._slab_for(size, min(filter(can_pin, devices), key=str, default=None))
        try:
            return reduce_tree(state, _Copier(slab.lend()).leaf, _like, _members)
        finally:
            for device in devices:
                torch.accelerator.current_stream(device).synchronize()

    def close(self) -> None:
        self.slab = None

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Stager, keeps_buffers=self._keeps_buffers), ()

    def _sent_to_process(self) -> tuple[Any, ...]:
        """Nothing else tells a writer of a save's type. DCP would copy every later snapshot too."""
        self._is_shared = self._keeps_buffers
        return self.__reduce__()

    def _slab_for(self, size: int, pinned_for: torch.device | None) -> Slab:
        slab, self.slab = self.slab, None
        fits = slab is not None and size <= slab.size <= size * _MOST_WASTE
        if not (slab and fits and slab.kind == (self._is_shared, pinned_for) and not slab.is_lent):
            del slab  # so that the two are not held at once
            slab = Slab(size, is_shared=self._is_shared, pinned_for=pinned_for)
        self.slab = slab if self._keeps_buffers else None
        return slab


ForkingPickler.register(Stager, Stager._sent_to_process)


def _identity(tensor: torch.Tensor) -> Hashable | None:
    return None if is_declared_shard(tensor) else identity(tensor)


def _padded(tensor: torch.Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % CACHE_LINE


class _Copier:
    def __init__(self, memory: Bytes) -> None:
        self._memory, self._used = memory, 0
        self._copies: dict[Hashable, torch.Tensor] = {}  # so that tied tensors stay tied

    def leaf(self, _: KeyPath, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        return value if type(value) in _IMMUTABLE else copy.deepcopy(value)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, DTensor | ShardedTensor):
            staged = with_local_tensors(tensor, self._tensor)
        elif tensor.is_meta:
            return tensor  # The writer refuses it, by name.
        else:
            staged = self._dense(tensor) if is_dense(tensor) else self._opaque(tensor)
        vars(staged).update(tags_of(tensor))
        return staged

    def _dense(self, tensor: torch.Tensor) -> torch.Tensor:
        if (same := _identity(tensor)) in self._copies:
            return self._copies[same]
        staged = tensor_at(self._memory, self._used, tensor.dtype, tensor.shape)
        self._used += _padded(tensor)
        copy_whole(tensor, staged)
        if same:
            self._copies[same] = staged
        return staged

    def _opaque(self, tensor: torch.Tensor) -> torch.Tensor:
        """A subclass's own `to` and `clone` may return its live memory, or not exist."""
        if (like := with_inner_tensors(tensor, self._tensor)) is not None:
            return like
        torch.save(tensor.detach(), stream := io.BytesIO())
        stream.seek(0)
        loaded: torch.Tensor = torch.load(stream, map_location="cpu", weights_only=False)
        return loaded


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
