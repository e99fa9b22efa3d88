"""What can befall a run on several ranks: a rank that stops or fails, and other jobs."""

import contextlib
import errno
import math
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.distributed_c10d import _get_default_store

from dcp_ext import (
    Checkpointer,
    CheckpointError,
    CheckpointWriter,
    LocalitySavePlanner,
    StorageError,
)
from dcp_ext.distributed.store import wait_until
from tests.ranks import run_ranks
from tests.remote.servers import free_ports
from tests.runs import folders, run_of, state_at
from tests.support import MiB, bits, data_files, fails_with, loaded, our_warnings, save, weights


def own_state(rank, step):
    return {f"of {rank}": state_at(step + rank), "replicated": weights(MiB, seed=step)}


def timeout_of_group(rank, root):
    checkpoints = run_of(root, [1])
    return checkpoints._job.team.group._get_backend(torch.device("cpu")).options._timeout


@pytest.mark.parametrize("seconds", [1800, 3 * 3600])
def test_the_private_group_has_the_jobs_timeout(tmp_path, seconds):
    assert run_ranks(2, timeout_of_group, tmp_path, timeout=seconds)[0] == timedelta(
        seconds=seconds
    )


def one_rank_freezes(rank, root, port, frozen):
    """Rank 0 hosts the Store, which freezes with it."""
    dist.barrier()
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=4)
    )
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


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_fails_the_other_and_the_next_call_works(tmp_path, frozen):
    assert run_ranks(2, one_rank_freezes, tmp_path, *free_ports(1), frozen) == [[1, 2]] * 2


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


def test_an_interrupt_on_one_rank_is_an_error_on_the_others_at_once(tmp_path):
    first, _, third = run_ranks(3, interrupted_on_one_rank, tmp_path)
    assert first == third == ("Rank 1 was stopped by KeyboardInterrupt().", [1, 2])


def disk_is_full_once(rank, root, disks, failing, is_last):
    path, writev = root / disks[rank], os.writev

    def full(file, parts):
        if not is_data(file):
            return writev(file, parts)
        if is_last:  # The other rank's file is complete by then.
            wait_until((root / "written").exists, 60)
        (root / "failed").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    def late(file, parts):
        wait_until((root / "failed").exists, 60 if is_data(file) and not is_last else 0)
        return writev(file, parts)

    def is_data(file):
        return ".distcp" in os.readlink(f"/proc/self/fd/{file}")

    def gather(*arguments, **options):
        if os.writev is late and len(data_files(path / name)) > before:
            (root / "written").touch()
        return real_gather(*arguments, **options)

    checkpoints, real_gather = Checkpointer(path / "run", keep_last=1), dist.gather_object
    dist.gather_object = gather
    saves = {
        "plain": (lambda step: save(own_state(rank, step), path / "plain"), fails_with),
        "run/checkpoint-2": (
            lambda step: checkpoints.save(step, own_state(rank, step)),
            pytest.raises,
        ),
    }
    for name, (put, fails) in saves.items():
        put(1)
        dist.barrier()
        files, before = set(path.rglob("*.distcp")), len(data_files(path / name))
        for sign in ("written", "failed"):
            (root / sign).unlink(missing_ok=True)
        dist.barrier()
        os.writev = full if rank == failing else late
        with fails(StorageError, match="No space"):
            put(2)
        os.writev = writev
        assert wait_until(lambda: set(path.rglob("*.distcp")) == files and not our_threads(), 60)  # noqa: B023
        dist.barrier()
        put(3)
    assert loaded(own_state(rank, 0), path / "plain") == bits(own_state(rank, 3))
    assert folders(path / "run") == ["checkpoint-3"]


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("dcp_ext")]


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("disks", "failing"), [("AA", 1), ("AB", 0), ("AB", 1)])
def test_a_save_that_fails_on_one_rank_frees_every_ranks_space(tmp_path, disks, failing, is_last):
    run_ranks(2, disk_is_full_once, tmp_path, disks, failing, is_last)


def a_file_vanishes(rank, root):
    class Losing(LocalitySavePlanner):
        def finish_plan(self, plan):
            self.old = set(data_files(path))
            return super().finish_plan(plan)

    def gather(*arguments, **options):
        for file in set(data_files(path)) - getattr(planner, "old", set(data_files(path))):
            file.unlink() if rank else None
        return real_gather(*arguments, **options)

    path, planner, real_gather = root / "AB"[rank], Losing(), dist.gather_object
    save(own_state(rank, 1), path)
    before, dist.gather_object = os.listdir(path), gather
    with fails_with(StorageError, r"not committed, because '__1_"):
        dcp.save(own_state(rank, 2), storage_writer=CheckpointWriter(path), planner=planner)
    dist.gather_object = real_gather
    assert wait_until(lambda: sorted(os.listdir(path)) == sorted(before), 60)
    assert loaded(own_state(rank, 0), path) == bits(own_state(rank, 1))


def test_no_node_commits_if_another_has_lost_a_file(tmp_path):
    run_ranks(2, a_file_vanishes, tmp_path)


def two_jobs_on_two_nodes(rank, root):
    """Both go on from the newest step as fast as they can."""
    job, rank = divmod(rank, 2)
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{root}/store{job}", rank=rank, world_size=2)
    os.fsync, reported = lambda descriptor: None, 0
    with Checkpointer(root / "AB"[rank], keep_last=1) as checkpoints, our_warnings() as messages:
        for _ in range(15):
            step = checkpoints.restore(state := own_state(rank, 0)) or 0
            assert step >= reported
            assert bits(state) == bits(own_state(rank, step))
            with contextlib.suppress(CheckpointError):
                checkpoints.save(step + 1, own_state(rank, step + 1))
                reported = step + 1
    assert not [message for message in messages if "damaged" in message]
    return reported


def test_two_jobs_on_the_same_nodes_disks_lose_no_step(tmp_path):
    assert max(run_ranks(4, two_jobs_on_two_nodes, tmp_path)) >= 10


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


@pytest.mark.parametrize("disks", ["AAA", "ABB"])
def test_no_keys_stay_in_the_store(tmp_path, disks):
    assert run_ranks(3, keys_left, tmp_path, disks) == [[]] * 3


def extreme_timeouts(rank, root):
    save(state := own_state(rank, 1), root)
    for timeout in (math.inf, 1e300, 10**400, 40 * 24 * 3600, 24 * 3600, 1e-300):
        assert loaded(state, root, timeout=timeout) == bits(state)


def test_any_timeout_works_in_an_exchange(tmp_path):
    run_ranks(2, extreme_timeouts, tmp_path)


def test_ranks_of_a_run_share_one_outline(tmp_path):
    """Or the metadata would grow with ranks times keys, until no reader took it."""
    run_ranks(3, timeout_of_group, tmp_path)
    metadata = pickle.loads((tmp_path / "checkpoint-1/.metadata").read_bytes())
    assert (len(metadata.dcp_ext_outlines), len(set(metadata.dcp_ext_outlines))) == (3, 1)


def many_tensors_by_process(rank, root):
    def state_of(step):
        tied = weights(8, seed=step)
        tensors = {str(n): weights(n % 5, dtype=torch.bfloat16, seed=n + step) for n in range(1500)}
        return tensors | {"a": tied, "b": tied, "pair": (weights(2, seed=step), step)}

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for keeps in (True, False):
        options = {"background_type": "process", "cache_staged_state_dict": keeps}
        with Checkpointer(root / str(keeps), **options) as checkpoints:
            for step in (1, 2, 3):
                checkpoints.save(step, state_of(step), background=step < 3)
            for step in (1, 2, 3):
                checkpoints.restore(state := state_of(0), step)
                assert bits(state) == bits(state_of(step))
    sizes = [sum(f.stat().st_size for f in data_files(checkpoints.path(n))) for n in (2, 3)]
    assert sizes[0] == pytest.approx(sizes[1], abs=500)


def test_the_process_type_needs_no_descriptor_for_each_tensor(tmp_path):
    run_ranks(1, many_tensors_by_process, tmp_path)


PREEMPTED = """
import os, signal, sys, torch.distributed as dist
from dcp_ext import Checkpointer
from tests.runs import state_at

dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=0, world_size=1)
signal.signal(signal.SIGTERM, lambda *_: None)
checkpoints = Checkpointer(f"{sys.argv[1]}/run", background_type="process")
for step in (1, 2):
    checkpoints.save(step, state_at(step), background=True)
os.killpg(0, signal.SIGTERM)
checkpoints.save(3, state_at(3))
checkpoints.save(4, state_at(4), background=True)
"""


def test_the_process_outlives_sigterm_to_the_whole_job_and_ends_with_it(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    result = subprocess.run(
        [sys.executable, "-c", PREEMPTED, tmp_path],
        capture_output=True,
        cwd=Path(__file__).parents[2],
        env=environment,
        start_new_session=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    assert Checkpointer(tmp_path / "run").steps() == [1, 2, 3, 4]
