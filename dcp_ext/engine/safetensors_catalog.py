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
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.manifest import Headers, with_headers
from dcp_ext.format.names import INDEX_SUFFIX, is_index, stays_inside
from dcp_ext.format.safetensors_header import (
    LARGEST_HEADER,
    LENGTH,
    SafetensorsHeader,
    decode_header,
)
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.tensors.buffers import checksum_of, empty_bytes
from dcp_ext.tensors.tree import TensorStub


class _ShardIndex(msgspec.Struct):
    """Hugging Face's index, which names the file of each key."""

    weight_map: dict[str, str]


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
    digest = checksum_of(repr([index, [shards[file].digest for file in files]]).encode())
    headers = Headers({file: shards[file].file for file in files}, f"{digest:016x}", identity)
    return Catalog(with_headers(_metadata_of(index, shards), headers))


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
