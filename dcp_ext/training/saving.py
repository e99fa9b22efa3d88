"""The saving of one step: set aside, claim a folder, write, commit, and only then remove."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from dcp_ext.errors import StorageError, some_of, warn
from dcp_ext.planning.save_planner import LocalitySavePlanner
from dcp_ext.storage.writer import CheckpointWriter
from dcp_ext.torch_compat import save_plain_state
from dcp_ext.training.job import Job
from dcp_ext.training.process_type import save_in_process
from dcp_ext.training.retention import Retention
from dcp_ext.training.run import Run
from dcp_ext.training.run_files import Record
from dcp_ext.training.unwrap import unwrapped


@dataclass(frozen=True)
class Saving:
    job: Job
    retention: Retention
    step: int
    info: Any
    in_process: bool  # written by DCP's background process

    def run(self, state: dict[str, Any]) -> None:
        job, keepers, step = self.job, self.job.keepers, self.step
        run = self._make_room()
        earlier = run.committed(step)
        record = job.team.decide(lambda: self._record(earlier))
        name, name_in_mirror = (run.name_for(step, record.id, in_mirror=m) for m in (False, True))
        job.history.own.add(record.id)
        keepers.begin(record, name, name_in_mirror)
        mirror_failure = keepers.mirror_failure()
        has_mirror = job.place.mirror and not mirror_failure
        mirror = job.place.path_of(name_in_mirror, in_mirror=True) if has_mirror else None
        self._write(state, job.place.path_of(name), mirror)
        keepers.finish(name, name_in_mirror, record if earlier else None)
        if mirror_failure:
            raise type(mirror_failure)(
                f"Step {step} has committed in {job.place.url!r}, but the mirror did not get it. "
                f"{mirror_failure}"
            )
        self._remove_expired(run)

    def _make_room(self) -> Run:
        job, history = self.job, self.job.history
        run = job.survey_to_write()
        history.check_may_save(self.step, run)
        if history.abandoned:
            job.keepers.set_aside(history.abandoned.keys(), history.restored)
            steps, history.abandoned = sorted({*history.abandoned.values()}), {}
            run = job.survey_to_write()
            warn(
                f"Training goes on from step {history.restored}, so the steps {some_of(steps)} of "
                f"{job.place.url!r} were set aside. Retention never removes them."
            )
        is_retry = any(folder.step == self.step for folder in run.having("unfinished"))
        if is_retry and not run.committed(self.step):
            job.keepers.remove({self.step})
            run = job.survey_to_write()
        return run

    def _record(self, earlier: Record | None) -> Record:
        save_id = earlier.id if earlier else uuid.uuid4().hex
        return Record(save_id, self.step, time.time(), self.job.team.size, self.info)

    def _write(self, state: dict[str, Any], path: str, mirror: str | None) -> None:
        options, group = self.job.options, self.job.team.group
        writer = self.job.team.run(lambda: options.make(CheckpointWriter, path=path, mirror=mirror))
        planner = options.make(LocalitySavePlanner)
        with unwrapped():
            if self.in_process:
                save_in_process(state, writer, planner, group)
            else:
                save_plain_state(state, writer, group, no_dist=group is None, planner=planner)

    def _remove_expired(self, run: Run) -> None:
        job = self.job
        expired = job.team.decide(lambda: self.retention.expired(run, self.step))
        try:
            job.keepers.remove(expired)
            job.forget(expired)
            failure = job.keepers.mirror_failure()
        except StorageError as error:
            failure = error
        if failure:
            warn(f"Step {self.step} has committed, but tidying up after it failed. {failure}")
