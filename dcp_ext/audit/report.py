"""One rank's figures for a save or a load."""

from dataclasses import dataclass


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
