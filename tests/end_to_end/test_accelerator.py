"""Round trips on real hardware. `test_device_path.py` runs the same pipeline without any."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from dcp_ext import CheckpointReader, CheckpointWriter, LocalityLoadPlanner, LocalitySavePlanner
from tests.ranks import run_ranks
from tests.support import MiB, bits, blank, loaded, save, weights

pytestmark = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")


def on_device(rank):
    device = torch.accelerator.current_accelerator()
    return {
        "replicated": weights(3 * MiB, dtype=torch.bfloat16).to(device),
        "strided": weights(900, 700).to(device).t(),
        "per rank": weights(9, seed=rank).to(device),
        "one element": weights(1, 4).to(device)[:, 0],
    }


def sharing_one_device(rank, path, compression):
    torch.accelerator.set_device_index(0)
    state = on_device(rank)
    mesh = init_device_mesh(state["strided"].device.type, (2,), backend_override={0: "gloo"})
    local = weights(1500, 1000, seed=rank).to(state["strided"].device)
    state["sharded"] = DTensor.from_local(local, mesh, [Shard(0)])
    save(state, path, compression=compression)
    assert loaded(state, path) == bits(state)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_two_gloo_ranks_on_one_device(tmp_path, compression):
    run_ranks(2, sharing_one_device, tmp_path, compression)


def over_the_devices_backend(rank, path):
    state = on_device(rank)
    group = dist.new_group(backend=dist.get_default_backend_for_device(state["strided"].device))
    writer, target = CheckpointWriter(path, compression="zstd"), blank(state)
    dcp.save(state, storage_writer=writer, planner=LocalitySavePlanner(), process_group=group)
    reader = CheckpointReader(path, process_group=group)
    dcp.load(target, storage_reader=reader, planner=LocalityLoadPlanner(), process_group=group)
    assert bits(target) == bits(state)


def test_one_rank_on_the_devices_own_backend(tmp_path):
    run_ranks(1, over_the_devices_backend, tmp_path)


def test_a_snapshot_is_pinned_and_complete_when_stage_returns(tmp_path):
    state = on_device(0)
    expected, snapshot = bits(state), CheckpointWriter(tmp_path).stage(state)
    for value in state.values():
        value.zero_()
    assert all(value.is_pinned() for value in snapshot.values())
    assert bits(snapshot) == expected
