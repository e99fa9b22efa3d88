"""Copies a committed save as it is stored, verified, and so that it can go on after a crash.

A copy cannot choose other names for its files, as a save does. So it takes a folder for itself, by
the save's marker, and moves on to the step's next folder if another save has been there.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from dcp_ext.engine.data_file import DataFile
from dcp_ext.engine.discovery import committed_save_id, find_base
from dcp_ext.errors import (
    CheckpointError,
    CheckpointExistsError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    some_of,
)
from dcp_ext.format import names
from dcp_ext.format.manifest import FileRecord, manifest_of
from dcp_ext.format.metadata import MAX_METADATA_SIZE, decode_metadata
from dcp_ext.fs.directory import Directory
from dcp_ext.run import run_files, step_folder
from dcp_ext.run.history import finished
from dcp_ext.run.run_files import RECORD, UNFINISHED, Rollback, StepRecord
from dcp_ext.run.scan import NEWEST_EXAMINED, Run, Scan, merged
from dcp_ext.run.step_folder import Doomed, Sweep
from dcp_ext.save.claim import Claim, check_none_missing
from dcp_ext.tensors.buffers import as_bytes

_TEMPORARY = re.compile(r".*\.[0-9a-f]{32}\.tmp")


class StoredSave:
    """The save that has committed in `folder`."""

    def __init__(self, folder: Directory) -> None:
        self.metadata = folder.read(names.METADATA, MAX_METADATA_SIZE)
        try:
            manifest = manifest_of(decode_metadata(self.metadata))
        except CorruptCheckpointError as error:
            raise type(error)(f"Cannot use {folder.url_of(names.METADATA)!r}: {error}.") from None
        if not manifest:
            raise UnsupportedFormatError(
                f"{folder.url!r} has no checksums to verify a copy by. Use dcp-ext convert."
            )
        self.folder = folder
        self.manifest, self.id = manifest, manifest.save_id
        self.files = {file.name: file for file in manifest.files}

    def base(self) -> "StoredSave":
        """Of a delta."""
        base = self.manifest.bases[0]
        if not (folder := find_base(self.folder, base)):
            raise CorruptCheckpointError(
                f"{self.folder.url!r} is a delta, and its base {base.name!r} is missing, replaced "
                "or damaged."
            )
        return StoredSave(folder)

    def has_base_beside(self, folder: Directory) -> bool:
        """Also if it needs none."""
        if not (bases := self.manifest.bases):
            return True
        found = find_base(folder, bases[0])
        return found is not None and not any(map(run_files.is_removal_marker, found.names()))

    def with_lacking_bases(self, folder: Directory) -> "list[StoredSave]":
        """What a copy into `folder` takes, the oldest first. A base that is there has its own."""
        saves = [self]
        while not saves[0].has_base_beside(folder):
            saves.insert(0, saves[0].base())
        return saves

    def claim(self, folder: Directory, *, is_step: bool) -> bool:
        """False if another save has been in `folder`."""
        marker = names.marker(self.id)

        def is_free(present: list[str], was_ours: bool) -> bool:
            signs = (names.is_marker, names.is_metadata, run_files.is_removal_marker)
            if any(is_sign(name) for name in present for is_sign in signs if name != marker):
                return False
            return was_ours or {*filter(names.is_written_before_commit, present)} <= {marker}

        present = folder.names()
        if folder.is_link() or not is_free(present, was_ours := marker in present):
            return False
        folder.prepare()
        if is_step:
            folder.mark(UNFINISHED)  # Without it, a crash would leave a folder that is nobody's.
        folder.mark(marker)
        if not is_free(present := folder.names(), was_ours):
            folder.remove(marker)
            return False
        folder.for_each(list(filter(_TEMPORARY.fullmatch, present)), folder.remove)
        return True

    def commit(self, folder: Directory) -> None:
        if not self.has_base_beside(folder):
            raise CheckpointError(f"The base of {folder.url!r} was removed during the copy.")
        claim = Claim(folder, self.id)
        try:
            check_none_missing(
                self.files.keys() - claim.prepare([as_bytes(self.metadata)], self.files), folder.url
            )
            claim.commit()
        except BaseException:
            claim.stand_down()
            raise
        claim.clean_up(self.files)


def copy_file(
    file: FileRecord,
    sources: Sequence[Directory],
    folder: Directory,
    chunk_size: int,
    advance: Callable[[int], None],
) -> bool:
    """From any of `sources` that has it sound. False if it was there already, and sound."""
    if folder.size(file.name) == file.size:
        with suppress(CorruptCheckpointError):
            for chunk in DataFile(file.name, file, folder).chunks(chunk_size):
                advance(len(chunk))
            return False
    copy = folder.publish(file.name, file.size)
    try:
        for chunk in DataFile(file.name, file, sources[0], sources[1:]).chunks(chunk_size):
            copy.write([chunk])
            advance(len(chunk))
        copy.close()
    except BaseException:
        copy.discard()
        raise
    return True


class StepCopy:
    """Claims a folder in the run at `root`, once that has the rollbacks and pins of `origin`.

    Unless the step `is_there`, the caller then copies the files into `folder`.
    """

    def __init__(
        self,
        root: Directory,
        record: StepRecord,
        save: StoredSave,
        origin: Run,
        *,
        must_be_newest: bool,
    ) -> None:
        self._root, self._record, self._save = root, record, save
        scan, step = Scan(root), record.step
        later = [each for each in scan.steps.values() if each > step and must_be_newest]
        # The newest steps tell which run this is.
        scan.examine([step, *later, *scan.newest(NEWEST_EXAMINED)])
        own = (Rollback.starting(record.timeline, 0),) if record.timeline.forks else ()
        run = merged([scan.run(), Run((), (*origin.rollbacks, *own), pins=origin.pins)])
        run.check_is_one(f"A copy to {root.url!r}", record.timeline)
        run = replace(run, folders=tuple(f for f in run.folders if f.step in (step, *later)))
        self._check_way_is_clear(run)
        scan.catch_up(run)
        self._replaced = [
            f.name for f in run.having("committed") if f.step == step and not f.is_being_removed
        ]
        same = [name for name in self._replaced if committed_save_id(root.child(name)) == save.id]
        self.is_there = bool(same)
        taken = {f.name for f in run.folders if f.status != "unfinished"}
        choices = (run_files.folder_name(step, generation) for generation in itertools.count())
        self.name = (
            same[0]
            if same
            else next(
                n for n in choices if n not in taken and save.claim(root.child(n), is_step=True)
            )
        )
        self.folder = root.child(self.name)
        if not same:
            self.folder.replace(RECORD, run_files.encode(record))

    def commit(self) -> None:
        """Also removes an earlier save of the step, unless a delta needs that."""
        step = self._record.step
        if not self.is_there:
            self._save.commit(self.folder)
        if not step_folder.finish(self.folder, self._record):
            raise CheckpointError(f"Another job has removed {self.folder.url!r} during the copy.")
        sweep = Sweep(Doomed(set(), set(), step, replaces=True))
        if {*self._replaced} - {self.name}:
            (scan := Scan(self._root)).examine([step])
            sweep.mark_in(scan, scan.rollbacks, self.name)
        sweep.withdraw()
        sweep.clear()

    def abandon(self) -> None:
        """The files stay, for the next attempt."""
        with suppress(CheckpointError):
            step_folder.finish(self.folder, None)

    def _check_way_is_clear(self, run: Run) -> None:
        record, where = self._record, f"Cannot copy step {self._record.step} to {self._root.url!r}"
        for folder in run.having("unrecognised"):
            raise folder.error or CheckpointExistsError(
                f"{where}: {folder.name!r} there is not Checkpointer's ({folder.problem})."
            )
        if run.has_abandoned(record.save):
            raise CheckpointExistsError(f"{where}: a rollback there has set it aside.")
        in_the_way = {
            f.step
            for f in finished(run)
            if f.record and (f.id != record.id or f.record.created > record.created)
        }
        if in_the_way:
            raise CheckpointExistsError(
                f"{where}: it has the steps {some_of(sorted(in_the_way))} from other saves."
            )
