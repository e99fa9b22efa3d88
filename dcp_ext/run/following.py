"""Waits for a run's new steps and loads them, beside the job that saves and removes them."""

import math
import time
from collections.abc import Callable

from dcp_ext.errors import CorruptCheckpointError, warn
from dcp_ext.run.job import Job, finished
from dcp_ext.run.loading import OpenStep, Sizes
from dcp_ext.run.restoring import Restored, Restoring
from dcp_ext.run.scan import Run

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 5.0


class Follower:
    def __init__(self, job: Job, load: Callable[[OpenStep], Sizes], timeout: float | None) -> None:
        self._job, self._load = job, load
        self._timeout = math.inf if timeout is None else timeout
        self._seen, self._seen_id = -1, ""  # the newest step that was loaded or found damaged
        self._yielded: int | None = None
        self._damage: CorruptCheckpointError | None = None  # while the state holds no whole step
        self.begin_waiting()

    def begin_waiting(self) -> None:
        self._since = time.monotonic()

    def look(self) -> Restored | float | None:
        """The step that it has loaded, or else the seconds to pause, or None at the end."""
        job = self._job
        is_over, run = job.lead(self._survey, alone=job.has_one_root)
        newest = max(finished(run), key=lambda folder: folder.step, default=None)
        if newest and newest.step > (floor := self._floor(run)):
            self._seen, self._seen_id, restored = newest.step, newest.id, None
            try:
                # It tries until the state holds a whole step, however often that expires meanwhile.
                restored, self._damage = Restoring(job, self._load, is_patient=True).run(None), None
            except CorruptCheckpointError as error:
                self._damage = error
                warn(f"The state may be partly loaded until the next step comes. {error}")
            # Damage may have taken the state back, past the step that the caller believes it holds.
            if restored and (restored.step > floor or restored.step != self._yielded):
                self._yielded = restored.step
                record = restored.run.committed(restored.step)
                if record and record.step >= newest.step:
                    self._seen, self._seen_id = record.step, record.id
                return restored
        if is_over and self._damage:
            raise self._damage
        waited = time.monotonic() - self._since
        pause = min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE, max(0, self._timeout - waited))
        return None if is_over else float(pause)

    def _survey(self) -> tuple[bool, Run]:
        job = self._job
        is_over = job.leaders.team.decide(lambda: time.monotonic() - self._since >= self._timeout)
        return is_over, job.survey_to_read(lambda run: run.next_to_examine(run.steps(), 1))

    def _floor(self, run: Run) -> int:
        """Later steps are new. After a rollback, those include numbers that have come before."""
        return min(
            [self._seen, *(each.step for each in run.rollbacks if self._seen_id in each.set_aside)]
        )
