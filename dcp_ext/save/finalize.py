"""From what the ranks wrote, which reaches the coordinator as columns, to the final metadata."""

import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from dcp_ext.audit.operation import current_user
from dcp_ext.compat.internals import CURRENT_DCP_VERSION, StorageInfo
from dcp_ext.compat.workarounds import CopyIndex
from dcp_ext.errors import (
    CheckpointError,
    CorruptCheckpointError,
    OverLimitError,
    UntrustedPickleError,
    some_of,
    warn,
)
from dcp_ext.format.catalog import is_alias, pack_copies
from dcp_ext.format.index import LocationTable, Offset, Row, RowNumbers
from dcp_ext.format.manifest import Base, FileRecord, Manifest, RunStep, manifest_of, with_manifest
from dcp_ext.format.metadata import MAX_METADATA_SIZE, decode_metadata, encode_metadata
from dcp_ext.save.data_files import FileWriter


@dataclass(frozen=True)
class Written(WriteResult):
    file: FileRecord
    mirror_failure: CheckpointError | None


@dataclass
class Results(Sequence[WriteResult]):
    files: list[FileRecord]
    mirror_failure: CheckpointError | None
    rows: list[Row] = field(default_factory=list)
    raw_size: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, at: int) -> WriteResult: ...

    @overload
    def __getitem__(self, at: slice) -> Sequence[WriteResult]: ...

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return list(self)[at]
        key, chunk, number, offset, length = self.rows[at]
        file = self.files[number]
        location = StorageInfo(file.name, offset, length, file.transforms or None)
        return Written(MetadataIndex(key, chunk), length, location, file, self.mirror_failure)


def results_of(
    files: Sequence[FileWriter],
    tied_items: Sequence[WriteItem],
    ties: Mapping[str, str],
    mirror_failure: CheckpointError | None,
) -> Results:
    """`tied_items` were not written, and get the location of the items that they are tied to."""
    raw_size = sum(item.raw_size for file in files for item in file.items)
    results = Results([file.record for file in files], mirror_failure, raw_size=raw_size)
    chunks: dict[Offset, Offset] = {None: None}  # equal offsets are pickled once
    for number, file in enumerate(files):
        for item in file.items:
            index = item.source.index
            index = index.alias if isinstance(index, CopyIndex) else index
            if index.offset not in chunks:
                chunks[index.offset] = tuple(index.offset or ())
            record = item.record
            results.rows.append(
                (index.fqn, chunks[index.offset], number, record.offset, record.stored_size)
            )
    results.rows += _rows_of_tied_items(tied_items, ties, results.rows)
    return results


def _rows_of_tied_items(
    tied_items: Sequence[WriteItem], ties: Mapping[str, str], rows: Sequence[Row]
) -> list[Row]:
    written = {row[:2]: row for row in rows} if tied_items else {}
    # Copies hang on their original's address, so a tied item shares them.
    indexes = (item.index for item in tied_items if not isinstance(item.index, CopyIndex))
    return [(index.fqn, *written[ties[index.fqn], index.offset][1:]) for index in indexes]


class FinalMetadata(NamedTuple):
    metadata: bytes
    files: set[str]  # that it commits
    own_files: set[str]  # those that no subclass wrote
    mirror_failure: CheckpointError | None


def finalize_metadata(
    metadata: Metadata,
    results: Sequence[Sequence[WriteResult]],
    *,
    save_id: str,
    world_size: int,
    directories: int,
    run_step: RunStep | None = None,
    peer_copies: int = 0,
    bases: Sequence[Base] = (),
) -> FinalMetadata:
    """Completes `metadata`, once it is sure that every planned item was written."""
    for entry in metadata.state_dict_metadata.values():
        # That describes the snapshot, and loaders would ask for pinned memory on a device.
        if isinstance(entry, TensorStorageMetadata):
            entry.properties.pin_memory = False
    if odd := [key for key in metadata.state_dict_metadata if not isinstance(key, str)]:
        raise CheckpointError(f"Without flattening, keys must be strings, unlike {some_of(odd)}.")
    manifest = Manifest(
        save_id=save_id,
        created=time.time(),
        user=current_user(),
        host=socket.gethostname(),
        world_size=world_size,
        directories=directories,
        files=[],
        run_step=run_step,
        peer_copies=min(peer_copies, directories - 1),
    )
    metadata.version = CURRENT_DCP_VERSION
    ours = [of_rank for of_rank in results if isinstance(of_rank, Results)]
    if len(ours) == len(results) and _locate_in_table(metadata, ours, manifest):
        used = {file.name for file in manifest.files}
        failures = [of_rank.mirror_failure for of_rank in ours]
    else:
        flat = [result for of_rank in results for result in of_rank]
        _locate_in_dict(metadata, flat, manifest)
        used = {result.storage_data.relative_path for result in flat}
        failures = [result.mirror_failure for result in flat if isinstance(result, Written)]
    manifest.bases = list(bases) if any(file.is_delta for file in manifest.files) else []
    final = with_manifest(metadata, manifest)
    encoded = encode_metadata(final)
    _check_loads(final, encoded)
    own = used & {file.name for file in manifest.files}
    return FinalMetadata(encoded, used, own, next(filter(None, failures), None))


def _locate_in_table(metadata: Metadata, results: Sequence[Results], manifest: Manifest) -> bool:
    """False if a planner had items written that its metadata does not list."""
    numbers = RowNumbers(metadata.state_dict_metadata)
    rows = np.full((numbers.count, 3), -1, np.int64)
    files: list[FileRecord] = []
    copies: list[Row] = []
    for of_rank in results:
        first_file, found, locations = len(files), [], []
        files += of_rank.files
        for key, chunk, file, offset, length in of_rank.rows:
            if is_alias(key):
                copies.append((key, chunk, first_file + file, offset, length))
                continue
            try:
                found.append(numbers.find(key, chunk))
            except KeyError:
                return False
            locations.append((first_file + file, offset, length))
        if found:
            rows[found] = locations
    if (unwritten := rows[:, 0] < 0).any():
        raise _unwritten([key for (key, _), lost in zip(numbers, unwritten, strict=True) if lost])
    manifest.files = files
    names = [(file.name, file.transforms) for file in files]
    metadata.storage_data = LocationTable(numbers, names, rows)
    return len(pack_copies(copies, metadata, manifest)) == len(copies)


def _locate_in_dict(metadata: Metadata, results: Sequence[WriteResult], manifest: Manifest) -> None:
    """For results that a subclass has handled, which may be of its own classes."""
    locations = metadata.storage_data = {result.index: result.storage_data for result in results}
    written = {(index.fqn, index.offset) for index in locations}
    planned = RowNumbers(metadata.state_dict_metadata)
    if unwritten := [key for key, chunk in planned if (key, chunk) not in written]:
        raise _unwritten(unwritten)
    files = {result.file.name: result.file for result in results if isinstance(result, Written)}
    manifest.files = list(files.values())
    numbers = {name: number for number, name in enumerate(files)}
    copies = {
        (index.fqn, index.offset, numbers[at.relative_path], at.offset, at.length): index
        for index, at in locations.items()
        if is_alias(index.fqn) and at.relative_path in numbers
    }
    for packed in pack_copies(list(copies), metadata, manifest):
        del locations[copies[packed]]


def _unwritten(keys: list[str]) -> CheckpointError:
    return CheckpointError(f"No rank wrote {some_of(keys)}, so nothing was committed.")


def _check_loads(metadata: Metadata, encoded: bytes) -> None:
    """Opens the metadata as a reader will, so that no limit of the reader can be missed."""
    try:
        if len(encoded) > MAX_METADATA_SIZE:
            raise OverLimitError(f"it is larger than the limit of {MAX_METADATA_SIZE} bytes")
        manifest_of(metadata)
        decode_metadata(encoded)
    except UntrustedPickleError as error:
        warn(f"CheckpointReader will refuse this checkpoint's metadata: {error}.")
    except CorruptCheckpointError as error:
        raise CheckpointError(
            f"Nothing was committed, because no reader would accept the metadata: {error}."
        ) from None
