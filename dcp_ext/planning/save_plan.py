"""The plan that `LocalitySavePlanner` passes between ranks, and the cache that shortens it."""

import dataclasses
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from dcp_ext.errors import CheckpointError
from dcp_ext.planning.replicas import Facts, differing_keys
from dcp_ext.planning.wire import reduce_save_plan


@dataclass(frozen=True)
class LocalityPlan(SavePlan):
    """Extra fields, which leave `planner_data` to stock and to subclasses."""

    facts: Facts = field(default_factory=Facts)  # to the coordinator
    rank: int = 0  # this and the next three: from the coordinator
    replicas: list[WriteItem] = field(default_factory=list)
    own_values: list[WriteItem] = field(default_factory=list)
    ties: dict[str, str] = field(default_factory=dict)  # a key, and the one that it repeats
    generation: str = ""  # names the cached global plan that this one is part of

    @classmethod
    def of(cls, plan: SavePlan) -> "LocalityPlan":
        return plan if isinstance(plan, cls) else cls(**vars(plan))

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_save_plan(self, "items", "replicas", "own_values")

    def emptied(self) -> "LocalityPlan":
        """Says "the same as last time"."""
        return LocalityPlan([], usable=False, facts=self.facts, generation=self.generation)


GlobalPlan: TypeAlias = tuple[list[SavePlan], Metadata]


@dataclass
class _Generation:
    name: str
    inputs: object
    local_plans: list[LocalityPlan]
    global_plan: GlobalPlan


class PlanCache:
    """Stands in for stock's, which overlooks a changed dtype and has no room for fingerprints."""

    def __init__(self) -> None:
        self._offered: LocalityPlan | None = None
        self._finished: tuple[LocalityPlan, LocalityPlan] | None = None  # local and final plan
        self._kept: LocalityPlan | None = None
        self._by_world_size: dict[int, _Generation] = {}  # on the coordinator

    def shorten(self, plan: LocalityPlan) -> LocalityPlan:
        # Forgotten until `restore`, so that the save after a failed one sends everything.
        finished, self._finished, self._kept, self._offered = self._finished, None, None, plan
        if not finished:
            return plan
        local, final = finished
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
        last = self._by_world_size.get(len(plans))
        if any(not plan.usable and (not last or plan.generation != last.name) for plan in plans):
            raise CheckpointError(
                "The cached save plan belongs to another process group. Save again, or turn "
                "enable_plan_caching off where one process saves in several groups."
            )
        facts = [plan.facts for plan in plans]
        inputs = settings, differing_keys(facts), [(each.ties, each.outline) for each in facts]
        if last and last.inputs == inputs and not any(plan.usable for plan in plans):
            return [plan.emptied() for plan in plans], last.global_plan[1]

        name = uuid.uuid4().hex
        local_plans = [
            dataclasses.replace(
                plan if plan.usable or not last else last.local_plans[rank],
                facts=plan.facts,
                generation=name,
            )
            for rank, plan in enumerate(plans)
        ]
        global_plan = create(list(local_plans))
        self._by_world_size[len(plans)] = _Generation(name, inputs, local_plans, global_plan)
        return global_plan

    def restore(self, plan: LocalityPlan) -> LocalityPlan:
        if not plan.usable and self._kept:
            plan = dataclasses.replace(self._kept, storage_data=plan.storage_data)
        if self._offered and plan.generation:
            self._finished = (self._offered, plan)
        return plan
