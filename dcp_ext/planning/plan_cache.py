"""The cache by which ranks need not send, nor the coordinator make, the same save plan twice."""

import copy
import dataclasses
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan

from dcp_ext.errors import CheckpointError
from dcp_ext.planning.meshes import keys_by_mesh
from dcp_ext.planning.plans import LocalityPlan
from dcp_ext.planning.replicas import differing_keys

GlobalPlan: TypeAlias = tuple[list[SavePlan], Metadata]

# Ranks may finish overlapping saves in different orders, and then name different generations.
_GENERATIONS_KEPT = 4


@dataclass(frozen=True)
class _Generation:
    name: str
    inputs: object
    local_plans: list[LocalityPlan]
    metadata: Metadata


class PlanCache:
    """Stands in for stock's, which overlooks a changed dtype and has no room for fingerprints.

    Saves that overlap share it, so it holds only finished plans, and none of them ever changes.
    """

    def __init__(self) -> None:
        self.finished: deque[tuple[LocalityPlan, LocalityPlan]] = deque(maxlen=1)  # local, final
        self.generations: deque[_Generation] = deque(maxlen=_GENERATIONS_KEPT)  # on the coordinator


class CachedPlanning:
    """One save's use of the cache."""

    def __init__(self, cache: PlanCache) -> None:
        self._cache = cache
        self._offered: LocalityPlan | None = None
        self._kept: LocalityPlan | None = None

    def shorten(self, plan: LocalityPlan) -> LocalityPlan:
        self._offered = plan
        try:
            # Taken out until `restore`, so that the save after a failed one sends everything.
            local, final = self._cache.finished.pop()
        except IndexError:
            return plan
        if (local.items, local.planner_data) != (plan.items, plan.planner_data):
            return plan
        self._kept = final
        return dataclasses.replace(plan, generation=final.generation).emptied()

    def global_plan(
        self,
        plans: list[LocalityPlan],
        settings: object,
        create: Callable[[list[SavePlan]], GlobalPlan],
    ) -> GlobalPlan:
        """The metadata is a copy, since the writer completes it in place."""
        generations = self._cache.generations.copy()
        known = {each.name: each for each in generations if len(each.local_plans) == len(plans)}
        if any(not plan.usable and plan.generation not in known for plan in plans):
            raise CheckpointError(
                "The cached save plan belongs to another process group. Save again, or turn "
                "enable_plan_caching off where one process saves in several groups."
            )
        facts = [plan.facts for plan in plans]
        forms = [(each.ties, each.tree_spec) for each in facts]
        inputs = settings, differing_keys(facts), keys_by_mesh(facts), forms
        last = known.get(plans[0].generation)
        if last and last.inputs == inputs and all(plan.generation == last.name for plan in plans):
            return [plan.emptied() for plan in plans], copy.copy(last.metadata)

        name = uuid.uuid4().hex
        local_plans = [
            dataclasses.replace(
                plan if plan.usable else known[plan.generation].local_plans[rank],
                storage_data=plan.storage_data,
                facts=plan.facts,
                generation=name,
            )
            for rank, plan in enumerate(plans)
        ]
        final_plans, metadata = create(list(local_plans))
        self._cache.generations.append(_Generation(name, inputs, local_plans, metadata))
        return final_plans, copy.copy(metadata)

    def restore(self, plan: LocalityPlan) -> LocalityPlan:
        if not plan.usable and self._kept:
            plan = dataclasses.replace(self._kept, storage_data=plan.storage_data)
        if self._offered and plan.generation:
            self._cache.finished.append((self._offered, plan))
        return plan
