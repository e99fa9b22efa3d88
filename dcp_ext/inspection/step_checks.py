"""Damage that shows only because a checkpoint is a step of a run."""

from contextlib import suppress

from dcp_ext.errors import CheckpointError, CorruptCheckpointError
from dcp_ext.format.manifest import Manifest, wrong_step
from dcp_ext.storage.directory import Directory, MissingFileError
from dcp_ext.training import run_files
from dcp_ext.training.run_files import RECORD, UNFINISHED, StepRecord


def was_committed(folder: Directory) -> bool:
    """Whether it is a step that has its record, and is neither being saved nor removed."""
    present = folder.names()
    if UNFINISHED not in present and not any(map(run_files.is_removal_marker, present)):
        with suppress(CheckpointError):
            return RECORD in present and bool(run_files.read(folder, RECORD, StepRecord))
    return False


def record_problem(folder: Directory, manifest: Manifest | None) -> str:
    """Empty if the record is sound and fits the files, or if there need be none."""
    saved_as = manifest.run_step if manifest else None
    try:
        record = run_files.read(folder, RECORD, StepRecord)
    except MissingFileError:
        # A step's files may well be copied out of their run without it.
        is_in_run = run_files.step_of(folder.url.rstrip("/").rpartition("/")[2]) is not None
        return f"{folder.url_of(RECORD)!r} is missing." if saved_as and is_in_run else ""
    except CorruptCheckpointError as error:
        return str(error)
    problem = wrong_step(saved_as, record.step)
    return problem and f"{folder.url!r} is step {record.step}, but {problem}."
