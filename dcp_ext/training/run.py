"""What a run's directory holds: which steps there are, and in which state. Needs no ranks."""

import errno
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from dcp_ext.errors import CorruptCheckpointError, StorageError
from dcp_ext.format import names
from dcp_ext.storage.directory import Directory, MissingFileError
from dcp_ext.storage.local import LocalDirectory
from dcp_ext.storage.remote import RemoteDirectory
from dcp_ext.training import run_files
from dcp_ext.training.run_files import RECORD, UNFINISHED, Record, Rollback

Status: TypeAlias = Literal["committed", "unfinished", "damaged", "set aside", "unrecognised"]


@dataclass(frozen=True)
class Folder:
    name: str
    step: int
    status: Status
    record: Record | None = None
    problem: str = ""  # why it is damaged or unrecognised
    in_mirror: bool = False

    @property
    def id(self) -> str:
        """Which save this is. Without a sound record, all that is known of it is its step."""
        return self.record.id if self.record else f"{self.step:032x}"


@dataclass(frozen=True)
class Run:
    """One directory of a run, or several nodes' and the mirror's together."""

    folders: tuple[Folder, ...] = ()  # by step
    rollbacks: tuple[Rollback, ...] = ()

    def having(self, *statuses: Status) -> list[Folder]:
        return [folder for folder in self.folders if folder.status in statuses]

    def steps(self) -> list[int]:
        """No directory commits before all data is written, so one that has is enough."""
        return sorted({folder.step for folder in self.having("committed")})

    def committed(self, step: int) -> Record | None:
        records = [f.record for f in self.having("committed") if f.step == step and f.record]
        return max(records, key=lambda record: record.created, default=None)

    def name_for(self, step: int, save_id: str | None, *, in_mirror: bool) -> str:
        """Where that save is in that tier, or else a name that no other has in any directory."""
        tier = [f for f in self.folders if f.step == step and f.in_mirror == in_mirror]
        if own := [f for f in tier if f.id == save_id and f.status != "set aside"]:
            return own[0].name
        taken = {folder.name for folder in tier}
        choices = (run_files.folder_name(step, generation) for generation in itertools.count())
        return next(name for name in choices if name not in taken)


def merged(runs: Iterable[Run]) -> Run:
    """A rollback holds for all directories, also for one that was away when it was made."""
    runs = list(runs)
    rollbacks = {each.id: each for run in runs for each in run.rollbacks}
    aside = {save_id for each in rollbacks.values() for save_id in each.set_aside}
    folders = {}
    for folder in (folder for run in runs for folder in run.folders):
        if folder.id in aside and (folder.record or folder.status == "damaged"):
            folder = replace(folder, status="set aside")
        folders[folder.step, folder.in_mirror, folder.name, folder.status, folder.id] = folder
    return Run(tuple(folders[key] for key in sorted(folders)), tuple(rollbacks.values()))


def scan(root: Directory, *, in_mirror: bool = False) -> Run:
    """Reads only. Storage that fails is an error, and never taken for an empty run."""
    present = root.names()
    if not present and _leads_nowhere(root):
        raise StorageError(f"{root.url!r} is a link to something that does not exist.")
    folders = [
        Folder(name, step, *_examine(root, name, step), in_mirror)
        for name in present
        if (step := run_files.step_of(name)) is not None
    ]
    rollbacks = [
        run_files.read(root, name, Rollback) for name in filter(run_files.is_rollback_name, present)
    ]
    return merged([Run(tuple(folders), tuple(rollbacks))])


def _leads_nowhere(directory: Directory) -> bool:
    """As a link to a volume that is not mounted does."""
    paths = (
        [directory.path, *directory.path.parents] if isinstance(directory, LocalDirectory) else []
    )
    return any(path.is_symlink() and not path.exists() for path in paths)


def _listing(root: Directory, name: str) -> list[str] | None:
    """None for a file."""
    try:
        present = root.child(name).names()
    except StorageError as error:
        if error.errno != errno.ENOTDIR:
            raise
        return None
    # An object store lists nothing below a file. Elsewhere an empty directory has a size too.
    is_object_store = isinstance(root, RemoteDirectory) and not root.service.renames
    return None if not present and is_object_store and root.size(name) else present


def _examine(root: Directory, name: str, step: int) -> tuple[Status, Record | None, str]:
    folder = root.child(name)
    if (present := _listing(root, name)) is None:
        return "unrecognised", None, "it is a file"
    if not present and _leads_nowhere(folder):
        return "unrecognised", None, "it is a link to something that does not exist"
    is_marked, is_aside = UNFINISHED in present, run_files.is_aside_name(name)
    if RECORD not in present:
        if not is_aside and names.METADATA not in present and (is_marked or not present):
            return "unfinished", None, ""
        return "unrecognised", None, f"it has no {RECORD}"
    try:
        record = run_files.read(folder, RECORD, Record)
    except MissingFileError:
        return "unfinished", None, ""  # It is being removed.
    except CorruptCheckpointError as error:
        if is_aside:
            return "set aside", None, str(error)
        if names.METADATA in present:
            return "damaged", None, str(error)
        # Storage that cannot replace a file atomically may hold half a record after a crash.
        return ("unfinished", None, "") if is_marked else ("unrecognised", None, str(error))
    if record.step != step:
        return "unrecognised", None, f"it was saved as step {record.step}"
    if is_aside:
        return "set aside", record, ""
    if names.METADATA in present:
        return "committed", record, ""
    if is_marked:
        return "unfinished", record, ""
    return "damaged", record, f"{folder.url!r} was committed, but its {names.METADATA} is gone."
