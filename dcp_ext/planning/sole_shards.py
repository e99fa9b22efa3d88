"""Shards that no other rank can hold, as under FSDP. A rank writes them without asking.

The coordinator only has to describe them. It gets one list of keys, which is the same from all
ranks, and each rank's chunk of each form of tensor. So it does no work for each item.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor, Shard

from dcp_ext.compat.internals import layout_key
from dcp_ext.planning.packing import pack, unpack
from dcp_ext.tensors.tree import KeyPath


class SoleShards(NamedTuple):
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


def _item(key: str, form: TensorWriteData) -> WriteItem:
    return WriteItem(MetadataIndex(key, form.chunk.offsets), WriteItemType.SHARD, None, form)
