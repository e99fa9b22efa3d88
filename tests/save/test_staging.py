"""The snapshot of an async save."""

import collections
import gc
import mmap
import multiprocessing
import os
import shutil
import threading
import types
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from dcp_ext import Checkpointer, CheckpointWriter, LocalitySavePlanner
from dcp_ext.save.staging import SlabNeeds
from tests.layouts import trained_state
from tests.ranks import run_ranks
from tests.support import MiB, bits, load, loaded, local_parts, stored_size, warns, weights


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
    view = second.pop("w")[1:].detach()
    third = writer.stage({"w": weights(9, seed=3)})
    assert torch.equal(view, weights(9, seed=2)[1:])
    address = third.pop("w").data_ptr()
    fourth = writer.stage({"other shape": weights(2, 4)})
    assert fourth["other shape"].data_ptr() == address
    assert bits(fourth) == bits({"other shape": weights(2, 4)})


class Cuda:
    """Keeps the books that CUDA would, of the ranges that are pinned."""

    def __init__(self):
        self.pinned, self.calls, self.failure = {}, 0, 0

    def cudaHostRegister(self, address, size, flags):
        self.calls += 1
        if not self.failure:
            self.pinned[address] = size
        return self.failure

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        return 0


@pytest.fixture
def cuda(monkeypatch):
    """Host tensors pass for a device's."""
    runtime, of, device = Cuda(), SlabNeeds.of, torch.device("cuda", 0)
    monkeypatch.setattr(SlabNeeds, "of", lambda *a, **k: of(*a, **k)._replace(device=device))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    return runtime


def awkward_sizes():
    """Each is just over a power of two."""
    return {str(power): weights(2**power + 1) for power in range(8, 20)}


def test_one_slab_of_the_states_size_is_pinned_once_and_freed_by_close(tmp_path, cuda):
    state = awkward_sizes()
    size = sum(tensor.nbytes for tensor in state.values())
    gc.disable()
    try:
        with Checkpointer(tmp_path) as checkpoints:
            for step in (1, 2, 3):
                checkpoints.save(step, state, background=True)
            [pinned] = cuda.pinned.values()
    finally:
        left = dict(cuda.pinned)
        gc.enable()
    assert size <= pinned <= 1.05 * size
    assert (cuda.calls, left) == (1, {})


def test_a_writer_pins_no_more_than_the_latest_state_and_nothing_once_closed(tmp_path, cuda):
    writer = CheckpointWriter(tmp_path, cache_staged_state_dict=True)
    writer.stage(awkward_sizes())
    snapshot = writer.stage({"w": weights(1024)})
    assert cuda.pinned == {snapshot["w"].data_ptr(): 4096}
    writer.close()
    assert cuda.pinned
    del snapshot
    assert not cuda.pinned


def test_a_snapshot_that_cannot_be_pinned_is_taken_all_the_same(tmp_path, cuda):
    cuda.failure = 2
    with warns("could not be pinned"):
        assert bits(CheckpointWriter(tmp_path).stage(awkward_sizes())) == bits(awkward_sizes())


def test_a_forked_child_lacks_a_pinned_slab_and_leaves_its_addresses_alone(tmp_path, cuda):
    snapshot = CheckpointWriter(tmp_path).stage({"w": weights(MiB)})
    start = f"{snapshot['w'].data_ptr():x}-"
    if not (child := os.fork()):
        is_mapped = start in Path("/proc/self/maps").read_text()
        others = [mmap.mmap(-1, 4 * MiB) for _ in range(8)]  # One may take its place.
        del snapshot
        os._exit(is_mapped + sum(each[0] for each in others) + (not cuda.pinned))
    assert os.waitpid(child, 0)[1] == 0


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


def shared_memory_of_the_process(rank, root):
    def mapped():
        [child] = multiprocessing.active_children()
        return Path(f"/proc/{child.pid}/maps").read_text().count("/dev/shm/torch_")

    state = trained_state("fsdp2") | {"pair": (weights(3), 1)}
    with Checkpointer(root, background_type="process") as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, state | {"growing": weights(step * MiB)}, background=True)
        checkpoints.wait()
        assert mapped() == 0
    assert "/dev/shm/torch_" not in Path("/proc/self/maps").read_text()
    shutil.disk_usage = lambda _: types.SimpleNamespace(free=100)
    with warns("of /dev/shm on .*, which can spare 100"):
        checkpoints.save(4, state, background=True)
    assert checkpoints.report.step == 4


@pytest.mark.slow
def test_the_background_process_keeps_no_snapshot(tmp_path):
    run_ranks(1, shared_memory_of_the_process, tmp_path)


def by_dcps_process(rank, root):
    writer = CheckpointWriter(root, cache_staged_state_dict=True)
    for seed in range(3):
        state = {"w": weights(MiB, seed=seed), "step": seed}
        dcp.async_save(
            state, storage_writer=writer, async_checkpointer_type=AsyncCheckpointerType.PROCESS
        ).result()
        assert loaded(state, root) == bits(state)
    return writer._stager.slab.memory.is_shared()


@pytest.mark.slow
def test_a_writer_that_has_been_sent_to_the_process_stages_into_shared_memory(tmp_path):
    assert run_ranks(1, by_dcps_process, tmp_path) == [True]
