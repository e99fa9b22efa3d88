"""Which stored copy answers each read: the rank's own, wherever it has one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.format.catalog import (
    Catalog,
    Copy,
    Shape,
    address_of,
)
from dcp_ext.tensors.shards import HOW_TO_DECLARE

# Where one rank reads items. The others are where `Metadata.storage_data` says.
Sources: TypeAlias = dict[MetadataIndex, StorageInfo]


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


@dataclass
class Choice:
    sources: list[Sources]
    notice: str | None  # for the user, when ranks do not get their own values back


def choose_sources(items: Sequence[Sequence[ReadItem]], catalog: Catalog) -> Choice:
    """Each rank's sources, from each rank's read items."""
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

    return Choice(sources, _notice(redistributed))


def _notice(redistributed: dict[str, bool]) -> str | None:
    """Another rank's loader position may do for a rank. Another rank's expert never does."""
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
