"""The commit point, and the removal of what a commit replaces."""

import threading
from collections.abc import Collection
from contextlib import suppress

from dcp_ext.errors import CheckpointError, StorageError, logger
from dcp_ext.format import names
from dcp_ext.format.manifest import manifest_of
from dcp_ext.format.metadata import files_named_by
from dcp_ext.storage.directory import Directory
from dcp_ext.storage.discovery import read_metadata_file
from dcp_ext.storage.meeting import Meeting

_ORPHAN_AGE = 24 * 3600  # anything younger may belong to a save that is still running
_WRITE_TIMEOUT = 6 * 3600
_COMMIT_TIMEOUT = 300


class Commit:
    """Replaces `.metadata` in one directory. `clean_up` is safe once every directory has."""

    def __init__(
        self, directory: Directory, metadata: bytes, *, is_one_of_several: bool = False
    ) -> None:
        self._directory = directory
        self._is_one_of_several = is_one_of_several
        self._replaced: set[str] = set()
        self._present = directory.names()
        for name in filter(names.is_metadata, self._present):
            self._replaced |= _files_of(directory, name, self._present)
        directory.replace(names.METADATA, metadata)

    def clean_up(self, save_id: str, keep: Collection[str], started: float) -> None:
        if self._is_overtaken(save_id):
            return  # The marker stays, and tells a load that this save is whole here too.

        def remove_if_obsolete(name: str) -> None:
            try:
                if self._is_obsolete(name, save_id, started):
                    self._directory.remove(name)
            except StorageError as error:
                logger.warning("The save has committed, but left an old file behind. %s", error)

        # Old metadata goes first, so that none ever points at files that are gone.
        others = [name for name in self._present if name not in keep]
        for is_metadata in (True, False):
            chosen = [name for name in others if names.is_metadata(name) == is_metadata]
            self._directory.for_each(chosen, remove_if_obsolete)

    def _is_overtaken(self, save_id: str) -> bool:
        """Two saves to several directories at once may each commit last in some of them."""
        if not self._is_one_of_several:
            return False
        with suppress(CheckpointError):
            manifest = manifest_of(read_metadata_file(self._directory, names.METADATA))
            return manifest is None or manifest.save_id != save_id
        return True

    def _is_obsolete(self, name: str, save_id: str, started: float) -> bool:
        if names.rank_of_metadata(name) is not None or name == names.marker(save_id):
            return True
        if not names.is_written_before_commit(name):
            return False
        if name in self._replaced:
            return True
        return (self._directory.modified(name) or started) < started - _ORPHAN_AGE


def _files_of(directory: Directory, metadata_name: str, present: Collection[str]) -> set[str]:
    try:
        metadata = read_metadata_file(directory, metadata_name)
        manifest = manifest_of(metadata)
    except CheckpointError:
        return set()  # They will be removed as orphans.
    if manifest and manifest.directories > 1 and names.marker(manifest.save_id) in present:
        return set()  # That save may be running still, and win in another directory.
    files = files_named_by(metadata)
    return files | {file.name for file in manifest.files} if manifest else files


class OtherDirectories:
    """Commits a save in the directories that the coordinator cannot see.

    DCP calls `finish` on the coordinator alone. So one rank in each other directory leaves a
    thread behind, which gets the metadata through the Store while its rank waits for DCP.
    """

    def __init__(self, save_id: str) -> None:
        self._save_id = save_id
        self._meeting = Meeting(save_id)

    def volunteer(self, directory: Directory, rank: int, started: float) -> None:
        number = self._meeting.count("directories", 1)
        arguments = (directory, rank, number, started)
        threading.Thread(
            target=self._serve, args=arguments, name="dcp_ext commit", daemon=True
        ).start()

    def count(self) -> int:
        return self._meeting.count("directories")

    def call_off(self, rank: int, error: BaseException) -> None:
        self._meeting.call_off(rank, error)

    def commit(self, metadata: bytes, keep: Collection[str]) -> None:
        """Returns when every directory has committed."""
        self._meeting.post("metadata", (metadata, keep))
        try:
            self._await_all("committed")
        except CheckpointError as error:
            raise StorageError(
                "The save has committed in some nodes' directories only. All of its data is "
                f"written and nothing was removed, so the checkpoint still loads. {error}"
            ) from None
        self._meeting.withdraw("metadata")

    def clean_up(self) -> None:
        self._meeting.post("clean up", None)
        with suppress(CheckpointError):
            self._await_all("cleaned")

    def _await_all(self, step: str) -> None:
        for number in range(1, self.count() + 1):
            self._meeting.fetch(f"{step}/{number}", _COMMIT_TIMEOUT)

    def _serve(self, directory: Directory, rank: int, number: int, started: float) -> None:
        meeting = self._meeting
        # The save was called off, or the job has ended and taken its Store along.
        with suppress(CheckpointError, RuntimeError):
            metadata, keep = meeting.fetch("metadata", _WRITE_TIMEOUT)
            try:
                commit = Commit(directory, metadata, is_one_of_several=True)
            except Exception as error:
                meeting.call_off(rank, error)
                return
            meeting.post(f"committed/{number}", None)
            meeting.fetch("clean up", 2 * _COMMIT_TIMEOUT)
            commit.clean_up(self._save_id, keep, started)
            meeting.post(f"cleaned/{number}", None)
