"""A `Checkpointer` for some of a job's ranks."""

import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from dcp_ext import Checkpointer
from tests.ranks import run_ranks
from tests.runs import own_state
from tests.support import MiB, bits, weights


def state_on(mesh, step, seed=0):
    """Shards, a replica, and a value of each rank's own."""
    rank = mesh.get_local_rank()
    shard = weights(4, 3, seed=seed + step + 10 * rank)
    return {
        "sharded": DTensor.from_local(shard, mesh, [Shard(0)], run_check=False),
        "replicated": weights(MiB // 2, seed=seed + step),
        "own": torch.tensor([rank, step]),
    }


def two_groups(rank, root, are_local):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("member", "group"))["member"]
    number = rank % 2  # The groups are the ranks 0 and 2, and 1 and 3.
    disk = root / str(rank // 2 if are_local else 0)
    steps, seed = [[1, 2, 3], [50, 70]][number], 100 * number
    with Checkpointer(disk / str(number), group=mesh.get_group(), stop_on=signal.SIGUSR1) as run:
        for step in steps:
            run.save(step, state_on(mesh, step, seed), background=step != steps[0])
            assert not run.should_save(step + 1000)
        if rank == 2:
            signal.raise_signal(signal.SIGUSR1)
        dist.barrier(dist.new_group([0, 1, 2, 3], use_local_synchronization=True))
        for step in range(2000, 2003):
            run.should_save(step)
            dist.barrier()
        assert run.should_stop == (number == 0)
        state = state_on(mesh, 0)
        assert run.restore(state) == steps[-1]
        assert bits(state) == bits(state_on(mesh, steps[-1], seed))
        assert run.steps() == steps
    dist.barrier()
    # A step knows its ranks by their places in the group, so the other group can go on with it.
    with Checkpointer(disk / str(1 - number), group=mesh.get_group()) as run:
        step = run.restore(state)
        assert bits(state) == bits(state_on(mesh, step, 100 - seed))
    return step


@pytest.mark.parametrize("are_local", [False, True], ids=["shared", "node-local"])
def test_two_groups_save_and_restore_at_once_at_different_steps(tmp_path, are_local):
    assert run_ranks(4, two_groups, tmp_path, are_local) == [70, 3, 70, 3]


def only_some_train(rank, root):
    trainers, other = dist.new_group([1, 2]), dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="that this rank is in"):
            Checkpointer(root, group=trainers)
        return None
    with pytest.raises(ValueError, match="all ranks that take part"):
        Checkpointer(root, group=trainers, coordination_group=dist.group.WORLD)
    for step, options in enumerate(({}, {"coordination_group": other})):
        with Checkpointer(root, group=trainers, **options) as run:
            run.restore(own_state(rank, 0) | {"rank": None})
            run.save(step, own_state(rank, step) | {"rank": rank}, background=True)
            by_rank = run.states_by_rank(step, "rank")
    dist.destroy_process_group(trainers)
    with pytest.raises(ValueError, match="a live process group"):
        run.save(5, {})
    return by_rank


def test_ranks_outside_the_group_take_no_part(tmp_path):
    assert run_ranks(3, only_some_train, tmp_path) == [None, {0: 1, 1: 2}, {0: 1, 1: 2}]


def experts(rank, root, *, saves):
    """Each rank has a mesh of its own, and the job has one rank more when it saves."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("all", "own"))
    group = dist.new_group([1, 2]) if saves else None
    if saves and rank == 0:
        return
    place = rank - saves
    saved = weights(4, seed=place)
    state = {"w": DTensor.from_local(saved.clone() * saves, mesh["own"], [Shard(0)])}
    with Checkpointer(root, group=group) as run:
        run.save(1, state) if saves else run.restore(state)
    assert torch.equal(state["w"].to_local(), saved)


def save_experts(rank, root):
    experts(rank, root, saves=True)


def restore_experts(rank, root):
    experts(rank, root, saves=False)


def test_each_meshs_own_tensor_comes_back_in_a_job_of_only_those_ranks(tmp_path):
    run_ranks(3, save_experts, tmp_path)
    run_ranks(2, restore_experts, tmp_path)
