"""The read loop, on a file in memory that notes its requests."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from dcp_ext.engine.pipeline import Pipeline
from dcp_ext.engine.read_loop import ReadQueue, Sink, coalesce
from dcp_ext.engine.resources import Budget
from dcp_ext.format.blocks import Block
from dcp_ext.tensors.buffers import as_bytes, checksum
from tests.support import MiB, weights

KiB = 1024
CONTENT = as_bytes(weights(6 * MiB).numpy().tobytes())

sizes = st.sampled_from([1, 300, 200 * KiB, MiB])
gaps = st.sampled_from([0, 0, 0, 64, 16 * KiB, 16 * KiB + 1])
layouts = st.lists(st.tuples(gaps, sizes), max_size=20)


def blocks_of(layout):
    blocks, end = [], 0
    for number, (gap, size) in enumerate(layout):
        start, end = end + gap, end + gap + size
        blocks.append(Block(number, start, size, 0, size, checksum([CONTENT[start:end]])))
    return blocks


class File:
    def __init__(self, is_local, damaged=()):
        self.is_local, self.damaged, self.requests, self.repeated = is_local, damaged, 0, []

    def read_into(self, offset, buffers):
        self.requests += 1
        for buffer in buffers:
            buffer[:] = CONTENT[offset : offset + len(buffer)]
            buffer[0] ^= offset in self.damaged
            offset += len(buffer)

    def read_again(self, key, block, buffer):
        self.repeated.append(block.offset)
        buffer[:] = CONTENT[block.offset : block.offset + block.size]


class Keeping(Sink):
    def __init__(self):
        self.taken = []

    def take(self, run, stored, worker):
        assert [block.number - run[0].number for block in run] == list(range(len(run)))
        for block, content in zip(run, stored, strict=True):
            self.taken.append(content.tobytes() == CONTENT[block.offset :][: block.size].tobytes())


@given(layouts, st.sampled_from([MiB, 4 * MiB]))
def test_groups_keep_the_order_and_are_as_large_as_the_limit_and_the_gaps_allow(layout, limit):
    blocks = blocks_of(layout)
    groups = [
        ([block for _, block, _ in group], cost)
        for group, cost in coalesce([(None, block, block.size) for block in blocks], limit)
    ]
    assert [block for group, _ in groups for block in group] == blocks
    for group, cost in groups:
        assert cost == group[-1].offset + group[-1].size - group[0].offset <= 1.15 * limit
        assert all(layout[block.number][0] <= 16 * KiB for block in group[1:])
    for (_, cost), ([first, *_], _) in itertools.pairwise(groups):
        assert layout[first.number][0] > 16 * KiB or cost + first.size > limit


def test_a_request_never_goes_backwards_but_a_message_may():
    reads = [(None, block, block.size) for block in reversed(blocks_of([(0, 9)] * 3))]
    assert [len(list(coalesce(reads, MiB, adjacent=each))) for each in (True, False)] == [3, 1]


@given(layouts, st.booleans(), st.sampled_from([1, 3]), st.data())
def test_each_block_arrives_once_and_intact_before_its_callback(layout, is_local, threads, data):
    blocks = blocks_of(layout)
    damaged = [block.offset for block in blocks if data.draw(st.booleans())]
    file, arrived = File(is_local, damaged), []
    with Pipeline(Budget(threads, MiB, 4 * MiB)) as pipeline:
        queue = ReadQueue(pipeline)
        for start in range(0, len(blocks), 3):
            queue.read(file, sink := Keeping(), blocks[start : start + 3])
            queue.then(lambda sink=sink: arrived.extend(sink.taken))
        queue.flush()
    assert (arrived, sorted(file.repeated)) == ([True] * len(blocks), damaged)


def test_small_items_of_a_remote_file_share_a_request():
    file = File(is_local=False)
    with Pipeline(Budget(1, 4 * MiB, 8 * MiB)) as pipeline:
        queue = ReadQueue(pipeline)
        for block in blocks_of([(0, 40 * KiB)] * 200):
            queue.read(file, Sink(), [block])
        queue.flush()
    assert file.requests == 2
