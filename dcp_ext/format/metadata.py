"""`.metadata`: stock's pickle, then a checksum, which `pickle.load` never reaches."""

import gc
import io
import pathlib
import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from dcp_ext.errors import CheckpointError, CorruptCheckpointError, UntrustedPickleError
from dcp_ext.format import names
from dcp_ext.format.buffers import as_bytes, checksum
from dcp_ext.format.envelope import DTYPES
from dcp_ext.format.manifest import has_manifest
from dcp_ext.torch_compat import StorageInfo, user_safe_globals

_TRAILER = struct.Struct("<Q8s")
_MAGIC = b"dcp_ext\n"
_PICKLE_PROTOCOL = 4

_ALLOWED = {
    "collections": {"OrderedDict"},
    "torch": {"Size", "device", *DTYPES},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed._shard.sharded_tensor.metadata": {"MEM_FORMAT_ENCODING", "TensorProperties"},
}
_PATHS = {
    "PosixPath": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "WindowsPath": pathlib.PureWindowsPath,
}


def encode_metadata(metadata: Metadata) -> bytes:
    body = pickle.dumps(metadata, _PICKLE_PROTOCOL)
    return body + _TRAILER.pack(checksum([as_bytes(body)]), _MAGIC)


def decode_metadata(data: bytes) -> Metadata:
    """Parses our `.metadata` or stock's, running none of its code."""
    sealed = len(data) > _TRAILER.size and data.endswith(_MAGIC)
    if sealed:
        expected, _ = _TRAILER.unpack(data[-_TRAILER.size :])
        if checksum([as_bytes(data)[: -_TRAILER.size]]) != expected:
            raise CorruptCheckpointError("it fails its checksum")
    try:
        with _collector_paused():
            metadata = _MetadataUnpickler(io.BytesIO(data)).load()
        if not isinstance(metadata, Metadata):
            raise TypeError(f"it holds a {type(metadata).__name__}")
        if has_manifest(metadata) and not sealed:
            raise CorruptCheckpointError("it has lost its checksum: it was cut short or rewritten")
        _check_locations(metadata)
    except CheckpointError:
        raise
    except Exception as error:
        raise CorruptCheckpointError(f"it is not DCP metadata ({error!r})") from None
    return metadata


def files_named_by(metadata: Metadata) -> set[str]:
    """The files in `storage_data`. One that holds only copies is in the manifest alone."""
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


def _check_locations(metadata: Metadata) -> None:
    locations: list[StorageInfo] = list(metadata.storage_data.values())
    for name in {location.relative_path for location in locations}:
        if not names.stays_inside(name):
            raise CorruptCheckpointError(f"it points outside the checkpoint, to {name!r}")
    if any(location.offset < 0 or location.length < 0 for location in locations):
        raise CorruptCheckpointError("it holds a negative offset or length")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Large metadata is millions of objects, and collecting among them triples the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, ()):
            return super().find_class(module, name)
        if module in ("pathlib", "pathlib._local") and name in _PATHS:
            return _PATHS[name]
        dotted = f"{module}.{name}"
        if allowed := user_safe_globals().get(dotted):
            return allowed
        raise UntrustedPickleError(
            f"it names {dotted!r}, which is not part of DCP's metadata. If a planner of yours put "
            "that there, allow it with torch.serialization.add_safe_globals"
        )
