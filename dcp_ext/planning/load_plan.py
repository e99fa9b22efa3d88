"""The plans that `LocalityLoadPlanner` passes between ranks."""

from dataclasses import dataclass, field
from typing import Any

from torch.distributed.checkpoint.planner import LoadPlan

from dcp_ext.planning.sources import Sources
from dcp_ext.planning.wire import reduce_load_plan


@dataclass
class LocalityLoadPlan(LoadPlan):
    """Extra fields, which leave `planner_data` to subclasses."""

    key_usage: bytes = b""  # to the coordinator
    may_keep_local: bool = False  # its planner will not look at the items again
    sources: Sources = field(default_factory=dict)  # from the coordinator, for stock's reader

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_load_plan(self)
