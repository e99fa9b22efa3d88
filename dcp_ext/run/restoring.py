"""The restoring of a run: which step, from which folders, and what if it is damaged."""

import time
from collections.abc import Collection, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dcp_ext.compat.internals import load_plain_state
from dcp_ext.distributed.collective import unwrapped
from dcp_ext.distributed.store import STALL_FACTOR
from dcp_ext.engine.discovery import committed_save_id, find_metadata
from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    OverLimitError,
    warn,
)
from dcp_ext.format import names
from dcp_ext.format.manifest import RunStep
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX
from dcp_ext.fs.directory import MissingFileError
from dcp_ext.load.reader import DEFAULT_TIMEOUT, CheckpointReader
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.renaming import renamed
from dcp_ext.run import run_files
from dcp_ext.run.job import Job, finished
from dcp_ext.run.run_files import RECORD, StepRecord
from dcp_ext.run.scan import Run
from dcp_ext.state import rng, state_tree
from dcp_ext.state.model import refuse_meta
from dcp_ext.state.optimizer import SavedForms
from dcp_ext.state.train_state import TrainState, load_target
from dcp_ext.tensors.tree import KeyPath

# What a load meets if its step expires or is replaced meanwhile.
_MAY_BE_A_RACE = (CheckpointNotFoundError, CorruptCheckpointError, MissingFileError)
_FEWEST_ATTEMPTS = 8


class _Attempt(NamedTuple):
    run: Run
    step: int | None  # None if there is none to try
    error: CheckpointError | None


class _Saved(NamedTuple):
    """What the ranks must know of a step's metadata before they load it."""

    save_id: str
    run_step: RunStep | None
    world_size: int | None
    saved_forms: dict[KeyPath, SavedForms]  # of each TrainState's optimizer


@dataclass(frozen=True)
class Restoring:
    job: Job
    state: MutableMapping[str, Any]
    with_rng: bool

    def run(self, wanted: int | None) -> int | None:
        job, history = self.job, self.job.history
        damage: dict[int, CorruptCheckpointError] = {}
        while True:
            run, step, error = self._until_certain(wanted, damage)
            if step is not None and error is None:
                history.go_back_to(step, run)
                for skipped in filter(step.__lt__, damage):
                    warn(
                        f"Step {skipped} is damaged, so step {step} was restored. {damage[skipped]}"
                    )
                return step
            if step is not None and type(error) is CorruptCheckpointError:
                damage[step] = error
            elif error:
                raise error
            if step is None or wanted is not None:
                break
        if not damage:
            return None
        newest = max(damage)
        # Replicas may stand in for all of a lost disk but its ranks' RNG state.
        if self.with_rng and job.options.given.get("replicas", "once") != "once":
            with suppress(CorruptCheckpointError):
                self._restore(newest, run, with_rng=False)
                history.go_back_to(newest, run)
                warn(f"Step {newest} was restored without its RNG state. {damage[newest]}")
                return newest
        if wanted is not None:
            raise damage[newest]
        raise CorruptCheckpointError(
            f"Every step of {job.location.url!r} is damaged. Step {newest}: {damage[newest]}"
        ) from damage[newest]

    def _until_certain(self, wanted: int | None, damaged: Collection[int]) -> _Attempt:
        """Restores a step, or finds twice that it cannot while the run stays the same.

        Another job may be saving and removing steps, and no listing is atomic. A passing failure
        must not cost a step either.
        """
        time_limit = STALL_FACTOR * self.job.options.given.get("timeout", DEFAULT_TIMEOUT)
        started, failed = time.monotonic(), list[_Attempt]()
        while True:
            run = self.job.survey_to_read(lambda run: _to_examine(run, wanted, damaged))
            if len(failed) >= 2 and all(_still_holds(each, run, wanted) for each in failed[-2:]):
                return failed[-1]
            if len(failed) >= _FEWEST_ATTEMPTS and self.job.team.decide(
                lambda: time.monotonic() - started > time_limit
            ):
                raise CheckpointNotFoundError(
                    f"Steps of {self.job.location.url!r} expire faster than they load: "
                    f"{len(failed)} attempts failed. Raise keep_last in the job that saves them."
                )
            attempt = self._attempt(run, wanted, damaged)
            if attempt.step is not None and attempt.error is None:
                return attempt
            failed.append(attempt)

    def _attempt(self, run: Run, wanted: int | None, damaged: Collection[int]) -> _Attempt:
        try:
            step = self.job.history.newest(run, damaged) if wanted is None else wanted
        except CheckpointError as error:
            return _Attempt(run, None, error)
        try:
            if step is not None:
                self._restore(step, run, with_rng=self.with_rng)
        except OverLimitError:
            raise
        except _MAY_BE_A_RACE as error:
            return _Attempt(run, step, error)
        return _Attempt(run, step, None)

    def _restore(self, step: int, run: Run, *, with_rng: bool) -> None:
        job, team = self.job, self.job.team
        record = run.committed(step)
        if not record:
            raise job.history.absence(step, run)
        saved, from_mirror = self._identify(record, run)

        def target_of(path: KeyPath, each: Any) -> Any:
            forms = saved.saved_forms.get(path)
            target = each.state_dict() if forms is None else load_target(each, forms)
            if isinstance(each, TrainState | nn.Module):
                refuse_meta(target.get("model", {}) if isinstance(each, TrainState) else target)
            return target

        reader = team.run(lambda: self._reader(record, run, saved.save_id, from_mirror))
        target = team.run(lambda: state_tree.expanded(self.state, target_of))
        world_size = saved.world_size or record.world_size
        rng_key = rng.key_of(team.rank) if with_rng and team.rank < world_size else None
        if rng_key:
            target[rng_key] = None
        planner, group = self._planner(), team.group
        with state_tree.containers_kept_on_failure(target), unwrapped(team.rank):
            load_plain_state(target, reader, group, no_dist=group is None, planner=planner)
        team.run(lambda: state_tree.put_back(self.state, target))
        # Last, because a data loader draws random numbers when it is restored.
        team.run(lambda: rng.restore(target[rng_key]) if rng_key else None)
        if with_rng and team.size > world_size:
            warn(
                f"Step {step} has RNG state for {world_size} of these {team.size} ranks. "
                "The others keep the state that they had."
            )
        if saved.run_step and saved.run_step.record_id != record.id:
            warn(
                f"The data of step {step} is of another save of that step than its {RECORD}, so "
                "info() may be wrong. Two jobs saved it at once, or its files were copied in."
            )

    def _planner(self) -> LocalityLoadPlanner:
        options = self.job.options
        if not (rename := options.given.get("rename")):
            return options.make(LocalityLoadPlanner)
        return options.make(
            LocalityLoadPlanner,
            rename=lambda key: key if key.startswith(RNG_KEY_PREFIX) else renamed(key, rename),
        )

    def _identify(self, record: StepRecord, run: Run) -> tuple[_Saved, bool]:
        """Also says whether only the mirror has the step, since the root has another's files."""
        for from_mirror in (False, True)[: 1 + bool(self._path_in_mirror(record, run))]:
            saved = self._read_metadata(record, run, from_mirror)
            if (saved_as := saved.run_step) is None or saved_as.step == record.step:
                return saved, from_mirror
            other = saved_as.step
        raise CorruptCheckpointError(
            f"Step {record.step} of {self.job.location.url!r} holds the files of step {other}."
        )

    def _read_metadata(self, record: StepRecord, run: Run, from_mirror: bool) -> _Saved:
        team = self.job.team
        paths = [
            path
            for path, each in state_tree.statefuls(self.state)
            if isinstance(each, TrainState) and each.optimizer is not None
        ]
        wanted = team.gather(lambda: paths, lambda all_paths: {p for of in all_paths for p in of})
        if self.job.options.given.get("rename"):
            wanted = set()

        def read() -> _Saved | CheckpointError:
            try:
                found = find_metadata(*self._reader(record, run, None, from_mirror)._directories())
            except _MAY_BE_A_RACE as error:
                return error
            manifest = found.catalog.manifest
            return _Saved(
                found.save_id,
                manifest.run_step if manifest else None,
                manifest.world_size if manifest else None,
                {path: _forms_of(found.catalog.metadata, path) for path in wanted},
            )

        def any_of(results: list[_Saved | CheckpointError]) -> _Saved | CheckpointError:
            damage = (each for each in results if isinstance(each, CorruptCheckpointError))
            return next((r for r in results if isinstance(r, _Saved)), next(damage, results[0]))

        saved = team.decide(read)
        if not isinstance(saved, _Saved) and self.job.location.is_local() and team.size > 1:
            saved = team.gather(read, any_of)  # Rank 0 may be on a new node, whose disk is empty.
        if not isinstance(saved, _Saved):
            raise saved
        return saved

    def _reader(
        self, record: StepRecord, run: Run, save_id: str | None, from_mirror: bool
    ) -> CheckpointReader:
        location, in_mirror = self.job.location, self._path_in_mirror(record, run)
        if from_mirror:
            return self.job.options.make(CheckpointReader, path=in_mirror)
        name = run.name_of(record, in_mirror=False)
        if location.is_local() and self._is_stale(name, record, save_id):
            name = run.free_name(record.step, in_mirror=False)
        return self.job.options.make(
            CheckpointReader, path=location.path_of(name), fallback=in_mirror
        )

    def _is_stale(self, name: str, record: StepRecord, save_id: str | None) -> bool:
        """A node that missed a rollback has the abandoned save under that name."""
        folder = self.job.location.open().child(name)
        with suppress(MissingFileError, CorruptCheckpointError):
            if run_files.read(folder, RECORD, StepRecord).id != record.id:
                # Two jobs that saved the step at once may each have written some node's record.
                return save_id is None or not (
                    folder.size(names.marker(save_id)) is not None
                    or committed_save_id(folder) == save_id
                )
        return False

    def _path_in_mirror(self, record: StepRecord, run: Run) -> str | None:
        if not any(folder.in_mirror and folder.id == record.id for folder in run.folders):
            return None
        return self.job.location.path_of(run.name_of(record, in_mirror=True), in_mirror=True)


def _to_examine(run: Run, wanted: int | None, damaged: Collection[int]) -> Collection[int]:
    if wanted is None:
        return run.next_to_examine({folder.step for folder in finished(run)} - {*damaged}, 1)
    # If it does not exist, the error names those that do.
    return [wanted] if wanted in run.all_numbers() else run.unexamined


def _still_holds(attempt: _Attempt, run: Run, wanted: int | None) -> bool:
    def view(run: Run) -> object:
        if attempt.step is None:
            return run
        later = {step for step in run.steps() if step > attempt.step} if wanted is None else None
        return [folder for folder in run.folders if folder.step == attempt.step], later

    return view(attempt.run) == view(run)


def _forms_of(metadata: Any, path: KeyPath) -> SavedForms:
    prefix = (*map(str, path), "optimizer")
    forms = {}
    for key, saved_path in (metadata.planner_data or {}).items():
        if saved_path[: len(prefix)] == prefix:
            entry = metadata.state_dict_metadata[key]
            is_tensor = isinstance(entry, TensorStorageMetadata)
            form = (entry.size, entry.properties.dtype) if is_tensor else None
            forms[saved_path[len(prefix) :]] = form
    return forms
