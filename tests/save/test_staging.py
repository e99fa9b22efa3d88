"""The snapshot of an async save."""

import collections
import gc
import os
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from dcp_ext import CheckpointWriter, LocalitySavePlanner
from tests.layouts import trained_state
from tests.ranks import run_ranks
from tests.support import MiB, bits, load, loaded, local_parts, stored_size, weights


def test_a_snapshot_shares_nothing_and_keeps_ties_and_classes(tmp_path):
    tied, history = weights(MiB), [{"loss": 1.0}]
    state = {"a": tied, "b": tied.detach(), "t": weights(3, 4).t(), "history": history}
    state["kept"] = (collections.Counter([3, 7]), {1, 2}, collections.defaultdict(list))
    expected = bits(state)
    future = dcp.async_save(
        state, storage_writer=CheckpointWriter(tmp_path), planner=LocalitySavePlanner()
    )
    tied.zero_()
    history[0]["loss"] = 2.0
    state["kept"][1].add(3)
    future.result()
    assert loaded(state, tmp_path) == expected
    assert stored_size(tmp_path) < 4.1 * MiB


class Config(dict):
    def __init__(self, *, rate):
        super().__init__(rate=rate)

    def __setitem__(self, key, value):
        raise TypeError("read-only")


def test_a_dict_that_cannot_be_changed_is_copied_as_a_plain_one(tmp_path):
    state = {"config": Config(rate=weights(2))}
    dcp.async_save(state, storage_writer=CheckpointWriter(tmp_path)).result()
    assert loaded(state, tmp_path) == bits(state)


def test_a_buffer_is_used_again_only_when_its_snapshot_is_gone(tmp_path):
    writer = CheckpointWriter(tmp_path, cache_staged_state_dict=True)
    first = writer.stage({"w": weights(9, seed=1)})
    second = writer.stage({"w": weights(9, seed=2)})
    assert torch.equal(first["w"], weights(9, seed=1))
    address = second.pop("w").data_ptr()
    third = writer.stage({"other shape": weights(5), "w": weights(9, seed=3)})
    assert third["w"].data_ptr() == address
    assert bits(third) == bits({"other shape": weights(5), "w": weights(9, seed=3)})


def resources():
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("AsyncCheckpoint"):
            thread.join()
    tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
    return tensors, threading.active_count(), len(os.listdir("/proc/self/fd"))


def hundred_saves(rank, path):
    writer, counts = CheckpointWriter(path, cache_staged_state_dict=True), []
    state = {"w": weights(1000), "step": 1}
    for number in range(102):
        dcp.async_save(state, storage_writer=writer, planner=LocalitySavePlanner()).result()
        if number in (1, 101):
            counts.append((*resources(), len(os.listdir(path))))
    return counts


@pytest.mark.slow
def test_nothing_leaks_over_a_hundred_saves(tmp_path):
    [(early, late)] = run_ranks(1, hundred_saves, tmp_path)
    assert late == early


def sharded_snapshot(rank, path, layout):
    state, target = trained_state(layout), trained_state(layout, seed=1)
    expected, writer = bits(state), CheckpointWriter(path)
    snapshot = writer.stage(state)
    for value in state["model"].values():
        for part in local_parts(value):
            part.detach().zero_()
    dcp.save(snapshot, storage_writer=writer, planner=LocalitySavePlanner())
    load(target, path)
    assert bits(target) == expected


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_sharded_tensors_are_copied_shard_by_shard(tmp_path, layout):
    run_ranks(2, sharded_snapshot, tmp_path, layout)
