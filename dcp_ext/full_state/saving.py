"""`save_full`: a sharded state to whole tensors, in a file or in a model directory."""

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful

from dcp_ext.audit import records
from dcp_ext.audit.operation import progress_bar
from dcp_ext.compat.internals import global_shape
from dcp_ext.errors import some_of, warn
from dcp_ext.fs.locations import PathLike
from dcp_ext.full_state import torch_file
from dcp_ext.full_state.calls import FullCall, full_call
from dcp_ext.full_state.export import Export
from dcp_ext.full_state.export_casts import (
    cast_dtypes,
    cast_tensors,
    check_export_cast,
    check_export_dtype,
)
from dcp_ext.full_state.export_plan import Distributed
from dcp_ext.full_state.gathering import Gathering
from dcp_ext.full_state.model_directory import ModelFiles, assets_in, plan_directory
from dcp_ext.full_state.safetensors_files import Replacement, check_can_hold
from dcp_ext.full_state.save_pretrained import SaveRules, dtypes_within
from dcp_ext.full_state.single_file import DEFAULT_SHARD_SIZE
from dcp_ext.full_state.statefuls import StateDicts, without_notes
from dcp_ext.state.restorable import refuse_unrestorable
from dcp_ext.state.train_state import TrainState, listed
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.fingerprints import summable_digest
from dcp_ext.tensors.shards import dense_shards
from dcp_ext.tensors.ties import identity_of
from dcp_ext.tensors.tree import KeyPath, LazyTensor, dotted, flattened, leaves, mapped

_Digests = dict[str, dict[Box, int]]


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
    options = process_group, storage_options, audit, memory_limit, progress
    with full_call("save", path, *options) as call:

        def check() -> tuple[str, bool]:
            if not isinstance(max_shard_size, int) or max_shard_size < 1:
                raise ValueError(f"max_shard_size is a number of bytes, not {max_shard_size!r}")
            check_export_dtype(dtype)
            if assets_from is not None and not call.own_file.is_directory:
                raise ValueError("assets_from is for a model directory, and path names a file.")
            return call.own_file.kind, call.own_file.is_directory

        kind, is_directory = call.channel.broadcast(check)
        model = SaveRules.of(state) if is_directory else None
        gathering = Gathering(call.channel)

        def describe() -> tuple[Any, _Digests]:
            state_dicts = StateDicts(state)
            expanded = state_dicts.expanded
            if reasons := state_dicts.unrestorable:
                refuse_unrestorable(reasons, model.exported_keys(expanded) if model else None)
            return gathering.describe(expanded), _digests(expanded, model.ties) if model else {}

        def merged() -> Any:
            tree = gathering.merge({rank: each for rank, (each, _) in enumerate(described)})
            if gathering.differing:
                warn(
                    f"The values of {some_of(gathering.differing)} differ between ranks, and one "
                    "file keeps only the lowest rank's."
                )
            return tree

        def begin() -> None:
            check_can_hold(tensors := flattened(without_notes(merged())))
            file, digests = call.own_file, [each for _, each in described]
            if model:
                files = model.files(tensors, dtype, functools.partial(_are_equal, tensors, digests))
            else:
                tensors = cast_tensors(tensors, dtype, _dtypes_of_models(state, dtype))
                files = ModelFiles(file.name, tensors, {})
            if not is_directory:
                begun.append(Replacement(file.directory, file.name, tensors, max_shard_size, {}))
                return
            source = None if assets_from is None else file.other_directory(assets_from)
            assets = assets_in(source, dtype) if source else {}
            begun.append(plan_directory(file.directory, files, assets, max_shard_size))

        def write_torch_file() -> None:
            tree = merged()
            values = {dotted(path): value for path, value in leaves(tree)}
            dtypes = cast_dtypes(values, dtype, _dtypes_of_models(state, dtype))
            _write_torch_file(call, gathering, tree, dtypes)

        described, begun = call.channel.collect(describe), list[Replacement]()
        if kind == "pt":
            with call.channel.together():
                if call.channel.rank:
                    gathering.serve()
                else:
                    with gathering.served():
                        write_torch_file()
            return
        call.channel.broadcast(begin)
        call.operation.end_phase("plan")
        export = Export(
            call.channel,
            call.file.directory if call.file else None,
            gathering.shards.__getitem__,
            memory_limit=memory_limit,
            progress=progress,
            operation=call.operation,
        )
        with begun[0].writing() if begun else nullcontext():
            export.write(begun[0].files if begun else {}, lambda: begun[0].write_other_files())
        call.operation.end_phase("write")
        call.channel.broadcast(lambda: begun[0].commit())
        call.operation.end_phase("commit")


def _write_torch_file(
    call: FullCall, gathering: Gathering, tree: Any, dtypes: Mapping[str, torch.dtype]
) -> None:
    file, known = call.own_file, dict[Distributed, LazyTensor]()

    def read(key: str, tensor: Distributed) -> torch.Tensor:
        check_export_cast(key, whole := gathering.fetch(tensor), known[tensor].dtype)
        size = known[tensor].size
        call.operation.keys.append(
            records.Key(key=key, file=file.name, writer_rank=0, raw_bytes=size, stored_bytes=size)
        )
        advance(tensor.size)
        return whole.to(known[tensor].dtype)

    def deferred(path: KeyPath, tensor: Distributed) -> LazyTensor:
        fetch = functools.partial(read, dotted(path), tensor)
        return known.setdefault(tensor, LazyTensor(dtypes[dotted(path)], tensor.shape, fetch))

    total = sum(each.size for each in {v for _, v in leaves(tree) if isinstance(v, Distributed)})
    with progress_bar("Saving", total, shown=call.progress) as advance:
        lazy = mapped(tree, deferred, lambda each: isinstance(each, Distributed))
        torch_file.write(file.directory, file.name, lazy)
    size = sum(key.stored_bytes for key in call.operation.keys)
    call.operation.files.append(records.File(file=file.name, writer_rank=0, stored_bytes=size))


def _dtypes_of_models(state: Any, dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    """Returns what `from_pretrained` would give the keys of each model within `state`."""
    dtypes: dict[str, torch.dtype] = {}
    if dtype is None:
        return dtypes
    for path, value in leaves(state):
        if isinstance(value, TrainState):
            path, value = (*path, "model"), value.model
        for part in (each for each in listed(value) if isinstance(each, nn.Module)):
            dtypes |= dtypes_within(part, dtype, dotted((*path, "")))
    return dtypes


def _digests(state: Mapping[str, Any], ties: Mapping[str, str]) -> _Digests:
    """Of the weights that should be tied, where `to_empty` or parallelism has parted them."""
    digests = {}
    for pair in ties.items():
        shards = {key: dense_shards(key, state[key]) for key in pair if key in state}
        memories = {(*(identity_of(each.tensor) for each in of_key),) for of_key in shards.values()}
        for key, of_key in shards.items() if len(shards) == 1 or len(memories) > 1 else ():
            shape = global_shape(state[key])
            digests[key] = {box: summable_digest(local, box, shape) for box, local in of_key}
    return digests


def _are_equal(
    tensors: Mapping[str, Distributed], digests: list[_Digests], key: str, other: str
) -> bool:
    def content(key: str) -> object:
        each = tensors[key]
        sums = [digests[part.holders[0][0]].get(key, {}).get(part.box) for part in each.parts]
        return each if None in sums else (each.dtype, each.shape, sum(filter(None, sums)) % 2**64)

    return content(key) == content(other)
