"""What the ranks and the coordinator tell each other before a save."""

from contextvars import ContextVar
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from dcp_ext.errors import CheckpointError


class Applicant(NamedTuple):
    host: str
    is_occupied: bool  # its directory has files of another save


@dataclass
class SaveTicket:
    save_id: str
    rank: int
    world_size: int
    ranks_on_host: int
    replaces_files: bool  # so file numbers must not start at 0
    is_used: bool = False

    @property
    def prefix(self) -> str:
        """As on stock's ticket, for subclasses."""
        return f"__{self.rank}_"

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, astuple(self)


# With plan caching, stock's planner drops the plan that it was sent and returns an earlier save's,
# ticket and all. So a ticket is also noted here, when DCP unpickles it on the saving thread.
latest_ticket: ContextVar[SaveTicket | None] = ContextVar("dcp_ext_ticket", default=None)


def _arrive(*fields: Any) -> SaveTicket:
    ticket = SaveTicket(*fields)
    latest_ticket.set(ticket)
    return ticket


def take_ticket(in_plan: object) -> SaveTicket:
    """A used one is that of an earlier save, or of one that a signal handler made meanwhile."""
    latest = latest_ticket.get()
    is_same = latest and isinstance(in_plan, SaveTicket) and latest.save_id == in_plan.save_id
    for ticket in [in_plan] if is_same else [latest, in_plan]:
        if isinstance(ticket, SaveTicket) and not ticket.is_used:
            ticket.is_used = True
            return ticket
    raise CheckpointError("CheckpointWriter.prepare_global_plan was not called for this save.")
