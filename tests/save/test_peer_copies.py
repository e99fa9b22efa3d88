"""`peer_copies`: each rank's directory stands for a node's disk."""

import collections
import os
import shutil

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint import CheckpointException

from dcp_ext import CorruptCheckpointError, StorageError
from dcp_ext.distributed.point_to_point import Peers
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.save.peer_copies import link_ranks
from tests.cli.support import run
from tests.ranks import run_ranks
from tests.support import MiB, bits, fails_with, flip_bit, loaded, save, warns, weights


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=20), st.integers(1, 6))
def test_each_rank_sends_to_so_many_other_nodes_whose_ranks_share_the_work(nodes, copies):
    links = link_ranks(nodes, copies)
    for rank, own in enumerate(links):
        others = {nodes[each] for each in own.receivers} - {nodes[rank]}
        assert len(others) == len(own.receivers) == min(copies, len(set(nodes)) - 1)
        assert all(rank in links[each].senders for each in own.receivers)
        loads = [len(links[r].senders) for r in range(len(nodes)) if nodes[r] == nodes[rank]]
        assert max(loads) - min(loads) <= 1


def state_of(rank, seed=0):
    return {f"of {rank}": weights((rank % 3) * MiB + 500_000, seed=seed + rank)}


def save_on(rank, paths, options):
    save(state_of(rank), paths[rank], memory_limit=16 * MiB, **options)


def load_on(rank, paths):
    assert loaded(state_of(rank), paths[rank]) == bits(state_of(rank))


def holders(base):
    return collections.Counter(file.name for file in base.glob("*/*.distcp"))


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "copies"), [("abbc", 1), ("abc", 2)])
def test_every_file_is_on_so_many_other_nodes_and_any_of_them_may_go(tmp_path, nodes, copies):
    paths = [tmp_path / node for node in nodes]
    for _ in range(2):  # The second save replaces the first one's copies too.
        run_ranks(len(nodes), save_on, paths, {"peer_copies": copies, "compression": "zstd"})
    assert list(holders(tmp_path).values()) == [copies + 1] * len(nodes)
    run("verify", *sorted(set(paths)))
    for lost in "abc"[:copies]:
        shutil.rmtree(tmp_path / lost)
    run_ranks(len(nodes), load_on, paths)


def damage_and_load(rank, paths):
    save_on(rank, paths, {"peer_copies": 1})
    own, copy = (path / "__1_0.distcp" for path in paths[1:])
    harms = [
        lambda: flip_bit(own, 5000),
        lambda: flip_bit(copy, 3 * MiB),  # Neither is whole, but each block is somewhere.
        lambda: (flip_bit(copy, 3 * MiB), flip_bit(own, own.stat().st_size - 5)),
        lambda: os.truncate(own, 1000),
    ]
    for harm in harms:
        harm() if rank == 0 else None
        dist.barrier()
        load_on(rank, paths)
    flip_bit(copy, 5000) if rank == 0 else None
    dist.barrier()
    with fails_with(CorruptCheckpointError, "fails its checksum"):
        load_on(rank, paths)


def test_a_load_mends_a_damaged_block_a_damaged_table_and_a_short_file(tmp_path):
    run_ranks(3, damage_and_load, [tmp_path / node for node in "abc"])


def test_it_does_nothing_on_shared_storage_and_warns_of_too_few_nodes(tmp_path):
    run_ranks(2, save_on, [tmp_path / "shared/a"] * 2, {"peer_copies": 1})
    assert set(holders(tmp_path / "shared").values()) == {1}
    with warns("peer_copies=2 needs 3 nodes"):
        run_ranks(2, save_on, [tmp_path / "a", tmp_path / "b"], {"peer_copies": 2})
    assert set(holders(tmp_path).values()) == {2}


def fail_to_copy(rank, paths):
    def refusing(pattern):
        def create(directory, name, size, create=LocalDirectory.create):
            if name.startswith(pattern):
                raise StorageError("the disk is full")
            return create(directory, name, size)

        return LocalDirectory, "create", create

    def receive(peers, sender, receive=Peers.receive):
        header, data = receive(peers, sender)
        data[:1] ^= 1
        return header, data

    save_on(rank, paths, {"peer_copies": 1})
    faults = [
        (refusing("__0_"), "disk is full"),
        (refusing("__1_"), "disk is full"),
        ((Peers, "receive", receive), "damaged on its way"),
    ]
    for fault, message in faults:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*fault) if rank == 1 else None
            with pytest.raises(CheckpointException, match=message):
                save(state_of(rank, seed=9), paths[rank], peer_copies=1)
        load_on(rank, paths)


def test_a_copy_that_fails_fails_the_save_and_keeps_the_old_one(tmp_path):
    run_ranks(3, fail_to_copy, [tmp_path / node for node in "abc"])
    assert list(holders(tmp_path).values()) == [2] * 3
