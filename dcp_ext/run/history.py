"""Where a job stands in its run: which step it may save, and which it should restore."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from dcp_ext.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnfinishedCheckpointError,
    some_of,
)
from dcp_ext.run.run_files import Rollback, StepRecord, Timeline
from dcp_ext.run.scan import Folder, Run, merged


@dataclass
class History:
    """What a job has restored and saved. It is the same on all ranks."""

    url: str
    head: StepRecord | None = None  # the save that the job restored or made last
    # Whether the next save rolls back to `head`. Until then, a restore may be just to have a look.
    rolls_back: bool = False
    is_diverged: bool = False  # The job's last save had weights that were not finite.
    knows_mirror: bool = False  # to be this run's, though the root is empty
    own: set[str] = field(default_factory=set)  # saves that this job restored or made

    def note_restored(self, step: int, run: Run, *, may_have_later_steps: bool) -> None:
        """Notes a restore. `may_have_later_steps` is about places that the job has not seen."""
        self.head = run.committed(step)
        self.rolls_back = may_have_later_steps or any(f.step > step for f in finished(run))
        self.own |= {folder.id for folder in finished(run) if folder.step == step}

    def timeline(self, run: Run) -> Timeline | None:
        """Returns the timeline that the job saves on. None if the run has not begun."""
        if self.head and not run.rollbacks:
            return self.head.timeline  # The root may be empty, and the mirror late.
        return run.timeline()

    def latest(self, run: Run) -> StepRecord | None:
        """Returns the run's newest save, even if only a late mirror has it."""
        known = filter(None, (run.latest(), self.head))
        return max(known, key=lambda each: each.step, default=None)

    def earlier_save(self, step: int, run: Run) -> StepRecord | None:
        """Returns the save that a new one of `step` replaces, even if only a late mirror has it."""
        return run.committed(step) or (self.head if self.head and self.head.step == step else None)

    def rollback(self, run: Run) -> Rollback:
        """Starts a new timeline at `head`. Every later step of `run` must have been examined."""
        timeline = self.timeline(run)
        assert self.head
        assert timeline
        step = self.head.step
        later = [folder for folder in finished(run) if folder.step > step]
        bases = {base for f in later if f.record for base in f.record.bases if base <= step}
        return replace(
            Rollback.starting(timeline.forked_at(step), time.time()),
            set_aside=tuple(sorted({folder.id for folder in later if not folder.save})),
            bases=tuple(sorted(bases)),
        )

    def check_not_abandoned(self, record: StepRecord | None, run: Run) -> None:
        """Raises if the job's `record` is of another run, or another job has abandoned it."""
        run.check_is_one(repr(self.url), record.timeline if record else None)
        if record and run.has_abandoned(record.save):
            raise CheckpointExistsError(
                f"Another job has rolled {self.url!r} back, and so has abandoned this job's step "
                f"{record.step}. Call restore() to go on with that job's steps."
            )

    def check_may_save(self, step: int, run: Run, rollback: Rollback | None = None) -> None:
        """Raises if a folder is in the way of saving `step`, once `rollback` has happened."""
        self.check_not_abandoned(self.head, run)
        if rollback:
            run = merged([run, Run(rollbacks=(rollback,))])
        for folder in run.having("unrecognised"):
            if folder.error and folder.step >= step:
                raise folder.error
            if folder.step == step:
                raise CheckpointExistsError(
                    f"Cannot save step {step}: {self._stranger(folder)}. Move it away."
                )
        in_the_way = {
            folder.step
            for folder in finished(run)
            if folder.step > step or (folder.step == step and folder.id not in self.own)
        }
        if in_the_way:
            raise CheckpointExistsError(
                f"Cannot save step {step}: {self.url!r} already has the steps "
                f"{some_of(sorted(in_the_way))}. Call restore() first to continue that run, "
                "restore(state, step=...) to roll it back, or give a new run another root."
            )

    def newest(self, run: Run, damaged: Collection[int]) -> int | None:
        """Returns the step to try next. Without any damage, None means that the run is new."""
        step = max({folder.step for folder in finished(run)} - {*damaged}, default=None)
        if step is not None or not damaged:
            self._check_recognised(run, since=step or 0)
        if step is None and not damaged and (aside := run.having("set aside")):
            raise CheckpointNotFoundError(
                f"{self.url!r} has only steps that were set aside: "
                f"{some_of([folder.name for folder in aside])}. To start afresh, use another root."
            )
        return step

    def _check_recognised(self, run: Run, since: int) -> None:
        """Raises if another program's folder has a step from `since` on. Older ones do no harm."""
        if strangers := [f for f in run.having("unrecognised") if f.step >= since]:
            raise strangers[-1].error or CheckpointError(
                f"Cannot tell where to resume: {self._stranger(strangers[-1])}. Load it by its "
                "own path with dcp.load or load_full and save a later step, or move it away."
            )

    def absence(self, step: int, run: Run) -> CheckpointError:
        """Returns the error that says why `step` is not among the committed ones."""
        of_step = {folder.status: folder for folder in run.folders if folder.step == step}
        where = f"Step {step} of {self.url!r}"
        if error := next((f.error for f in run.folders if f.step == step and f.error), None):
            return error
        if folder := of_step.get("damaged"):
            return CorruptCheckpointError(folder.problem)
        if folder := of_step.get("unrecognised"):
            return CheckpointNotFoundError(f"Cannot use step {step}: {self._stranger(folder)}.")
        if folder := of_step.get("set aside"):
            return CheckpointNotFoundError(
                f"{where} was set aside by a rollback. dcp.load still reads it, in {folder.name!r}."
            )
        if "unfinished" in of_step:
            return UnfinishedCheckpointError(f"{where} has not finished saving.")
        latest = some_of(run.steps()[::-1])
        return CheckpointNotFoundError(f"{where} does not exist. It has {latest or 'no steps'}.")

    def _stranger(self, folder: Folder) -> str:
        where = "the mirror" if folder.tier == "mirror" else repr(self.url)
        return f"{folder.name!r} in {where} is not Checkpointer's ({folder.problem})"


def finished(run: Run) -> list[Folder]:
    """Returns the folders whose save has committed, even if it was damaged later."""
    return run.having("committed", "damaged")


def unfinished(run: Run) -> set[int]:
    """Returns the steps whose save has begun, and has committed in no directory."""
    in_doubt = {folder.step for folder in run.folders if folder.error}
    done = {folder.step for folder in finished(run)}
    return {folder.step for folder in run.having("unfinished")} - done - in_doubt
