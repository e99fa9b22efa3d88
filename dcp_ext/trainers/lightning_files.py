"""Finds the checkpoint in Lightning's own format from which an attached trainer goes on."""

import pickletools
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fsspec.core import url_to_fs

from dcp_ext.errors import CheckpointExistsError, some_of, warn
from dcp_ext.fs.secrets import redact_url
from dcp_ext.run.run_files import LIVE_FOLDER

_REQUEUE_FILE = re.compile(r"hpc_ckpt_[0-9]+\.ckpt")  # written when Slurm requeues the job


class _File(NamedTuple):
    step: int
    is_lightnings: bool  # Otherwise the user may have called `save_checkpoint`.
    path: str


def file_to_take_over(
    savers: Sequence[Any], root: str | None, default_root: str, newest_step: int
) -> str | None:
    """Returns the newest whole checkpoint that Lightning chose to write, if the run is behind it.

    A file from `save_checkpoint` does not count. After an evaluation of the best checkpoint, it has
    those weights beside the last step's optimizer, and nothing in it says so.
    """
    folders = {str(each.dirpath) for each in savers if each.dirpath} | ({root} if root else set())
    endings = (".ckpt", *(each.FILE_EXTENSION for each in savers))
    depth = max(((each.filename or "").count("/") for each in savers), default=0)
    paths = {path for each in folders for path in _paths_in(each, depth) if path.endswith(endings)}
    paths.update(each for each in _paths_in(default_root, 0) if _is_of_requeue(each))
    later = [file for path in paths if (file := _read(path)) and file.step > newest_step]
    if paths and newest_step < 0:
        _check_first_start(later, paths)
    chosen = max((each for each in later if each.is_lightnings), default=None)
    return chosen.path if chosen else None


def _check_first_start(files: list[_File], paths: set[str]) -> None:
    """Tells the user if a new run would pass over the progress in these files."""
    if not files:
        warn(
            "Training starts at step 0, because each checkpoint file is cut off or holds only "
            f"weights: {some_of(sorted(map(redact_url, paths)))}."
        )
    elif not (newest := max(files)).is_lightnings:
        raise CheckpointExistsError(
            f"{redact_url(newest.path)!r} has the latest step, but may be an export with the "
            "weights of an earlier one. To go on from it, pass it as ckpt_path until the run has a "
            "step. Otherwise move it out of that folder."
        )


def _paths_in(folder: str, depth: int) -> Iterator[str]:
    """Yields what it holds, and what its folders hold down to `depth` further levels."""
    fs, inner = url_to_fs(folder)
    for each in fs.ls(inner, detail=True) if fs.isdir(inner) else ():
        name = each["name"].rstrip("/").rpartition("/")[2]
        yield (path := f"{folder}/{name}")
        if depth and each["type"] == "directory" and not LIVE_FOLDER.fullmatch(name):
            yield from _paths_in(path, depth - 1)


def _read(path: str) -> _File | None:
    """Returns None unless it is a whole checkpoint, with more than the weights."""
    fs, inner = url_to_fs(path)
    try:
        # A sharded checkpoint is a folder, whose last file has all but the tensors.
        with fs.open(f"{inner}/meta.pt" if fs.isdir(inner) else inner) as file:
            constants = _constants_in(file)
    except (FileNotFoundError, ValueError, zipfile.BadZipFile):
        return None
    if "lr_schedulers" not in constants:
        return None
    # A `ModelCheckpoint` notes a file's path in its state, and then saves that state in the file.
    ending = f"/{path.rpartition('/')[2]}"
    names_itself = any(isinstance(each, str) and each.endswith(ending) for each in constants)
    step = constants[constants.index("global_step") + 1]
    return _File(step, names_itself or _is_of_requeue(path), path)


def _is_of_requeue(path: str) -> bool:
    return bool(_REQUEUE_FILE.fullmatch(path.rpartition("/")[2]))


def _constants_in(file: Any) -> list[Any]:
    """The strings and numbers in a file of `torch.save`, read without running any of its code."""
    with zipfile.ZipFile(file) as archive:
        [name] = (each for each in archive.namelist() if each.endswith("/data.pkl"))
        opcodes = pickletools.genops(archive.read(name))
    return [argument for opcode, argument, _ in opcodes if "PUT" not in opcode.name]
