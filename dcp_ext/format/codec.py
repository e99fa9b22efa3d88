"""One block to a self-describing frame and back: byte planes, then zstd where it pays.

The top byte of a float (sign and exponent) takes few values while the others are close to noise,
so each byte position is stored as a plane of its own. Where only the top plane shrinks, and its
values lie close together, `folding.py` gets about that size in less time.
"""

import struct

import numpy as np
import torch
import zstandard

from dcp_ext.errors import CorruptCheckpointError, UnsupportedFormatError, is_out_of_memory
from dcp_ext.format import folding
from dcp_ext.tensors.buffers import BLOCK_SIZE, Arena, Bytes, MiB, as_bytes

FRAME_HEADER = struct.Struct("<HHII")  # encoding, number of planes, raw size, body size
MAX_BLOCK_SIZE = 64 * MiB

_RAW, _PLANES, _FOLDED = 0, 1, 2
DIFFERENCE = 3  # only in a delta; see `differences.py`
_SMALLEST_WORTH_COMPRESSING = 1024
_SMALLEST_WORTH_FOLDING = 64 * 1024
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


def raw_header(size: int) -> Bytes:
    return as_bytes(FRAME_HEADER.pack(_RAW, 0, size, size))


def frame_sizes(header: bytes | memoryview) -> tuple[int, int]:
    """The raw size and the body size that a frame's header declares."""
    if len(header) < FRAME_HEADER.size:
        raise CorruptCheckpointError("a frame ends inside its header")
    _, _, raw_size, body_size = FRAME_HEADER.unpack_from(header)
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
        if frame := self._compress(block, views, arena, is_split):
            return frame
        if is_split:
            block = arena.take(len(block))
            _join(list(views), block)
        return [raw_header(len(block)), block]

    def decode(self, frame: Bytes, out: Bytes) -> None:
        """Fills `out`, which must have the frame's raw size."""
        encoding, planes, body = _parse(frame, len(out))
        if encoding == _FOLDED:
            self._unfold(body, planes, out)
        else:
            _join([body] if encoding == _RAW else self._expand(body, planes, len(out)), out)

    def decode_split(self, frame: Bytes, out: Bytes) -> int:
        """Fills `out` with one plane after the other, for a device to join. Returns how many."""
        encoding, planes, body = _parse(frame, len(out))
        if encoding != _PLANES:
            self.decode(frame, out)
            return 1
        np.concatenate(self._expand(body, planes, len(out)), out=out)
        return planes

    def shrink(self, plane: Bytes) -> Bytes:
        """`plane` through zstd, or itself if that is no larger."""
        compressed = self._compressor.compress(plane.data)
        return as_bytes(compressed) if len(compressed) < len(plane) else plane

    def decompress(self, stored: Bytes, size: int, out: Bytes) -> None:
        """Fills the first `size` bytes of `out`. zstd is faster if it has room beyond them."""
        try:
            if zstandard.frame_content_size(stored.data) != size:
                raise CorruptCheckpointError("a compressed plane declares the wrong size")
            if self._decompressor.stream_reader(stored.data).readinto(out.data) != size:
                raise CorruptCheckpointError("a compressed plane has the wrong size")
        except zstandard.ZstdError as error:
            if is_out_of_memory(error):
                raise MemoryError(str(error)) from None
            raise CorruptCheckpointError(f"a plane does not decompress ({error})") from None

    def _compress(
        self, block: Bytes, views: Bytes, arena: Arena, is_split: bool
    ) -> list[Bytes] | None:
        """None if the block is better stored raw."""
        if len(block) < _SMALLEST_WORTH_COMPRESSING:
            return None
        # An odd stride does not fall in step with rows, whose lengths are mostly even.
        samples = [plane[:: len(plane) // _PROBE_SIZE | 1].copy() for plane in views]
        promising = list(map(self._promises, samples))
        if not any(promising):
            return None
        planes, split = len(views), views
        if planes > 1 and not is_split:
            space = arena.take(len(block))
            may_fold = len(block) >= _SMALLEST_WORTH_FOLDING and not any(promising[:-1])
            if may_fold and (body := self._fold(block, planes, samples[-1], space)):
                return _frame(_FOLDED, planes, len(block), body)
            split = self._split(block, space.reshape(planes, -1))
        stored = [
            self.shrink(plane) if compress else plane
            for plane, compress in zip(split, promising, strict=True)
        ]
        table = as_bytes(struct.pack(f"<{planes}I", *map(len, stored)))
        return _frame(_PLANES, planes, len(block), [table, *stored])

    def _promises(self, sample: Bytes) -> bool:
        return len(self._compressor.compress(sample.data)) < len(sample) * _PROBE_MUST_SHRINK_TO

    def _fold(self, block: Bytes, planes: int, sample: Bytes, space: Bytes) -> list[Bytes] | None:
        """A folded frame's body. None if the exponents lie too far apart."""
        if (base := folding.base_for(sample)) is None:
            return None
        columns = folding.column_count(len(block), planes)
        self._scratch.reset()
        tops, scratch = self._scratch.take(2 * columns).reshape(2, -1)
        rest = space[: len(block) - columns]
        folding.fold(block, planes, tops, rest, scratch)
        if (table := folding.pack(tops, base, scratch)) is None:
            return None
        return [rest, table, as_bytes(self._compressor.compress(tops[: columns // 2].data))]

    def _unfold(self, body: Bytes, planes: int, out: Bytes) -> None:
        columns = folding.column_count(len(out), planes)
        if planes == 1 or columns <= 0:
            raise CorruptCheckpointError(f"{len(out)} bytes in {planes} planes cannot be folded")
        table, pairs = folding.split_off_table(body[len(out) - columns :])
        tops = out[:columns]
        self.decompress(pairs, columns // 2, tops)
        folding.unpack(tops, table)
        folding.unfold(out, planes, body[: len(out) - columns])

    def _split(self, block: Bytes, planes: Bytes) -> Bytes:
        # numpy vectorises shifts and narrowing casts, and does not vectorise strided copies.
        words = block.view(f"<u{len(planes)}")
        self._scratch.reset()
        shifted = self._scratch.take(len(block)).view(words.dtype)
        for position, plane in enumerate(planes):
            source = np.right_shift(words, 8 * position, out=shifted) if position else words
            np.copyto(plane, source, casting="unsafe")
        return planes

    def _expand(self, body: Bytes, planes: int, raw_size: int) -> list[Bytes]:
        start = 4 * planes
        sizes = struct.unpack_from(f"<{planes}I", body.data) if len(body) >= start else ()
        if start + sum(sizes) != len(body):
            raise CorruptCheckpointError("a frame's planes do not fill it")
        self._scratch.reset()
        expanded, full = [], raw_size // planes
        for size in sizes:
            plane = stored = body[start : start + size]
            if size != full:
                plane = self._scratch.take(full)
                self.decompress(stored, full, plane)
            expanded.append(plane)
            start += size
        return expanded


def _parse(frame: Bytes, raw_size: int) -> tuple[int, int, Bytes]:
    """A frame's encoding, number of planes and body."""
    body, header = frame[FRAME_HEADER.size :], frame.data
    if frame_sizes(header) != (raw_size, len(body)):
        raise CorruptCheckpointError("a frame's header disagrees with the block table")
    encoding, planes, _, _ = FRAME_HEADER.unpack_from(header)
    if encoding not in (_RAW, _PLANES, _FOLDED):
        raise UnsupportedFormatError(f"block encoding {encoding} needs a newer dcp_ext")
    if encoding == _RAW and len(body) != raw_size:
        raise CorruptCheckpointError("a raw frame is shorter than its block")
    if encoding != _RAW and (planes not in (1, 2, 4, 8) or raw_size % planes):
        raise CorruptCheckpointError(f"a frame of {raw_size} bytes declares {planes} planes")
    return encoding, planes, body


def _frame(encoding: int, planes: int, raw_size: int, body: list[Bytes]) -> list[Bytes] | None:
    """None if the block is no larger."""
    if (size := sum(map(len, body))) >= raw_size:
        return None
    return [as_bytes(FRAME_HEADER.pack(encoding, planes, raw_size, size)), *body]


def _join(planes: list[Bytes], out: Bytes) -> None:
    words = out.view(f"<u{len(planes)}")
    np.copyto(words, planes[-1])
    for plane in reversed(planes[:-1]):
        words *= 256  # faster than a shift
        words |= plane
