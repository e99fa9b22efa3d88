"""Parses a log's lines into records, and notes those that it has to leave out."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, Any, TypeAlias

import msgspec

from dcp_ext.audit.records import AUDIT_VERSION, Amount, End, File, Key, Record, Start
from dcp_ext.tools.text import counted

_LONGEST_LINE = 4 << 20
_BAD_LINES_BEFORE_GIVING_UP = 100


# A record, after the id of its operation and its rank.
Line: TypeAlias = tuple[str, int, Record]


class _AnyLine(msgspec.Struct):
    """The fields that even the lines of later releases have."""

    version: int
    event: str = ""


class _NewerVersionError(ValueError):
    """The line has a format version that this release cannot read."""


def _line_type(record: type[Record]) -> Any:
    """Adds the fields that every line has to a record's, so that one pass decodes both."""
    version = Annotated[int, msgspec.Meta(le=AUDIT_VERSION)]
    fields: list[Any] = [("version", version), ("operation_id", str), ("rank", Amount)]
    tag = record.__struct_config__.tag
    return msgspec.defstruct(record.__name__, fields, bases=(record,), tag=tag, kw_only=True)


_EVENTS = {kind.__struct_config__.tag for kind in (Start, File, Key, End)}
_LINE = _line_type(Start) | _line_type(File) | _line_type(Key) | _line_type(End)
_decode = msgspec.json.Decoder(_LINE).decode


class Omissions:
    """Counts what had to be left out, by kind, and notes where each kind first occurred."""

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
    """Yields the known records of one file."""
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


def start_time(start: Start) -> datetime:
    time: datetime = msgspec.convert(start.time, Annotated[datetime, msgspec.Meta(tz=True)])
    return time


def _parse_line(text: bytes) -> Line | None:
    """Parses one line. Returns None for a blank one or an unknown event."""
    try:
        line = _decode(text)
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
        line = msgspec.convert(fields, _LINE)
    operation_id, rank = line.operation_id, line.rank
    if isinstance(line, Start):
        start_time(line)  # raises if the time is malformed
    return operation_id, rank, line


def _split(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Cuts chunks into lines. An endless line is cut too, so that memory stays bounded."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
        if len(rest) > _LONGEST_LINE:
            yield rest
            rest = b""
    yield rest
