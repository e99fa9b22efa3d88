import struct
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dcp_ext import CorruptCheckpointError
from dcp_ext.format.blocks import Block
from dcp_ext.format.codec import FRAME_HEADER, Codec
from dcp_ext.format.differences import (
    changed_words,
    decode_block,
    decode_differences,
    encode_smallest,
    parse_difference,
)
from dcp_ext.tensors.buffers import Arena, as_bytes, checksum, empty_bytes
from dcp_ext.tensors.fingerprints import digests_of_words
from dcp_ext.tensors.views import bytes_of
from tests.deltas import drifting
from tests.support import MiB, weights


def joined(parts):
    return as_bytes(b"".join(map(bytes, parts)))


def whole(block, width):
    return joined(Codec().encode(block, width, Arena(0)))


def smallest(new, old, width, room=1 << 30):
    return smallest_blocks(new, old, len(new), width, room)[0]


def smallest_blocks(new, old, size, width, room=1 << 30):
    rooms, positions = [room] * -(-len(new) // size), changed_words(new, old, width)
    encoded = encode_smallest(new, old, size, width, rooms, Codec(), Arena(0), positions)
    return [(joined(parts), needs_base) for parts, needs_base in encoded]


def digest_of_words(positions, words):
    return digests_of_words(positions, words, [0, len(words)])[0]


def rebuilt(stack, expected):
    block = Block(1, 0, len(stack), 0, len(expected), None, checksum([expected]))
    decode_block(block, stack, out := empty_bytes(len(expected)), Codec())
    return out.tobytes()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from([1, 2, 4, 8]),
    st.integers(1, 70_000),
    st.lists(st.sampled_from([0, 1e-4, 0.03, 0.6, 1]), min_size=1, max_size=4),
    st.sampled_from([2, 256, 1 << 62]),
)
def test_a_stack_rebuilds_its_block_and_no_frame_is_larger_than_a_whole_one(
    width, count, shares, reach
):
    rng = np.random.default_rng(count)
    old = rng.integers(0, 256, count * width, np.uint8)
    stack = whole(old, width)
    for share in shares:
        steps = rng.integers(-reach, reach, count) * (rng.random(count) < share)
        new = (old.view(f"<u{width}") + steps.astype(f"<u{width}")).view(np.uint8)
        frame, needs_base = smallest(new, old, width)
        assert len(frame) <= len(whole(new, width))
        stack, old = np.concatenate([stack, frame]) if needs_base else frame, new
        assert rebuilt(stack, new) == new.tobytes()


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.sampled_from([1, 2, 4, 8]),
    st.lists(st.sampled_from([0, 0, 1e-3, 0.02, 0.3]), min_size=1, max_size=6),
    st.sampled_from([2, 1 << 62]),
    st.integers(0, 4095),
)
def test_blocks_that_are_taken_together_get_the_frames_that_they_get_alone(
    width, shares, reach, missing
):
    rng, size = np.random.default_rng(missing), 4096 * width
    changes = rng.random(4096 * len(shares)) < np.repeat(shares, 4096)
    steps = (rng.integers(1, reach, len(changes)) * changes).astype(f"<u{width}")[missing:]
    old = rng.integers(0, 256, steps.nbytes, np.uint8)
    new = (old.view(steps.dtype) + steps).view(np.uint8)
    starts, parsed = range(0, len(new), size), []
    for start, (frame, needs_base) in zip(
        starts, smallest_blocks(new, old, size, width), strict=True
    ):
        block, before = new[start : start + size], old[start : start + size]
        assert frame.tobytes() == smallest(block, before, width)[0].tobytes()
        if not needs_base:
            before[:] = block
        elif len(frame):
            parsed.append(parse_difference(frame, start, len(block)))
    if parsed:
        for positions, found in decode_differences(parsed, Codec(), missing + 1):
            old.view(steps.dtype)[positions] += found
    assert old.tobytes() == new.tobytes()


@pytest.mark.parametrize("width", [1, 2])
def test_a_dense_difference_of_a_large_block_takes_little_memory(width):
    rng = np.random.default_rng(0)
    old = rng.integers(0, 256, 4 * MiB, np.uint8)
    steps = rng.random(old.size // width) < 0.9
    steps[100_000:400_000] = False
    new = (old.view(f"<u{width}") + steps).view(np.uint8)
    [(parts, _)] = encode_smallest(new, old, new.size, width, [new.size], Codec(), Arena(0), None)
    sparse = encode_smallest(
        new, old, new.size, width, [new.size], Codec(), Arena(0), np.flatnonzero(steps)
    )
    assert joined(parts).tobytes() == joined(sparse[0].parts).tobytes()
    stack, out = joined([whole(old, width), *parts]), empty_bytes(new.size)
    tracemalloc.start()
    try:
        decode_block(
            Block(1, 0, stack.size, 0, out.size, None, checksum([new])), stack, out, Codec()
        )
        assert tracemalloc.get_traced_memory()[1] < 16 * MiB // width + 2 * MiB
    finally:
        tracemalloc.stop()


def test_each_block_takes_the_smallest_of_its_three_forms():
    old, near = (bytes_of(drifting(step, 500, 1000)) for step in (0, 1))
    other, zeros = bytes_of(weights(500, 1000, dtype=torch.bfloat16, seed=9)), old * 0
    assert smallest(old, old, 2)[0].size == 0
    assert smallest(near, old, 2)[0].size < len(old) / 60
    for new in (other, zeros):
        frame, needs_base = smallest(new, old, 2)
        assert (frame.tobytes(), needs_base) == (whole(new, 2).tobytes(), False)
    assert not smallest(near, old, 2, room=100)[1]


def test_a_difference_on_another_base_is_refused():
    first, second, third = (bytes_of(drifting(step, 100, 100)) for step in range(3))
    frame, _ = smallest(third, second, 2)
    with pytest.raises(CorruptCheckpointError, match="not the one that was saved"):
        rebuilt(np.concatenate([whole(first, 2), frame]), third)
    with pytest.raises(CorruptCheckpointError, match="has no base"):
        rebuilt(frame, third)


@pytest.mark.parametrize(
    ("width", "count", "sizes", "planes", "problem"),
    [
        (3, 1, [1, 0, 0, 0, 1, 0, 0], b"\0\2", "width 3"),
        (2, 0, [0] * 6, b"", "0 changes"),
        (2, 1 << 31, [0] * 6, b"", "2147483648 changes"),
        (2, 1, [1, 0, 0, 0, 1, 0], b"\0", "do not fill"),
        (2, 1, [1, 0, 0, 0, 1, 0], b"\xff\2", "beyond its block"),
        (2, 3, [2, 0, 0, 0, 0, 0], b"\0\0", "does not decompress"),
    ],
)
def test_a_malformed_difference_is_damage(width, count, sizes, planes, problem):
    body = struct.pack(f"<QI{len(sizes)}I", 0, count, *sizes) + planes
    frame = as_bytes(FRAME_HEADER.pack(3, width, 300, len(body)) + body)
    with pytest.raises(CorruptCheckpointError, match=problem):
        next(decode_differences([parse_difference(frame, 0, 300)], Codec()))


def test_a_digest_is_the_sum_of_its_parts_and_sees_errors_that_cancel():
    positions, words = np.arange(100_000), np.full(100_000, 7, np.uint16)
    digest = digest_of_words(positions, words)
    halves = (digest_of_words(positions[n::2].copy(), words[n::2]) for n in (0, 1))
    assert sum(halves) % (1 << 64) == digest
    for errors in ([1, -1, 0], [1, -2, 1]):
        wrong = words.copy()
        wrong[5:8] += np.array(errors).astype(np.uint16)
        assert digest_of_words(positions, wrong) != digest
