"""Parses a log's lines. Unlike the writer's records, these admit what later releases may add."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, TypeAlias

import msgspec

from dcp_ext.audit.records import AUDIT_VERSION
from dcp_ext.tools.text import counted

Amount: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e12)]

_LONGEST_LINE = 4 << 20
_BAD_LINES_BEFORE_GIVING_UP = 100


class _Line(msgspec.Struct, tag_field="event", gc=False):
    version: Annotated[int, msgspec.Meta(le=AUDIT_VERSION)]
    operation_id: str
    rank: Amount


class StartLine(_Line, tag="start"):
    operation: str
    checkpoint: str
    time: Annotated[datetime, msgspec.Meta(tz=True)]
    user: str
    host: str
    world_size: Amount
    step: Annotated[int, msgspec.Meta(ge=0)] | None = None


class FileLine(_Line, tag="file"):
    writer_rank: Amount | None
    stored_bytes: Amount
    requests: Amount = 0
    fallback_bytes: Amount = 0


class KeyLine(_Line, tag="key"):
    key: str
    writer_rank: Amount | None
    raw_bytes: Amount
    stored_bytes: Amount
    reason: str | None = None
    cast: str | None = None


class EndLine(_Line, tag="end"):
    outcome: str
    seconds: Seconds
    phases: dict[str, Seconds]
    peer_bytes: Amount = 0
    retries: Amount = 0
    error: str | None = None
    blocked_seconds: Seconds | None = None
    base: str | None = None
    base_bytes: Amount = 0


Line: TypeAlias = StartLine | FileLine | KeyLine | EndLine


class _AnyLine(msgspec.Struct):
    version: int
    event: str = ""


class _NewerVersionError(ValueError):
    pass


_EVENTS = {kind.__struct_config__.tag for kind in (StartLine, FileLine, KeyLine, EndLine)}
_decode = msgspec.json.Decoder(Line).decode


class Omissions:
    """What had to be left out: of each kind, how much, and where it first occurred."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], str] = {}

    def add(self, unit: str, why: str, where: str) -> None:
        self._counts[unit, why] += 1
        self._first.setdefault((unit, why), where)

    def sentences(self) -> list[str]:
        return [
            f"Left out {counted(count, unit)} {why}{', first' * (count > 1)} "
            f"at {self._first[unit, why]}."
            for (unit, why), count in self._counts.items()
        ]


def parse(name: str, chunks: Iterable[bytes], omissions: Omissions) -> Iterator[Line]:
    """The known records of one file."""
    good = bad = 0
    for number, text in enumerate(_split(chunks), 1):
        try:
            line = _parse_line(text)
        except _NewerVersionError:
            omissions.add("line", "written by a newer dcp_ext", f"{name}:{number}")
        except (ValueError, RecursionError) as error:
            if isinstance(error, msgspec.ValidationError):
                omissions.add("line", "with an invalid record", f"{name}:{number} ({error})")
            else:
                why = "cut off in the middle" if text.startswith(b"{") else "with no JSON"
                omissions.add("line", why, f"{name}:{number}")
            bad += 1
            if bad == _BAD_LINES_BEFORE_GIVING_UP and not good:
                omissions.add("file", "of another kind", name)
                return
        else:
            if line:
                good += 1
                yield line


def _parse_line(text: bytes) -> Line | None:
    """None for a blank line or an unknown event."""
    try:
        line: Line = _decode(text)
    except ValueError:
        if not text.strip():
            return None
        # Only json takes the lone surrogates that stand for a path's undecodable bytes.
        fields = json.loads(text)
        header = msgspec.convert(fields, _AnyLine)
        if header.version > AUDIT_VERSION:
            raise _NewerVersionError from None
        if header.event and header.event not in _EVENTS:
            return None
        line = msgspec.convert(fields, Line)
    return line


def _split(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
        if len(rest) > _LONGEST_LINE:
            yield rest
            rest = b""
    yield rest
