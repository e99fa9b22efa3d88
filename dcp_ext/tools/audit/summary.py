"""What a log amounts to. These are the fields of `dcp-ext audit --json`; see `docs/audit.md`."""

from datetime import datetime
from typing import Literal

import msgspec

UNFINISHED = "unfinished"  # the outcome where a log has no end
SUCCESSES = ("written", "committed", "loaded")


class Totals(msgspec.Struct, kw_only=True):
    """The counts that a rank and a whole operation both have."""

    files: int = 0
    items: int = 0
    raw_bytes: int = 0
    written_bytes: int = 0
    needed_bytes: int = 0
    fetched_bytes: int = 0
    own_bytes: int = 0
    foreign_bytes: int = 0
    fallback_bytes: int = 0
    peer_bytes: int = 0
    requests: int = 0
    retries: int = 0
    base_bytes: int = 0


class WriterReads(msgspec.Struct):
    """What one rank got from the files of one writer."""

    writer_rank: int | None
    fetched_bytes: int = 0
    requests: int = 0
    reasons: dict[str, int] = {}  # the items' stored bytes
    largest_key: str | None = None


class Rank(Totals):
    """One rank's part in an operation."""

    rank: int
    host: str
    outcome: str = UNFINISHED
    error: str | None = None
    seconds: float = 0.0
    phases: dict[str, float] = {}
    source_count: int = 0
    sources: list[WriterReads] = []
    blocked_seconds: float | None = None
    base: str | None = None

    @property
    def busy_phases(self) -> dict[str, float]:
        """The phases but `wait`, in which the committing rank only waits for the slowest."""
        return {name: seconds for name, seconds in self.phases.items() if name != "wait"}

    @property
    def busy_seconds(self) -> float:
        return self.seconds - self.phases.get("wait", 0)

    @property
    def gravity(self) -> tuple[bool, bool, float]:
        """Orders the ranks. Where not all can be shown, those with the highest are."""
        return self.outcome == "failed", self.outcome not in SUCCESSES, self.busy_seconds


class Group(msgspec.Struct):
    """The totals of keys that are named alike."""

    name: str
    items: int = 0
    raw_bytes: int = 0
    stored_bytes: int = 0


class Cell(msgspec.Struct):
    """The bytes that the ranks from `reader` on got from the files of those from `writer` on."""

    reader: int
    writer: int
    own_bytes: int = 0
    foreign_bytes: int = 0
    from_peer_bytes: int = 0


class Detail(msgspec.Struct):
    """What is kept only for the operations that are shown in full."""

    ranks: list[Rank]
    groups: list[Group]
    ranks_per_cell: int
    cells: list[Cell]


class Slowest(msgspec.Struct):
    """The rank that was busy longest, and its longest phase."""

    rank: int
    host: str
    seconds: float
    phase: str
    phase_seconds: float


class Finding(msgspec.Struct):
    """Something that stands out in an operation."""

    level: Literal["problem", "warning", "note"]
    kind: str
    text: str


class OperationSummary(Totals):
    """One save or load, over all ranks."""

    operation_id: str
    operation: str
    checkpoint: str
    time: datetime
    user: str
    world_size: int
    outcome: str
    seconds: float
    slowest: Slowest | None
    reasons: dict[str, int]
    casts: dict[str, int]
    findings: list[Finding]
    detail: Detail | None
    step: int | None = None
    blocked_seconds: float | None = None
    base: str | None = None


class Summary(msgspec.Struct, kw_only=True):
    """The whole log."""

    version: int = 1
    omissions: list[str]
    operations: list[OperationSummary]  # oldest first
