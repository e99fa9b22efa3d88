"""The life of a step's folder, which another job may be saving to or removing at any moment.

A saver writes its record and then looks for a removal marker, before its data and again after its
commit. A remover leaves its marker and then looks at the folder. So one of them sees the other, and
no step that a save has reported is removed as unfinished.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from dcp_ext.engine.discovery import read_catalog
from dcp_ext.errors import CheckpointError, CheckpointExistsError, StorageError
from dcp_ext.format import names
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.run import run_files
from dcp_ext.run.exports import hand_over_exports
from dcp_ext.run.run_files import RECORD, UNFINISHED, Rollback, StepRecord
from dcp_ext.run.scan import Folder, Scan, Status
from dcp_ext.save.claim import DEAD_AFTER

_MOST_RECORDS_WRITTEN = 4
_LIVE: tuple[Status, ...] = ("committed", "unfinished", "damaged")


def begin(folder: Directory, record: StepRecord) -> None:
    """Marks the folder as unfinished and writes the record, unless a save has committed there."""
    if folder.is_link():
        raise CheckpointExistsError(
            f"{folder.url!r} is a link, and saving step {record.step} again would replace "
            "what it leads to. Save a later step, or put a copy in the link's place."
        )
    folder.prepare()
    if folder.size(names.METADATA) is None:
        folder.mark(UNFINISHED)
        folder.sync()
        folder.replace(RECORD, run_files.encode(record))


def finish(folder: Directory, record: StepRecord | None) -> bool:
    """Ends a save, which has failed if there is no `record`. True if the folder holds a step."""
    present = folder.names()
    if RECORD not in present or run_files.has_removal_marker(present):
        # This save may have written here after a remover's last look. The next one will clear it.
        if present and not folder.is_link():
            with suppress(MissingFileError):
                folder.mark(run_files.removal_marker())
        return False
    if names.METADATA not in present:
        if UNFINISHED not in present and not folder.is_link():
            folder.mark(UNFINISHED)
        return False
    if record and _put_record_right(folder, record):
        return finish(folder, None)
    if UNFINISHED in present:
        folder.remove(UNFINISHED)
    return True


def _put_record_right(folder: Directory, own: StepRecord) -> bool:
    """Makes the record fit the data, as after a step was saved again. True if it wrote one.

    Two jobs may have saved the step. The other may commit between this one's look and its write, so
    this one looks again, and undoes a wrong write.
    """
    known, written = {own.id: own}, 0
    while written < _MOST_RECORDS_WRITTEN:
        stored = None
        with suppress(CheckpointError):
            stored = run_files.read(folder, RECORD, StepRecord)
            known.setdefault(stored.id, stored)
        is_own = stored and stored.id == own.id and not written
        right = own if is_own else known.get(_record_id_of_data(folder))
        if right is None or (stored and (stored.id, stored.created) == (right.id, right.created)):
            break
        folder.replace(RECORD, run_files.encode(right))
        written += 1
    return written > 0


def _record_id_of_data(folder: Directory) -> str:
    with suppress(MissingFileError):
        manifest = read_catalog(folder, names.METADATA).manifest
        return manifest.run_step.record_id if manifest and manifest.run_step else ""
    return ""


class RemovalPlan(NamedTuple):
    """The steps that retention is to remove."""

    expired: set[int]
    unfinished: set[int]  # They go if they are below the newest step, or dead.
    newest: int
    replaces: bool = False  # so the newest step's other folders go too

    @property
    def steps(self) -> set[int]:
        return self.expired | self.unfinished


class Sweep:
    """One rank's part in removing steps. Between two stages, the ranks pool what they have spared.

    So a step loses its data only once no directory has its `.metadata`, and a step that cannot be
    removed holds up no other.
    """

    def __init__(self, plan: RemovalPlan) -> None:
        self.spared: dict[int, str] = {}  # each with the failure that kept it, if any
        self._plan = plan
        self._removals: list[tuple[int, _Removal]] = []
        self._bases: dict[int, set[int]] = defaultdict(set)  # that each step needs

    def mark_in(self, scan: Scan, rollbacks: tuple[Rollback, ...], newest_name: str) -> None:
        """Marks the planned steps in one directory, and spares those that have become needed.

        Meanwhile another job may have pinned a step, rolled back, or begun a delta.
        """
        plan, before = self._plan, scan.judged(rollbacks).having(*_LIVE)
        self._note_bases(before)
        replaced = [f for f in before if f.step == plan.newest and f.name != newest_name]
        for folder in reversed(before):
            if folder.step in plan.steps or (plan.replaces and folder in replaced):
                self._mark(folder.step, scan.root.child(folder.name), scan.root.child(newest_name))
        marked = {step for step, _ in self._removals}
        now = self._look_again(scan, before, marked)
        run = now.judged(rollbacks)
        self._note_bases(run.having(*_LIVE))
        spared = plan.expired & {pin.step for pin in run.pins}
        spared |= {base for rollback in rollbacks for base in rollback.bases} & marked
        if {*filter(run_files.is_rollback_name, now.present)} - {each.name for each in rollbacks}:
            spared = marked | plan.steps
        own = (folder for folder in now.folders() if folder.name == newest_name)
        if not any(each.status == "committed" and not each.is_being_removed for each in own):
            spared |= {plan.newest} & marked  # Another job has replaced this one's save in turn.
        elif plan.newest in marked:
            for folder in replaced:
                self._hand_over(folder, newest_name, scan.root)
        for step in [*spared, *self.spared]:
            self._spare(step)
        for step in self._bases.keys() - marked - plan.steps:
            for base in self._bases[step] & marked:
                self._spare(base)

    def withdraw(self) -> dict[int, str]:
        """Removes the metadata, newest first, so that a crash leaves no delta without its bases."""
        for step, removal in sorted(self._removals, key=lambda each: -each[0]):
            with self._sparing(step):
                if step not in self.spared:
                    removal.withdraw()
                    continue
            removal.unmark()
        return self.spared

    def clear(self) -> dict[int, str]:
        """Removes the remaining files of the steps that no rank has spared."""
        for step, removal in self._removals:
            if step not in self.spared:
                with self._sparing(step):
                    removal.clear()
        return self.spared

    def _mark(self, step: int, folder: Directory, newest_folder: Directory) -> None:
        def may_go() -> bool:
            if step in self._plan.expired or step == self._plan.newest:
                return True
            is_past = step < self._plan.newest or removal.is_dead(newest_folder.modified(RECORD))
            return is_past and not removal.has_committed()

        with self._sparing(step):
            removal = _Removal(folder)
            if may_go():  # Asked twice, since a marker fails a save that is running.
                self._removals.append((step, removal))
                removal.mark()
                if may_go():
                    return
            self._spare(step)

    def _look_again(self, scan: Scan, before: list[Folder], marked: set[int]) -> Scan:
        """Lists the directory again, and examines the steps that may have come to need a base."""
        now = Scan(scan.root)
        settled = {folder.name for folder in before if folder.status == "committed"}
        news = [step for name, step in now.steps.items() if name not in scan.steps]
        numbers = sorted({*now.steps.values()})
        following = [later for step, later in itertools.pairwise(numbers) if step in marked]
        unsettled = {*news, *following, *(f.step for f in before if f.name not in settled)}
        known = {folder.step for folder in before if folder.name in settled} - {*news}
        now.examine((unsettled - known) | ({self._plan.newest} & marked))
        return now

    def _hand_over(self, replaced: Folder, name: str, root: Directory) -> None:
        """Gives a replaced folder's exports to the new one. Those behind a link are not ours."""
        with self._sparing(replaced.step):
            if not root.child(replaced.name).is_link():
                hand_over_exports(root, replaced.name, name)

    def _spare(self, step: int, failure: str = "") -> None:
        self.spared[step] = self.spared.get(step) or failure
        for base in self._bases[step]:
            self.spared.setdefault(base, "")

    def _note_bases(self, folders: list[Folder]) -> None:
        for folder in folders:
            self._bases[folder.step].update(folder.record.bases if folder.record else ())

    @contextmanager
    def _sparing(self, step: int) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self._spare(step, str(error))


def remove_folders(folders: Sequence[Directory]) -> None:
    """Removes the nodes' folders of a save that no job can be using, such as one set aside."""
    removals = list(map(_Removal, folders))
    for stage in (_Removal.mark, _Removal.withdraw, _Removal.clear):
        for removal in removals:
            stage(removal)


class _Removal:
    """Removes one folder in three stages: `mark`, `withdraw` and `clear`."""

    def __init__(self, folder: Directory) -> None:
        self._folder, self._marker = folder, run_files.removal_marker()
        self._is_link = folder.is_link()  # It may lead into another run, so only the link will go.

    def mark(self) -> None:
        if not self._is_link:
            with suppress(MissingFileError):
                self._folder.mark(self._marker)
                self._folder.sync()

    def unmark(self) -> None:
        """Takes the marker back if the step is whole. Otherwise the rest would pass for damage."""
        with suppress(StorageError):
            if not self._is_link and {names.METADATA, UNFINISHED} & {*self._folder.names()}:
                self._folder.remove(self._marker)

    def has_committed(self) -> bool:
        return {names.METADATA, RECORD} <= {*self._folder.names()}

    def is_dead(self, now: float | None) -> bool:
        """Whether nobody has begun anything here for a day before `now`, on the storage's clock."""
        present = self._folder.names()
        signs = [n for n in present if names.writer_of(n) is None and n != self._marker]
        times = list(map(self._folder.modified, signs))
        return bool(now and times) and all(t and now and t < now - DEAD_AFTER for t in times)

    def withdraw(self) -> None:
        """Removes the metadata, which turns the step into an unfinished save."""
        if not self._is_link:
            with suppress(MissingFileError):
                self._folder.remove(names.METADATA)
                self._folder.sync()

    def clear(self) -> None:
        """Removes all files, and the markers last, so that a crash leaves a folder that is ours."""
        folder = self._folder
        if self._is_link:
            folder.remove_tree()
            return
        present = set(folder.names())
        markers = sorted(filter(run_files.is_removal_marker, present), key=self._marker.__eq__)
        of_saves = set(filter(names.is_written_before_commit, present))
        folder.for_each(sorted(present & {names.METADATA}), folder.remove)
        folder.for_each_file(sorted(of_saves), folder.remove)
        for name in sorted(present - {*of_saves, *markers, names.METADATA, RECORD, UNFINISHED}):
            with suppress(StorageError):  # An export may be a file or a directory.
                folder.remove(name)
            folder.child(name).remove_tree()
        for name in (RECORD, UNFINISHED):
            if name in present:
                folder.remove(name)
        with suppress(MissingFileError):
            folder.sync()
        for name in markers:
            folder.remove(name)
        folder.remove_if_empty()
