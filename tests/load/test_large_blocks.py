"""Large tensors get large blocks, and a load on more ranks still reads about what it needs."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import extension_registry
from dcp_ext.format.blocks import block_size_for
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.support import MiB, bits, blank, bytes_read, loaded, save, stored_size, weights


@settings(derandomize=True)
@given(st.one_of(st.integers(0, 200 * MiB), st.integers(0, 200).map(MiB.__mul__)))
def test_a_larger_block_costs_two_halves_at_most_5_percent(size):
    block = block_size_for(size, 4 * MiB)
    read_twice = block if size % (2 * block) else 0
    assert block == MiB or read_twice <= 0.05 * size
    assert block % block_size_for(size, 2 * MiB) == 0


def test_common_weights_get_the_largest_blocks():
    shapes = [(2048, 2048), (4096, 4096), (11008, 4096), (14336, 4096), (128_256, 4096)]
    assert {block_size_for(rows * columns * 2, 4 * MiB) for rows, columns in shapes} == {4 * MiB}


def large_state():
    return {"even": weights(2048, 2048), "odd": weights(2600, 4099)}


def load_sharded(rank, path, ranks, dim, locality):
    state = {
        key: distribute_tensor(tensor, cpu_mesh(ranks), [Shard(dim)], src_data_rank=None)
        for key, tensor in large_state().items()
    }
    with bytes_read() as counts:
        assert loaded(state, path, locality=locality) == bits(state)
    return sum(counts)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_more_ranks_read_large_blocks_about_once(tmp_path, compression):
    save(large_state(), tmp_path, compression=compression)
    for ranks, dim, locality in [(2, 0, "off"), (3, 0, "prefer"), (2, 1, "prefer")]:
        read = sum(run_ranks(ranks, load_sharded, tmp_path, ranks, dim, locality))
        assert read < 1.05 * stored_size(tmp_path)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("thread_count", [1, 8])
def test_stock_and_a_reader_with_little_memory_load_them(tmp_path, compression, thread_count):
    state = {"w": weights(2048, 2048, dtype=torch.bfloat16)}
    save(state, tmp_path, compression=compression, thread_count=thread_count)
    assert loaded(state, tmp_path, memory_limit=16 * MiB) == bits(state)
    reader = dcp.FileSystemReader(tmp_path, _extension_registry=extension_registry())
    dcp.load(target := blank(state), storage_reader=reader)
    assert bits(target) == bits(state)
