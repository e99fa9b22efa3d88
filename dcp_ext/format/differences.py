"""Blocks as their differences from earlier ones, and a block rebuilt from a stack of frames.

A difference lists the words that changed: the gaps between them, and the integer steps between
their old and new bits. A float that moves to a neighbouring value takes a step of one, so both
lists hold small numbers, and their byte planes shrink well. Several blocks of a tensor are worked
on at once, so that only zstd is called for each.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.blocks import Block
from dcp_ext.format.codec import DIFFERENCE, FRAME_HEADER, Codec, frame_sizes, split_planes
from dcp_ext.tensors.boxes import Positions
from dcp_ext.tensors.buffers import Arena, Bytes, as_bytes, checksum, cut, empty_bytes
from dcp_ext.tensors.fingerprints import digests_of_words

Words: TypeAlias = npt.NDArray[np.unsignedinteger[Any]]

_BODY_HEADER = struct.Struct("<QI")  # the digest, and the number of changed words
_GAP = np.dtype("<u4")
_SAMPLE_SIZE = 2048
_GLANCE = 250  # words; numpy keeps the interpreter lock for up to 500
_SURELY_SMALLER = 0.8  # than a size that was estimated from a sample
# A change takes some 30 bytes while it is encoded, so denser blocks are taken one at a time.
BYTES_PER_CHANGE = 32


class Difference(NamedTuple):
    """One block's frame, parsed."""

    start: int  # of the block, in bytes of its tensor
    raw_size: int
    width: int  # of a word
    digest: int  # of the changed words' new values; see `digests_of_words`
    changes: int
    planes: list[Bytes]  # of the gaps and then of the steps, as stored


class Encoded(NamedTuple):
    parts: list[Bytes]  # of a block's frame. An unchanged block has none.
    needs_base: bool


def encode_smallest(
    data: Bytes,
    base: Bytes,
    block_size: int,
    width: int,
    rooms: Sequence[int],
    codec: Codec,
    arena: Arena,
    positions: Positions | None,
) -> list[Encoded]:
    """Each block of `data` as unchanged, as a difference or whole, whichever is smallest.

    `width` is a word's size, and `rooms` the most bytes that each difference may take. `positions`
    are those of the words that differ from `base`, or None if they are too many to hold at once.
    """
    words, blocks = np.dtype(f"<u{width}"), cut(data, block_size)
    frames: Iterator[list[Bytes] | None]
    if positions is None:
        pairs = zip(blocks, cut(base, block_size), strict=True)
        frames = (_dense_frame(new.view(words), old.view(words), codec) for new, old in pairs)
    else:
        frames = _frames(data.view(words), base.view(words), positions, block_size, codec)
    return [
        _smallest(block.view(words), frame, room, codec, arena)
        for block, frame, room in zip(blocks, frames, rooms, strict=True)
    ]


def seems_sparse(data: Bytes, base: Bytes, width: int) -> bool:
    """Whether a sample shows few enough changes for `changed_words` to be worth a try."""
    new, old = data.view(f"<u{width}"), base.view(f"<u{width}")
    stride = len(new) // _GLANCE | 1
    return stride * sum((new[::stride] != old[::stride]).tolist()) <= data.size // BYTES_PER_CHANGE


def changed_words(data: Bytes, base: Bytes, width: int) -> Positions | None:
    """The `positions` for `encode_smallest`."""
    differs = data.view(f"<u{width}") != base.view(f"<u{width}")
    is_sparse = np.count_nonzero(differs) <= data.size // BYTES_PER_CHANGE
    return np.flatnonzero(differs) if is_sparse else None


def frames_of(stack: Bytes) -> Iterator[Bytes]:
    while stack.size:
        size = FRAME_HEADER.size + frame_sizes(stack.data)[1]
        yield stack[:size]
        stack = stack[size:]


def starts_whole(stack: Bytes) -> bool:
    """If not, it was cut off at a step whose values the reader holds."""
    return stack.size >= FRAME_HEADER.size and FRAME_HEADER.unpack_from(stack.data)[0] != DIFFERENCE


def decode_block(block: Block, stored: Bytes, out: Bytes, codec: Codec) -> None:
    """Fills `out` from one frame, or from a whole one and the differences that follow it."""
    if block.rebuilt is None:
        codec.decode(stored, out)
        return
    if not starts_whole(stored):
        raise CorruptCheckpointError("a difference has no base")
    whole, *differences = frames_of(stored)
    codec.decode(whole, out)
    for frame in differences:
        positions, steps = decode_differences([parse_difference(frame, 0, out.size)], codec)
        out.view(steps.dtype)[positions] += steps
    if checksum([out]) != block.rebuilt:
        raise CorruptCheckpointError(
            f"block {block.number}, rebuilt from its base, is not the one that was saved"
        )


def parse_difference(frame: Bytes, start: int, raw_size: int) -> Difference:
    body = frame[FRAME_HEADER.size :]
    if frame_sizes(frame.data) != (raw_size, body.size) or body.size < _BODY_HEADER.size:
        raise CorruptCheckpointError("a difference's header disagrees with the block table")
    encoding, width, _, _ = FRAME_HEADER.unpack_from(frame.data)
    if encoding != DIFFERENCE or width not in (1, 2, 4, 8) or raw_size % width:
        raise CorruptCheckpointError(f"a difference has encoding {encoding} and width {width}")
    digest, changes = _BODY_HEADER.unpack_from(body.data)
    if not 0 < changes <= raw_size // width:
        raise CorruptCheckpointError(f"a difference declares {changes} changes")
    planes = split_planes(body[_BODY_HEADER.size :], _GAP.itemsize + width)
    return Difference(start, raw_size, width, digest, changes, planes)


def decode_differences(of_blocks: Sequence[Difference], codec: Codec) -> tuple[Positions, Words]:
    """The ascending positions of the changed words in their tensor, and the steps to add to them.

    The blocks must be in order, and have words of one width.
    """
    width, edges = of_blocks[0].width, [0, *itertools.accumulate(d.changes for d in of_blocks)]
    gaps = _joined([d.planes[: _GAP.itemsize] for d in of_blocks], edges, np.int64, codec)
    gaps += 1
    # A block's first gap counts from its start. Here it is to count from the change before.
    last = 0
    for block, at, span in zip(of_blocks, edges, np.add.reduceat(gaps, edges[:-1]), strict=False):
        if span > block.raw_size // width:
            raise CorruptCheckpointError("a difference reaches beyond its block")
        gaps[at] += block.start // width - 1 - last
        last = block.start // width - 1 + int(span)
    zigzag = _joined([d.planes[_GAP.itemsize :] for d in of_blocks], edges, f"<u{width}", codec)
    return np.cumsum(gaps, out=gaps), (zigzag >> 1) ^ -(zigzag & 1)


def _smallest(
    block: Words, difference: list[Bytes] | None, room: int, codec: Codec, arena: Arena
) -> Encoded:
    if difference == []:
        return Encoded([], True)
    if difference and _size(difference) > min(room, block.nbytes):
        difference = None
    if difference and _is_surely_smaller(_size(difference), block, codec):
        return Encoded(difference, True)
    whole = codec.encode(block.view(np.uint8), block.itemsize, arena)
    if difference and _size(difference) < _size(whole):
        return Encoded(difference, True)
    return Encoded(whole, False)


def _dense_frame(new: Words, old: Words, codec: Codec) -> list[Bytes] | None:
    """None if most words have changed, and a sample shows that the whole block is smaller."""
    differs = new != old
    if np.count_nonzero(differs) > len(new) // 2:
        stride = len(new) // _SAMPLE_SIZE | 1
        steps = _zigzag(new[::stride] - old[::stride])
        if sum(_sizes_by_plane(steps, codec)) >= sum(_sizes_by_plane(new[::stride], codec)):
            return None
    return next(_frames(new, old, np.flatnonzero(differs), new.nbytes, codec))


def _is_surely_smaller(size: int, block: Words, codec: Codec) -> bool:
    """Than the whole block. A sample of its lowest plane mostly settles that."""
    stride = len(block) // _SAMPLE_SIZE | 1
    estimates = itertools.accumulate(_sizes_by_plane(block[::stride], codec))
    return any(size < _SURELY_SMALLER * stride * estimate for estimate in estimates)


def _sizes_by_plane(sample: Words, codec: Codec) -> Iterator[int]:
    planes = sample.copy().view(np.uint8).reshape(len(sample), -1).T
    return (codec.shrink(as_bytes(plane.tobytes())).size for plane in planes)


def _frames(
    new: Words, old: Words, positions: Positions, block_size: int, codec: Codec
) -> Iterator[list[Bytes]]:
    """Each block's difference, given the positions of all changes. It overwrites those."""
    width, starts = new.itemsize, range(0, len(new), block_size // new.itemsize)
    edges = [*positions.searchsorted(starts).tolist(), len(positions)]
    values = new.take(positions)
    steps = _zigzag(values - old.take(positions))
    gaps = np.empty(len(positions), _GAP)
    np.subtract(positions[1:], positions[:-1], out=gaps[1:], casting="unsafe")
    gaps -= 1
    positions &= starts.step - 1 if len(starts) > 1 else -1  # Several blocks are powers of two.
    firsts = [low for low, high in itertools.pairwise(edges) if low < high]
    gaps[firsts] = positions[firsts]
    digests = digests_of_words(positions, values, edges)
    by_block = zip(_planes(gaps, edges, codec), _planes(steps, edges, codec), strict=True)
    for at, (of_gaps, of_steps) in enumerate(by_block):
        planes, changes = [*of_gaps, *of_steps], edges[at + 1] - edges[at]
        head = _BODY_HEADER.pack(digests[at], changes)
        head += struct.pack(f"<{len(planes)}I", *map(len, planes))
        raw_size = min(block_size, new.nbytes - starts[at] * width)
        header = FRAME_HEADER.pack(DIFFERENCE, width, raw_size, len(head) + _size(planes))
        yield [as_bytes(header + head), *planes] if changes else []


def _zigzag(steps: Words) -> Words:
    """0, -1, 1, -2 become 0, 1, 2, 3."""
    signs = steps.view(f"<i{steps.itemsize}") >> (8 * steps.itemsize - 1)
    steps <<= 1
    steps ^= signs.view(steps.dtype)
    return steps


def _planes(words: Words, edges: Sequence[int], codec: Codec) -> Iterator[list[Bytes]]:
    """For each block, from the lowest byte up. Those above its largest word's are left empty."""
    firsts = [low for low, high in itertools.pairwise(edges) if low < high]
    largest = dict(zip(firsts, np.maximum.reduceat(words, firsts).tolist(), strict=True))
    used = {low: -(-word.bit_length() // 8) for low, word in largest.items()}
    planes = [
        (words >> 8 * byte if byte else words).astype(np.uint8)
        for byte in range(max(used.values(), default=0))
    ]
    for low, high in itertools.pairwise(edges):
        stored = [codec.shrink(plane[low:high]) for plane in planes[: (low < high) and used[low]]]
        yield stored + [empty_bytes(0)] * (words.itemsize - len(stored))


def _joined(
    by_block: Sequence[list[Bytes]], edges: Sequence[int], dtype: npt.DTypeLike, codec: Codec
) -> npt.NDArray[Any]:
    """The words whose stored planes these are, from the highest plane down."""
    words, plane = None, empty_bytes(edges[-1])
    for of_blocks in reversed([*zip(*by_block, strict=True)]):
        if words is None and not any(map(len, of_blocks)):
            continue
        for stored, (low, high) in zip(of_blocks, itertools.pairwise(edges), strict=True):
            if stored.size:
                codec.expand(stored, plane[low:high])
            else:
                plane[low:high] = 0
        if words is None:
            words = plane.astype(dtype)
        else:
            words <<= 8
            words |= plane
    return np.zeros(edges[-1], dtype) if words is None else words


def _size(parts: list[Bytes]) -> int:
    return sum(map(len, parts))
