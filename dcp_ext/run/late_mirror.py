"""A mirror that gets steps after their commit: which step is uploaded, and when.

At most one step is held for it, so that an outage cannot fill the disk.
"""

import math
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from dcp_ext.errors import CheckpointError, warn
from dcp_ext.format import names
from dcp_ext.run import run_files
from dcp_ext.run.job import Job
from dcp_ext.run.retention import Retention
from dcp_ext.run.run_files import RECORD, StepRecord
from dcp_ext.run.scan import Run
from dcp_ext.run.upload import Upload, UploadPlan

_FAILURES_AT_CLOSE = 2
_MARGIN = 2  # on the time of an upload, which varies far more than that of a save


class _RankStatus(NamedTuple):
    upload_id: str | None
    is_done: bool
    failure: str | None
    files: list[str] | None  # of the offered step, if this rank leads a directory that has it


class _Verdict(NamedTuple):
    plan: UploadPlan | None
    starts: bool
    is_running: bool  # the earlier upload
    failure: str | None
    mirrored: int | None


class LateMirror:
    def __init__(self, job: Job, retention: Retention, every: int) -> None:
        self._job, self._retention, self._every = job, retention, every
        self._mirrored: int | None = None  # the newest step that is known to be there
        self._last: int | None = None  # from which `every` counts
        self._begun: Upload | None = None
        self._waiting: Upload | None = None  # the newest step, for `close`
        self._has_warned = False
        self._longest_upload = 0.0  # in seconds, of those before `_begun`

    @property
    def held(self) -> int | None:
        """The step that retention must spare."""
        return self._begun.record.step if self._begun and not self._begun.is_cancelled else None

    def lag(self, step: int) -> int:
        return max(0, step - (self._mirrored or 0))

    def seconds_to_close(self) -> float:
        """What `close` may need for an upload that is running, and then for the last step's."""
        begun = self._begun
        longest = max(self._longest_upload, begun.seconds if begun else 0)
        is_running = bool(begun and not begun.is_done)
        return (_MARGIN + is_running) * longest

    def stop_retrying(self) -> None:
        """Lets the running upload end, for a `Checkpointer` that nobody will close."""
        if self._begun:
            self._begun.stop_retrying()

    def before_save(self, step: int, *, has_rolled_back: bool) -> None:
        """Makes an upload due at once after a rollback, or if a step is saved again."""
        if has_rolled_back or (self._last is not None and step <= self._last):
            self._last = None
            self._mirrored = None if has_rolled_back or self._mirrored == step else self._mirrored
            if self._begun:
                self._begun.cancel()
        if self._waiting and (has_rolled_back or self._waiting.record.step >= step):
            self._waiting = None

    def after_save(self, record: StepRecord, name: str, run: Run) -> None:
        self._offer(record, name, run, may_start=True)

    def after_restore(self, step: int, run: Run) -> None:
        """Notes what the mirror has, so that `close` or a save makes up for a cut-off upload."""
        there = [folder.step for folder in run.having("committed") if folder.tier == "mirror"]
        in_root = [folder.step for folder in run.having("committed") if folder.tier == "root"]
        has_id = (timeline := run.timeline()) and timeline.run_id
        if in_root and max(in_root) < step and not has_id:
            warn(
                f"Step {step} came from the mirror, and the root ends at step {max(in_root)}. "
                "Either the root is out of date, or the mirror is another run's."
            )
        if not self._begun:
            self._mirrored = self._last = max(there, default=None)
        if (
            (record := run.latest())
            and record.step == step
            and step not in there
            and self.held != step
        ):
            self._offer(record, run.name_of(record, "root"), run, may_start=False)

    def close(self, timeout: float | None, stop_at: float | None) -> None:
        deadline = min(
            time.time() + (math.inf if timeout is None else timeout), stop_at or math.inf
        )
        most_failures = _FAILURES_AT_CLOSE if timeout is None else math.inf
        begun, waiting, self._waiting = self._begun, self._waiting, None
        last, problem = waiting or begun, None
        try:
            if begun and not begun.is_cancelled:
                problem = begun.finish(deadline, 0 if waiting else most_failures)
            if waiting and time.time() < deadline:
                self._begun = waiting
                waiting.start(begun)
                problem = waiting.finish(deadline, most_failures)
            elif waiting:
                problem = problem or "The time ran out."
        finally:
            if self._begun:
                self._begun.cancel()
            self._last = None
        if last and problem:
            warn(f"Step {last.record.step} has not reached the mirror. {problem}")

    def _offer(self, record: StepRecord, name: str, run: Run, *, may_start: bool) -> None:
        job, begun = self._job, self._begun

        def status() -> _RankStatus:
            files = self._files_of(record, name) if job.leaders.leads_root else None
            if not begun or begun.is_cancelled:
                return _RankStatus(None, False, None, files)
            return _RankStatus(begun.id, begun.is_done, begun.failure, files)

        verdict = job.group.gather(status, lambda of: self._judge(of, record.step, may_start))
        self._mirrored, self._waiting = verdict.mirrored, None
        if begun and (verdict.starts or not verdict.is_running):
            begun.cancel()
        if verdict.plan:
            self._waiting = Upload(job, self._retention, record, name, run.rollbacks, verdict.plan)
        if self._waiting and verdict.starts:
            self._longest_upload = max(self._longest_upload, begun.seconds if begun else 0)
            self._begun, self._waiting, self._last = self._waiting, None, record.step
            self._begun.start(begun)
        has_warned = self._has_warned
        self._has_warned = bool(verdict.failure) or (has_warned and verdict.is_running)
        if begun and verdict.failure and not has_warned:
            warn(
                f"Step {begun.record.step} has not reached the mirror. Training goes on, and the "
                f"upload is tried again. {verdict.failure}"
            )

    def _judge(self, ranks: list[_RankStatus], step: int, may_start: bool) -> _Verdict:
        """Decides whether to start an upload. One starts if an interrupt left ranks at odds."""
        ids, is_done = {each.upload_id for each in ranks}, any(each.is_done for each in ranks)
        failure = next(filter(None, (each.failure for each in ranks)), None)
        is_running = len(ids) == 1 and None not in ids and not is_done
        is_due = self._last is None or step - self._last >= self._every or len(ids) > 1
        plan = _plan([each.files for each in ranks])
        starts = bool(plan and may_start and is_due and (failure or not is_running))
        mirrored = self._begun.record.step if is_done and self._begun else self._mirrored
        return _Verdict(plan, starts, is_running, failure, mirrored)

    def _files_of(self, record: StepRecord, name: str) -> list[str] | None:
        with suppress(CheckpointError):
            present = (folder := self._job.tiers.root.open().child(name)).names()
            if (
                names.METADATA in present
                and run_files.read(folder, RECORD, StepRecord).id == record.id
            ):
                return [each for each in present if names.writer_of(each) is not None]
        return None


def _plan(files_by_rank: list[list[str] | None]) -> UploadPlan | None:
    """Shares the files out. Of the ranks that have one, that with the fewest so far sends it."""
    sent: dict[int, list[str]] = {}
    holders = defaultdict(list)
    for rank, files in enumerate(files_by_rank):
        if files is not None:
            sent[rank] = []
            for name in files:
                holders[name].append(rank)
    for name, ranks in sorted(holders.items()):
        sent[min(ranks, key=lambda rank: len(sent[rank]))].append(name)
    return UploadPlan(uuid.uuid4().hex, sent) if sent else None
