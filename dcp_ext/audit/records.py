"""The lines of an audit log. `docs/audit.md` describes each field."""

from typing import Literal, TypeAlias

import msgspec

AUDIT_VERSION = 1

Outcome: TypeAlias = Literal["written", "committed", "loaded", "failed", "abandoned"]
Reason: TypeAlias = Literal["own file", "from peer", "for peers", "resharded", "no own copy"]


class Record(msgspec.Struct, tag_field="event", kw_only=True):
    pass


class Start(Record, tag="start"):
    operation: Literal["save", "load"]
    checkpoint: str
    time: str
    user: str
    host: str
    pid: int
    world_size: int
    versions: dict[str, str]


class File(Record, tag="file"):
    file: str
    writer_rank: int | None
    stored_bytes: int = 0
    requests: int = 0
    fallback_bytes: int = 0


class Key(Record, tag="key"):
    key: str
    file: str
    writer_rank: int | None
    raw_bytes: int
    stored_bytes: int
    reason: Reason | None = None
    cast: str | None = None  # such as "float32 to bfloat16"


class End(Record, tag="end"):
    outcome: Outcome
    seconds: float
    phases: dict[str, float]
    peer_bytes: int = 0
    retries: int = 0
    error: str | None = None
