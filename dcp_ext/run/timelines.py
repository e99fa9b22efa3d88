"""Which of a run's saves a rollback has abandoned, told from the saves' own records.

A run begins on its first timeline, and each rollback starts a new one from the restored step. A
timeline lists all rollbacks that led to it, so it also abandons saves that no rollback ever saw.
"""

import math
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec

Id = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]

_TIME_DIGITS = 16


class Fork(NamedTuple):
    """One rollback in a timeline's past."""

    id: Id  # of the timeline that begins here; a later one has a greater id
    step: int  # the one that training went back to


@dataclass(frozen=True)
class Timeline:
    """A run's id and its rollbacks. The default is that of a run begun in format version 1."""

    run_id: str = ""
    forks: tuple[Fork, ...] = ()  # the oldest first

    @classmethod
    def of_new_run(cls) -> "Timeline":
        return cls(uuid.uuid4().hex)

    @property
    def id(self) -> str:
        """Its latest fork's id, which is empty for the first timeline."""
        return self.forks[-1].id if self.forks else ""

    def forked_at(self, step: int) -> "Timeline":
        """Returns the timeline that a rollback to `step` starts.

        Its id begins with the time, which orders two rollbacks that knew nothing of each other. It
        is greater than this one's id even if the host's clock is behind.
        """
        now = max(int(time.time() * 1e6), int(self.id[:_TIME_DIGITS] or "0", 16) + 1)
        new_id = f"{now:0{_TIME_DIGITS}x}{uuid.uuid4().hex[_TIME_DIGITS:]}"
        return Timeline(self.run_id, (*self.forks, Fork(new_id, step)))

    def last_step_of(self, timeline_id: str) -> float:
        """Returns the highest step of that timeline which this one does not abandon."""
        if timeline_id >= self.id:
            return math.inf
        ancestors = ["", *(fork.id for fork in self.forks)]
        if timeline_id not in ancestors:
            return -1
        return min(fork.step for fork in self.forks[ancestors.index(timeline_id) :])


def tips(timelines: Iterable[Timeline]) -> list[Timeline]:
    """Returns the timelines without descendants, latest first. They abandon all that others do."""
    found, ancestors = [], set[str]()
    for timeline in sorted(timelines, key=lambda each: each.id, reverse=True):
        if timeline.id not in ancestors:
            found.append(timeline)
            ancestors.update(["", *(fork.id for fork in timeline.forks)])
    return found
