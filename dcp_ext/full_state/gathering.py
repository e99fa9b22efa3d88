"""Rank 0 learns who holds what. For a `.pt` file, it then asks for one shard at a time."""

import math
import pickle
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from dcp_ext.compat.internals import global_shape, is_declared_shard, is_whole_tensor
from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.distributed.job import job_rank
from dcp_ext.distributed.point_to_point import (
    TensorChannel,
    message_ranges,
    pack,
    unpack,
)
from dcp_ext.errors import CheckpointError, StateMismatchError
from dcp_ext.full_state.export_plan import Distributed, Part
from dcp_ext.tensors.boxes import Box, fill
from dcp_ext.tensors.fingerprints import fingerprint_tensors
from dcp_ext.tensors.shards import Meshes, dense_shards, is_shardable
from dcp_ext.tensors.ties import identity_of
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
from dcp_ext.tensors.views import Layout, Window

_DONE = -1


@dataclass(frozen=True, eq=False)
class _Held(TensorStub):
    """What one rank has of a tensor. Tied tensors have the same shard numbers."""

    shards: dict[Box, int]
    mesh: int | None  # its lowest rank; a tensor that is not sharded is on a mesh of one
    fingerprints: dict[Box, int]  # unless the mesh has all ranks


class Gathering:
    def __init__(self, channel: TensorChannel) -> None:
        self._channel = channel
        self.shards: list[torch.Tensor] = []
        self._numbers: dict[object, int] = {}
        self._merged: dict[object, Distributed] = {}
        self._failure = FirstFailure()
        self._meshes = Meshes()
        self.differing: list[str] = []  # the keys under which ranks have different values

    def describe(self, state: Any) -> Any:
        """This rank's state, without the values of its tensors."""
        return mapped(state, self._describe, is_shardable)

    def merge(self, by_rank: dict[int, Any], path: KeyPath = ()) -> Any:
        """On rank 0: the whole state. Pipeline stages, for one, each bring keys of their own."""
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

    @contextmanager
    def served(self) -> Iterator[None]:
        """On rank 0: the merged tensors can be read in the body. The others `serve` meanwhile."""
        try:
            yield
        finally:
            for rank in range(1, self._channel.size):
                self._channel.send_int(_DONE, rank)

    def serve(self) -> None:
        channel = self._channel
        while (number := channel.recv_int(0)) != _DONE:
            shard = self.shards[number]
            for start, length in message_ranges(shard.nbytes):
                with self._failure.deferring():
                    pack(shard, start, channel.message[:length])
                channel.send(channel.message[:length], 0)
            channel.send_int(self._failure.error is None, 0)
        self._failure.raise_if_any()

    def _describe(self, path: KeyPath, tensor: torch.Tensor) -> _Held:
        key = dotted(path)
        own, shards = dict(dense_shards(key, tensor)), {}
        for box, local in own.items():
            shards[box] = self._numbers.setdefault(identity_of(local), len(self.shards))
            if shards[box] == len(self.shards):
                self.shards.append(local)
        mesh, ranks = self._meshes.of(tensor) or (None, self._channel.size)
        if is_whole_tensor(tensor) or is_declared_shard(tensor):
            mesh, ranks = job_rank() if is_whole_tensor(tensor) else None, 1
        fingerprints = fingerprint_tensors(own) if ranks < self._channel.size else {}
        return _Held(tensor.dtype, tuple(global_shape(tensor)), shards, mesh, fingerprints)

    def _merge_tensor(self, key: str, by_rank: dict[int, _Held]) -> Distributed:
        by_mesh: dict[int | None, dict[int, _Held]] = {}
        for rank, held in by_rank.items():
            by_mesh.setdefault(held.mesh, {})[rank] = held
        by_rank = next(iter(by_mesh.values()))
        first = next(iter(by_rank.values()))
        are_equal = len({_content(of_mesh.values()) for of_mesh in by_mesh.values()}) == 1
        if not are_equal:
            self.differing.append(key)
        if len({(held.dtype, held.shape) for held in by_rank.values()}) > 1:
            raise StateMismatchError(f"The ranks' shards of {key!r} are of different tensors.")
        by_box: dict[Box, list[tuple[int, int]]] = {}
        for rank, held in by_rank.items():
            for box, number in held.shards.items():
                holder = by_rank[by_box.setdefault(box, [(rank, number)])[0][0]]
                if held.mesh is None and held.fingerprints.get(box) != holder.fingerprints.get(box):
                    raise StateMismatchError(
                        f"Two ranks declare the same shard of {key!r}, but its values differ."
                    )
        is_inside = all(box.lies_within(first.shape) for box in by_box)
        if not (is_inside and fill(list(by_box), math.prod(first.shape))):
            raise StateMismatchError(
                f"The ranks' shards of {key!r} do not make up one tensor: they overlap or leave "
                "holes. Every rank that holds a part of it must take part in the call."
            )
        # Ranks whose values are proven equal share the writing.
        for of_mesh in list(by_mesh.values())[1:] if are_equal else ():
            for rank, held in of_mesh.items():
                for box in held.shards.keys() & by_box.keys():
                    by_box[box].append((rank, held.shards[box]))
        parts = tuple(Part.of_shard(box, *sorted(holders)) for box, holders in by_box.items())
        tensor = Distributed(first.dtype, first.shape, parts)
        return self._merged.setdefault(parts, tensor) if parts else tensor

    def fetch(self, tensor: Distributed) -> torch.Tensor:
        sources = [(part.box, *part.holders[0]) for part in tensor.parts]
        if len(sources) == 1 and sources[0][1] == 0:
            return self.shards[sources[0][2]].cpu()
        channel, whole = self._channel, tensor.empty()
        for box, rank, number in sources:
            window = Window(box.of(whole), Box.whole(box.sizes), Layout(tensor.dtype, box.sizes))
            if rank:
                channel.send_int(number, rank)
            for start, length in message_ranges(box.volume * tensor.dtype.itemsize):
                message = channel.message[:length]
                if rank:
                    channel.receive(message, rank)
                with self._failure.deferring():
                    if not rank:
                        pack(self.shards[number], start, message)
                    window.put(start, unpack(message))
            if rank and not channel.recv_int(rank):
                raise CheckpointError(f"Rank {rank} could not send its shard.")
            self._failure.raise_if_any()
        return whole


def _content(of_mesh: Iterable[_Held]) -> Hashable:
    return frozenset(
        (held.dtype, held.shape, shard) for held in of_mesh for shard in held.fingerprints.items()
    )


def _is_held(value: object) -> bool:
    return isinstance(value, _Held)


def _is_same(first: Any, second: Any) -> bool:
    if holds(first, is_tensor):
        return True  # Sparse and quantized tensors pickle with their addresses.
    try:
        return bool(first == second) or pickle.dumps(first) == pickle.dumps(second)
    except (ValueError, RuntimeError):  # Arrays compare element by element.
        return pickle.dumps(first) == pickle.dumps(second)
