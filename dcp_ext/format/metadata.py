"""`.metadata`: stock's pickle, then our index and checksums, which `pickle.load` never reaches."""

import pickle
import struct
from collections.abc import Callable

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from dcp_ext.errors import CheckpointError, CorruptCheckpointError
from dcp_ext.format.buffers import MiB, as_bytes, checksum, checksum_of
from dcp_ext.format.index import decode_index, encode_index, is_indexable
from dcp_ext.format.location_table import table_of
from dcp_ext.format.manifest import has_manifest
from dcp_ext.format.stock_pickle import PROTOCOL, pickle_with_table
from dcp_ext.format.unpickling import unpickle_metadata
from dcp_ext.format.validation import check_metadata
from dcp_ext.pauses import collector_paused

MAX_METADATA_SIZE = 8192 * MiB

_TRAILER = struct.Struct("<Q8s")  # the checksum of all before it
_INDEX_TRAILER = struct.Struct("<QQ8s")  # the size and the checksum of the index before it
_MAGIC, _INDEX_MAGIC = b"dcp_ext\n", b"\0index1\n"
TAIL_SIZE = _INDEX_TRAILER.size + _TRAILER.size


def encode_metadata(metadata: Metadata) -> bytes:
    if (table := table_of(metadata.storage_data)) is None:
        parts = [pickle.dumps(metadata, PROTOCOL)]
    else:
        parts = [pickle_with_table(metadata, table)]
        if is_indexable(metadata):
            index = encode_index(metadata, table)
            parts += index, _INDEX_TRAILER.pack(len(index), checksum_of(index), _INDEX_MAGIC)
    return b"".join([*parts, _TRAILER.pack(checksum(list(map(as_bytes, parts))), _MAGIC)])


def decode_metadata(data: bytes) -> Metadata:
    """Parses our `.metadata` or stock's, running none of its code."""
    has_trailer = len(data) > _TRAILER.size and data.endswith(_MAGIC)
    if has_trailer:
        expected, _ = _TRAILER.unpack(data[-_TRAILER.size :])
        if checksum([as_bytes(data)[: -_TRAILER.size]]) != expected:
            raise CorruptCheckpointError("it fails its checksum")
    if size := indexed_size(data[-TAIL_SIZE:]):
        return decode_indexed(data[-size:])
    metadata = _decode(unpickle_metadata, data)
    if has_manifest(metadata) and not has_trailer:
        raise CorruptCheckpointError("it has lost its checksum: it was cut short or rewritten")
    return metadata


def indexed_size(tail: bytes) -> int | None:
    """From a file's last `TAIL_SIZE` bytes, how much of its end `decode_indexed` needs, if any."""
    if len(tail) != TAIL_SIZE or not tail.endswith(_MAGIC):
        return None
    size, _, magic = _INDEX_TRAILER.unpack_from(tail)
    return size + TAIL_SIZE if magic == _INDEX_MAGIC else None


def decode_indexed(end: bytes) -> Metadata:
    index = end[:-TAIL_SIZE]
    if _INDEX_TRAILER.unpack_from(end[-TAIL_SIZE:])[:2] != (len(index), checksum_of(index)):
        raise CorruptCheckpointError("its index fails its checksum")
    return _decode(decode_index, index)


def files_named_by(metadata: Metadata) -> set[str]:
    """The files in `storage_data`. One that holds only copies may be in the manifest alone."""
    if (table := table_of(metadata.storage_data)) is not None:
        return {name for name, _ in table.files}
    return {location.relative_path for location in metadata.storage_data.values()}


def stored_shape(metadata: Metadata, index: MetadataIndex) -> torch.Size | None:
    """The shape of the chunk at `index`; None for a value that is not a tensor."""
    entry = metadata.state_dict_metadata.get(index.fqn)
    if not isinstance(entry, TensorStorageMetadata):
        return None
    hinted = [] if index.index is None else entry.chunks[index.index : index.index + 1]
    for chunks in (hinted, entry.chunks):
        for chunk in chunks:
            if chunk.offsets == index.offset:
                return chunk.sizes
    return None


@collector_paused
def _decode(parse: Callable[[bytes], Metadata], data: bytes) -> Metadata:
    try:
        metadata = parse(data)
        check_metadata(metadata)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:200]!r}"
        raise CorruptCheckpointError(f"it is not DCP metadata ({cause})") from None
    return metadata
