"""The saving of one step: set aside, claim a folder, write, commit, and only then remove."""

import dataclasses
import functools
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torch.distributed.checkpoint.metadata import StorageMeta

from dcp_ext.audit.operation import RunCall
from dcp_ext.distributed.collective import as_our_errors
from dcp_ext.engine.discovery import read_catalog
from dcp_ext.engine.endpoint import new_operation
from dcp_ext.errors import CheckpointError, CheckpointExistsError, StorageError, some_of, warn
from dcp_ext.format.manifest import RunStep
from dcp_ext.format.names import METADATA, is_marker
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import shown
from dcp_ext.planning.results import Results
from dcp_ext.run.job import Job
from dcp_ext.run.late_mirror import LateMirror
from dcp_ext.run.leaders import Names
from dcp_ext.run.loading import Sizes
from dcp_ext.run.retention import Retention, chains_with, non_finite_notice
from dcp_ext.run.run_files import StepRecord, Timeline, step_of
from dcp_ext.run.save_plan import StepPlan
from dcp_ext.run.scan import TIERS, Run, finished, unfinished
from dcp_ext.run.step_folder import RemovalPlan
from dcp_ext.save.base import UnusableBaseError
from dcp_ext.save.base_copy import BaseCopy
from dcp_ext.save.rank_files import SaveAssignment
from dcp_ext.save.rank_save import RankSaveInfo, Role, RunWriter, Save

_COMMITTED_EXAMINED = 3  # Unfinished saves are found on the way down to them.
_LATER = 0.001  # seconds


class _NextBase(NamedTuple):
    """The step from which the next save is to store its differences."""

    name: str  # of its folder
    steps: tuple[int, ...]  # its own, and then those of its bases


class _Begun(NamedTuple):
    """What the leaders tell the ranks, once they have claimed the step's folders."""

    run: Run
    record: StepRecord
    names: Names
    has_mirror: bool  # to write to
    from_zero: bool  # Data files may be numbered from zero.
    overwrite: bool
    base: _NextBase | None
    has_rolled_back: bool
    mirror_failure: StorageError | None


@dataclass(frozen=True)
class Saving:
    """One rank's part in storing a planned step."""

    job: Job
    retention: Retention
    late_mirror: LateMirror | None
    max_deltas: int
    base_copy: BaseCopy | None
    call: RunCall
    plan: StepPlan
    run_writer: RunWriter  # here, or in the background process

    @property
    def step(self) -> int:
        return self.call.step

    def run(self) -> Sizes:
        job, late_mirror = self.job, self.late_mirror
        begun = job.lead(self._begin, alone=self._has_one_directory())
        try:
            if late_mirror:
                late_mirror.before_save(self.step, has_rolled_back=begun.has_rolled_back)
            sizes, record = self._write_delta_or_full(begun)
        except BaseException:
            job.leaders.tidy_alone(begun.names)
            raise
        if late_mirror:  # It must hold its step before retention acts.
            late_mirror.after_save(record, begun.names["root"], begun.run)
            job.lead(lambda: self._remove_expired(begun, record), alone=self._has_one_directory())
        return sizes

    def _has_one_directory(self) -> bool:
        return self.job.leaders.elect() == {0}

    def _begin(self) -> _Begun:
        job, leaders, step = self.job, self.job.leaders, self.step
        before, run = self._make_room()
        record, base = leaders.group.broadcast(lambda: self._record_and_base(before or run, run))
        # A delta may need an earlier save of the step, so that is not overwritten.
        is_careful = bool(self.max_deltas) or any(step in each.bases for each in run.rollbacks)
        names = {tier: run.name_to_save_as(step, tier, beside=is_careful) for tier in TIERS}
        job.history.own.add(record.id)
        try:
            leaders.begin(record, names)
            now = self._check_claim(record, names, base, is_first=not job.history.timeline(run))
            outage = leaders.mirror_failure()
        except BaseException:
            leaders.tidy_alone(names)
            raise
        has_mirror = bool(job.tiers.mirror and not (outage or self.late_mirror))
        # A later step's job may have cleared this folder of a save that is still writing.
        from_zero = max(now.all_numbers(), default=0) <= step
        overwrite, base = not is_careful, _if_there(base, now)
        return _Begun(
            run, record, names, has_mirror, from_zero, overwrite, base, bool(before), outage
        )

    def _finish(self, begun: _Begun, sizes: Sizes) -> tuple[Sizes, StepRecord]:
        """The leaders' work after the commit."""
        job, step, record = self.job, self.step, begun.record
        if record.bases and sizes.base_step is None:
            record = self._as_full(record, begun.run)
        if not job.leaders.finish(record, begun.names):
            raise self._removed()
        job.history.head = record
        if record.non_finite and not job.history.is_diverged:
            job.warn(non_finite_notice(begun.run, record))
        job.history.is_diverged = bool(record.non_finite)
        job.history.own &= {record.id, *(f.id for f in begun.run.folders if f.step == step)}
        if failure := begun.mirror_failure:
            raise type(failure)(
                f"Step {step} has committed in {job.tiers.root.url!r}, but the mirror did not "
                f"get it. {failure}"
            )
        if not self.late_mirror:
            self._remove_expired(begun, record)
        return sizes, record

    def _make_room(self) -> tuple[Run | None, Run]:
        """Returns the run as it was before a rollback, if there is one, and as it is now."""
        job, history = self.job, self.job.history
        before = run = job.survey_to_write(self.step, self._to_examine)
        rollback = None
        if history.rolls_back:
            rollback = job.leaders.group.broadcast(lambda: history.rollback(run))
        history.check_may_save(self.step, run, rollback)
        if self.late_mirror:
            self.late_mirror.before_save(self.step, has_rolled_back=bool(rollback))
        if rollback:
            job.leaders.roll_back(rollback)
            history.rolls_back = False
            steps = sorted({f.step for f in finished(run) if f.step > rollback.step})
            run = job.survey_to_write(self.step, self._to_examine)
            if steps:
                job.warn(
                    f"Training goes on from step {rollback.step}, so the steps {some_of(steps)} of "
                    f"{job.tiers.root.url!r} were set aside. They stay until you run "
                    "`dcp-ext prune --set-aside`."
                )
        # What a crash has left may take the very space that this save needs.
        if superseded := {step for step in unfinished(run) if step <= self.step}:
            job.leaders.revoke(superseded)
        return before if rollback else None, run

    def _to_examine(self, run: Run) -> list[int]:
        history, first = self.job.history, self.step
        if history.head and history.rolls_back:
            first = min(first, history.head.step + 1)
        later = [step for step in run.unexamined if step >= first]
        newest = later or run.next_to_examine(run.steps(), _COMMITTED_EXAMINED)
        return newest or self.retention.to_examine(run, self._draft(run))

    def _draft(self, run: Run) -> StepRecord:
        """What retention must know of this step, while the run is still being examined."""
        previous = self.job.history.latest(run)
        last_finite = None
        if previous and self.plan.non_finite:
            last_finite = previous.step if previous.is_known_finite else previous.last_finite_step
        return StepRecord(
            id="",
            step=self.step,
            created=time.time(),
            world_size=self.job.group.size,
            info=self.plan.info,
            policy=self.retention,
            root=self.job.tiers.root.url,
            omitted_rules=self.retention.omitted_rules(previous, self.step),
            non_finite=self.plan.non_finite,
            last_finite_step=last_finite,
        )

    def _record_and_base(self, before: Run, run: Run) -> tuple[StepRecord, _NextBase | None]:
        job, step, base, draft = self.job, self.step, None, self._draft(run)
        if self.max_deltas:
            base = _choose_base(run, job.tiers.root.open(), step, job.group.size, self.max_deltas)
        earlier, bases = job.history.earlier_save(step, run), base.steps if base else ()
        # Of two records of a step the later counts, even if this host's clock is behind.
        records = earlier, *(folder.record for folder in run.folders if folder.step == step)
        times = [each.created + _LATER for each in records if each]
        last_kept = previous.step if (previous := job.history.latest(run)) else step
        record = dataclasses.replace(
            draft,
            id=earlier.id if earlier else uuid.uuid4().hex,
            created=max([draft.created, *times]),
            earlier_steps=self.retention.kept_by_count(run, step),
            best_steps=tuple(self.retention.kept_as_best(run, draft)),
            bases=bases,
            chains=chains_with(run, step, bases),
            timeline=job.history.timeline(run) or Timeline.of_new_run(),
            # A rollback goes back on the weights, and not on what later jobs chose to keep.
            omitted_rules=self.retention.omitted_rules(job.history.latest(before), last_kept),
        )
        return record, base

    def _as_full(self, record: StepRecord, run: Run) -> StepRecord:
        chains = chains_with(run, self.step, ())
        return dataclasses.replace(record, created=record.created + _LATER, bases=(), chains=chains)

    def _check_claim(
        self, record: StepRecord, names: Names, base: _NextBase | None, *, is_first: bool
    ) -> Run:
        """Raises if another job has acted since the survey. Returns the run from the base on.

        If this `is_first` in the run, it has drawn the run's id, as another job may just have.
        """
        job, first = self.job, base.steps[0] if base else self.step
        run = job.leaders.survey_again(self.step, 0 if is_first else first)
        job.history.check_may_save(self.step, run)
        job.history.check_not_abandoned(record, run)
        others = (f.record for f in run.folders if f.step != self.step)
        run_ids = {other.timeline.run_id for other in others if other}
        if is_first and run_ids - {record.timeline.run_id}:
            raise CheckpointExistsError(
                f"Another job has just begun a run in {job.tiers.root.url!r}."
            )
        if any(f.is_being_removed and f.name == names[f.tier] for f in run.folders):
            raise self._removed()
        return run

    def _removed(self) -> CheckpointError:
        return CheckpointError(
            f"Step {self.step} was removed from {self.job.tiers.root.url!r} while it was being "
            "saved. Another job saves later steps there."
        )

    def _write_delta_or_full(self, begun: _Begun) -> tuple[Sizes, StepRecord]:
        try:
            return self._write(begun)
        except UnusableBaseError as error:
            warn(f"Step {self.step} is saved in full, and not as a delta. {error}")
        return self._write(begun._replace(from_zero=False, base=None))

    def _write(self, begun: _Begun) -> tuple[Sizes, StepRecord]:
        """Takes the save through its steps, and ends with `_finish`."""
        job, plan, save = self.job, self.plan, self._new_save(begun)

        @as_our_errors()
        def assign(infos: list[RankSaveInfo]) -> list[SaveAssignment]:
            return save.assign_ranks(infos, plan.locator)

        @as_our_errors()
        def write() -> Results:
            return save.write(plan.items, assignment, self.run_writer)

        @as_our_errors()
        def commit(results: list[Results]) -> Sizes:
            path = job.tiers.root.path_of(begun.names["root"])
            plan.metadata.storage_meta = StorageMeta(shown(path), save_id=save.operation.id)
            save.commit(plan.metadata, results)
            return _sizes(results, begun.base)

        try:
            assignment = job.group.scatter(as_our_errors()(save.prepare), assign)
            finish = functools.partial(self._finish, begun)
            return job.gather_and_lead(write, commit, finish, alone=self._has_one_directory())
        except BaseException as error:
            save.abandon(error)
            raise

    def _new_save(self, begun: _Begun) -> Save:
        job, record, rank = self.job, begun.record, self.job.group.rank
        path = job.tiers.root.path_of(begun.names["root"])
        mirror = job.tiers["mirror"].path_of(begun.names["mirror"]) if begun.has_mirror else None
        options = job.options.for_save(
            overwrite=begun.overwrite,
            base=job.tiers.root.path_of(begun.base.name) if begun.base else None,
            base_copy=self.base_copy,
            in_background=self.call.blocked_seconds is not None,
            run_step=RunStep(record.step, record.id, record.timeline.run_id, record.timeline.id),
            may_number_from_zero=begun.from_zero,
            has_one_directory=self._has_one_directory(),
        )
        locations = job.options.locations(mirror)
        operation = new_operation(self, "save", path, locations, rank, run_call=self.call)
        return Save(path, locations, options, Role(rank, is_coordinator=rank == 0), operation)

    def _remove_expired(self, begun: _Begun, record: StepRecord) -> None:
        job, step, run = self.job, self.step, begun.run
        is_saved_again = any(folder.step == step for folder in finished(run))
        replaces = is_saved_again and not begun.overwrite
        held = self.late_mirror.held if self.late_mirror else None
        plan = job.leaders.group.broadcast(
            lambda: RemovalPlan(
                self.retention.expired(run, record, () if held is None else [held]),
                unfinished(run) - {step},
                step,
                replaces,
            )
        )
        stuck = {folder.step: folder.problem for folder in run.folders if folder.error}
        failure = None
        if plan.steps or replaces:
            try:
                spared = job.leaders.remove(plan, begun.names)
                job.forget(plan.steps - spared.keys())
                stuck |= {old: reason for old, reason in spared.items() if reason}
                failure = job.leaders.mirror_failure()
            except StorageError as error:
                failure = error
        news = sorted(stuck.keys() - job.warned_of)
        job.warned_of = set(stuck)
        if failure:
            job.warn(f"Step {step} has committed, but tidying up after it failed. {failure}")
        elif news:
            job.warn(
                f"Step {step} has committed, but retention has to leave the steps {some_of(news)}. "
                f"Later saves try again without a warning. {stuck[news[0]]}"
            )


def _sizes(results: list[Results], base: _NextBase | None) -> Sizes:
    files = [file for of_rank in results for file in of_rank.files]
    base_step = step_of(base.name) if base and any(file.is_delta for file in files) else None
    return Sizes(sum(each.raw_size for each in results), sum(f.size for f in files), base_step)


def _choose_base(run: Run, root: Directory, step: int, ranks: int, most: int) -> _NextBase | None:
    """Chooses the base for saving `step`, in a chain of at `most` deltas. None for a full save."""
    latest = run.latest()
    if not latest or latest.step >= step or latest.world_size != ranks:
        return None
    name = run.name_of(latest, "root")
    with suppress(CheckpointError):
        folder = root.child(name)
        if folder.is_link():
            return None  # The run that it leads into may remove it, and has its bases.
        if any(map(is_marker, folder.names())):
            return None  # Another job is saving there, and may yet replace it.
        catalog = read_catalog(folder, METADATA)
        sizes = [sum(catalog.file_sizes().values()), *(base.size for base in catalog.bases)]
        if catalog.manifest and len(catalog.bases) < most and sum(sizes[:-1]) < sizes[-1]:
            earlier = (base.step for base in catalog.bases if base.step is not None)
            return _NextBase(name, (latest.step, *earlier))
    return None


def _if_there(base: _NextBase | None, run: Run) -> _NextBase | None:
    """`base`, unless it is being removed.

    A remover marks a folder and then reads the later records. A save does the reverse.
    """
    folders = [f for f in run.folders if base and f.name == base.name and f.tier == "root"]
    is_there = any(f.status == "committed" for f in folders)
    return base if is_there and not any(f.is_being_removed for f in folders) else None
