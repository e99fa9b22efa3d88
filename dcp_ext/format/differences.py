"""Blocks as their differences from earlier ones, and a block rebuilt from a stack of frames.

A difference lists the words that changed: the gaps between them, and the integer steps between
their old and new bits. A float that moves to a neighbouring value takes a step of one, so both
lists hold small numbers, and their byte planes shrink well. Several blocks of a tensor are worked
on at once, so that only zstd is called for each.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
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
# A change takes some 30 bytes while it is worked on, so dense ones are taken a piece at a time.
BYTES_PER_CHANGE = 32
_PIECE = 96 * 1024


class DifferenceFrame(NamedTuple):
    """One block's difference, parsed but not yet expanded."""

    start: int  # of the block, in bytes of its tensor
    raw_size: int
    width: int  # of a word
    digest: int  # of the changed words' new values; see `digests_of_words`
    changes: int
    planes: list[Bytes]  # of the gaps and then of the steps, as stored


class Encoded(NamedTuple):
    """What a delta stores for one block."""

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
        frames = _sparse_frames(data.view(words), base.view(words), positions, block_size, codec)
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
    """Returns the positions of the words that differ, or None if they are too many to hold."""
    differs = data.view(f"<u{width}") != base.view(f"<u{width}")
    is_sparse = np.count_nonzero(differs) <= data.size // BYTES_PER_CHANGE
    return np.flatnonzero(differs) if is_sparse else None


def frames_of(stack: Bytes) -> Iterator[Bytes]:
    while stack.size:
        size = FRAME_HEADER.size + frame_sizes(stack.data)[1]
        yield stack[:size]
        stack = stack[size:]


def starts_whole(stack: Bytes) -> bool:
    """Whether the stack begins with a whole frame. If not, the reader holds its base."""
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
        for positions, steps in decode_differences([parse_difference(frame, 0, out.size)], codec):
            out.view(steps.dtype)[positions] += steps
    if checksum([out]) != block.rebuilt:
        raise CorruptCheckpointError(
            f"block {block.number}, rebuilt from its base, is not the one that was saved"
        )


def parse_difference(frame: Bytes, start: int, raw_size: int) -> DifferenceFrame:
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
    return DifferenceFrame(start, raw_size, width, digest, changes, planes)


def decode_differences(
    of_blocks: Sequence[DifferenceFrame], codec: Codec, most_at_once: int = _PIECE
) -> Iterator[tuple[Positions, Words]]:
    """The ascending positions of the changed words in their tensor, and the steps to add to them.

    The blocks must be in order, and have words of one width.
    """
    width, edges = of_blocks[0].width, [0, *itertools.accumulate(d.changes for d in of_blocks)]
    of_gaps = _expanded([each.planes[: _GAP.itemsize] for each in of_blocks], edges, codec)
    of_steps = _expanded([each.planes[_GAP.itemsize :] for each in of_blocks], edges, codec)
    by_first, block, end = dict(zip(edges, of_blocks, strict=False)), of_blocks[0], 0
    for start in range(0, edges[-1], most_at_once):
        piece = slice(start, start + most_at_once)
        gaps = _joined(of_gaps, piece, np.int64)
        gaps += 1
        firsts = [0, *(first - start for first in edges[:-1] if start < first < piece.stop)]
        spans = np.add.reduceat(gaps, firsts).tolist()
        gaps[0] += end - 1  # `end` is just past the last change so far.
        for first, span in zip(firsts, spans, strict=True):
            if start + first in by_first:  # A block's first gap counts from the block's start.
                block = by_first[start + first]
                gaps[first] += block.start // width - end
                end = block.start // width
            end += span
            if end > (block.start + block.raw_size) // width:
                raise CorruptCheckpointError("a difference reaches beyond its block")
        zigzag = _joined(of_steps, piece, f"<u{width}")
        yield np.cumsum(gaps, out=gaps), (zigzag >> 1) ^ -(zigzag & 1)


def _smallest(
    block: Words, difference: list[Bytes] | None, room: int, codec: Codec, arena: Arena
) -> Encoded:
    """Chooses between a block's `difference`, which may take `room` bytes, and its whole frame."""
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
    """One block's difference, a piece at a time. None if the whole block seems smaller."""
    starts = range(0, len(new), _PIECE)
    changes = sum(int(np.count_nonzero(new[at:][:_PIECE] != old[at:][:_PIECE])) for at in starts)
    if changes > len(new) // 2 and not _steps_seem_smaller(new, old, codec):
        return None
    # The planes that stay zero take no memory, since they are never written.
    gap_planes, step_planes = (np.zeros((count, changes), np.uint8) for count in (4, new.itemsize))
    used, digest, done, last = [0, 0], 0, 0, -1
    for at in starts:
        positions = at + np.flatnonzero(new[at:][:_PIECE] != old[at:][:_PIECE])
        if len(positions):
            values, gaps, steps = _changes(new, old, positions)
            gaps[0], last = positions[0] - last - 1, positions[-1]
            digest += digests_of_words(positions, values, [0, len(values)])[0]
            for kind, (words, planes) in enumerate(((gaps, gap_planes), (steps, step_planes))):
                count = _bytes_in(int(words.max()))
                used[kind] = max(used[kind], count)
                for byte, plane in enumerate(_low_planes(words, count)):
                    planes[byte, done : done + len(plane)] = plane
            done += len(positions)
    of_gaps = _stored(gap_planes[: used[0]], _GAP.itemsize, codec)
    of_steps = _stored(step_planes[: used[1]], new.itemsize, codec)
    return _frame(new, digest % (1 << 64), changes, [*of_gaps, *of_steps])


def _steps_seem_smaller(new: Words, old: Words, codec: Codec) -> bool:
    stride = len(new) // _SAMPLE_SIZE | 1
    steps = _zigzag(new[::stride] - old[::stride])
    return sum(_sizes_by_plane(steps, codec)) < sum(_sizes_by_plane(new[::stride], codec))


def _is_surely_smaller(size: int, block: Words, codec: Codec) -> bool:
    """Whether a sample shows that `size` bytes are fewer than the whole block would take."""
    stride = len(block) // _SAMPLE_SIZE | 1
    estimates = itertools.accumulate(_sizes_by_plane(block[::stride], codec))
    return any(size < _SURELY_SMALLER * stride * estimate for estimate in estimates)


def _sizes_by_plane(sample: Words, codec: Codec) -> Iterator[int]:
    planes = sample.copy().view(np.uint8).reshape(len(sample), -1).T
    return (codec.shrink(as_bytes(plane.tobytes())).size for plane in planes)


def _sparse_frames(
    new: Words, old: Words, positions: Positions, block_size: int, codec: Codec
) -> Iterator[list[Bytes]]:
    """Each block's difference, from the positions of all changes, which it overwrites."""
    starts = range(0, len(new), block_size // new.itemsize)
    edges = [*positions.searchsorted(starts).tolist(), len(positions)]
    values, gaps, steps = _changes(new, old, positions)
    positions &= starts.step - 1 if len(starts) > 1 else -1  # Several blocks are powers of two.
    firsts = [low for low, high in itertools.pairwise(edges) if low < high]
    gaps[firsts] = positions[firsts]
    digests = digests_of_words(positions, values, edges)
    by_block = zip(_planes(gaps, edges, codec), _planes(steps, edges, codec), strict=True)
    for at, (of_gaps, of_steps) in enumerate(by_block):
        block, changes = new[starts[at] :][: starts.step], edges[at + 1] - edges[at]
        yield _frame(block, digests[at], changes, [*of_gaps, *of_steps])


def _changes(new: Words, old: Words, positions: Positions) -> tuple[Words, Words, Words]:
    """The new values, the gaps and the steps. The first gap is left for the caller to set."""
    values, gaps = new.take(positions), np.empty(len(positions), _GAP)
    np.subtract(positions[1:], positions[:-1], out=gaps[1:], casting="unsafe")
    gaps -= 1
    return values, gaps, _zigzag(values - old.take(positions))


def _frame(block: Words, digest: int, changes: int, planes: list[Bytes]) -> list[Bytes]:
    """The parts of a difference's frame. An unchanged block has none."""
    if not changes:
        return []
    head = _BODY_HEADER.pack(digest, changes) + struct.pack(f"<{len(planes)}I", *map(len, planes))
    header = FRAME_HEADER.pack(DIFFERENCE, block.itemsize, block.nbytes, len(head) + _size(planes))
    return [as_bytes(header + head), *planes]


def _zigzag(steps: Words) -> Words:
    """Makes small signed steps small words, in place: 0, -1, 1, -2 become 0, 1, 2, 3."""
    signs = steps.view(f"<i{steps.itemsize}") >> (8 * steps.itemsize - 1)
    steps <<= 1
    steps ^= signs.view(steps.dtype)
    return steps


def _planes(words: Words, edges: Sequence[int], codec: Codec) -> Iterator[list[Bytes]]:
    """The stored planes of each block's words."""
    firsts = [low for low, high in itertools.pairwise(edges) if low < high]
    largest = np.maximum.reduceat(words, firsts).tolist()
    used = dict(zip(firsts, map(_bytes_in, largest), strict=True))
    planes = _low_planes(words, max(used.values(), default=0))
    for low, high in itertools.pairwise(edges):
        own = [plane[low:high] for plane in planes[: used[low] if low < high else 0]]
        yield _stored(own, words.itemsize, codec)


def _bytes_in(word: int) -> int:
    return -(-word.bit_length() // 8)


def _low_planes(words: Words, count: int) -> list[Bytes]:
    return [(words >> 8 * byte if byte else words).astype(np.uint8) for byte in range(count)]


def _stored(planes: Iterable[Bytes], width: int, codec: Codec) -> list[Bytes]:
    """Shrinks `planes`, the lowest first, and adds empty ones for the bytes that are all zero."""
    stored = list(map(codec.shrink, planes))
    return stored + [empty_bytes(0)] * (width - len(stored))


def _expanded(by_block: Sequence[list[Bytes]], edges: Sequence[int], codec: Codec) -> list[Bytes]:
    """Each plane for all blocks together, from the lowest up to the last that is not empty."""
    by_byte = [*zip(*by_block, strict=True)]
    while len(by_byte) > 1 and not any(map(len, by_byte[-1])):
        by_byte.pop()
    planes = [empty_bytes(edges[-1]) for _ in by_byte]
    for plane, of_blocks in zip(planes, by_byte, strict=True):
        for stored, (low, high) in zip(of_blocks, itertools.pairwise(edges), strict=True):
            if stored.size:
                codec.expand(stored, plane[low:high])
            else:
                plane[low:high] = 0
    return planes


def _joined(planes: list[Bytes], piece: slice, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """The words in `piece`, put together from their planes."""
    words = planes[-1][piece].astype(dtype)
    for plane in reversed(planes[:-1]):
        words <<= 8
        words |= plane[piece]
    return words


def _size(parts: list[Bytes]) -> int:
    return sum(map(len, parts))
