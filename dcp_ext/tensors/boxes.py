"""Arithmetic between boxes of a tensor and ranges of its row-major elements."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

Positions: TypeAlias = npt.NDArray[np.int64]


class Box(NamedTuple):
    """A rectangular part of a tensor, such as a shard."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def empty(cls, dimensions: int) -> "Box":
        return cls.whole((0,) * dimensions)

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def intersection(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = map(min, self.stops(), other.stops())
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def lies_within(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.sizes) and all(map(int.__le__, self.stops(), shape))

    def span(self, shape: Sequence[int]) -> range:
        """From the box's first element to its last, within a row-major tensor of `shape`."""
        first = last = 0
        for extent, offset, size in zip(shape, self.offsets, self.sizes, strict=True):
            first = first * extent + offset
            last = last * extent + offset + size - 1
        return range(first, last + 1) if self.volume else range(0)

    def locate(
        self, positions: Positions, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[Positions | slice, Positions]:
        """Which of the ascending row-major `positions` in `shape` lie in the box.

        With them come their offsets in a tensor that holds the box, with these `strides`.
        """
        span = self.span(shape)
        low, high = positions.searchsorted([span.start, span.stop])
        rest = positions[low:high]
        steps = [math.prod(self.sizes[dim + 1 :]) for dim in range(len(shape))]
        if len(span) == self.volume and steps == list(strides):
            return slice(low, high), rest - span.start
        offsets, is_inside = np.zeros(len(rest), np.int64), np.ones(len(rest), bool)
        for dim in range(len(shape) - 1, 0, -1):
            above = rest // shape[dim]
            at = rest - above * shape[dim]
            at -= self.offsets[dim]
            is_inside &= at.view(np.uint64) < self.sizes[dim]
            offsets += at if strides[dim] == 1 else at * strides[dim]
            rest = above
        inside = np.flatnonzero(is_inside)
        rows = rest.take(inside) - self.offsets[0]
        return inside + low, offsets.take(inside) + rows * strides[0]

    def relative_to(self, outer: "Box") -> "Box":
        return Box(tuple(map(int.__sub__, self.offsets, outer.offsets)), self.sizes)

    def permuted(self, order: Sequence[int]) -> "Box":
        offsets, sizes = self
        return Box(tuple(offsets[dim] for dim in order), tuple(sizes[dim] for dim in order))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.offsets, self.stops()))

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.slices]

    def stops(self) -> Iterator[int]:
        return map(int.__add__, self.offsets, self.sizes)


def hull(boxes: Sequence[Box]) -> Box:
    """The smallest box that holds them all."""
    starts = tuple(map(min, zip(*(box.offsets for box in boxes), strict=True)))
    stops = map(max, zip(*(box.stops() for box in boxes), strict=True))
    return Box(starts, tuple(stop - start for start, stop in zip(starts, stops, strict=True)))


def overlap(boxes: Sequence[Box]) -> bool:
    """Whether any two boxes meet. It sweeps along the dimension that is cut most often."""
    boxes = [box for box in boxes if box.volume]
    if len(boxes) < 2 or not boxes[0].sizes:
        return len(boxes) > 1
    dim = max(range(len(boxes[0].sizes)), key=lambda dim: len({box.offsets[dim] for box in boxes}))
    still_open: list[Box] = []
    for box in sorted(boxes, key=lambda box: box.offsets[dim]):
        start = box.offsets[dim]
        still_open = [
            other for other in still_open if other.offsets[dim] + other.sizes[dim] > start
        ]
        if any(map(box.intersection, still_open)):
            return True
        still_open.append(box)
    return False


def fill(boxes: Sequence[Box], volume: int) -> bool:
    """Whether boxes that lie within something of this volume cover all of it, once."""
    return sum(box.volume for box in boxes) == volume and not overlap(boxes)


def boxes_of_range(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The boxes that make up elements `start` to `stop`, in order. Each is contiguous."""
    if not shape:
        yield from [Box((), ())] * (stop - start)
        return
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        dim, stride = next(
            (dim, stride)
            for dim, stride in enumerate(strides)
            if start % stride == 0 and stride <= stop - start
        )
        count = min((stop - start) // stride, shape[dim] - offsets[dim])
        yield Box(offsets, (*[1] * dim, count, *shape[dim + 1 :]))
        start += count * stride


def box_of(chunk: ChunkStorageMetadata) -> Box:
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


class Cut(NamedTuple):
    """Chunks a dimension into `groups`, each of those into `parts`, and keeps each `part`."""

    dim: int
    parts: int
    part: int
    groups: int = 1


def boxes_of_cuts(
    shape: Sequence[int], cuts: Sequence[Cut]
) -> Iterator[tuple[tuple[int, ...], Box]]:
    """Applies the cuts in turn. Yields each box that is left: its offsets, and its local box."""
    kept = [[range(size)] if size else [] for size in shape]
    for dim, parts, part, groups in cuts:
        whole = range(sum(map(len, kept[dim])))
        wanted = [_chunk(_chunk(whole, groups, group), parts, part) for group in range(groups)]
        kept[dim] = _selected(kept[dim], wanted)
    for runs in itertools.product(*map(_with_positions, kept)):
        local = Box(tuple(at for at, _ in runs), tuple(len(run) for _, run in runs))
        yield tuple(run.start for _, run in runs), local


def _chunk(whole: range, parts: int, part: int) -> range:
    """As `torch.chunk` cuts, with empty chunks at the end."""
    size = -(-len(whole) // parts)
    return whole[part * size : (part + 1) * size]


def _with_positions(runs: Sequence[range]) -> list[tuple[int, range]]:
    return list(zip(itertools.accumulate(map(len, runs), initial=0), runs, strict=False))


def _selected(runs: Sequence[range], wanted: Sequence[range]) -> list[range]:
    """The elements at the `wanted` positions of the joined `runs`, in as few runs as can be."""
    selected: list[range] = []
    for positions, (at, run) in itertools.product(wanted, _with_positions(runs)):
        if part := run[max(positions.start - at, 0) : max(positions.stop - at, 0)]:
            follows = selected and selected[-1].stop == part.start
            selected.append(range(selected.pop().start, part.stop) if follows else part)
    return selected
