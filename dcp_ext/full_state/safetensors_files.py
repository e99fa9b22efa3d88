"""One safetensors file, or Hugging Face's index and shards, streamed a tensor at a time.

Where both exist, the single file counts, as it does for transformers.
"""

import functools
import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import torch

from dcp_ext.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedFormatError,
    logger,
    some_of,
)
from dcp_ext.format.names import stays_inside
from dcp_ext.format.safetensors_header import (
    LARGEST_HEADER,
    LENGTH,
    can_hold,
    decode_header,
    encode_header,
)
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.full_state.file_io import published, read_into, size_of
from dcp_ext.tensors.buffers import as_bytes, empty_bytes
from dcp_ext.tensors.tree import LazyTensor, TensorStub, Tree, flattened
from dcp_ext.tensors.views import bytes_of

INDEX_SUFFIX = ".index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def files_of(directory: Directory, name: str) -> list[str]:
    if directory.size(name) is not None:
        return [name]
    return [name + INDEX_SUFFIX, *_indexed_shards(directory, name)]


def read(directory: Directory, name: str) -> dict[str, LazyTensor]:
    index = None if directory.size(name) is not None else _read_index(directory, name)
    if index is None:
        tensors, ties = _read_shard(directory, name)
    else:
        tensors, ties = {}, {}
        for shard in dict.fromkeys(index.values()):
            try:
                in_shard, its_ties = _read_shard(directory, shard)
            except CheckpointNotFoundError:
                raise CorruptCheckpointError(f"{directory.url_of(shard)!r} is missing.") from None
            tensors |= {key: value for key, value in in_shard.items() if index.get(key) == shard}
            ties |= its_ties
        if lost := [key for key in index if key not in tensors]:
            raise CorruptCheckpointError(
                f"{directory.url_of(name + INDEX_SUFFIX)!r} lists {some_of(lost)}, which its "
                "shards do not hold."
            )
    return tensors | {
        key: tensors[kept] for key, kept in ties.items() if kept in tensors and key not in tensors
    }


def _read_index(directory: Directory, name: str) -> dict[str, str] | None:
    name += INDEX_SUFFIX
    try:
        index = msgspec.json.decode(directory.read(name, LARGEST_HEADER), type=_Index).weight_map
        if not all(map(stays_inside, index.values())):
            raise ValueError("it points outside its directory")
    except MissingFileError:
        return None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"{directory.url_of(name)!r} is malformed: {error}.") from None
    return index


def _indexed_shards(directory: Directory, name: str) -> list[str]:
    with suppress(CorruptCheckpointError):
        return sorted({*(_read_index(directory, name) or {}).values()})
    return []


def _read_shard(directory: Directory, name: str) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    size = size_of(directory, name)

    def part(offset: int, length: int) -> bytes:
        if length > LARGEST_HEADER or offset + length > size:
            raise CorruptCheckpointError("it is cut short, or it is not a safetensors file")
        read_into(directory, name, offset, buffer := empty_bytes(length))
        return buffer.tobytes()

    def fetch(stub: TensorStub, offset: int) -> torch.Tensor:
        read_into(directory, name, data_at + offset, bytes_of(tensor := stub.empty()))
        return tensor

    try:
        [length] = LENGTH.unpack(part(0, LENGTH.size))
        data_at = LENGTH.size + length
        header = decode_header(part(LENGTH.size, length), size - data_at)
    except (CorruptCheckpointError, UnsupportedFormatError) as error:
        raise type(error)(f"Cannot use {directory.url_of(name)!r}: {error}.") from None
    return {
        key: LazyTensor(stub.dtype, stub.shape, functools.partial(fetch, stub, offset))
        for key, (stub, offset) in header.tensors.items()
    }, header.ties


def write(directory: Directory, name: str, tree: Tree, max_shard_size: int) -> None:
    flat = flattened(tree)
    if unfit := [key for key, value in flat.items() if not can_hold(key, value)]:
        raise ValueError(
            f"A safetensors file holds only dense tensors of common dtypes, and {some_of(unfit)} "
            "are something else. Leave them out, or save to a .pt file."
        )
    first_keys = {tensor: key for key, tensor in reversed(flat.items())}
    ties = {key: first_keys[tensor] for key, tensor in flat.items() if first_keys[tensor] != key}
    shards = _partition({key: flat[key] for key in flat if key not in ties}, max_shard_size)
    # An index may name any file. Only those named as shards are taken to be its own.
    stem = name.rpartition(".")[0]
    is_shard = re.compile(rf"{re.escape(stem)}-\d+-of-\d+(-[0-9a-f]+)?\.safetensors").fullmatch
    replaced = list(filter(is_shard, _indexed_shards(directory, name)))
    if len(shards) == 1:
        _write_shard(directory, name, shards[0], ties)
        replaced.insert(0, name + INDEX_SUFFIX)
    else:
        _write_indexed(directory, name, shards, ties, replaced)
        directory.remove(name)  # the commit, if there was a single file
    try:
        for old in replaced:
            directory.remove(old)
    except StorageError as error:
        logger.warning("The file is written, but an old shard was left behind. %s", error)


def _partition(tensors: dict[str, LazyTensor], limit: int) -> list[dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if shards[-1] and size + tensor.size > limit:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.size
    return shards


def _write_indexed(
    directory: Directory,
    name: str,
    shards: list[dict[str, LazyTensor]],
    ties: Mapping[str, str],
    in_use: list[str],
) -> None:
    stem = name.rpartition(".")[0]
    stems = [f"{stem}-{number:05}-of-{len(shards):05}" for number in range(1, len(shards) + 1)]
    taken = {*in_use, *directory.names()}
    # The old index must find its own shards until the new one replaces it.
    tag = f"-{secrets.token_hex(4)}" if any(f"{s}.safetensors" in taken for s in stems) else ""
    files = {f"{stem}{tag}.safetensors": shard for stem, shard in zip(stems, shards, strict=True)}
    try:
        for file, shard in files.items():
            its_ties = {key: kept for key, kept in ties.items() if kept in shard}
            _write_shard(directory, file, shard, its_ties)
    except BaseException:
        with suppress(StorageError):
            for file in files:
                directory.remove(file)
        raise
    index = {
        "metadata": {"total_size": sum(each.size for shard in shards for each in shard.values())},
        "weight_map": {key: file for file, shard in files.items() for key in shard},
    }
    directory.replace(name + INDEX_SUFFIX, json.dumps(index, indent=2).encode())


def _write_shard(
    directory: Directory, name: str, tensors: dict[str, LazyTensor], ties: Mapping[str, str]
) -> None:
    # Widest elements first, which keeps every tensor aligned without gaps.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header = encode_header(tensors, ties)
    size = len(header) + sum(tensor.size for tensor in tensors.values())
    with published(directory, name, size) as append:
        append(as_bytes(header))
        for tensor in tensors.values():
            append(bytes_of(tensor.read()))
