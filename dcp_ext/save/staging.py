"""The snapshot that an async save takes: training waits for one copy to the host, and no more."""

import copy
import functools
import io
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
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
from dcp_ext.save.slab import SharedSnapshot, Slab, can_pin, tensor_at
from dcp_ext.tensors.buffers import CACHE_LINE, Bytes
from dcp_ext.tensors.devices import await_copies
from dcp_ext.tensors.shards import allocated_parts, tags_of
from dcp_ext.tensors.tree import KeyPath, dotted, leaves, members_if, reduce_tree
from dcp_ext.tensors.views import copy_whole, identity, is_dense

_MOST_WASTE = 1.05
_IMMUTABLE = (str, bytes, int, float, bool, type(None))

_members = members_if(lambda each: type(each) in (list, tuple) or isinstance(each, Mapping))


class TensorCopy(NamedTuple):
    """A live tensor, and its place in the slab."""

    key: str
    source: torch.Tensor
    target: torch.Tensor


def copy_now(copies: Sequence[TensorCopy]) -> None:
    """Returns when the copies are made. It waits only for each device's current stream."""
    try:
        for _, source, target in copies:
            copy_whole(source, target)
    finally:
        await_copies(each.source for each in copies)


class SlabNeeds(NamedTuple):
    """The size of the slab for some values, and the device for which it is to be pinned."""

    size: int
    device: torch.device | None

    @classmethod
    def of(cls, values: Iterable[tuple[KeyPath, Any]], *, keeps_ties: bool) -> "SlabNeeds":
        dense = [part for value in values for part in allocated_parts(*value)]
        distinct = {(keeps_ties and _identity(t)) or at: t for at, t in enumerate(dense)}
        devices = {tensor.device for tensor in dense if not tensor.is_cpu}
        size = max(sum(map(_padded, distinct.values())), CACHE_LINE)
        return cls(size, min(filter(can_pin, devices), key=str, default=None))

    def fit(self, slab: Slab, *, is_shared: bool) -> bool:
        is_right_size = self.size <= slab.size <= self.size * _MOST_WASTE
        return is_right_size and slab.kind == (is_shared, self.device)


class Stager:
    """Takes the snapshots of `dcp.async_save`, which asks for one before it plans.

    With `keeps_buffers`, a slab is used again once nothing refers to its last snapshot.
    """

    def __init__(self, *, keeps_buffers: bool) -> None:
        self._keeps_buffers, self._is_shared = keeps_buffers, False
        self.slab: Slab | None = None

    @autograd_paused
    def snapshot(self, state: dict[str, Any]) -> dict[str, Any]:
        slab = self._slab_for(SlabNeeds.of(leaves(state, _members), keeps_ties=True))
        copier = Copier(slab.lend(), keeps_ties=True)
        snapshot: dict[str, Any] = reduce_tree(state, copier.leaf, _like, _members)
        copy_now(copier.copies)
        return SharedSnapshot(snapshot, slab) if self._is_shared else snapshot

    def close(self) -> None:
        self.slab = None

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Stager, keeps_buffers=self._keeps_buffers), ()

    def sent_to_process(self) -> tuple[Any, ...]:
        """Nothing else tells a writer of a save's type. DCP would copy every later snapshot too."""
        self._is_shared = self._keeps_buffers
        return self.__reduce__()

    def _slab_for(self, needs: SlabNeeds) -> Slab:
        slab, self.slab = self.slab, None
        if not (slab and needs.fit(slab, is_shared=self._is_shared) and not slab.is_lent):
            del slab  # so that the two are not held at once
            slab = Slab(needs.size, is_shared=self._is_shared, pinned_for=needs.device)
        self.slab = slab if self._keeps_buffers else None
        return slab


ForkingPickler.register(Stager, Stager.sent_to_process)


def _identity(tensor: torch.Tensor) -> Hashable | None:
    return None if is_declared_shard(tensor) else identity(tensor)


def _padded(tensor: torch.Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % CACHE_LINE


class Copier:
    """Gives each value its stand-in in a snapshot. Tensors are filled once `copies` are made."""

    def __init__(self, memory: Bytes, *, keeps_ties: bool) -> None:
        self.copies: list[TensorCopy] = []
        self._memory, self._used, self._keeps_ties = memory, 0, keeps_ties
        self._staged: dict[Hashable, torch.Tensor] = {}  # so that tied tensors stay tied
        self._key = ""

    def leaf(self, path: KeyPath, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._key = dotted(path)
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
        if (same := self._keeps_ties and _identity(tensor)) in self._staged:
            return self._staged[same]
        staged = tensor_at(self._memory, self._used, tensor.dtype, tensor.shape)
        self._used += _padded(tensor)
        self.copies.append(TensorCopy(self._key, tensor, staged))
        if same:
            self._staged[same] = staged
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
