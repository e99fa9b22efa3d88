"""The parts of a tensor that this rank holds, where they lie in the whole, and which are tied."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.utils import find_tensor_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as EvenShard

from dcp_ext.compat.internals import (
    SHARD_TAGS,
    ShardedTensor,
    StridedShard,
    group_ranks,
    inner_tensors,
    is_declared_shard,
    is_whole_tensor,
    layout_key,
    local_tensor,
    stock_chunks,
)
from dcp_ext.errors import StateMismatchError, warn
from dcp_ext.pauses import autograd_paused
from dcp_ext.tensors.boxes import Box, Cut, box_of, boxes_of_cuts, overlap
from dcp_ext.tensors.tree import KeyPath, all_members, dotted, leaves
from dcp_ext.tensors.views import address_range, identity, is_dense

_NEVER_SHARDED = {torch.Tensor, torch.nn.Parameter, DTensor, int, float, str}  # and most of a state
_PARAMETER_TAG = "dcp_ext_is_parameter"  # A state dict has detached parameters.

# By its offsets in the whole tensor, the box of the local tensor that holds each shard.
Packing: TypeAlias = Mapping[tuple[int, ...], Box]

HOW_TO_DECLARE = (
    "To load them on other ranks, give each a name of its own, or make them shards of one tensor: "
    f"a DTensor, or a plain one with the attributes {', '.join(SHARD_TAGS)}."
)

Key = TypeVar("Key")


def packing_of(key: str, tensor: object) -> Packing | None:
    """Where the shards lie in a local tensor that may hold several. None if DCP knows that."""
    if isinstance(tensor, DTensor):
        is_strided = any(isinstance(each, StridedShard) for each in tensor.placements)
        return _strided_packing(tensor) if is_strided else None
    if isinstance(tensor, torch.Tensor) and is_declared_shard(tensor):
        return _declared_packing(key, tensor)
    return None


def _strided_packing(tensor: DTensor) -> Packing | None:
    """The packing under `_StridedShard`, whose local tensor DCP would take for one box."""
    mesh, placements = tensor.device_mesh, list[Any](tensor.placements)
    position = mesh.get_coordinate()
    if position is None or hasattr(local_tensor(tensor), "__create_chunk_list__"):
        return None
    cuts = tuple(
        Cut(each.dim % tensor.dim(), mesh.size(at), position[at], getattr(each, "split_factor", 1))
        for at, each in enumerate(placements)
        if isinstance(each, EvenShard | StridedShard)
    )
    return _packing_of_cuts(tuple(tensor.shape), cuts)


@functools.lru_cache(maxsize=256)
def _packing_of_cuts(shape: tuple[int, ...], cuts: tuple[Cut, ...]) -> Packing:
    return dict(boxes_of_cuts(shape, cuts)) or _nothing_of(shape)


def _declared_packing(key: str, tensor: Any) -> Packing:
    """The packing that a plain tensor's attributes declare, once they are checked."""

    def refuse(reason: str) -> StateMismatchError:
        tags = ", ".join(f"{tag}={getattr(tensor, tag)!r}" for tag in SHARD_TAGS)
        return StateMismatchError(
            f"{key!r}, of shape {list(tensor.shape)}, is declared with {tags}. {reason}"
        )

    try:
        shape = tuple(torch.Size(tensor.global_shape))
        columns = tensor.global_offsets, tensor.local_offsets, tensor.local_sizes
        rows = [[tuple(torch.Size(each)) for each in row] for row in zip(*columns, strict=True)]
    except (TypeError, ValueError, RuntimeError):
        raise refuse("The last three need one tuple of integers for each shard.") from None
    pairs = [(Box(start, sizes), Box(at, sizes)) for start, at, sizes in rows]
    if any(len(each) != tensor.dim() for each in (shape, *itertools.chain(*rows))):
        raise refuse("Each tuple needs a number for each dimension.")
    if min(itertools.chain(shape, *itertools.chain(*rows)), default=0) < 0 or not all(
        box.lies_within(shape) and local.lies_within(tensor.shape) for box, local in pairs
    ):
        raise refuse("A shard lies outside the whole tensor or the local one.")
    if any(map(overlap, zip(*pairs, strict=True))):
        raise refuse("The shards overlap.")
    return {box.offsets: local for box, local in pairs if box.volume} or _nothing_of(shape)


def _nothing_of(shape: tuple[int, ...]) -> Packing:
    """An empty shard, so that a save learns of the tensor even if no rank holds any of it."""
    origin = (0,) * len(shape)
    return {(*shape[:1], *origin[1:]): Box(origin, origin)} if shape else {}


def local_chunks(key: str, tensor: Any) -> list[ChunkStorageMetadata]:
    """This rank's chunks of a plain, declared or sharded tensor."""
    if not isinstance(tensor, DTensor):
        packing = packing_of(key, tensor)
        return stock_chunks(tensor) if packing is None else _chunks_of(packing)
    if tensor.device_mesh.get_coordinate() is None:
        return []
    for each in tensor.placements:
        if type(each) not in (Replicate, EvenShard, StridedShard):
            raise StateMismatchError(
                f"{key!r} has the placement {type(each).__name__}, which does not say which "
                "elements a rank holds. Redistribute it to Shard or Replicate first."
            )
    packing, local = packing_of(key, tensor), local_tensor(tensor)
    chunks = stock_chunks(tensor) if packing is None else _chunks_of(packing)
    boxes = packing.values() if packing else [Box((0,) * tensor.dim(), c.sizes) for c in chunks]
    if not hasattr(local, "__create_chunk_list__") and not all(
        box.lies_within(local.shape) for box in boxes if box.volume
    ):
        raise StateMismatchError(
            f"{key!r} has a local tensor of shape {list(local.shape)}, which is less than "
            f"{list(tensor.placements)} gives this rank of {list(tensor.shape)}."
        )
    return chunks


def _chunks_of(packing: Packing) -> list[ChunkStorageMetadata]:
    return [
        ChunkStorageMetadata(torch.Size(offsets), torch.Size(local.sizes))
        for offsets, local in packing.items()
    ]


def packed_shard(tensor: Any, index: MetadataIndex) -> torch.Tensor | None:
    """A view of the shard at `index`, if `tensor` has a packing."""
    if (packing := packing_of(index.fqn, tensor)) is None:
        return None
    if (box := packing.get(tuple(index.offset or ()))) is None:
        raise StateMismatchError(
            f"This rank has no shard of {index.fqn!r} at {index.offset}. The planner must get its "
            "items from create_local_plan of dcp_ext's planner."
        )
    local = (local_tensor(tensor) if isinstance(tensor, DTensor) else tensor).detach()
    if box.sizes == local.shape:
        return local
    return box.of(local) if box.volume else torch.empty(box.sizes, dtype=local.dtype, device="cpu")


class LocalChunks:
    """This rank's chunks of each target: one list for all targets of one layout."""

    def __init__(self) -> None:
        self._by_layout: dict[Hashable, list[ChunkStorageMetadata]] = {}

    def of(self, key: str, target: Any) -> list[ChunkStorageMetadata]:
        is_whole = isinstance(target, torch.Tensor) and is_whole_tensor(target)
        layout = target.shape if is_whole else layout_key(target) or id(target)
        if layout not in self._by_layout:
            self._by_layout[layout] = local_chunks(key, target)
        return self._by_layout[layout]


class Meshes:
    """The ranks that make up one tensor between them: a mesh, or a ShardedTensor's group.

    It counts only those among `job_ranks`, and numbers them as they are listed there.
    """

    def __init__(self, job_ranks: Sequence[int]) -> None:
        self._numbers = {rank: number for number, rank in enumerate(job_ranks)}
        self._known: dict[int, tuple[int, int]] = {}

    def of(self, tensor: object) -> tuple[int, int] | None:
        """The lowest of those ranks, and their number. None if `tensor` does not say."""
        if isinstance(tensor, DTensor):
            mesh = tensor.device_mesh
            if id(mesh) not in self._known:
                self._known[id(mesh)] = self._among_ours(mesh.mesh.flatten().tolist())
            return self._known[id(mesh)]
        return self._among_ours(group_ranks(tensor)) if isinstance(tensor, ShardedTensor) else None

    def _among_ours(self, ranks: Iterable[int]) -> tuple[int, int]:
        numbers = [self._numbers[rank] for rank in ranks if rank in self._numbers]
        return min(numbers, default=0), len(numbers)


def tags_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that a copy must keep."""
    tags = {tag: getattr(tensor, tag) for tag in SHARD_TAGS} if is_declared_shard(tensor) else {}
    return tags | {_PARAMETER_TAG: True} if is_parameter(tensor) else tags


def declared_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """An alias of `tensor`, declared as the same shards as `like` if that has its shape."""
    if not is_declared_shard(like) or not is_whole_tensor(tensor) or tensor.shape != like.shape:
        return tensor
    alias = tensor.detach()
    declare(alias, like)
    return alias


def declare(tensor: torch.Tensor, like: torch.Tensor) -> None:
    vars(tensor).update({tag: getattr(like, tag) for tag in SHARD_TAGS})


def mark_parameter(tensor: torch.Tensor, *, is_trained: bool = True) -> None:
    vars(tensor)[_PARAMETER_TAG] = is_trained


def is_trained_parameter(tensor: torch.Tensor) -> bool:
    return is_parameter(tensor) and bool(getattr(tensor, _PARAMETER_TAG, tensor.requires_grad))


def is_parameter(value: object) -> bool:
    return hasattr(value, _PARAMETER_TAG) or isinstance(value, torch.nn.Parameter)


class Shard(NamedTuple):
    """A box of a tensor, and this rank's values for it."""

    box: Box
    tensor: torch.Tensor


def has_sharded_tensor(state_dict: Mapping[str, Any]) -> bool:
    """Whether there is a `ShardedTensor` outside tuples, which DCP pickles whole."""

    def members(path: KeyPath, value: Any) -> Iterable[tuple[Any, Any]] | None:
        inner = None if isinstance(value, tuple) else all_members(path, value)
        return inner and [(key, each) for key, each in inner if type(each) not in _NEVER_SHARDED]

    return any(isinstance(value, ShardedTensor) for _, value in leaves(state_dict, members))


def is_shardable(value: object) -> bool:
    """Whether `value` can be cut into boxes. Sparse and quantized tensors travel whole."""
    return isinstance(value, torch.Tensor) and (not is_whole_tensor(value) or is_dense(value))


def shards_of(
    key: str, tensor: torch.Tensor, chunks: Sequence[ChunkStorageMetadata]
) -> list[Shard]:
    """The shards of `tensor` at those of this rank's `chunks` that are not empty."""
    shards = []
    for number, chunk in enumerate(chunks):
        if chunk.sizes.numel():
            index = MetadataIndex(key, chunk.offsets, number)
            local = packed_shard(tensor, index)
            local = find_tensor_shard(tensor, index) if local is None else local
            shards.append(Shard(box_of(chunk), local.detach()))
    return shards


def dense_shards(key: str, tensor: torch.Tensor) -> list[Shard]:
    shards = shards_of(key, tensor, local_chunks(key, tensor))
    for box, local in shards:
        if local.is_meta:
            raise ValueError(f"{key!r} is on the meta device, where a tensor has no values.")
        if not is_dense(local) or local.shape != box.sizes:
            raise ValueError(f"The shards of {key!r} are not plain dense tensors.")
    return shards


def dense_parts(value: Any) -> Iterator[torch.Tensor]:
    """The plain tensors that hold this rank's values of a sharded, wrapped or plain tensor."""
    if isinstance(value, DTensor):
        yield from dense_parts(local_tensor(value))
    elif isinstance(value, ShardedTensor):
        for shard in value.local_shards():
            yield from dense_parts(shard.tensor)
    elif isinstance(value, torch.Tensor) and not value.is_meta:
        if is_dense(value):
            yield value
        else:
            for inner in inner_tensors(value):
                yield from dense_parts(inner)


def allocated_parts(path: KeyPath, value: Any) -> Iterator[torch.Tensor]:
    """As `dense_parts`, for reading them. torch would crash on one that FSDP has freed."""
    for part in dense_parts(value):
        if part.numel() and not part.untyped_storage().nbytes():
            raise StateMismatchError(
                f"Cannot save {dotted(path)!r}: the tensor's storage has been freed."
            )
        yield part


def warn_of_pickled_shards(key: str, value: Any) -> None:
    """Warns of sharded tensors in a tuple, of which DCP pickles only this rank's shard."""
    if any(_layouts(value)):
        warn(
            f"{key!r} has sharded tensors in a tuple, which DCP pickles whole. They will load "
            "only with the same sharding. Put them in a list or a dict."
        )


def check_pickled_shards(key: str, target: Any, loaded: Any) -> None:
    if any(saved != own for own, saved in zip(_layouts(target), _layouts(loaded), strict=False)):
        raise StateMismatchError(
            f"{key!r} has sharded tensors in a tuple, which DCP pickled whole and cannot reshard. "
            "Load it with the sharding that it was saved with. The state dict is now partly loaded."
        )


def _layouts(value: Any) -> Iterator[tuple[Any, ...]]:
    tensors = (each for _, each in leaves(value) if isinstance(each, DTensor))
    return ((each.device_mesh.shape, each.placements) for each in tensors)


@autograd_paused
def find_ties(state_dict: Mapping[Key, Any]) -> dict[Key, Key]:
    """Maps each key that repeats a tensor on this rank, as a tied head does, to its first key."""
    local_tensors = {}
    for key, value in state_dict.items():
        if layout_key(value):
            local_tensors[key] = value.to_local()
        elif isinstance(value, torch.Tensor) and is_whole_tensor(value):
            local_tensors[key] = value
    # Few tensors share an address, and only those are worth a closer look.
    addresses = {key: each.data_ptr() for key, each in local_tensors.items() if is_dense(each)}
    users = Counter(addresses.values())
    first: dict[Hashable, Key] = {}
    ties = {}
    for key in (key for key, address in addresses.items() if users[address] > 1):
        memory, layout = identity(local_tensors[key]), layout_key(state_dict[key])
        if memory and (original := first.setdefault((memory, layout), key)) != key:
            ties[key] = original
    return ties


def identity_of(tensor: torch.Tensor) -> Hashable:
    """A key that only tied tensors share, as long as they are alive."""
    return identity(tensor) or id(tensor)


def lies_in(part: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether `part` is in the memory of `value`, a tensor that `find_ties` has named."""
    local = value.to_local() if isinstance(value, DTensor) else value
    start, stop = address_range(local)
    return is_dense(part) and part.device == local.device and start <= part.data_ptr() < stop
