"""Sorts a log's lines into operations, and adds them up. Nothing is kept for each key."""

import functools
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta, timezone

import msgspec

from dcp_ext.audit.records import End, File, Key, Record, Start
from dcp_ext.tools.audit.findings import findings_of
from dcp_ext.tools.audit.log_files import Omissions, parse, start_time
from dcp_ext.tools.audit.summary import (
    SUCCESSES,
    UNFINISHED,
    Cell,
    Detail,
    Group,
    OperationSummary,
    Rank,
    Slowest,
    Summary,
    Totals,
    WriterReads,
)

OTHER_GROUP = "(other)"

_MOST_CELLS_ACROSS = 64
_MOST_SOURCES = 16
_MOST_GROUPS = 256
_NUMBER = re.compile(r"\d+")

_SAME_OPERATION = timedelta(minutes=1)


@functools.lru_cache(maxsize=1 << 14)
def group_of(key: str) -> str:
    """Returns a key's group, as `optim.*.exp_avg` for `optim.state.h.3.bias.exp_avg`."""
    first, *rest = _NUMBER.sub("*", key).split(".")
    return ".".join([first, "*", rest[-1]] if len(rest) > 1 else [first, *rest])


class _Groups(dict[str, Group]):
    """The totals of each group of keys. Past a limit, new groups count as one."""

    def __missing__(self, name: str) -> Group:
        name = name if len(self) < _MOST_GROUPS else OTHER_GROUP
        return self.setdefault(name, Group(name))

    def add(self, name: str, items: int, raw_bytes: int, stored_bytes: int) -> None:
        group = self[name]
        group.items += items
        group.raw_bytes += raw_bytes
        group.stored_bytes += stored_bytes


class RankTally:
    """Adds up the records of one rank in one operation."""

    def __init__(self, operation_id: str, rank: int, start: Start) -> None:
        self.operation_id, self.start, self.time = operation_id, start, start_time(start)
        self.rank = Rank(rank, start.host)
        self.groups = _Groups()
        self.sources: dict[int | None, WriterReads] = {}
        self.casts: Counter[str] = Counter()
        self._largest: dict[int | None, tuple[bool, int]] = {}
        self._is_save = start.operation == "save"

    def add_file(self, record: File) -> None:
        rank = self.rank
        rank.files += 1
        if self._is_save:
            rank.written_bytes += record.stored_bytes
            return
        rank.fetched_bytes += record.stored_bytes
        if record.writer_rank == rank.rank:
            rank.own_bytes += record.stored_bytes
        else:
            rank.foreign_bytes += record.stored_bytes
        rank.fallback_bytes += record.fallback_bytes
        rank.requests += record.requests
        source = self._source(record.writer_rank)
        source.fetched_bytes += record.stored_bytes
        source.requests += record.requests

    def add_key(self, record: Key) -> None:
        rank, size = self.rank, record.stored_bytes
        rank.items += 1
        rank.raw_bytes += record.raw_bytes
        if record.cast:
            self.casts[record.cast] += 1
        if record.reason != "for peers":
            self.groups.add(group_of(record.key), 1, record.raw_bytes, size)
            rank.needed_bytes += 0 if self._is_save else size
        if record.reason:
            source = self._source(record.writer_rank)
            source.reasons[record.reason] = source.reasons.get(record.reason, 0) + size
            # A key that was fetched explains a read. One that a peer passed on does not.
            weight = (record.reason != "from peer", size)
            if weight > self._largest.get(record.writer_rank, (False, -1)):
                self._largest[record.writer_rank], source.largest_key = weight, record.key

    def add_end(self, record: End) -> None:
        for name in End.__struct_fields__:
            setattr(self.rank, name, getattr(record, name))

    def _source(self, writer: int | None) -> WriterReads:
        return self.sources.get(writer) or self.sources.setdefault(writer, WriterReads(writer))


class _Matrix:
    """Bytes by reading and writing rank, in cells that widen as higher ranks appear."""

    def __init__(self) -> None:
        self.width = 1
        self.cells: dict[tuple[int, int], Cell] = {}

    def add(self, reader: int, writer: int, own: int, foreign: int, from_peer: int) -> None:
        self.make_room(max(reader, writer))
        at = (reader - reader % self.width, writer - writer % self.width)
        cell = self.cells.get(at) or self.cells.setdefault(at, Cell(*at))
        cell.own_bytes += own
        cell.foreign_bytes += foreign
        cell.from_peer_bytes += from_peer

    def make_room(self, rank: int) -> None:
        while rank >= self.width * _MOST_CELLS_ACROSS:
            narrow, self.cells = self.cells, {}
            self.width *= 2
            for cell in narrow.values():
                self.add(*msgspec.structs.astuple(cell))


class OperationTally:
    """Adds up the ranks of one operation."""

    def __init__(self, first: RankTally) -> None:
        self.first = first
        self.world_size = 0
        self.ranks: dict[int, Rank] = {}
        self._time = first.time
        self._groups = _Groups()
        self._matrix = _Matrix()
        self._reasons: Counter[str] = Counter()
        self._casts: Counter[str] = Counter()

    def add(self, tally: RankTally) -> None:
        rank = self.ranks[tally.rank.rank] = tally.rank
        self.world_size = max(self.world_size, tally.start.world_size, rank.rank + 1)
        self._time = min(self._time, tally.time)
        self._casts.update(tally.casts)
        for group in tally.groups.values():
            self._groups.add(group.name, group.items, group.raw_bytes, group.stored_bytes)
        for writer, source in tally.sources.items():
            self._reasons.update(source.reasons)
            if writer is not None:
                own = source.fetched_bytes if writer == rank.rank else 0
                from_peer = source.reasons.get("from peer", 0)
                self._matrix.add(rank.rank, writer, own, source.fetched_bytes - own, from_peer)
        rank.source_count = len(tally.sources)
        rank.sources = heapq.nlargest(
            _MOST_SOURCES,
            tally.sources.values(),
            lambda source: (source.fetched_bytes, sum(source.reasons.values())),
        )

    def summary(self) -> OperationSummary:
        """Returns the summary, without findings."""
        start, ranks = self.first.start, [rank for _, rank in sorted(self.ranks.items())]
        self._matrix.make_room(self.world_size - 1)
        groups = sorted(self._groups.values(), key=lambda group: -group.raw_bytes)
        cells = [cell for _, cell in sorted(self._matrix.cells.items())]
        return OperationSummary(
            self.first.operation_id,
            start.operation,
            start.checkpoint,
            self._time.astimezone(timezone.utc),
            start.user,
            self.world_size,
            self._outcome(),
            max(rank.seconds for rank in ranks),
            _slowest(ranks),
            dict(self._reasons.most_common()),
            dict(self._casts.most_common()),
            [],
            Detail(ranks, groups, self._matrix.width, cells),
            start.step,
            max(filter(None, (rank.blocked_seconds for rank in ranks)), default=None),
            next(filter(None, (rank.base for rank in ranks)), None),
            **{name: sum(getattr(r, name) for r in ranks) for name in Totals.__struct_fields__},
        )

    def _outcome(self) -> str:
        outcomes = {rank.outcome for rank in self.ranks.values()}
        unknown = sorted(outcomes - {*SUCCESSES, "failed", "abandoned", UNFINISHED})
        # "written" alone is no success, and a commit proves that ranks with a cut log wrote.
        order = ("failed", "committed", "abandoned", UNFINISHED, *unknown, "written", "loaded")
        return next(outcome for outcome in order if outcome in outcomes)


def _slowest(ranks: list[Rank]) -> Slowest | None:
    timed = [rank for rank in ranks if rank.busy_phases]
    if not timed:
        return None
    rank = max(timed, key=lambda rank: rank.busy_seconds)
    phase, seconds = max(rank.busy_phases.items(), key=lambda phase: phase[1])
    return Slowest(rank.rank, rank.host, rank.busy_seconds, phase, seconds)


def summarise(
    files: Iterable[tuple[str, Iterable[bytes]]], *, last: int = 3, chosen: Sequence[str] = ()
) -> Summary:
    """Sums up a log, given each file's name and content.

    The operations whose ids start as one of `chosen` keep their detail, or without those, the
    `last` of each kind.
    """
    log = LogTally(last, tuple(chosen))
    for name, chunks in files:
        for operation_id, rank, record in parse(name, chunks, log.omissions):
            log.add(operation_id, rank, record, name)
    summary = log.finish()
    if not summary.operations:
        raise ValueError(" ".join(["The log holds no audit records.", *summary.omissions]))
    for prefix in chosen:
        if not any(each.operation_id.startswith(prefix) for each in summary.operations):
            raise ValueError(f"The log has no operation whose id starts with {prefix!r}.")
    return summary


class LogTally:
    """Sorts records into ranks and operations, and sums each up as soon as it has ended."""

    def __init__(self, last: int, chosen: tuple[str, ...]) -> None:
        self.omissions = Omissions()
        self._last, self._chosen = last, chosen
        self._ranks: dict[tuple[str, int], RankTally] = {}
        self._open: dict[str, OperationTally] = {}
        self._closed: dict[str, OperationSummary] = {}
        self._detailed: defaultdict[str, list[OperationSummary]] = defaultdict(list)

    def add(self, operation_id: str, rank: int, record: Record, where: str) -> None:
        """Adds a record to its rank. The last rank's end closes the operation."""
        at = (operation_id, rank)
        tally = self._ranks.get(at)
        if tally and isinstance(record, Key):  # Nearly all lines are.
            tally.add_key(record)
        elif not tally and self._has_ended(*at):
            self.omissions.add("record", "seen before", where)
        elif isinstance(record, Start):
            # If there is a tally, it is from a copy of this file that was taken before the end.
            self._ranks[at] = RankTally(*at, record)
        elif not tally:
            self.omissions.add("record", "with no start record", where)
        elif isinstance(record, File):
            tally.add_file(record)
        elif isinstance(record, End):
            tally.add_end(record)
            operation = self._add_rank(self._ranks.pop(at))
            if len(operation.ranks) == operation.world_size and not _is_stray(operation):
                self._close(self._open.pop(operation_id))

    def finish(self) -> Summary:
        for tally in self._ranks.values():
            self._add_rank(tally)
        for operation in _reunited(self._open.values()):
            self._close(operation)
        operations = sorted(self._closed.values(), key=lambda operation: operation.time)
        return Summary(omissions=self.omissions.sentences(), operations=operations)

    def _has_ended(self, operation_id: str, rank: int) -> bool:
        operation = self._open.get(operation_id)
        return rank in operation.ranks if operation else operation_id in self._closed

    def _add_rank(self, tally: RankTally) -> OperationTally:
        if not (operation := self._open.get(tally.operation_id)):
            operation = self._open[tally.operation_id] = OperationTally(tally)
        operation.add(tally)
        return operation

    def _close(self, tally: OperationTally) -> None:
        operation = tally.summary()
        operation.findings = findings_of(operation)
        self._closed[operation.operation_id] = operation
        if not self._chosen:
            latest = self._detailed[operation.operation]
            latest.append(operation)
            latest.sort(key=lambda each: each.time)
            if len(latest) > self._last:
                latest.pop(0).detail = None
        elif not operation.operation_id.startswith(self._chosen):
            operation.detail = None


def _is_stray(operation: OperationTally) -> bool:
    """Whether it is one rank with an id of its own: it failed early, or used no collectives."""
    if len(operation.ranks) > 1:
        return False
    [rank] = operation.ranks.values()
    return operation.world_size > 1 or rank.outcome not in SUCCESSES


def _reunited(operations: Iterable[OperationTally]) -> list[OperationTally]:
    """Gives each stray rank to an operation on that checkpoint, at that time, which lacks it."""
    hosts: defaultdict[tuple[str, str], list[OperationTally]] = defaultdict(list)
    for operation in sorted(operations, key=lambda each: (_is_stray(each), each.first.time)):
        first = operation.first
        alike = hosts[first.start.operation, first.start.checkpoint]
        for host in reversed(alike) if _is_stray(operation) else ():
            is_close = abs(host.first.time - first.time) < _SAME_OPERATION
            if is_close and first.rank.rank not in host.ranks:
                host.add(first)
                break
        else:
            alike.append(operation)
    return [host for alike in hosts.values() for host in alike]
