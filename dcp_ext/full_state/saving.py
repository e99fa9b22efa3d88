"""`save_full`: a sharded state to whole tensors, in a file or in a model directory."""

import dataclasses
import functools
import math
import pickle
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful

from dcp_ext.compat.internals import global_shape, is_declared_shard, is_whole_tensor
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.errors import StateMismatchError, some_of, warn
from dcp_ext.fs.locations import PathLike
from dcp_ext.full_state.assembly import Assembly
from dcp_ext.full_state.calls import FullCall, full_call
from dcp_ext.full_state.export import Export, note_sizes
from dcp_ext.full_state.export_plan import Distributed, Part
from dcp_ext.full_state.model_directory import ModelFiles, assets_in, plan_directory
from dcp_ext.full_state.safetensors_files import Replacement, check_can_hold
from dcp_ext.full_state.save_pretrained import SaveRules
from dcp_ext.full_state.single_file import DEFAULT_SHARD_SIZE
from dcp_ext.full_state.statefuls import StateDicts, is_notes
from dcp_ext.state.export_casts import cast_dtypes, cast_tensors, check_export_dtype
from dcp_ext.state.restorable import refuse_unrestorable
from dcp_ext.state.train_state import TrainState, listed
from dcp_ext.tensors.boxes import Box, fill
from dcp_ext.tensors.fingerprints import fingerprint_tensors, summable_digest
from dcp_ext.tensors.shards import Meshes, dense_shards, identity_of, is_shardable
from dcp_ext.tensors.tree import (
    KeyPath,
    LazyTensor,
    TensorStub,
    children,
    dotted,
    flattened,
    holds,
    is_tensor,
    leaves,
    mapped,
    rebuilt,
    versions_of,
    with_versions,
)

_Digests = dict[str, dict[Box, int]]


class _RankState(NamedTuple):
    """What a rank tells rank 0 of its state."""

    tree: Any
    digests: _Digests


def save_full(
    path: PathLike,
    state: dict[Any, Any] | Stateful,
    *,
    dtype: torch.dtype | None = None,
    assets_from: PathLike | None = None,
    max_shard_size: int = DEFAULT_SHARD_SIZE,
    storage_options: Mapping[str, Any] | None = None,
    process_group: dist.ProcessGroup | None = None,
    audit: PathLike | None = None,
    memory_limit: int | None = None,
    progress: bool = False,
) -> None:
    """Writes `state`, with whole tensors, for plain torch, safetensors or transformers to open.

    Call it on every rank. It is atomic, and a failure is raised on all ranks. Only rank 0 needs to
    reach `path`, and all ranks that do share the writing of safetensors.

    Args:
        path: A local path or an fsspec URL. A `.safetensors` file has dotted keys and only
            tensors. A `.pt`, `.pth` or `.bin` file is nested, and rank 0 holds all of it in memory.
            Any other path is a Hugging Face model directory.
        state: A dict, or an object with `state_dict`, such as a model or a `TrainState`. It may
            hold more of both. In a directory, a model of transformers, PEFT or diffusers gets
            the files that its `save_pretrained` would write.
        dtype: Cast floats to this, but for counters, scales and what a model keeps in float32.
        assets_from: A model directory whose tokenizer and other such files are to be copied.
        max_shard_size: Past this many bytes, safetensors are split into Hugging Face's shards
            and index.
        storage_options: Passed to fsspec.
        process_group: The ranks that take part; by default, all.
        audit: A directory or URL for the audit log, one file per rank.
        memory_limit: The most extra bytes that writing safetensors takes on this rank.
        progress: Show a progress bar on rank 0.
    """
    arguments = process_group, storage_options, audit, memory_limit, progress
    with full_call("save", path, *arguments) as call:
        _FullSave(call, state, dtype).run(assets_from, max_shard_size)


class _FullSave:
    """One rank's part in a `save_full`. Rank 0 plans it, so its path and options count."""

    def __init__(self, call: FullCall, state: Any, dtype: torch.dtype | None) -> None:
        self._call, self._state, self._dtype = call, state, dtype
        self._gathering = _Gathering(call.ranks)
        self._model: SaveRules | None = None

    def run(self, assets_from: PathLike | None, max_shard_size: int) -> None:
        call, shard = self._call, self._gathering.shards.__getitem__
        kind, is_directory = call.ranks.broadcast(lambda: self._check(assets_from, max_shard_size))
        self._model = SaveRules.of(self._state) if is_directory else None
        described = call.ranks.collect(self._describe)
        if kind == "pt":
            self._write_torch_file(described, Assembly(call.ranks, shard, call.memory_limit))
            return
        with call.ranks.together():
            replacement = self._plan(described, assets_from, max_shard_size) if described else None
        call.operation.end_phase("plan")
        Export(
            call.ranks,
            call.file.directory if call.file else None,
            shard,
            memory_limit=call.memory_limit,
            progress=call.progress,
            operation=call.operation,
        ).write(replacement)
        call.operation.end_phase("commit")

    def _check(self, assets_from: PathLike | None, max_shard_size: int) -> tuple[str, bool]:
        """Checks the arguments, and returns the format, and whether the path is a directory."""
        file = self._call.own_file
        if not isinstance(max_shard_size, int) or max_shard_size < 1:
            raise ValueError(f"max_shard_size is a number of bytes, not {max_shard_size!r}")
        check_export_dtype(self._dtype)
        if assets_from is not None and not file.is_directory:
            raise ValueError("assets_from is for a model directory, and path names a file.")
        return file.kind, file.is_directory

    def _describe(self) -> _RankState:
        state_dicts, model = StateDicts(self._state), self._model
        expanded = state_dicts.expanded
        if reasons := state_dicts.unrestorable:
            refuse_unrestorable(reasons, model.exported_keys(expanded) if model else None)
        digests = _digests(expanded, model.ties) if model else {}
        return _RankState(self._gathering.describe(expanded), digests)

    def _merge(self, described: list[_RankState]) -> Any:
        tree = self._gathering.merge({rank: each.tree for rank, each in enumerate(described)})
        if differing := self._gathering.differing:
            warn(
                f"The values of {some_of(differing)} differ between ranks, and one file keeps only "
                "the lowest rank's."
            )
        return tree

    def _plan(
        self, described: list[_RankState], assets_from: PathLike | None, max_shard_size: int
    ) -> Replacement:
        """Runs on rank 0, and lays out the safetensors."""
        file, dtype = self._call.own_file, self._dtype
        values = flattened(self._merge(described))
        tensors = {k: v for k, v in values.items() if not is_notes(k.rpartition(".")[2], v)}
        check_can_hold(tensors)
        if self._model:
            are_equal = functools.partial(_are_equal, tensors, described)
            files = self._model.files(tensors, dtype, are_equal)
        else:
            cast = cast_tensors(tensors, dtype, _dtypes_of_models(self._state, dtype))
            files = ModelFiles(file.name, cast, {})
        if not file.is_directory:
            return Replacement(file.directory, file.name, files.tensors, max_shard_size, {})
        assets = {} if assets_from is None else assets_in(file.other_directory(assets_from), dtype)
        return plan_directory(file.directory, files, assets, max_shard_size)

    def _write_torch_file(self, described: list[_RankState], assembly: Assembly) -> None:
        """Gathers all tensors on rank 0, because `torch.save` needs them at once."""
        call = self._call
        with call.ranks.together():
            tree, keys = self._cast_tree(self._merge(described)) if described else ({}, {})
        whole = assembly.gather(keys, progress=call.progress)
        lazy = {each: LazyTensor(each.dtype, each.shape, whole[each].detach) for each in keys}

        def write() -> None:
            file, state = call.own_file, mapped(tree, lambda _, each: lazy[each], _is_distributed)
            file.write_torch_file(state)
            note_sizes(call.operation, ((file.name, key, each.size) for each, key in keys.items()))

        call.ranks.broadcast(write)

    def _cast_tree(self, tree: Any) -> tuple[Any, dict[Distributed, str]]:
        """Returns `tree` with the dtypes of the file, and the first key of each tensor in it."""
        values = {dotted(path): value for path, value in leaves(tree)}
        dtypes = cast_dtypes(values, self._dtype, _dtypes_of_models(self._state, self._dtype))
        cast: dict[Distributed, tuple[Distributed, str]] = {}

        def with_dtype(path: KeyPath, tensor: Distributed) -> Distributed:
            key = dotted(path)  # Two paths may have the same one.
            dtype = dtypes[key] if values[key] is tensor else tensor.dtype
            return cast.setdefault(tensor, (dataclasses.replace(tensor, dtype=dtype), key))[0]

        return mapped(tree, with_dtype, _is_distributed), dict(cast.values())


def _is_distributed(value: object) -> bool:
    return isinstance(value, Distributed)


def _dtypes_of_models(state: Any, dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    """Returns what `from_pretrained` would give the keys of each model within `state`."""
    dtypes: dict[str, torch.dtype] = {}
    if dtype is None:
        return dtypes
    for path, value in leaves(state):
        if isinstance(value, TrainState):
            path, value = (*path, "model"), value.model
        for part in (each for each in listed(value) if isinstance(each, nn.Module)):
            dtypes |= SaveRules.dtypes_in(part, dtype, dotted((*path, "")))
    return dtypes


def _digests(state: Mapping[str, Any], ties: Mapping[str, str]) -> _Digests:
    """Returns digests of the weights that should be tied, but were parted, as by `to_empty`."""
    digests = {}
    for pair in ties.items():
        shards = {key: dense_shards(key, state[key]) for key in pair if key in state}
        memories = {(*(identity_of(each.tensor) for each in of_key),) for of_key in shards.values()}
        for key, of_key in shards.items() if len(shards) == 1 or len(memories) > 1 else ():
            shape = global_shape(state[key])
            digests[key] = {box: summable_digest(local, box, shape) for box, local in of_key}
    return digests


def _are_equal(
    tensors: Mapping[str, Distributed], described: list[_RankState], key: str, other: str
) -> bool:
    """Whether two keys are one tensor, or else have digests that add up to the same."""

    def content(key: str) -> object:
        each = tensors[key]
        sums = [described[p.holders[0][0]].digests.get(key, {}).get(p.box) for p in each.parts]
        return each if None in sums else (each.dtype, each.shape, sum(filter(None, sums)) % 2**64)

    return content(key) == content(other)


@dataclasses.dataclass(frozen=True, eq=False)
class _Held(TensorStub):
    """What one rank has of a tensor. Tied tensors have the same shard numbers."""

    shards: dict[Box, int]
    mesh: int | None  # its lowest rank; a tensor that is not sharded is on a mesh of one
    fingerprints: dict[Box, int]  # unless the mesh has all ranks


class _Gathering:
    """Lets rank 0 learn who holds what. Each rank calls `describe`, and rank 0 then `merge`."""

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
