"""Adds up the lines of one rank, and the ranks of one operation. Nothing is kept for each key."""

import functools
import heapq
import re
from collections import Counter
from collections.abc import Iterable
from datetime import timezone

from dcp_ext.audit.lines import EndLine, FileLine, KeyLine, StartLine
from dcp_ext.audit.summary import (
    SUCCESSES,
    UNFINISHED,
    Cell,
    Detail,
    Group,
    OperationSummary,
    Rank,
    Slowest,
    Source,
    Totals,
)

OTHER_GROUP = "(other)"

_MOST_CELLS_ACROSS = 64
_MOST_SOURCES = 16
_MOST_GROUPS = 256
_NUMBER = re.compile(r"\d+")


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
