"""The pure planning steps, at sizes that real ranks cannot reach here."""

import random

import pytest
import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

from dcp_ext.planning.replicas import Facts, assign
from dcp_ext.planning.transfers import connected_ranks


@pytest.mark.parametrize("world_size", [2, 3, 4, 64, 512])
@pytest.mark.parametrize("seed", range(3))
def test_replicated_tensors_are_stored_once_evenly_and_in_few_slices(world_size, seed):
    rng = random.Random(seed)
    shapes = [(rng.choice([1, 3, 2048]), 4096, rng.randint(100, 900)) for _ in range(1 + 10 * seed)]
    state = {str(n): torch.empty(shape, device="meta") for n, shape in enumerate(shapes)}
    items = create_default_local_save_plan(state, True).items
    facts = [Facts(sliceable_keys=frozenset(state))] * world_size
    shares = assign([items] * world_size, facts, "once", to_lowest_rank=False, may_slice=True)
    loads = [sum(i.tensor_data.chunk.sizes.numel() for i in share.originals) for share in shares]
    large = sum(tensor.numel() for tensor in state.values())
    copied = sum(i.tensor_data.chunk.sizes.numel() for i in shares[-1].replicas)
    assert sum(loads) == large
    assert max(loads) + copied <= 1.2 * large / world_size + 2**16
    assert sum(len(share.originals) for share in shares) <= len(state) + 2 * world_size


def test_ranks_that_exchange_nothing_share_no_group():
    links = [(0, (0, 2)), (1, (1, 3)), (4, (2,)), (2, (0, 2))]
    assert sorted(connected_ranks(links)) == [(0, 2, 4), (1, 3)]
