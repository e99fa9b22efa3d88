"""Keys whose values are one tensor, such as an embedding that is also the output layer."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem

from dcp_ext.format.tensors import identity
from dcp_ext.pauses import autograd_paused
from dcp_ext.torch_compat import is_whole_tensor, layout_key


@autograd_paused
def find_ties(state_dict: Mapping[str, Any]) -> dict[str, str]:
    """For each key that repeats an earlier one's tensor on this rank, the first such key."""
    first: dict[Hashable, str] = {}
    ties = {}
    for key, value in state_dict.items():
        if layout := layout_key(value):
            memory = identity(value.to_local())
        elif isinstance(value, torch.Tensor) and is_whole_tensor(value):
            memory = identity(value)
        else:
            continue
        if memory and (original := first.setdefault((memory, layout), key)) != key:
            ties[key] = original
    return ties


def common_ties(
    items: Sequence[Sequence[WriteItem]], ties: Sequence[Mapping[str, str]]
) -> dict[str, str]:
    """The ties that hold on every rank that has either key. An empty shard cannot tell."""
    common = {key: original for of_rank in ties for key, original in of_rank.items()}
    common = {key: original for key, original in common.items() if original not in common}
    involved = {*common, *common.values()}
    for of_rank, own in zip(items, ties, strict=True) if common else ():
        held = {item.index.fqn: item.tensor_data for item in of_rank if item.index.fqn in involved}
        for key, original in list(common.items()):
            tied, first = held.get(key, ()), held.get(original, ())
            if tied is None or first is None or bool(tied) != bool(first):
                del common[key]
            elif tied and first and own.get(key) != original:
                is_same_empty = not tied.chunk.sizes.numel() and tied.chunk == first.chunk
                if not is_same_empty:
                    del common[key]
    return common


def tied_items_of(items: Sequence[WriteItem], ties: Mapping[str, str]) -> list[WriteItem]:
    """For each of `items` that other keys are tied to, the same item under those keys."""
    if not (originals := set(ties.values())):
        return []
    return [
        _under(item, key)
        for item in items
        if item.index.fqn in originals
        for key, original in ties.items()
        if original == item.index.fqn
    ]


def _under(item: WriteItem, key: str) -> WriteItem:
    # A slice is cut from its `whole`, which holds the same values under the first key.
    return dataclasses.replace(item, index=MetadataIndex(key, item.index.offset))
