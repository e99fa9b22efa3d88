"""Which boxes of other tensors make up a tensor, found by running the code that would build it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from dcp_ext.tensors.boxes import Box

# For each dimension, the source's that it is. None is a new one, and all left out have size 1.
Dims: TypeAlias = tuple[int | None, ...]


class TensorPiece(NamedTuple):
    """The elements in `box` are those in the box `source` of the tensor `key`."""

    key: str
    source: Box
    box: Box
    dims: Dims

    def reversed(self) -> "TensorPiece":
        own = range(len(self.source.sizes))
        dims = tuple(self.dims.index(dim) if dim in self.dims else None for dim in own)
        return TensorPiece(self.key, self.box, self.source, dims)

    def from_within(self, source: Box) -> "TensorPiece | None":
        """The part of it that comes from this box of its source."""
        if (common := source.intersection(self.source)) is None:
            return None
        steps = common.relative_to(self.source).offsets
        offsets = zip(self.box.offsets, self.dims, strict=True)
        box = Box(
            tuple(offset + (0 if dim is None else steps[dim]) for offset, dim in offsets),
            tuple(1 if dim is None else common.sizes[dim] for dim in self.dims),
        )
        return TensorPiece(self.key, common, box, self.dims)


def reoriented(tensor: torch.Tensor, dims: Dims) -> torch.Tensor:
    """A view of a source's values, with its dimensions arranged as `dims` says."""
    kept = [dim for dim in dims if dim is not None]
    dropped = [dim for dim in range(tensor.dim()) if dim not in kept]
    view = tensor.permute([*dropped, *kept])[(0,) * len(dropped)]
    return view[tuple(None if dim is None else slice(None) for dim in dims)]


@dataclass(frozen=True)
class Traced:
    """Passes for a tensor in code that only cuts, joins and transposes. All else raises."""

    dtype: torch.dtype
    shape: torch.Size
    pieces: tuple[TensorPiece, ...]

    @classmethod
    def of(cls, key: str, dtype: torch.dtype, shape: Sequence[int]) -> "Traced":
        whole = Box.whole(shape)
        piece = TensorPiece(key, whole, whole, tuple(range(len(shape))))
        return cls(dtype, torch.Size(shape), (piece,))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return getattr(cls, function.__name__)(*args, **kwargs or {})

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Traced":
        return self

    def narrow(self, dim: int, start: int, length: int) -> "Traced":
        origin = Box.whole(self.shape)
        kept = Box(_with(origin.offsets, dim, start), _with(origin.sizes, dim, length))
        parts = (piece.reversed().from_within(kept) for piece in self.pieces)
        pieces = (part._replace(source=part.source.relative_to(kept)) for part in parts if part)
        return Traced(self.dtype, torch.Size(kept.sizes), (*map(TensorPiece.reversed, pieces),))

    def split(self, sizes: Any, dim: int = 0) -> tuple["Traced", ...]:
        return self._cut_as(_meta(self.shape).split(sizes, dim), dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Traced", ...]:
        return self._cut_as(_meta(self.shape).chunk(chunks, dim), dim)

    def transpose(self, dim0: int, dim1: int) -> "Traced":
        order: list[int | None] = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self._reoriented(order)

    def squeeze(self, dim: int) -> "Traced":
        is_kept = self.shape[dim] != 1
        return self._reoriented([d for d in range(self.ndim) if is_kept or d != dim % self.ndim])

    def unsqueeze(self, dim: int) -> "Traced":
        order: list[int | None] = list(range(self.ndim))
        order.insert(dim % (self.ndim + 1), None)
        return self._reoriented(order)

    @staticmethod
    def cat(tensors: Sequence["Traced"], dim: int = 0) -> "Traced":
        joined = torch.cat([_meta(each.shape) for each in tensors], dim)
        pieces, start = [], 0
        for tensor in tensors:
            for piece in tensor.pieces:
                offsets = _with(piece.box.offsets, dim, piece.box.offsets[dim] + start)
                pieces.append(piece._replace(box=Box(offsets, piece.box.sizes)))
            start += tensor.shape[dim]
        dtype = functools.reduce(torch.promote_types, {each.dtype for each in tensors})
        return Traced(dtype, joined.shape, tuple(pieces))

    @staticmethod
    def stack(tensors: Sequence["Traced"], dim: int = 0) -> "Traced":
        return Traced.cat([each.unsqueeze(dim) for each in tensors], dim)

    def _cut_as(self, parts: Iterable[torch.Tensor], dim: int) -> tuple["Traced", ...]:
        cuts, start = [], 0
        for part in parts:
            cuts.append(self.narrow(dim, start, part.shape[dim]))
            start += part.shape[dim]
        return tuple(cuts)

    def _reoriented(self, order: Sequence[int | None]) -> "Traced":
        def pick(values: Sequence[Any], new: Any) -> tuple[Any, ...]:
            return tuple(new if dim is None else values[dim] for dim in order)

        pieces = []
        for key, source, box, dims in self.pieces:
            moved = Box(pick(box.offsets, 0), pick(box.sizes, 1))
            pieces.append(TensorPiece(key, source, moved, pick(dims, None)))
        return Traced(self.dtype, torch.Size(pick(self.shape, 1)), tuple(pieces))


def _meta(shape: torch.Size) -> torch.Tensor:
    """A tensor without values, on which torch works out a result's shape."""
    return torch.empty(shape, device="meta")


def _with(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    changed = list(values)
    changed[dim] = value
    return tuple(changed)
