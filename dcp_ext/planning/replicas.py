"""Decides which rank stores what when several ranks hold the same item."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

from dcp_ext.errors import StateMismatchError, some_of, warn
from dcp_ext.format.catalog import mesh_key
from dcp_ext.tensors.buffers import MiB
from dcp_ext.tensors.shards import HOW_TO_DECLARE

Replicas: TypeAlias = Literal["once", "node", "rank"]
ShardName: TypeAlias = tuple[str, tuple[int, ...]]  # its key and its offsets

# Each rank may spend the larger of these on copies of small items.
_SMALL_BUDGET = MiB
_SMALL_SHARE = 0.02
_ITEM_OVERHEAD = 768  # envelope and block table

_TOLERATED_IMBALANCE = 1.05
_SMALLEST_SLICE = 64 * 1024


@dataclass(frozen=True)
class RankStateInfo:
    """What a rank tells the coordinator about the values behind its items."""

    node: str = ""
    fingerprints: dict[str, int] = field(default_factory=dict)
    object_sizes: dict[str, int] = field(default_factory=dict)
    sliceable_keys: frozenset[str] = frozenset()  # dense, and compared or trusted to be equal
    untrusted_keys: tuple[str, ...] = ()
    ties: dict[str, str] = field(default_factory=dict)
    tree_spec: bytes | None = None
    # Of shards that ranks outside their mesh may hold too; and by key, that mesh's lowest rank.
    shard_fingerprints: dict[ShardName, int] = field(default_factory=dict)
    meshes: dict[str, int] = field(default_factory=dict)
    parameters: frozenset[str] = frozenset()  # among the keys that have fingerprints
    rank: int = 0  # as `Meshes` counts
    sole_size: int = 0  # the bytes of its sole shards, which are not among its items


@dataclass(frozen=True)
class Share:
    """What one rank writes."""

    originals: list[WriteItem] = field(default_factory=list)
    replicas: list[WriteItem] = field(default_factory=list)
    own_values: list[WriteItem] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Slice(WriteItem):
    """The part of the item `whole` that starts at `start` along `dim`."""

    whole: WriteItem
    dim: int
    start: int


@dataclass
class _Group:
    """The ranks that hold one item, lowest first."""

    item: WriteItem
    size: int
    ranks: list[int]


def differing_keys(infos: Sequence[RankStateInfo]) -> frozenset[str]:
    first: dict[str, int] = {}
    return frozenset(
        key
        for of_rank in infos
        for key, fingerprint in of_rank.fingerprints.items()
        if first.setdefault(key, fingerprint) != fingerprint
    )


def assign(
    items: Sequence[Sequence[WriteItem]],
    infos: Sequence[RankStateInfo],
    replicas: Replicas,
    *,
    to_lowest_rank: bool,
    may_slice: bool,
) -> list[Share]:
    """Each rank's share, from each rank's items and what it says of them."""
    shares = [Share() for _ in items]
    loads = [float(of_rank.sole_size) for of_rank in infos]
    shared = []
    for group in _groups(items, infos, shares, loads):
        if len(group.ranks) == 1:
            shares[group.ranks[0]].originals.append(group.item)
            loads[group.ranks[0]] += group.size
        else:
            shared.append(group)
    shared.sort(key=lambda group: group.size)

    budgets = [max(_SMALL_BUDGET, _SMALL_SHARE * load) for load in _even_loads(loads, shared)]
    large = []
    for group in shared:
        cost = group.size + _ITEM_OVERHEAD
        if replicas == "rank" or all(budgets[rank] >= cost for rank in group.ranks):
            _give(group.item, group.ranks, shares)
            for rank in group.ranks:
                budgets[rank] -= cost
                loads[rank] += group.size
        else:
            large.append(group)

    loads = _coarse(loads, sum(group.size for group in large))
    nodes = [of_rank.node if replicas == "node" else "" for of_rank in infos]
    by_node = [_by_node(group, nodes) for group in large]
    targets = _even_loads(loads, [of_node for of_group in by_node for of_node in of_group])
    for of_group in reversed(by_node):
        if to_lowest_rank:
            _give(of_group[0].item, [of_node.ranks[0] for of_node in of_group], shares)
            continue
        # The largest node decides the cuts, because every copy must have the same chunks.
        largest = max(of_group, key=lambda of_node: len(of_node.ranks))
        pieces: Iterable[tuple[WriteItem, float]] = [(largest.item, largest.size)]
        if may_slice and largest.item.index.fqn in infos[largest.ranks[0]].sliceable_keys:
            pieces = _cut(largest, loads, targets)
        for item, size in pieces:
            writers = [min(of_node.ranks, key=loads.__getitem__) for of_node in of_group]
            _give(item, writers, shares)
            for rank in writers:
                loads[rank] += size
    return shares


def may_be_sliced(size: int) -> bool:
    """Whether a save may slice a tensor of so many bytes. If not, its chunks are true shards."""
    return size > _SMALLEST_SLICE


def planned_size(item: WriteItem) -> int:
    """The bytes of a tensor item's chunk. A plan does not know the size of an object."""
    if item.tensor_data is None:
        return 0
    return item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize


def _size(item: WriteItem, info: RankStateInfo) -> int:
    """The item's bytes. An object's are rounded up, so as not to move the cuts of a delta."""
    if item.tensor_data:
        return planned_size(item)
    size = info.object_sizes.get(item.index.fqn, 0)
    return size and 1 << (size - 1).bit_length()


def _groups(
    items: Sequence[Sequence[WriteItem]],
    infos: Sequence[RankStateInfo],
    shares: list[Share],
    loads: list[float],
) -> list[_Group]:
    """Groups equal items. Values that differ from rank to rank go straight into `shares`."""
    differing = differing_keys(infos)
    has_original: set[str] = set()
    groups: dict[tuple[str, torch.Size | None], _Group] = {}
    for rank, of_rank in enumerate(items):
        for item in of_rank:
            size, key = _size(item, infos[rank]), item.index.fqn
            group = groups.get((key, item.index.offset))
            if key in differing and item.type != WriteItemType.SHARD:
                share = shares[rank]
                (share.own_values if key in has_original else share.originals).append(item)
                has_original.add(key)
                loads[rank] += size
            # An empty shard may share its offset with one that holds data.
            elif group is None or (size and not group.size):
                groups[key, item.index.offset] = _Group(item, size, [rank])
            elif group.ranks[-1] != rank and (size or item.tensor_data is None):
                group.ranks.append(rank)
    return list(groups.values())


def _even_loads(loads: Sequence[float], groups: Sequence[_Group]) -> list[float]:
    """The ranks' loads if each group's item were spread evenly over its holders."""
    even = list(loads)
    for group in groups:
        for rank in group.ranks:
            even[rank] += group.size / len(group.ranks)
    return even


def _coarse(loads: Sequence[float], to_place: int) -> list[float]:
    """Rounds the loads down, so that a small change does not move the cuts of a delta."""
    mean = (sum(loads) + to_place) / len(loads)
    grain, lightest = max(1 << int(mean / 128).bit_length(), _SMALLEST_SLICE), min(loads)
    return [(lightest // grain + (load - lightest) // grain) * grain for load in loads]


def _by_node(group: _Group, nodes: Sequence[str]) -> list[_Group]:
    by_node = defaultdict(list)
    for rank in group.ranks:
        by_node[nodes[rank]].append(rank)
    return [_Group(group.item, group.size, ranks) for ranks in by_node.values()]


def _give(item: WriteItem, writers: Sequence[int], shares: list[Share]) -> None:
    shares[writers[0]].originals.append(item)
    for rank in writers[1:]:
        shares[rank].replicas.append(item)


def _cut(
    group: _Group, loads: Sequence[float], targets: Sequence[float]
) -> Iterator[tuple[WriteItem, float]]:
    """The item whole, if a holder has room for it; else slices that each fill a holder up."""
    lightest = sorted(loads[rank] for rank in group.ranks)
    target = sum(targets[rank] for rank in group.ranks) / len(group.ranks)
    tolerated = max(target * (_TOLERATED_IMBALANCE - 1), _SMALLEST_SLICE)
    tensor = group.item.tensor_data
    fits = group.size <= max(target - lightest[0], 0) + tolerated
    if tensor is None or len(lightest) == 1 or fits:
        yield group.item, group.size
        return
    sizes = tensor.chunk.sizes
    # The first dimension that can be cut finely enough keeps the slices most nearly contiguous.
    dim = max(range(len(sizes)), key=lambda dim: min(sizes[dim], group.size / tolerated))
    row_size, start = group.size / sizes[dim], 0
    for number, load in enumerate(lightest, 1):
        stop = start + math.ceil(max(target - load, _SMALLEST_SLICE) / row_size)
        is_last = number == len(lightest) or (sizes[dim] - stop) * row_size <= tolerated
        stop = sizes[dim] if is_last else stop
        yield _slice(group.item, dim, start, stop), (stop - start) * row_size
        if is_last:
            return
        start = stop


def _slice(item: WriteItem, dim: int, start: int, stop: int) -> Slice:
    assert item.tensor_data
    offsets, sizes = list(item.tensor_data.chunk.offsets), list(item.tensor_data.chunk.sizes)
    offsets[dim] += start
    sizes[dim] = stop - start
    chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
    return Slice(
        index=MetadataIndex(item.index.fqn, offsets),
        type=WriteItemType.SHARD,
        tensor_data=dataclasses.replace(item.tensor_data, chunk=chunk),
        whole=item,
        dim=dim,
        start=start,
    )


def keys_by_mesh(infos: Sequence[RankStateInfo]) -> list[dict[str, str]]:
    """For each rank, the keys that its mesh stores under another, which names its lowest rank.

    Several meshes may hold a tensor under one key, as expert-parallel groups do. Equal ones are
    stored once. Otherwise the lowest mesh keeps the key.
    """
    held: dict[str, dict[int, set[object]]] = defaultdict(lambda: defaultdict(set))
    declared: dict[tuple[str, object], int] = {}
    for of_rank in infos:
        for (key, offsets), fingerprint in of_rank.shard_fingerprints.items():
            if key in of_rank.meshes:
                held[key][of_rank.meshes[key]].add((offsets, fingerprint))
            elif declared.setdefault((key, offsets), fingerprint) != fingerprint:
                raise StateMismatchError(
                    f"Cannot save {key!r}: two ranks declare a shard at the same global_offsets, "
                    "but its size or its values differ between them."
                )
    # A plain tensor beside other ranks' sharded ones is on a mesh of one.
    mesh_of = [of_rank.meshes for of_rank in infos]
    for rank, of_rank in enumerate(infos):
        for key in held.keys() & of_rank.fingerprints.keys():
            mesh_of[rank] = mesh_of[rank] | {key: of_rank.rank}
            held[key][of_rank.rank].add(of_rank.fingerprints[key])
    lowest = {
        key: min(meshes)
        for key, meshes in held.items()
        if any(each != meshes[min(meshes)] for each in meshes.values())
    }
    return [
        {key: mesh_key(key, own[key]) for key in own.keys() & lowest if own[key] != lowest[key]}
        for own in mesh_of
    ]


def warn_of_values(infos: Sequence[RankStateInfo]) -> None:
    """Warns of values that only some loads will get back."""
    if untrusted := sorted({key for of_rank in infos for key in of_rank.untrusted_keys}):
        warn(
            f"The values of {some_of(untrusted)} hold classes that LocalityLoadPlanner "
            "refuses by default. To load them, pass it trust_pickle=True or allow the "
            "classes with torch.serialization.add_safe_globals."
        )
    parameters = frozenset[str]().union(*(of_rank.parameters for of_rank in infos))
    if keys := parameters and parameters & differing_keys(infos).union(*keys_by_mesh(infos)):
        warn(
            f"The parameters {some_of(sorted(keys))} have different values on different ranks "
            f"under one name, so only the same ranks will get them back. {HOW_TO_DECLARE}"
        )
