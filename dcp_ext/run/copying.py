"""Copies a committed save as it is stored, verified, and so that it can go on after a crash.

A copy cannot choose other names for its files, as a save does. So it takes a folder for itself, by
the save's marker, and moves on to the step's next folder if another save has been there.
"""

import itertools
import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal, TypeAlias

from dcp_ext.engine.data_file import DataFile
from dcp_ext.engine.discovery import find_base, lost_bases, save_id_in
from dcp_ext.errors import (
    CheckpointError,
    CheckpointExistsError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    some_of,
)
from dcp_ext.format import names
from dcp_ext.format.blocks import FileRecord
from dcp_ext.format.manifest import Base, manifest_of
from dcp_ext.format.metadata import MAX_METADATA_SIZE, decode_metadata
from dcp_ext.fs.directory import Directory
from dcp_ext.run import run_files, step_folder
from dcp_ext.run.run_files import RECORD, UNFINISHED, Rollback, StepRecord
from dcp_ext.run.scan import NEWEST_EXAMINED, Folder, Run, Scan, finished, merged
from dcp_ext.run.step_folder import RemovalPlan, Sweep
from dcp_ext.save.claim import Claim
from dcp_ext.tensors.buffers import Bytes, as_bytes

# Why a step is copied. An upload must be the run's newest step. A base only serves its deltas, so
# it goes beside any other save of its step, and may be one that a rollback has abandoned.
Purpose: TypeAlias = Literal["upload", "copy", "base"]

_TEMPORARY = re.compile(r".*\.[0-9a-f]{32}\.tmp")


class StoredSave:
    """The save that has committed in `folder`, as the source of a copy."""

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

    def lacks_files_in(self, folder: Directory) -> bool:
        return not self.files.keys() <= {*folder.names()}

    def bases_to_copy(self, folder: Directory, copied: Container[str] = ()) -> list[Base]:
        """Returns the bases that a copy into `folder` would lack, the oldest first.

        `copied` has the ids of saves that are known to be whole there.
        """
        bases = [base for base in self.manifest.bases if base.save_id not in copied]
        lost = lost_bases(folder, bases)
        if bases and bases[0] not in lost and not _is_staying(folder, bases[0]):
            lost = bases  # The chain is being removed, from its newest step down.
        return lost[::-1]

    def find_base(self, base: Base) -> Directory:
        if not (folder := find_base(self.folder, base)):
            raise CorruptCheckpointError(
                f"{self.folder.url!r} is a delta, and its base {base.name!r} is missing, replaced "
                "or damaged."
            )
        return folder

    def claim(self, folder: Directory, *, is_step: bool) -> bool:
        """Takes `folder` for a copy of this save. Returns False if another save has been there."""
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
        """Commits the copy in `folder`, once it has all files."""
        if self.manifest.bases and not _is_staying(folder, self.manifest.bases[0]):
            raise CheckpointError(f"The base of {folder.url!r} was removed during the copy.")
        claim = Claim(folder, self.id)
        try:
            claim.check_and_commit([as_bytes(self.metadata)], self.files)
        except BaseException:
            claim.stand_down()
            raise
        claim.clean_up(self.files)


def _is_staying(delta: Directory, base: Base) -> bool:
    """Whether `base` lies beside `delta`, and is not being removed."""
    found = find_base(delta, base)
    return found is not None and not run_files.has_removal_marker(found.names())


def copy_file(
    file: FileRecord,
    sources: Sequence[Directory],
    folder: Directory,
    chunk_size: int,
    advance: Callable[[int], None],
) -> bool:
    """Copies a file from any of `sources` that has it sound. False if a sound copy was there."""

    def verified_chunks(places: Sequence[Directory]) -> Iterator[Bytes]:
        for chunk in DataFile(file.name, file, places[0], places[1:]).chunks(chunk_size):
            yield chunk
            advance(len(chunk))

    if folder.size(file.name) == file.size:
        with suppress(CorruptCheckpointError):
            for _ in verified_chunks([folder]):
                pass
            return False
    folder.replace_from(file.name, file.size, verified_chunks(sources))
    return True


class StepCopy:
    """Copies one step into the run at `root`, along with the rollbacks and pins of `origin`.

    Making it claims `folder`. Unless the step `is_there`, the caller then copies the files into
    that, within `committing`. That also mends a committed copy that has lost files.
    """

    def __init__(
        self, root: Directory, record: StepRecord, save: StoredSave, origin: Run, purpose: Purpose
    ) -> None:
        self._root, self._record, self._save = root, record, save
        scan, step = Scan(root), record.step
        later = [each for each in scan.steps.values() if each > step and purpose == "upload"]
        scan.examine([step, *later, *scan.newest(NEWEST_EXAMINED)])  # The newest tell the run.
        run = _with_history_of(origin, record, scan)
        run = replace(run, folders=tuple(f for f in run.folders if f.step in (step, *later)))
        staying = [f for f in run.folders if f.step == step and not f.is_being_removed]
        same = next((f for f in staying if _holds(f, save, root, purpose)), None)
        scan.catch_up(run)  # The rollbacks hold even if this step cannot be copied.
        self._check_way_is_clear(run, same, purpose)
        self._has_committed = same is not None
        self.name = same.name if same else self._claim_folder(run)
        self.folder = root.child(self.name)
        self._replaces = purpose != "base" and any(
            f.status == "committed" and f.name != self.name for f in staying
        )
        if not (same and same.record):
            self.folder.replace(RECORD, run_files.encode(record))
        self.is_there = self._has_committed and not save.lacks_files_in(self.folder)

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Commits once the body has copied the files. After a failure they stay, for a retry."""
        try:
            yield
            self._commit()
        except Exception:
            with suppress(CheckpointError):
                step_folder.finish(self.folder, None)
            raise

    def _commit(self) -> None:
        """Commits the copy, and removes an earlier save of the step unless a delta needs that."""
        step = self._record.step
        if not self._has_committed:
            self._save.commit(self.folder)
        if not step_folder.finish(self.folder, self._record):
            raise CheckpointError(f"Another job has removed {self.folder.url!r} during the copy.")
        sweep = Sweep(RemovalPlan(set(), set(), step, replaces=True))
        if self._replaces:
            (scan := Scan(self._root)).examine([step])
            sweep.mark_in(scan, scan.rollbacks, self.name)
        sweep.withdraw()
        sweep.clear()

    def _claim_folder(self, run: Run) -> str:
        taken = {folder.name for folder in run.folders if folder.status != "unfinished"}
        for generation in itertools.count():
            name = run_files.folder_name(self._record.step, generation)
            if name not in taken and self._save.claim(self._root.child(name), is_step=True):
                break
        return name

    def _check_way_is_clear(self, run: Run, same: Folder | None, purpose: Purpose) -> None:
        """Raises if the copy would replace another save, or be abandoned. `same` holds this one."""
        record, where = self._record, f"Cannot copy step {self._record.step} to {self._root.url!r}"
        run.check_readable()
        if purpose == "base":
            return
        for folder in run.having("unrecognised"):
            if folder != same:
                raise CheckpointExistsError(
                    f"{where}: {folder.name!r} there is not Checkpointer's ({folder.problem})."
                )
        if run.has_abandoned(record.save):
            raise CheckpointExistsError(
                f"{where}: a rollback there has set it aside. If a job has resumed in that copy, "
                "it is a branch of its own now, so copy to a new directory."
            )
        others = (f for f in finished(run) if f.id != record.id or f.created > record.created)
        if in_the_way := {folder.step for folder in others if folder.record}:
            raise CheckpointExistsError(
                f"{where}: it has the steps {some_of(sorted(in_the_way))} from other saves."
            )


def _with_history_of(origin: Run, record: StepRecord, scan: Scan) -> Run:
    """Returns the destination's run as it will be under the source's rollbacks and pins.

    It raises if that is another run, or if a rollback would end the training that went on there.
    """
    own = (Rollback.starting(record.timeline, 0),) if record.timeline.forks else ()
    run = merged([scan.run(), Run((), (*origin.rollbacks, *own), pins=origin.pins)])
    run.check_is_one(f"A copy to {scan.root.url!r}", record.timeline)
    if not (new := [each for each in run.rollbacks if each.name not in scan.present]):
        return run
    first = min(fork.step for each in new for fork in each.timeline.forks or [each])
    scan.examine([step for step in scan.steps.values() if step > first])
    here = scan.root.url.rstrip("/")
    committed = scan.run().having("committed")
    saved_here = (f for f in committed if f.record and f.record.root.rstrip("/") == here)
    if lost := [folder.step for folder in saved_here if run.sets_aside(folder)]:
        raise CheckpointExistsError(
            f"A copy to {scan.root.url!r} would set aside the steps {some_of(lost)}, which were "
            "saved there: the source has branched off before them. Copy to a new directory."
        )
    return run


def _holds(folder: Folder, save: StoredSave, root: Directory, purpose: Purpose) -> bool:
    """Whether `save` has committed in `folder`, even if that has lost its record since."""
    if folder.status == "unfinished" or (folder.status == "set aside" and purpose != "base"):
        return False
    return save_id_in(root.child(folder.name)) == save.id
