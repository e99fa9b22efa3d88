"""Says what stands out in one operation, in the words and tables of the terminal and the page."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dcp_ext.tools.audit.summary import UNFINISHED, Finding, OperationSummary, Rank, WriterReads
from dcp_ext.tools.text import consecutive, counted, human_size, human_time, span

_EXAMPLES = 3
_LONGEST_ERROR = 600

# A figure stands out if it is this many times the usual one, and more by a noticeable amount.
_FACTOR = 1.5
_NOTICEABLE_SECONDS = 0.5
_NOTICEABLE_BYTES = 1_000_000

_BECAUSE = {
    "resharded": "the world size has changed since the save",
    "no own copy": "it stored no copy, or cannot see its own",
    "for peers": "it read on behalf of other ranks",
}

_MOST_RANKS = 8
_MOST_SOURCES = 2


def findings_of(operation: OperationSummary) -> list[Finding]:
    """Returns what stands out in the operation, the gravest first."""
    assert operation.detail
    checks = (_failures, _gaps, _locality, _waste, _hindrances, _straggler, _imbalance, _values)
    found = [each for check in checks for each in check(operation, operation.detail.ranks)]
    return sorted(found, key=lambda each: ("problem", "warning", "note").index(each.level))


def _failures(operation: OperationSummary, ranks: list[Rank]) -> Iterator[Finding]:
    by_error = defaultdict(list)
    for rank in ranks:
        if rank.outcome == "failed":
            by_error[rank.error or "the log has no cause."].append(rank)
    errors = list(by_error.items())
    for error, alike in errors[:_EXAMPLES]:
        cause = error if len(error) <= _LONGEST_ERROR else f"{error[:_LONGEST_ERROR]}..."
        yield Finding("problem", "failed", f"{_named(alike)} failed: {cause}")
    if others := [rank for _, alike in errors[_EXAMPLES:] for rank in alike]:
        yield Finding("problem", "failed", f"{_named(others)} failed with other errors.")
    if abandoned := [rank for rank in ranks if rank.outcome == "abandoned"]:
        text = f"{_named(abandoned)} stopped, because a planner or another rank failed."
        yield Finding("problem", "abandoned", text)


def _gaps(operation: OperationSummary, ranks: list[Rank]) -> Iterator[Finding]:
    if unfinished := [rank for rank in ranks if rank.outcome == UNFINISHED]:
        text = f"{_named(unfinished)} logged no end: killed, still running, or the log was cut."
        yield Finding("problem", "unfinished", text)
    if operation.outcome == "written":
        text = "No rank logged a commit, so the log does not show that this checkpoint exists."
        yield Finding("problem", "uncommitted", text)
    if len(ranks) < operation.world_size:
        edges = [-1, *(rank.rank for rank in ranks), operation.world_size]
        spans = [range(a + 1, b) for a, b in itertools.pairwise(edges) if b > a + 1]
        text = f"{_spans_named(spans)} left no log here, so the figures are incomplete."
        yield Finding("warning", "missing ranks", text)


def _locality(operation: OperationSummary, ranks: list[Rank]) -> Iterator[Finding]:
    readers = sorted((r for r in ranks if r.foreign_bytes), key=lambda rank: -rank.foreign_bytes)
    for rank in readers[: _EXAMPLES if len(readers) <= _EXAMPLES else 1]:
        yield Finding("warning", "foreign reads", _foreign_read(rank))
    if len(readers) > 1:
        text = (
            f"In all, {counted(len(readers), 'rank')} read {human_size(operation.foreign_bytes)} "
            f"from other ranks' files: {operation.foreign_bytes / operation.fetched_bytes:.1%} "
            "of what was fetched."
        )
        yield Finding("warning", "foreign reads", text)
    if not readers and operation.outcome == "loaded" and len(ranks) == operation.world_size:
        yield Finding("note", "local", "Every rank read only its own files.")
    if operation.peer_bytes:
        text = f"Ranks got {human_size(operation.peer_bytes)} from each other, not from storage."
        yield Finding("note", "peers", text)


def _foreign_read(rank: Rank) -> str:
    source = next(source for source in rank.sources if source.writer_rank != rank.rank)
    writer = "an unknown rank" if source.writer_rank is None else f"rank {source.writer_rank}"
    text = (
        f"Rank {rank.rank} read {human_size(source.fetched_bytes)} from {writer}'s file"
        f"{_because(source)}."
    )
    if rest := rank.foreign_bytes - source.fetched_bytes:
        text += f" It read {human_size(rest)} more from other ranks' files."
    return text


def _because(source: WriterReads) -> str:
    reasons = {reason: size for reason, size in source.reasons.items() if reason != "from peer"}
    if not reasons:
        return ""
    reason = max(reasons, key=lambda reason: reasons[reason])
    because = f"because {_BECAUSE[reason]}" if reason in _BECAUSE else f"for the reason {reason!r}"
    return f" {because} (largest key: {source.largest_key!r})"


def _waste(operation: OperationSummary, ranks: list[Rank]) -> Iterator[Finding]:
    needed, fetched = operation.needed_bytes, operation.fetched_bytes
    is_whole = operation.outcome == "loaded" and len(ranks) == operation.world_size
    if is_whole and _stands_out(fetched, needed, _NOTICEABLE_BYTES):
        text = (
            f"The ranks fetched {human_size(fetched)} to get {human_size(needed)}. Blocks are "
            "read whole, and a slice across the stored layout touches many of them."
        )
        yield Finding("warning", "overfetch", text)


def _hindrances(operation: OperationSummary, ranks: list[Rank]) -> Iterator[Finding]:
    if operation.fallback_bytes:
        text = (
            f"{_named(rank for rank in ranks if rank.fallback_bytes)} took "
            f"{human_size(operation.fallback_bytes)} from the fallback, because the first tier's "
            "files were missing or damaged."
        )
        yield Finding("warning", "fallback", text)
    if operation.retries:
        worst = max(ranks, key=lambda rank: rank.retries)
        text = (
            f"Storage requests were retried {counted(operation.retries, 'time')}, most often by "
            f"rank {worst.rank} on {worst.host} ({worst.retries:,})."
        )
        yield Finding("warning", "retries", text)


def _straggler(operation: OperationSummary, ranks: list[Rank]) -> Iterator[Finding]:
    """Finds a rank that was much slower than the others in some phase."""
    by_phase = defaultdict(list)
    for rank in ranks:
        for phase, seconds in rank.busy_phases.items():
            by_phase[phase].append((seconds, rank))
    for phase, times in by_phase.items():
        # Planning ends on all ranks at once, so there the shortest time marks the latecomer.
        is_joint = phase == "plan"
        *others, (seconds, rank) = sorted(times, key=lambda time: time[0], reverse=is_joint)
        usual = statistics.median(time for time, _ in others) if others else seconds
        who = f"Rank {rank.rank} on {rank.host}"
        if is_joint and _stands_out(usual, seconds, _NOTICEABLE_SECONDS):
            late = human_time(usual - seconds)
            text = f"{who} came to planning {late} after the others, who waited for it."
            yield Finding("warning", "straggler", text)
        elif not is_joint and _stands_out(seconds, usual, _NOTICEABLE_SECONDS):
            text = f"{who} spent {human_time(seconds)} in its {phase} phase"
            yield Finding("warning", "straggler", _against(text, human_time(usual)))


def _imbalance(operation: OperationSummary, ranks: list[Rank]) -> Iterator[Finding]:
    if operation.outcome != "committed" or len(ranks) < 2:
        return
    *others, most = sorted(ranks, key=lambda rank: rank.written_bytes)
    usual = statistics.median(rank.written_bytes for rank in others)
    if _stands_out(most.written_bytes, usual, _NOTICEABLE_BYTES):
        text = f"Rank {most.rank} wrote {human_size(most.written_bytes)}"
        yield Finding("warning", "imbalance", _against(text, human_size(usual)))


def _against(text: str, usual: str) -> str:
    return f"{text}, against a median of {usual} on the others."


def _values(operation: OperationSummary, ranks: list[Rank]) -> Iterator[Finding]:
    raw, written = operation.raw_bytes, operation.written_bytes
    if operation.outcome == "committed" and 0 < written < 0.99 * raw:
        text = (
            f"Compression stored {human_size(raw)} in {human_size(written)}: {written / raw:.0%}."
        )
        yield Finding("note", "compression", text)
    for cast, count in itertools.islice(operation.casts.items(), _EXAMPLES):
        yield Finding("note", "cast", f"The load cast {counted(count, 'item')} from {cast}.")


def _stands_out(figure: float, usual: float, noticeable: float) -> bool:
    return figure > _FACTOR * usual and figure - usual > noticeable


def _named(ranks: Iterable[Rank]) -> str:
    return _spans_named(consecutive(sorted(rank.rank for rank in ranks)))


def _spans_named(spans: list[range]) -> str:
    """Returns text such as "Rank 3", or "Ranks 0-7, 9, 12 and 40 more"."""
    sizes = list(map(len, spans))
    more = f" and {sum(sizes[5:]):,} more" if sizes[5:] else ""
    return f"Rank{'s' * (sum(sizes) > 1)} {', '.join(map(span, spans[:5]))}{more}"


class Table(NamedTuple):
    """Cells that are ready for the terminal or the page."""

    headers: list[str]
    rows: list[list[str]]
    figures: set[str]  # the headers of the columns that align right


def key_figures(operation: OperationSummary) -> dict[str, str]:
    figures = {"time": human_time(operation.seconds)}
    if operation.step is not None:
        figures = {"step": str(operation.step), **figures}
    if operation.base is not None:
        figures["delta of"] = operation.base
    if operation.base_bytes:
        figures["read from its base"] = human_size(operation.base_bytes)
    if operation.blocked_seconds is not None:
        figures["training blocked"] = human_time(operation.blocked_seconds)
    if slowest := operation.slowest:
        figures["slowest"] = f"rank {slowest.rank}"
        figures["its longest phase"] = f"{slowest.phase}, {human_time(slowest.phase_seconds)}"
    figures |= _amounts(operation.operation, operation)
    return figures | {"retries": f"{operation.retries:,}"}


def concerns(operation: OperationSummary) -> str:
    """Names the kinds of problems and warnings that the outcome does not tell already."""
    kinds = (finding.kind for finding in operation.findings if finding.level != "note")
    return ", ".join(kind for kind in dict.fromkeys(kinds) if kind != operation.outcome)


def rank_table(operation: OperationSummary) -> Table:
    """Lists all ranks if they are few, or else those that failed and then the slowest."""
    assert operation.detail
    ranks, kind = operation.detail.ranks, operation.operation
    if len(ranks) > _MOST_RANKS:
        ranks = sorted(ranks, key=lambda rank: rank.gravity, reverse=True)[:_MOST_RANKS]
    amounts = list(_amounts(kind, operation))
    headers = ["rank", "host", "outcome", "time", *amounts]
    rows = []
    for rank in ranks:
        time = "" if rank.outcome == UNFINISHED else human_time(rank.seconds)
        rows.append([str(rank.rank), rank.host, rank.outcome, time, *_amounts(kind, rank).values()])
        if kind != "save":
            rows[-1].append(_sources(rank))
    if kind != "save":
        headers.append("from whom, and why")
    return Table(headers, rows, {"rank", "time", *amounts})


def _amounts(kind: str, totals: OperationSummary | Rank) -> dict[str, str]:
    if kind == "save":
        sizes = {"raw": totals.raw_bytes, "written": totals.written_bytes}
    else:
        sizes = {
            "needed": totals.needed_bytes,
            "fetched": totals.fetched_bytes,
            "foreign": totals.foreign_bytes,
            "from peers": totals.peer_bytes,
        }
    return {name: human_size(size) for name, size in sizes.items()}


def _sources(rank: Rank) -> str:
    shown = [_source(source) for source in rank.sources[:_MOST_SOURCES]]
    more = rank.source_count - len(shown)
    return "; ".join([*shown, f"{more:,} more"] if more else shown)


def _source(source: WriterReads) -> str:
    writer = "unknown" if source.writer_rank is None else f"rank {source.writer_rank}"
    size = human_size(source.fetched_bytes + source.reasons.get("from peer", 0))
    return f"{writer}: {size}" + (f" ({', '.join(source.reasons)})" if source.reasons else "")
