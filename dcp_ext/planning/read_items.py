"""From a rank's targets to its read items, or to what keeps the checkpoint from fitting."""

import enum
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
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

from dcp_ext.compat.internals import StorageInfo, global_shape, is_whole_tensor
from dcp_ext.compat.workarounds import saved_key_of
from dcp_ext.errors import StateMismatchError, located, some_of, warn
from dcp_ext.format.catalog import Catalog, whole_index
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX
from dcp_ext.planning.contexts import LoadContext
from dcp_ext.planning.sources import AnyValue, MeshChoice, WholeValue
from dcp_ext.tensors.boxes import Box, box_of, fill
from dcp_ext.tensors.casts import always_loses, check_cast, describe_cast, is_possible, may_lose
from dcp_ext.tensors.fingerprints import fingerprint_tensors
from dcp_ext.tensors.shards import LocalChunks, find_ties, is_parameter, lies_in, packing_of

_ZERO = torch.Size([0])
_NOT_WANTED, _UNREAD, _READ = range(3)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Mismatch(enum.Enum):
    """A way in which a checkpoint fails to fit a state dict, and the sentence that reports it."""

    MISSING = "Missing key in checkpoint ({count} in all): {keys}.{hint}"
    SHAPE = "Size mismatch for {keys}."
    NOT_TENSOR = "What was saved as a tensor needs one as its target: {keys}."
    LOSSY_CAST = "These casts need allow_lossy_cast=True: {keys}."
    IMPOSSIBLE_CAST = "Torch cannot cast {keys}."
    HOLE = (
        "The checkpoint holds only part of what this rank needs of {keys}. "
        "Some ranks did not take part in the save, or their files are not here."
    )
    MISPLACED = (
        "Stock's planning would give {keys} other elements than this "
        "rank holds, or another mesh's. Plan the load with LocalityLoadPlanner."
    )


class Mismatches(dict[Mismatch, list[str]]):
    """Collects the keys that do not fit, to report them all in one error."""

    def add(self, kind: Mismatch, key: str, details: str = "") -> None:
        self.setdefault(kind, []).append(f"{key!r} ({details})" if details else repr(key))

    def error(
        self, checkpoint: str | None, hint: str = "", file_problems: Sequence[str] = ()
    ) -> StateMismatchError:
        lines = [
            kind.value.format(keys=some_of(self[kind], show=str), count=len(self[kind]), hint=hint)
            for kind in Mismatch
            if kind in self
        ]
        if file_problems:
            lines.append(f"Besides, {some_of(file_problems, show=str)}.")
        name = "The checkpoint" if checkpoint is None else repr(checkpoint)
        heading = f"{name} does not fit the state dict, so nothing was loaded."
        return StateMismatchError(("\n- " if len(lines) > 1 else " ").join([heading, *lines]))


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
            self.mismatches.add(Mismatch.HOLE, key)
        items = []
        for chunk, offsets, source, source_offsets, lengths in overlaps or ():
            index = saved_index = MetadataIndex(key, *chunk)
            if source != chunk or saved_key != key:
                saved_index = MetadataIndex(saved_key, *source)
            kind = LoadItemType.TENSOR
            items.append(ReadItem(kind, index, offsets, saved_index, source_offsets, lengths))
        return items

    def plan_any(self, key: str, saved_key: str, rank: int | None) -> list[ReadItem]:
        """Plans the read of a value in one item that has no target. `rank` asks for its value."""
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
            self.mismatches.add(Mismatch.NOT_TENSOR, key, f"a {type(target).__name__}")
            return False
        saved, wanted = entry.properties.dtype, getattr(target, "dtype", entry.properties.dtype)
        if saved != wanted:
            if not is_possible(saved, wanted):
                self.mismatches.add(Mismatch.IMPOSSIBLE_CAST, key, describe_cast(saved, wanted))
            elif always_loses(saved, wanted) and not self._allow_lossy_cast:
                self.mismatches.add(Mismatch.LOSSY_CAST, key, describe_cast(saved, wanted))
        if hasattr(target, "size") and (shape := global_shape(target)) != entry.size:
            shapes = f"saved as {list(entry.size)}, wanted as {list(shape)}"
            self.mismatches.add(Mismatch.SHAPE, key, shapes)
            return False
        return True


def _overlaps(
    wanted: Sequence[ChunkStorageMetadata], saved: Sequence[ChunkStorageMetadata]
) -> list[_Overlap] | None:
    """Where the saved chunks meet the wanted ones, or None if they do not fill them."""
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
    """The read of a per-rank value. The coordinator checks its shape, which may be its own."""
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
    read, meshes = {item.storage_index.fqn for item in items}, MeshChoice(catalog, context.group)
    chunks, mismatches = LocalChunks(), Mismatches()
    for key, target in state_dict.items():
        if (entry := catalog.tensor_entry(key)) and isinstance(target, torch.Tensor):
            wanted = chunks.of(key, target)
            is_filled = all(fill(planned[key, each.offsets], each.sizes.numel()) for each in wanted)
            # If all of it is stored, the planner has chosen to read less.
            if not (is_filled or fill(list(map(box_of, entry.chunks)), entry.size.numel())):
                mismatches.add(Mismatch.HOLE, key)
        is_other_meshes = key in read and meshes.saved_key(key, target) not in read
        if is_other_meshes or _is_misplaced(key, target, planned):
            mismatches.add(Mismatch.MISPLACED, key)
    if mismatches:
        raise mismatches.error(context.checkpoint)


def _is_misplaced(key: str, target: Any, planned: Mapping[tuple[str, Any], list[Box]]) -> bool:
    """Whether reads go beyond the shards of a tensor that holds several."""
    packing = packing_of(key, target) if isinstance(target, DTensor) else None
    return any(
        read.volume and not read.lies_within(local.sizes)
        for offsets, local in (packing or {}).items()
        for read in planned.get((key, offsets), ())
    )


def key_usage(
    saved_keys: Mapping[str, str],
    metadata: Metadata,
    read: Set[str],
    top_level: Set[str],
    unwanted: Iterable[str],
) -> bytes:
    """Says in a byte for each saved key whether this rank reads it. `saved_keys` is by new name.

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
    """The saved keys without the RNG states, which would make usages grow with the ranks."""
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


class TargetChecks:
    """Checks casts and tied targets for `items`, which are all of this rank's reads.

    These checks need a read's values, so it is loaded into a temporary tensor. They go round the
    planner's `resolve_tensor` and `commit_tensor`, and so hold whatever a subclass does in those.
    Of keys that share a target, the last is the *winner*. The others are only compared with it.
    """

    def __init__(
        self,
        state_dict: Mapping[str, Any],
        items: Sequence[ReadItem],
        catalog: Catalog,
        *,
        checks_casts: bool,
    ) -> None:
        self._state_dict, self._catalog, self._checks_casts = state_dict, catalog, checks_casts
        keys = (item.dest_index.fqn for item in reversed(items) if item.type == LoadItemType.TENSOR)
        self._winners = find_ties({key: state_dict.get(key) for key in keys})
        self._targets: dict[int, torch.Tensor] = {}  # of the temporary tensors, by their read's id
        self._seen: dict[str, list[_Seen]] = defaultdict(list)  # by winner
        self._count_reads(items)

    @property
    def are_needed(self) -> bool:
        plain = (each for each in self._state_dict.values() if type(each) in _PLAIN_TENSORS)
        return self._checks_casts or bool(self._winners) or any(each.is_quantized for each in plain)

    def without_repeats(self, items: list[ReadItem]) -> list[ReadItem]:
        """Drops the reads of a key that was stored as the very bytes of its winner."""
        if not self._winners:
            return items
        reads: dict[str, set[Hashable]] = defaultdict(set)
        for item in items:
            if item.dest_index.fqn in self._groups:
                at = self._catalog.metadata.storage_data.get(item.storage_index)
                address = (at.relative_path, at.offset) if isinstance(at, StorageInfo) else object()
                place = item.dest_index.offset, item.dest_offsets
                reads[item.dest_index.fqn].add((address, item.storage_offsets, place))
        repeats = {key for key, winner in self._winners.items() if reads[key] == reads[winner]}
        self._winners = {key: winner for key, winner in self._winners.items() if key not in repeats}
        items = [item for item in items if item.dest_index.fqn not in repeats]
        self._count_reads(items)
        return items

    def resolve(self, _: object, hook: Callable[..., Any], read_item: ReadItem) -> torch.Tensor:
        """Goes round the planner's `resolve_tensor`, and returns what the reader is to fill."""
        target: torch.Tensor = hook(read_item)
        saved = self._risky_dtype(read_item, target)
        if target.is_quantized:
            temporary = target.clone()  # Stock's reader would give the saved scale to a view alone.
        elif saved or self._is_winners(read_item, target):
            temporary = torch.empty(target.shape, dtype=saved or target.dtype, device="cpu")
        else:
            return target
        self._targets[id(read_item)] = target
        return temporary

    def commit(self, _: object, hook: Callable[..., Any], read_item: ReadItem, tensor: Any) -> None:
        """Checks what the reader has filled, and passes it to the planner's `commit_tensor`."""
        key, target = read_item.dest_index.fqn, self._targets.pop(id(read_item), tensor)
        if target is not tensor:
            check_cast(key, tensor, target.dtype)
            if self._is_winners(read_item, target):
                tensor = tensor.to(target.dtype)
            else:
                with torch.no_grad():
                    tensor = target.copy_(tensor)
        if winner := self._groups.get(key):
            self._compare(winner, read_item, tensor, target)
        hook(read_item, tensor)

    def _count_reads(self, items: Sequence[ReadItem]) -> None:
        self._groups = self._winners | {winner: winner for winner in self._winners.values()}
        keys = (item.dest_index.fqn for item in items) if self._groups else ()
        self._reads_left = Counter(self._groups[key] for key in keys if key in self._groups)

    def _risky_dtype(self, read: ReadItem, target: torch.Tensor) -> torch.dtype | None:
        """The saved one, if it is known and its values may not fit the target's."""
        if not self._checks_casts:
            return None
        entry = self._catalog.tensor_entry(key := saved_key_of(read.storage_index))
        if entry is None or key in self._catalog.per_rank_keys:
            return None
        return entry.properties.dtype if may_lose(entry.properties.dtype, target.dtype) else None

    def _is_winners(self, read: ReadItem, target: torch.Tensor) -> bool:
        """Whether `target` is the winner's memory. A subclass may resolve a tied key elsewhere."""
        key = read.dest_index.fqn
        return key in self._winners and lies_in(target, self._state_dict[self._winners[key]])

    def _compare(
        self, winner: str, read: ReadItem, values: torch.Tensor, target: torch.Tensor
    ) -> None:
        box = read.dest_index.offset, tuple(read.dest_offsets), tuple(read.lengths)
        part = target if self._is_winners(read, target) else None
        self._seen[winner].append(_Seen(read.dest_index.fqn, box, _fingerprint(values), part))
        self._reads_left[winner] -= 1
        if self._reads_left[winner]:
            return
        seen = self._seen.pop(winner)
        of_winner = {each.box: each.fingerprint for each in seen if each.key == winner}
        if key := next((each.key for each in seen if each.differs(of_winner)), None):
            error = StateMismatchError(
                f"{key!r} and {winner!r} are one tensor in the state dict, but were saved with "
                "different values. The state dict is now partly loaded. Give each a tensor of its "
                "own, or leave one of them out."
            )
            raise located(error, key=key)


class _Seen(NamedTuple):
    """One read of a tied key."""

    key: str
    box: Hashable
    fingerprint: int
    part: torch.Tensor | None  # of the winner's memory, if the read was not written there

    def differs(self, of_winner: Mapping[Hashable, int]) -> bool:
        if self.box in of_winner:
            return self.fingerprint != of_winner[self.box]
        return self.part is not None and self.fingerprint != _fingerprint(self.part)


def _fingerprint(tensor: torch.Tensor) -> int:
    return fingerprint_tensors({"": tensor.detach().cpu()})[""]
