"""Which rank stores what, also at sizes that real ranks cannot reach here."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

from dcp_ext.planning.replicas import RankStateInfo, assign


@pytest.mark.parametrize("world_size", [2, 3, 4, 64, 512])
@pytest.mark.parametrize("seed", range(3))
def test_replicated_tensors_are_stored_once_evenly_and_in_few_slices(world_size, seed):
    rng = random.Random(seed)
    shapes = [(rng.choice([1, 3, 2048]), 4096, rng.randint(100, 900)) for _ in range(1 + 10 * seed)]
    state = {str(n): torch.empty(shape, device="meta") for n, shape in enumerate(shapes)}
    items = create_default_local_save_plan(state, True).items
    infos = [RankStateInfo(sliceable_keys=frozenset(state))] * world_size
    shares = assign([items] * world_size, infos, "once", to_lowest_rank=False, may_slice=True)
    loads = [sum(i.tensor_data.chunk.sizes.numel() for i in share.originals) for share in shares]
    large = sum(tensor.numel() for tensor in state.values())
    copied = sum(i.tensor_data.chunk.sizes.numel() for i in shares[-1].replicas)
    assert sum(loads) == large
    assert max(loads) + copied <= 1.2 * large / world_size + 2**16
    assert sum(len(share.originals) for share in shares) <= len(state) + 2 * world_size


def items_of(**sizes):
    state = {
        key: torch.empty(size, dtype=torch.uint8, device="meta") for key, size in sizes.items()
    }
    return create_default_local_save_plan(state, True).items


def keys(items):
    return [item.index.fqn for item in items]


@given(
    sizes=st.lists(st.sampled_from([1, 5000, 3 << 20, 40 << 20]), min_size=1, max_size=5),
    nodes=st.lists(st.sampled_from("abc"), min_size=1, max_size=6),
    replicas=st.sampled_from(["once", "node", "rank"]),
    to_lowest_rank=st.booleans(),
)
def test_every_byte_has_one_original_and_the_copies_that_were_asked_for(
    sizes, nodes, replicas, to_lowest_rank
):
    sizes = {str(number): size for number, size in enumerate(sizes)}
    infos = [RankStateInfo(node, sliceable_keys=frozenset(sizes)) for node in nodes]
    items = [items_of(**sizes)] * len(nodes)
    shares = assign(items, infos, replicas, to_lowest_rank=to_lowest_rank, may_slice=True)
    for key, size in sizes.items():
        end = 0
        originals = [i for share in shares for i in share.originals if i.index.fqn == key]
        for original in sorted(originals, key=lambda item: item.index.offset):
            assert original.tensor_data.chunk.offsets == (end,)
            end += original.tensor_data.chunk.sizes[0]
            holders = [
                node
                for node, share in zip(nodes, shares, strict=True)
                for item in share.originals + share.replicas
                if item == original
            ]
            if size < 1 << 20 or replicas == "rank":
                assert holders == nodes
            elif replicas == "node":
                assert sorted(holders) == sorted(set(nodes))
            else:
                assert len(holders) == 1
        assert end == size


def test_values_that_differ_are_all_stored_and_the_lowest_ranks_is_the_original():
    items = [[], items_of(rng=8, same=8), items_of(rng=8, same=8)]
    infos = [
        RankStateInfo(),
        *(RankStateInfo(fingerprints={"rng": rank, "same": 7}) for rank in (1, 2)),
    ]
    shares = assign(items, infos, "once", to_lowest_rank=False, may_slice=True)
    assert [keys(share.originals) for share in shares] == [[], ["rng", "same"], []]
    assert [keys(share.own_values) for share in shares] == [[], [], ["rng"]]
    assert [keys(share.replicas) for share in shares] == [[], [], ["same"]]


def test_a_planner_that_needs_whole_items_gets_no_slices():
    items, infos = items_of(big=64 << 20), RankStateInfo(sliceable_keys=frozenset(["big"]))
    shares = assign([items] * 4, [infos] * 4, "once", to_lowest_rank=False, may_slice=False)
    assert [item for share in shares for item in share.originals] == items


def test_a_small_change_on_one_rank_moves_no_large_item():
    large = items_of(a=8 << 20, b=3 << 20, c=3 << 20)
    infos = [RankStateInfo(sliceable_keys=frozenset("abc"))] * 2

    def placed(*own_sizes):
        items = [large + items_of(**{f"own{rank}": size}) for rank, size in enumerate(own_sizes)]
        shares = assign(items, infos, "once", to_lowest_rank=False, may_slice=True)
        return [[item for item in share.originals if item.index.fqn in "abc"] for share in shares]

    assert placed(800, 808) == placed(808, 800) == placed(4000, 8)
