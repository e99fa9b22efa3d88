"""The private fields of FSDP1, which keeps parameters in flat tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from dcp_ext.compat.torch_version import importing_private_names, uses_private_names

with importing_private_names():
    from torch.distributed._shard.sharded_tensor import (
        Shard,
        ShardedTensor,
        ShardedTensorMetadata,
        ShardMetadata,
        TensorProperties,
    )
    from torch.distributed.fsdp import FullyShardedDataParallel


class FlatUnit(NamedTuple):
    """Parameters that FSDP1 keeps in one flat tensor, of which each rank has an equal run."""

    flat: torch.nn.Parameter
    local: torch.Tensor
    group: torch.distributed.ProcessGroup | None  # None if it is not sharded
    # Each parameter's names, its shape, its start in the flat tensor, and the optimizer's handle.
    members: list[tuple[list[str], torch.Size, int, torch.nn.Parameter]]
    gathered: list[torch.Tensor]  # copies that a forward pass may have left behind


@uses_private_names
def flat_units(model: torch.nn.Module) -> list[FlatUnit]:
    """Returns the model's flat tensors, read from FSDP1's private fields."""
    units = []
    for path, module in model.named_modules():
        if not isinstance(module, FullyShardedDataParallel) or not (handle := module._handle):
            continue
        flat: Any = handle.flat_param
        if any(each is not None for each in flat._param_extensions):
            raise ValueError(
                "TrainState cannot take FSDP1 on top of tensor parallelism. Shard the model with "
                "fully_shard, or use torch's get_state_dict and set_state_dict."
            )
        names: dict[object, list[str]] = {}
        owners = [(info.module, info.param_name) for info in flat._param_infos]
        owners += [(info.prim_module, info.prim_param_name) for info in flat._shared_param_infos]
        infos = (*flat._param_infos, *flat._shared_param_infos)
        for owner, info in zip(owners, infos, strict=True):
            parts = filter(None, (path, info.module_name, info.param_name))
            names.setdefault(owner, []).append(".".join(parts))
        spans = zip(handle._get_flat_param_offsets(), flat._is_padding_mask, strict=True)
        starts = [start for (start, _), is_padding in spans if not is_padding]
        handles = flat._params or [flat] * len(starts)
        copies = ("_full_param_padded", "_full_prec_full_param_padded")
        unit = FlatUnit(
            flat,
            getattr(flat, "_local_shard", flat).detach(),
            handle.process_group if handle.uses_sharded_strategy else None,
            list(zip(names.values(), flat._shapes, starts, handles, strict=True)),
            [getattr(flat, name) for name in copies if hasattr(flat, name)],
        )
        units.append(unit)
    return units


@contextmanager
def fsdp1_hooks_muted(model: torch.nn.Module) -> Iterator[None]:
    """Switches off FSDP1's state dict hooks, which gather every parameter."""
    registries = [
        (vars(module), f"_{kind}_hooks")
        for module in model.modules()
        if isinstance(module, FullyShardedDataParallel)
        for kind in ("state_dict", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post")
    ]
    before = [attributes[name] for attributes, name in registries]
    for (attributes, name), hooks in zip(registries, before, strict=True):
        attributes[name] = {key: hook for key, hook in hooks.items() if not _is_fsdp1s(hook)}
    try:
        yield
    finally:
        for (attributes, name), hooks in zip(registries, before, strict=True):
            attributes[name] = hooks


def _is_fsdp1s(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


@uses_private_names
def sharded_tensor(
    shape: torch.Size,
    boxes: list[tuple[int, tuple[int, ...], tuple[int, ...]]],
    own: list[torch.Tensor],
    group: torch.distributed.ProcessGroup,
) -> torch.Tensor:
    """Builds one from each box's global rank, offsets and sizes. It does not communicate."""
    described = [
        ShardMetadata(list(offsets), list(sizes), f"rank:{rank}/{own[0].device}")
        for rank, offsets, sizes in boxes
    ]
    rank = torch.distributed.get_global_rank(group, group.rank())
    mine = [each for each, box in zip(described, boxes, strict=True) if box[0] == rank]
    properties = TensorProperties(own[0].dtype, pin_memory=own[0].is_pinned())
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        [Shard(*pair) for pair in zip(own, mine, strict=True)],
        ShardedTensorMetadata(described, shape, properties),
        group,
    )
