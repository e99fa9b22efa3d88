"""What the ranks and the coordinator tell each other before a save."""

from contextvars import ContextVar
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from dcp_ext.errors import CheckpointError


class RankSaveInfo(NamedTuple):
    host: str
    is_occupied: bool  # its directory has files of another save


@dataclass
class SaveAssignment:
    save_id: str
    rank: int
    world_size: int
    ranks_on_host: int
    replaces_files: bool  # so file numbers must not start at 0
    is_used: bool = False

    @property
    def prefix(self) -> str:
        """As in stock's `storage_data`, for subclasses."""
        return f"__{self.rank}_"

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, astuple(self)


# With plan caching, stock's planner drops the plan that it was sent and returns an earlier save's,
# assignment and all. So it is also noted here, when DCP unpickles it on the saving thread.
latest_assignment: ContextVar[SaveAssignment | None] = ContextVar(
    "dcp_ext_assignment", default=None
)


def _arrive(*fields: Any) -> SaveAssignment:
    assignment = SaveAssignment(*fields)
    latest_assignment.set(assignment)
    return assignment


def take_assignment(in_plan: object) -> SaveAssignment:
    """A used one is that of an earlier save, or of one that a signal handler made meanwhile."""
    latest = latest_assignment.get()
    is_same = latest and isinstance(in_plan, SaveAssignment) and latest.save_id == in_plan.save_id
    for assignment in [in_plan] if is_same else [latest, in_plan]:
        if isinstance(assignment, SaveAssignment) and not assignment.is_used:
            assignment.is_used = True
            return assignment
    raise CheckpointError("CheckpointWriter.prepare_global_plan was not called for this save.")
