"""The plans that the two planners pass between ranks, and the cache of unchanged save plans.

They travel as flat rows, in which like items share one description. Pickling an item costs ten
times as much as building it, and the coordinator does it for all ranks.
"""

import copy
import uuid
from collections import deque
from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, WriteItem

from dcp_ext.errors import CheckpointError
from dcp_ext.pauses import collector_paused
from dcp_ext.planning.replicas import RankStateInfo
from dcp_ext.planning.results import Locator
from dcp_ext.planning.sources import MeshReads, Sources
from dcp_ext.planning.write_items import SoleShards

GlobalPlan: TypeAlias = tuple[list[SavePlan], Metadata]

_ITEM_FIELDS = ("items", "replicas", "own_values")
# Ranks may finish overlapping saves in different orders, and then name different generations.
_GENERATIONS_KEPT = 4


@dataclass(frozen=True)
class LocalityPlan(SavePlan):
    """One rank's save plan. Its fields leave `planner_data` to stock and to subclasses."""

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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: _pack_writes(getattr(self, name)) for name in _ITEM_FIELDS}

    @collector_paused
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {name: _unpack_writes(state[name]) for name in _ITEM_FIELDS})


@dataclass(frozen=True)
class SamePlan(SavePlan):
    """Stands for a plan that is the same as last time, to the coordinator or from it."""

    usable: bool = False
    generation: str = ""
    rank: int = 0  # in that generation's group, which need not be this one
    fingerprints: bytes = b""  # The rest of `state_info` is as it was.


@dataclass
class LocalityLoadPlan(LoadPlan):
    """One rank's load plan. Its fields leave `planner_data` to subclasses."""

    key_usage: bytes = b""  # to the coordinator
    mesh_reads: MeshReads = field(default_factory=dict)  # likewise
    may_keep_local: bool = False  # its planner will not look at the items again
    sources: Sources = field(default_factory=dict)  # from the coordinator, for stock's reader

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"items": _pack_reads(self.items)}

    @collector_paused
    def __setstate__(self, state: dict[str, Any]) -> None:
        rows = state["items"]
        vars(self).update(state, items=list(map(_unpack_read, rows[::3], rows[1::3], rows[2::3])))


@dataclass
class FailedPlan(LoadPlan):
    """Carries a rank's planning error, which is harmless if its save turns out to be outdated."""

    failure: CheckpointError | None = None


def raise_if_failed(plan: LoadPlan) -> None:
    if isinstance(plan, FailedPlan) and plan.failure:
        raise plan.failure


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


def _unpack_read(key: Any, saved_key: str, form: tuple[Any, ...] | None) -> Any:
    if form is None:
        return key
    kind, target, source, target_offsets, source_offsets, lengths = form
    indexes = MetadataIndex(key, *target), MetadataIndex(saved_key, *source)
    return ReadItem(kind, indexes[0], target_offsets, indexes[1], source_offsets, lengths)


class _Generation:
    def __init__(
        self, settings: object, local_plans: list[LocalityPlan], metadata: Metadata
    ) -> None:
        self.name, self.settings = local_plans[0].generation, settings
        self.local_plans, self.metadata = local_plans, metadata
        self.locator = Locator(metadata)
        infos = [plan.state_info for plan in local_plans]
        compared = [n for info in infos for n in (*info.fingerprints, *info.shard_fingerprints)]
        first: dict[object, int] = {}
        self._firsts = np.array([first.setdefault(n, at) for at, n in enumerate(compared)], int)
        self._is_shard = np.array([not isinstance(name, str) for name in compared], bool)
        self._differences = self._compare(list(map(_fingerprints, infos)))

    def fits(self, plans: Sequence[SamePlan]) -> bool:
        return [plan.rank for plan in plans] == list(range(len(plans))) and np.array_equal(
            self._compare([plan.fingerprints for plan in plans]), self._differences
        )

    def _compare(self, fingerprints: Sequence[bytes]) -> npt.NDArray[np.int64]:
        """The values that differ on any rank, and the shards that differ from the first such."""
        values = np.frombuffer(b"".join(fingerprints), np.uint64)
        differing = np.flatnonzero(values != values[self._firsts])
        return np.unique(np.where(self._is_shard[differing], differing, self._firsts[differing]))


class PlanCache:
    """Keeps the last saves' plans, so that the same plan is neither sent nor made twice.

    Stock's cache overlooks a changed dtype, and has no room for fingerprints. Saves that overlap
    share this one, so it holds only finished plans, and none of them ever changes.
    """

    def __init__(self, generations: int = _GENERATIONS_KEPT) -> None:
        self.finished: deque[tuple[object, LocalityPlan]] = deque(maxlen=1)  # local, final
        self.generations: deque[_Generation] = deque(maxlen=generations)  # on the coordinator


class CachedPlanning:
    """One save's use of the cache."""

    def __init__(self, cache: PlanCache) -> None:
        self.locator: Locator | None = None  # for the entries that `global_plan` has given
        self._cache = cache
        self._offered: object = None
        self._kept: LocalityPlan | None = None

    def shorten(self, plan: LocalityPlan, sole_keys: Set[str]) -> SamePlan | None:
        """Returns what to send in place of `plan` if the coordinator has it already, else None."""
        info = plan.state_info
        compared = [*info.fingerprints, *info.shard_fingerprints]
        fixed = replace(info, fingerprints={}, shard_fingerprints={}, object_sizes={})
        self._offered = plan.items, plan.planner_data, fixed, compared, sole_keys
        try:
            # Taken out until `restore`, so that the save after a failed one sends everything.
            local, final = self._cache.finished.pop()
        except IndexError:
            return None
        if local != self._offered:
            return None
        self._kept = final
        values = _fingerprints(info)
        return SamePlan([], generation=final.generation, rank=final.rank, fingerprints=values)

    def global_plan(
        self, plans: list[SavePlan], settings: object, create: Callable[..., GlobalPlan]
    ) -> GlobalPlan:
        """Reuses or creates the global plan. The writer completes the metadata, so it's a copy."""
        generations = self._cache.generations.copy()
        known = {each.name: each for each in generations if len(each.local_plans) == len(plans)}
        same = [plan for plan in plans if isinstance(plan, SamePlan)]
        names = {getattr(plan, "generation", "") for plan in plans if not plan.usable}
        if not names <= known.keys():
            raise CheckpointError(
                "The cached save plan belongs to another process group, coordinator or "
                "use_collectives. Save again, or turn enable_plan_caching off where these change."
            )
        last = known[names.pop()] if len(names) == 1 and len(same) == len(plans) else None
        if last and last.settings == settings and last.fits(same):
            self.locator = last.locator
            return [SamePlan([], plan.storage_data) for plan in plans], copy.copy(last.metadata)

        name, local_plans = uuid.uuid4().hex, []
        for plan in plans:
            if isinstance(plan, SamePlan):
                earlier = known[plan.generation].local_plans[plan.rank]
                info = _with_fingerprints(earlier.state_info, plan.fingerprints)
                plan = replace(earlier, storage_data=plan.storage_data, state_info=info)
            local_plans.append(replace(LocalityPlan.of(plan), generation=name))
        final_plans, metadata = create(list(local_plans))
        self._cache.generations.append(generation := _Generation(settings, local_plans, metadata))
        self.locator = generation.locator
        return final_plans, copy.copy(metadata)

    def restore(self, plan: SavePlan) -> LocalityPlan:
        if not plan.usable and self._kept:
            plan = replace(self._kept, storage_data=plan.storage_data)
        final = LocalityPlan.of(plan)
        if self._offered and final.generation:
            self._cache.finished.append((self._offered, final))
        return final


def _fingerprints(info: RankStateInfo) -> bytes:
    values = [*info.fingerprints.values(), *info.shard_fingerprints.values()]
    return np.array(values, np.uint64).tobytes()


def _with_fingerprints(info: RankStateInfo, fingerprints: bytes) -> RankStateInfo:
    values = iter(np.frombuffer(fingerprints, np.uint64).tolist())
    whole = {key: next(values) for key in info.fingerprints}
    shards = {shard: next(values) for shard in info.shard_fingerprints}
    return replace(info, fingerprints=whole, shard_fingerprints=shards)
