"""Default groups other than gloo, and values that come from devices, all by stand-ins."""

import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.distributed_c10d import _world
from torch.distributed.fsdp import fully_shard

from dcp_ext import (
    Checkpointer,
    CheckpointError,
    CheckpointWriter,
    LocalitySavePlanner,
    TrainState,
    load_full,
    save_full,
)
from dcp_ext.format.values import load_item
from tests.layouts import Block
from tests.ranks import run_ranks
from tests.runs import own_state
from tests.support import bits, fails_with, load, loaded, our_warnings, save, weights
from tests.training import Training


def before_the_first_step(rank, root):
    """The shards are on the host, as with CPU offload, and the mesh has no backend for that."""

    def fresh(seed):
        torch.manual_seed(seed)
        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
        model = fully_shard(Block(4), mesh=mesh)
        return TrainState(model, torch.optim.AdamW(model.parameters()))

    with Checkpointer(root) as checkpoints:
        checkpoints.save(0, {"net": (saved := fresh(0))})
        checkpoints.restore({"net": (restored := fresh(1))})
    assert bits(restored.model.state_dict()) == bits(saved.model.state_dict())
    assert not restored.optimizer.state


def test_parameters_without_optimizer_state_need_no_collective_on_the_host(tmp_path):
    run_ranks(2, before_the_first_step, tmp_path, backend="cuda:gloo")


def transfers(rank, root):
    batch, batched = dist.batch_isend_irecv, []
    dist.batch_isend_irecv = lambda operations: (batched.append(1), batch(operations))[1]
    dist.send = dist.recv = None
    save_full(root / "a.pt", {rank: weights(5, seed=rank)}, process_group=dist.new_group())
    in_save = len(batched)
    load_full(root / "a.pt", state := {})
    assert len(batched) > in_save
    assert bits(state) == bits({each: weights(5, seed=each) for each in range(3)})
    return in_save


def test_transfers_are_batched_so_that_nccl_needs_one_communicator(tmp_path):
    first, *others = run_ranks(3, transfers, tmp_path)
    assert first == sum(others) > 0


def on_mpi(rank, root):
    _world.pg_map[dist.group.WORLD] = dist.Backend.MPI, dist.PrefixStore("0/", dist.Store())
    with our_warnings() as messages:
        save(state := own_state(rank, 1), root / "plain")
        assert loaded(state, root / "plain") == bits(state)
        with Checkpointer(root / "run") as checkpoints:
            checkpoints.save(1, state)
            checkpoints.restore(target := own_state(rank, 0))
            assert bits(target) == bits(state)
            with pytest.raises(CheckpointError, match=r"MPI.*coordination_group"):
                checkpoints.save(2, state, background=True)
    assert all("MPI" in message for message in messages)
    with fails_with(CheckpointError, "do not share.*MPI"):
        save(state, root / str(rank))
    assert not list((root / "1").iterdir())


def test_a_job_without_a_store_works_on_shared_storage(tmp_path):
    run_ranks(2, on_mpi, tmp_path)


def bound_to_a_device(rank, root):
    dist.group.WORLD.bound_device_id = torch.device("xpu", rank)
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, own_state(rank, 1), background=True)
        checkpoints.restore(state := own_state(rank, 0))
    assert bits(state) == bits(own_state(rank, 1))


def test_the_private_group_does_not_inherit_a_device_id(tmp_path):
    run_ranks(2, bound_to_a_device, tmp_path)


@pytest.mark.parametrize("planner", [LocalitySavePlanner, dcp.DefaultSavePlanner])
def test_metadata_does_not_say_that_the_snapshot_was_pinned(tmp_path, monkeypatch, planner):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: True)
    dcp.save({"w": weights(3)}, storage_writer=CheckpointWriter(tmp_path), planner=planner())
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    assert not metadata.state_dict_metadata["w"].properties.pin_memory


@pytest.fixture
def as_if_on_device_3(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")


@pytest.mark.skipif(torch.cuda.is_available(), reason="It would go to the device.")
@pytest.mark.usefixtures("as_if_on_device_3")
def test_a_device_tensor_inside_a_value_loads_on_a_host_without_devices(tmp_path):
    save({"rates": (torch.tensor(0.5), 1)}, tmp_path)
    load(state := {"rates": None}, tmp_path)
    assert state == {"rates": (torch.tensor(0.5), 1)}


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.usefixtures("as_if_on_device_3")
def test_a_device_tensor_inside_a_value_goes_to_this_ranks_device(monkeypatch, trust):
    torch.save((torch.tensor(0.5),), stream := io.BytesIO())
    devices = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 5)
    monkeypatch.setattr(
        torch.serialization, "default_restore_location", lambda it, at: devices.append(at) or it
    )
    stream.seek(0)
    assert load_item("rates", stream, trust_pickle=trust) == (torch.tensor(0.5),)
    assert devices == ["cuda:5"]


def hybrid_by_process(rank, root):
    training = Training("fsdp1-hybrid", seed=0)
    training.step()
    with Checkpointer(root, background_type="process") as checkpoints:
        checkpoints.save(1, training.state, background=True)
        expected = [training.step() for _ in range(2)]
        checkpoints.restore((resumed := Training("fsdp1-hybrid", seed=1)).state)
    assert [resumed.step() for _ in range(2)] == expected


@pytest.mark.slow
def test_fsdp1_hybrid_shards_reach_the_background_process(tmp_path):
    run_ranks(4, hybrid_by_process, tmp_path)
