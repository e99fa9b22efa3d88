"""Checks that what was unpickled has the form of DCP's metadata, so that no later code must."""

from collections.abc import Iterable

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorStorageMetadata,
)

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format import names
from dcp_ext.format.boxes import Box
from dcp_ext.format.location_table import table_of

_MOST_BYTES = 1 << 62


def check_metadata(metadata: object) -> None:
    """Raises `CorruptCheckpointError`, or whatever a missing or mistyped attribute leads to."""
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


def check_file_names(files: Iterable[object]) -> None:
    for name in files:
        if not names.stays_inside(name):
            raise CorruptCheckpointError(f"it points outside the checkpoint, to {name!r:.200}")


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
