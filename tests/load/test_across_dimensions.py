"""Resharding from rows to columns: the rank that reads a block sends each peer only its part."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from dcp_ext import CheckpointError, CorruptCheckpointError
from dcp_ext.distributed.point_to_point import Peers
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.views import Layout, bytes_of, parts_within
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.support import (
    MiB,
    bits,
    bytes_read,
    data_files,
    fails_with,
    flip_bit,
    load,
    save,
    stored_size,
    weights,
)


def sharded(wholes, mesh, *placements):
    return {
        key: distribute_tensor(whole, mesh, placements, src_data_rank=None)
        for key, whole in wholes.items()
    }


def zeros(wholes, dtype=None):
    return {key: torch.zeros_like(whole, dtype=dtype) for key, whole in wholes.items()}


def rows_to_columns(rank, root):
    wholes = {f"{n}": weights(1024, 1024, dtype=torch.bfloat16, seed=n) for n in range(3)}
    wholes["large"] = weights(4000, 1500)
    mesh, figures = cpu_mesh(dist.get_world_size()), []
    save(sharded(wholes, mesh, Shard(0)), root / "plain")
    save(sharded(wholes, mesh, Shard(0)), root / "zstd", compression="zstd")
    wholes["large"][::7, ::5] += 1
    save(sharded(wholes, mesh, Shard(0)), root / "delta", base=root / "zstd")
    for name in ("delta", "zstd", "plain"):
        target = sharded(zeros(wholes), mesh, Shard(1))
        with bytes_read() as counts:
            report = load(target, root / name, memory_limit=16 * MiB)
        assert bits(target) == bits(sharded(wholes, mesh, Shard(1)))
        wholes["large"] = weights(4000, 1500)
        needed = sum(each.to_local().nbytes for each in target.values())
        figures.append((report.peer_bytes / needed, sum(counts)))
    return figures


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [4, 8])
def test_a_rank_receives_only_its_columns_and_storage_is_read_once(tmp_path, ranks):
    by_kind = zip(*run_ranks(ranks, rows_to_columns, tmp_path), strict=True)
    sizes = {name: stored_size(tmp_path / name) for name in ("delta", "zstd", "plain")}
    sizes["delta"] += sizes["zstd"]
    for by_rank, size in zip(by_kind, sizes.values(), strict=True):
        received, read = zip(*by_rank, strict=True)
        assert max(received) == pytest.approx((ranks - 1) / ranks, rel=0.02)
        assert sum(read) == pytest.approx(size, rel=0.01)


def other_layouts(rank, root):
    wholes = {f"cube {n}": weights(37, 5, 3001, seed=n) for n in range(2)}
    wholes |= {f"narrow {n}": weights(9, 3, 2, seed=n) for n in range(2)}
    line, square = cpu_mesh(4), cpu_mesh(2, 2)
    layouts = [(line, Shard(1)), (line, Shard(2)), (line, Shard(0))]
    layouts += [(square, Replicate(), Shard(2)), (square, Shard(0), Shard(1))]
    for number, (before, after) in enumerate(itertools.permutations(layouts, 2)):
        state = sharded(wholes, *before)
        save(state | {"tied": state["cube 0"]}, path := root / str(number))
        dtype = torch.float64 if number % 2 else None
        expected = {key: whole.to(dtype) for key, whole in wholes.items()}
        expected["tied"] = expected["cube 0"]
        load(target := sharded(zeros(expected), *after), path)
        assert bits(target) == bits(sharded(expected, *after))


@pytest.mark.slow
def test_uneven_replicated_tied_and_cast_targets_get_their_parts(tmp_path):
    run_ranks(4, other_layouts, tmp_path)


def damaged(rank, root):
    wholes, mesh = {"w": weights(1024, 1024)}, cpu_mesh(2)
    save(sharded(wholes, mesh, Shard(0)), root)
    send = Peers.send

    def spoiling(self, ranks, header, data):
        send(self, ranks, header, data ^ 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Peers, "send", spoiling)
        with fails_with(CorruptCheckpointError, "on its way from another rank"):
            load(sharded(zeros(wholes), mesh, Shard(1)), root)
    if rank == 0:
        flip_bit(data_files(root)[1], 100_000)
    dist.barrier()
    with fails_with(CheckpointError, "fails its checksum"):
        load(sharded(zeros(wholes), mesh, Shard(1)), root)


def test_damage_in_storage_or_to_a_part_on_its_way_is_found(tmp_path):
    run_ranks(2, damaged, tmp_path)


@given(st.data())
def test_the_parts_of_consecutive_blocks_make_up_a_box(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)))
    offsets = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    sizes = [data.draw(st.integers(1, size - at)) for size, at in zip(shape, offsets, strict=True)]
    box, whole, step = (
        Box(offsets, tuple(sizes)),
        weights(*shape),
        4 * data.draw(st.integers(1, 20)),
    )
    joined = b""
    for start in range(0, whole.nbytes, step):
        block = bytes_of(whole)[start : start + step]
        first, views = parts_within(box, Layout(whole.dtype, shape), start, block)
        assert not views or first == len(joined)
        joined += b"".join(map(np.ndarray.tobytes, views))
    assert joined == box.of(whole).numpy().tobytes()
