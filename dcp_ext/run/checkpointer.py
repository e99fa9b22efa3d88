"""A training run's checkpoints: numbered steps, resuming, retention and background saves."""

import functools
import operator
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import TracebackType
from typing import Any, Literal, SupportsIndex, TypeVar

import torch.distributed as dist
from typing_extensions import Unpack

from dcp_ext.audit.operation import RunCall
from dcp_ext.audit.records import StepReport
from dcp_ext.compat.internals import all_groups
from dcp_ext.distributed.collective import RankGroup, main_failure
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT
from dcp_ext.distributed.job import default_group
from dcp_ext.distributed.private_group import PrivateRankGroup
from dcp_ext.drop_in.options import CheckpointerOptions, Options
from dcp_ext.engine.resources import DEFAULT_MEMORY_LIMIT
from dcp_ext.errors import (
    AccessDeniedError,
    CheckpointError,
    StorageError,
    located,
    logger,
    portable,
    some_of,
    warn,
)
from dcp_ext.format.blocks import MAX_DELTAS
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX
from dcp_ext.fs.locations import PathLike
from dcp_ext.run.background import Background
from dcp_ext.run.following import Follower, Update
from dcp_ext.run.job import Job
from dcp_ext.run.late_mirror import LateMirror
from dcp_ext.run.leaders import Tiers
from dcp_ext.run.loading import Followed, Sizes, load_by_rank, restore_state
from dcp_ext.run.restoring import Restored, Restoring
from dcp_ext.run.retention import Retention, check_count, non_finite_notice
from dcp_ext.run.run_files import StepRecord
from dcp_ext.run.save_plan import StepPlan, plan_step
from dcp_ext.run.saving import Saving
from dcp_ext.run.scan import Run, Scan, TierName, merged
from dcp_ext.run.schedule import Schedule
from dcp_ext.run.snapshots import Snapshot, Snapshots
from dcp_ext.save.base_copy import BaseCopy
from dcp_ext.save.rank_save import RunWriter, run_here
from dcp_ext.state import state_tree

T = TypeVar("T")

_MOST_LOOKS = 100  # at a run whose steps expire while it is being listed
_REFUSED = {
    "fallback": "it restores from mirror=",
    "base": "it chooses each step's base under max_deltas=",
    "overwrite": "it never replaces a step that the job has not saved or restored",
    "flatten_state_dict": "it always flattens",
}


class Checkpointer:
    """Saves a run's steps to `root/checkpoint-{step}`, and resumes from the newest sound one.

    All ranks make the same calls. One alone may call `steps`, `best_step`, `info`, `path` and
    `wait`. Errors are ordinary exceptions, the same on every rank.

    Args:
        root: A local directory, the same path on each node's own disk, or an fsspec URL.
        keep_last: How many of the newest steps to keep. By default, all.
        keep_every: Also keep the steps that are multiples of this.
        keep_best: Also keep this many of the best steps.
        best_by: The key of `info` whose number ranks the steps.
        best_mode: Whether the `"min"` or the `"max"` is best.
        save_every: `should_save` is true at the multiples of this.
        save_interval: It is also true this many seconds after the last save.
        stop_on: Signals. If any rank gets one, `should_save` and `should_stop` become true.
        stop_at: A Unix time. They also become true in time for the job to be done by then.
        mirror_every: Upload steps to `mirror` in the background, at least this many steps apart.
        max_deltas: Up to this many steps after a full one store only what has changed.
        on_commit: Gets the `StepReport` of each save, on every rank.
        background_type: Whether background saves are written by a `"thread"`, or by a
            `"process"`, which does not compete with training for the interpreter.
        snapshot: With `"overlapped"`, a background save copies a `TrainState`'s parameters and
            optimizer state beside the next forward and backward pass, and the step waits for that.
        group: The ranks that take part; by default, all. Disjoint groups are independent.
        coordination_group: A group of the same ranks that training does not use, in place of the
            private gloo group.
        options: Of `CheckpointWriter`, `CheckpointReader` and the two planners. `mirror` is a
            second root, which restores fall back on.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_by: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        save_every: int | None = None,
        save_interval: float | None = None,
        stop_on: Iterable[int] | int = (),
        stop_at: float | None = None,
        mirror_every: int | None = None,
        max_deltas: int | None = None,
        on_commit: Callable[[StepReport], object] | None = None,
        background_type: Literal["thread", "process"] = "thread",
        snapshot: Literal["blocking", "overlapped"] = "blocking",
        group: dist.ProcessGroup | None = None,
        coordination_group: dist.ProcessGroup | None = None,
        **options: Unpack[CheckpointerOptions],
    ) -> None:
        if background_type not in ("thread", "process"):
            raise ValueError(
                f"background_type must be 'thread' or 'process', not {background_type!r}"
            )
        if snapshot not in ("blocking", "overlapped"):
            raise ValueError(f"snapshot must be 'blocking' or 'overlapped', not {snapshot!r}")
        _check_groups(group, coordination_group)
        check_count("mirror_every", mirror_every)
        if mirror_every and options.get("mirror") is None:
            raise ValueError("mirror_every needs mirror=, the root to upload to.")
        if max_deltas is not None and not (
            type(max_deltas) is int and 0 <= max_deltas <= MAX_DELTAS
        ):
            raise ValueError(f"max_deltas must be from 0 to {MAX_DELTAS}, not {max_deltas!r}")
        if max_deltas and options.get("_extensions"):
            raise ValueError("Deltas cannot be written through _extensions.")
        if on_commit is not None and not callable(on_commit):
            raise TypeError(f"on_commit must be a function, not {type(on_commit).__name__}")
        self._retention = Retention(keep_last, keep_every, keep_best, best_by, best_mode)
        self._tiers = Tiers(root, options, is_mirror_late=bool(mirror_every))
        written = self._tiers.root, None if mirror_every else self._tiers.mirror
        if background_type == "process" and any(t and t.url.startswith("memory:") for t in written):
            raise ValueError(
                "Another process cannot write to memory://. Use background_type='thread'."
            )
        checked = Options("Checkpointer", options, _REFUSED, self._tiers.root.path)
        self._check_groups = functools.partial(_check_groups, group, coordination_group)
        find_members = default_group if group is None else lambda: group
        timeout = options.get("timeout", DEFAULT_TIMEOUT)
        ranks = PrivateRankGroup(find_members, coordination_group, timeout)
        self._job = Job(self._tiers, checked, ranks)
        self._schedule = Schedule(ranks, save_every, save_interval, stop_on, stop_at)
        self._background = Background(coordination_group)
        self._max_deltas = max_deltas or 0
        self._snapshots = Snapshots(
            ranks,
            self._background,
            keeps_memory=options.get("cache_staged_state_dict", True),
            in_process=background_type == "process",
            is_overlapped=snapshot == "overlapped",
            has_deltas=bool(max_deltas),
        )
        self._calls: list[int] = []  # Their numbers. The first is the one under way.
        self._late_mirror = (
            LateMirror(self._job, self._retention, mirror_every) if mirror_every else None
        )
        self._on_commit = on_commit
        self._report: StepReport | None = None
        self._schedule.open()
        weakref.finalize(self, _release, self._schedule, self._late_mirror).atexit = False

    @property
    def report(self) -> StepReport | None:
        """The report of the latest save or restore that has finished. It does not wait for one."""
        return self._report

    @property
    def should_stop(self) -> bool:
        """Whether `should_save` has asked for the job's last save. Once true, it stays true."""
        return self._schedule.should_stop

    def should_save(self, step: SupportsIndex) -> bool:
        """Whether to save now. All ranks call it after each step, and get the same answer.

        It waits neither for the other ranks nor for a background save.
        """
        if self._schedule.needs_agreement and not self._job.group.job_id:
            self._together(lambda: "should_save", lambda: None)
        seconds = self._report.seconds if self._report else 0
        return self._schedule.should_save(
            _number(step),
            seconds,
            is_saving=self._background.is_running,
            upload_seconds=self._late_mirror.seconds_to_close() if self._late_mirror else 0,
        )

    def save(
        self,
        step: SupportsIndex,
        state: Mapping[str, Any],
        *,
        info: Any = None,
        background: bool = False,
    ) -> None:
        """Saves `state` and each rank's RNG state, then removes the steps that have expired.

        Args:
            state: Tensors, other values and Statefuls, in dicts of any depth.
            info: Anything that is JSON. Rank 0's is stored.
            background: Return as soon as the state is copied. A failure is raised by the next call.
                If that is `save`, it saves first. Without memory for a copy, it saves at once.
        """
        started = time.perf_counter()

        def describe() -> str:
            return f"save({_number(step)}, background={bool(background)})"

        def save() -> tuple[BaseException | None, bool]:
            if earlier := self._meet(describe, state, is_save=True):
                logger.error("An earlier background save has failed: %s", earlier)
            call = RunCall(_number(step), started)
            plan = plan_step(self._job, call, state, info, self._retention)
            snapshot = self._snapshots.take(plan.items, state) if background else None
            if snapshot:
                self._store_in_background(call, plan._replace(items=snapshot.items), snapshot)
            else:
                self._background.forget()
                # Where a snapshot does not fit, neither does a copy of the base.
                self._store(call, plan, run_here, None if background else self._snapshots.base_copy)
            return earlier, bool(snapshot)

        earlier, is_running = self._call(save)
        self._schedule.note_stored(_number(step), time.perf_counter() - started)
        if not is_running:
            self._tell_of_commit()
        if earlier:
            outcome = "is being saved" if is_running else "has been saved"
            kind = type(earlier) if isinstance(earlier, CheckpointError) else CheckpointError
            raise kind(
                f"An earlier background save has failed. Step {_number(step)} {outcome} all the "
                f"same. The cause was: {earlier}"
            ) from earlier

    def restore(
        self,
        state: MutableMapping[str, Any],
        step: SupportsIndex | None = None,
        *,
        rng: bool = True,
    ) -> int | None:
        """Loads `step` in place, or else the newest step that is not damaged.

        It changes nothing in storage. If a save follows, that sets the later steps aside.

        Args:
            rng: Also restore the global random number generators.

        Returns:
            The step, or None if the run has not saved any yet.
        """

        def wanted() -> int | None:
            return None if step is None else _number(step)

        def restore() -> int | None:
            load, without_rng = (
                functools.partial(restore_state, state, with_rng=on) for on in (rng, False)
            )
            restoring = Restoring(self._job, load, without_rng if rng else None, started=started)
            history = self._job.history
            if not (restored := restoring.run(wanted())):
                history.head, history.rolls_back = None, False
                return None
            is_unsure = step is not None or self._job.mirror_outage is not None
            history.note_restored(restored.step, restored.run, may_have_later_steps=is_unsure)
            if self._late_mirror:
                self._late_mirror.after_restore(restored.step, restored.run)
            self._note_restored(restored, started)
            return restored.step

        started = time.perf_counter()
        number = self._together(
            lambda: f"restore(step={wanted()}, rng={bool(rng)})", restore, state
        )
        self._schedule.note_stored(number, time.perf_counter() - started)
        return number

    def follow(
        self, state: MutableMapping[str, Any], *, timeout: float | None = None
    ) -> Iterator[int]:
        """Loads the newest step into `state` and yields its number, and again for each new one.

        It is for a job beside the one that trains, and changes nothing in storage. `state` may be
        a part of what was saved, on any layout. It skips steps that come faster than it takes them.
        Of a delta it fetches only the differences from the step that `state` holds.

        Args:
            timeout: End after this many seconds without a new step. By default, never.
        """
        _check_state(state)
        return self._follower(state, timeout).steps()

    def updates(
        self, state: MutableMapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> Iterator[Update]:
        """As `follow`, but yields each step as an update, which has not touched `state` yet.

        An engine serves while the update is fetched, and pauses only for `update.apply()`. An
        update that is not applied is superseded by the next. A step that is no delta of the one in
        `state` is fetched ahead only if each rank's tensors fit into `memory_limit`.

        Args:
            state: By default the follower keeps a copy of the saved model on the host, whose
                changed tensors `stream_weights(update)` yields.
            timeout: End after this many seconds without a new step. By default, never.
        """
        limit = self._job.options.given.get("memory_limit") or DEFAULT_MEMORY_LIMIT
        return self._follower(state, timeout).updates(0 if state is None else limit)

    def pin(self, step: SupportsIndex) -> None:
        """Keeps a committed step, whatever retention says, in this job and in all others."""
        self._together(lambda: f"pin({_number(step)})", lambda: self._job.pin(_number(step)))

    def unpin(self, step: SupportsIndex) -> None:
        """Leaves the step to retention again, from the next save on."""
        self._together(lambda: f"unpin({_number(step)})", lambda: self._job.unpin(_number(step)))

    def states_by_rank(self, step: SupportsIndex, key: str) -> dict[int, Any]:
        """What each rank that saved `step` had under `key`, such as its data loader's state dict.

        All ranks call it together, and each gets them all. Their tensors are whole, on the CPU.

        Args:
            key: A key of the saved state. Dots lead into its dicts, as in `"data.loader"`.
        """

        def describe() -> str:
            if not isinstance(key, str):
                raise TypeError(f"key must be a string, not {type(key).__name__}")
            return f"states_by_rank({_number(step)}, {key!r})"

        def read() -> dict[int, Any]:
            by_rank: dict[int, Any] = {}
            load = functools.partial(load_by_rank, [(key,), tuple(key.split("."))], by_rank)
            Restoring(self._job, load).run(_number(step))
            return by_rank

        return self._together(describe, read)

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        run = self._look(None)
        for error in filter(None, (folder.error for folder in run.folders)):
            if not isinstance(error, AccessDeniedError):
                raise error
            warn(f"A step is left out, because it cannot be read. {error}")
        return run.steps()

    def best_step(self) -> int | None:
        """The best committed step by `best_by`, or else by what the run was saved with."""
        run = self._look(None)
        retention = self._retention if self._retention.best_by else Retention.recorded(run)
        if run.steps() and not retention.best_by:
            raise ValueError("best_step needs best_by=, the key of info that ranks the steps.")
        return next(iter(retention.best_steps(run)), None)

    def info(self, step: SupportsIndex) -> Any:
        """What `save` was given as `info`."""
        return self._find(_number(step))[0].info

    def path(self, step: SupportsIndex) -> str:
        """The folder of a committed step. What you put into it expires with the step."""
        record, run = self._find(_number(step))
        holders = {folder.tier for folder in run.having("committed") if folder.id == record.id}
        tier: TierName = "root" if "root" in holders else "mirror"
        return self._tiers[tier].path_of(run.name_of(record, tier))

    def wait(self) -> None:
        """Returns when no save is running, and raises the last one's error if it failed."""
        self._background.wait()

    def wait_for_snapshot(self) -> None:
        """Returns when the weights may change. Only `snapshot="overlapped"` needs it.

        An optimizer's step waits by itself. Call this before other code that changes weights.
        """
        self._snapshots.fence.wait()

    def close(self, *, timeout: float | None = None) -> None:
        """Waits, and frees the process group, the snapshot and the signals. All ranks call it.

        Args:
            timeout: Under `mirror_every` it uploads the last step, and gives up with a warning
                this many seconds after the last save has ended, or at `stop_at`.
        """
        _check_timeout(timeout)
        self._refuse_in_callback()
        self._background.join()
        if not self._calls:  # Otherwise this is a signal handler, and that call goes on after it.
            try:
                self._snapshots.close()
                self._job.close()
                if self._late_mirror:
                    self._late_mirror.close(timeout, self._schedule.stop_at)
            finally:
                self._schedule.close()
        self.wait()

    def __enter__(self) -> "Checkpointer":
        self._schedule.open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            # After an error, the other ranks may not be there to finish an upload.
            self.close(timeout=None if error is None or isinstance(error, SystemExit) else 0)
        except Exception as failure:
            if error is None:
                raise
            logger.error("The last background save failed too: %s", failure)

    def _follower(self, state: MutableMapping[str, Any] | None, timeout: float | None) -> Follower:
        def together(name: str, work: Callable[[], T]) -> T:
            return self._together(lambda: name, work, checked)

        _check_timeout(timeout)
        _check_state(checked := {} if state is None else state)
        return Follower(self._job, Followed(state), timeout, together, self._note_restored)

    def _note(self, operation: Literal["save", "restore"], call: RunCall, sizes: Sizes) -> None:
        seconds = time.perf_counter() - call.started
        self._report = StepReport(
            operation=operation,
            step=call.step,
            seconds=seconds,
            blocked_seconds=call.blocked_seconds or seconds,
            raw_bytes=sizes.raw,
            stored_bytes=sizes.stored,
            mirror_lag=self._late_mirror.lag(call.step) if self._late_mirror else None,
            base_step=sizes.base_step,
        )

    def _note_restored(self, restored: Restored, started: float) -> None:
        self._note("restore", RunCall(restored.step, started), restored.sizes)
        if (record := restored.run.committed(restored.step)) and record.non_finite:
            warn(non_finite_notice(restored.run, record))

    def _tell_of_commit(self) -> None:
        """Calls `on_commit`, whose error on one rank must not take that out of step."""
        if self._on_commit and (report := self._report):
            try:
                self._on_commit(report)
            except Exception as error:
                warn(f"Step {report.step} has committed, but on_commit raised {error!r}.")

    def _refuse_in_callback(self) -> None:
        if self._background.is_caller:
            raise CheckpointError(
                "During a background save, on_commit cannot make a call of all ranks."
            )

    def _call(self, work: Callable[[], T]) -> T:
        """Runs a collective call. A signal handler may make one while this only waits."""
        self._refuse_in_callback()
        self._check_groups()
        call = self._job.group.count_call()
        self._background.await_turn()
        try:
            self._calls.append(call)
            if self._calls[0] != call:
                raise CheckpointError(
                    "This Checkpointer is in the middle of a save or restore, and cannot begin "
                    "another. In a signal handler, set a flag, and save when the loop sees it."
                )
            self._background.join()
            result = self._telling_ranks(work)
            self._calls.remove(call)
        except BaseException:  # Not `finally`, whose first line could be the one to be interrupted.
            if call in self._calls:
                self._calls.remove(call)
            raise
        return result

    def _telling_ranks(self, work: Callable[[], T], *, in_background: bool = False) -> T:
        try:
            return work()
        except BaseException as error:
            # A save that has got to its thread goes on, and the ranks stay in step.
            is_over = in_background or not self._background.is_running
            located(error, checkpoint=self._tiers.root.url)
            if is_over and (cause := self._job.group.give_up(error)) is not error:
                raise cause from error
            raise

    def _meet(
        self, describe: Callable[[], str], state: object, *, is_save: bool = False
    ) -> BaseException | None:
        """Has the ranks agree on the call, and tells all if the last background save failed."""

        def arrive() -> tuple[str, BaseException | None]:
            _check_state(state)
            failure = self._background.failure()
            return describe(), failure and portable(failure)

        def combine(arrivals: list[BaseException | None]) -> BaseException | None:
            failures = list(filter(None, arrivals))
            return main_failure(failures) if failures else None

        return self._job.begin_call(self._calls[0], arrive, combine, is_save=is_save)

    def _together(
        self, describe: Callable[[], str], work: Callable[[], T], state: object = {}
    ) -> T:
        """Runs any collective call but a save."""

        def call() -> T:
            earlier = self._meet(describe, state)
            self._background.forget()
            if earlier:
                raise earlier
            result = work()
            self._job.group.end_call()
            return result

        return self._call(call)

    def _store(
        self, call: RunCall, plan: StepPlan, run_writer: RunWriter, base_copy: BaseCopy | None
    ) -> None:
        of_job = self._job, self._retention, self._late_mirror, self._max_deltas
        self._note("save", call, Saving(*of_job, base_copy, call, plan, run_writer).run())
        self._job.group.end_call()

    def _store_in_background(self, call: RunCall, plan: StepPlan, snapshot: Snapshot) -> None:
        stall = time.perf_counter() - call.started

        def store() -> None:
            blocked = call._replace(
                blocked_seconds=stall + snapshot.complete(self._snapshots.fence)
            )
            self._store(blocked, plan, snapshot.run_writer, self._snapshots.base_copy)

        def store_and_tell() -> None:
            self._telling_ranks(store, in_background=True)
            self._tell_of_commit()

        work = self._job.group.for_another_thread(store_and_tell)
        self._background.forget()
        self._background.start(work)

    def _look(self, step: int | None) -> Run:
        """Examines `step`, or all steps. It reports none only if nothing was changing."""
        self.wait()
        runs: list[Run] = []
        while len(runs) < _MOST_LOOKS:
            scans = [self._tiers.root.scan(), *self._scan_of_mirror()]
            for scan in scans:
                scan.examine(scan.steps.values() if step is None else [step])
            runs.append(merged([*(scan.run() for scan in scans), self._job.on_other_nodes]))
            runs[-1].check_is_one(repr(self._tiers.root.url))
            if step is not None or runs[-1].steps() or runs[-3:] == [runs[-1]] * 3:
                break
        return runs[-1]

    def _scan_of_mirror(self) -> list[Scan]:
        try:
            return [self._tiers.mirror.scan()] if self._tiers.mirror else []
        except StorageError as error:
            if not self._late_mirror:
                raise
            warn(f"The mirror cannot be reached, so only the root was used. {error}")
            return []

    def _find(self, step: int) -> tuple[StepRecord, Run]:
        run = self._look(step)
        if record := run.committed(step):
            return record, run
        raise self._job.history.absence(step, self._look(None) if run.unexamined else run)


def _release(schedule: Schedule, late_mirror: LateMirror | None) -> None:
    """Ends what would outlive a `Checkpointer` that is dropped. It waits for no other rank."""
    schedule.remove_handlers()
    if late_mirror:
        late_mirror.stop_retrying()


def _number(step: SupportsIndex) -> int:
    if isinstance(step, bool) or not isinstance(step, SupportsIndex):
        raise TypeError(f"step must be an integer, not {type(step).__name__}")
    if not 0 <= (number := operator.index(step)) < 2**63:
        raise ValueError(f"step must be from 0 to 2**63 - 1, not {number}")
    return number


def _check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")


def _check_groups(group: Any, coordination_group: Any) -> None:
    if group is not None and group not in all_groups():
        raise ValueError("group must be a live process group that this rank is in.")
    if coordination_group is not None and (
        coordination_group not in all_groups()
        or RankGroup(coordination_group).job_ranks != RankGroup(group or default_group()).job_ranks
    ):
        raise ValueError(
            "coordination_group must be a live group of all ranks that take part, in order."
        )


def _check_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, such as {{'net': ...}}, not {type(state).__name__}")
    list(state_tree.statefuls(state))  # refuses one that is out of reach
    if taken := [key for key in state if str(key).startswith(RNG_KEY_PREFIX)]:
        raise ValueError(f"Checkpointer keeps RNG state under the keys {some_of(taken)}.")
