"""Finds the checkpoint in Lightning's own format from which an attached trainer goes on."""

import pickletools
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fsspec.core import url_to_fs

from dcp_ext.errors import CheckpointExistsError
from dcp_ext.fs.secrets import redact_url

_REQUEUE_FILE = re.compile(r"hpc_ckpt_[0-9]+\.ckpt")  # written when Slurm requeues the job


class _File(NamedTuple):
    step: int
    is_lightnings: bool  # Otherwise the user has called `save_checkpoint`.
    path: str


def file_to_take_over(folders: Iterable[str], default_root: str, newest_step: int) -> str | None:
    """Returns the newest whole checkpoint that Lightning chose to write, if the run is behind it.

    A file from `save_checkpoint` does not count. After an evaluation of the best checkpoint, it has
    those weights beside the last step's optimizer, and nothing in it says so.
    """
    files = [each for folder in folders for each in _files_in(folder, r".*\.ckpt")]
    files += _files_in(default_root, _REQUEUE_FILE)
    later = [each for each in files if each.step > newest_step]
    if later and newest_step < 0 and not (newest := max(later)).is_lightnings:
        raise CheckpointExistsError(
            f"{redact_url(newest.path)!r} has the latest step, but no ModelCheckpoint wrote it, so "
            "its weights may be those of an earlier step. To go on from it, pass it as ckpt_path "
            "until the run has a step. Otherwise move it out of that folder."
        )
    chosen = max((each for each in later if each.is_lightnings), default=None)
    return chosen.path if chosen else None


def _files_in(folder: str, pattern: str | re.Pattern[str]) -> Iterator[_File]:
    """Yields the checkpoints with such names that are whole, and have more than the weights."""
    fs, inner = url_to_fs(folder)
    for path in fs.ls(inner, detail=False) if fs.isdir(inner) else ():
        name = path.rstrip("/").rpartition("/")[2]
        if not re.fullmatch(pattern, name):
            continue
        with suppress(FileNotFoundError, ValueError, zipfile.BadZipFile):
            # A sharded checkpoint is a folder, whose last file has all but the tensors.
            with fs.open(f"{path}/meta.pt" if fs.isdir(path) else path) as file:
                constants = _constants_in(file)
            if "lr_schedulers" in constants:
                step = constants[constants.index("global_step") + 1]
                yield _File(step, _is_lightnings(name, constants), f"{folder}/{name}")


def _is_lightnings(name: str, constants: list[Any]) -> bool:
    """A `ModelCheckpoint` notes a file's path in its state, and then saves that state in it."""
    paths = (each for each in constants if isinstance(each, str))
    return bool(_REQUEUE_FILE.fullmatch(name)) or any(each.endswith(f"/{name}") for each in paths)


def _constants_in(file: Any) -> list[Any]:
    """The strings and numbers in a file of `torch.save`, read without running any of its code."""
    with zipfile.ZipFile(file) as archive:
        [name] = (each for each in archive.namelist() if each.endswith("/data.pkl"))
        opcodes = pickletools.genops(archive.read(name))
    return [argument for opcode, argument, _ in opcodes if "PUT" not in opcode.name]
