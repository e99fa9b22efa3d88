"""Which stored copy answers each read: the rank's own, wherever it has one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.format.catalog import Catalog, Copy, Shape, address_of, mesh_key
from dcp_ext.tensors.shards import HOW_TO_DECLARE, Meshes

# Where one rank reads items. The others are where `Metadata.storage_data` says.
Sources: TypeAlias = dict[MetadataIndex, StorageInfo]
MeshReads: TypeAlias = dict[tuple[str, int], str]  # the saved key for each key and mesh


@dataclass(frozen=True)
class WholeValue(ReadItem):
    """A read of a per-rank value, planned before it is known whose value it gets."""

    is_parameter: bool = False


@dataclass(frozen=True)
class AnyValue(WholeValue):
    """A read of an item that has no target. Even a tensor goes to the planner's `load_bytes`."""

    borrowed: tuple[str, int] | None = None  # a per-rank key, and the rank whose value is wanted


def is_per_rank(item: ReadItem, catalog: Catalog) -> bool:
    is_borrowed = isinstance(item, AnyValue) and item.borrowed is not None
    return is_borrowed or item.storage_index.fqn in catalog.per_rank_keys


def choose_sources(
    items: Sequence[Sequence[ReadItem]], catalog: Catalog
) -> tuple[list[Sources], str | None]:
    """Each rank's sources for its reads, and a notice if ranks do not get their own values back."""
    sources: list[Sources] = [{} for _ in items]
    per_rank: dict[str, list[tuple[int, ReadItem]]] = defaultdict(list)
    for rank, of_rank in enumerate(items):
        own = catalog.copies_in_rank(rank) if of_rank else {}
        for item in of_rank:
            index = item.storage_index
            if isinstance(item, AnyValue) and item.borrowed:
                sources[rank][index] = catalog.value_for(*item.borrowed).location
            elif index.fqn in catalog.per_rank_keys:
                per_rank[index.fqn].append((rank, item))
            elif own and (copy := own.get(address_of(catalog.location_of(index)))):
                sources[rank][index] = copy.location

    redistributed: dict[str, bool] = {}  # whether each is a parameter
    for key, reads in per_rank.items():
        values = catalog.own_values(key)
        lowest = next(iter(values.values()))
        # Shards cut from different ranks' values would make a tensor that nobody saved.
        sharded = any(_is_shard(item, lowest) for _, item in reads)
        if sharded or {rank for rank, _ in reads} != values.keys():
            redistributed[key] = any(getattr(item, "is_parameter", False) for _, item in reads)
        for rank, item in reads:
            value = lowest if sharded else values.get(rank, lowest)
            must_fit = not (isinstance(item, AnyValue) or _is_shard(item, lowest))
            if must_fit and _shape(item) != value.shape:
                raise StateMismatchError(
                    f"Rank {rank} has {_describe(_shape(item))} under {key!r}, but the value "
                    f"saved for it is {_describe(value.shape)}."
                )
            sources[rank][item.storage_index] = value.location

    return sources, _notice(redistributed)


def _notice(redistributed: dict[str, bool]) -> str | None:
    """Tells of values that go to other ranks. A loader's position may, but an expert may not."""
    if parameters := [key for key, is_parameter in redistributed.items() if is_parameter]:
        raise StateMismatchError(
            f"The parameters {some_of(parameters)} were saved per rank, by other ranks than are "
            "loading them, so some would be lost or repeated. Load them on the ranks that saved "
            "them, or leave them out and read them with Checkpointer.states_by_rank. "
            f"{HOW_TO_DECLARE}"
        )
    if not redistributed:
        return None
    return (
        f"The values of {some_of(redistributed)} were saved per rank, by other ranks than are "
        "loading them. A rank without a value of its own gets the lowest saving rank's, as do all "
        "if any has a sharded target. Checkpointer.states_by_rank gives every rank's."
    )


def _shape(item: ReadItem) -> Shape:
    return tuple(item.lengths) if item.type == LoadItemType.TENSOR else None


def _is_shard(item: ReadItem, lowest: Copy) -> bool:
    return not isinstance(item, WholeValue) and _shape(item) != lowest.shape


def _describe(shape: Shape) -> str:
    return "a non-tensor" if shape is None else f"a tensor of shape {list(shape)}"


class MeshChoice:
    """Gives each target the tensor of the mesh that had the same lowest rank, or else the first."""

    def __init__(self, catalog: Catalog, group: RankGroup) -> None:
        self.reads: MeshReads = {}
        self._keys, self._meshes = catalog.mesh_keys, Meshes(group.job_ranks)
        self._rank = group.rank

    def saved_key(self, key: str, target: object) -> str:
        if key not in self._keys:
            return key
        mesh, _ = self._meshes.of(target) or (self._rank, 1)
        own = mesh_key(key, mesh)
        return self.reads.setdefault((key, mesh), own if own in self._keys[key] else key)


def check_meshes(reads: MeshReads, saved: Mapping[str, set[str]]) -> None:
    """Raises unless each saved mesh's tensor goes to exactly one mesh."""
    chosen = defaultdict(list)
    for (key, _), saved_key in reads.items():
        chosen[key].append(saved_key)
    keys = [key for key in chosen if sorted(chosen[key]) != sorted([key, *saved.get(key, ())])]
    if keys:
        raise StateMismatchError(
            f"Each mesh saved a tensor of its own under {some_of(keys)}, and other meshes are "
            "loading them, so some would be lost or repeated. Load them on the meshes that saved "
            f"them, or leave them out. {HOW_TO_DECLARE}"
        )
