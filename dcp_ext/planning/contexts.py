"""All that our writer, reader or `Checkpointer` tells our planner about one save or one load.

The defaults stand for another writer or reader, which tells it nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.distributed.checkpoint import SavePlan
from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext.compat.workarounds import attached
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.errors import FailureListener
from dcp_ext.format.catalog import Catalog
from dcp_ext.planning.plans import PlanCache
from dcp_ext.planning.results import Locator


@dataclass
class SaveContext:
    group: RankGroup | None = None  # DCP does not tell its hooks, so for them it is the whole job.
    plan_cache: PlanCache | None = None  # in place of the one for the planner's class
    on_failure: FailureListener | None = None  # the audit log
    # Gets a rank's plan if the planner fails on it, since DCP then calls the writer no more.
    on_unwritten: Callable[[SavePlan, BaseException], None] | None = None
    not_overridden: bool = False  # No hook of a subclass sees the plans or the results.
    locator: Locator | None = None  # the planner's answer, if it keeps the entries for later saves


@dataclass
class LoadContext:
    catalog: Catalog
    group: RankGroup
    checkpoint: str | None = None
    rank: int | None = None
    reader_checks: bool = False  # It checks casts and coverage, so the planner need not.
    file_problems: Callable[[], list[str]] = list  # asked only if the state does not fit
    on_failure: FailureListener | None = None  # the audit log

    @classmethod
    def of(cls, metadata: Metadata, default_group: RankGroup) -> "LoadContext":
        if (context := attached(metadata, cls)) is None:
            return cls(Catalog(metadata), default_group)
        is_copy = context.catalog.metadata is not metadata
        return replace(context, catalog=Catalog(metadata)) if is_copy else context
