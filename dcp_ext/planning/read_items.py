"""From a rank's targets to its read items, or to what keeps the checkpoint from fitting."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.distributed.tensor import DTensor

from dcp_ext.compat.internals import global_shape, is_whole_tensor
from dcp_ext.errors import StateMismatchError, some_of, warn
from dcp_ext.format.catalog import Catalog, whole_index
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX
from dcp_ext.planning.contexts import LoadContext
from dcp_ext.planning.meshes import MeshChoice
from dcp_ext.planning.sources import AnyValue, WholeValue
from dcp_ext.tensors.boxes import Box, box_of, fill
from dcp_ext.tensors.casts import always_loses, describe_cast, is_possible
from dcp_ext.tensors.shards import LocalChunks, is_parameter, packing_of

_ZERO = torch.Size([0])

_NOT_WANTED, _UNREAD, _READ = range(3)


@dataclass
class Mismatches:
    """All the ways in which a checkpoint fails to fit a state dict, told in one message."""

    missing: list[str] = field(default_factory=list)
    holes: list[str] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)
    # These are keys with their details, ready to be shown.
    shapes: list[str] = field(default_factory=list)
    not_tensors: list[str] = field(default_factory=list)
    lossy_casts: list[str] = field(default_factory=list)
    impossible_casts: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def error(
        self, checkpoint: str | None, hint: str = "", file_problems: Sequence[str] = ()
    ) -> StateMismatchError:
        lines = list(self._lines(hint))
        if file_problems:
            lines.append(f"Besides, {some_of(file_problems, show=str)}.")
        name = "The checkpoint" if checkpoint is None else repr(checkpoint)
        heading = f"{name} does not fit the state dict, so nothing was loaded."
        return StateMismatchError(("\n- " if len(lines) > 1 else " ").join([heading, *lines]))

    def _lines(self, hint: str) -> Iterator[str]:
        if missing := self.missing:
            yield f"Missing key in checkpoint ({len(missing)} in all): {some_of(missing)}.{hint}"
        for heading, described in (
            ("Size mismatch for", self.shapes),
            ("What was saved as a tensor needs one as its target:", self.not_tensors),
            ("These casts need allow_lossy_cast=True:", self.lossy_casts),
            ("Torch cannot cast", self.impossible_casts),
        ):
            if described:
                yield f"{heading} {some_of(described, show=str)}."
        if self.holes:
            yield (
                f"The checkpoint holds only part of what this rank needs of {some_of(self.holes)}. "
                "Some ranks did not take part in the save, or their files are not here."
            )
        if self.misplaced:
            yield (
                f"Stock's planning would give {some_of(self.misplaced)} other elements than this "
                "rank holds, or another mesh's. Plan the load with LocalityLoadPlanner."
            )


class _Overlap(NamedTuple):
    """A read item without its keys, which like tensors have in common."""

    target: tuple[torch.Size, int]  # a chunk's offsets and its number
    target_offsets: torch.Size
    source: tuple[torch.Size, int]
    source_offsets: torch.Size
    lengths: torch.Size


class ReadPlanner:
    """Stock's read items, worked out once for each pair of a saved and a wanted layout."""

    def __init__(self, catalog: Catalog, allow_lossy_cast: bool) -> None:
        self.mismatches = Mismatches()
        self._catalog = catalog
        self._metadata, self._per_rank_keys = catalog.metadata, catalog.per_rank_keys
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
        chunks = self._chunks.of(key, target)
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

    def plan_any(self, key: str, saved_key: str, rank: int | None) -> list[ReadItem]:
        """For a value in one item that has no target. `rank` asks for that rank's."""
        entry, index = self._catalog.tensor_entry(saved_key), whole_index(self._metadata, saved_key)
        is_per_rank = saved_key in self._per_rank_keys
        if not (entry or is_per_rank):
            return self.plan(key, saved_key, None)
        borrowed = (saved_key, rank) if is_per_rank and rank is not None else None
        if borrowed:
            index = MetadataIndex(f"{saved_key} (of rank {rank})")
        lengths = entry.size if entry else _ZERO
        origin, kind = torch.Size([0] * len(lengths)), LoadItemType.BYTE_IO
        return [AnyValue(kind, MetadataIndex(key), origin, index, origin, lengths, False, borrowed)]

    def was_undeclared(self, saved_key: str, target: torch.Tensor, world_size: int) -> bool:
        """Whether this declared shard was saved as a tensor of its own."""
        entry = self._catalog.tensor_entry(saved_key)
        if entry is None or entry.size == global_shape(target):
            return False
        is_like = entry.size == target.shape and self._catalog.world_size == world_size
        return is_like or saved_key in self._per_rank_keys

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
    return WholeValue(
        LoadItemType.TENSOR, index, origin, stored, origin, target.size(), is_parameter(target)
    )


def check_coverage(
    state_dict: Mapping[str, Any], items: Sequence[ReadItem], context: LoadContext
) -> None:
    """Raises if the reads that other code has planned leave holes in this flat `state_dict`."""
    catalog, planned = context.catalog, defaultdict(list)
    for item in items:
        box = Box(tuple(item.dest_offsets), tuple(item.lengths))
        planned[item.dest_index.fqn, item.dest_index.offset].append(box)
    chunks = LocalChunks()
    holes = [
        key
        for key, target in state_dict.items()
        if (entry := catalog.tensor_entry(key))
        and isinstance(target, torch.Tensor)
        and not all(
            fill(planned[key, each.offsets], each.sizes.numel()) for each in chunks.of(key, target)
        )
        # If all of it is stored, the planner has chosen to read less.
        and not fill(list(map(box_of, entry.chunks)), entry.size.numel())
    ]
    read, meshes = {item.storage_index.fqn for item in items}, MeshChoice(catalog, context.group)
    misplaced = [
        key
        for key, target in state_dict.items()
        if (key in read and meshes.saved_key(key, target) not in read)
        or _is_misplaced(key, target, planned)
    ]
    if holes or misplaced:
        raise Mismatches(holes=holes, misplaced=misplaced).error(context.checkpoint)


def _is_misplaced(key: str, target: Any, planned: Mapping[tuple[str, Any], list[Box]]) -> bool:
    """Whether reads go beyond the shards of a tensor that holds several."""
    packing = packing_of(key, target) if isinstance(target, DTensor) else None
    return bool(packing) and not all(
        read.lies_within(local.sizes)
        for offsets, local in (packing or {}).items()
        for read in planned.get((key, offsets), ())
        if read.volume
    )


def key_usage(
    saved_keys: Mapping[str, str],
    metadata: Metadata,
    read: Set[str],
    top_level: Set[str],
    unwanted: Iterable[str],
) -> bytes:
    """A byte for each saved key. `saved_keys` has them by their names in the state dict.

    To leave out a whole top-level entry is a choice, unless the checkpoint has only that level.
    """
    paths: Any = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
    is_flat = all(isinstance(path, tuple) and len(path) == 1 for path in paths.values())
    wanted = tuple(f"{key}." for key in top_level) if paths and not is_flat else ("",)
    left_out = (RNG_KEY_PREFIX, *unwanted)
    unread = {
        key
        for name, key in saved_keys.items()
        if key not in read and name.startswith(wanted) and not f"{name}.".startswith(left_out)
    }
    return bytes(
        _READ if key in read else _UNREAD if key in unread else _NOT_WANTED
        for key in _users_keys(metadata)
    )


def _users_keys(metadata: Metadata) -> list[str]:
    """Without the one for each rank, which would make all ranks' usages grow with the ranks."""
    return [key for key in metadata.state_dict_metadata if not key.startswith(RNG_KEY_PREFIX)]


def check_unread(usages: Sequence[bytes], metadata: Metadata, *, is_partial: bool) -> None:
    """Warns of the saved keys that no rank reads. Raises if they are an optimizer's whole state."""
    keys = _users_keys(metadata)
    if any(len(usage) != len(keys) for usage in usages):
        return  # Some rank has planned for another save.
    best = np.maximum.reduce([np.frombuffer(usage, np.uint8) for usage in set(usages)]).tolist()
    if not (unread := [key for key, usage in zip(keys, best, strict=True) if usage == _UNREAD]):
        return
    read = [key for key, usage in zip(keys, best, strict=True) if usage == _READ]
    if not is_partial and (lost := _of_fresh_optimizers(unread, read)):
        raise StateMismatchError(
            f"An optimizer has no state yet, so it would resume without {some_of(lost)}. Put it "
            "in a TrainState, use torch's get_optimizer_state_dict, or let it take a step first. "
            "To drop its state, leave it out or pass allow_partial_load=True."
        )
    warn(
        f"The state dict has no place for {len(unread)} of the saved keys, so they were not "
        f"loaded: {some_of(unread)}."
    )


def _of_fresh_optimizers(unread: list[str], read: list[str]) -> list[str]:
    """The state of each optimizer of which only the parameter groups are read."""
    parts = (f".{key}".partition(".param_groups") for key in read)
    states = {f"{optimizer}.state.".removeprefix(".") for optimizer, found, _ in parts if found}
    fresh = tuple(state for state in states if not any(key.startswith(state) for key in read))
    return [key for key in unread if key.startswith(fresh)]
