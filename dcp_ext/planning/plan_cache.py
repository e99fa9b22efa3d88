"""The cache by which ranks need not send, nor the coordinator make, the same save plan twice."""

import copy
import dataclasses
import uuid
from collections import deque
from collections.abc import Callable, Sequence, Set
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan

from dcp_ext.errors import CheckpointError
from dcp_ext.planning.plans import LocalityPlan, SamePlan
from dcp_ext.planning.replicas import RankStateInfo
from dcp_ext.planning.results import Locator

GlobalPlan: TypeAlias = tuple[list[SavePlan], Metadata]

# Ranks may finish overlapping saves in different orders, and then name different generations.
_GENERATIONS_KEPT = 4


class _Generation:
    def __init__(
        self, settings: object, local_plans: list[LocalityPlan], metadata: Metadata
    ) -> None:
        self.name, self.settings = local_plans[0].generation, settings
        self.local_plans, self.metadata = local_plans, metadata
        self.locator = Locator(metadata)
        compared = [name for plan in local_plans for name in _compared(plan.state_info)]
        first: dict[object, int] = {}
        self._firsts = np.array([first.setdefault(n, at) for at, n in enumerate(compared)], int)
        self._is_shard = np.array([not isinstance(name, str) for name in compared], bool)
        self._differences = self._compare([_fingerprints(plan.state_info) for plan in local_plans])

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
    """Stands in for stock's, which overlooks a changed dtype and has no room for fingerprints.

    Saves that overlap share it, so it holds only finished plans, and none of them ever changes.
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
        """None if the coordinator needs `plan`, which is then sent without its `sole_keys`."""
        state_info = dataclasses.replace(
            plan.state_info, fingerprints={}, shard_fingerprints={}, object_sizes={}
        )
        self._offered = (
            plan.items,
            plan.planner_data,
            state_info,
            _compared(plan.state_info),
            sole_keys,
        )
        try:
            # Taken out until `restore`, so that the save after a failed one sends everything.
            local, final = self._cache.finished.pop()
        except IndexError:
            return None
        if local != self._offered:
            return None
        self._kept = final
        return SamePlan(
            [],
            generation=final.generation,
            rank=final.rank,
            fingerprints=_fingerprints(plan.state_info),
        )

    def global_plan(
        self,
        plans: list[SavePlan],
        settings: object,
        create: Callable[[list[SavePlan]], GlobalPlan],
    ) -> GlobalPlan:
        """The metadata is a copy, since the writer completes it in place."""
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
            whole = plan
            if isinstance(plan, SamePlan):
                earlier = known[plan.generation].local_plans[plan.rank]
                state_info = _with_fingerprints(earlier.state_info, plan.fingerprints)
                whole = dataclasses.replace(
                    earlier, storage_data=plan.storage_data, state_info=state_info
                )
            local_plans.append(dataclasses.replace(LocalityPlan.of(whole), generation=name))
        final_plans, metadata = create(list(local_plans))
        self._cache.generations.append(generation := _Generation(settings, local_plans, metadata))
        self.locator = generation.locator
        return final_plans, copy.copy(metadata)

    def restore(self, plan: SavePlan) -> LocalityPlan:
        if not plan.usable and self._kept:
            plan = dataclasses.replace(self._kept, storage_data=plan.storage_data)
        final = LocalityPlan.of(plan)
        if self._offered and final.generation:
            self._cache.finished.append((self._offered, final))
        return final


def _compared(state_info: RankStateInfo) -> list[object]:
    shards = state_info.shard_fingerprints.items()
    return [*state_info.fingerprints, *((key, at) for key, of_key in shards for at in of_key)]


def _fingerprints(state_info: RankStateInfo) -> bytes:
    of_shards = (
        each for of_key in state_info.shard_fingerprints.values() for each in of_key.values()
    )
    return np.array([*state_info.fingerprints.values(), *of_shards], np.uint64).tobytes()


def _with_fingerprints(state_info: RankStateInfo, fingerprints: bytes) -> RankStateInfo:
    values = iter(np.frombuffer(fingerprints, np.uint64).tolist())
    return dataclasses.replace(
        state_info,
        fingerprints={key: next(values) for key in state_info.fingerprints},
        shard_fingerprints={
            key: {at: next(values) for at in of_key}
            for key, of_key in state_info.shard_fingerprints.items()
        },
    )
