"""Lets rank 0 of a `save_full` learn which rank holds which part of the state."""

import math
import pickle
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dcp_ext.compat.internals import global_shape, is_declared_shard, is_whole_tensor
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.errors import StateMismatchError
from dcp_ext.full_state.export_plan import Distributed, Part
from dcp_ext.tensors.boxes import Box, fill
from dcp_ext.tensors.fingerprints import fingerprint_tensors
from dcp_ext.tensors.shards import Meshes, dense_shards, identity_of, is_shardable
from dcp_ext.tensors.tree import (
    KeyPath,
    TensorStub,
    children,
    dotted,
    holds,
    is_tensor,
    mapped,
    rebuilt,
    versions_of,
    with_versions,
)


@dataclass(frozen=True, eq=False)
class _Held(TensorStub):
    """What one rank has of a tensor. Tied tensors have the same shard numbers."""

    shards: dict[Box, int]
    mesh: int | None  # its lowest rank; a tensor that is not sharded is on a mesh of one
    fingerprints: dict[Box, int]  # unless the mesh has all ranks


class Gathering:
    """Each rank calls `describe`, and rank 0 calls `merge` with all their results."""

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self.shards: list[torch.Tensor] = []  # this rank's, by number
        self._numbers: dict[object, int] = {}
        self._merged: dict[object, Distributed] = {}
        self._meshes = Meshes(ranks.job_ranks)
        self.differing: list[str] = []  # the keys under which ranks have different values

    def describe(self, state: Any) -> Any:
        """Returns this rank's state, without the values of its tensors."""
        return mapped(state, self._describe, is_shardable)

    def merge(self, by_rank: dict[int, Any], path: KeyPath = ()) -> Any:
        """Returns the whole state. Ranks may bring keys of their own, as pipeline stages do."""
        values = list(by_rank.values())
        first = values[0]
        if all(isinstance(value, _Held) for value in values):
            return self._merge_tensor(dotted(path), by_rank)
        has_shards = any(holds(value, _is_held) for value in values)
        if not has_shards and all(_is_same(first, value) for value in values[1:]):
            return first
        are_dicts = all(isinstance(value, Mapping) for value in values)
        are_lists = all(isinstance(v, list | tuple) and len(v) == len(first) for v in values)
        if not (are_dicts or (are_lists and has_shards)):
            self.differing.append(dotted(path))
            return self.merge(dict([next(iter(by_rank.items()))]), path)
        by_key: dict[Any, dict[int, Any]] = {}
        for rank, value in by_rank.items():
            for key, child in children(value):
                by_key.setdefault(key, {})[rank] = child
        merged = {key: self.merge(each, (*path, key)) for key, each in by_key.items()}
        if not are_dicts:
            return rebuilt(first, merged)
        versions = {at: each for value in values for at, each in (versions_of(value) or {}).items()}
        return with_versions(merged, versions)

    def _describe(self, path: KeyPath, tensor: torch.Tensor) -> _Held:
        key = dotted(path)
        own, shards = dict(dense_shards(key, tensor)), {}
        for box, local in own.items():
            shards[box] = self._numbers.setdefault(identity_of(local), len(self.shards))
            if shards[box] == len(self.shards):
                self.shards.append(local)
        mesh, ranks = self._meshes.of(tensor) or (None, self._ranks.size)
        if is_whole_tensor(tensor) or is_declared_shard(tensor):
            mesh, ranks = self._ranks.rank if is_whole_tensor(tensor) else None, 1
        fingerprints = fingerprint_tensors(own) if ranks < self._ranks.size else {}
        return _Held(tensor.dtype, tuple(global_shape(tensor)), shards, mesh, fingerprints)

    def _merge_tensor(self, key: str, by_rank: dict[int, _Held]) -> Distributed:
        """Returns the tensor of the lowest mesh. Tied keys get one object."""
        by_mesh: dict[int | None, dict[int, _Held]] = {}
        for rank, held in by_rank.items():
            by_mesh.setdefault(held.mesh, {})[rank] = held
        lowest, *others = by_mesh.values()
        if len({_content(of_mesh.values()) for of_mesh in by_mesh.values()}) > 1:
            self.differing.append(key)
            others = []
        by_box = _holders_by_box(key, lowest)
        for of_mesh in others:  # Ranks whose values are proven equal share the writing.
            for rank, held in of_mesh.items():
                for box in held.shards.keys() & by_box.keys():
                    by_box[box].append((rank, held.shards[box]))
        parts = tuple(Part.of_shard(box, *sorted(holders)) for box, holders in by_box.items())
        first = next(iter(lowest.values()))
        tensor = Distributed(first.dtype, first.shape, parts)
        return self._merged.setdefault(parts, tensor) if parts else tensor


def _holders_by_box(key: str, mesh: dict[int, _Held]) -> dict[Box, list[tuple[int, int]]]:
    """Returns a rank and a shard's number for each box, once they are seen to make one tensor."""
    forms = {(held.dtype, held.shape) for held in mesh.values()}
    if len(forms) > 1:
        raise StateMismatchError(f"The ranks' shards of {key!r} are of different tensors.")
    by_box: dict[Box, list[tuple[int, int]]] = {}
    for rank, held in mesh.items():
        for box, number in held.shards.items():
            holder = mesh[by_box.setdefault(box, [(rank, number)])[0][0]]
            if held.mesh is None and held.fingerprints.get(box) != holder.fingerprints.get(box):
                raise StateMismatchError(
                    f"Two ranks declare the same shard of {key!r}, but its values differ."
                )
    [(_, shape)] = forms
    if not (all(box.lies_within(shape) for box in by_box) and fill([*by_box], math.prod(shape))):
        raise StateMismatchError(
            f"The ranks' shards of {key!r} do not make up one tensor: they overlap or leave "
            "holes. Every rank that holds a part of it must take part in the call."
        )
    return by_box


def _content(of_mesh: Iterable[_Held]) -> Hashable:
    return frozenset(
        (held.dtype, held.shape, shard) for held in of_mesh for shard in held.fingerprints.items()
    )


def _is_held(value: object) -> bool:
    return isinstance(value, _Held)


def _is_same(first: Any, second: Any) -> bool:
    """Whether two ranks have the same value, which holds no dense tensor."""
    if holds(first, is_tensor):
        return True  # Sparse and quantized tensors pickle with their addresses.
    try:
        return bool(first == second) or pickle.dumps(first) == pickle.dumps(second)
    except (ValueError, RuntimeError):  # Arrays compare element by element.
        return pickle.dumps(first) == pickle.dumps(second)
