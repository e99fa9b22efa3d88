"""What dcp_ext adds to DCP's `Metadata`: one attribute, made of builtins, that stock ignores."""

import copy
from typing import Annotated

import msgspec
import zstandard
from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext.errors import (
    CheckpointError,
    CorruptCheckpointError,
    OverLimitError,
    UnsupportedFormatError,
)
from dcp_ext.format.blocks import MAX_DELTAS, Count, FileRecord, RawFile
from dcp_ext.format.codec import MAX_BLOCK_SIZE
from dcp_ext.format.names import check_file_names
from dcp_ext.tensors.buffers import BLOCK_SIZE, MiB

FULL_VERSION, DELTA_VERSION = 1, 2

MANIFEST_ATTRIBUTE = "dcp_ext"
_HEADERS = "dcp_ext_headers"
_MAX_SIZE = 1024 * MiB  # of the manifest, and of the index


class Base(msgspec.Struct, array_like=True, frozen=True):
    """A checkpoint that a delta needs."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A(?!\.\.?\Z)[^/\x00]+\Z")]  # of a sibling folder
    save_id: str
    size: Count  # of its own files
    step: Count | None  # under `Checkpointer`


class RunStep(msgspec.Struct, array_like=True, frozen=True):
    """What `Checkpointer` saved a checkpoint as. It ties the files to their folder's record."""

    step: Count
    record_id: str
    run_id: str = ""
    timeline_id: str = ""


class Manifest(msgspec.Struct, kw_only=True):
    """Says who saved a checkpoint, which files it has, and which bases it needs."""

    save_id: str
    created: float
    user: str
    host: str
    world_size: Count
    directories: Count  # more than one on node-local disks
    files: list[FileRecord]
    # The most that a block holds; see `block_size_for`.
    block_size: Annotated[int, msgspec.Meta(gt=0, le=MAX_BLOCK_SIZE)] = BLOCK_SIZE
    # See `catalog.py`: the items that have copies, and each rank's table, which stays encoded.
    originals: list[tuple[Count, int, bool]] = []
    copies: dict[int, bytes] = {}
    run_step: RunStep | None = None
    peer_copies: Count = 0  # the other directories that were to get each file
    bases: Annotated[list[Base], msgspec.Meta(max_length=MAX_DELTAS)] = []  # the nearest first


class Headers(msgspec.Struct):
    """Stands in for the manifest on metadata that was made from safetensors. It is never stored."""

    files: dict[str, RawFile]
    digest: str  # of the headers
    identity: object  # of the index, or of the one file, where they were read


def with_headers(metadata: Metadata, headers: Headers) -> Metadata:
    setattr(metadata, _HEADERS, headers)
    return metadata


def headers_of(metadata: Metadata) -> Headers | None:
    headers = getattr(metadata, _HEADERS, None)
    return headers if isinstance(headers, Headers) else None


def with_manifest(metadata: Metadata, manifest: Manifest) -> Metadata:
    """Returns a copy with `manifest`. Stock's plan cache hands the original to later saves."""
    metadata = copy.copy(metadata)
    packed = zstandard.compress(msgspec.msgpack.encode(manifest))
    version = DELTA_VERSION if manifest.bases else FULL_VERSION
    setattr(metadata, MANIFEST_ATTRIBUTE, {"version": version, "manifest": packed})
    return metadata


def inherit_manifest(metadata: Metadata, origin: Metadata) -> None:
    """Copies our attributes from `origin`, since `dataclasses.replace` drops them."""
    for name in {MANIFEST_ATTRIBUTE, _HEADERS} & vars(origin).keys():
        setattr(metadata, name, getattr(origin, name))


def has_manifest(metadata: Metadata) -> bool:
    return hasattr(metadata, MANIFEST_ATTRIBUTE)


def manifest_of(metadata: Metadata) -> Manifest | None:
    """Decodes and checks the manifest. Returns None for a checkpoint that stock wrote."""
    if not has_manifest(metadata):
        return None
    attribute = getattr(metadata, MANIFEST_ATTRIBUTE)
    try:
        if attribute["version"] not in (FULL_VERSION, DELTA_VERSION):
            raise UnsupportedFormatError(
                f"it has dcp_ext format version {attribute['version']!r:.20}, and this release "
                f"reads versions up to {DELTA_VERSION}. Upgrade dcp_ext"
            )
        manifest = msgspec.msgpack.decode(decompress(attribute["manifest"]), type=Manifest)
        check_file_names(file.name for file in manifest.files)
        if any(file >= len(manifest.files) for file, _, _ in manifest.originals):
            raise ValueError("it has copies of an item in an unknown file")
        return manifest
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise CorruptCheckpointError(f"its manifest is malformed ({error})") from None


def check_unpacked_size(size: int) -> None:
    if not 0 <= size <= _MAX_SIZE:
        raise OverLimitError(f"it unpacks to more than the limit of {_MAX_SIZE // MiB} MiB")


def decompress(packed: bytes) -> bytes:
    check_unpacked_size(zstandard.frame_content_size(packed))
    return zstandard.decompress(packed)
