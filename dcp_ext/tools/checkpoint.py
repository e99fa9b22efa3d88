"""A checkpoint in one directory, or in several nodes', as the commands open it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from dcp_ext.engine.discovery import Found, find_metadata, read_catalog
from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnfinishedCheckpointError,
    some_of,
    warn,
)
from dcp_ext.format import names
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.manifest import Manifest
from dcp_ext.format.metadata import merge_rank_metadata
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.fs.locations import Locations, PathLike
from dcp_ext.run import run_files
from dcp_ext.run.run_files import RECORD, UNFINISHED, StepRecord


def utc(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(round(seconds), timezone.utc)


def open_directories(paths: Sequence[PathLike], options: Mapping[str, Any]) -> list[Directory]:
    locations = Locations(options, None, None)
    opened = (locations.open(path, path) for path in paths)
    return list({directory.url: directory for directory in opened}.values())


class Checkpoint:
    """The catalog of one save, and the directories that hold its files."""

    def __init__(self, directories: Sequence[Directory]) -> None:
        self.directories = directories
        found = _agreed(directories)
        self.catalog, self.uncoordinated_ranks = found.catalog, found.uncoordinated_ranks

    @property
    def metadata_names(self) -> list[str]:
        return list(map(names.rank_metadata, sorted(self.uncoordinated_ranks))) or [names.METADATA]

    def created(self) -> datetime | None:
        """When it was saved. Stock records no time, so that of its metadata file stands in."""
        if manifest := self.catalog.manifest:
            return utc(manifest.created)
        times = (directory.modified(self.metadata_names[0]) for directory in self.directories)
        return utc(next(filter(None, times), None))

    def uncommitted_ranks(self) -> list[int]:
        """Returns the ranks whose metadata is missing, under `use_collectives=False`."""
        ranks = range(self.catalog.world_size if self.uncoordinated_ranks else 0)
        return [rank for rank in ranks if rank not in self.uncoordinated_ranks]

    def check_has_all_ranks(self) -> None:
        if lost := list(map(names.rank_metadata, self.uncommitted_ranks())):
            raise CorruptCheckpointError(f"The checkpoint lacks {some_of(lost)}.")


def _agreed(directories: Sequence[Directory]) -> Found:
    """Finds the metadata that counts for all `directories`: that of the newest save."""
    found: dict[Directory, Found] = {}
    failures: list[CheckpointError] = []
    for directory in directories:
        try:
            found[directory] = find_metadata(directory, None)
        except CorruptCheckpointError as error:
            failures.append(error)
        except CheckpointNotFoundError as error:
            # A save may have committed just now.
            if was_committed(directory) and directory.size(names.METADATA) is None:
                lost = f"{directory.url!r} was committed, but its {names.METADATA} is gone."
                failures.append(CorruptCheckpointError(lost))
            elif isinstance(error, UnfinishedCheckpointError):
                failures.append(error)  # Stock leaves the metadata on one node only.
            elif len(directories) == 1 or not directory.names():
                raise
    if not found:
        urls = some_of([directory.url for directory in directories])
        raise failures[0] if failures else CheckpointNotFoundError(f"No checkpoint is in {urls}.")
    if len(found) > 1 and all(each.uncoordinated_ranks for each in found.values()):
        return _of_uncoordinated_ranks(found)
    newest = max(found.values(), key=lambda each: _created(each.catalog))
    if others := [place.url for place, each in found.items() if each.save_id != newest.save_id]:
        if newest.catalog.directories == 1:
            raise ValueError(
                f"{some_of([place.url for place in found])} hold different saves. Several "
                "directories are taken as the nodes of one checkpoint, so give one at a time."
            )
        warn(f"The metadata in {some_of(others)} is of an earlier save. The newest is used.")
    return newest


def _created(catalog: Catalog) -> float:
    return catalog.manifest.created if catalog.manifest else 0


def _of_uncoordinated_ranks(found: Mapping[Directory, Found]) -> Found:
    by_rank = {
        rank: read_catalog(directory, names.rank_metadata(rank))
        for directory, each in found.items()
        for rank in each.uncoordinated_ranks
    }
    return Found(Catalog(merge_rank_metadata(by_rank)), "", frozenset(by_rank))


def was_committed(folder: Directory) -> bool:
    """Whether it is a step that has its record, and is neither being saved nor removed."""
    present = folder.names()
    if UNFINISHED not in present and not run_files.has_removal_marker(present):
        with suppress(CheckpointError):
            return RECORD in present and bool(run_files.read(folder, RECORD, StepRecord))
    return False


def check_record(folder: Directory, manifest: Manifest | None) -> None:
    """Raises `CorruptCheckpointError` unless the record fits the files, or there need be none."""
    saved_as = manifest.run_step if manifest else None
    try:
        record = run_files.read(folder, RECORD, StepRecord)
    except MissingFileError:
        # A step's files may well be copied out of their run without it.
        is_in_run = run_files.step_of(folder.url.rstrip("/").rpartition("/")[2]) is not None
        # Of a step that is expiring, the metadata has gone before the record.
        if saved_as and is_in_run and folder.size(names.METADATA) is not None:
            raise CorruptCheckpointError(f"{folder.url_of(RECORD)!r} is missing.") from None
        return
    if saved_as and saved_as.step != record.step:
        raise CorruptCheckpointError(
            f"{folder.url!r} is step {record.step}, but holds the files of step {saved_as.step}."
        )
    if saved_as and saved_as.run_id != record.timeline.run_id:
        raise CorruptCheckpointError(f"{folder.url!r} holds the files of another run.")


def is_run(directories: Sequence[Directory]) -> bool:
    """Whether the directories hold `Checkpointer`'s steps, and no save of their own."""
    present = {directory: directory.names() for directory in directories}
    if any(names.is_metadata(name) for its_names in present.values() for name in its_names):
        return False
    return any(
        directory.has_directory(name) and RECORD in directory.child(name).names()
        for directory, its_names in present.items()
        for name in its_names
        if run_files.step_of(name) is not None
    )
