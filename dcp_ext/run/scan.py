"""Which steps a run holds, and in which state. Needs no ranks."""

import errno
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from dcp_ext.engine.discovery import read_catalog
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StorageError
from dcp_ext.format import names
from dcp_ext.format.manifest import RunStep
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.run import run_files
from dcp_ext.run.run_files import RECORD, UNFINISHED, Rollback, SaveRef, StepRecord, Timeline, tips
from dcp_ext.tensors.buffers import checksum_of

Status: TypeAlias = Literal["committed", "unfinished", "damaged", "set aside", "unrecognised"]
TierName: TypeAlias = Literal["root", "mirror"]
TIERS: tuple[TierName, ...] = ("root", "mirror")

NEWEST_EXAMINED = 4  # steps that are examined unasked, which usually saves a round
_BATCH = 16  # folders that are examined side by side


@dataclass(frozen=True)
class Folder:
    """What examining one step's folder has shown."""

    name: str
    step: int
    status: Status
    record: StepRecord | None = None
    problem: str = ""  # why it is damaged or unrecognised
    tier: TierName = "root"
    is_being_removed: bool = False
    version: int = 0  # changes when a save commits here, or the folder goes
    error: StorageError | None = field(default=None, compare=False)  # if it could not be read
    data_save: SaveRef | None = None  # what `.metadata` says, if the record is damaged or gone

    @property
    def save(self) -> SaveRef | None:
        return self.record.save if self.record else self.data_save

    @property
    def created(self) -> float:
        """Tells apart the saves of one step, which share its id."""
        return self.record.created if self.record else 0

    @property
    def id(self) -> str:
        """Which save this is. If neither the record nor the metadata tells, only its step."""
        return self.save.id if self.save else _id_of_unknown(self.step)


def _id_of_unknown(step: int) -> str:
    return f"{step:032x}"


@dataclass(frozen=True)
class Run:
    """What is known of a run: of one directory, or of several nodes' and the mirror's together.

    Looking into a folder takes requests, so most steps of a long run are known by name alone.
    """

    folders: tuple[Folder, ...] = ()  # by step
    rollbacks: tuple[Rollback, ...] = ()
    unexamined: frozenset[int] = frozenset()
    pins: frozenset[SaveRef] = frozenset()

    def timeline(self) -> Timeline | None:
        """Returns the timeline on which the run goes on. None if the run has not begun."""
        begun = [each.timeline for each in self.records("unfinished")[-1:]]
        return next(iter(tips(self._timelines() or begun)), None)

    def check_is_one(self, where: str, own: Timeline | None = None) -> None:
        """Raises if the folders are of several runs, or of another run than `own`."""
        if len({each.run_id for each in (*self._timelines(), own) if each}) > 1:
            examples = {
                f.record.timeline.run_id: f"{f.name!r} in the {f.tier}"
                for f in self.having("committed", "damaged", "set aside")
                if f.record
            }
            found = f" ({' and '.join(examples.values())})" if len(examples) > 1 else ""
            raise CheckpointError(
                f"{where} would mix the steps of different runs{found}. Give each run a root, a "
                "mirror and a backup of its own, or move the other run's files away."
            )

    def last_step_of(self, timeline_id: str) -> float:
        """Returns the highest step of that timeline which no rollback has abandoned."""
        return min((tip.last_step_of(timeline_id) for tip in self._tips), default=math.inf)

    def has_abandoned(self, save: SaveRef) -> bool:
        return save.id in self._listed_ids or save.step > self.last_step_of(save.timeline_id)

    def sets_aside(self, folder: Folder) -> bool:
        """Whether a rollback has abandoned the finished save in `folder`."""
        if folder.status == "unfinished":
            return folder.record is not None and folder.id in self._listed_ids
        if folder.save and self.has_abandoned(folder.save):
            return True
        is_unreadable = folder.status == "damaged" and not folder.record
        # Version 1 listed such a step by its number, whatever its metadata said.
        return is_unreadable and _id_of_unknown(folder.step) in self._listed_ids

    @functools.cached_property
    def _tips(self) -> list[Timeline]:
        return tips(rollback.timeline for rollback in self.rollbacks)

    @functools.cached_property
    def _listed_ids(self) -> set[str]:
        return {save_id for rollback in self.rollbacks for save_id in rollback.set_aside}

    def _timelines(self) -> list[Timeline]:
        records = self.records("committed", "damaged", "set aside")
        return [each.timeline for each in self.rollbacks] + [each.timeline for each in records]

    def check_readable(self) -> None:
        """Raises the storage's error if a folder could not be examined."""
        for folder in self.folders:
            if folder.error:
                raise folder.error

    def records(self, *statuses: Status) -> list[StepRecord]:
        return [folder.record for folder in self.having(*statuses) if folder.record]

    def having(self, *statuses: Status) -> list[Folder]:
        return [folder for folder in self.folders if folder.status in statuses]

    def steps(self) -> list[int]:
        """Returns the committed steps. One directory is enough, as none commits before all data."""
        return sorted({folder.step for folder in self.having("committed")})

    def latest(self) -> StepRecord | None:
        return self.committed(max(self.steps(), default=-1))

    def all_numbers(self) -> set[int]:
        return {*self.unexamined, *(folder.step for folder in self.folders)}

    def committed(self, step: int) -> StepRecord | None:
        """Returns the step's newest record, preferably of a folder that is not being removed."""
        found = [f for f in self.having("committed") if f.step == step]
        newest = max(found, key=lambda f: (not f.is_being_removed, f.created), default=None)
        return newest.record if newest else None

    def next_to_examine(self, known: Collection[int], count: int) -> list[int]:
        """Returns the newest unexamined steps, or none if `count` of the `known` are newer."""
        newest = sorted(self.unexamined, reverse=True)[:_BATCH]
        return [] if not newest or sum(step > newest[0] for step in known) >= count else newest

    def folders_in(self, tier: TierName, step: int) -> list[Folder]:
        return [folder for folder in self.folders if (folder.tier, folder.step) == (tier, step)]

    def name_of(self, record: StepRecord, tier: TierName) -> str:
        """Returns the folder of that save in that tier, or else a name that is free everywhere."""
        folders = self.folders_in(tier, record.step)
        own = [f for f in folders if f.id == record.id and f.status != "set aside"]

        def faults(folder: Folder) -> tuple[bool, bool, bool]:
            is_other_save = folder.created != record.created
            return folder.is_being_removed, folder.status != "committed", is_other_save

        return min(own, key=faults).name if own else self.free_name(record.step, tier)

    def free_name(self, step: int, tier: TierName) -> str:
        return _first_name_but(step, {folder.name for folder in self.folders_in(tier, step)})

    def name_to_save_as(self, step: int, tier: TierName, *, beside: bool = False) -> str:
        """Chooses the folder for saving `step`. With `beside`, an earlier save keeps its own."""
        folders = self.folders_in(tier, step)
        barred = {f.name for f in folders if f.status == "set aside" or f.is_being_removed}
        # A job that has not heard of a rollback may still be saving there.
        barred |= {f.name for f in folders if f.record and self.has_abandoned(f.record.save)}
        barred |= {f.name for f in folders if beside and f.status != "unfinished"}
        in_use = (f.name for f in folders if f.status == "committed" and f.name not in barred)
        return next(in_use, None) or _first_name_but(step, barred)


def _first_name_but(step: int, taken: Collection[str]) -> str:
    choices = (run_files.folder_name(step, generation) for generation in itertools.count())
    return next(name for name in choices if name not in taken)


def finished(run: Run) -> list[Folder]:
    """Returns the folders whose save has committed, even if it was damaged later."""
    return run.having("committed", "damaged")


def unfinished(run: Run) -> set[int]:
    """Returns the steps whose save has begun, and has committed in no directory."""
    in_doubt = {folder.step for folder in run.folders if folder.error}
    done = {folder.step for folder in finished(run)}
    return {folder.step for folder in run.having("unfinished")} - done - in_doubt


def merged(runs: Iterable[Run]) -> Run:
    """Joins what several directories show. The rollbacks that one has hold for all of them."""
    runs = list(runs)
    known = Run(rollbacks=_all_rollbacks(runs))
    folders = {}
    for folder in (folder for run in runs for folder in run.folders):
        if known.sets_aside(folder):
            folder = replace(folder, status="set aside")
        where = folder.step, folder.tier, folder.name
        state = folder.status, folder.id, folder.created, folder.is_being_removed
        folders[where, state] = folder
    return Run(
        tuple(folders[key] for key in sorted(folders)),
        known.rollbacks,
        frozenset().union(*(run.unexamined for run in runs)),
        frozenset(pin for run in runs for pin in run.pins if not known.has_abandoned(pin)),
    )


def _all_rollbacks(runs: list[Run]) -> tuple[Rollback, ...]:
    """Returns the rollbacks that have a file, and those that only a later step's record shows."""
    from_records = (
        Rollback.starting(folder.record.timeline, 0)
        for run in runs
        for folder in run.folders
        if folder.record and folder.record.timeline.forks
    )
    found = [*from_records, *(each for run in runs for each in run.rollbacks)]
    found.sort(key=lambda each: (each.id, each.created, each.bases))  # the fullest copy last
    return tuple({each.id: each for each in found}.values())


class Scan:
    """One listing of a run's directory, and the folders that have been examined since.

    Storage that fails is an error, and never taken for an empty run.
    """

    def __init__(
        self, root: Directory, *, tier: TierName = "root", known: Mapping[str, Folder] = {}
    ) -> None:
        self.root, self.tier = root, tier
        self.present = root.names()
        if not self.present and _leads_nowhere(root):
            raise StorageError(f"{root.url!r} is a link to something that does not exist.")
        self.steps = {n: step for n in self.present if (step := run_files.step_of(n)) is not None}
        self.pins = run_files.pins_among(self.present)
        self._folders = {name: known[name] for name in known.keys() & self.steps.keys()}

    @functools.cached_property
    def rollbacks(self) -> tuple[Rollback, ...]:
        found: list[Rollback] = []

        def read(name: str) -> None:
            found.append(run_files.read(self.root, name, Rollback))

        try:
            self.root.for_each(list(filter(run_files.is_rollback_name, self.present)), read)
        except CorruptCheckpointError as error:
            raise CorruptCheckpointError(
                f"{error} It says which steps a rollback has set aside. Copy it from another node "
                "or the mirror, or move it away together with those steps."
            ) from None
        return tuple(found)

    def examine(self, steps: Collection[int]) -> None:
        """Looks into the folders of `steps`, side by side, unless it has done so already."""

        def look(name: str) -> None:
            folder = _examine(self.root, name, self.steps[name])
            self._folders[name] = replace(folder, tier=self.tier)

        wanted = set(steps)
        self.root.for_each([n for n in self._unexamined() if self.steps[n] in wanted], look)

    def newest(self, count: int) -> list[int]:
        """Returns the highest steps that have not been examined."""
        return sorted({self.steps[name] for name in self._unexamined()}, reverse=True)[:count]

    def folders(self) -> tuple[Folder, ...]:
        return tuple(self._folders.values())

    def run(self) -> Run:
        unexamined = frozenset(self.steps[name] for name in self._unexamined())
        return merged([Run(self.folders(), self.rollbacks, unexamined, self.pins)])

    def judged(self, rollbacks: Iterable[Rollback]) -> Run:
        """Returns the examined folders as they stand under all directories' `rollbacks`."""
        return merged([Run(self.folders(), tuple(rollbacks), pins=self.pins)])

    def catch_up(self, run: Run) -> None:
        """Writes the rollbacks and the pins of `run` that this directory lacks."""
        lacking = (each for each in run.rollbacks if each.name not in self.present)
        files = {each.name: run_files.encode(each) for each in lacking}
        pins = {run_files.pin_name(pin): b"" for pin in run.pins - self.pins}
        for name, content in (files | pins).items():
            self.root.prepare()
            self.root.replace(name, content)

    def _unexamined(self) -> list[str]:
        return [name for name in self.steps if name not in self._folders]


def _leads_nowhere(directory: Directory) -> bool:
    """Whether it is behind a broken link, such as one to a volume that is not mounted."""
    if not isinstance(directory, LocalDirectory):
        return False
    return any(p.is_symlink() and not p.exists() for p in (directory.path, *directory.path.parents))


def _listing(root: Directory, name: str) -> list[str] | None:
    """Lists a folder of the run. Returns None if it is a file."""
    try:
        present = root.child(name).names()
    except StorageError as error:
        if error.errno != errno.ENOTDIR:
            raise
        return None
    # An object store lists nothing below a file. Elsewhere an empty directory has a size too.
    is_object_store = isinstance(root, RemoteDirectory) and not root.service.renames
    return None if not present and is_object_store and root.size(name) else present


def _examine(root: Directory, name: str, step: int) -> Folder:
    try:
        if (present := _listing(root, name)) is None:
            return Folder(name, step, "unrecognised", problem="it is a file")
        is_being_removed = run_files.has_removal_marker(present)
        found = _judge(root.child(name), name, step, present, is_being_removed)
    except StorageError as error:
        return Folder(name, step, "unrecognised", problem=str(error), error=error)
    telling = [n for n in present if names.METADATA in present or n in (RECORD, UNFINISHED)]
    version = checksum_of(repr(sorted(telling)).encode())
    folder = Folder(name, step, *found, is_being_removed=is_being_removed, version=version)
    if folder.record or folder.status == "unfinished" or names.METADATA not in present:
        return folder
    saved_as = step_in_metadata(root.child(name))
    if saved_as and saved_as.step == step:
        return replace(folder, data_save=SaveRef(step, saved_as.record_id, saved_as.timeline_id))
    return folder


def step_in_metadata(folder: Directory) -> RunStep | None:
    """Returns the step that the folder's checkpoint was saved as, if its metadata tells."""
    with suppress(CheckpointError):
        manifest = read_catalog(folder, names.METADATA).manifest
        return manifest.run_step if manifest else None
    return None


def _judge(
    folder: Directory, name: str, step: int, present: list[str], is_being_removed: bool
) -> tuple[Status, StepRecord | None, str]:
    """Decides a folder's status from its files. Also returns its record, and what is wrong."""
    if not present and _leads_nowhere(folder):
        return "unrecognised", None, "it is a link to something that does not exist"
    is_marked, is_aside = UNFINISHED in present or is_being_removed, run_files.is_aside_name(name)
    if RECORD not in present:
        is_empty = set(present) <= {names.WITHDRAWN}  # A job may leave that in a removed folder.
        is_unused = names.METADATA not in present and (is_marked or is_empty)
        if is_being_removed or (is_empty if is_aside else is_unused):
            return "unfinished", None, ""
        return "unrecognised", None, f"it has no {RECORD}"
    try:
        record = run_files.read(folder, RECORD, StepRecord)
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
