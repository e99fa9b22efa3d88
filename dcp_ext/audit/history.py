"""Sorts a log's lines into operations, and keeps each rank's figures for only a few of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta

from dcp_ext.audit.findings import findings_of
from dcp_ext.audit.lines import FileLine, KeyLine, Line, Omissions, StartLine, parse
from dcp_ext.audit.summary import SUCCESSES, OperationSummary, Summary
from dcp_ext.audit.tally import OperationTally, RankTally

_SUMMARY_VERSION = 1
_SAME_OPERATION = timedelta(minutes=1)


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
