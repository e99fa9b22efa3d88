"""The saving of one step: set aside, claim a folder, write, commit, and only then remove."""

import dataclasses
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import SavePlan, SavePlanner
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta

from dcp_ext.audit.operation import RunCall
from dcp_ext.compat.internals import save_plain_state, set_timeout
from dcp_ext.distributed.collective import unwrapped
from dcp_ext.distributed.job import job_timeout
from dcp_ext.errors import CheckpointError, StorageError, some_of, warn
from dcp_ext.format.manifest import RunStep
from dcp_ext.planning.save_planner import LocalitySavePlanner
from dcp_ext.run.background import save_in_process
from dcp_ext.run.job import Job, unfinished
from dcp_ext.run.late_mirror import LateMirror
from dcp_ext.run.leaders import Names
from dcp_ext.run.loading import Sizes
from dcp_ext.run.retention import Retention
from dcp_ext.run.run_files import StepRecord
from dcp_ext.run.scan import Run
from dcp_ext.run.step_folder import Doomed
from dcp_ext.save.finalize import Results
from dcp_ext.save.rank_save import SaveOptions
from dcp_ext.save.slab import SharedSnapshot, Slab
from dcp_ext.save.staging import release
from dcp_ext.save.writer import CheckpointWriter

_COMMITTED_EXAMINED = 3  # Unfinished saves are found on the way down to them.


@dataclass
class _Committed(StorageMeta):
    """In the metadata that DCP returns, which is all that comes back from its process."""

    sizes: Sizes = field(kw_only=True)


class _StepWriter(CheckpointWriter):
    run_step: RunStep
    may_number_from_zero: bool
    process_timeout: float | None = None  # for the group of DCP's background process

    def abandon(self, error: BaseException) -> None:
        if self._save:
            self._save.abandon(error)

    def _write(self, plan: SavePlan, planner: SavePlanner) -> Results:
        try:
            return super()._write(plan, planner)
        finally:
            if self.process_timeout:  # The process keeps each request until the next arrives.
                release(getattr(planner, "state_dict", {}))

    def _commit(self, metadata: Metadata, results: Sequence[Results]) -> None:
        super()._commit(metadata, results)
        stored = sum(file.size for of_rank in results for file in of_rank.files)
        metadata.storage_meta = _Committed(
            sizes=Sizes(sum(each.raw_size for each in results), stored)
        )

    def _save_options(self, is_coordinator: bool) -> SaveOptions:
        if self.process_timeout and (group := dist.group.WORLD) is not None:
            set_timeout(group, timedelta(seconds=self.process_timeout))
        return dataclasses.replace(
            super()._save_options(is_coordinator),
            run_step=self.run_step,
            may_number_from_zero=self.may_number_from_zero,
        )


@dataclass(frozen=True)
class Saving:
    job: Job
    retention: Retention
    late_mirror: LateMirror | None
    step: int
    info: Any
    slab: Slab | None  # the snapshot's, if DCP's background process is to write that

    def run(self, state: dict[str, Any], call: RunCall) -> Sizes:
        job, leaders, step = self.job, self.job.leaders, self.step
        run = self._make_room()
        record = job.team.decide(lambda: self._record(run))
        names = {tier: run.name_to_save_as(step, in_mirror=tier) for tier in (False, True)}
        job.history.own.add(record.id)
        try:
            leaders.begin(record, names)
            has_later = self._check_claim(names)
            mirror_failure = leaders.mirror_failure()
            has_mirror = bool(job.location.mirror and not (mirror_failure or self.late_mirror))
            # A later step's job may have cleared this folder of a save that is still writing.
            sizes = self._write(
                state, record, names, call, has_mirror=has_mirror, from_zero=not has_later
            )
            is_there = leaders.finish(record, names)
        except BaseException:
            leaders.tidy_alone(names)
            raise
        if not is_there:
            raise self._removed()
        job.history.own &= {record.id, *(f.id for f in run.folders if f.step == step)}
        if mirror_failure:
            raise type(mirror_failure)(
                f"Step {step} has committed in {job.location.url!r}, but the mirror did not "
                f"get it. {mirror_failure}"
            )
        if self.late_mirror:
            self.late_mirror.after_save(record, names[False], run)
        self._remove_expired(run, names)
        return sizes

    def _make_room(self) -> Run:
        job, history = self.job, self.job.history
        run = job.survey_to_write(self.step, self._to_examine)
        history.look_up_abandoned(run)
        history.check_may_save(self.step, run)
        if self.late_mirror:
            self.late_mirror.before_save(self.step, history.abandoned)
        if history.abandoned:
            job.leaders.set_aside(history.abandoned.keys(), history.restored)
            steps, history.abandoned = sorted({*history.abandoned.values()}), {}
            run = job.survey_to_write(self.step, self._to_examine)
            warn(
                f"Training goes on from step {history.restored}, so the steps {some_of(steps)} of "
                f"{job.location.url!r} were set aside. Retention never removes them."
            )
        # What a crash has left may take the very space that this save needs.
        if superseded := {step for step in unfinished(run) if step <= self.step}:
            job.leaders.revoke(superseded)
        return run

    def _to_examine(self, run: Run) -> Iterator[int]:
        later = {step for step in run.unexamined if step >= self.step}
        if first := [*later, *run.unexamined & self.job.history.abandoned_unexamined]:
            yield from first
        else:
            newest = run.next_to_examine(run.steps(), _COMMITTED_EXAMINED)
            yield from newest or self.retention.to_examine(run, self.step, self.info)

    def _record(self, run: Run) -> StepRecord:
        earlier = run.committed(self.step)
        # Of two records of a step the later counts, even if this host's clock is behind.
        times = [f.record.created + 0.001 for f in run.folders if f.step == self.step and f.record]
        return StepRecord(
            earlier.id if earlier else uuid.uuid4().hex,
            self.step,
            max([time.time(), *times]),
            self.job.team.size,
            self.info,
            self.retention.kept_by_count(run, self.step),
            self.retention,
            tuple(self.retention.kept_as_best(run, self.step, self.info)),
        )

    def _check_claim(self, names: Names) -> bool:
        """Another job may have acted since the survey. Returns whether there is a later step."""
        run = self.job.leaders.survey_again(self.step)
        self.job.history.check_may_save(self.step, run)
        if any(f.is_being_removed and f.name == names[f.in_mirror] for f in run.folders):
            raise self._removed()
        return max(run.all_numbers(), default=0) > self.step

    def _removed(self) -> CheckpointError:
        return CheckpointError(
            f"Step {self.step} was removed from {self.job.location.url!r} while it was being "
            "saved. Another job saves later steps there."
        )

    def _write(
        self,
        state: dict[str, Any],
        record: StepRecord,
        names: Names,
        call: RunCall,
        *,
        has_mirror: bool,
        from_zero: bool,
    ) -> Sizes:
        options, location, team = self.job.options, self.job.location, self.job.team

        def prepare() -> tuple[_StepWriter, LocalitySavePlanner, SharedSnapshot | None]:
            mirror = location.path_of(names[True], in_mirror=True) if has_mirror else None
            writer = options.make(_StepWriter, path=location.path_of(names[False]), mirror=mirror)
            writer.run_step, writer.may_number_from_zero = RunStep(self.step, record.id), from_zero
            writer._run_call = call
            shared = SharedSnapshot(state, self.slab) if self.slab else None
            writer.process_timeout = job_timeout() if shared else None
            return writer, options.make(LocalitySavePlanner), shared

        writer, planner, shared = team.run(prepare)
        try:
            with unwrapped(team.rank):
                if shared:
                    metadata = save_in_process(shared, writer, planner, team.group)
                else:
                    no_dist = team.group is None
                    metadata = save_plain_state(
                        state, writer, team.group, no_dist=no_dist, planner=planner
                    )
        except BaseException as error:
            writer.abandon(error)
            raise
        assert isinstance(metadata.storage_meta, _Committed)
        return metadata.storage_meta.sizes

    def _remove_expired(self, run: Run, names: Names) -> None:
        job, step = self.job, self.step
        held = {self.late_mirror.held} if self.late_mirror else set()
        doomed = job.team.decide(
            lambda: Doomed(
                self.retention.expired(run, step, self.info) - held, unfinished(run) - {step}, step
            )
        )
        stuck = {folder.step: folder.problem for folder in run.folders if folder.error}
        failure = None
        if doomed.steps:
            try:
                spared = job.leaders.remove(doomed, names)
                job.forget(doomed.steps - spared.keys())
                stuck |= {old: reason for old, reason in spared.items() if reason}
                failure = job.leaders.mirror_failure()
            except StorageError as error:
                failure = error
        news = sorted(stuck.keys() - job.warned_of)
        job.warned_of = set(stuck)
        if failure:
            warn(f"Step {step} has committed, but tidying up after it failed. {failure}")
        elif news:
            warn(
                f"Step {step} has committed, but retention has to leave the steps {some_of(news)}. "
                f"Later saves try again without a warning. {stuck[news[0]]}"
            )
