"""Which steps are deltas, and which steps must stay because a delta needs them.

A delta's base is the step before it, so a chain is a range of steps: a full one and its deltas.
Each record carries the ranges on, so that a save need not look into old folders to learn of them.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from dcp_ext.engine.discovery import read_catalog
from dcp_ext.errors import CheckpointError
from dcp_ext.format import names
from dcp_ext.fs.directory import Directory
from dcp_ext.run.scan import Run


class NextBase(NamedTuple):
    """The step from which the next save is to store its differences."""

    name: str  # of its folder
    steps: tuple[int, ...]  # its own, and then those of its bases


def choose_base(run: Run, root: Directory, step: int, ranks: int, most: int) -> NextBase | None:
    """Chooses the base for saving `step`, in a chain of at `most` deltas. None for a full save."""
    latest = run.latest()
    if not latest or latest.step >= step or latest.world_size != ranks:
        return None
    name = run.name_of(latest, "root")
    with suppress(CheckpointError):
        folder = root.child(name)
        if folder.is_link():
            return None  # The run that it leads into may remove it, and has its bases.
        if any(map(names.is_marker, folder.names())):
            return None  # Another job is saving there, and may yet replace it.
        catalog = read_catalog(folder, names.METADATA)
        sizes = [sum(catalog.file_sizes().values()), *(base.size for base in catalog.bases)]
        if catalog.manifest and len(catalog.bases) < most and sum(sizes[:-1]) < sizes[-1]:
            earlier = (base.step for base in catalog.bases if base.step is not None)
            return NextBase(name, (latest.step, *earlier))
    return None


def chains_with(run: Run, step: int, bases: Collection[int]) -> tuple[tuple[int, int], ...]:
    """Returns the first and the last step of each chain that is left, for the record of `step`."""
    numbers, known = run.all_numbers(), _known(run)
    earlier = {
        first: min(last, step - 1)
        for first, last in known.items()
        if first in numbers and first < step
    }
    return tuple(sorted((earlier | ({min(bases): step} if bases else {})).items()))


def bases_needed(
    run: Run, kept: Collection[int], chains: Iterable[tuple[int, int]] = ()
) -> set[int]:
    """Returns the bases of the `kept` and the set-aside steps. `chains` adds to the records'."""
    held = {base for rollback in run.rollbacks for base in rollback.bases}
    for record in run.records("set aside"):
        # A rollback lists only the bases of what it saw, which may be less than a mirror has.
        if (last := run.last_step_of(record.timeline.id)) < record.step:
            held.update(base for base in record.bases if base <= last)
    ends = sorted({*kept, *held})
    numbers = sorted(run.all_numbers())
    for first, last in (*_known(run).items(), *chains):
        in_chain = ends[bisect_right(ends, first) : bisect_right(ends, last)]
        if in_chain:
            held.update(numbers[bisect_left(numbers, first) : bisect_left(numbers, in_chain[-1])])
    return held


def _known(run: Run) -> Mapping[int, int]:
    """Returns the last step of each chain that the records list, by its first."""
    records = run.records("committed", "damaged")
    return dict(sorted(chain for record in records for chain in record.chains))
