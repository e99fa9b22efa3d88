"""Checkpointer on several ranks: agreement, node-local disks, and an object store."""

import itertools
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import Checkpointer, CheckpointError, StateMismatchError, StorageError
from tests.ranks import run_ranks
from tests.runs import folders, run_of, state_at, unwritable
from tests.support import bits, data_files, flip_bit, our_warnings, weights
from tests.training import Training


def sharded_at(step):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    values = distribute_tensor(weights(100_000, seed=step), mesh, [Shard(0)], src_data_rank=None)
    return {"sharded": values, "step": step}


def resume(rank, roots, wanted, saves, options):
    """Returns the restored step, its values' step, the steps at the end, and the warnings."""
    state = sharded_at(0)
    with our_warnings() as messages, Checkpointer(roots[rank], **options) as checkpoints:
        step = checkpoints.restore(state, wanted)
        assert bits(state) == bits(sharded_at(state["step"]))
        for number, values in saves.items():
            checkpoints.save(number, sharded_at(values), info=values, background=True)
        steps = checkpoints.steps()
    return step, state["step"], steps, messages


def job(roots, wanted=None, saves=None, **options):
    outcomes = run_ranks(len(roots), resume, roots, wanted, saves or {}, options)
    assert all(outcome[:3] == outcomes[0][:3] for outcome in outcomes)
    return *outcomes[0][:3], [outcome[3] for outcome in outcomes]


def test_damage_that_one_rank_meets_sends_all_to_the_step_before(tmp_path):
    job([tmp_path] * 2, saves={1: 1, 2: 2})
    flip_bit(data_files(tmp_path / "checkpoint-2")[-1], 100_000)
    step, values, _, messages = job([tmp_path] * 2)
    assert (step, values) == (1, 1)
    assert all("Step 2 is damaged" in of_rank[0] for of_rank in messages)


class Fragile:
    def __init__(self, fails_in):
        self.fails_in = fails_in

    def state_dict(self):
        assert self.fails_in != "state_dict", "only this rank"
        return {"value": 1}

    def load_state_dict(self, state):
        assert self.fails_in != "load_state_dict", "only this rank"


def failures_on_one_rank(rank, root):
    checkpoints, is_odd = run_of(root, [1]), rank == 1
    with pytest.raises(ValueError, match=r"Rank 0 calls save\(2.* rank 1 calls save\(3"):
        checkpoints.save(2 + rank, state_at(2))
    with pytest.raises(TypeError, match="JSON"):
        checkpoints.save(2, state_at(2), info={1} if is_odd else None)
    with pytest.raises(StateMismatchError, match="unheard of"):
        checkpoints.restore({"unheard of": 0} if is_odd else state_at(0))
    with pytest.raises(AssertionError, match="only this rank"):
        checkpoints.save(2, {"it": Fragile(is_odd and "state_dict")}, background=True)
    checkpoints.save(2, {"it": Fragile(None)})
    with pytest.raises(AssertionError, match="only this rank"):
        checkpoints.restore({"it": Fragile(is_odd and "load_state_dict")})

    checkpoints.save(3, {f"of {rank}": unwritable() if is_odd else 1}, background=True)
    if rank == 0:  # It hears of the failure alone, and must still keep in step with the other.
        with pytest.raises(CheckpointError, match="meta device"):
            checkpoints.steps()
    with pytest.raises(CheckpointError, match="meta device"):
        checkpoints.save(4, state_at(4))
    checkpoints.save(4, state_at(4))
    assert checkpoints.steps() == [1, 2, 4]

    blocked = Checkpointer(root / "checkpoint-4/checkpoint.json/run" if is_odd else root)
    with pytest.raises(StorageError, match="NotADirectoryError"):
        blocked.restore(state_at(0))


def test_a_failure_on_one_rank_is_the_same_error_on_all(tmp_path):
    run_ranks(2, failures_on_one_rank, tmp_path)


@pytest.mark.slow
def test_node_local_disks_in_any_order_with_a_new_node_and_a_stale_one(tmp_path):
    a, b, c, d = (tmp_path / name for name in "abcd")
    options = {"keep_last": 3, "mirror": tmp_path / "mirror"}
    job([a, a, b], saves={1: 1, 2: 2, 3: 3, 4: 4}, **options)
    assert folders(a) == folders(b) == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    assert job([c, b, a], keep_last=3)[:3] == (4, 4, [2, 3, 4])
    # While b is away, the run is rolled back and gets another step 3.
    assert job([d, a], 2, {3: 30}, **options)[:3] == (2, 2, [2, 3])
    shutil.rmtree(options.pop("mirror"))
    *outcome, messages = job([b, a, d], saves={4: 40}, **options)
    assert outcome == [3, 30, [2, 3, 4]]
    assert not any("damaged" in message for message in messages[0])
    assert len(list(b.glob("set-aside-*"))) == 2
    assert job([a, d, b])[:2] == (4, 40)


def replicas_on(rank, roots, saves):
    training = Training("ddp", seed=0 if saves else 1)
    with Checkpointer(roots[rank], replicas="rank") as checkpoints, our_warnings() as messages:
        if checkpoints.restore({"net": training.net}) is None:
            training.step()
            checkpoints.save(1, {"net": training.net})
    return bits(training.net.state_dict()["optimizer"]), messages


def test_replicas_stand_in_for_a_lost_disk_except_for_its_rng_state(tmp_path):
    (saved, _), _ = run_ranks(2, replicas_on, [tmp_path / "a", tmp_path / "b"], True)
    for found, messages in run_ranks(2, replicas_on, [tmp_path / "new", tmp_path / "b"], False):
        assert found == saved
        assert "restored without its RNG state" in messages[-1]


@pytest.mark.slow
def test_a_run_on_s3_is_rolled_back_without_copying(services):
    place = services.place("s3")
    roots, options = [f"{place.url}/a run/"] * 2, {"keep_last": 2, **place.keywords}
    assert job(roots, saves={1: 1, 2: 2, 3: 3}, **options)[:3] == (None, 0, [2, 3])
    assert job(roots, 2, {3: 30, 4: 40}, **options)[:3] == (2, 2, [3, 4])
    assert job(roots, 3, **options)[:2] == (3, 30)
    assert Checkpointer(roots[0], **options).path(3) == f"{roots[0]}checkpoint-3.1"


def save_by_process(rank, root):
    training = Training("fsdp1", seed=0)
    with Checkpointer(root, background_type="process", keep_last=1) as checkpoints:
        for step in (1, 2):
            training.step()
            checkpoints.save(step, training.state, background=True)
        following = training.step()
        checkpoints.restore(training.state)
        assert (checkpoints.steps(), training.step()) == ([2], following)
        assert torch.multiprocessing.active_children()
    assert not torch.multiprocessing.active_children()


@pytest.mark.slow
def test_background_saves_can_be_written_by_a_process(tmp_path):
    run_ranks(2, save_by_process, tmp_path)


def two_processes(rank, root):
    runs = [Checkpointer(root / name, background_type="process") for name in "ab"]
    for step in (1, 2):
        for offset, checkpoints in enumerate(runs):
            checkpoints.save(step, sharded_at(step + 10 * offset), background=True)
        assert [checkpoints.steps()[-1] for checkpoints in runs] == [step] * 2
        processes = torch.multiprocessing.active_children()
        assert len(processes) == 2
        for process, number in itertools.product(processes, (signal.SIGINT, signal.SIGTERM)):
            os.kill(process.pid, number)
    for offset, checkpoints in enumerate(runs):
        checkpoints.restore(state := sharded_at(0))
        assert bits(state) == bits(sharded_at(2 + 10 * offset))

    for process in processes:
        os.kill(process.pid, signal.SIGSTOP)
    runs[0].save(3, sharded_at(3), background=True)
    for process in processes:
        process.kill()
    with pytest.raises(CheckpointError, match="background process has died"):
        runs[0].wait()
    runs[0].save(3, sharded_at(3), background=True)
    assert runs[0].steps() == [1, 2, 3]


@pytest.mark.slow
def test_the_processes_of_two_runs_outlive_signals_and_one_that_dies_is_replaced(tmp_path):
    run_ranks(2, two_processes, tmp_path)
