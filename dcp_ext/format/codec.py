"""One block to a self-describing frame and back: byte planes, then zstd where it pays.

The top byte of a float (sign and exponent) takes few values while the others are close to noise,
so each byte position is stored as a plane of its own.
"""

import struct
from collections.abc import Sequence

import numpy as np
import torch
import zstandard

from dcp_ext.errors import CorruptCheckpointError, UnsupportedFormatError
from dcp_ext.format.buffers import BLOCK_SIZE, Arena, Bytes, MiB, as_bytes

FRAME_HEADER = struct.Struct("<HHII")  # encoding, number of planes, raw size, body size
MAX_BLOCK_SIZE = 64 * MiB

_RAW, _PLANES = 0, 1
_SMALLEST_WORTH_COMPRESSING = 1024
_PROBE_SIZE = 4096
_PROBE_MUST_SHRINK_TO = 0.97

# Planes shrink by entropy coding alone. Match search costs both time and size, so it is starved.
_ZSTD = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST,
    min_match=7,
    hash_log=6,
    chain_log=6,
    search_log=1,
    window_log=17,
)


def plane_count(dtype: torch.dtype) -> int:
    return dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize


def frame_sizes(header: bytes | Bytes) -> tuple[int, int]:
    """The raw size and the body size that a frame's header declares."""
    if len(header) < FRAME_HEADER.size:
        raise CorruptCheckpointError("a frame ends inside its header")
    _, _, raw_size, body_size = FRAME_HEADER.unpack_from(bytes(header[: FRAME_HEADER.size]))
    if not body_size <= raw_size <= MAX_BLOCK_SIZE:
        raise CorruptCheckpointError(f"a frame declares {body_size} bytes that hold {raw_size}")
    return raw_size, body_size


class Codec:
    """Encodes and decodes frames. Not thread-safe: each thread has its own."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(compression_params=_ZSTD)
        self._decompressor = zstandard.ZstdDecompressor()
        self._scratch = Arena(BLOCK_SIZE)

    def encode(
        self, block: Bytes, planes: int, arena: Arena, *, is_split: bool = False
    ) -> list[Bytes]:
        """The parts of `block`'s frame. They may be views of `block` and of `arena`.

        With `is_split`, a device has already put the block's bytes in the order of their planes.
        """
        views = block.reshape(planes, -1) if is_split else block.reshape(-1, planes).T
        if len(block) >= _SMALLEST_WORTH_COMPRESSING:
            promising = [self._promises(plane) for plane in views]
            if any(promising):
                split = views if is_split else self._split(block, planes, arena)
                stored = [
                    self._shrink(plane) if compress else plane
                    for plane, compress in zip(split, promising, strict=True)
                ]
                table = struct.pack(f"<{planes}I", *map(len, stored))
                body_size = len(table) + sum(map(len, stored))
                if body_size < len(block):
                    header = FRAME_HEADER.pack(_PLANES, planes, len(block), body_size)
                    return [as_bytes(header + table), *stored]
        if is_split:
            block = arena.take(len(block))
            self._join(list(views), block)
        return [as_bytes(FRAME_HEADER.pack(_RAW, 0, len(block), len(block))), block]

    def decode(self, frame: Bytes, out: Bytes) -> None:
        """Fills `out`, which must have the frame's raw size."""
        self._join(self._planes_of(frame, len(out)), out)

    def decode_split(self, frame: Bytes, out: Bytes) -> int:
        """Fills `out` with one plane after the other, for a device to join. Returns how many."""
        planes = self._planes_of(frame, len(out))
        np.concatenate(planes, out=out)
        return len(planes)

    def _planes_of(self, frame: Bytes, raw_size: int) -> list[Bytes]:
        body = frame[FRAME_HEADER.size :]
        if frame_sizes(frame) != (raw_size, len(body)):
            raise CorruptCheckpointError("a frame's header disagrees with the block table")
        encoding, planes, _, _ = FRAME_HEADER.unpack_from(frame.data)
        if encoding == _PLANES:
            return self._expand(body, planes, raw_size)
        if encoding != _RAW:
            raise UnsupportedFormatError(f"block encoding {encoding} needs a newer dcp_ext")
        if len(body) != raw_size:
            raise CorruptCheckpointError("a raw frame is shorter than its block")
        return [body]

    def _promises(self, plane: Bytes) -> bool:
        # An odd stride does not fall in step with rows, whose lengths are mostly even.
        sample = plane[:: len(plane) // _PROBE_SIZE | 1].tobytes()
        return len(self._compressor.compress(sample)) < len(sample) * _PROBE_MUST_SHRINK_TO

    def _shrink(self, plane: Bytes) -> Bytes:
        compressed = self._compressor.compress(plane.data)
        return as_bytes(compressed) if len(compressed) < len(plane) else plane

    def _split(self, block: Bytes, planes: int, arena: Arena) -> Sequence[Bytes]:
        if planes == 1:
            return [block]
        # numpy vectorises shifts and narrowing casts, and does not vectorise strided copies.
        words = block.view(f"<u{planes}")
        self._scratch.reset()
        shifted = self._scratch.take(len(block)).view(words.dtype)
        split = arena.take(len(block)).reshape(planes, -1)
        for position, plane in enumerate(split):
            source = np.right_shift(words, 8 * position, out=shifted) if position else words
            np.copyto(plane, source, casting="unsafe")
        return list(split)

    def _expand(self, body: Bytes, planes: int, raw_size: int) -> list[Bytes]:
        start = 4 * planes
        if planes not in (1, 2, 4, 8) or raw_size % planes or len(body) < start:
            raise CorruptCheckpointError(f"a frame of {raw_size} bytes declares {planes} planes")
        sizes = struct.unpack_from(f"<{planes}I", body.data)
        if start + sum(sizes) != len(body):
            raise CorruptCheckpointError("a frame's planes do not fill it")
        expanded = []
        for size in sizes:
            expanded.append(self._expand_plane(body[start : start + size], raw_size // planes))
            start += size
        return expanded

    def _expand_plane(self, stored: Bytes, size: int) -> Bytes:
        if len(stored) == size:
            return stored
        try:
            if zstandard.frame_content_size(stored.data) != size:
                raise CorruptCheckpointError("a compressed plane declares the wrong size")
            return as_bytes(self._decompressor.decompress(stored.data))
        except zstandard.ZstdError as error:
            raise CorruptCheckpointError(f"a plane does not decompress ({error})") from None

    def _join(self, planes: list[Bytes], out: Bytes) -> None:
        words = out.view(f"<u{len(planes)}")
        np.copyto(words, planes[-1])
        for plane in reversed(planes[:-1]):
            np.left_shift(words, 8, out=words)
            np.bitwise_or(words, plane, out=words)
