"""The private group and the Store on real ranks: timeouts, ranks that stop, and tidiness."""

import math
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from benchmarks.servers import reserve_port
from dcp_ext import (
    Checkpointer,
    CheckpointError,
)
from dcp_ext.distributed.collective import Collectives
from dcp_ext.distributed.gloo import Connection
from tests.ranks import run_ranks
from tests.runs import own_state, run_of, state_at
from tests.support import bits, fails_with, loaded, our_warnings, save


def timeout_of_group(rank, root):
    checkpoints = run_of(root, [1])
    return checkpoints._job.group.process_group._get_backend(torch.device("cpu")).options._timeout


@pytest.mark.parametrize("seconds", [1800, 3 * 3600])
def test_the_private_group_has_the_jobs_timeout(tmp_path, seconds):
    assert run_ranks(2, timeout_of_group, tmp_path, timeout=seconds)[0] == timedelta(
        seconds=seconds
    )


def restart_on_tcp_store(rank, port, seconds):
    size, timeout = dist.get_world_size(), timedelta(seconds=seconds)
    dist.barrier()
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    return store


def one_rank_freezes(rank, root, port, frozen):
    """Rank 0 hosts the Store, which freezes with it."""
    store = restart_on_tcp_store(rank, port, seconds=4)
    checkpoints = run_of(root, [1])
    store.set(f"pid {rank}", str(os.getpid()))
    other = int(store.get(f"pid {1 - rank}"))
    dist.barrier()
    if rank == frozen:
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(CheckpointError, match="timeout of init_process_group"):
        checkpoints.save(2, state_at(2))
    os.kill(other, signal.SIGCONT)
    checkpoints.save(2, state_at(2))
    return checkpoints.steps()


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_fails_the_other_and_the_next_call_works(tmp_path, frozen):
    assert run_ranks(2, one_rank_freezes, tmp_path, reserve_port(), frozen) == [[1, 2]] * 2


def interrupted_on_one_rank(rank, root):
    class Interrupted:
        def state_dict(self):
            if rank == 1:
                raise KeyboardInterrupt
            return {}

        def load_state_dict(self, state):
            pass

    checkpoints = run_of(root, [1])
    with pytest.raises(KeyboardInterrupt if rank == 1 else CheckpointError) as caught:
        checkpoints.save(2, {"it": Interrupted()})
    dist.barrier(dist.new_group())  # The user's own groups still form.
    checkpoints.save(2, state_at(2))
    return str(caught.value), checkpoints.steps()


def interrupt_once(owner, name, *, is_after=False):
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        setattr(owner, name, original)
        if is_after:
            original(*args, **kwargs)
        raise KeyboardInterrupt

    setattr(owner, name, interrupted)


def interrupted_while_ranks_gather(rank, root, port, victim, moment, then):
    restart_on_tcp_store(rank, port, seconds=600)
    checkpoints = run_of(root, [1])
    if moment != "gathering":
        checkpoints.close()
    if rank == victim:
        victim_call = (Collectives, "gather") if moment == "gathering" else (Connection, "open")
        interrupt_once(*victim_call, is_after=moment == "connected")
        with pytest.raises(KeyboardInterrupt):
            checkpoints.save(2, state_at(2))
    elif then != "saves again":
        with pytest.raises(CheckpointError, match=f"Rank {victim} was (interrupted|stopped)"):
            checkpoints.save(2, state_at(2))
    for step in {"saves again": [2, 3], "goes on": [3, 4], "closes": []}[then]:
        checkpoints.save(step, state_at(step))
    checkpoints.close()
    return checkpoints.steps()


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize(
    ("moment", "then", "steps"),
    [
        ("gathering", "saves again", [1, 2, 3]),
        ("gathering", "goes on", [1, 3, 4]),
        ("gathering", "closes", [1]),
        ("connecting", "goes on", [1, 3, 4]),
        ("connected", "goes on", [1, 3, 4]),
    ],
)
def test_an_interrupt_at_the_start_of_a_call_leaves_no_rank_behind(
    tmp_path, victim, moment, then, steps
):
    arguments = tmp_path, reserve_port(), victim, moment, then
    assert run_ranks(3, interrupted_while_ranks_gather, *arguments) == [steps] * 3


def handler_is_refused_on_one_rank(rank, root):
    """Rank 0's handler ran before the loop's save, and rank 1's inside it."""

    class Signalled:
        def state_dict(self):
            with pytest.raises(CheckpointError, match="set a flag"):
                checkpoints.save(2, state_at(2))
            return {}

        def load_state_dict(self, state):
            pass

    checkpoints = run_of(root, [1])
    checkpoints.save(2, state_at(2) | ({"it": Signalled()} if rank else {}))
    if rank == 0:
        with pytest.raises(CheckpointError, match="Rank 1 was interrupted"):
            checkpoints.save(2, state_at(2))
    checkpoints.save(3, state_at(3))
    return checkpoints.steps()


def test_a_call_that_was_refused_on_one_rank_leaves_no_rank_behind(tmp_path):
    assert run_ranks(2, handler_is_refused_on_one_rank, tmp_path) == [[1, 2, 3]] * 2


def test_an_interrupt_on_one_rank_is_an_error_on_the_others_at_once(tmp_path):
    first, _, third = run_ranks(3, interrupted_on_one_rank, tmp_path)
    assert first == third == ("Rank 1 was stopped by KeyboardInterrupt().", [1, 2])


def keys_left(rank, root, disks):
    def count():
        dist.barrier()
        keys = [key for key in _get_default_store().list_keys() if "dcp_ext" in key]
        dist.barrier()
        return keys

    for step in range(1, 4):
        save(own_state(rank, step), root / disks[rank])
        assert loaded(own_state(rank, 0), root / disks[rank]) == bits(own_state(rank, step))
        with Checkpointer(root / disks[rank] / "run") as checkpoints:
            checkpoints.restore(own_state(rank, 0))
            checkpoints.save(step, own_state(rank, step), background=True)
    with fails_with(CheckpointError, "'absent'"):
        loaded({"absent": 1}, root / disks[rank])
    return count()


@pytest.mark.slow
@pytest.mark.parametrize("disks", ["AAA", "ABB"])
def test_no_keys_stay_in_the_store(tmp_path, disks):
    assert run_ranks(3, keys_left, tmp_path, disks) == [[]] * 3


def extreme_timeouts(rank, root):
    save(state := own_state(rank, 1), root)
    for timeout in (math.inf, 1e300, 10**400, 40 * 24 * 3600, 24 * 3600):
        assert loaded(state, root, timeout=timeout) == bits(state)
    with our_warnings() as messages:  # The ranks may or may not meet in no time.
        for timeout in (1e-300, 0.001, 0.002, 0.004) * 5:
            assert loaded(state, root, timeout=timeout) == bits(state)
    assert all("no exchange could be set up" in message for message in messages)


@pytest.mark.slow
def test_any_timeout_works_in_an_exchange(tmp_path):
    run_ranks(2, extreme_timeouts, tmp_path)
