"""Opens the metadata of a checkpoint or of safetensors files, or says why there is none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import msgspec
import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from dcp_ext.compat.internals import CURRENT_DCP_VERSION, StorageInfo
from dcp_ext.errors import (
    AccessDeniedError,
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    OverLimitError,
    StorageError,
    UnfinishedCheckpointError,
    UnsupportedFormatError,
    located,
    some_of,
)
from dcp_ext.format import names
from dcp_ext.format.catalog import Catalog, ItemAddress, address_of
from dcp_ext.format.manifest import Base, Headers, with_headers
from dcp_ext.format.metadata import (
    MAX_METADATA_SIZE,
    TAIL_SIZE,
    decode_indexed,
    decode_metadata,
    indexed_size,
    merge_rank_metadata,
)
from dcp_ext.format.names import INDEX_SUFFIX, is_index, stays_inside
from dcp_ext.format.safetensors_header import (
    LARGEST_HEADER,
    LENGTH,
    SafetensorsHeader,
    decode_header,
)
from dcp_ext.fs.directory import Directory, FileTooLargeError, MissingFileError, with_fallback
from dcp_ext.tensors.buffers import MiB, as_bytes, checksum_of, empty_bytes
from dcp_ext.tensors.tree import TensorStub

READ_BY_SUBCLASS = "read by a subclass"  # in place of a save's id

_MOST_CHILDREN_PROBED = 32
_LARGEST_READ_WHOLE = 2 * MiB


@dataclass(frozen=True)
class Found:
    """A checkpoint's catalog, and where it came from."""

    catalog: Catalog
    save_id: str  # equal on ranks that found the same save
    uncoordinated_ranks: frozenset[int] = frozenset()  # who saved it, with use_collectives=False
    from_fallback: bool = False


def find_metadata(
    directory: Directory,
    fallback: Directory | None,
    of_model: Callable[[Directory, str], Found] | None = None,
) -> Found:
    """Opens a checkpoint, or else its `fallback`. `of_model` opens a model directory's weights."""
    try:
        return _find(directory, of_model or find_safetensors)
    except CheckpointError as error:
        located(error, checkpoint=directory.url)
        may_help = CheckpointNotFoundError, CorruptCheckpointError, StorageError
        if fallback is None or not isinstance(error, may_help):
            raise
        try:
            found = _find(fallback, find_safetensors)
        except CheckpointError as second:
            raise with_fallback(error, second) from None
        return replace(found, from_fallback=True)


def _find(directory: Directory, of_model: Callable[[Directory, str], Found]) -> Found:
    try:
        found = _read(directory, names.METADATA)
    except MissingFileError:
        present = directory.names()
        if names.is_model_directory(present):
            return of_model(directory, names.MODEL)
        if not (parts := _read_parts(directory, present)):
            raise _absence_error(directory, present) from None
        return _merged(directory, parts)
    # Stock leaves the old metadata in place when it saves over a save of the other kind.
    with suppress(AccessDeniedError):  # what S3 says of a missing file, if we may not list
        if directory.size(names.rank_metadata(0)) is not None:
            return _joint_or_per_rank(directory, found)
    return found


def _read_parts(directory: Directory, present: list[str]) -> dict[int, Found]:
    return {
        rank: _read(directory, name)
        for name in present
        if (rank := names.rank_of_metadata(name)) is not None
    }


def _merged(directory: Directory, parts: dict[int, Found]) -> Found:
    try:
        merged = merge_rank_metadata({rank: part.catalog for rank, part in parts.items()})
    except (AttributeError, KeyError, ValueError) as error:
        raise CorruptCheckpointError(
            f"The per-rank metadata files in {directory.url!r} are not of one save: {error}."
        ) from None
    save_ids = "".join(sorted(part.save_id for part in parts.values()))
    return Found(Catalog(merged), _digest(save_ids.encode()), frozenset(parts))


def _joint_or_per_rank(directory: Directory, joint: Found) -> Found:
    """Chooses between `.metadata` and per-rank metadata, by the data files and then by time."""
    try:
        parts = _read_parts(directory, directory.names())
    except (CorruptCheckpointError, MissingFileError):
        return joint
    if not (parts and all(_fits_files(directory, part.catalog) for part in parts.values())):
        return joint
    if _fits_files(directory, joint.catalog):
        keys = _keys_by_address(joint.catalog)
        for part in parts.values():
            if any(keys.get(at, key) != key for at, key in _keys_by_address(part.catalog).items()):
                raise CorruptCheckpointError(
                    f"{directory.url!r} has both {names.METADATA} and per-rank metadata, which "
                    "disagree about the same files. Remove the kind that is of the older save."
                )
        joint_time = directory.modified(names.METADATA) or 0
        if joint_time >= (directory.modified(names.rank_metadata(0)) or 0):
            return joint
    return _merged(directory, parts)


def _fits_files(directory: Directory, catalog: Catalog) -> bool:
    return all(directory.size(name) == size for name, size in catalog.file_sizes().items())


def _keys_by_address(catalog: Catalog) -> dict[ItemAddress, MetadataIndex]:
    return {address_of(at): index for index, at in catalog.metadata.storage_data.items()}


def _read(directory: Directory, name: str) -> Found:
    try:
        data, decode = _fetch(directory, name)
        try:
            metadata = decode(data)
        except CorruptCheckpointError:
            if decode is not decode_indexed:
                raise
            # It was read in pieces, between which an overwrite may have replaced it.
            data, decode = _fetch(directory, name)
            metadata = decode(data)
        catalog = Catalog(metadata)
    except StorageError:
        raise
    except CheckpointError as error:
        url = directory.url_of(name)
        raise located(type(error)(f"Cannot use {url!r}: {error}."), file=url) from None
    return Found(catalog, catalog.manifest.save_id if catalog.manifest else _digest(data))


def read_catalog(directory: Directory, name: str) -> Catalog:
    return _read(directory, name).catalog


def committed_save_id(directory: Directory) -> str | None:
    """The id of the save that has committed in `directory`, if any. Damage raises."""
    with suppress(MissingFileError):
        return _read(directory, names.METADATA).save_id
    return None


def save_id_in(directory: Directory) -> str | None:
    """As `committed_save_id`, but None for anything that cannot be opened."""
    with suppress(CheckpointError):
        return committed_save_id(directory)
    return None


def find_base(delta: Directory, base: Base) -> Directory | None:
    """The folder beside `delta` that holds `base`, under the name that it had or any other."""
    named = delta.sibling(base.name)
    if save_id_in(named) == base.save_id:
        return named
    for parent in _places_of_bases(delta):
        for name in parent.names():
            # A step keeps its number in any name that its run gives it.
            is_likely = base.step is None or f"-{base.step}" in name or name == base.name
            if is_likely and save_id_in(parent.child(name)) == base.save_id:
                return parent.child(name)
    return None


def _places_of_bases(delta: Directory) -> Iterator[Directory]:
    """Beside the delta, and then where links there lead, since a linked base has its own bases."""
    parents = delta.parents()
    yield from parents
    for parent in parents if delta.is_local else ():
        for name in parent.names():
            yield from parent.child(name).parents()[1:]


def lost_bases(delta: Directory, bases: Sequence[Base]) -> list[Base]:
    """Those of `bases` that are not beside `delta` with all their files, in the same order."""
    whole = set()

    def look(base: Base) -> None:
        with suppress(MissingFileError, CorruptCheckpointError):
            folder = find_base(delta, base)
            if folder and read_catalog(folder, names.METADATA).records.keys() <= {*folder.names()}:
                whole.add(base)

    delta.for_each(bases, look)
    return [base for base in bases if base not in whole]


def is_replaced(directory: Directory, found: Found) -> bool:
    """Whether `.metadata` has changed or gone since it was found there."""
    is_elsewhere = found.catalog.raw_files or found.uncoordinated_ranks or found.from_fallback
    if not is_elsewhere and found.save_id != READ_BY_SUBCLASS:
        with suppress(CheckpointError):
            return committed_save_id(directory) != found.save_id
    return False


def _fetch(directory: Directory, name: str) -> tuple[bytes, Callable[[bytes], Metadata]]:
    """Reads metadata, or only the index at the end of a large file. Returns it with its decoder."""
    with suppress(FileTooLargeError):
        return directory.read(name, _LARGEST_READ_WHOLE), decode_metadata
    size = directory.size(name) or 0
    if size > MAX_METADATA_SIZE:
        raise OverLimitError(f"it is larger than the limit of {MAX_METADATA_SIZE} bytes")
    with closing(directory.reader(name)) as reader:

        def last(count: int) -> bytes:
            end = bytearray(min(count, size))
            reader.read_into(size - len(end), [as_bytes(end)])
            return bytes(end)

        if needed := indexed_size(last(TAIL_SIZE)):
            return last(needed), decode_indexed
    return directory.read(name, MAX_METADATA_SIZE), decode_metadata


def _digest(data: bytes) -> str:
    return f"{checksum_of(data):016x}"


def _absence_error(directory: Directory, present: list[str]) -> CheckpointNotFoundError:
    if any(map(names.is_written_before_commit, present)):
        return UnfinishedCheckpointError(
            f"{directory.url!r} has a save's files but no {names.METADATA}: it has not finished, "
            "or that hidden file was left out of a copy."
        )
    if not present:
        return CheckpointNotFoundError(
            f"There is no checkpoint at {directory.url!r}: the path is empty or does not exist."
        )
    below = []
    for name in sorted(present)[-_MOST_CHILDREN_PROBED:]:
        with suppress(StorageError):
            if directory.size(f"{name}/{names.METADATA}") is not None:
                below.append(name)
    hint = f" These directories in it are checkpoints: {some_of(below)}." if below else ""
    return CheckpointNotFoundError(f"There is no checkpoint at {directory.url!r}.{hint}")


class _ShardIndex(msgspec.Struct):
    """Hugging Face's index, which names the file of each key."""

    weight_map: dict[str, str]


def entry_of(directory: Directory, name: str) -> str:
    """The file that says what `name` holds: as for transformers, itself, or else its index."""
    return name if is_index(name) or directory.size(name) is not None else name + INDEX_SUFFIX


def read_index(directory: Directory, name: str) -> dict[str, str] | None:
    """Returns the file of each key, as the index of `name` has it. None if there is no index."""
    name += "" if is_index(name) else INDEX_SUFFIX
    try:
        text = directory.read(name, LARGEST_HEADER)
        index = msgspec.json.decode(text, type=_ShardIndex).weight_map
        if not index:
            raise ValueError("it lists no tensors")
        for file in {*index.values()}:
            if not stays_inside(file):
                raise ValueError(f"it points outside its directory, to {file!r:.200}")
    except MissingFileError:
        return None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"{directory.url_of(name)!r} is malformed: {error}.") from None
    return index


def find_safetensors(directory: Directory, name: str) -> Found:
    """Reads the headers of `name` or of its shards, and checks that they belong together."""
    entry = entry_of(directory, name)
    identity, index = directory.identity(entry), None
    if is_index(entry) and (index := read_index(directory, name)) is None:
        raise CheckpointNotFoundError(f"There is no file at {directory.url_of(name)!r}.")
    files = [name] if index is None else sorted({*index.values()})
    shards: dict[str, SafetensorsHeader] = {}
    directory.for_each(files, lambda file: shards.update({file: _read_header(directory, file)}))
    if index is None:
        index = dict.fromkeys(shards[name].tensors, name)
    if lost := [key for key, file in index.items() if key not in shards[file].tensors]:
        raise CorruptCheckpointError(
            f"{directory.url_of(entry)!r} lists {some_of(lost)}, which its shards do not hold."
        )
    by_save = {shards[file].save_id: file for file in files if shards[file].save_id}
    if len(by_save) > 1:
        raise CorruptCheckpointError(
            f"{some_of(by_save.values())} in {directory.url!r} are of different exports."
        )
    digest = _digest(repr([index, [shards[file].digest for file in files]]).encode())
    headers = Headers({file: shards[file].file for file in files}, digest, identity)
    return Found(Catalog(with_headers(_metadata_of(index, shards), headers)), digest)


def _metadata_of(index: dict[str, str], shards: dict[str, SafetensorsHeader]) -> Metadata:
    """DCP's metadata for the keys of `index`, and for those that are tied to them."""
    ties = {key: kept for file in sorted(shards) for key, kept in shards[file].ties.items()}
    stored_as = {key: key for key in index}
    stored_as |= {key: kept for key, kept in ties.items() if kept in index and key not in index}
    metadata = Metadata({}, {key: (key,) for key in stored_as}, {}, version=CURRENT_DCP_VERSION)
    for key, kept in stored_as.items():
        stub, offset = shards[index[kept]].tensors[kept]
        add_whole_tensor(metadata, key, stub, StorageInfo(index[kept], offset, stub.size))
    return metadata


def add_whole_tensor(metadata: Metadata, key: str, stub: TensorStub, at: StorageInfo) -> None:
    """Enters a tensor that is stored as one chunk."""
    size, origin = torch.Size(stub.shape), torch.Size([0] * len(stub.shape))
    metadata.state_dict_metadata[key] = TensorStorageMetadata(
        TensorProperties(stub.dtype), size, [ChunkStorageMetadata(origin, size)]
    )
    metadata.storage_data[MetadataIndex(key, origin, 0)] = at


def _read_header(directory: Directory, name: str) -> SafetensorsHeader:
    url = directory.url_of(name)
    if (size := directory.size(name)) is None:
        raise located(CorruptCheckpointError(f"{url!r} is missing."), file=url)

    def part(offset: int, length: int) -> bytes:
        if length > LARGEST_HEADER or offset + length > size:
            raise CorruptCheckpointError("it is cut short, or it is not a safetensors file")
        buffer = empty_bytes(length)
        reader.read_into(offset, [buffer])
        return buffer.tobytes()

    try:
        with closing(directory.reader(name)) as reader:
            [length] = LENGTH.unpack(part(0, LENGTH.size))
            return decode_header(part(LENGTH.size, length), size - LENGTH.size - length)
    except (CorruptCheckpointError, UnsupportedFormatError) as error:
        raise located(type(error)(f"Cannot use {url!r}: {error}."), file=url) from None
