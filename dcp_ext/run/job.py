"""What a job's saves and restores share: its ranks, and where it stands in its run."""

import functools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

from dcp_ext.distributed.collective import RankGroup
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT
from dcp_ext.distributed.private_group import PrivateRankGroup
from dcp_ext.drop_in.options import Options
from dcp_ext.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnfinishedCheckpointError,
    some_of,
    warn,
)
from dcp_ext.planning.plans import PlanCache
from dcp_ext.run.leaders import DirectoryLeaders, Survey, Tiers, Wanted
from dcp_ext.run.run_files import Rollback, StepRecord, Timeline
from dcp_ext.run.scan import Folder, Run, finished, merged

_Own = TypeVar("_Own")
_Combined = TypeVar("_Combined")
_Shared = TypeVar("_Shared")
# What rank 0 tells of work that it has done alone: the result, what it has seen, and its warnings.
_News: TypeAlias = tuple[_Shared, StorageError | None, Run, list[str]]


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


class Job:
    """One rank's view of a run, kept from one call of its `Checkpointer` to the next."""

    def __init__(self, tiers: Tiers, options: Options, group: PrivateRankGroup) -> None:
        self.tiers, self.options, self.group = tiers, options, group
        self.timeout: float = options.given.get("timeout", DEFAULT_TIMEOUT)
        self.leaders = DirectoryLeaders(self.group, tiers)
        self.history = History(tiers.root.url)
        self.on_other_nodes = Run()  # for a rank that looks at the run alone
        self.warned_of: set[int] = set()  # steps that retention cannot remove
        self.mirror_outage: StorageError | None = None
        self.has_one_root = False  # as far as the ranks could tell when this call began
        self.plan_cache = PlanCache(generations=1)
        self._warnings: list[str] = []
        self._leaders_connection = 0

    def begin_call(
        self,
        call: int,
        arrive: Callable[[], tuple[str, _Own]],
        combine: Callable[[list[_Own]], _Shared],
        *,
        is_save: bool,
    ) -> _Shared:
        def with_root() -> tuple[str, tuple[_Own, object]]:
            description, own = arrive()
            root = None if is_save or not self.tiers.root.is_local else self.tiers.root.open()
            return description, (own, root and root.identity(""))

        def combined(all_: list[tuple[_Own, object]]) -> tuple[_Shared, bool, History]:
            owns, roots = zip(*all_, strict=True)
            return combine(list(owns)), len(set(roots)) == 1, self.history

        # Only the leaders follow the history, and after an interrupt the ranks may know different
        # things. So all go by rank 0's, and elect their leaders again.
        group = self.leaders.group = self.group
        shared, self.has_one_root, self.history = group.begin_call(call, with_root, combined)
        if self._leaders_connection != group.connections:
            self.leaders = DirectoryLeaders(group, self.tiers)
            self.plan_cache = PlanCache(generations=1)
            self._leaders_connection = group.connections
        return shared

    def lead(self, work: Callable[[], _Shared], *, alone: bool) -> _Shared:
        """Runs the leaders' `work` on all ranks, or on rank 0 `alone`, which tells the rest."""
        if not alone or self.group.size == 1:
            return work()
        if self.group.rank:
            self.leaders.stand_down()
        return self._heard(self.group.broadcast(lambda: self._work_alone(work)))

    def gather_and_lead(
        self,
        step: Callable[[], _Own],
        combine: Callable[[list[_Own]], _Combined],
        work: Callable[[_Combined], _Shared],
        *,
        alone: bool,
    ) -> _Shared:
        """A `gather`, and then `lead` with its result. Rank 0 `alone` answers both at once."""
        if not alone or self.group.size == 1:
            return work(self.group.gather(step, combine))

        def combine_and_work(results: list[_Own]) -> _News[_Shared]:
            return self._work_alone(functools.partial(work, combine(results)))

        return self._heard(self.group.gather(step, combine_and_work))

    def _work_alone(self, work: Callable[[], _Shared]) -> _News[_Shared]:
        self.leaders.group, self._warnings = RankGroup(None), []
        try:
            return work(), self.mirror_outage, self.on_other_nodes, self._warnings
        finally:
            self.leaders.group = self.group

    def _heard(self, news: _News[_Shared]) -> _Shared:
        result, self.mirror_outage, self.on_other_nodes, warnings = news
        for message in warnings if self.group.rank else ():
            warn(message)
        return result

    def warn(self, message: str) -> None:
        """Warns on every rank, even from work that rank 0 does alone."""
        if self.leaders.group is not self.group:
            self._warnings.append(message)
        warn(message)

    def close(self) -> None:
        self.plan_cache = PlanCache(generations=1)
        self.group.close()

    def survey_to_read(self, wanted: Wanted) -> Run:
        survey = self.leaders.survey_to_read(wanted, self.on_other_nodes)
        self.check_mirror()
        return self._noted(survey)

    def check_mirror(self) -> None:
        """Raises the mirror's failure, unless it is a late one, without which training goes on."""
        self.mirror_outage = self.leaders.mirror_failure()
        if self.mirror_outage and not self.tiers.is_mirror_late:
            raise self.mirror_outage

    def warn_of_outage(self) -> None:
        if self.mirror_outage:
            warn(f"The mirror cannot be reached, so only the root was used. {self.mirror_outage}")

    def survey_to_write(self, step: int, wanted: Wanted) -> Run:
        survey = self.leaders.survey_to_write(step, wanted, self.on_other_nodes)
        return self._noted(survey, is_save=True)

    def pin(self, step: int) -> None:
        """Pins `step`.

        It writes the pin and then looks for a removal marker. A remover does the reverse, so one of
        them notices.
        """
        run = self.survey_to_read(
            lambda run: [step] if step in run.all_numbers() else run.unexamined
        )
        if not (record := run.committed(step)):
            raise self.history.absence(step, run)
        self.leaders.pin(record.save)
        self.check_mirror()
        self.warn_of_outage()
        found = self.survey_to_read(lambda _: [step]).having("committed")
        if not any(folder.id == record.id and not folder.is_being_removed for folder in found):
            self.leaders.unpin(step)
            raise CheckpointNotFoundError(f"Step {step} has expired before it could be pinned.")

    def unpin(self, step: int) -> None:
        self.survey_to_read(lambda _: ())
        self.leaders.unpin(step)
        self.check_mirror()
        self.warn_of_outage()

    def forget(self, steps: Collection[int]) -> None:
        left = (folder for folder in self.on_other_nodes.folders if folder.step not in steps)
        self.on_other_nodes = replace(self.on_other_nodes, folders=tuple(left))

    def _check_mirror_is_own(self, run: Run, *, is_save: bool) -> None:
        is_empty = not any(f.tier == "root" and f.status != "unfinished" for f in run.folders)
        if not (is_empty and (newest := run.latest())):
            return
        is_known = self.history.knows_mirror
        if notice := self.leaders.group.broadcast(
            lambda: None if is_known else self.tiers.check_mirror_is_own(newest)
        ):
            if is_save:  # Retention would remove the other root's steps from the mirror.
                raise CheckpointError(
                    f"{notice} To go on with that run, call restore() first. Give a new run a new "
                    "mirror."
                )
            self.warn(f"{notice} That run goes on in {self.tiers.root.url!r}.")
        self.history.knows_mirror = True

    def _noted(self, survey: Survey, *, is_save: bool = False) -> Run:
        self._check_mirror_is_own(survey.run, is_save=is_save)
        as_before = survey.uneven & survey.run.unexamined
        kept = (folder for folder in self.on_other_nodes.folders if folder.step in as_before)
        self.on_other_nodes = Run((*kept, *survey.elsewhere), survey.run.rollbacks)
        return survey.run
