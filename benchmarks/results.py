"""What the contenders cost, as a table and as a chart."""

import html
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from rich.table import Table

from benchmarks.measure import Cost, with_spread

_STEPS = ("save", "load")


@dataclass
class Result:
    name: str
    is_stock: bool
    compresses: bool
    saves: list[Cost] = field(default_factory=list)
    loads: list[Cost] = field(default_factory=list)
    stored_bytes: int = 0
    foreign_bytes: int = 0

    def costs(self, step: str) -> list[Cost]:
        return self.saves if step == "save" else self.loads

    def seconds(self, step: str) -> tuple[float, float, float]:
        """The fastest round, the median and the slowest."""
        times = [cost.seconds for cost in self.costs(step)]
        return min(times), statistics.median(times), max(times)


class RunningTable:
    """Prints each row as soon as it is known, so that a run which is cut short loses no other."""

    def __init__(self, names: Sequence[str], columns: dict[str, int]) -> None:
        """`columns` has each heading and its width."""
        self._name_width = max(map(len, names), default=0)
        self._columns, self._is_empty = columns, True

    def add(self, name: str, *cells: str) -> None:
        if self._is_empty:  # Not earlier, or libraries' logs would come between the two.
            self._print("", *self._columns)
        self._is_empty = False
        self._print(name, *cells)

    def _print(self, name: str, *cells: str) -> None:
        padded = map(str.rjust, cells, self._columns.values())
        print(name.ljust(self._name_width), *padded, sep="  ", flush=True)


def timing_columns(step: str) -> dict[str, int]:
    """The columns that `timing_cells` fills."""
    return {f"{step} s": 22, f"{step} GB/s": len(step) + 5}


def timing_cells(seconds: Sequence[float], size: int) -> tuple[str, str]:
    return with_spread(seconds, 3), f"{size / statistics.median(seconds) / 1e9:.2f}"


def machine(device: torch.device) -> str:
    """What the figures were measured on."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"


def table_of(results: list[Result], size: int) -> Table:
    table = Table(box=None, caption="speed-up: over the fastest stock row of the same compression")
    table.add_column("")
    for step in _STEPS:
        for heading in (f"{step} s", "spread", "GB/s", "speed-up", "peak MiB"):
            table.add_column(heading, justify="right")
    table.add_column("size", justify="right")
    table.add_column("foreign MB", justify="right")
    for result in results:
        stock = [each for each in results if each.is_stock and each.compresses == result.compresses]
        cells = []
        for step in _STEPS:
            fastest, median, slowest = result.seconds(step)
            best = min((each.seconds(step)[1] for each in stock), default=None)
            cells += [
                f"{median:.3f}",
                f"{fastest:.3f}-{slowest:.3f}",
                f"{size / median / 1e9:.2f}",
                f"{best / median:.2f}x" if best else "",
                f"{max(cost.extra_memory for cost in result.costs(step)) >> 20}",
            ]
        cells += [f"{result.stored_bytes / size:.4f}", f"{result.foreign_bytes / 1e6:.2f}"]
        table.add_row(result.name, *cells)
    return table


def chart_of(results: list[Result], size: int) -> str:
    """An SVG with a bar for each median rate, and a line from the slowest round to the fastest."""
    left, panel, row = 230, 330, 24
    top = max(size / result.seconds(step)[0] for result in results for step in _STEPS)
    scale = (panel - 60) / top
    shapes = []
    for column, step in enumerate(_STEPS):
        x = left + column * panel
        shapes.append(f'<text x="{x}" y="22" font-weight="bold">{step}, GB/s</text>')
        for number, result in enumerate(results):
            y = 36 + number * row
            high, median, low = (size / seconds for seconds in result.seconds(step))
            colour = "#1f6feb" if result.name.startswith("dcp_ext") else "#9aa4af"
            shapes += [
                f'<text x="10" y="{y + 13}">{html.escape(result.name)}</text>' * (not column),
                f'<rect x="{x}" y="{y}" width="{median * scale:.1f}" height="16" fill="{colour}"/>',
                f'<path d="M{x + low * scale:.1f} {y + 8}H{x + high * scale:.1f}" stroke="#222"/>',
                f'<text x="{x + high * scale + 6:.1f}" y="{y + 13}">{median / 1e9:.2f}</text>',
            ]
    width, height = left + 2 * panel, 44 + len(results) * row
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(filter(None, shapes))
        + "\n</svg>\n"
    )
