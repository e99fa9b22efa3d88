"""Lays out the page's charts. However many ranks there are, a chart has at most 64 rows."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dcp_ext.tools.audit.history import OTHER_GROUP
from dcp_ext.tools.audit.summary import UNFINISHED, Cell, Detail, Group, OperationSummary, Rank
from dcp_ext.tools.text import human_size, human_time

_HEAT_MAP_SIDE = 320
_TIMELINE_WIDTH = 510
_WIDE_TIMELINE_WIDTH = 940
_LABELLED_CELLS_ACROSS = 6
_MOST_MARKED = 32  # A few small, pale cells would be overlooked.
_MOST_TICKS = 8
_MOST_GROUPS = 7
_MOST_BARS = 100
_BARS_WIDTH, _BARS_HEIGHT = 240, 120
_LOAD_PHASES = ("metadata", "plan", "check", "exchange", "read")
_PHASES = ("prepare", *_LOAD_PHASES, "apply", "write", "copy", "wait", "commit")

_READS = {"own": "own file", "foreign": "another rank's file", "peer": "received from a peer"}


@dataclass(frozen=True)
class Rectangle:
    """One cell, bar or segment of a chart."""

    x: float
    y: float
    width: float
    height: float
    style: str  # a CSS class, never text from the log
    tooltip: str
    opacity: float = 1.0
    label: str = ""


@dataclass(frozen=True)
class Chart:
    """The shapes of one chart, in pixels."""

    width: float
    height: float
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    boxes: list[Rectangle] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)  # from label to style


def heat_map(detail: Detail, world_size: int) -> Chart | None:
    """Charts how much each rank has read from each rank's files. None if nothing was read."""
    per_cell, cells = detail.ranks_per_cell, [cell for cell in detail.cells if any(_sizes(cell))]
    if not cells:
        return None
    rows = math.ceil(world_size / per_cell)
    columns = max(cell.writer for cell in cells) // per_cell + 1
    width, height = _HEAT_MAP_SIDE / columns, min(_HEAT_MAP_SIDE / rows, 80)
    x_ticks, y_ticks = _rank_ticks(columns, per_cell, width), _rank_ticks(rows, per_cell, height)
    chart = Chart(_HEAT_MAP_SIDE, rows * height, x_ticks, y_ticks)
    largest = max(max(_sizes(cell)) for cell in cells)
    marks_foreign = height < 12 and sum(cell.foreign_bytes > 0 for cell in cells) <= _MOST_MARKED
    for cell in cells:
        sizes = {style: size for style, size in zip(_READS, _sizes(cell), strict=True) if size}
        # One rank's foreign read must show among the own reads of the others in its cell.
        style = "foreign" if "foreign" in sizes else next(iter(sizes))
        where = f"{_ranks(cell.reader, per_cell)} from {_ranks(cell.writer, per_cell)}"
        amounts = ", ".join(f"{human_size(size)} {_READS[each]}" for each, size in sizes.items())
        chart.legend[_READS[style]] = style
        x, y = cell.writer // per_cell * width, cell.reader // per_cell * height
        opacity = 0.35 + 0.65 * math.sqrt(sizes[style] / largest)
        label = human_size(sizes[style]) if max(rows, columns) <= _LABELLED_CELLS_ACROSS else ""
        classes = f"{style} marked" if marks_foreign and cell.foreign_bytes else style
        tooltip = f"{where}: {amounts}"
        chart.boxes.append(Rectangle(x, y, width, height, classes, tooltip, opacity, label))
    return chart


def timeline(detail: Detail, world_size: int, *, wide: bool) -> Chart | None:
    """Charts each rank's phases. Where ranks share a row, it shows the gravest of them."""
    longest, per_row = max(rank.seconds for rank in detail.ranks), detail.ranks_per_cell
    if longest < 1e-6:
        return None
    rows = math.ceil(world_size / per_row)
    full_width = _WIDE_TIMELINE_WIDTH if wide else _TIMELINE_WIDTH
    pitch, scale = min(_HEAT_MAP_SIDE / rows, 40 if wide else 80), full_width / longest
    time_ticks = [(seconds * scale, human_time(seconds)) for seconds in _round_steps(longest)]
    chart = Chart(
        full_width, rows * pitch, [(0, "0"), *time_ticks], _rank_ticks(rows, per_row, pitch)
    )
    for row, alike in itertools.groupby(detail.ranks, lambda rank: rank.rank // per_row):
        rank = max(alike, key=lambda rank: rank.gravity)
        x, y, height = 0.0, (row + 0.12) * pitch, 0.76 * pitch
        for name, style, seconds in _segments(rank, longest):
            took = "" if style == UNFINISHED else f" {human_time(seconds)}"
            width = min(seconds * scale, full_width - x)
            label = name if height >= 14 and width > 7 * len(name) + 8 else ""
            tooltip = f"rank {rank.rank} on {rank.host}: {name}{took}"
            chart.boxes.append(Rectangle(x, y, width, height, style, tooltip, label=label))
            chart.legend[name] = style
            x += width
    return chart


def over_the_run(operations: list[OperationSummary]) -> dict[str, Chart]:
    """Charts `Checkpointer`'s committed saves, by title. Past 100, a bar is the highest of some."""
    saves = [each for each in operations if each.step is not None and each.outcome == "committed"]
    if len(saves) < 2:
        return {}
    return {
        "Size": _bars([(each.step, each.written_bytes) for each in saves], human_size, "write"),
        "Duration": _bars([(each.step, each.seconds) for each in saves], human_time, "commit"),
        "Training blocked": _bars(
            [(each.step, each.blocked_seconds or 0) for each in saves], human_time, "foreign"
        ),
    }


def _bars(points: list[tuple[int | None, float]], show: Callable[[Any], str], style: str) -> Chart:
    per_bar = math.ceil(len(points) / _MOST_BARS)
    bars = [
        max(points[at : at + per_bar], key=lambda point: point[1])
        for at in range(0, len(points), per_bar)
    ]
    highest, pitch = max(value for _, value in bars), _BARS_WIDTH / len(bars)
    ticks = [
        ((at + 0.5) * pitch, str(bars[at][0])) for at in sorted({0, len(bars) // 2, len(bars) - 1})
    ]
    chart = Chart(_BARS_WIDTH, _BARS_HEIGHT, ticks, [(0, show(highest)), (_BARS_HEIGHT, "0")])
    for at, (step, value) in enumerate(bars):
        height = _BARS_HEIGHT * value / (highest or 1)
        place = (at + 0.1) * pitch, _BARS_HEIGHT - height, 0.8 * pitch, height
        chart.boxes.append(Rectangle(*place, style, f"step {step}: {show(value)}"))
    return chart


def largest_groups(detail: Detail) -> list[Group]:
    """Returns the groups that are large enough to draw, and then the others as one."""
    total = sum(group.raw_bytes for group in detail.groups)
    named = (group for group in detail.groups if group.name != OTHER_GROUP)
    shown = [group for group in named if group.raw_bytes > total / 500][:_MOST_GROUPS]
    rest = [group for group in detail.groups if group not in shown]
    sums = map(sum, zip(*((g.items, g.raw_bytes, g.stored_bytes) for g in rest), strict=True))
    return [*shown, Group(OTHER_GROUP, *sums)] if rest else shown


def _sizes(cell: Cell) -> tuple[int, int, int]:
    return cell.own_bytes, cell.foreign_bytes, cell.from_peer_bytes


def _segments(rank: Rank, longest: float) -> Iterator[tuple[str, str, float]]:
    """Yields the name, the style and the seconds of each part of a rank's row."""
    for name, seconds in rank.phases.items():
        yield name, name if name in _PHASES else "unknown", seconds
    if rank.outcome == UNFINISHED:
        yield "no end logged", UNFINISHED, longest
    elif rank.outcome in ("failed", "abandoned"):
        yield rank.outcome, rank.outcome, max(0, rank.seconds - sum(rank.phases.values()))


def _ranks(first: int, count: int) -> str:
    return f"rank {first}" if count == 1 else f"ranks {first}-{first + count - 1}"


def _rank_ticks(cells: int, per_cell: int, pitch: float) -> list[tuple[float, str]]:
    step = 2 ** max(0, math.ceil(math.log2(cells / _MOST_TICKS)))
    return [((cell + 0.5) * pitch, str(cell * per_cell)) for cell in range(0, cells, step)]


def _round_steps(limit: float) -> list[float]:
    """Returns up to six round numbers of seconds for an axis that ends at `limit`."""
    unit = 60 if limit >= 600 else 1  # Long times are shown in minutes.
    magnitude = unit * 10.0 ** math.floor(math.log10(limit / unit / 6))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if limit / magnitude / factor < 7)
    return [step * number for number in range(1, int(limit / step) + 1)]
