"""All that our writer or reader tells our planner about one save or one load.

The defaults stand for another writer or reader, which tells it nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.distributed.checkpoint import SavePlan
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta

from dcp_ext.compat.workarounds import attached
from dcp_ext.errors import FailureListener
from dcp_ext.format.catalog import Catalog
from dcp_ext.planning.results import Locator


@dataclass
class SaveContext:
    on_failure: FailureListener | None = None  # the audit log
    # Gets a rank's plan if the planner fails on it, since DCP then calls the writer no more.
    on_unwritten: Callable[[SavePlan, BaseException], None] | None = None
    not_overridden: bool = False  # No hook of a subclass sees the plans or the results.
    locator: Locator | None = None  # the planner's answer, if it keeps the entries for later saves

    @classmethod
    def of(cls, storage_meta: StorageMeta | None) -> "SaveContext":
        return attached(storage_meta, cls) or cls()


@dataclass
class LoadContext:
    catalog: Catalog
    checkpoint: str | None = None
    rank: int | None = None
    reader_checks: bool = False  # It checks casts and coverage, so the planner need not.
    file_problems: Callable[[], list[str]] = list  # asked only if the state does not fit
    on_failure: FailureListener | None = None  # the audit log

    @classmethod
    def of(cls, metadata: Metadata) -> "LoadContext":
        if (context := attached(metadata, cls)) is None:
            return cls(Catalog(metadata))
        is_copy = context.catalog.metadata is not metadata
        return replace(context, catalog=Catalog(metadata)) if is_copy else context
