"""From a rank's targets to its read items, or to what keeps the checkpoint from fitting."""

from collections.abc import Hashable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.distributed.tensor import DTensor

from dcp_ext.format.boxes import Box, fill
from dcp_ext.format.casts import always_loses, describe_cast, is_possible
from dcp_ext.format.copies import whole_index
from dcp_ext.planning.mismatches import Mismatches
from dcp_ext.planning.sources import WholeValue
from dcp_ext.torch_compat import global_shape, is_whole_tensor, layout_key, local_chunks

_ZERO = torch.Size([0])


class _Overlap(NamedTuple):
    """A read item without its keys, which like tensors have in common."""

    target: tuple[torch.Size, int]  # a chunk's offsets and its number
    target_offsets: torch.Size
    source: tuple[torch.Size, int]
    source_offsets: torch.Size
    lengths: torch.Size


class ReadPlanner:
    """Stock's read items, worked out once for each pair of a saved and a wanted layout."""

    def __init__(self, metadata: Metadata, per_rank_keys: Set[str], allow_lossy_cast: bool) -> None:
        self.mismatches = Mismatches()
        self._metadata, self._per_rank_keys = metadata, per_rank_keys
        self._allow_lossy_cast = allow_lossy_cast
        self._chunks = LocalChunks()
        self._overlaps: dict[tuple[int, int], list[_Overlap] | None] = {}

    def plan(self, key: str, saved_key: str, target: Any) -> list[ReadItem]:
        entry = self._metadata.state_dict_metadata[saved_key]
        is_tensor = isinstance(target, torch.Tensor)
        if saved_key in self._per_rank_keys and (not is_tensor or is_whole_tensor(target)):
            return [_whole_value(key, whole_index(self._metadata, saved_key), target)]
        if not isinstance(entry, TensorStorageMetadata):
            index, saved_index = MetadataIndex(key), MetadataIndex(saved_key)
            return [ReadItem(LoadItemType.BYTE_IO, index, _ZERO, saved_index, _ZERO, _ZERO)]
        if not self._fits(key, target, entry):
            return []
        chunks = self._chunks.of(target)
        layouts = id(chunks), id(entry.chunks)
        if layouts not in self._overlaps:
            self._overlaps[layouts] = _overlaps(chunks, entry.chunks)
        if (overlaps := self._overlaps[layouts]) is None:
            self.mismatches.holes.append(key)
        items = []
        for chunk, offsets, source, source_offsets, lengths in overlaps or ():
            index = saved_index = MetadataIndex(key, *chunk)
            if source != chunk or saved_key != key:
                saved_index = MetadataIndex(saved_key, *source)
            kind = LoadItemType.TENSOR
            items.append(ReadItem(kind, index, offsets, saved_index, source_offsets, lengths))
        return items

    def _fits(self, key: str, target: Any, entry: TensorStorageMetadata) -> bool:
        if not (isinstance(target, torch.Tensor) or hasattr(target, "__create_chunk_list__")):
            self.mismatches.not_tensors.append(f"{key!r} (a {type(target).__name__})")
            return False
        saved, wanted = entry.properties.dtype, getattr(target, "dtype", entry.properties.dtype)
        if saved != wanted:
            described = f"{key!r} ({describe_cast(saved, wanted)})"
            if not is_possible(saved, wanted):
                self.mismatches.impossible_casts.append(described)
            elif always_loses(saved, wanted) and not self._allow_lossy_cast:
                self.mismatches.lossy_casts.append(described)
        if hasattr(target, "size") and (shape := global_shape(target)) != entry.size:
            self.mismatches.shapes.append(
                f"{key!r} (saved as {list(entry.size)}, wanted as {list(shape)})"
            )
            return False
        return True


class LocalChunks:
    """This rank's chunks of each target: one list for all targets of one layout."""

    def __init__(self) -> None:
        self._by_layout: dict[Hashable, list[ChunkStorageMetadata]] = {}

    def of(self, target: Any) -> list[ChunkStorageMetadata]:
        is_whole = isinstance(target, torch.Tensor) and is_whole_tensor(target)
        layout = target.shape if is_whole else layout_key(target) or id(target)
        if layout not in self._by_layout:
            is_absent = isinstance(target, DTensor) and target.device_mesh.get_coordinate() is None
            self._by_layout[layout] = [] if is_absent else local_chunks(target)
        return self._by_layout[layout]


def box_of(chunk: ChunkStorageMetadata) -> Box:
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def _overlaps(
    wanted: Sequence[ChunkStorageMetadata], saved: Sequence[ChunkStorageMetadata]
) -> list[_Overlap] | None:
    """None if the saved chunks do not fill the wanted ones."""
    overlaps = []
    saved_boxes = list(map(box_of, saved))
    for number, chunk in enumerate(wanted):
        box = box_of(chunk)
        common = {
            source: part
            for source, saved_box in enumerate(saved_boxes)
            if (part := box.intersection(saved_box))
        }
        if not fill(list(common.values()), box.volume):
            return None
        overlaps += [
            _Overlap(
                (chunk.offsets, number),
                torch.Size(part.relative_to(box).offsets),
                (saved[source].offsets, source),
                torch.Size(part.relative_to(saved_boxes[source]).offsets),
                torch.Size(part.sizes),
            )
            for source, part in common.items()
        ]
    return overlaps


def _whole_value(key: str, stored: MetadataIndex, target: Any) -> WholeValue:
    """The metadata has only the lowest rank's shape, so the coordinator checks this one's."""
    if not isinstance(target, torch.Tensor):
        return WholeValue(LoadItemType.BYTE_IO, MetadataIndex(key), _ZERO, stored, _ZERO, _ZERO)
    origin = torch.Size([0] * target.dim())
    index = MetadataIndex(key, origin)
    return WholeValue(LoadItemType.TENSOR, index, origin, stored, origin, target.size())
