"""From what the ranks wrote to the final metadata."""

import itertools
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult

from dcp_ext.audit.operation import current_user
from dcp_ext.compat.internals import CURRENT_DCP_VERSION
from dcp_ext.errors import (
    CheckpointError,
    CorruptCheckpointError,
    OverLimitError,
    UnsupportedFormatError,
    UntrustedPickleError,
    some_of,
    warn,
)
from dcp_ext.format.catalog import is_alias, pack_copies
from dcp_ext.format.index import EncodedEntries, RowNumbers
from dcp_ext.format.manifest import Base, Manifest, RunStep, manifest_of, with_manifest
from dcp_ext.format.metadata import MAX_METADATA_SIZE, decode_parts, encode_in_parts
from dcp_ext.pauses import collector_paused
from dcp_ext.planning.results import Columns, Locator, Results, Written
from dcp_ext.tensors.buffers import LARGE_BLOCK_SIZE, Bytes


class FinalMetadata(NamedTuple):
    metadata: list[Bytes]
    files: set[str]  # that it commits
    own_files: set[str]  # those that no subclass wrote
    mirror_failure: CheckpointError | None


@collector_paused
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
    locator: Locator | None = None,
    known: Sequence[Columns] = (),
) -> FinalMetadata:
    """Completes `metadata`, once it is sure that every planned item was written.

    `locator` is that of earlier saves with these entries, and `known` what ranks could leave out.
    """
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
        block_size=LARGE_BLOCK_SIZE,
        files=[],
        run_step=run_step,
        peer_copies=min(peer_copies, directories - 1),
    )
    metadata.version = CURRENT_DCP_VERSION
    locator, known = locator or Locator(metadata), known or [{}] * len(results)
    ours = [of_rank for of_rank in results if isinstance(of_rank, Results)]
    try:
        table = (
            locator.locate(ours, known, metadata, manifest) if len(ours) == len(results) else None
        )
    except KeyError:  # A planner had items written that its metadata does not list.
        table = None
    if table is not None:
        if (lost := table.rows[:, 0] < 0).any():
            raise _unwritten([key for key, _ in itertools.compress(table.numbers, lost)])
        metadata.storage_data, used = table, {file.name for file in manifest.files}
        failures = [of_rank.mirror_failure for of_rank in ours]
    else:
        flat = [
            result
            for of_rank, columns in zip(results, known, strict=True)
            for result in (of_rank.expanded(columns) if isinstance(of_rank, Results) else of_rank)
        ]
        _locate_in_dict(metadata, flat, manifest)
        used = {result.storage_data.relative_path for result in flat}
        failures = [result.mirror_failure for result in flat if isinstance(result, Written)]
    manifest.bases = list(bases) if any(file.is_delta for file in manifest.files) else []
    encoded = _encode_checked(with_manifest(metadata, manifest), None if table is None else locator)
    own = used & {file.name for file in manifest.files}
    return FinalMetadata(encoded, used, own, next(filter(None, failures), None))


def _locate_in_dict(metadata: Metadata, results: Sequence[WriteResult], manifest: Manifest) -> None:
    """Fills a plain `storage_data` from results that a subclass has handled or made."""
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


def _encode_checked(metadata: Metadata, locator: Locator | None) -> list[Bytes]:
    """Opens new entries as a reader will, so that no limit of the reader can be missed."""
    accepted = locator.encoded if locator else None
    entries = accepted or (EncodedEntries(metadata, locator.numbers) if locator else None)
    try:
        if sum(map(len, encoded := encode_in_parts(metadata, entries))) > MAX_METADATA_SIZE:
            raise OverLimitError(f"it is larger than the limit of {MAX_METADATA_SIZE} bytes")
        manifest_of(metadata)
        if not accepted:
            decode_parts(encoded)
        if locator:
            locator.encoded = entries
    except UntrustedPickleError as error:
        warn(f"CheckpointReader will refuse this checkpoint's metadata: {error}.")
    except (CorruptCheckpointError, UnsupportedFormatError) as error:
        raise CheckpointError(
            f"Nothing was committed, because no reader would accept the metadata: {error}."
        ) from None
    return encoded
