"""The plans that the two planners pass between ranks.

They travel as flat rows, in which like items share one description. Pickling an item costs ten
times as much as building it, and the coordinator does it for all ranks.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, WriteItem

from dcp_ext.errors import CheckpointError
from dcp_ext.pauses import collector_paused
from dcp_ext.planning.meshes import MeshRead
from dcp_ext.planning.replicas import RankStateInfo
from dcp_ext.planning.sole_shards import SoleShards
from dcp_ext.planning.sources import Sources


@dataclass(frozen=True)
class LocalityPlan(SavePlan):
    """Extra fields, which leave `planner_data` to stock and to subclasses."""

    # This and the next go to the coordinator.
    state_info: RankStateInfo = field(default_factory=RankStateInfo)
    sole_shards: SoleShards | None = None
    rank: int = 0  # this and the next four: from the coordinator
    not_sole: frozenset[str] = frozenset()  # keys that it has planned for, after all
    replicas: list[WriteItem] = field(default_factory=list)
    own_values: list[WriteItem] = field(default_factory=list)
    ties: dict[str, str] = field(default_factory=dict)  # a key, and the one that it repeats
    generation: str = ""  # names the cached global plan that this one is part of

    @classmethod
    def of(cls, plan: SavePlan) -> "LocalityPlan":
        if isinstance(plan, cls):
            return plan
        return cls(**{each.name: getattr(plan, each.name) for each in fields(SavePlan)})

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_save_plan(self, "items", "replicas", "own_values")


@dataclass(frozen=True)
class SamePlan(SavePlan):
    """Says "the same as last time", either way."""

    usable: bool = False
    generation: str = ""
    rank: int = 0  # in that generation's group, which need not be this one
    fingerprints: bytes = b""  # The rest of `state_info` is as it was.


@dataclass
class LocalityLoadPlan(LoadPlan):
    """Extra fields, which leave `planner_data` to subclasses."""

    key_usage: bytes = b""  # to the coordinator
    mesh_reads: list[MeshRead] = field(default_factory=list)  # likewise
    may_keep_local: bool = False  # its planner will not look at the items again
    sources: Sources = field(default_factory=dict)  # from the coordinator, for stock's reader

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_load_plan(self)


@dataclass
class FailedPlan(LoadPlan):
    """Planning failed, which is harmless if the rank turns out to have had an outdated save."""

    failure: CheckpointError | None = None


def raise_if_failed(plan: LoadPlan) -> None:
    if isinstance(plan, FailedPlan) and plan.failure:
        raise plan.failure


def reduce_save_plan(plan: object, *item_fields: str) -> tuple[Any, ...]:
    return _reduce(plan, item_fields, _pack_writes, _unpack_writes)


def reduce_load_plan(plan: object) -> tuple[Any, ...]:
    return _reduce(plan, ["items"], _pack_reads, _unpack_reads)


def _reduce(
    plan: object, item_fields: Sequence[str], pack: Callable[[Any], Any], unpack: object
) -> tuple[Any, ...]:
    others = dict(vars(plan))
    packed = {name: pack(others.pop(name)) for name in item_fields}
    return _rebuild, (type(plan), others, packed, unpack)


@collector_paused
def _rebuild(
    kind: type, others: dict[str, Any], packed: dict[str, Any], unpack: Callable[[Any], Any]
) -> object:
    plan: object = object.__new__(kind)
    vars(plan).update(others, **{name: unpack(rows) for name, rows in packed.items()})
    return plan


def _pack_writes(items: Sequence[WriteItem]) -> list[Any]:
    """A key and a form for each item, or the item itself and None."""
    forms: dict[Hashable, tuple[Any, ...]] = {}
    rows: list[Any] = []
    for item in items:
        index, tensor = item.index, item.tensor_data
        if type(item) is WriteItem and type(index) is MetadataIndex and not item.bytes_io_data:
            form = index.offset, index.index, item.type, tensor
            rows += index.fqn, forms.setdefault((*form[:2], id(item.type), id(tensor)), form)
        else:
            rows += item, None
    return rows


def _unpack_writes(rows: list[Any]) -> list[WriteItem]:
    return [
        key if form is None else WriteItem(MetadataIndex(key, *form[:2]), form[2], None, form[3])
        for key, form in zip(rows[::2], rows[1::2], strict=True)
    ]


def _pack_reads(items: Sequence[ReadItem]) -> list[Any]:
    """Two keys and a form for each item, or the item itself and two Nones."""
    forms: dict[Hashable, tuple[Any, ...]] = {}
    rows: list[Any] = []
    for item in items:
        target, source = item.dest_index, item.storage_index
        if type(item) is ReadItem:
            chunks = (target.offset, target.index), (source.offset, source.index)
            form = item.type, *chunks, item.dest_offsets, item.storage_offsets, item.lengths
            rows += target.fqn, source.fqn, forms.setdefault(tuple(map(_hashable, form)), form)
        else:
            rows += item, None, None
    return rows


def _hashable(field: Any) -> Hashable:
    return tuple(field) if isinstance(field, list) else field  # a subclass's, for a torch.Size


def _unpack_reads(rows: list[Any]) -> list[ReadItem]:
    return [
        key if form is None else _read_item(key, saved_key, form)
        for key, saved_key, form in zip(rows[::3], rows[1::3], rows[2::3], strict=True)
    ]


def _read_item(key: str, saved_key: str, form: tuple[Any, ...]) -> ReadItem:
    kind, target, source, target_offsets, source_offsets, lengths = form
    indexes = MetadataIndex(key, *target), MetadataIndex(saved_key, *source)
    return ReadItem(kind, indexes[0], target_offsets, indexes[1], source_offsets, lengths)
