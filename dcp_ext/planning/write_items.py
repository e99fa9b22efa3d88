"""Write items from a state dict and metadata from write items: stock's, in linear time."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor, Shard

from dcp_ext.compat.internals import global_shape, is_whole_tensor, layout_key, local_tensor
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.planning.packing import pack, unpack
from dcp_ext.tensors.boxes import box_of, fill, overlap
from dcp_ext.tensors.shards import local_chunks, packing_of
from dcp_ext.tensors.tree import KeyPath
from dcp_ext.tensors.views import is_dense


def plan_writes(state_dict: Mapping[str, Any]) -> list[WriteItem]:
    """A rank's write items. Like tensors share one description, as it is slow to make and send."""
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
        planned = _items_of(key, value)
        if form:
            known[form] = planned
        items += planned
    return items


def _items_of(key: str, value: Any) -> list[WriteItem]:
    is_packed = packing_of(key, value) is not None
    chunks = local_chunks(key, value) if is_packed or isinstance(value, DTensor) else []
    local = local_tensor(value) if isinstance(value, DTensor) else value
    is_wrapper = torch.is_tensor(local) and is_whole_tensor(local) and not is_dense(local)
    if not (is_packed or is_wrapper):
        return create_default_local_save_plan({key: value}, False).items
    if is_wrapper and local.is_nested:
        raise TypeError(f"{key!r} is a nested tensor. Put it in a tuple, which is pickled whole.")
    # Stock would ask a wrapper whether it is pinned, which not all can say.
    properties = TensorProperties(local.dtype, local.layout, local.requires_grad)
    size, kind = global_shape(value), WriteItemType.SHARD
    if is_whole_tensor(value):
        chunks, kind = local_chunks(key, value), WriteItemType.TENSOR
    return [_item(key, TensorWriteData(chunk, properties, size), kind) for chunk in chunks]


def with_own_properties(item: WriteItem) -> WriteItem:
    """Copies the item's properties, since torch's docs have subclasses set its dtype in place."""
    if (shared := item.tensor_data) is None:
        return item
    return replace(item, tensor_data=replace(shared, properties=copy.copy(shared.properties)))


def _form(value: Any) -> Hashable | None:
    layout = layout_key(value)
    if not layout and type(value) in (torch.Tensor, torch.nn.Parameter) and is_whole_tensor(value):
        layout = ("whole", value.shape)
    return layout and (layout, value.dtype, value.layout, value.requires_grad)


def describe_writes(
    items: Sequence[Sequence[WriteItem]],
    sole: Mapping[str, TensorStorageMetadata],
    *,
    is_complete: bool,
) -> dict[str, STORAGE_TYPES]:
    """The metadata's entries for all ranks' items. Like tensors share one list of chunks."""
    entries: dict[str, STORAGE_TYPES] = dict(sole)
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
    _share_and_check_chunks(entries, is_complete=is_complete)
    return entries


def _share_and_check_chunks(entries: dict[str, STORAGE_TYPES], *, is_complete: bool) -> None:
    """Shares equal lists of chunks, and checks each. Only a complete plan must have no holes."""
    first: dict[Hashable, TensorStorageMetadata] = {}
    checked: set[int] = set()
    for key, entry in entries.items():
        if not isinstance(entry, TensorStorageMetadata) or id(entry.chunks) in checked:
            continue
        like = first.setdefault((entry.size, *map(id, entry.chunks)), entry)
        if like is not entry:
            entry.chunks = like.chunks
            continue
        checked.add(id(entry.chunks))
        boxes = [box for box in map(box_of, entry.chunks) if box.volume]
        is_sound = fill(boxes, entry.size.numel()) if is_complete else not overlap(boxes)
        if not (is_sound and all(box.lies_within(entry.size) for box in boxes)):
            raise StateMismatchError(
                f"Cannot save {key!r}: the ranks' shards overlap, leave holes or lie outside its "
                f"shape, {list(entry.size)}. All ranks that hold a part must take part in the save."
            )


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
    tied_to: dict[str, list[str]] = defaultdict(list)
    for key, original in ties.items():
        tied_to[original].append(key)
    return [under_key(item, key) for item in items for key in tied_to.get(item.index.fqn, ())]


def under_key(item: WriteItem, key: str) -> WriteItem:
    # A slice is cut from its `whole`, which holds the same values under the first key.
    return replace(item, index=MetadataIndex(key, item.index.offset))


class SoleShards(NamedTuple):
    """Shards that no other rank can hold, as under FSDP. A rank writes them without asking.

    The coordinator only describes them, and does no work for each item. It gets one list of keys,
    which is the same from all ranks, and each rank's chunk of each form of tensor.
    """

    keys: bytes  # packed: each with the number of its form, and its path
    forms: list[TensorWriteData]

    @classmethod
    def of(cls, items: Sequence[WriteItem], paths: Mapping[str, KeyPath]) -> "SoleShards":
        forms: dict[int, tuple[int, Any]] = {}
        keys = {}
        for item in items:
            number, _ = forms.setdefault(id(item.tensor_data), (len(forms), item.tensor_data))
            keys[item.index.fqn] = number, paths.get(item.index.fqn)
        return cls(pack(keys), [form for _, form in forms.values()])


class Pooled(NamedTuple):
    entries: dict[str, TensorStorageMetadata]  # of the keys that all ranks have listed
    paths: dict[str, KeyPath]
    others: list[list[WriteItem]]  # each rank's remaining items, to be planned like any


def sole_keys(state_dict: Mapping[str, Any], ties: Mapping[str, str], world_size: int) -> set[str]:
    """The keys of the tensors that are split over all ranks."""
    verdicts: dict[Hashable, bool] = {None: False}
    keys = set()
    for key, value in state_dict.items() if world_size > 1 else ():
        if (layout := layout_key(value)) not in verdicts:
            verdicts[layout] = _is_split_over_all(value, world_size)
        if verdicts[layout]:
            keys.add(key)
    return keys - {*ties, *ties.values()}


def _is_split_over_all(tensor: DTensor, world_size: int) -> bool:
    mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
    are_cuts = (
        type(p) is Shard or (p.is_replicate() and mesh.size(at) == 1) for at, p in placements
    )
    return mesh.size() == world_size and tensor.numel() > 0 and all(are_cuts)


def pool(by_rank: Sequence[SoleShards | None]) -> Pooled:
    ranks = [each or SoleShards(pack({}), []) for each in by_rank]
    lists = {packed: unpack(packed) for packed in dict.fromkeys(each.keys for each in ranks)}
    alike = defaultdict(list)
    for key in next(iter(lists.values())) if len(ranks) > 1 else ():
        if all(key in keys for keys in lists.values()):
            alike[tuple(keys[key][0] for keys in lists.values())].append(key)
    entries = {}
    for numbers, like_keys in alike.items():
        number_in = dict(zip(lists, numbers, strict=True))
        first, *_ = forms = [each.forms[number_in[each.keys]] for each in ranks]
        if all(form.size == first.size for form in forms):
            chunks = [form.chunk for form in forms if form.chunk.sizes.numel()]
            for key in like_keys:
                entries[key] = TensorStorageMetadata(first.properties, first.size, chunks)
    left = {packed: [key for key in keys if key not in entries] for packed, keys in lists.items()}
    others = [
        [_item(key, each.forms[lists[each.keys][key][0]]) for key in left[each.keys]]
        for each in ranks
    ]
    paths = {key: path for keys in lists.values() for key, (_, path) in keys.items()}
    return Pooled(entries, paths, others)


def _item(key: str, form: TensorWriteData, kind: WriteItemType = WriteItemType.SHARD) -> WriteItem:
    return WriteItem(MetadataIndex(key, form.chunk.offsets), kind, None, form)
