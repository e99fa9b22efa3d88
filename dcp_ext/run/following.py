"""Waits for a run's new steps and loads them, beside the job that saves and removes them."""

import math
import time
from collections.abc import Callable

from dcp_ext.errors import CorruptCheckpointError, warn
from dcp_ext.run.history import finished
from dcp_ext.run.job import Job
from dcp_ext.run.loading import OpenStep, Sizes
from dcp_ext.run.restoring import Restored, Restoring
from dcp_ext.run.run_files import SaveRef, Timeline
from dcp_ext.run.scan import Folder, Run

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 5.0


class Follower:
    def __init__(self, job: Job, load: Callable[[OpenStep], Sizes], timeout: float | None) -> None:
        self._job, self._load = job, load
        self._timeout = math.inf if timeout is None else timeout
        self._seen: SaveRef | None = None  # the newest save that was loaded or found damaged
        self._yielded: str | None = None  # the id of the save that the caller believes it holds
        self._timeline: Timeline | None = None  # of that save
        self._damage: CorruptCheckpointError | None = None  # while the state holds no whole step
        self.begin_waiting()

    def begin_waiting(self) -> None:
        self._since = time.monotonic()

    def look(self) -> Restored | float | None:
        """The step that it has loaded, or else the seconds to pause, or None at the end."""
        job = self._job
        is_over, run = job.lead(self._survey, alone=job.has_one_root)
        run.check_is_one(f"Following {job.tiers.root.url!r}", self._timeline)
        newest = max(finished(run), key=lambda folder: folder.step, default=None)
        if newest and self._is_new(newest, run):
            self._seen, restored = _save_in(newest, run), None
            try:
                # It tries until the state holds a whole step, however often that expires meanwhile.
                restored, self._damage = Restoring(job, self._load, is_patient=True).run(None), None
            except CorruptCheckpointError as error:
                self._damage = error
                warn(f"The state may be partly loaded until the next step comes. {error}")
            if restored and (record := restored.run.committed(restored.step)):
                if record.step >= newest.step or restored.run.has_abandoned(self._seen):
                    self._seen = record.save
                # Damage may have taken the state back, past the step that the caller holds.
                if record.id != self._yielded:
                    self._yielded, self._timeline = record.id, record.timeline
                    return restored
        if is_over and self._damage:
            raise self._damage
        waited = time.monotonic() - self._since
        pause = min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE, max(0, self._timeout - waited))
        return None if is_over else float(pause)

    def _survey(self) -> tuple[bool, Run]:
        job = self._job
        is_over = job.leaders.group.broadcast(
            lambda: time.monotonic() - self._since >= self._timeout
        )
        return is_over, job.survey_to_read(lambda run: run.next_to_examine(run.steps(), 1))

    def _is_new(self, newest: Folder, run: Run) -> bool:
        """After a rollback, a step with a number that has come before is new too."""
        return not self._seen or newest.step > self._seen.step or run.has_abandoned(self._seen)


def _save_in(folder: Folder, run: Run) -> SaveRef:
    """A save that is too damaged to tell is taken to be on the run's timeline."""
    timeline = run.timeline() or Timeline()
    return folder.save or SaveRef(folder.step, folder.id, timeline.id)
