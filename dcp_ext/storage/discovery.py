"""Opens a checkpoint's metadata, or says why there is none."""

from contextlib import suppress
from dataclasses import dataclass, replace

from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnfinishedCheckpointError,
    some_of,
)
from dcp_ext.format import names
from dcp_ext.format.buffers import as_bytes, checksum
from dcp_ext.format.manifest import manifest_of
from dcp_ext.format.merge import merge_rank_metadata
from dcp_ext.format.metadata import decode_metadata
from dcp_ext.storage.directory import Directory, MissingFileError

_MOST_CHILDREN_PROBED = 32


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
        return _read(directory, names.METADATA)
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
    except (KeyError, ValueError) as error:
        raise CorruptCheckpointError(
            f"The per-rank metadata files in {directory.url!r} are not of one save: {error}."
        ) from None
    save_ids = "".join(sorted(part.save_id for part in parts.values()))
    return Found(merged, _digest(save_ids.encode()), frozenset(parts))


def _read(directory: Directory, name: str) -> Found:
    data = directory.read(name)
    try:
        metadata = decode_metadata(data)
        manifest = manifest_of(metadata)
    except CheckpointError as error:
        raise type(error)(f"Cannot use {directory.url_of(name)!r}: {error}.") from None
    return Found(metadata, manifest.save_id if manifest else _digest(data))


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
