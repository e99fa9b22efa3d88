"""The tables that the terminal and the page both show."""

from typing import NamedTuple

from dcp_ext.audit.summary import UNFINISHED, OperationSummary, Rank, Source
from dcp_ext.audit.text import human_size, human_time

_MOST_RANKS = 8
_MOST_SOURCES = 2


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]
    figures: set[str]  # the headers of the columns that align right


def key_figures(operation: OperationSummary) -> dict[str, str]:
    figures = {"time": human_time(operation.seconds)}
    if slowest := operation.slowest:
        figures["slowest"] = f"rank {slowest.rank}"
        figures["its longest phase"] = f"{slowest.phase}, {human_time(slowest.phase_seconds)}"
    figures |= _amounts(operation.operation, operation)
    return figures | {"retries": f"{operation.retries:,}"}


def concerns(operation: OperationSummary) -> str:
    kinds = (finding.kind for finding in operation.findings if finding.level != "note")
    return ", ".join(kind for kind in dict.fromkeys(kinds) if kind != operation.outcome)


def rank_table(operation: OperationSummary) -> Table:
    """All ranks if they are few, or else those that failed, then the slowest."""
    assert operation.detail
    ranks, kind = operation.detail.ranks, operation.operation
    if len(ranks) > _MOST_RANKS:
        ranks = sorted(ranks, key=lambda rank: rank.gravity, reverse=True)[:_MOST_RANKS]
    amounts = list(_amounts(kind, operation))
    headers = ["rank", "host", "outcome", "time", *amounts]
    rows = [[str(r.rank), r.host, r.outcome, _time(r), *_amounts(kind, r).values()] for r in ranks]
    if kind != "save":
        headers.append("from whom, and why")
        rows = [[*row, _sources(rank)] for row, rank in zip(rows, ranks, strict=True)]
    return Table(headers, rows, {"rank", "time", *amounts})


def _time(rank: Rank) -> str:
    return "" if rank.outcome == UNFINISHED else human_time(rank.seconds)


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


def _source(source: Source) -> str:
    writer = "unknown" if source.writer_rank is None else f"rank {source.writer_rank}"
    size = human_size(source.fetched_bytes + source.reasons.get("from peer", 0))
    return f"{writer}: {size}" + (f" ({', '.join(source.reasons)})" if source.reasons else "")
