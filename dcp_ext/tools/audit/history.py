"""Sorts a log's lines into operations, and adds them up. Nothing is kept for each key."""

import functools
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta, timezone

from dcp_ext.tools.audit.findings import findings_of
from dcp_ext.tools.audit.lines import EndLine, FileLine, KeyLine, Line, Omissions, StartLine, parse
from dcp_ext.tools.audit.summary import (
    SUCCESSES,
    UNFINISHED,
    Cell,
    Detail,
    Group,
    OperationSummary,
    Rank,
    Slowest,
    Source,
    Summary,
    Totals,
)

OTHER_GROUP = "(other)"

_MOST_CELLS_ACROSS = 64
_MOST_SOURCES = 16
_MOST_GROUPS = 256
_NUMBER = re.compile(r"\d+")

_SUMMARY_VERSION = 1
_SAME_OPERATION = timedelta(minutes=1)


@functools.lru_cache(maxsize=1 << 14)
def group_of(key: str) -> str:
    """A key's ends tell weights from moments: `optim.state.h.3.bias.exp_avg`, `optim.*.exp_avg`."""
    first, *rest = _NUMBER.sub("*", key).split(".")
    return ".".join([first, "*", rest[-1]] if len(rest) > 1 else [first, *rest])


class _Groups(dict[str, Group]):
    def __missing__(self, name: str) -> Group:
        name = name if len(self) < _MOST_GROUPS else OTHER_GROUP
        return self.setdefault(name, Group(name))

    def add(self, name: str, items: int, raw_bytes: int, stored_bytes: int) -> None:
        group = self[name]
        group.items += items
        group.raw_bytes += raw_bytes
        group.stored_bytes += stored_bytes


class _Sources(dict[int | None, Source]):
    def __missing__(self, writer: int | None) -> Source:
        return self.setdefault(writer, Source(writer))


class RankTally:
    def __init__(self, start: StartLine) -> None:
        self.start = start
        self.rank = Rank(start.rank, start.host)
        self.groups = _Groups()
        self.sources = _Sources()
        self.casts: Counter[str] = Counter()
        self._largest: dict[int | None, tuple[bool, int]] = {}
        self._is_save = start.operation == "save"

    def add_file(self, line: FileLine) -> None:
        rank = self.rank
        rank.files += 1
        if self._is_save:
            rank.written_bytes += line.stored_bytes
            return
        rank.fetched_bytes += line.stored_bytes
        if line.writer_rank == rank.rank:
            rank.own_bytes += line.stored_bytes
        else:
            rank.foreign_bytes += line.stored_bytes
        rank.fallback_bytes += line.fallback_bytes
        rank.requests += line.requests
        source = self.sources[line.writer_rank]
        source.fetched_bytes += line.stored_bytes
        source.requests += line.requests

    def add_key(self, line: KeyLine) -> None:
        rank, size = self.rank, line.stored_bytes
        rank.items += 1
        rank.raw_bytes += line.raw_bytes
        if line.cast:
            self.casts[line.cast] += 1
        if line.reason != "for peers":
            self.groups.add(group_of(line.key), 1, line.raw_bytes, size)
            rank.needed_bytes += 0 if self._is_save else size
        if line.reason:
            source = self.sources[line.writer_rank]
            source.reasons[line.reason] = source.reasons.get(line.reason, 0) + size
            # A key that was fetched explains a read. One that a peer passed on does not.
            weight = (line.reason != "from peer", size)
            if weight > self._largest.get(line.writer_rank, (False, -1)):
                self._largest[line.writer_rank], source.largest_key = weight, line.key

    def add_end(self, line: EndLine) -> None:
        rank = self.rank
        rank.outcome, rank.error = line.outcome, line.error
        rank.seconds, rank.phases = line.seconds, line.phases
        rank.peer_bytes, rank.retries = line.peer_bytes, line.retries
        rank.blocked_seconds = line.blocked_seconds
        rank.base, rank.base_bytes = line.base, line.base_bytes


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

    def add_cells(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            self.add(
                cell.reader, cell.writer, cell.own_bytes, cell.foreign_bytes, cell.from_peer_bytes
            )

    def make_room(self, rank: int) -> None:
        while rank >= self.width * _MOST_CELLS_ACROSS:
            narrow, self.cells = self.cells, {}
            self.width *= 2
            self.add_cells(narrow.values())


class OperationTally:
    def __init__(self, start: StartLine) -> None:
        self.start = start
        self.world_size = start.world_size
        self.ranks: dict[int, Rank] = {}
        self._time = start.time
        self._groups = _Groups()
        self._matrix = _Matrix()
        self._reasons: Counter[str] = Counter()
        self._casts: Counter[str] = Counter()

    def add(self, tally: RankTally) -> None:
        rank = tally.rank
        self._add_rank(tally.start, rank, tally.groups, tally.casts)
        for writer, source in tally.sources.items():
            for reason, size in source.reasons.items():
                self._reasons[reason] += size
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

    def absorb(self, lone: "OperationTally") -> None:
        """Takes in a rank that logged this operation under an id of its own."""
        [rank] = lone.ranks.values()
        self._add_rank(lone.start, rank, lone._groups, lone._casts)
        self._reasons.update(lone._reasons)
        self._matrix.add_cells(lone._matrix.cells.values())

    def summary(self) -> OperationSummary:
        """All but the findings."""
        start, ranks = self.start, [rank for _, rank in sorted(self.ranks.items())]
        self._matrix.make_room(self.world_size - 1)
        groups = sorted(self._groups.values(), key=lambda group: -group.raw_bytes)
        cells = [cell for _, cell in sorted(self._matrix.cells.items())]
        return OperationSummary(
            start.operation_id,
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

    def _add_rank(self, start: StartLine, rank: Rank, groups: _Groups, casts: Counter[str]) -> None:
        self.ranks[rank.rank] = rank
        self.world_size = max(self.world_size, start.world_size, rank.rank + 1)
        self._time = min(self._time, start.time)
        self._casts.update(casts)
        for group in groups.values():
            self._groups.add(group.name, group.items, group.raw_bytes, group.stored_bytes)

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
    """`files` are names and contents.

    The operations whose ids start as one of `chosen` keep their detail, or without those, the
    `last` of each kind.
    """
    history = _History(last, tuple(chosen))
    for name, chunks in files:
        for line in parse(name, chunks, history.omissions):
            history.add(line, name)
    summary = history.finish()
    if not summary.operations:
        raise ValueError(" ".join(["The log holds no audit records.", *summary.omissions]))
    for prefix in chosen:
        if not any(each.operation_id.startswith(prefix) for each in summary.operations):
            raise ValueError(f"The log has no operation whose id starts with {prefix!r}.")
    return summary


class _History:
    def __init__(self, last: int, chosen: tuple[str, ...]) -> None:
        self.omissions = Omissions()
        self._last, self._chosen = last, chosen
        self._ranks: dict[tuple[str, int], RankTally] = {}
        self._open: dict[str, OperationTally] = {}
        self._closed: dict[str, OperationSummary] = {}
        self._detailed: defaultdict[str, list[OperationSummary]] = defaultdict(list)

    def add(self, line: Line, where: str) -> None:
        at = (line.operation_id, line.rank)
        tally = self._ranks.get(at)
        if not tally and self._has_ended(*at):
            self.omissions.add("record", "seen before", where)
        elif isinstance(line, StartLine):
            # If there is a tally, it is from a copy of this file that was taken before the end.
            self._ranks[at] = RankTally(line)
        elif not tally:
            self.omissions.add("record", "with no start record", where)
        elif isinstance(line, KeyLine):
            tally.add_key(line)
        elif isinstance(line, FileLine):
            tally.add_file(line)
        else:
            tally.add_end(line)
            operation = self._fold(self._ranks.pop(at))
            if len(operation.ranks) == operation.world_size and not _is_stray(operation):
                self._close(self._open.pop(line.operation_id))

    def finish(self) -> Summary:
        for tally in self._ranks.values():
            self._fold(tally)
        for operation in _reunited(self._open.values()):
            self._close(operation)
        operations = sorted(self._closed.values(), key=lambda operation: operation.time)
        return Summary(_SUMMARY_VERSION, self.omissions.sentences(), operations)

    def _has_ended(self, operation_id: str, rank: int) -> bool:
        operation = self._open.get(operation_id)
        return rank in operation.ranks if operation else operation_id in self._closed

    def _fold(self, tally: RankTally) -> OperationTally:
        start = tally.start
        if start.operation_id not in self._open:
            self._open[start.operation_id] = OperationTally(start)
        self._open[start.operation_id].add(tally)
        return self._open[start.operation_id]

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
    """A rank has an id of its own if it fails before planning ends, or uses no collectives."""
    if len(operation.ranks) > 1:
        return False
    [rank] = operation.ranks.values()
    return operation.world_size > 1 or rank.outcome not in SUCCESSES


def _reunited(operations: Iterable[OperationTally]) -> list[OperationTally]:
    """Gives each stray rank to an operation on that checkpoint, at that time, which lacks it."""
    hosts: defaultdict[tuple[str, str], list[OperationTally]] = defaultdict(list)
    for operation in sorted(operations, key=lambda each: (_is_stray(each), each.start.time)):
        start = operation.start
        alike = hosts[start.operation, start.checkpoint]
        fitting = (
            host
            for host in (reversed(alike) if _is_stray(operation) else ())
            if start.rank not in host.ranks and abs(host.start.time - start.time) < _SAME_OPERATION
        )
        if host := next(fitting, None):
            host.absorb(operation)
        else:
            alike.append(operation)
    return [host for alike in hosts.values() for host in alike]
