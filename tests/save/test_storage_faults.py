"""Accidents with files and jobs that leave stock DCP with wrong values or with none."""

import functools
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import (
    AccessDeniedError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointReader,
    CheckpointWriter,
    CorruptCheckpointError,
    LocalityLoadPlanner,
    LocalitySavePlanner,
    StorageError,
)
from dcp_ext.save.claim import Claim
from tests.ranks import run_ranks
from tests.support import (
    bits,
    blank,
    data_files,
    fails_with,
    load,
    loaded,
    our_warnings,
    sample_state,
    save,
    weights,
)


def sharded(seed, group=None):
    mesh = dist.DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
    tensor = distribute_tensor(weights(64, 64, seed=seed), mesh, [Shard(0)], src_data_rank=None)
    return {"w": tensor, "seed": seed}


def swap(first, second):
    data = first.read_bytes()
    shutil.copy(second, first)
    second.write_bytes(data)


def unsound_files(rank, root):
    damages = {
        "swapped": swap,
        "cut": lambda first, second: os.truncate(second, 100),
        "missing": lambda first, second: second.unlink(),
    }
    for name, damage in damages.items():
        save(sharded(0), root / name)
        if rank == 0:
            damage(*data_files(root / name))
        dist.barrier()
        target = sharded(1)
        with fails_with(CorruptCheckpointError, r"__[01]_0.distcp"):
            load(target, root / name)
        assert bits(target) == bits(sharded(1)), name


@pytest.mark.filterwarnings("ignore:.*were not loaded. 'seed'")
def test_no_rank_touches_its_target_if_any_ranks_file_is_unsound(tmp_path):
    run_ranks(2, unsound_files, tmp_path)
    with fails_with(CorruptCheckpointError, "(?s)2 files.*__0_0.distcp.*__1_0.distcp"):
        load({"w": torch.zeros(64, 64)}, tmp_path / "swapped")


def forbidden(rank):
    with tempfile.TemporaryDirectory() as path:
        save({"n": 1}, path)
        Path(path).chmod(0o755)
        (Path(path) / ".metadata").chmod(0)
        reader, user = CheckpointReader(path), os.geteuid()
        os.seteuid(user or 65534)  # Nothing is forbidden to root.
        with pytest.raises(AccessDeniedError, match=r"\.metadata"):
            reader.read_metadata()
        os.seteuid(user)


def test_forbidden_metadata_is_told_from_missing_metadata():
    run_ranks(1, forbidden)


def save_sharded(rank, path):
    save(sharded(0), path)


def test_an_overwrite_by_fewer_ranks_leaves_no_stale_file(tmp_path):
    run_ranks(2, save_sharded, tmp_path)
    (tmp_path / "notes.txt").touch()
    report = save(sample_state(), tmp_path)
    assert set(os.listdir(tmp_path)) == {*report.files, ".metadata", "notes.txt"}


@pytest.mark.parametrize("first_writer", [dcp.FileSystemWriter, CheckpointWriter])
@pytest.mark.parametrize("with_collectives", [(True, False), (False, True)])
def test_the_newest_save_wins_whether_or_not_it_used_collectives(
    tmp_path, first_writer, with_collectives
):
    first, second = with_collectives
    old, new = {"a": weights(9), "b": weights(9, seed=1)}, {"b": weights(9, seed=2)}
    dcp.save(old, storage_writer=first_writer(tmp_path), use_collectives=first)
    for file in tmp_path.iterdir():
        os.utime(file, (0, time.time() - 5))
    if not second:
        with pytest.raises(CheckpointExistsError):
            dcp.save(new, storage_writer=CheckpointWriter(tmp_path), use_collectives=False)
    dcp.save(new, checkpoint_id=tmp_path, use_collectives=second)
    assert loaded(new, tmp_path) == bits(new)


def test_metadata_of_both_kinds_that_contradict_each_other_are_refused(tmp_path):
    dcp.save({"a": weights(9), "b": weights(9)}, checkpoint_id=tmp_path, use_collectives=False)
    state = {"b": weights(9, seed=1), "a": weights(9, seed=2)}
    dcp.save(state, checkpoint_id=tmp_path)
    with fails_with(CorruptCheckpointError, "disagree"):
        load(state, tmp_path)


def different_saves(rank, root):
    for seed in (0, 1):
        save(sharded(seed), root / str(seed))
    with fails_with(CorruptCheckpointError, "unrelated saves"):
        load(sharded(2), root / str(rank))


def test_ranks_pointed_at_different_saves_get_an_error(tmp_path):
    run_ranks(2, different_saves, tmp_path)


class DeviceError(OSError):
    def __init__(self):
        super().__init__("the array is rebuilding")
        self.lock = threading.Lock()


def fail(*_):
    raise DeviceError


def unpicklable_failures(rank, path):
    save(sharded(0), path)
    if rank:
        os.writev = os.preadv = fail
    for operation in (save, load):
        with fails_with(StorageError, r"__1_\d+.distcp.*the array is rebuilding"):
            operation(sharded(1), path)


def test_a_storage_error_that_cannot_be_pickled_reaches_every_rank(tmp_path):
    run_ranks(2, unpicklable_failures, tmp_path)


def killed_at_call(rank, path, fatal_call):
    calls = itertools.count()

    def step():
        if next(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_audit_event(event, arguments):
        changes_files = event in ("open", "os.mkdir", "os.rename", "os.remove")
        if changes_files and str(arguments[0]).startswith(str(path)):
            step()

    def call(real, *arguments):
        step()
        return real(*arguments)

    sys.addaudithook(on_audit_event)
    for name in ("writev", "fsync"):
        setattr(os, name, functools.partial(call, getattr(os, name)))
    return save(sample_state(1), path).outcome


def found_at(path):
    try:
        CheckpointReader(path).read_metadata()
    except CheckpointNotFoundError:
        return -1
    return [bits(sample_state(0)), bits(sample_state(1))].index(loaded(sample_state(), path))


@pytest.mark.slow
@pytest.mark.parametrize("overwrites", [False, True])
def test_a_kill_before_any_storage_call_leaves_the_old_or_the_new(tmp_path, overwrites):
    found = []
    for fatal_call in range(100):
        path = tmp_path / str(fatal_call)
        if overwrites:
            save(sample_state(0), path)
        [outcome] = run_ranks(1, killed_at_call, path, fatal_call, may_die=True)
        found.append(found_at(path))
        save(sample_state(0), path)
        assert found_at(path) == 0
        if outcome:
            break
    before = 0 if overwrites else -1
    assert found == sorted(found)
    assert set(found) == {before, 1}
    assert min(found.count(before), found.count(1)) > 2


def two_jobs(rank, root, node_local):
    job, (group, _) = rank // 2, dist.new_subgroups(2)
    path = root / str(rank % 2 if node_local else 0)
    if node_local:
        # Each job commits last in one of the two directories.
        real = Claim.commit

        def crossing(claim):
            if job == rank % 2:
                while not (claim.directory.path / f"committed by {1 - job}").exists():
                    time.sleep(0.01)
            real(claim)
            (claim.directory.path / f"committed by {job}").touch()

        Claim.commit = crossing
    for _ in range(1 if node_local else 10):
        dist.barrier()
        writer, planner = CheckpointWriter(path), LocalitySavePlanner()
        dcp.save(sharded(job, group), storage_writer=writer, planner=planner, process_group=group)
        dist.barrier()
        target, reader = blank(sharded(0, group)), CheckpointReader(path)
        dcp.load(target, storage_reader=reader, planner=LocalityLoadPlanner(), process_group=group)
        assert bits(target) == bits(sharded(target["seed"], group))


@pytest.mark.slow
@pytest.mark.parametrize("node_local", [False, True])
def test_two_jobs_saving_to_one_path_leave_one_whole_checkpoint(tmp_path, node_local):
    run_ranks(4, two_jobs, tmp_path, node_local)


class Moved:
    pass


def test_a_value_that_cannot_be_unpickled_is_named(tmp_path, monkeypatch):
    dcp.save({"settings": Moved()}, storage_writer=CheckpointWriter(tmp_path))
    monkeypatch.delattr(sys.modules[__name__], "Moved")
    with fails_with(CheckpointError, "'settings' in .*__0_0.distcp.*Moved"):
        planner = LocalityLoadPlanner(trust_pickle=True)
        dcp.load({"settings": None}, storage_reader=CheckpointReader(tmp_path), planner=planner)


def one_path_is_empty(rank, root):
    save({"w": weights(2)}, root / "0")
    with our_warnings() as messages:
        load({"w": torch.zeros(2)}, root / str(rank))
    return messages


def test_a_rank_that_loads_from_a_path_other_than_its_own_is_warned_of(tmp_path):
    [message], _ = run_ranks(2, one_path_is_empty, tmp_path)
    assert f"Ranks 1 have no checkpoint at '{tmp_path}/1'" in message
