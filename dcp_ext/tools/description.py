"""`inspect`: what a checkpoint holds, from its metadata alone."""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import msgspec
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dcp_ext.format import names
from dcp_ext.format.catalog import address_of
from dcp_ext.full_state.single_file import SingleFile
from dcp_ext.tensors.tree import LazyTensor
from dcp_ext.tensors.views import DTYPE_NAMES
from dcp_ext.tools.checkpoint import Checkpoint, utc
from dcp_ext.tools.contents import Openable, contents_of
from dcp_ext.tools.keys import Selection


class KeyDescription(msgspec.Struct, kw_only=True):
    """One key's form, sharding and size."""

    key: str
    dtype: str | None = None  # None for a value that is not a tensor
    shape: list[int] | None = None
    shards: int = 1
    grid: list[int] | None = None  # how many ways each dimension is cut
    copies: int = 1  # how often it is stored
    per_rank: bool = False
    tied_to: str | None = None
    raw_bytes: int | None = None  # of the whole tensor, once
    stored_bytes: int | None = None  # of all copies; 0 if it is tied


class FileDescription(msgspec.Struct):
    """One data file, and the rank that wrote it."""

    file: str
    rank: int | None
    stored_bytes: int


class Inspection(msgspec.Struct, kw_only=True):
    """The result of `inspect`, and its JSON."""

    version: int = 1
    path: str
    format: Literal["dcp_ext", "stock", "safetensors", "pt"]
    transforms: list[str] = []
    created: datetime | None
    user: str | None = None
    host: str | None = None
    world_size: int | None = None
    directories: int | None = None
    bases: list[str] = []  # the folders that a delta needs, the nearest first
    raw_bytes: int  # of the chosen keys, as is the next
    stored_bytes: int
    keys: list[KeyDescription]
    files: list[FileDescription]


def describe(source: Openable, globs: Sequence[str], *, trust_pickle: bool = False) -> Inspection:
    """Describes a checkpoint or a file, and those of its keys that match `globs`."""
    selection = Selection(globs)
    if isinstance(source, SingleFile):
        return _of_file(source, selection, trust_pickle)
    catalog, manifest = source.catalog, source.catalog.manifest
    selection.check_against(catalog.keys)
    first_at: dict[object, str] = {}
    keys = [_stored_key(source, key, first_at) for key in filter(selection.wants, catalog.keys)]
    sizes = catalog.file_sizes()
    return Inspection(
        path=source.directories[0].url,
        format="dcp_ext" if manifest else "stock",
        transforms=catalog.transforms(),
        created=source.created(),
        user=manifest.user if manifest else None,
        host=manifest.host if manifest else None,
        world_size=catalog.world_size,
        directories=manifest.directories if manifest else None,
        bases=[base.name for base in catalog.bases],
        raw_bytes=raw_bytes(keys),
        stored_bytes=stored_bytes(keys),
        keys=keys,
        files=[FileDescription(name, names.writer_of(name), size) for name, size in sizes.items()],
    )


def raw_bytes(keys: Sequence[KeyDescription]) -> int:
    return sum(key.raw_bytes or 0 for key in keys if not key.tied_to)


def stored_bytes(keys: Sequence[KeyDescription]) -> int:
    return sum(key.stored_bytes or 0 for key in keys)


def _stored_key(checkpoint: Checkpoint, key: str, first_at: dict[object, str]) -> KeyDescription:
    """Describes one key. `first_at` has the first key at each address, which reveals ties."""
    entry = checkpoint.catalog.metadata.state_dict_metadata[key]
    pieces = list(checkpoint.catalog.items_of(key))
    originals = [piece for piece in pieces if piece.copy_of_rank is None]
    addresses = tuple(address_of(piece.location) for piece in originals)
    first = first_at.setdefault(addresses or key, key)
    described = KeyDescription(
        key=key,
        shards=len(originals),
        copies=len(pieces) // max(len(originals), 1),
        per_rank=key in checkpoint.catalog.per_rank_keys,
        tied_to=None if first == key else first,
        stored_bytes=sum(piece.location.length for piece in pieces) if first == key else 0,
    )
    if isinstance(entry, TensorStorageMetadata):
        described.dtype, described.shape = DTYPE_NAMES[entry.properties.dtype], list(entry.size)
        described.raw_bytes = math.prod(entry.size) * entry.properties.dtype.itemsize
        starts = [chunk.offsets for chunk in entry.chunks if chunk.sizes.numel()]
        described.grid = [len({at[dim] for at in starts}) or 1 for dim in range(len(entry.size))]
    return described


def _of_file(file: SingleFile, selection: Selection, trust_pickle: bool) -> Inspection:
    values = contents_of(file, trust_pickle=trust_pickle, check=False).values
    selection.check_against(list(values))
    first_keys: dict[LazyTensor, str] = {}
    keys = []
    for key in filter(selection.wants, values):
        keys.append(described := KeyDescription(key=key))
        if isinstance(value := values[key], LazyTensor):
            described.dtype, described.shape = DTYPE_NAMES[value.dtype], list(value.shape)
            described.grid = [1] * len(value.shape)
            described.raw_bytes = described.stored_bytes = value.size
            if (first := first_keys.setdefault(value, key)) != key:
                described.tied_to, described.stored_bytes = first, 0
    sizes = file.sizes()
    return Inspection(
        path=file.url,
        format=file.kind,
        created=utc(file.directory.modified(next(iter(sizes)))),
        raw_bytes=raw_bytes(keys),
        stored_bytes=stored_bytes(keys),
        keys=keys,
        files=[FileDescription(name, None, size) for name, size in sizes.items()],
    )
