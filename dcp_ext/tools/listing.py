"""`ls`: the steps of a run, whether `Checkpointer` wrote them or other code."""

import errno
import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, Literal

import msgspec

from dcp_ext.engine.discovery import find_base
from dcp_ext.errors import (
    AccessDeniedError,
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
)
from dcp_ext.format import names
from dcp_ext.fs.directory import Directory
from dcp_ext.run import run_files
from dcp_ext.run.retention import Retention, last_finite_step
from dcp_ext.run.run_files import RECORD
from dcp_ext.run.scan import Folder, Run, Scan, Status
from dcp_ext.tools.checkpoint import Checkpoint, check_record, open_directories, utc, was_committed

_NUMBER = re.compile(r"[0-9]+")
_REMOTE_THREADS = 8


class ListedStep(msgspec.Struct, kw_only=True):
    """One row of `ls`."""

    name: str
    step: int | None  # the last number in the folder's name
    status: Status
    format: Literal["dcp_ext", "stock"] | None = None
    stored_bytes: int | None = None
    created: datetime | None = None
    world_size: int | None = None
    info: Any = None
    problem: str | None = None
    best: bool = False
    pinned: bool = False
    refused: bool = False  # by `Checkpointer.restore`, though it is named like a step
    base: str | None = None  # the folder that a delta differs from
    base_only: bool = False  # Retention keeps it only because a delta needs it.
    not_finite: bool = False  # Some of its weights hold NaN or infinity.
    last_finite: bool = False  # It is the newest finite step, and later ones are not finite.


class Listing(msgspec.Struct, kw_only=True):
    """The result of `ls`, and its JSON."""

    version: int = 1
    path: str
    steps: list[ListedStep]


def list_steps(path: str, options: Mapping[str, Any]) -> Listing:
    """Lists the checkpoints in a directory, or that directory itself if it is one."""
    [root] = open_directories([path], options)
    if not (present := root.names()):
        raise CheckpointNotFoundError(f"{root.url!r} is empty or does not exist.")
    if _holds_a_save(present) or was_committed(root):
        last = _step_in(root.url.rstrip("/").rpartition("/")[2])
        return Listing(path=root.url, steps=_examine(root, ".", last))
    run, steps = _judge_run(root)
    folders, marks = {folder.name: folder for folder in run.folders}, _marks(run)

    def steps_in(name: str) -> list[ListedStep]:
        if not (folder := folders.get(name)):
            return _examine(root.child(name), name, _step_in(name))
        found = _of_folder(root.child(name), folder)
        for step in found:
            for mark, numbers in marks.items():
                setattr(step, mark, folder.status == "committed" and folder.step in numbers)
            step.not_finite = bool(folder.record and folder.record.non_finite)
            is_unusable = step.status in ("damaged", "unrecognised")
            step.refused = is_unusable or folder.status == "unrecognised"
        return found

    with ThreadPoolExecutor(1 if root.is_local else _REMOTE_THREADS) as pool:
        steps += (step for found in pool.map(steps_in, present) for step in found)
    _spread_damage(steps)
    steps.sort(key=lambda each: (each.step is None, each.step or 0, each.name))
    return Listing(path=root.url, steps=steps)


def _judge_run(root: Directory) -> tuple[Run, list[ListedStep]]:
    """Examines every step. Returns the run, and an entry for each damaged rollback file."""
    scan = Scan(root)
    scan.examine(scan.steps.values())
    rollbacks, damaged = [], []
    for name in filter(run_files.is_rollback_name, scan.present):
        try:
            rollbacks.append(run_files.read(root, name, run_files.Rollback))
        except CorruptCheckpointError as error:
            damaged.append(ListedStep(name=name, step=None, status="damaged", problem=str(error)))
    return scan.judged(rollbacks), damaged


def _marks(run: Run) -> dict[str, Collection[int | None]]:
    """Returns the committed steps that get each of these fields of `ListedStep`."""
    if not (latest := run.latest()):
        return {}
    retention = Retention.recorded(run)
    return {
        "best": retention.best_steps(run)[: retention.keep_best or 1],
        "pinned": {pin.step for pin in run.pins},
        "base_only": retention.outdated(run, latest) - retention.expired(run, latest),
        "last_finite": [last_finite_step(run, latest)],
    }


def _spread_damage(steps: list[ListedStep]) -> None:
    """Marks each delta as damaged whose base is."""
    damaged = set()
    for step in sorted(steps, key=lambda each: each.step or 0):
        if step.status == "committed" and step.base in damaged:
            step.status, step.problem = "damaged", f"Its base {step.base!r} is damaged."
        if step.status == "damaged":
            damaged.add(step.name)


def _step_in(name: str) -> int | None:
    numbers = _NUMBER.findall(name)
    return int(numbers[-1]) if numbers else None


def _holds_a_save(present: list[str]) -> bool:
    return any(names.is_metadata(name) or names.is_written_before_commit(name) for name in present)


def _of_folder(directory: Directory, folder: Folder) -> list[ListedStep]:
    """Describes a folder that is named like a step, by its files and by its record."""
    if folder.error and not isinstance(folder.error, AccessDeniedError):
        raise folder.error
    steps = _examine(directory, folder.name, folder.step)
    if steps and folder.status == "unrecognised" and not folder.error:
        if was_committed(directory):  # but as another step, and the run cannot resume past it
            steps[0].status, steps[0].problem = "damaged", f"{folder.problem.capitalize()}."
        return steps  # Other code's checkpoints.
    own = [step for step in steps if step.name == folder.name]
    step = own[0] if own else ListedStep(name=folder.name, step=folder.step, status=folder.status)
    if folder.status != "committed":
        step.status, step.problem = folder.status, folder.problem or step.problem
    if record := folder.record:
        step.created, step.world_size = utc(record.created), record.world_size
        step.info = record.info
    return [step]


def _examine(directory: Directory, name: str, number: int | None) -> list[ListedStep]:
    """Describes the save in `directory`, or else those directly in it, if its name has a number."""
    step = ListedStep(name=name, step=number, status="committed")
    try:
        present = directory.names()
    except AccessDeniedError as error:
        step.status, step.problem = "unrecognised", str(error)
        return [] if number is None else [step]
    except StorageError as error:
        if error.errno != errno.ENOTDIR:
            raise
        return []
    if not (_holds_a_save(present) or (RECORD in present and was_committed(directory))):
        inner = present if number is not None and "/" not in name else []
        found = (_examine(directory.child(each), f"{name}/{each}", number) for each in inner)
        return [step for steps in found for step in steps]
    try:
        _describe(Checkpoint([directory]), step)
    except CheckpointNotFoundError:
        files = list(filter(names.is_written_before_commit, present))
        step.status, step.stored_bytes = "unfinished", sum(directory.size(f) or 0 for f in files)
        step.created = utc(directory.modified(files[0]) if files else None)
    except CheckpointError as error:
        if isinstance(error, StorageError) and not isinstance(error, AccessDeniedError):
            raise
        is_damage = type(error) is CorruptCheckpointError
        step.status, step.problem = "damaged" if is_damage else "unrecognised", str(error)
    return [step]


def _describe(checkpoint: Checkpoint, step: ListedStep) -> None:
    """Fills in `step` from the metadata. Raises if its base or its record is damaged."""
    catalog = checkpoint.catalog
    step.format = "dcp_ext" if catalog.manifest else "stock"
    step.stored_bytes = sum(catalog.file_sizes().values())
    step.created, step.world_size = checkpoint.created(), catalog.world_size
    step.base = next((base.name for base in catalog.bases), None)
    folder = checkpoint.directories[0]
    # If they are expiring together, the delta's metadata has gone before its base's.
    if step.base and not find_base(folder, catalog.bases[0]) and folder.size(names.METADATA):
        raise CorruptCheckpointError(f"Its base {step.base!r} is missing, replaced or damaged.")
    if checkpoint.uncommitted_ranks():
        step.status = "unfinished"
    # Other code may keep a file of the record's name beside its checkpoints.
    if catalog.manifest and catalog.manifest.run_step:
        check_record(checkpoint.directories[0], catalog.manifest)
