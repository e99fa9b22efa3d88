"""A checkpoint in one directory, or in several nodes', and where each of its values is stored."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.engine.discovery import Found, find_metadata, read_metadata_file
from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnfinishedCheckpointError,
    some_of,
    warn,
)
from dcp_ext.format import names
from dcp_ext.format.catalog import (
    Copies,
    Copy,
    ItemAddress,
    Shape,
    address_of,
    original_of,
    saved_world_size,
)
from dcp_ext.format.manifest import Manifest, manifest_of, wrong_step
from dcp_ext.format.merge import merge_rank_metadata
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.fs.locations import Locations, PathLike
from dcp_ext.run import run_files
from dcp_ext.run.run_files import RECORD, UNFINISHED, StepRecord


@dataclass(frozen=True, slots=True)
class ItemCopy:
    """A chunk of a tensor or another value, in one of the places where it is stored."""

    index: MetadataIndex
    shape: Shape
    location: StorageInfo
    copy_of_rank: int | None = None  # None for the original

    @property
    def key(self) -> str:
        return self.index.fqn

    @property
    def rank(self) -> int:
        """Whose file it is in."""
        return names.writer_of(self.location.relative_path) or 0

    @property
    def end(self) -> int:
        return self.location.offset + self.location.length


def utc(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(round(seconds), timezone.utc)


def open_directories(paths: Sequence[PathLike], options: Mapping[str, Any]) -> list[Directory]:
    locations = Locations(options, None, None)
    opened = (locations.open(path, path) for path in paths)
    return list({directory.url: directory for directory in opened}.values())


class Checkpoint:
    def __init__(self, directories: Sequence[Directory]) -> None:
        self.directories = directories
        found = _agreed(directories)
        self.metadata, self.uncoordinated_ranks = found.metadata, found.uncoordinated_ranks
        self.keys = _in_saved_order(self.metadata)
        self.manifest = manifest_of(self.metadata)
        self.records = {file.name: file for file in self.manifest.files} if self.manifest else {}
        self.copies = Copies(self.metadata, self.manifest)
        self.world_size = saved_world_size(self.metadata, self.manifest)

    @property
    def metadata_names(self) -> list[str]:
        return list(map(names.rank_metadata, sorted(self.uncoordinated_ranks))) or [names.METADATA]

    def created(self) -> datetime | None:
        """Stock records no time, so its metadata's stands in."""
        if self.manifest:
            return utc(self.manifest.created)
        times = (directory.modified(self.metadata_names[0]) for directory in self.directories)
        return utc(next(filter(None, times), None))

    def originals(self, key: str) -> Iterator[ItemCopy]:
        entry = self.metadata.state_dict_metadata[key]
        if not isinstance(entry, TensorStorageMetadata):
            yield ItemCopy(index := MetadataIndex(key), None, original_of(self.metadata, index))
            return
        for number, chunk in enumerate(entry.chunks):
            index = MetadataIndex(key, chunk.offsets, number)
            yield ItemCopy(index, tuple(chunk.sizes), original_of(self.metadata, index))

    def pieces(self, key: str) -> Iterator[ItemCopy]:
        """The originals, each followed by its replicas or by the other ranks' own values."""
        is_per_rank = key in self.copies.per_rank_keys
        for piece in self.originals(key):
            yield piece
            for rank, copy in self._copies_at.get(address_of(piece.location), ()):
                shape = copy.shape if is_per_rank else piece.shape
                yield ItemCopy(piece.index, shape, copy.location, rank)

    @functools.cached_property
    def _copies_at(self) -> dict[ItemAddress, list[tuple[int, Copy]]]:
        """Asking every rank's table about every shard would be quadratic in the ranks."""
        by_original = defaultdict(list)
        for rank in range(self.world_size):
            for place, copy in self.copies.of_rank(rank).items():
                by_original[place].append((rank, copy))
        return by_original

    def equals_of(self, piece: ItemCopy) -> list[StorageInfo]:
        """Every location that has the piece's bytes, its own first."""
        if piece.key in self.copies.per_rank_keys:
            return [piece.location]
        original = original_of(self.metadata, piece.index)
        replicas = self._copies_at.get(address_of(original), ())
        return [piece.location, original, *(copy.location for _, copy in replicas)]

    @functools.cached_property
    def by_file(self) -> dict[str, list[ItemCopy]]:
        """In the order of the ranks, and then of the bytes. Tied keys have a piece each."""
        files: dict[str, list[ItemCopy]] = defaultdict(list, {name: [] for name in self.records})
        for key in self.keys:
            for piece in self.pieces(key):
                files[piece.location.relative_path].append(piece)
        return {name: sorted(files[name], key=lambda piece: piece.end) for name in _by_rank(files)}

    def file_sizes(self) -> dict[str, int]:
        """As they were saved."""
        if self.records:
            return {name: self.records[name].size for name in _by_rank(self.records)}
        return {name: pieces[-1].end for name, pieces in self.by_file.items()}

    def transforms(self) -> list[str]:
        if self.records:
            return sorted({each for record in self.records.values() for each in record.transforms})
        locations = self.metadata.storage_data.values()
        return sorted({each for at in locations for each in at.transform_descriptors or ()})

    def is_complete(self, key: str) -> bool:
        """False for a tensor of which some ranks' shards were never saved."""
        entry = self.metadata.state_dict_metadata[key]
        if not isinstance(entry, TensorStorageMetadata):
            return True
        return sum(chunk.sizes.numel() for chunk in entry.chunks) >= entry.size.numel()

    def uncommitted_ranks(self) -> list[int]:
        """Under `use_collectives=False`, the ranks whose metadata is not here."""
        ranks = range(self.world_size if self.uncoordinated_ranks else 0)
        return [rank for rank in ranks if rank not in self.uncoordinated_ranks]


def _by_rank(files: Iterable[str]) -> list[str]:
    return sorted(files, key=lambda name: (names.writer_of(name) or 0, name))


def _in_saved_order(metadata: Metadata) -> list[str]:
    """The entries are in the order of the ranks' plans, and the paths in the state dict's."""
    entries, paths = metadata.state_dict_metadata, metadata.planner_data
    ordered = dict.fromkeys([*(paths if isinstance(paths, dict) else ()), *entries])
    return [key for key in ordered if key in entries]


def _agreed(directories: Sequence[Directory]) -> Found:
    found: dict[Directory, Found] = {}
    failures: list[CheckpointError] = []
    for directory in directories:
        try:
            found[directory] = find_metadata(directory, None)
        except CorruptCheckpointError as error:
            failures.append(error)
        except CheckpointNotFoundError as error:
            if was_committed(directory):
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
    newest = max(found.values(), key=lambda each: _created(each.metadata))
    if others := [place.url for place, each in found.items() if each.save_id != newest.save_id]:
        manifest = manifest_of(newest.metadata)
        if manifest is None or manifest.directories == 1:
            raise ValueError(
                f"{some_of([place.url for place in found])} hold different saves. Several "
                "directories are taken as the nodes of one checkpoint, so give one at a time."
            )
        warn(f"The metadata in {some_of(others)} is of an earlier save. The newest is used.")
    return newest


def _created(metadata: Metadata) -> float:
    return manifest.created if (manifest := manifest_of(metadata)) else 0


def _of_uncoordinated_ranks(found: Mapping[Directory, Found]) -> Found:
    by_rank = {
        rank: read_metadata_file(directory, names.rank_metadata(rank))
        for directory, each in found.items()
        for rank in each.uncoordinated_ranks
    }
    return Found(merge_rank_metadata(by_rank), "", frozenset(by_rank))


def was_committed(folder: Directory) -> bool:
    """Whether it is a step that has its record, and is neither being saved nor removed."""
    present = folder.names()
    if UNFINISHED not in present and not any(map(run_files.is_removal_marker, present)):
        with suppress(CheckpointError):
            return RECORD in present and bool(run_files.read(folder, RECORD, StepRecord))
    return False


def record_problem(folder: Directory, manifest: Manifest | None) -> str:
    """Empty if the record is sound and fits the files, or if there need be none."""
    saved_as = manifest.run_step if manifest else None
    try:
        record = run_files.read(folder, RECORD, StepRecord)
    except MissingFileError:
        # A step's files may well be copied out of their run without it.
        is_in_run = run_files.step_of(folder.url.rstrip("/").rpartition("/")[2]) is not None
        return f"{folder.url_of(RECORD)!r} is missing." if saved_as and is_in_run else ""
    except CorruptCheckpointError as error:
        return str(error)
    problem = wrong_step(saved_as, record.step)
    return problem and f"{folder.url!r} is step {record.step}, but {problem}."
