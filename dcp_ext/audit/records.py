"""The lines of an audit log, and one rank's report. `docs/audit.md` describes each field."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import msgspec

AUDIT_VERSION = 1

Amount: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Outcome: TypeAlias = Literal["written", "committed", "loaded", "failed", "abandoned"]
Reason: TypeAlias = Literal["own file", "from peer", "for peers", "resharded", "no own copy"]


class Record(msgspec.Struct, tag_field="event", kw_only=True, gc=False):
    """One line of a log. A later release may add outcomes and reasons, so those are any text."""


class Start(Record, tag="start"):
    operation: str
    checkpoint: str
    time: str
    user: str
    host: str
    pid: int
    world_size: Amount
    versions: dict[str, str]
    step: Annotated[int, msgspec.Meta(ge=0)] | None = None  # under Checkpointer


class File(Record, tag="file"):
    file: str
    writer_rank: Amount | None
    stored_bytes: Amount = 0
    requests: Amount = 0
    fallback_bytes: Amount = 0


class Key(Record, tag="key"):
    key: str
    file: str
    writer_rank: Amount | None
    raw_bytes: Amount
    stored_bytes: Amount
    reason: str | None = None
    cast: str | None = None  # such as "float32 to bfloat16"


class End(Record, tag="end"):
    outcome: str
    seconds: Seconds
    phases: dict[str, Seconds]
    peer_bytes: Amount = 0
    retries: Amount = 0
    error: str | None = None
    blocked_seconds: Seconds | None = None  # under Checkpointer
    base: str | None = None  # of a delta: its folder's name
    base_bytes: Amount = 0  # that a save has read from its base's files


@dataclass(frozen=True, kw_only=True)
class _Report:
    operation_id: str  # the same on every rank
    checkpoint: str
    rank: int
    world_size: int
    outcome: str
    seconds: float
    phases: dict[str, float]  # seconds, in the order in which they ran
    files: tuple[str, ...]  # the data files that this rank opened
    raw_bytes: int  # of the values that this rank saved or loaded
    retries: int = 0  # requests that were repeated after a transient failure
    base: str | None = None  # of a delta: its folder's name


@dataclass(frozen=True, kw_only=True)
class SaveReport(_Report):
    """`outcome` is "committed" on the rank that commits, "written" on the others, or "failed"."""

    stored_bytes: int


@dataclass(frozen=True, kw_only=True)
class LoadReport(_Report):
    """`outcome` is "loaded" or "failed". Bytes are counted as stored, metadata apart."""

    needed_bytes: int  # the stored size of the values that this rank loaded
    own_bytes: int  # read from files that this rank wrote
    foreign_bytes: int  # read from files that another rank wrote
    fallback_bytes: int  # the part of those two that came from the fallback
    peer_bytes: int  # received from another rank
    requests: int  # reads of data files


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """A `Checkpointer`'s save or restore. Seconds are this rank's, and bytes those of all ranks."""

    operation: Literal["save", "restore"]
    step: int
    seconds: float  # from the call until all its work had ended
    blocked_seconds: float  # until the call returned
    raw_bytes: int
    stored_bytes: int
    mirror_lag: int | None = None  # under mirror_every: the steps since the mirror's newest
    base_step: int | None = None  # of a delta
