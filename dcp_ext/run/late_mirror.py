"""A mirror that gets steps after their commit: which step is uploaded, when, and by whom.

At most one step is held for it, so that an outage cannot fill the disk.
"""

import itertools
import math
import threading
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from dcp_ext.distributed.job import has_store
from dcp_ext.distributed.point_to_point import MESSAGE_SIZE
from dcp_ext.distributed.store import STALL_FACTOR, StoreChannel, wait_until
from dcp_ext.engine.resources import DEFAULT_MEMORY_LIMIT
from dcp_ext.errors import CheckpointError, logger, warn
from dcp_ext.format import names
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import split_name
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.fs.remote.upload import Senders
from dcp_ext.run import run_files
from dcp_ext.run.copying import StepCopy, StoredSave, copy_file
from dcp_ext.run.job import Job
from dcp_ext.run.pruning import WholeRun
from dcp_ext.run.retention import Retention
from dcp_ext.run.run_files import RECORD, Rollback, StepRecord
from dcp_ext.run.scan import Run, Scan
from dcp_ext.threads import Call, Flag, in_background

_FAILURES_AT_CLOSE = 2
_MARGIN = 2  # on the time of an upload, which varies far more than that of a save
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


class UploadPlan(NamedTuple):
    id: str
    files: dict[int, list[str]]  # by the rank that sends them; the first rank is the committer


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
        record = run.latest()
        if record and record.step == step and step not in there and self.held != step:
            self._offer(record, run.name_of(record, "root"), run, may_start=False)

    def close(self, timeout: float | None, stop_at: float | None) -> None:
        allowed = math.inf if timeout is None else timeout
        deadline = min(time.time() + allowed, stop_at or math.inf)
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


class Upload:
    """One rank's part in uploading one step, even if it has nothing to send.

    A thread of one rank in each of the root's directories sends files. One of those, the committer,
    claims the folder and asks the others for their files through the Store. It commits once each
    has answered. After any failure it starts another round.
    """

    def __init__(
        self,
        job: Job,
        retention: Retention,
        record: StepRecord,
        name: str,
        rollbacks: tuple[Rollback, ...],
        plan: UploadPlan,
    ) -> None:
        self.record, self.id = record, plan.id
        self.is_done = False  # Only the committer knows.
        self.failure: str | None = None
        self._job, self._retention, self._name, self._rollbacks = job, retention, name, rollbacks
        self._files, self._rank = plan.files, job.group.rank
        self._committer, *self._helpers = plan.files
        is_shared = job.group.size > 1 and has_store()
        self._members = job.group.size if is_shared else 1
        store = None if is_shared else dist.HashStore()
        self._channel = StoreChannel(f"upload-{plan.id}", job.timeout, store)
        self._memory_limit: int = job.options.given.get("memory_limit") or DEFAULT_MEMORY_LIMIT
        self._stop, self._hurry = Flag(), Flag()
        self._thread = Call(lambda: None)
        self._thread.cancel()
        self._rounds, self._last_sign = 0, 0.0
        self._retries = True
        self._began, self._ended = math.inf, math.inf  # the latest attempt
        self._sent: set[str] = set()  # URLs

    @property
    def is_cancelled(self) -> bool:
        return self._stop.is_set

    @property
    def ended(self) -> Flag:
        return self._thread.done

    @property
    def seconds(self) -> float:
        """How long its latest attempt took, or has run so far. Only the committer knows."""
        return max(0.0, min(self._ended, time.monotonic()) - self._began)

    def stop_retrying(self) -> None:
        self._retries = False
        self._hurry.set()

    def start(self, earlier: "Upload | None") -> None:
        """Begins on a thread, once `earlier` has ended, which may be in a slow request."""
        before = earlier.ended if earlier else None

        def work() -> None:
            if before:
                before.wait()
            try:
                if self._rank == self._committer:
                    self._lead(retries=threading.current_thread() is not caller)
                elif self._rank in self._files:
                    self._help()
            except BaseException as error:
                self.failure = self.failure or str(error) or repr(error)
                self._channel.abort(self._rank, error)
                raise

        caller = threading.current_thread()  # Without another, there is one attempt.
        self._thread = in_background(work, "upload")

    def cancel(self) -> None:
        """Stops the upload without waiting, since the mirror may be slow to answer."""
        self._ended = min(self._ended, time.monotonic())
        self._stop.set()
        self._hurry.set()
        self._channel.leave(self._members)

    def finish(self, deadline: float, most_failures: float) -> str | None:
        """Waits until `deadline`, a Unix time. Returns why the step is not in the mirror, if so."""
        if self._members == 1 and self._rank != self._committer:
            return None
        self._hurry.set()
        try:
            if problem := self._wait(deadline, most_failures):
                self._channel.abort(self._rank, CheckpointError(problem))
            elif self._rank == 0:  # It may host the Store, which the others are still asking.
                self._channel.wait_to_be_last(self._members, min(1.0, deadline - time.time()))
        except CheckpointError as error:
            problem = str(error)
        finally:
            self.cancel()
        self._thread.done.wait(_SHORTEST_PAUSE)
        return problem

    def _wait(self, deadline: float, most_failures: float) -> str | None:
        channel, stall = self._channel, STALL_FACTOR * self._job.timeout
        limit = channel.count("failures") + most_failures if most_failures else 1

        def has_ended() -> bool:
            return channel.has("done") or channel.is_aborted() or channel.count("failures") >= limit

        while (left := deadline - time.time()) > 0:
            progress = channel.count("progress")
            if wait_until(has_ended, min(left, stall)) or channel.count("progress") == progress:
                break
        if channel.has("done"):
            return None
        if channel.has("failure"):
            return str(channel.get("failure", 0))
        return "Another rank has given up." if channel.is_aborted() else "The time ran out."

    def _lead(self, *, retries: bool) -> None:
        channel = self._channel
        for attempt in itertools.count():
            self._began, self._ended = time.monotonic(), math.inf
            try:
                self._attempt()
                break
            except Exception as error:
                self._began = math.inf  # A failure says nothing of how long an upload takes.
                self._check_wanted()
                self.failure = str(error) or repr(error)
                logger.warning("Step %d has not reached the mirror: %s", self.record.step, error)
                channel.put("failure", self.failure)
                channel.count("failures", 1)
                if not (retries and self._retries):
                    raise
            self._stop.wait(_SHORTEST_PAUSE)
            self._hurry.wait(min(2.0 ** min(attempt, 10) - 1, _LONGEST_PAUSE))
        self._ended = time.monotonic()
        self.is_done, self.failure = True, None
        channel.put(f"round {self._rounds}", None)
        channel.put("done", True)

    def _attempt(self) -> None:
        self._check_wanted()
        mirror, newest = self._mirror(), StoredSave(self._source(self._name))
        origin = Run((), self._rollbacks, pins=Scan(self._job.tiers.root.open()).pins)
        bases = newest.bases_to_copy(mirror.child(self._name))
        for save in (*(StoredSave(newest.find_base(base)) for base in bases), newest):
            is_newest = save is newest
            record = self.record if is_newest else run_files.read(save.folder, RECORD, StepRecord)
            copy = StepCopy(mirror, record, save, origin, "upload" if is_newest else "base")
            with copy.committing():
                if not copy.is_there:
                    self._gather_files(save, copy)
                self._check_wanted()
        try:
            whole = WholeRun([mirror])
            plan = whole.plan_removal(self._retention, honours_omitted_rules=True)
            problems = [*whole.remove(plan).values()]
        except CheckpointError as error:
            problems = [str(error)]
        for problem in filter(None, problems):
            logger.warning("Retention has to leave a step in the mirror. %s", problem)

    def _gather_files(self, save: StoredSave, copy: StepCopy) -> None:
        channel, number = self._channel, self._rounds
        channel.put(f"round {number}", (split_name(save.folder.url)[1], save.id, copy.name))
        self._rounds += 1
        self._send(save, copy.folder)
        failures = channel.gather(f"round {number}", self._helpers, math.inf, self._stop)
        for rank, failure in zip(self._helpers, failures, strict=True):
            if failure:
                raise CheckpointError(f"On rank {rank}: {failure}")

    def _help(self) -> None:
        channel = self._channel
        for number in itertools.count():
            if not (order := channel.get(f"round {number}", math.inf, self._stop)):
                return
            source, save_id, name = order
            try:
                if (save := StoredSave(self._source(source))).id != save_id:
                    raise CheckpointError("Its directory holds another save of the step.")
                self._send(save, self._mirror().child(name))
                channel.give(f"round {number}", self._rank, None)
            except Exception as error:
                self._check_wanted()
                channel.give(f"round {number}", self._rank, str(error) or repr(error))

    def _send(self, save: StoredSave, folder: Directory) -> None:
        chunk_size = min(MESSAGE_SIZE, self._memory_limit // 8)
        own = self._files[self._rank]
        if save.manifest.run_step and save.manifest.run_step.step != self.record.step:
            # A rank's files lie in the same directories throughout a chain.
            by_rank = self._files.items()
            senders = {names.writer_of(name): rank for rank, files in by_rank for name in files}
            own = [name for name in save.files if senders.get(names.writer_of(name)) == self._rank]
        for file in filter(None, map(save.files.get, own)):
            self._check_wanted()
            if folder.url_of(file.name) not in self._sent or folder.size(file.name) != file.size:
                copy_file(file, [save.folder], folder, chunk_size, self._advance)
                self._sent.add(folder.url_of(file.name))

    def _advance(self, _: int) -> None:
        self._check_wanted()
        if time.monotonic() > self._last_sign + min(1.0, self._job.timeout):
            self._last_sign = time.monotonic()
            self._channel.count("progress", 1)

    def _check_wanted(self) -> None:
        if self._stop.is_set:
            raise CheckpointError("The upload was cancelled.")

    def _source(self, name: str) -> Directory:
        return self._job.tiers.root.open().child(name)

    def _mirror(self) -> Directory:
        mirror = self._job.tiers["mirror"].open()
        if isinstance(mirror, RemoteDirectory):
            mirror.senders = Senders(self._memory_limit // 2)
        return mirror
