"""Opens a checkpoint's metadata, or says why there is none."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext.errors import (
    AccessDeniedError,
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnfinishedCheckpointError,
    some_of,
)
from dcp_ext.format import names
from dcp_ext.format.buffers import MiB, as_bytes, checksum
from dcp_ext.format.manifest import manifest_of
from dcp_ext.format.merge import merge_rank_metadata
from dcp_ext.format.metadata import (
    MAX_METADATA_SIZE,
    TAIL_SIZE,
    decode_indexed,
    decode_metadata,
    indexed_size,
)
from dcp_ext.storage.directory import Directory, FileTooLargeError, MissingFileError

_MOST_CHILDREN_PROBED = 32
_LARGEST_READ_WHOLE = 2 * MiB


@dataclass(frozen=True)
class Found:
    metadata: Metadata
    save_id: str  # equal on ranks that found the same save
    lone_ranks: frozenset[int] = frozenset()  # whose metadata it is, under use_collectives=False
    from_fallback: bool = False


def find_metadata(directory: Directory, fallback: Directory | None) -> Found:
    try:
        return _find(directory)
    except (CheckpointNotFoundError, CorruptCheckpointError, StorageError) as error:
        if fallback is None:
            raise
        try:
            found = _find(fallback)
        except CheckpointError as second:
            raise type(error)(f"{error} The fallback failed too: {second}") from None
        return replace(found, from_fallback=True)


def _find(directory: Directory) -> Found:
    with suppress(MissingFileError):
        found = _read(directory, names.METADATA)
        if not _is_outdated(directory):
            return found
    present = directory.names()
    parts = {
        rank: _read(directory, name)
        for name in present
        if (rank := names.rank_of_metadata(name)) is not None
    }
    if not parts:
        raise _absence(directory, present)
    try:
        merged = merge_rank_metadata({rank: part.metadata for rank, part in parts.items()})
    except (AttributeError, KeyError, ValueError) as error:
        raise CorruptCheckpointError(
            f"The per-rank metadata files in {directory.url!r} are not of one save: {error}."
        ) from None
    save_ids = "".join(sorted(part.save_id for part in parts.values()))
    return Found(merged, _digest(save_ids.encode()), frozenset(parts))


def _is_outdated(directory: Directory) -> bool:
    """Stock leaves `.metadata` in place when it saves over it with use_collectives=False."""
    with suppress(AccessDeniedError):  # what S3 says of a missing file, if we may not list
        if per_rank := directory.modified(names.rank_metadata(0)):
            return per_rank > (directory.modified(names.METADATA) or per_rank)
    return False


def _read(directory: Directory, name: str) -> Found:
    try:
        data, decode = _fetch(directory, name)
        metadata = decode(data)
        manifest = manifest_of(metadata)
    except StorageError:
        raise
    except CheckpointError as error:
        raise type(error)(f"Cannot use {directory.url_of(name)!r}: {error}.") from None
    return Found(metadata, manifest.save_id if manifest else _digest(data))


def read_metadata_file(directory: Directory, name: str) -> Metadata:
    return _read(directory, name).metadata


def _fetch(directory: Directory, name: str) -> tuple[bytes, Callable[[bytes], Metadata]]:
    """Of a large file, every rank reads only the index at its end."""
    with suppress(FileTooLargeError):
        return directory.read(name, _LARGEST_READ_WHOLE), decode_metadata
    size = directory.size(name) or 0
    if size > MAX_METADATA_SIZE:
        raise CorruptCheckpointError(f"it is larger than the limit of {MAX_METADATA_SIZE} bytes")
    with closing(directory.reader(name)) as reader:

        def last(count: int) -> bytes:
            end = bytearray(min(count, size))
            reader.read_into(size - len(end), [as_bytes(end)])
            return bytes(end)

        if needed := indexed_size(last(TAIL_SIZE)):
            return last(needed), decode_indexed
    return directory.read(name, MAX_METADATA_SIZE), decode_metadata


def _digest(data: bytes) -> str:
    return f"{checksum([as_bytes(data)]):016x}"


def _absence(directory: Directory, present: list[str]) -> CheckpointNotFoundError:
    if any(map(names.is_written_before_commit, present)):
        return UnfinishedCheckpointError(
            f"{directory.url!r} has a save's files but no {names.METADATA}: it has not finished, "
            "or that hidden file was left out of a copy."
        )
    if not present:
        return CheckpointNotFoundError(
            f"There is no checkpoint at {directory.url!r}: the path is empty or does not exist."
        )
    below = [name for name in sorted(present)[-_MOST_CHILDREN_PROBED:] if _is_one(directory, name)]
    hint = f" These directories in it are checkpoints: {some_of(below)}." if below else ""
    return CheckpointNotFoundError(f"There is no checkpoint at {directory.url!r}.{hint}")


def _is_one(directory: Directory, child: str) -> bool:
    with suppress(StorageError):
        return directory.size(f"{child}/{names.METADATA}") is not None
    return False
