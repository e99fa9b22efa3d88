"""Peer copies on three hosts: network namespaces that this test makes and joins by a bridge."""

import os
import shutil

import torch.distributed as dist

from dcp_ext import Checkpointer, CorruptCheckpointError
from tests.end_to_end.test_two_hosts import join_network, network
from tests.ranks import run_ranks
from tests.run.test_checkpointer_ranks import sharded_at
from tests.support import bits, our_warnings

ADDRESSES = {host: f"10.213.1.{number}" for number, host in enumerate("abc", 1)}


def on_hosts(rank, namespaces, base, hosts, steps, options):
    dist.destroy_process_group()
    join_network(namespaces[hosts[rank]])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    (disk := base / hosts[rank]).mkdir(exist_ok=True)
    os.chdir(disk)
    address = f"tcp://{ADDRESSES[hosts[0]]}:29500"
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=len(hosts))
    with our_warnings(), Checkpointer("run", peer_copies=1, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, sharded_at(step))
        try:
            step = checkpoints.restore(state := sharded_at(0))
        except CorruptCheckpointError as error:
            return str(error).rpartition(": ")[2]
    assert bits(state) == bits(sharded_at(step))
    return step


def test_any_one_disk_may_be_lost_and_with_two_the_mirror_steps_in(tmp_path):
    def job(hosts, steps=(), **options):
        first, *others = run_ranks(
            len(hosts), on_hosts, namespaces, tmp_path, hosts, steps, options
        )
        assert others == [first] * len(others)
        return first

    late = {"mirror": tmp_path / "mirror", "mirror_every": 10}
    with network(ADDRESSES) as namespaces:
        job("aabc", [1], **late)
        job("aabc", [2])
        for lost in "abc":
            shutil.move(tmp_path / lost, tmp_path / "lost")
            assert job("aabc") == job("abc".replace(lost, "")) == 2
            shutil.rmtree(tmp_path / lost)
            shutil.move(tmp_path / "lost", tmp_path / lost)
        for lost in "ab":
            shutil.rmtree(tmp_path / lost)
        assert "no rank can see '__0_0.distcp', '__1_0.distcp'" in job("abc")
        assert job("abc", **late) == 1
