"""From a rank's targets to its read items."""

from collections.abc import Hashable, Mapping, Set
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from dcp_ext.errors import StateMismatchError
from dcp_ext.format.copies import whole_index
from dcp_ext.planning.sources import WholeValue
from dcp_ext.torch_compat import global_shape, is_whole_tensor, layout_key, local_chunks

_ZERO = torch.Size([0])


def plan_reads(
    state_dict: Mapping[str, Any], metadata: Metadata, per_rank_keys: Set[str]
) -> list[ReadItem]:
    """Stock's read items for the keys that the checkpoint has, with less work for each."""
    items: list[ReadItem] = []
    chunks_by_layout: dict[Hashable, list[ChunkStorageMetadata]] = {}
    for key, target in state_dict.items():
        entry = metadata.state_dict_metadata.get(key)
        is_tensor = isinstance(target, torch.Tensor)
        if entry is None:
            continue
        if key in per_rank_keys and (not is_tensor or is_whole_tensor(target)):
            items.append(_whole_value(key, target, metadata))
        elif not isinstance(entry, TensorStorageMetadata):
            index = MetadataIndex(key)
            items.append(ReadItem(LoadItemType.BYTE_IO, index, _ZERO, index, _ZERO, _ZERO))
        else:
            _check_shape(key, target, entry)
            layout = layout_key(target)
            if layout and layout not in chunks_by_layout:
                chunks_by_layout[layout] = chunks_of(target)
            chunks = chunks_by_layout[layout] if layout else chunks_of(target)
            items += _tensor_reads(key, entry, chunks)
    return items


def chunks_of(target: torch.Tensor) -> list[ChunkStorageMetadata]:
    if isinstance(target, DTensor) and target.device_mesh.get_coordinate() is None:
        return []
    return local_chunks(target)


def _check_shape(key: str, target: Any, entry: TensorStorageMetadata) -> None:
    if not (isinstance(target, torch.Tensor) or hasattr(target, "__create_chunk_list__")):
        raise StateMismatchError(
            f"{key!r} was saved as a tensor, but its target is a {type(target).__name__}."
        )
    if hasattr(target, "size") and (shape := global_shape(target)) != entry.size:
        raise StateMismatchError(
            f"Size mismatch for {key!r}: it was saved as {list(entry.size)}, but the state dict "
            f"has {list(shape)}."
        )


def _tensor_reads(
    key: str, entry: TensorStorageMetadata, chunks: list[ChunkStorageMetadata]
) -> list[ReadItem]:
    if len(chunks) == 1 and (chunk := chunks[0]).sizes.numel():
        for number, stored in enumerate(entry.chunks):
            if stored.offsets == chunk.offsets and stored.sizes == chunk.sizes:
                origin = torch.Size([0] * len(chunk.sizes))
                target, source = (MetadataIndex(key, chunk.offsets, hint) for hint in (0, number))
                return [ReadItem(LoadItemType.TENSOR, target, origin, source, origin, chunk.sizes)]
    return create_read_items_for_chunk_list(key, entry, chunks)


def _whole_value(key: str, target: Any, metadata: Metadata) -> WholeValue:
    """The metadata has only the lowest rank's shape, so the coordinator checks this one's."""
    stored = whole_index(metadata, key)
    if not isinstance(target, torch.Tensor):
        return WholeValue(LoadItemType.BYTE_IO, MetadataIndex(key), _ZERO, stored, _ZERO, _ZERO)
    origin = torch.Size([0] * target.dim())
    index = MetadataIndex(key, origin)
    return WholeValue(LoadItemType.TENSOR, index, origin, stored, origin, target.size())
