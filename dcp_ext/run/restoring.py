"""The restoring of a run: which step, from which folders, and what if it is damaged."""

import functools
import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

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
from dcp_ext.fs.directory import MissingFileError
from dcp_ext.run import run_files
from dcp_ext.run.job import Job
from dcp_ext.run.loading import Folders, OpenStep, Sizes
from dcp_ext.run.run_files import RECORD, StepRecord
from dcp_ext.run.scan import TIERS, Run, TierName, finished

# What a load meets if its step expires or is replaced meanwhile.
MAY_BE_A_RACE = (CheckpointNotFoundError, CorruptCheckpointError, MissingFileError)
_FEWEST_ATTEMPTS = 8


class Restored(NamedTuple):
    step: int
    run: Run  # as it was then
    sizes: Sizes


class _Saved(NamedTuple):
    """What the ranks must know of a step's metadata before they load it."""

    save_id: str
    run_step: RunStep | None
    world_size: int | None
    base_step: int | None
    tier: TierName


class _Attempt(NamedTuple):
    run: Run
    step: int | None  # None if there is none to try
    error: CheckpointError | None = None
    saved: _Saved | None = None
    sizes: Sizes | None = None  # if it has loaded


@dataclass(frozen=True)
class Restoring:
    """Finds a step and has `load` load it, or else `without_rng`, if that is given."""

    job: Job
    load: Callable[[OpenStep], Sizes]
    without_rng: Callable[[OpenStep], Sizes] | None = None
    is_patient: bool = False  # with steps that expire faster than they load
    started: float = field(default_factory=time.perf_counter)

    def run(self, wanted: int | None) -> Restored | None:
        job = self.job
        damage: dict[int, CorruptCheckpointError] = {}
        while True:
            run, step, error, _, sizes = self._until_certain(wanted, damage)
            if step is not None and sizes:
                job.warn_of_outage()
                for skipped in filter(step.__lt__, damage):
                    warn(
                        f"Step {skipped} is damaged, so step {step} was restored. {damage[skipped]}"
                    )
                return Restored(step, run, sizes)
            if job.mirror_outage:  # It may have what the root lacks.
                raise job.mirror_outage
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
        if self.without_rng and job.options.given.get("replicas", "once") != "once":
            with suppress(CorruptCheckpointError):
                sizes = self._restore(newest, run, self._identify(newest, run), self.without_rng)
                warn(f"Step {newest} was restored without its RNG state. {damage[newest]}")
                return Restored(newest, run, sizes)
        if wanted is not None:
            raise damage[newest]
        raise CorruptCheckpointError(
            f"Every step of {job.tiers.root.url!r} is damaged. Step {newest}: {damage[newest]}"
        ) from damage[newest]

    def _until_certain(self, wanted: int | None, damaged: Collection[int]) -> _Attempt:
        """Restores a step, or finds twice that it cannot while the run stays the same.

        Another job may be saving and removing steps, and no listing is atomic. A passing failure
        must not cost a step either.
        """
        time_limit = math.inf if self.is_patient else STALL_FACTOR * self.job.timeout
        started, failed = time.monotonic(), list[_Attempt]()
        while True:
            # Rank 0 looks for all, until there is any trouble.
            alone = self.job.has_one_root and not (failed or damaged)
            attempt = self.job.lead(lambda: self._choose(wanted, damaged), alone=alone)
            run = attempt.run
            if len(failed) >= 2 and all(_still_holds(each, run, wanted) for each in failed[-2:]):
                return failed[-1]
            if len(failed) >= _FEWEST_ATTEMPTS and self.job.group.broadcast(
                lambda: time.monotonic() - started > time_limit
            ):
                raise CheckpointNotFoundError(
                    f"Steps of {self.job.tiers.root.url!r} expire faster than they load: "
                    f"{len(failed)} attempts failed. Raise keep_last in the job that saves them."
                )
            if (attempt := self._tried(attempt)).sizes:
                return attempt
            failed = (
                [*failed[-_FEWEST_ATTEMPTS:], attempt] if self.is_patient else [*failed, attempt]
            )

    def _choose(self, wanted: int | None, damaged: Collection[int]) -> _Attempt:
        run = self.job.survey_to_read(lambda run: self._to_examine(run, wanted, damaged))
        try:
            step = self.job.history.newest(run, damaged) if wanted is None else wanted
        except CheckpointError as error:
            return _Attempt(run, None, error)
        try:
            return _Attempt(run, step, None, None if step is None else self._identify(step, run))
        except OverLimitError:
            raise
        except MAY_BE_A_RACE as error:
            return _Attempt(run, step, error)

    def _tried(self, attempt: _Attempt) -> _Attempt:
        run, step, _, saved, _ = attempt
        if step is None or saved is None:
            return attempt
        try:
            return attempt._replace(sizes=self._restore(step, run, saved, self.load))
        except OverLimitError:
            raise
        except MAY_BE_A_RACE as error:
            return attempt._replace(error=error)

    def _restore(
        self, step: int, run: Run, saved: _Saved, load: Callable[[OpenStep], Sizes]
    ) -> Sizes:
        job, record = self.job, run.committed(step)
        assert record

        def load_from(saved: _Saved) -> Sizes:
            folders = functools.partial(self._folders, record, run, saved.save_id, saved.tier)
            world_size = saved.world_size or record.world_size
            return load(OpenStep(job, step, world_size, folders, self.started, saved.base_step))

        try:
            sizes = load_from(saved)
        except CorruptCheckpointError as error:
            # If the step was saved twice, the mirror may have the first save, whole.
            mirrored = (f.id for f in run.folders_in("mirror", step) if f.status == "committed")
            if saved.tier == "mirror" or record.id not in mirrored:
                raise
            other = self._read_metadata(record, run, "mirror")
            if other.save_id == saved.save_id or _record_id(other) != _record_id(saved):
                raise
            sizes = load_from(other)
            warn(
                f"Step {step} is damaged, so the mirror's earlier save of it was restored. {error}"
            )
        if saved.run_step and saved.run_step.record_id != record.id:
            warn(
                f"The data of step {step} is of another save of that step than its {RECORD}, so "
                "info() may be wrong. Two jobs saved it at once, or its files were copied in."
            )
        return sizes

    def _to_examine(
        self, run: Run, wanted: int | None, damaged: Collection[int]
    ) -> Collection[int]:
        if wanted is None:
            return run.next_to_examine({folder.step for folder in finished(run)} - {*damaged}, 1)
        if wanted not in run.all_numbers():
            return run.unexamined  # The error names those that exist.
        return [wanted]

    def _identify(self, step: int, run: Run) -> _Saved:
        """In the mirror, if the root has the files of another step or run."""
        if not (record := run.committed(step)):
            raise self.job.history.absence(step, run)
        for tier in TIERS if self._path_in_mirror(record, run) else TIERS[:1]:
            saved = self._read_metadata(record, run, tier)
            if not (saved_as := saved.run_step):
                return saved
            if saved_as.run_id != record.timeline.run_id:
                other = "another run"
            elif saved_as.step != record.step:
                other = f"step {saved_as.step}"
            else:
                return saved
        raise CorruptCheckpointError(
            f"Step {record.step} of {self.job.tiers.root.url!r} holds the files of {other}."
        )

    def _read_metadata(self, record: StepRecord, run: Run, tier: TierName) -> _Saved:
        group = self.job.leaders.group

        def read() -> _Saved | CheckpointError:
            try:
                folders = self._folders(record, run, None, tier)
                found = find_metadata(*folders.open(self.job.options.locations(folders.fallback)))
            except MAY_BE_A_RACE as error:
                return error
            manifest = found.catalog.manifest
            return _Saved(
                found.save_id,
                manifest.run_step if manifest else None,
                manifest.world_size if manifest else None,
                next((base.step for base in found.catalog.bases), None),
                tier,
            )

        def any_of(results: list[_Saved | CheckpointError]) -> _Saved | CheckpointError:
            damage = (each for each in results if isinstance(each, CorruptCheckpointError))
            return next((r for r in results if isinstance(r, _Saved)), next(damage, results[0]))

        saved = group.broadcast(read)
        if not isinstance(saved, _Saved) and self.job.tiers.root.is_local and group.size > 1:
            saved = group.gather(read, any_of)  # Rank 0 may be on a new node, whose disk is empty.
        if not isinstance(saved, _Saved):
            raise saved
        return saved

    def _folders(
        self, record: StepRecord, run: Run, save_id: str | None, tier: TierName
    ) -> Folders:
        root, in_mirror = self.job.tiers.root, self._path_in_mirror(record, run)
        if tier == "mirror":
            assert in_mirror
            return Folders(in_mirror)
        name = run.name_of(record, "root")
        if root.is_local and self._is_stale(name, record, save_id):
            name = run.free_name(record.step, "root")
        return Folders(root.path_of(name), in_mirror)

    def _is_stale(self, name: str, record: StepRecord, save_id: str | None) -> bool:
        """A node that was away may have an abandoned or an earlier save under that name."""
        folder = self.job.tiers.root.open().child(name)
        with suppress(MissingFileError, CorruptCheckpointError):
            own = run_files.read(folder, RECORD, StepRecord)
            if own.id != record.id or own.created < record.created:
                # Two jobs that saved the step at once may each have written some node's record.
                return save_id is None or not (
                    folder.size(names.marker(save_id)) is not None
                    or committed_save_id(folder) == save_id
                )
        return False

    def _path_in_mirror(self, record: StepRecord, run: Run) -> str | None:
        if not any(folder.id == record.id for folder in run.folders_in("mirror", record.step)):
            return None
        return self.job.tiers["mirror"].path_of(run.name_of(record, "mirror"))


def _record_id(saved: _Saved) -> str | None:
    return saved.run_step.record_id if saved.run_step else None


def _still_holds(attempt: _Attempt, run: Run, wanted: int | None) -> bool:
    def view(run: Run) -> object:
        if attempt.step is None:
            return run
        later = {step for step in run.steps() if step > attempt.step} if wanted is None else None
        return [folder for folder in run.folders if folder.step == attempt.step], later

    return view(attempt.run) == view(run)
