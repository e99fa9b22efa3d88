"""The catalog of a safetensors file, or of Hugging Face's index and its shards.

Where both exist, the single file counts, as it does for transformers.
"""

from contextlib import closing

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
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    located,
    some_of,
)
from dcp_ext.format.blocks import RawFile
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.manifest import Headers, with_headers
from dcp_ext.format.names import INDEX_SUFFIX, is_index, stays_inside
from dcp_ext.format.safetensors_header import (
    LARGEST_HEADER,
    LENGTH,
    SafetensorsHeader,
    block_count,
    decode_header,
)
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.tensors.buffers import checksum_of, empty_bytes
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.tensors.views import Layout


class _ShardIndex(msgspec.Struct):
    """Hugging Face's index, which names the file of each key."""

    weight_map: dict[str, str]


class _Shard(msgspec.Struct):
    """One safetensors file, as far as its header goes."""

    header: SafetensorsHeader
    data_at: int
    size: int
    digest: int


def entry_of(directory: Directory, name: str) -> str:
    """The file that says what `name` holds: that file itself if it exists, or else its index."""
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


def read_safetensors(directory: Directory, name: str) -> Catalog:
    """Reads the headers of `name` or of its shards, and checks that they belong together."""
    entry = entry_of(directory, name)
    identity, index = directory.identity(entry), None
    if is_index(entry) and (index := read_index(directory, name)) is None:
        raise CheckpointNotFoundError(f"There is no file at {directory.url_of(name)!r}.")
    files = [name] if index is None else sorted({*index.values()})
    shards: dict[str, _Shard] = {}
    directory.for_each(files, lambda file: shards.update({file: _read_shard(directory, file)}))
    if index is None:
        index = dict.fromkeys(shards[name].header.tensors, name)
    if lost := [key for key, file in index.items() if key not in shards[file].header.tensors]:
        raise CorruptCheckpointError(
            f"{directory.url_of(entry)!r} lists {some_of(lost)}, which its shards do not hold."
        )
    by_save = {shards[file].header.save_id: file for file in files if shards[file].header.save_id}
    if len(by_save) > 1:
        raise CorruptCheckpointError(
            f"{some_of(by_save.values())} in {directory.url!r} are of different exports."
        )
    digest = checksum_of(repr([index, [shards[file].digest for file in files]]).encode())
    headers = Headers({file: _raw_file(shards[file]) for file in files}, f"{digest:016x}", identity)
    return Catalog(with_headers(_metadata_of(index, shards), headers))


def _metadata_of(index: dict[str, str], shards: dict[str, _Shard]) -> Metadata:
    """DCP's metadata for the keys of `index`, and for those that are tied to them."""
    ties = {key: kept for file in sorted(shards) for key, kept in shards[file].header.ties.items()}
    stored_as = {key: key for key in index}
    stored_as |= {key: kept for key, kept in ties.items() if kept in index and key not in index}
    metadata = Metadata({}, {key: (key,) for key in stored_as}, {}, version=CURRENT_DCP_VERSION)
    for key, kept in stored_as.items():
        shard = shards[index[kept]]
        stub, offset = shard.header.tensors[kept]
        location = StorageInfo(index[kept], shard.data_at + offset, stub.size)
        add_whole_tensor(metadata, key, stub, location)
    return metadata


def add_whole_tensor(metadata: Metadata, key: str, stub: TensorStub, at: StorageInfo) -> None:
    """Enters a tensor that is stored as one chunk."""
    size, origin = torch.Size(stub.shape), torch.Size([0] * len(stub.shape))
    metadata.state_dict_metadata[key] = TensorStorageMetadata(
        TensorProperties(stub.dtype), size, [ChunkStorageMetadata(origin, size)]
    )
    metadata.storage_data[MetadataIndex(key, origin, 0)] = at


def _read_shard(directory: Directory, name: str) -> _Shard:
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
            text, data_at = part(LENGTH.size, length), LENGTH.size + length
        return _Shard(decode_header(text, size - data_at), data_at, size, checksum_of(text))
    except (CorruptCheckpointError, UnsupportedFormatError) as error:
        raise located(type(error)(f"Cannot use {url!r}: {error}."), file=url) from None


def _raw_file(shard: _Shard) -> RawFile:
    checksums, first = shard.header.checksums, 0
    file = RawFile(shard.size, {}, checksums is not None)
    for stub, offset in sorted(shard.header.tensors.values(), key=lambda each: each[1]):
        if count := block_count(stub.size):
            own = checksums[first : first + count] if checksums else None
            file.tensors[shard.data_at + offset] = Layout(stub.dtype, stub.shape), own
            first += count
    return file
