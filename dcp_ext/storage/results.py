"""From what the ranks wrote to the metadata that commits it."""

import copy
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult

from dcp_ext.audit.operation import current_user
from dcp_ext.errors import CheckpointError, UntrustedPickleError, some_of, warn
from dcp_ext.format.copies import CopyIndex, pack_copies
from dcp_ext.format.manifest import FileRecord, Manifest, with_manifest
from dcp_ext.format.metadata import decode_metadata, encode_metadata
from dcp_ext.storage.file_writer import FileWriter
from dcp_ext.torch_compat import CURRENT_DCP_VERSION, StorageInfo


@dataclass(frozen=True)
class Written(WriteResult):
    file: FileRecord
    mirror_failure: str | None


def results_of(files: Sequence[FileWriter], mirror_failure: str | None) -> list[WriteResult]:
    results: list[WriteResult] = []
    for file in files:
        for item in file.items:
            index, size = item.write_item.index, item.record.stored_size
            index = index.alias if isinstance(index, CopyIndex) else index
            location = StorageInfo(file.name, item.record.offset, size, item.transforms or None)
            results.append(Written(index, size, location, file.record, mirror_failure))
    return results


def seal(
    metadata: Metadata,
    results: Sequence[WriteResult],
    *,
    save_id: str,
    world_size: int,
    directories: int,
) -> tuple[bytes, set[str]]:
    """Completes `metadata`. Returns its bytes, and the names of the files that it commits."""
    metadata.version = CURRENT_DCP_VERSION
    metadata.storage_data = {result.index: result.storage_data for result in results}
    if missing := [index.fqn for index in _planned(metadata) if index not in metadata.storage_data]:
        raise CheckpointError(f"No rank wrote {some_of(missing)}, so nothing was committed.")
    files = {result.file.name: result.file for result in results if isinstance(result, Written)}
    manifest = Manifest(
        save_id=save_id,
        created=time.time(),
        user=current_user(),
        host=socket.gethostname(),
        world_size=world_size,
        directories=directories,
        files=list(files.values()),
    )
    pack_copies(metadata, manifest)
    _warn_if_refused(metadata)
    used = {result.storage_data.relative_path for result in results}
    return encode_metadata(with_manifest(metadata, manifest)), used


def _warn_if_refused(metadata: Metadata) -> None:
    additions = copy.copy(metadata)
    additions.state_dict_metadata, additions.storage_data = {}, {}
    try:
        decode_metadata(encode_metadata(additions))
    except UntrustedPickleError as error:
        warn(f"CheckpointReader will refuse this checkpoint's metadata: {error}.")


def _planned(metadata: Metadata) -> Iterator[MetadataIndex]:
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            yield from (MetadataIndex(key, chunk.offsets) for chunk in entry.chunks)
        else:
            yield MetadataIndex(key)
