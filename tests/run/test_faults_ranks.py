"""What can befall a run on several ranks: a rank that fails, and other jobs."""

import contextlib
import errno
import gc
import operator
import os
import pickle
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from dcp_ext import (
    Checkpointer,
    CheckpointError,
    CheckpointWriter,
    LocalitySavePlanner,
    StorageError,
)
from dcp_ext.distributed.store import wait_until
from dcp_ext.save.rank_save import Save
from tests.ranks import run_ranks, sockets
from tests.runs import folders, own_state, run_of
from tests.support import bits, data_files, fails_with, loaded, our_warnings, save, weights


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

    def write(*arguments):
        results = real_write(*arguments)
        if os.writev is late:
            (root / "written").touch()
        return results

    checkpoints, real_write = Checkpointer(path / "run", keep_last=1), Save.write
    Save.write = write
    saves = {
        "plain": (lambda step: save(own_state(rank, step), path / "plain"), fails_with),
        "run/checkpoint-2": (
            lambda step: checkpoints.save(step, own_state(rank, step)),
            pytest.raises,
        ),
    }
    for put, fails in saves.values():
        put(1)
        dist.barrier()
        files = set(path.rglob("*.distcp"))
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_two_jobs_on_the_same_nodes_disks_lose_no_step(tmp_path):
    assert max(run_ranks(4, two_jobs_on_two_nodes, tmp_path)) >= 10


def save_one_step(rank, root):
    run_of(root, [1])


def test_ranks_of_a_run_share_one_outline(tmp_path):
    """Or the metadata would grow with ranks times keys, until no reader took it."""
    run_ranks(3, save_one_step, tmp_path)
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def drop_checkpointers(rank, root):
    def in_use():
        gc.collect()
        return len(os.listdir("/proc/self/task")), sockets()

    run_of(root, [0])
    before, held = in_use(), []
    for step in range(1, 9):
        # One rank's are collected later than the other's.
        held.append(run_of(root, [step], keep_last=1))
        held = held if rank else []
    group = dist.new_group([0, 1], use_local_synchronization=True)  # Its name is a hash.
    dist.barrier(group)
    dist.destroy_process_group(group)
    del held, group
    assert wait_until(lambda: all(map(operator.le, in_use(), before)), 60), (before, in_use())


def test_checkpointers_that_are_dropped_leave_no_threads_or_sockets(tmp_path):
    run_ranks(2, drop_checkpointers, tmp_path)


def profile_while_open(rank, root):
    with run_of(root, [1]) as checkpoints:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
            checkpoints.save(2, {"n": 2}, background=True)
        described = dist.distributed_c10d._world.pg_config_info
    return len(described), len(dist.distributed_c10d._world.pg_config_info)


def test_the_profiler_starts_while_a_checkpointer_is_open(tmp_path):
    assert run_ranks(2, profile_while_open, tmp_path) == [(1, 1)] * 2


def planner_fails(rank, root, base, failing):
    class Failing(base):
        def finish_plan(self, plan):
            assert rank != failing, "only this rank"
            return super().finish_plan(plan)

    path = root / "ABC"[rank]
    writer = CheckpointWriter(path)
    with fails_with(AssertionError, "only this rank"):
        dcp.save(own_state(rank, 1), storage_writer=writer, planner=Failing())
    if base is LocalitySavePlanner:
        assert wait_until(lambda: not data_files(path), 60)
    else:
        del writer
    assert wait_until(lambda: gc.collect() >= 0 and not our_threads(), 60)


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.parametrize("base", [LocalitySavePlanner, dcp.DefaultSavePlanner])
def test_a_planner_that_fails_on_one_node_leaves_no_thread_on_any(tmp_path, base, failing):
    run_ranks(3, planner_fails, tmp_path, base, failing)
