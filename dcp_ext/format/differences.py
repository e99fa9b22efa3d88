"""A block as its difference from an earlier one, and a block rebuilt from a stack of frames.

A difference lists the words that changed: the gaps between them, and the integer steps between
their old and new bits. A float that moves to a neighbouring value takes a step of one, so both
lists hold small numbers, and their byte planes shrink well.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.blocks import Block
from dcp_ext.format.codec import DIFFERENCE, FRAME_HEADER, Codec, frame_sizes
from dcp_ext.tensors.buffers import Arena, Bytes, as_bytes, checksum, empty_bytes
from dcp_ext.tensors.fingerprints import digest_of_words

Words: TypeAlias = npt.NDArray[np.unsignedinteger[Any]]

_BODY_HEADER = struct.Struct("<QI")  # the digest, and the number of changed words
_GAP = np.dtype("<u4")
_SAMPLE_SIZE = 2048
_SURELY_SMALLER = 0.8  # than a size that was estimated from a sample


class Difference(NamedTuple):
    positions: npt.NDArray[np.int64]  # of words in the block, ascending
    steps: Words  # to be added, modulo the width
    digest: int  # of the changed words' new values; see `digest_of_words`


def encode_smallest(
    block: Bytes, base: Bytes, width: int, room: int, codec: Codec, arena: Arena
) -> tuple[list[Bytes], bool]:
    """The parts of `block`'s frame, and whether it needs `base`. An unchanged block has no frame.

    `width` is a word's size, and `room` the most bytes that a difference may take.
    """
    new, old = block.view(f"<u{width}"), base.view(f"<u{width}")
    differs = new != old
    if not (count := np.count_nonzero(differs)):
        return [], True
    stride = len(new) // _SAMPLE_SIZE | 1
    estimate = stride * _size(_planes(new[::stride].copy(), codec))
    if count > len(new) // 2:  # Then a difference takes several times as long as a whole block.
        steps = _planes(_zigzag(new[::stride] - old[::stride]), codec)
        room = room if stride * _size(steps) < estimate else 0
    frame = _frame(new, old, np.flatnonzero(differs), codec) if room > 0 else None
    if frame is None or _size(frame) > min(room, len(block)):
        return codec.encode(block, width, arena), False
    if _size(frame) < _SURELY_SMALLER * estimate:
        return frame, True
    whole = codec.encode(block, width, arena)
    return (frame, True) if _size(frame) < _size(whole) else (whole, False)


def frames_of(stack: Bytes) -> Iterator[Bytes]:
    while len(stack):
        size = FRAME_HEADER.size + frame_sizes(stack.data)[1]
        yield stack[:size]
        stack = stack[size:]


def starts_whole(stack: Bytes) -> bool:
    """If not, it was cut off at a step whose values the reader holds."""
    return len(stack) >= FRAME_HEADER.size and FRAME_HEADER.unpack_from(stack.data)[0] != DIFFERENCE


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
        positions, steps, _ = decode_difference(frame, len(out), codec)
        out.view(steps.dtype)[positions] += steps
    if checksum([out]) != block.rebuilt:
        raise CorruptCheckpointError(
            f"block {block.number}, rebuilt from its base, is not the one that was saved"
        )


def decode_difference(frame: Bytes, raw_size: int, codec: Codec) -> Difference:
    body = frame[FRAME_HEADER.size :]
    if frame_sizes(frame.data) != (raw_size, len(body)) or len(body) < _BODY_HEADER.size:
        raise CorruptCheckpointError("a difference's header disagrees with the block table")
    encoding, width, _, _ = FRAME_HEADER.unpack_from(frame.data)
    if encoding != DIFFERENCE or width not in (1, 2, 4, 8) or raw_size % width:
        raise CorruptCheckpointError(f"a difference has encoding {encoding} and width {width}")
    digest, count = _BODY_HEADER.unpack_from(body.data)
    if not 0 < count <= raw_size // width:
        raise CorruptCheckpointError(f"a difference declares {count} changes")
    planes = _split(body[_BODY_HEADER.size :], _GAP.itemsize + width)
    positions = _joined(planes[: _GAP.itemsize], count, codec).astype(np.int64)
    positions[1:] += 1
    np.cumsum(positions, out=positions)
    if positions[-1] >= raw_size // width:
        raise CorruptCheckpointError("a difference reaches beyond its block")
    zigzag = _joined(planes[_GAP.itemsize :], count, codec)
    steps: Any = (zigzag >> 1) ^ -(zigzag & 1)
    return Difference(positions, steps, digest)


def _frame(new: Words, old: Words, positions: npt.NDArray[np.int64], codec: Codec) -> list[Bytes]:
    values = new.take(positions)
    gaps = positions.astype(_GAP)
    gaps[1:] -= gaps[:-1] + 1
    planes = [*_planes(gaps, codec), *_planes(_zigzag(values - old.take(positions)), codec)]
    head = _BODY_HEADER.pack(digest_of_words(positions, values), len(positions))
    head += struct.pack(f"<{len(planes)}I", *map(len, planes))
    header = FRAME_HEADER.pack(DIFFERENCE, new.itemsize, new.nbytes, len(head) + _size(planes))
    return [as_bytes(header + head), *planes]


def _zigzag(steps: Words) -> Words:
    """0, -1, 1, -2 become 0, 1, 2, 3."""
    signs = steps.view(f"<i{steps.itemsize}") >> (8 * steps.itemsize - 1)
    zigzag: Words = (steps << 1) ^ signs.view(steps.dtype)
    return zigzag


def _planes(words: Words, codec: Codec) -> list[Bytes]:
    """From the lowest byte up. Those above the largest word's are left empty."""
    used = -(-int(words.max()).bit_length() // 8)
    stored = [codec.shrink((words >> 8 * byte).astype(np.uint8)) for byte in range(used)]
    return stored + [empty_bytes(0)] * (words.itemsize - used)


def _split(body: Bytes, planes: int) -> list[Bytes]:
    start = 4 * planes
    sizes = struct.unpack_from(f"<{planes}I", body.data) if len(body) >= start else ()
    if start + sum(sizes) != len(body):
        raise CorruptCheckpointError("a difference's planes do not fill it")
    return [body[start : (start := start + size)] for size in sizes]


def _joined(planes: list[Bytes], count: int, codec: Codec) -> Words:
    words = np.zeros(count, f"<u{len(planes)}")
    for byte, stored in enumerate(planes):
        if len(plane := stored):
            if len(stored) != count:
                codec.decompress(stored, count, plane := empty_bytes(count))
            words |= plane.astype(words.dtype) << 8 * byte if byte else plane
    return words


def _size(parts: list[Bytes]) -> int:
    return sum(map(len, parts))
