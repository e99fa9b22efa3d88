"""Write items from a state dict and metadata from write items: stock's, in linear time."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.format.boxes import fill, overlap
from dcp_ext.planning.reads import box_of
from dcp_ext.torch_compat import is_whole_tensor, layout_key


def plan_writes(state_dict: Mapping[str, Any]) -> list[WriteItem]:
    """Like tensors share one description, which is slow to work out and to send."""
    items: list[WriteItem] = []
    known: dict[Hashable, list[WriteItem]] = {}
    for key, value in state_dict.items():
        form = _form(value)
        if form in known:
            items += [
                WriteItem(MetadataIndex(key, like.index.offset), like.type, None, like.tensor_data)
                for like in known[form]
            ]
            continue
        planned = create_default_local_save_plan({key: value}, False).items
        if form:
            known[form] = planned
        items += planned
    return items


def with_own_properties(item: WriteItem) -> WriteItem:
    """For subclasses, which torch's docs tell to set an item's dtype in place."""
    if (shared := item.tensor_data) is None:
        return item
    return replace(item, tensor_data=replace(shared, properties=copy.copy(shared.properties)))


def _form(value: Any) -> Hashable | None:
    layout = layout_key(value)
    if not layout and type(value) in (torch.Tensor, torch.nn.Parameter) and is_whole_tensor(value):
        layout = ("whole", value.shape)
    return layout and (layout, value.dtype, value.layout, value.requires_grad)


def describe_writes(items: Sequence[Sequence[WriteItem]]) -> dict[str, STORAGE_TYPES]:
    """The metadata's entries for all ranks' items. Like tensors share one list of chunks."""
    entries: dict[str, STORAGE_TYPES] = {}
    conflicts = []
    for of_rank in items:
        for item in of_rank:
            key, tensor = item.index.fqn, item.tensor_data
            entry = entries.get(key)
            if entry is None:
                entries[key] = (
                    TensorStorageMetadata(tensor.properties, tensor.size, [tensor.chunk])
                    if tensor
                    else BytesStorageMetadata()
                )
            elif (
                tensor
                and item.type == WriteItemType.SHARD
                and isinstance(entry, TensorStorageMetadata)
                and entry.size == tensor.size
            ):
                entry.chunks.append(tensor.chunk)
            else:
                conflicts.append(key)
    if conflicts:
        raise StateMismatchError(
            f"Cannot save {some_of(dict.fromkeys(conflicts))}: the ranks' shards differ in the "
            "whole tensor's shape, or some rank's value is no shard."
        )
    _share_and_check_chunks(entries, is_complete=len(items) > 1)
    return entries


def _share_and_check_chunks(entries: dict[str, STORAGE_TYPES], *, is_complete: bool) -> None:
    """A lone plan need not be complete: under use_collectives=False each rank has its own."""
    first: dict[Hashable, TensorStorageMetadata] = {}
    for key, entry in entries.items():
        if not isinstance(entry, TensorStorageMetadata):
            continue
        like = first.setdefault((entry.size, *map(id, entry.chunks)), entry)
        if like is not entry:
            entry.chunks = like.chunks
            continue
        boxes = [box for box in map(box_of, entry.chunks) if box.volume]
        is_sound = fill(boxes, entry.size.numel()) if is_complete else not overlap(boxes)
        if not (is_sound and all(box.lies_within(entry.size) for box in boxes)):
            raise StateMismatchError(
                f"Cannot save {key!r}: the ranks' shards overlap, leave holes or lie outside its "
                f"shape, {list(entry.size)}. All ranks that hold a part must take part in the save."
            )
