"""Passing data between ranks: its options, and what happens when a rank fails."""

import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard

from dcp_ext import (
    CheckpointReader,
    CorruptCheckpointError,
    LocalityError,
    LocalityLoadPlanner,
    StateMismatchError,
)
from dcp_ext.distributed.point_to_point import Peers
from tests.ranks import data_files_opened, foreign, run_ranks
from tests.support import (
    MiB,
    bits,
    blank,
    fails_with,
    flip_bit,
    load,
    loaded,
    our_warnings,
    save,
    stored_size,
    weights,
)


def replicated():
    tensors = {str(n): weights(1500, 1000, seed=n) for n in range(4)}
    return tensors | {"object": list(range(600_000))}


def options(rank, root):
    state = replicated()
    written = save(state, root / "ours", compression="zstd").stored_bytes
    for group in (None, dist.new_group()):
        target = blank(state)
        report = load(target, root / "ours", process_group=group, memory_limit=16 * MiB)
        assert bits(target) == bits(state)
        assert report.foreign_bytes == 0
        # What travels is still compressed.
        assert report.peer_bytes == pytest.approx(stored_size(root / "ours") - written, rel=0.01)
    report = load(blank(state), root / "ours", locality="off")
    assert (report.peer_bytes, len(report.files)) == (0, 4)

    writer = dcp.FileSystemWriter(root / "stock", _extensions=[ZStandard()])
    dcp.save(state, storage_writer=writer)
    with data_files_opened() as opened:
        assert loaded(state, root / "stock", locality="require") == bits(state)
    assert not foreign(opened, rank)


def require_on_fewer_ranks(rank, path):
    target = blank(replicated())
    with fails_with(LocalityError, "__2_0.distcp.*require"), data_files_opened() as opened:
        load(target, path, locality="require")
    assert not opened
    assert bits(target) == bits(blank(target))


@pytest.mark.slow
def test_locality_and_process_group_options(tmp_path):
    run_ranks(4, options, tmp_path)
    run_ranks(2, require_on_fewer_ranks, tmp_path / "ours")


def many_files(rank, path):
    state = {str(n): weights(4, seed=n) for n in range(400)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, False, sync_files=False))
    resource.setrlimit(resource.RLIMIT_NOFILE, (190, 190))
    assert loaded(state, path) == bits(state)


def test_a_source_does_not_keep_its_files_open(tmp_path):
    run_ranks(2, many_files, tmp_path)


def count_sends(rank, path):
    state = {"w": weights(MiB)}
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    dcp.save(state, checkpoint_id=path, planner=planner)
    send, receivers = Peers.send, set()
    Peers.send = lambda self, ranks, *rest: (receivers.update(ranks), send(self, ranks, *rest))
    assert loaded(state, path) == bits(state)
    return sorted(receivers)


def test_fan_out_is_a_tree(tmp_path):
    assert run_ranks(6, count_sends, tmp_path) == [[1], [2, 3], [4, 5], [], [], []]


class FailsLate(LocalityLoadPlanner):
    def finish_plan(self, plan):
        raise ZeroDivisionError("the real error")


class FailsMidway(LocalityLoadPlanner):
    def resolve_tensor(self, read_item):
        raise ZeroDivisionError("the real error")


def failures(rank, path):
    """The group's own timeout is longer than the test's deadline, so waiting for it would fail."""
    state = replicated()
    save(state, path)
    with fails_with(StateMismatchError, "'extra'"):
        load(blank(state) | ({"extra": torch.zeros(1)} if rank == 2 else {}), path)
    for failing in (FailsLate, FailsMidway):
        planner = failing() if rank == 2 else LocalityLoadPlanner()
        with fails_with(ZeroDivisionError, "the real error"):
            dcp.load(
                blank(state), storage_reader=CheckpointReader(path, timeout=1), planner=planner
            )

    file = path / "__1_0.distcp"
    if rank == 1:
        flip_bit(file, 2 * MiB)
    with fails_with(CorruptCheckpointError, "__1_0.distcp.*checksum"):
        load(blank(state), path)
    if rank == 1:
        os.truncate(file, MiB)
    target = blank(state)
    with fails_with(CorruptCheckpointError, "__1_0.distcp.*cut short"):
        load(target, path)
    assert bits(target) == bits(blank(state))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no exchange could be set up")
def test_one_ranks_failure_gives_the_real_error_on_every_rank(tmp_path):
    run_ranks(4, failures, tmp_path)


def damaged_in_transit(rank, path):
    save(replicated(), path)
    receive = Peers.receive

    def damaging(self, source):
        header, data = receive(self, source)
        data[1000:1001] ^= 1
        return header, data

    if rank == 1:
        Peers.receive = damaging
    with fails_with(CorruptCheckpointError, "on its way from another rank"):
        loaded(replicated(), path)


@pytest.mark.slow
def test_the_receiver_verifies(tmp_path):
    run_ranks(2, damaged_in_transit, tmp_path)


def killed_midway(rank, path):
    save(replicated(), path)
    if rank == 2:
        Peers.receive = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    reader = CheckpointReader(path)
    try:
        dcp.load(blank(replicated()), storage_reader=reader)
    except RuntimeError:  # DCP's own last collective meets the dead rank too
        dist.destroy_process_group()  # as leaving the process would
        return reader.report.outcome
    raise AssertionError("the load succeeded")


@pytest.mark.slow
def test_a_rank_killed_in_the_exchange_fails_the_others(tmp_path):
    assert run_ranks(3, killed_midway, tmp_path, may_die=True) == ["failed", "failed", None]


class Slow(LocalityLoadPlanner):
    def finish_plan(self, plan):
        time.sleep(0.6)
        return super().finish_plan(plan)


def no_group_forms(rank, path):
    state = replicated()
    save(state, path)
    target, reader = blank(state), CheckpointReader(path, timeout=0.1)
    with our_warnings() as messages:
        dcp.load(target, storage_reader=reader, planner=Slow() if rank else LocalityLoadPlanner())
    assert bits(target) == bits(state)
    assert reader.report.foreign_bytes > 0
    with fails_with(LocalityError, "1 of 2 ranks"):
        reader = CheckpointReader(path, timeout=0.1, locality="require")
        dcp.load(target, storage_reader=reader, planner=Slow() if rank else LocalityLoadPlanner())
    own_disk = path / str(rank)
    save(state, own_disk)
    with fails_with(LocalityError, "longer timeout"):
        reader = CheckpointReader(own_disk, timeout=0.1)
        dcp.load(target, storage_reader=reader, planner=Slow() if rank else LocalityLoadPlanner())
    return messages


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*only 1 of 2 ranks came within 0.1 s")
def test_without_a_group_prefer_reads_directly_and_warns_once(tmp_path):
    [message], nothing = run_ranks(2, no_group_forms, tmp_path)
    assert "only 1 of 2 ranks came within 0.1 s" in message
    assert not nothing
