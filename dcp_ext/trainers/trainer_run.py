"""What both adapters need of a run: its options, its steps by path, and how a job stops."""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeVar

import torch.distributed as dist

from dcp_ext.audit.records import StepReport
from dcp_ext.distributed.collective import whole_job
from dcp_ext.drop_in.options import CheckpointerOptions
from dcp_ext.errors import CheckpointExistsError, logger, warn
from dcp_ext.fs.locations import PathLike, normalise, split_name
from dcp_ext.fs.secrets import redact_url
from dcp_ext.run.checkpointer import Checkpointer
from dcp_ext.run.run_files import LIVE_FOLDER

T = TypeVar("T")

_STOPPED = 128 + signal.SIGTERM  # With status 0, a scheduler would count the job as done.


class RunOptions(CheckpointerOptions, total=False):
    """The keyword arguments of `Checkpointer`, which describes them, except `group`."""

    keep_last: int | None
    keep_every: int | None
    keep_best: int | None
    best_by: str | None
    best_mode: Literal["min", "max"]
    save_every: int | None
    save_interval: float | None
    stop_on: Iterable[int] | int
    stop_at: float | None
    mirror_every: int | None
    max_deltas: int | None
    on_commit: Callable[[StepReport], object] | None
    background_type: Literal["thread", "process"]
    snapshot: Literal["blocking", "overlapped"]
    coordination_group: dist.ProcessGroup | None


class Keeping(NamedTuple):
    """Which steps the trainer's own settings keep."""

    last: int | None  # None for all
    best: int = 1
    metric: str | None = None
    mode: str = "min"


class Step(NamedTuple):
    root: str | None  # None for the trainer's run
    number: int


class TrainerRun:
    """A trainer's `Checkpointer`, whose options are the user's over the trainer's settings."""

    def __init__(self, root: PathLike, given: RunOptions, keeping: Keeping) -> None:
        if "group" in given:
            raise TypeError("attach does not take group=: a trainer saves on all of its ranks.")
        options: dict[str, Any] = {"stop_on": [signal.SIGTERM], "keep_last": keeping.last}
        if keeping.metric and given.get("best_by", keeping.metric) == keeping.metric:
            options |= {"best_by": keeping.metric, "best_mode": keeping.mode}
        options |= given
        if options.get("best_by") and (options["keep_last"] or options.get("keep_every")):
            options.setdefault("keep_best", keeping.best)
        if isinstance(options["stop_on"], Iterable) and not isinstance(options["stop_on"], str):
            options["stop_on"] = list(options["stop_on"])
        self.checkpoints = Checkpointer(root, **options)
        self.checkpoints.close()  # Signals are caught only while it trains, in a `with` block.
        self.root, self.options = normalise(root), options
        self.best_by: str | None = options.get("best_by")
        self._unchecked_best_by = given.get("best_by")
        self.has_own_schedule = bool(options.get("save_every") or options.get("save_interval"))

    @property
    def stops_on_sigterm(self) -> bool:
        signals = self.options["stop_on"]
        return signal.SIGTERM in (signals if isinstance(signals, list) else [signals])

    @property
    def name(self) -> str:
        """The root as it is stored and shown, without credentials."""
        return _public_name(self.root)

    def path_of(self, step: int) -> str:
        """The name by which the trainer knows a step."""
        return f"{self.name}/checkpoint-{step}"

    def relocated(self, path: str, old_name: str, start: Step | None) -> str:
        """Where a step is now, if the run that holds `start` had `old_name` when it was named."""
        parent, _, folder = path.rpartition("/")
        if parent != old_name or not LIVE_FOLDER.fullmatch(folder):
            return path
        return f"{_public_name(start.root) if start and start.root else self.name}/{folder}"

    def step_at(self, path: Any, *aliases: PathLike) -> Step | None:
        """The step that a number or a path names. `aliases` also stand for this run's root."""
        if isinstance(path, SupportsIndex):
            return Step(None, path.__index__())
        parent, name = split_name(os.fspath(path).rstrip("/"))
        if not (found := LIVE_FOLDER.fullmatch(name)):
            return None
        is_own = _public_name(parent) in map(_public_name, (self.root, *aliases))
        return Step(None if is_own else str(parent), int(found[1]))

    def reader(self, root: str | None = None) -> Checkpointer:
        """Another `Checkpointer`, so that a look at a step does not roll the run back."""
        options: dict[str, Any] = self.options | {"stop_on": ()}
        if root:
            options |= {"mirror": None, "mirror_every": None}
        return Checkpointer(root or self.root, **options)

    def restore(self, state: dict[str, Any], step: Step | None) -> int | None:
        """Restores the step from which training goes on: `step`, or else the newest."""
        if not (step and step.root):
            return self.checkpoints.restore(state, step.number if step else None)
        self.refuse_steps_after(step.number)
        with self.reader(step.root) as other:
            return other.restore(state, step.number)

    def newest_step(self) -> int:
        """As this rank sees the run. -1 if it has no step."""
        return max(self.checkpoints.steps(), default=-1)

    def wants_last_step(self) -> bool:
        """Without it, a restart would train the end again. False for a job that never saves."""
        return self.has_own_schedule or on_rank_0(self.newest_step) >= 0

    def refuse_steps_after(self, start: int) -> None:
        """For a start from elsewhere, which would otherwise fail only at its first save."""
        if (newest := on_rank_0(self.newest_step)) > start:
            raise CheckpointExistsError(
                f"Training is to start at step {start}, but {self.name!r} already "
                f"has step {newest}. To go on with that run, name no checkpoint to resume from. "
                "To begin another, give attach another root."
            )

    def check_best_by(self, logged: Iterable[str]) -> None:
        """Warns once if the user's metric is unknown. It may be mistyped, or only come later."""
        name, self._unchecked_best_by = self._unchecked_best_by, None
        if name and name not in (known := set(logged)):
            warn(
                f"best_by is {name!r}, which the trainer has not logged so far. Until it does, no "
                f"step is kept as the best. It has logged {sorted(known)}."
            )

    def exit_if_stopped(self, step: int) -> None:
        if self.checkpoints.should_stop:
            self.checkpoints.wait()
            logger.warning("Step %d is saved. Exiting, so that the job can be restarted.", step)
            sys.exit(_STOPPED)


def _public_name(root: PathLike) -> str:
    path = normalise(root)
    return os.path.realpath(path) if isinstance(path, Path) else redact_url(path).rstrip("/")


def from_all_ranks(value: T) -> list[T]:
    """Gathers on the trainer's own process group."""
    return whole_job().gather(lambda: value, list)


def on_rank_0(look: Callable[[], T]) -> T:
    """Has one rank look at storage, and gives its result or its error to all."""
    return whole_job().broadcast(look)
