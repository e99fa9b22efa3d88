"""Blocks to self-describing frames and back: byte planes, then zstd where it pays.

The top byte of a float (sign and exponent) takes few values while the others are close to noise,
so each byte position is stored as a plane of its own. Where only the top plane shrinks, and its
values lie close together, `folding.py` gets about that size with less work, but with several times
as many calls.
"""

import itertools
import struct
from typing import NamedTuple

import numpy as np
import torch
import zstandard

from dcp_ext.errors import CorruptCheckpointError, UnsupportedFormatError, is_out_of_memory
from dcp_ext.format import folding
from dcp_ext.tensors.buffers import BLOCK_SIZE, Arena, Bytes, MiB, as_bytes, cut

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


class _Probe(NamedTuple):
    """What a sample says of some blocks."""

    compressible: list[bool]  # by plane
    base: int | None  # for folding, if that suits them


class Codec:
    """Encodes and decodes frames. Not thread-safe: each thread has its own."""

    def __init__(self, block_size: int = BLOCK_SIZE, *, folds: bool = True) -> None:
        self._folds = folds
        self._compressor = zstandard.ZstdCompressor(compression_params=_ZSTD)
        self._decompressor = zstandard.ZstdDecompressor()
        self._scratch = Arena(block_size)  # Larger blocks work too, in fresh memory.

    def encode(self, block: Bytes, planes: int, arena: Arena) -> list[Bytes]:
        """The parts of `block`'s frame. They may be views of `block` and of `arena`."""
        if block.size < _SMALLEST_WORTH_COMPRESSING:
            return [raw_header(block.size), block]
        return self.encode_blocks(block, block.size, planes, arena)[0]

    def encode_blocks(
        self, data: Bytes, block_size: int, planes: int, arena: Arena, *, is_split: bool = False
    ) -> list[list[Bytes]]:
        """The frames of blocks that follow each other in a tensor. One probe serves them all.

        With `is_split`, a device has already put each block's bytes in the order of their planes.
        """
        probe = self._probe(data, block_size, planes, is_split)
        frames = []
        for block in cut(data, block_size):
            frame = self._compress(block, probe, arena, is_split)
            if is_split and not frame:  # A raw frame has the bytes in their own order.
                split, block = block.reshape(planes, -1), arena.take(block.size)
                _join(list(split), block)
            frames.append(frame or [raw_header(block.size), block])
        return frames

    def decode(self, frame: Bytes, out: Bytes) -> None:
        """Fills `out`, which must have the frame's raw size."""
        self._decode(*_parse(frame, out.size), out)

    def decode_split(self, frame: Bytes, out: Bytes) -> int:
        """Fills `out` with one plane after the other, for a device to join. Returns how many."""
        encoding, planes, body = _parse(frame, out.size)
        if encoding != _PLANES:
            self._decode(encoding, planes, body, out)
            return 1
        for stored, plane in zip(split_planes(body, planes), out.reshape(planes, -1), strict=True):
            self.expand(stored, plane)
        return planes

    def shrink(self, plane: Bytes) -> Bytes:
        """`plane` through zstd, or itself if that is no larger."""
        compressed = self._compressor.compress(plane.data)
        return as_bytes(compressed) if len(compressed) < len(plane) else plane

    def expand(self, stored: Bytes, plane: Bytes) -> None:
        """Fills `plane` from what `shrink` gave."""
        if stored.size == plane.size:
            plane[:] = stored
        else:
            self._decompress(stored, plane.size, plane)

    def _decompress(self, stored: Bytes, size: int, out: Bytes) -> None:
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

    def _probe(self, data: Bytes, block_size: int, planes: int, is_split: bool) -> _Probe:
        """Compresses a sample of each plane, to learn which shrink and whether folding suits."""
        if data.size < _SMALLEST_WORTH_COMPRESSING:
            return _Probe([False] * planes, None)
        # An odd stride does not fall in step with rows, whose lengths are mostly even.
        block_size = min(block_size, data.size)
        stride = block_size // planes // _PROBE_SIZE | 1
        views: Bytes
        if is_split:
            blocks = data[: data.size - data.size % block_size].reshape(-1, block_size)
            views = blocks.reshape(len(blocks), planes, -1).swapaxes(0, 1)
        else:
            views = data.reshape(-1, planes).T
        samples = views[..., ::stride].copy().reshape(planes, -1)
        compressible = [
            len(self._compressor.compress(sample.data)) < sample.size * _PROBE_MUST_SHRINK_TO
            for sample in samples
        ]
        may_fold = planes > 1 and not is_split and block_size >= _SMALLEST_WORTH_FOLDING
        folds = self._folds and may_fold and compressible[-1] and not any(compressible[:-1])
        return _Probe(compressible, folding.base_for(samples[-1]) if folds else None)

    def _compress(
        self, block: Bytes, probe: _Probe, arena: Arena, is_split: bool
    ) -> list[Bytes] | None:
        """Returns the block's frame, or None if it is better stored raw."""
        planes, size, split = len(probe.compressible), block.size, block
        if size < _SMALLEST_WORTH_COMPRESSING or True not in probe.compressible:
            return None
        if planes > 1 and not is_split:
            split = arena.take(size)
            may_fold = probe.base is not None and size >= _SMALLEST_WORTH_FOLDING
            if may_fold and (body := self._fold(block, planes, probe.base or 0, split)):
                return _frame(_FOLDED, planes, size, body)
            _split(block, split.reshape(planes, -1))
        stored = [
            self.shrink(plane) if compress else plane
            for plane, compress in zip(split.reshape(planes, -1), probe.compressible, strict=True)
        ]
        table = as_bytes(struct.pack(f"<{planes}I", *map(len, stored)))
        return _frame(_PLANES, planes, size, [table, *stored])

    def _decode(self, encoding: int, planes: int, body: Bytes, out: Bytes) -> None:
        if encoding == _RAW:
            out[:] = body
        elif encoding == _FOLDED:
            self._unfold(body, planes, out)
        else:
            expanded, full = split_planes(body, planes), out.size // planes
            for at, stored in enumerate(expanded):
                if stored.size != full:
                    expanded[at] = self._scratch.take(full)
                    self.expand(stored, expanded[at])
            _join(expanded, out)
            self._scratch.reset()

    def _fold(self, block: Bytes, planes: int, base: int, space: Bytes) -> list[Bytes] | None:
        """A folded frame's body. None if the exponents lie too far apart."""
        columns = folding.column_count(block.size, planes)
        self._scratch.reset()
        tops, scratch = self._scratch.take(2 * columns).reshape(2, -1)
        rest = space[: block.size - columns]
        folding.fold(block, planes, tops, rest, scratch)
        if (table := folding.pack(tops, base, scratch)) is None:
            return None
        return [rest, table, as_bytes(self._compressor.compress(tops[: columns // 2].data))]

    def _unfold(self, body: Bytes, planes: int, out: Bytes) -> None:
        columns = folding.column_count(out.size, planes)
        if planes == 1 or columns <= 0:
            raise CorruptCheckpointError(f"{out.size} bytes in {planes} planes cannot be folded")
        table, pairs = folding.split_off_table(body[out.size - columns :])
        tops = out[:columns]
        self._decompress(pairs, columns // 2, tops)
        folding.unpack(tops, table)
        folding.unfold(out, planes, body[: out.size - columns])


def split_planes(body: Bytes, planes: int) -> list[Bytes]:
    """The stored planes that follow a table of their sizes."""
    start = 4 * planes
    sizes = struct.unpack_from(f"<{planes}I", body.data) if body.size >= start else ()
    if start + sum(sizes) != body.size:
        raise CorruptCheckpointError("a frame's planes do not fill it")
    edges = itertools.accumulate(sizes, initial=start)
    return [body[low:high] for low, high in itertools.pairwise(edges)]


def _parse(frame: Bytes, raw_size: int) -> tuple[int, int, Bytes]:
    """A frame's encoding, number of planes and body."""
    body, header = frame[FRAME_HEADER.size :], frame.data
    if frame_sizes(header) != (raw_size, body.size):
        raise CorruptCheckpointError("a frame's header disagrees with the block table")
    encoding, planes, _, _ = FRAME_HEADER.unpack_from(header)
    if encoding not in (_RAW, _PLANES, _FOLDED):
        raise UnsupportedFormatError(f"block encoding {encoding} needs a newer dcp_ext")
    if encoding == _RAW and body.size != raw_size:
        raise CorruptCheckpointError("a raw frame is shorter than its block")
    if encoding != _RAW and (planes not in (1, 2, 4, 8) or raw_size % planes):
        raise CorruptCheckpointError(f"a frame of {raw_size} bytes declares {planes} planes")
    return encoding, planes, body


def _frame(encoding: int, planes: int, raw_size: int, body: list[Bytes]) -> list[Bytes] | None:
    """Puts a header before `body`. Returns None if the raw block would be no larger."""
    if (size := sum(map(len, body))) >= raw_size:
        return None
    return [as_bytes(FRAME_HEADER.pack(encoding, planes, raw_size, size)), *body]


def _split(block: Bytes, planes: Bytes) -> None:
    """Puts byte i of each element of `block` into `planes[i]`."""
    # numpy vectorises narrowing casts, and not strided copies. So each plane is cast from words
    # that begin one byte later, which leaves out the last element.
    width, count = planes.shape
    words = np.ndarray((width, count - 1), f"<u{width}", block.data, strides=(1, width))
    np.copyto(planes[:, :-1], words, casting="unsafe")
    planes[:, -1] = block[-width:]


def _join(planes: list[Bytes], out: Bytes) -> None:
    words = out.view(f"<u{len(planes)}")
    np.copyto(words, planes[-1])
    for plane in reversed(planes[:-1]):
        words *= 256  # faster than a shift
        words |= plane
