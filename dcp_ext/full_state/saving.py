"""`save_full`: a sharded state to whole tensors, in a file or in a model directory."""

import dataclasses
import functools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful

from dcp_ext.audit import records
from dcp_ext.audit.operation import progress_bar
from dcp_ext.compat.internals import global_shape
from dcp_ext.errors import some_of, warn
from dcp_ext.fs.locations import PathLike
from dcp_ext.full_state.calls import FullCall, full_call
from dcp_ext.full_state.export import Export, cast_dtype, check_export_cast, check_export_dtype
from dcp_ext.full_state.export_plan import Distributed, assembled
from dcp_ext.full_state.gathering import Gathering
from dcp_ext.full_state.safetensors_files import Replacement, check_can_hold
from dcp_ext.full_state.save_pretrained import SaveRules
from dcp_ext.full_state.single_file import DEFAULT_SHARD_SIZE
from dcp_ext.full_state.statefuls import StateDicts, without_notes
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
            hold more of both. In a directory, a transformers model gets its configs, and the keys
            and layouts that `save_pretrained` would give it.
        dtype: Cast floats to this.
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

        kind, is_directory = call.channel.decide(check)
        model = SaveRules.of(state) if is_directory else None
        model = model if model and model.library == "transformers" else None
        gathering = Gathering(call.channel)

        def describe() -> tuple[Any, _Digests]:
            expanded = StateDicts(state).expanded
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
            beside = {} if assets_from is None else call.own_file.assets_of(assets_from, dtype)
            if "config.json" in beside and any(".base_layer." in key for key in tensors):
                warn(
                    "The adapters are not merged, so from_pretrained will not find the weights. "
                    "Call merge_and_unload() first."
                )
            if model:
                tensors, configs = _for_transformers(
                    model, tensors, dtype, [d for _, d in described]
                )
                beside |= configs
            begun.append(call.own_file.begin(_cast(tensors, dtype, model), max_shard_size, beside))

        described, begun = call.channel.collect(describe), list[Replacement]()
        if kind == "pt":
            with call.channel.together():
                if call.channel.rank:
                    gathering.serve()
                else:
                    with gathering.served():
                        _write_torch_file(call, gathering, merged(), dtype)
            return
        call.channel.decide(begin)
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
        call.channel.decide(lambda: begun[0].commit())
        call.operation.end_phase("commit")


def _write_torch_file(
    call: FullCall, gathering: Gathering, tree: Any, dtype: torch.dtype | None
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
        return known.setdefault(
            tensor, LazyTensor(cast_dtype(tensor.dtype, dtype), tensor.shape, fetch)
        )

    total = sum(each.size for each in {v for _, v in leaves(tree) if isinstance(v, Distributed)})
    with progress_bar("Saving", total, shown=call.progress) as advance:
        file.write(mapped(tree, deferred, lambda each: isinstance(each, Distributed)), 0)
    size = sum(key.stored_bytes for key in call.operation.keys)
    call.operation.files.append(records.File(file=file.name, writer_rank=0, stored_bytes=size))


def _cast(
    tensors: Mapping[str, Distributed], dtype: torch.dtype | None, model: SaveRules | None
) -> dict[str, Distributed]:
    """Tied tensors stay one object."""
    cast = {
        tensor: dataclasses.replace(tensor, dtype=cast_dtype(tensor.dtype, dtype))
        for key, tensor in tensors.items()
        if not (model and model.keeps_float32(key))
    }
    return {key: cast.get(tensor, tensor) for key, tensor in tensors.items()}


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


def _for_transformers(
    model: SaveRules,
    tensors: dict[str, Distributed],
    dtype: torch.dtype | None,
    digests: list[_Digests],
) -> tuple[dict[str, Distributed], dict[str, bytes]]:
    """The files' tensors, and the configs."""

    def content(key: str) -> object:
        each = tensors[key]
        sums = [digests[part.holders[0][0]].get(key, {}).get(part.box) for part in each.parts]
        return each if None in sums else (each.dtype, each.shape, sum(filter(None, sums)) % 2**64)

    pairs = {key: kept for key, kept in model.ties.items() if key in tensors and kept in tensors}
    if parted := [key for key, kept in pairs.items() if content(key) != content(kept)]:
        warn(
            f"The config ties {some_of(parted)} to other weights, but their values differ. Both "
            "are saved, and the saved config does not tie them."
        )
    tensors |= {key: tensors[kept] for key, kept in pairs.items() if not parted}
    # Of tied keys, the file keeps the first.
    keys = sorted((key for key in tensors if not model.is_unsaved(key)), key=pairs.__contains__)
    order = {key: at for at, key in enumerate(keys)}
    in_files = model.to_files({key: tensors[key] for key in keys}).items()
    known: dict[object, Distributed] = {}
    converted = {}
    for key, traced in sorted(in_files, key=lambda item: order[item[1].pieces[0].key]):
        same = tuple((tensors[piece.key], *piece[1:]) for piece in traced.pieces)
        converted[key] = known.setdefault(same, assembled(traced, tensors))
    floats = (tensors[key].dtype for key in keys if tensors[key].dtype.is_floating_point)
    return converted, model.configs(dtype or next(floats, None), is_tied=not parted)
