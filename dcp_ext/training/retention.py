"""Which of a run's folders expire, and how one is removed so that a crash leaves no half."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from dcp_ext.errors import StorageError
from dcp_ext.format import names
from dcp_ext.storage.directory import Directory
from dcp_ext.training.run import Folder, Run
from dcp_ext.training.run_files import RECORD, UNFINISHED

_DEAD_AFTER = 24 * 3600


@dataclass(frozen=True)
class Retention:
    keep_last: int | None
    keep_every: int | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be None or an integer from 1 up, not {value!r}")

    def expired(self, run: Run, newest: int) -> set[int]:
        """The steps to remove now that `newest` has committed: old ones, and dead saves."""
        older = [step for step in run.steps() if step < newest]
        old: set[int] = set()
        if self.keep_last or self.keep_every:
            surplus = older[: max(len(older) + 1 - (self.keep_last or 1), 0)]
            old = {step for step in surplus if not self.keep_every or step % self.keep_every}
        # A save that is unfinished in one directory may have committed in another.
        finished = {newest, *(folder.step for folder in run.having("committed", "damaged"))}
        dead = {folder.step for folder in run.having("unfinished") if _is_dead(folder, newest)}
        return old | (dead - finished)


def _is_dead(folder: Folder, newest: int) -> bool:
    if folder.step < newest:
        return True
    return folder.record is not None and folder.record.created < time.time() - _DEAD_AFTER


def removable(run: Run, steps: Collection[int]) -> list[Folder]:
    return [f for f in run.having("committed", "unfinished", "damaged") if f.step in steps]


def withdraw(folder: Directory) -> None:
    """Makes it an unfinished save. Nothing else may go before all directories have done this."""
    if folder.is_link():
        return  # It may lead into another run, so only the link will go.
    folder.prepare()
    folder.mark(UNFINISHED)
    folder.sync()
    folder.remove(names.METADATA)
    folder.sync()


def clear(folder: Directory) -> None:
    """The marker goes last, so that what a crash leaves is still known to be ours."""
    present = set() if folder.is_link() else {*folder.names()} - {UNFINISHED}
    for name in sorted(present, key=lambda name: (name == RECORD, name)):
        if name == RECORD or names.is_written_before_commit(name):
            folder.remove(name)
            continue
        with suppress(StorageError):  # An export may be a file or a directory.
            folder.remove(name)
        folder.child(name).remove_tree()
    folder.sync()
    folder.remove_tree()
