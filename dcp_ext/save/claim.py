"""One save's hold on one directory, from its marker to its commit or withdrawal.

No storage call is assumed to be conditional or exclusive. Instead, of two parties each first leaves
its own sign and then looks for the other's, so that at least one of them sees the other:

- A save creates its marker, then lists. So only one save numbers its files from 0.
- A save creates its intent, then checks its marker. Whoever revokes a save removes its marker, then
  looks for its intent. So either the save does not commit, or its files are not removed.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress

from dcp_ext.engine.discovery import committed_save_id, read_catalog
from dcp_ext.errors import CheckpointError, CheckpointExistsError, StorageError, logger, some_of
from dcp_ext.format import names
from dcp_ext.fs.directory import Appender, Directory, MissingFileError
from dcp_ext.tensors.buffers import Bytes

DEAD_AFTER = 24 * 3600  # A save whose files are younger, by the storage's clock, may be running.


class Claim:
    """One save's hold on `directory`. Its files are numbered `from_zero`, or else uniquely."""

    def __init__(self, directory: Directory, save_id: str, *, from_zero: bool = False) -> None:
        self.directory, self.save_id, self.from_zero = directory, save_id, from_zero
        self._marker, self._intent = names.marker(save_id), names.intent(save_id)
        self._new_metadata: Appender | None = None
        self._present: set[str] = set()  # just before the commit
        self._replaced: set[str] = set()
        self._is_committing = self._has_committed = self._is_withdrawn = False

    @property
    def first_number(self) -> int:
        return 0 if self.from_zero else names.unique_first_number(self.save_id)

    def claim_directory(self, *, overwrite: bool) -> bool:
        """Leaves the marker, and returns whether the directory has another save's files."""
        self.directory.mark(self._marker)
        return _judge(self.directory, {*self.directory.names()} - {self._marker}, overwrite)

    def is_first_here(self) -> bool:
        """Whether this rank is the first in a directory that lacks the coordinator's marker."""
        return not self.has_marker() and self.directory.mark(self._marker)

    def has_marker(self) -> bool:
        return self.directory.size(self._marker) is not None

    def check_and_commit(
        self,
        metadata: Sequence[Bytes],
        files: Collection[str],
        find_elsewhere: Callable[[], set[str]] = set,
        advice: str = "",
    ) -> None:
        """Commits if each of `files` is here, or in another of the save's directories."""
        missing = {*files} - self.prepare(metadata, files) - find_elsewhere()
        check_none_missing(missing, self.directory.url, advice)
        self.commit()

    def prepare(self, metadata: Sequence[Bytes], files: Collection[str]) -> set[str]:
        """Proves that the save may still commit here, and returns those of `files` that are here.

        After this, nobody else removes them.
        """
        directory = self.directory
        # If the marker was removed, a late rank may have created it again and come here too.
        if not directory.mark(self._intent):
            raise self._revoked()
        self._new_metadata = directory.publish(names.METADATA, sum(map(len, metadata)))
        self._new_metadata.write(metadata)
        if not self.has_marker():
            raise self._revoked()
        self._present = set(directory.names())
        for name in filter(names.is_metadata, self._present):
            self._replaced |= self._files_of(name)
        # A listing on NFS may lag behind a look-up.
        return {name for name in files if name in self._present or directory.size(name) is not None}

    def commit(self) -> None:
        assert self._new_metadata, "prepare comes first"
        self._is_committing = True
        if self._is_withdrawn:
            raise self._revoked()
        self._new_metadata.close()
        self._has_committed = True

    def clean_up(self, keep: Collection[str], *, is_one_of_several: bool = False) -> None:
        """Removes what the commit has replaced. It is safe once every directory has committed."""
        # Two saves to several directories at once may each commit last in some of them.
        if is_one_of_several and not self._is_current():
            self._remove([self._intent])
            return  # The marker stays, and tells a load that this save is whole here too.
        others = self._present - {*keep, self._marker, self._intent}
        # Old metadata goes first, so that none ever points at files that are gone.
        self._remove(name for name in others if names.rank_of_metadata(name) is not None)
        obsolete = others & {*self._replaced, names.WITHDRAWN}
        self._remove(filter(names.is_written_before_commit, obsolete))
        try:
            self._remove_dead(set(filter(names.is_written_before_commit, others - obsolete)))
        except StorageError as error:
            _log_left_behind(error)
        self._remove([self._intent, self._marker])

    def withdraw(self, *, has_stopped: bool = False) -> bool:
        """Removes all ranks' files of a failed save. False if it has or may have committed.

        Unless all of its writing `has_stopped`, no later save may use the same names.
        """
        self._is_withdrawn = True
        self.stand_down()
        if self._is_committing and self._may_have_committed():
            return False
        try:
            if self.from_zero and not has_stopped and self.has_marker():
                self._remove_own_files()  # On a full disk, this makes room for the next line.
                self.directory.mark(names.WITHDRAWN)
            self.directory.remove(self._marker)
            self._remove_own_files()  # A rank that finishes after this finds the marker gone.
        except StorageError as error:
            logger.warning("The save has failed, and left files behind. %s", error)
        return True

    def stand_down(self) -> None:
        """Will not commit here, but keeps the files, since another directory may have."""
        if self._new_metadata and not self._has_committed:
            self._new_metadata.discard()
        is_in_doubt = self._is_committing and not (self._has_committed or self.directory.is_local)
        if not is_in_doubt:  # A request that got no answer may yet arrive.
            with suppress(StorageError):
                self.directory.remove(self._intent)

    def _revoked(self) -> CheckpointError:
        return CheckpointError(
            f"The save to {self.directory.url!r} was not committed, because its marker is gone: "
            "another rank has failed, or another job saves there and has taken over."
        )

    def _may_have_committed(self) -> bool:
        return self._has_committed or not self.directory.is_local or self._is_current(in_doubt=True)

    def _is_current(self, *, in_doubt: bool = False) -> bool:
        """Whether `.metadata` is this save's, or `in_doubt` if it cannot be read."""
        with suppress(CheckpointError):
            return committed_save_id(self.directory) == self.save_id
        return in_doubt

    def _remove_own_files(self) -> None:
        present = set(self.directory.names())
        firsts = [names.unique_first_number(self.save_id)]
        signs = (name for name in present if names.is_metadata(name) or names.is_marker(name))
        if self.from_zero and set(signs) <= {self._marker}:  # Otherwise they may be another's.
            firsts.append(0)
        own = [name for name in present if any(names.is_numbered_from(n, name) for n in firsts)]
        self.directory.for_each(own, self.directory.remove)

    def _files_of(self, metadata_name: str) -> set[str]:
        """The files of a save that this one replaces, unless that may still commit again."""
        try:
            catalog = read_catalog(self.directory, metadata_name)
        except CheckpointError:
            return set()  # They will be removed as dead.
        if not (manifest := catalog.manifest):
            return catalog.file_names
        marker, intent = names.marker(manifest.save_id), names.intent(manifest.save_id)
        if manifest.directories > 1 and marker in self._present:
            return set()  # It may yet win in another directory.
        if not self.directory.is_local and intent in self._present:
            return set()  # It may repeat a request whose answer was lost.
        return {*catalog.file_names, marker, intent}

    def _remove_dead(self, strays: set[str]) -> None:
        directory = self.directory
        if not strays or (now := directory.modified(self._marker)) is None:
            return
        dead: set[str] = set()

        def judge(name: str) -> None:
            if (directory.modified(name) or now) < now - DEAD_AFTER:
                dead.add(name)

        directory.for_each(list(strays), judge)
        for is_kind in (names.is_marker, names.is_intent):
            directory.for_each(list(filter(is_kind, dead)), directory.remove)
        files = [name for name in dead if names.writer_of(name) is not None]
        if files and {*filter(names.is_intent, directory.names())} <= {self._intent}:
            self._remove(files if self._is_current() else [])

    def _remove(self, obsolete: Iterable[str]) -> None:
        def remove(name: str) -> None:
            try:
                self.directory.remove(name)
            except StorageError as error:
                _log_left_behind(error)

        self.directory.for_each_file(list(obsolete), remove)


def _log_left_behind(error: StorageError) -> None:
    logger.warning("The save has committed, but left an old file behind. %s", error)


def check_none_missing(missing: Collection[str], url: str, advice: str = "") -> None:
    if missing:
        raise MissingFileError(
            f"The save to {url!r} was not committed, because {some_of(sorted(missing))} cannot be "
            f"found there{advice}."
        )


def revoke_all(directory: Directory) -> list[str] | None:
    """Stops a directory's saves, and returns their files. None if one may have committed."""
    present = directory.names()
    if names.METADATA in present:
        return None
    if markers := list(filter(names.is_marker, present)):
        directory.mark(names.WITHDRAWN)
        directory.for_each(markers, directory.remove)
    if any(names.is_intent(name) or names.is_marker(name) for name in directory.names()):
        return None
    files = [name for name in present if names.writer_of(name) is not None]
    return files if directory.size(names.METADATA) is None else None


def is_occupied(directory: Directory, *, overwrite: bool) -> bool:
    """Whether another save's files are there. Every rank asks, so it lists only if it must."""
    is_committed = directory.size(names.METADATA) is not None
    return _judge(directory, [names.METADATA] if is_committed else directory.names(), overwrite)


def claim_uncoordinated(directory: Directory, rank: int, world_size: int) -> bool:
    """`claim_directory` under use_collectives=False: each rank must come to the same verdict."""
    earlier = (names.METADATA, names.rank_metadata(rank))
    is_taken = any(directory.size(name) is not None for name in earlier)
    if is_taken or _is_other_jobs(directory, world_size):
        raise CheckpointExistsError(
            f"{directory.url!r} already holds a checkpoint. With use_collectives=False there is "
            "no single commit point, so it cannot be replaced safely. Save to a new path."
        )
    return directory.size(names.data_file(rank, 0)) is not None


def _is_other_jobs(directory: Directory, world_size: int) -> bool:
    first = names.rank_metadata(0)
    if directory.size(first) is None:
        return False
    # Rank 0 of this very save may have been quick. If so, it recorded this job's size.
    manifest = read_catalog(directory, first).manifest
    return manifest is None or manifest.world_size != world_size


def _judge(directory: Directory, present: Collection[str], overwrite: bool) -> bool:
    committed = any(map(names.is_metadata, present))
    if committed and not overwrite:
        raise CheckpointExistsError(
            f"Checkpoint already exists at {directory.url!r}, and overwrite=False."
        )
    return committed or any(map(names.is_written_before_commit, present))
