"""`.metadata`: stock's pickle, then our index and checksums, which `pickle.load` never reaches.

With `use_collectives=False` each rank saves its own, and `merge_rank_metadata` joins them.
"""

import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence

import msgspec
import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorStorageMetadata,
)

from dcp_ext.errors import CheckpointError, CorruptCheckpointError
from dcp_ext.format.catalog import Catalog, own_alias, replica_alias
from dcp_ext.format.index import EncodedEntries, decode_index, table_of
from dcp_ext.format.manifest import has_manifest, with_manifest
from dcp_ext.format.names import check_file_names
from dcp_ext.format.pickles import pickle_metadata, unpickle_metadata
from dcp_ext.format.tree_spec import attach_tree_specs, encoded_tree_spec
from dcp_ext.pauses import collector_paused
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import Bytes, MiB, as_bytes, checksum, checksum_of

MAX_METADATA_SIZE = 8192 * MiB

_TRAILER = struct.Struct("<Q8s")  # the checksum of all before it
_INDEX_TRAILER = struct.Struct("<QQ8s")  # the size and the checksum of the index before it
_MAGIC, _INDEX_MAGIC = b"dcp_ext\n", b"\0index1\n"
TAIL_SIZE = _INDEX_TRAILER.size + _TRAILER.size

_MOST_BYTES = 1 << 62


def encode_in_parts(metadata: Metadata, entries: EncodedEntries | None = None) -> list[Bytes]:
    """Returns the bytes of `.metadata`. `entries` may be kept from a save with the same plan."""
    if (table := table_of(metadata.storage_data)) is None:
        parts = [as_bytes(pickle_metadata(metadata))]
    else:
        entries = entries or EncodedEntries(metadata, table.numbers)
        parts = entries.pickle(metadata, table)
        if index := entries.index(metadata, table):
            trailer = _INDEX_TRAILER.pack(len(index), checksum_of(index), _INDEX_MAGIC)
            parts += as_bytes(index), as_bytes(trailer)
    return [*parts, as_bytes(_TRAILER.pack(checksum(parts), _MAGIC))]


def decode_parts(parts: Sequence[Bytes]) -> Metadata:
    """Decodes what `encode_in_parts` gave as a reader would, from the index if it has one."""
    end = b"".join(part.data for part in parts[-3:])
    if indexed_size(end[-TAIL_SIZE:]) == len(end):
        return decode_indexed(end)
    return decode_metadata(b"".join(part.data for part in parts))


def decode_metadata(data: bytes) -> Metadata:
    """Parses our `.metadata` or stock's, running none of its code."""
    has_trailer = len(data) > _TRAILER.size and data.endswith(_MAGIC)
    if has_trailer:
        expected, _ = _TRAILER.unpack(data[-_TRAILER.size :])
        if checksum([as_bytes(data)[: -_TRAILER.size]]) != expected:
            raise CorruptCheckpointError("it fails its checksum")
    if size := indexed_size(data[-TAIL_SIZE:]):
        return decode_indexed(data[-size:])
    metadata = _decode(functools.partial(unpickle_metadata, is_verified=has_trailer), data)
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
    """Decodes the index, from as much of the file's end as `indexed_size` asks for."""
    index = end[:-TAIL_SIZE]
    if _INDEX_TRAILER.unpack_from(end[-TAIL_SIZE:])[:2] != (len(index), checksum_of(index)):
        raise CorruptCheckpointError("its index fails its checksum")
    return _decode(decode_index, index)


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


def check_metadata(metadata: object) -> None:
    """Checks the types and ranges in decoded metadata. A mistyped field may raise anything."""
    if not isinstance(metadata, Metadata):
        raise TypeError(f"it holds a {type(metadata).__name__}")
    if not isinstance(metadata.storage_meta, StorageMeta | None):
        raise TypeError("its storage_meta is no StorageMeta")
    checked = set()
    for key, entry in dict.items(metadata.state_dict_metadata):
        if type(key) is not str or not isinstance(
            entry, TensorStorageMetadata | BytesStorageMetadata
        ):
            raise TypeError("it has an entry of another kind")
        if isinstance(entry, TensorStorageMetadata):
            form = id(entry.properties), id(entry.size), id(entry.chunks)
            if form not in checked:
                _check_tensor(key, entry)
                checked.add(form)
    if (table := table_of(metadata.storage_data)) is not None:
        check_file_names(name for name, _ in table.files)
    else:
        _check_locations(metadata)


def _check_tensor(key: str, entry: TensorStorageMetadata) -> None:
    size = entry.size
    if not (type(size) is torch.Size and isinstance(entry.properties.dtype, torch.dtype)):
        raise TypeError("a tensor has no size or no dtype")
    volume = entry.properties.dtype.itemsize
    for extent in size:
        volume *= max(extent, 1)
        if extent < 0 or volume > _MOST_BYTES:
            raise CorruptCheckpointError(f"{key!r} has an impossible size")
    for chunk in list.__iter__(entry.chunks):
        offsets, sizes = chunk.offsets, chunk.sizes
        if not (
            type(offsets) is type(sizes) is torch.Size
            and len(offsets) == len(size)
            and min(offsets + sizes, default=0) >= 0
            # An empty shard may lie anywhere.
            and (Box(offsets, sizes).lies_within(size) or (len(sizes) == len(size) and 0 in sizes))
        ):
            raise CorruptCheckpointError(f"a chunk of {key!r} lies outside its tensor")


def _check_locations(metadata: Metadata) -> None:
    files = set()
    for index, location in dict.items(metadata.storage_data):
        offset, length = location.offset, location.length
        if not (
            isinstance(index, MetadataIndex)
            and type(index.fqn) is str
            and (index.offset is None or type(index.offset) is torch.Size)
            and type(offset) is type(length) is int
            and 0 <= offset <= offset + length <= _MOST_BYTES
            and all(type(name) is str for name in location.transform_descriptors or ())
        ):
            raise CorruptCheckpointError("it holds an impossible location")
        files.add(location.relative_path)
    check_file_names(files)


def merge_rank_metadata(by_rank: dict[int, Catalog]) -> Metadata:
    """Returns one `Metadata` for all ranks, in which the lowest rank's item is the original.

    The ranks never compared values, so a whole value that several stored counts as each one's own.
    """
    parts = [(rank, by_rank[rank].metadata) for rank in sorted(by_rank)]
    merged = dataclasses.replace(parts[0][1], state_dict_metadata={}, storage_data={})
    if all(isinstance(part.planner_data, dict) for _, part in parts):
        merged.planner_data = {
            key: path for _, part in parts for key, path in part.planner_data.items()
        }
    for rank, part in parts:
        for key, entry in part.state_dict_metadata.items():
            _merge(merged, rank, part, key, entry)

    tree_specs = {rank: encoded_tree_spec(part, 0) for rank, part in parts}
    ranks = range(min(max(tree_specs) + 1, 1 << 20))  # A file's name may claim any rank.
    attach_tree_specs(merged, [tree_specs.get(rank) for rank in ranks])

    manifests = [manifest for rank, _ in parts if (manifest := by_rank[rank].manifest)]
    if not manifests:
        return merged
    files = [file for manifest in manifests for file in manifest.files]
    return with_manifest(merged, msgspec.structs.replace(manifests[0], files=files))


def _is_whole(entry: STORAGE_TYPES) -> bool:
    if not isinstance(entry, TensorStorageMetadata):
        return True
    return [chunk.sizes for chunk in entry.chunks] == [entry.size]


def _merge(merged: Metadata, rank: int, part: Metadata, key: str, entry: STORAGE_TYPES) -> None:
    """Adds one rank's entry: as new chunks, as replicas of known ones, or as its own value."""
    known = merged.state_dict_metadata.get(key)
    is_own_value = known is not None and _is_whole(known) and _is_whole(entry)
    if not isinstance(entry, TensorStorageMetadata):
        merged.state_dict_metadata.setdefault(key, entry)
        index = own_alias(key, rank, None) if known else MetadataIndex(key)
        merged.storage_data[index] = part.storage_data[MetadataIndex(key)]
        return
    if known is None:
        known = merged.state_dict_metadata[key] = dataclasses.replace(entry, chunks=[])
    for chunk in entry.chunks:
        index = MetadataIndex(key, chunk.offsets)
        location = part.storage_data[index]
        if is_own_value:
            merged.storage_data[own_alias(key, rank, entry.size)] = location
        elif not isinstance(known, TensorStorageMetadata) or known.size != entry.size:
            raise ValueError(f"the ranks' shards of {key!r} belong to different tensors")
        elif entry.size.numel() and not chunk.sizes.numel():
            continue  # An empty shard may share its offset with one that holds data.
        elif index not in merged.storage_data:
            merged.storage_data[index] = location
            known.chunks.append(chunk)
        elif chunk in known.chunks:
            merged.storage_data[replica_alias(index, rank)] = location
        else:
            raise ValueError(f"the ranks' shards of {key!r} overlap")
