"""Figures, progress and users' text, as people read them in a terminal or on a page."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import datetime
from typing import TypeAlias

Advance: TypeAlias = Callable[[int], None]  # moves a bar on by a number of bytes
Progress: TypeAlias = Callable[[int], AbstractContextManager[Advance]]  # opens one for a total


def printable(text: object) -> str:
    """Returns `text` on one line, with control and other invisible characters spelled out."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def human_size(size: float) -> str:
    """Formats bytes in decimal units, to three digits."""
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if abs(size) < 999.5 or unit == "PB":
            break
        size /= 1000
    return f"{size:.3g} {unit}"


def human_time(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1000:.1f} ms"
    return f"{seconds:.3g} s" if seconds < 600 else f"{seconds / 60:,.0f} min"


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def consecutive(numbers: Iterable[int]) -> list[range]:
    """Splits ascending numbers into runs without gaps."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return [range(run[0], run[-1] + 1) for run in runs]


def span(numbers: range) -> str:
    """Returns text such as "3" or "0-7"."""
    return f"{numbers[0]}-{numbers[-1]}" if numbers[1:] else str(numbers[0])
