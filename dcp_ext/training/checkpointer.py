"""A training run's checkpoints: numbered steps, resuming, retention and background saves."""

import functools
import json
import operator
from collections.abc import Callable, Mapping, MutableMapping
from types import TracebackType
from typing import Any, Literal, SupportsIndex

from dcp_ext.errors import logger, some_of
from dcp_ext.storage.locations import PathLike
from dcp_ext.storage.writer import CheckpointWriter
from dcp_ext.training import rng as generators
from dcp_ext.training import state_tree
from dcp_ext.training.background import Background
from dcp_ext.training.history import History
from dcp_ext.training.job import Job
from dcp_ext.training.options import Options
from dcp_ext.training.place import Place
from dcp_ext.training.process_type import in_line
from dcp_ext.training.restoring import Restoring
from dcp_ext.training.retention import Retention
from dcp_ext.training.run import Run, merged
from dcp_ext.training.run_files import MAX_INFO_SIZE, Record
from dcp_ext.training.saving import Saving

_REFUSED = {
    "fallback": "it restores from mirror=",
    "overwrite": "it never replaces a step that the job has not saved or restored",
    "flatten_state_dict": "it always flattens",
}


class Checkpointer:
    """Saves a run's steps to `root/checkpoint-{step}`, and resumes from the newest sound one.

    All ranks call `save` and `restore` together. A rank may call the other methods alone. Errors
    are ordinary exceptions, the same on every rank.

    Args:
        root: A local directory, the same path on each node's own disk, or an fsspec URL.
        keep_last: How many of the newest steps to keep. By default, all.
        keep_every: Also keep the steps that are multiples of this.
        background_type: Whether background saves are written by a `"thread"`, or by DCP's
            `"process"`, which does not compete with training for the interpreter.
        options: Of `CheckpointWriter`, `CheckpointReader` and the two planners. `mirror` is a
            second root, which restores fall back on.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        background_type: Literal["thread", "process"] = "thread",
        **options: Any,
    ) -> None:
        if background_type not in ("thread", "process"):
            raise ValueError(
                f"background_type must be 'thread' or 'process', not {background_type!r}"
            )
        self._in_process = background_type == "process"
        self._retention = Retention(keep_last, keep_every)
        self._place = Place(root, options)
        options = {"cache_staged_state_dict": True, **options}
        self._options = Options("Checkpointer", options, _REFUSED, self._place.root)
        self._history = History(self._place.url)
        self._background = Background()
        self._job: Job | None = None
        self._stager: CheckpointWriter | None = None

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
        """
        job = self._join(lambda: f"save({_number(step)}, background={bool(background)})", state)
        in_process = background and self._in_process and job.team.group is not None

        def collect() -> tuple[Saving, dict[str, Any]]:
            plain = state_tree.expanded(state)
            plain[generators.key_of(job.team.rank)] = generators.capture()
            saving = Saving(job, self._retention, _number(step), _as_json(info), in_process)
            return saving, self._snapshot(plain) if background else plain

        saving, plain = job.team.run(collect)
        if background:
            run = functools.partial(saving.run, plain)
            self._background.start(in_line(run) if in_process else run)
        else:
            saving.run(plain)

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

        job = self._join(lambda: f"restore(step={wanted()}, rng={bool(rng)})", state)
        return Restoring(job, state, rng).run(wanted())

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return self._look().steps()

    def info(self, step: SupportsIndex) -> Any:
        """What `save` was given as `info`."""
        return self._find(_number(step), self._look()).info

    def path(self, step: SupportsIndex) -> str:
        """The folder of a committed step. What you put into it expires with the step."""
        run = self._look()
        record = self._find(_number(step), run)
        in_mirror = all(f.in_mirror for f in run.having("committed") if f.id == record.id)
        name = run.name_for(record.step, record.id, in_mirror=in_mirror)
        return self._place.path_of(name, in_mirror=in_mirror)

    def wait(self) -> None:
        """Returns when no save is running, and raises the last one's error if it failed."""
        self._background.wait()

    def close(self) -> None:
        """As `wait`, and frees the process group and the snapshot's memory. For all ranks."""
        self._background.join()
        job, self._job, self._stager = self._job, None, None
        if job:
            job.team.close()
        self.wait()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.close()
        except Exception as failure:
            if error is None:
                raise
            logger.error("The last background save failed too: %s", failure)

    def _join(self, describe: Callable[[], str], state: object) -> Job:
        """Begins a collective call, once the ranks agree on it and the last save has succeeded."""
        self._background.join()
        self._job = self._job or Job(self._place, self._options, self._history)

        def arrive() -> str:
            self.wait()
            _check_state(state)
            return describe()

        self._job.team.gather(arrive, _check_same_call)
        return self._job

    def _snapshot(self, state: dict[str, Any]) -> dict[str, Any]:
        # One stager for all saves, since it may keep its buffers.
        self._stager = self._stager or self._options.make(CheckpointWriter, path=self._place.root)
        return self._stager.stage(state)

    def _look(self) -> Run:
        self.wait()
        runs = [self._place.scan(), self._job.on_other_nodes if self._job else Run()]
        return merged([*runs, self._place.scan(in_mirror=True)] if self._place.mirror else runs)

    def _find(self, step: int, run: Run) -> Record:
        if record := run.committed(step):
            return record
        raise self._history.absence(step, run)


def _number(step: SupportsIndex) -> int:
    if isinstance(step, bool) or not isinstance(step, SupportsIndex):
        raise TypeError(f"step must be an integer, not {type(step).__name__}")
    if not 0 <= (number := operator.index(step)) < 2**63:
        raise ValueError(f"step must be from 0 to 2**63 - 1, not {number}")
    return number


def _check_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, such as {{'net': ...}}, not {type(state).__name__}")
    list(state_tree.statefuls(state))  # refuses one that is out of reach
    if taken := [key for key in state if str(key).startswith(generators.KEY_PREFIX)]:
        raise ValueError(f"Checkpointer keeps RNG state under the keys {some_of(taken)}.")


def _check_same_call(calls: list[str]) -> None:
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise ValueError(f"Rank 0 calls {calls[0]}, but rank {rank} calls {call}.")


def _as_json(info: Any) -> Any:
    """A copy, as `info` will come back."""
    try:
        text = json.dumps(info)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"info must be JSON: {error}. For a tensor, use .item().") from None
    if len(text) > MAX_INFO_SIZE:
        raise ValueError(f"info has over {MAX_INFO_SIZE} bytes. Put large values in the state.")
    return json.loads(text)
