"""Waits for a run's new steps and loads them, beside the job that saves and removes them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dcp_ext.errors import (
    CheckpointError,
    CorruptCheckpointError,
    OverLimitError,
    StorageError,
    warn,
)
from dcp_ext.run.job import Job
from dcp_ext.run.loading import Followed, OpenStep, Sizes, StepLoad
from dcp_ext.run.restoring import MAY_BE_A_RACE, Restored, Restoring
from dcp_ext.run.run_files import SaveRef, Timeline
from dcp_ext.run.scan import Folder, Run, finished

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 5.0


class Update:
    """A step that is ready for a follower's state.

    Attributes:
        step: Its number.
        changed: The dotted keys of the tensors that `apply` changes, the same on all ranks.
    """

    def __init__(self, follower: "Follower", step: int, load: StepLoad) -> None:
        self.step, self.changed = step, sorted(load.changed)
        self._follower = follower
        self._applied: Applied | None = None

    def __repr__(self) -> str:
        return f"<Update to step {self.step}, which changes {len(self.changed)} tensors>"

    def apply(self) -> None:
        """Puts the step into the state. All ranks call it together, and a second call does nothing.

        If it has to read, and the step has expired or is damaged, it loads the newest sound one.
        `step` and `changed` then say what it did.
        """
        if self._applied is None:
            self._applied = self._follower.apply(self)
            self.step, self.changed = self._applied.step, sorted(self._applied.changed)


@dataclass(frozen=True)
class Applied:
    """What an update has left in the state, for `stream_weights` to pass on to an engine."""

    step: int
    save_id: str
    values: Mapping[Any, Any]  # the state, with a state dict in place of each `Stateful`
    changed: set[str]
    to_stream: set[str]  # `changed`, and what the update before had left unstreamed
    unstreamed: set[str]  # those of `to_stream` that no stream has yielded to its end


def applied(update: Update) -> Applied:
    """Applies it, and makes sure that the state holds its step."""
    update.apply()
    result, follower = update._applied, update._follower  # noqa: SLF001
    assert result is not None
    if not follower.holds(result.save_id):
        raise CheckpointError(
            f"The follower no longer holds step {update.step}, because a later update has been "
            "applied. Stream that one."
        )
    return result


class _Pending(NamedTuple):
    """An update that has been neither applied nor superseded."""

    update: Update
    load: StepLoad
    restored: Restored
    started: float


class Follower:
    """`together` runs a call of all ranks under a name, and `note` hears of each applied step."""

    def __init__(
        self,
        job: Job,
        followed: Followed,
        timeout: float | None,
        together: Callable[[str, Callable[[], Any]], Any],
        note: Callable[[Restored, float], None],
    ) -> None:
        self._job, self._followed, self._together, self._note = job, followed, together, note
        self._timeout = math.inf if timeout is None else timeout
        self._since = 0.0  # when it began to wait
        self._seen: SaveRef | None = None  # the newest save that was fetched or found damaged
        self._timeline: Timeline | None = None  # of the last one that was sound
        self._fetched: _Pending | None = None
        self._applied: str | None = None  # the id of the save that the state holds
        self._unstreamed: set[str] = set()  # of the last update that was applied
        self._damage: CorruptCheckpointError | None = None  # while no step is sound

    def updates(self, limit: int) -> Iterator[Update]:
        """Yields each new step. For tensors of under `limit` bytes it fetches a whole one too."""
        self._since = time.monotonic()
        while (found := self._together("follow", lambda: self._look(limit))) is not None:
            if isinstance(found, Update):
                yield found
                self._since = time.monotonic()
            else:
                time.sleep(found)

    def steps(self) -> Iterator[int]:
        for update in self.updates(0):
            before = self._applied
            try:
                update.apply()
            except CorruptCheckpointError as error:
                warn(f"The state may be partly loaded until the next step comes. {error}")
                continue
            if self._applied != before:  # Damage may have led back to the same step.
                yield update.step

    def holds(self, save_id: str) -> bool:
        return save_id == self._applied

    def apply(self, update: Update) -> Applied:
        if not self._fetched or self._fetched.update is not update:
            raise CheckpointError(
                f"The update to step {update.step} has failed, or a later one has superseded it. "
                "Apply each update before you ask for the next."
            )
        (_, load, restored, started), self._fetched, self._applied = self._fetched, None, None
        try:
            restored, load = self._together("update.apply()", lambda: self._apply(restored, load))
        except CorruptCheckpointError as error:
            self._damage = error
            raise
        except StorageError:
            self._seen = None  # If the caller goes on, the step comes again.
            raise
        self._applied = self._note_sound(restored)
        self._note(restored, started)
        changed = {*update.changed, *load.changed}
        to_stream = changed | self._unstreamed
        self._unstreamed = set(to_stream)
        return Applied(
            restored.step, self._applied, load.target, changed, to_stream, self._unstreamed
        )

    def _apply(self, restored: Restored, load: StepLoad) -> tuple[Restored, StepLoad]:
        try:
            return restored._replace(sizes=load.apply()), load
        except OverLimitError:
            raise
        except MAY_BE_A_RACE:
            if not (newest := self._load_newest(StepLoad.run)):
                raise
        newest[1].changed |= load.changed
        return newest

    def _look(self, limit: int) -> Update | float | None:
        """Returns a new update, or else the seconds to pause, or None at the end."""
        job, started = self._job, time.perf_counter()
        is_over, run = job.lead(self._survey, alone=job.has_one_root)
        run.check_is_one(f"Following {job.tiers.root.url!r}", self._timeline)
        newest = max(finished(run), key=lambda folder: folder.step, default=None)
        if newest and self._is_new(newest, run):
            self._seen = _save_in(newest, run)
            if update := self._fetch(limit, started):
                return update
        if is_over and self._damage:
            raise self._damage
        waited = time.monotonic() - self._since
        pause = min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE, max(0, self._timeout - waited))
        return None if is_over else float(pause)

    def _fetch(self, limit: int, started: float) -> Update | None:
        """Fetches the newest sound step, unless the state holds that."""
        if self._fetched:
            self._fetched.load.drop()
            self._fetched = None
        try:
            newest = self._load_newest(lambda load: load.fetch(limit))
        except CorruptCheckpointError as error:
            self._damage = error
            warn(f"The state stays as it is until the next step comes. {error}")
            return None
        if not newest:
            return None
        restored, load = newest
        if self._note_sound(restored) == self._applied:
            load.drop()
            return None
        self._fetched = _Pending(Update(self, restored.step, load), load, restored, started)
        return self._fetched.update

    def _load_newest(self, action: Callable[[StepLoad], Sizes]) -> tuple[Restored, StepLoad] | None:
        """Tries until `action` succeeds on a step, however often those expire meanwhile."""
        latest = deque[StepLoad](maxlen=1)

        def load(step: OpenStep) -> Sizes:
            latest.append(self._followed.load_of(step))
            return action(latest[0])

        restored = Restoring(self._job, load, is_patient=True).run(None)
        return (restored, latest[0]) if restored else None

    def _note_sound(self, restored: Restored) -> str:
        """Returns the id of its save. Damage may have led back from a later one."""
        record = restored.run.committed(restored.step)
        assert record
        if (
            not self._seen
            or record.step >= self._seen.step
            or restored.run.has_abandoned(self._seen)
        ):
            self._seen = record.save
        self._timeline, self._damage = record.timeline, None
        return record.id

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
