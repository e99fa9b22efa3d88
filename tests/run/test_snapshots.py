"""What a background save copies, when it does, and what if that does not fit."""

import contextlib
import os
import resource
import signal
import threading
import tracemalloc
import uuid
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.optim.optimizer import _global_optimizer_pre_hooks

from dcp_ext import Checkpointer, CheckpointError, TrainState
from dcp_ext.engine.resources import MemoryPool, memory_pools, shortage
from dcp_ext.save.overlapped import OverlappedCopies
from dcp_ext.save.staging import TensorCopy
from tests.campaigns import overlaps
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.runs import state_at
from tests.support import MiB, bits, our_warnings, weights


@contextlib.contextmanager
def kept_bytes():
    """Gives a function for how much more numpy holds now. A snapshot on the host is numpy's."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def stepped(net, optimizer):
    net(torch.ones(2, net[0].in_features)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def training(width=64, seed=0):
    torch.manual_seed(seed)
    net = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
    stepped(net, optimizer := torch.optim.AdamW(net.parameters()))
    return net, optimizer


def under_ddp(rank, root):
    net, optimizer = training(1024)
    state = {"train": TrainState(nn.parallel.DistributedDataParallel(net), optimizer)}
    with Checkpointer(root, sync_files=False) as checkpoints:
        checkpoints.save(0, {})
        with kept_bytes() as kept:
            checkpoints.save(1, state, background=True)
            checkpoints.wait()
            size = kept()
        checkpoints.restore({"train": (other := TrainState(*training(1024, seed=1)))})
    assert bits(other.state_dict()) == bits(state["train"].state_dict())
    return size / (3 * sum(each.nbytes for each in net.parameters()))


def test_the_snapshots_of_four_ddp_ranks_take_about_one_state_together(tmp_path):
    assert 1 <= sum(run_ranks(4, under_ddp, tmp_path)) <= 1.1


def changed(state, step, every):
    state["w"].view(-1)[step::every] += 1
    return state


@pytest.mark.parametrize(("every", "copies"), [(50, 1), (1, 2)], ids=["sparse", "all over"])
def test_deltas_keep_one_copy_of_what_changes_little(tmp_path, every, copies):
    state, saved = {"w": weights(8 * MiB, dtype=torch.bfloat16).clone()}, {}
    with Checkpointer(tmp_path, max_deltas=9) as checkpoints, kept_bytes() as kept:
        for step in range(1, 5):
            checkpoints.save(step, changed(state, step, every), background=True)
            saved[step] = state["w"].clone()
        checkpoints.wait()
        assert copies <= kept() / state["w"].nbytes < copies + 0.2
        assert checkpoints.report.base_step == 3
    for step, expected in saved.items():
        Checkpointer(tmp_path).restore(state, step)
        assert bits(state["w"]) == bits(expected)


def test_deltas_stay_right_as_saves_fail_and_the_snapshot_changes_its_layout(tmp_path):
    def state_of(step):
        same = weights(9000, seed=9)
        state = {name: weights(9000, seed=n).clone() for n, name in enumerate("abc")}
        for tensor in state.values():
            tensor[step::100] = step
        state = dict(reversed(state.items())) if step in (5, 6, 9) else state
        return state | {"d": same, "e": same if step < 3 else same + step}

    def fail(*_):
        raise OSError("no luck")

    with Checkpointer(tmp_path, max_deltas=20) as checkpoints:
        for step in range(12):
            with pytest.MonkeyPatch.context() as patch, contextlib.suppress(OSError):
                if step in (4, 7, 8):
                    patch.setattr("dcp_ext.run.saving.Saving._begin", fail)
                checkpoints.save(step, state_of(step), background=step not in (2, 10))
                checkpoints.wait()
        assert checkpoints.steps() == [0, 1, 2, 3, 5, 6, 9, 10, 11]
    for step in checkpoints.steps():
        Checkpointer(tmp_path).restore(state := state_of(99), step)
        assert bits(state) == bits(state_of(step))


@pytest.fixture
def held_copy(monkeypatch):
    """Overlapped copies begin only when this event is set."""
    may_copy, copy = threading.Event(), OverlappedCopies.copy
    monkeypatch.setattr(OverlappedCopies, "copy", lambda self: may_copy.wait(60) and copy(self))
    yield may_copy
    may_copy.set()


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_step_waits_for_the_snapshot_and_the_report_says_so(tmp_path, held_copy, by_hand):
    net, optimizer = training()
    state, hooks = {"train": TrainState(net, optimizer)}, len(_global_optimizer_pre_hooks)
    expected = bits(state["train"].state_dict())
    with Checkpointer(tmp_path, snapshot="overlapped") as checkpoints:
        checkpoints.save(1, state, background=True)
        net(torch.ones(2, 64)).sum().backward()
        threading.Timer(0.5, held_copy.set).start()
        checkpoints.wait_for_snapshot() if by_hand else optimizer.step()
        assert held_copy.is_set()
        net[0].weight.data.zero_()
    assert checkpoints.report.blocked_seconds > 0.25
    assert len(_global_optimizer_pre_hooks) == hooks
    checkpoints.restore(state)
    assert bits(state["train"].state_dict()) == expected


def test_a_write_before_the_snapshot_fails_the_save_by_name(tmp_path, held_copy):
    net, optimizer = training()
    state = {"train": TrainState(net, optimizer)}
    with Checkpointer(tmp_path, snapshot="overlapped") as checkpoints:
        checkpoints.save(1, state)
        checkpoints.save(2, state, background=True)
        net[1].weight.data[[3, 40]] = net[1].weight.data[[40, 3]]
        held_copy.set()
        with pytest.raises(CheckpointError, match=r"^'train\.model\.1\.weight' changed before"):
            checkpoints.wait()
        assert checkpoints.steps() == [1]


class HostStream(contextlib.nullcontext):
    """With it, host tensors take the path of a device's."""

    record_event = wait_stream = synchronize = lambda self, *_: self


@pytest.mark.parametrize("as_device", [False, True])
@pytest.mark.parametrize(
    ("change", "fails"),
    [
        (lambda w: None, False),
        (lambda w: w[-4:, 1::2].neg_(), True),
        (lambda w: w.view(torch.float64).neg_(), True),
        (lambda w: w[100:103].copy_(w[100:103].flip(0)), True),
        (lambda w: w.untyped_storage().resize_(0), True),
    ],
)
def test_changes_that_plain_sums_would_miss_are_noticed(monkeypatch, as_device, change, fails):
    if as_device:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr(torch, "Stream", HostStream)
        monkeypatch.setattr(torch.accelerator, "current_stream", HostStream)
        monkeypatch.setattr("dcp_ext.save.overlapped._PIECE", MiB // 16)
    source, target = torch.eye(258), torch.empty(258, 258)
    copies = OverlappedCopies([TensorCopy("w", source, target)])
    change(source[:250])
    with pytest.raises(CheckpointError, match="'w' changed") if fails else contextlib.nullcontext():
        copies.copy()
        copies.check()
        assert torch.equal(target, torch.eye(258))


def test_a_forked_child_does_not_wait_at_the_fence(tmp_path, held_copy):
    net, optimizer = training()
    with Checkpointer(tmp_path, snapshot="overlapped") as checkpoints:
        checkpoints.save(1, {"train": TrainState(net, optimizer)}, background=True)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(optimizer.step() or 0)
        assert os.waitpid(child, 0)[1] == 0
        held_copy.set()


def test_a_process_is_refused_for_storage_in_this_ones_memory():
    with pytest.raises(ValueError, match="cannot write to memory://"):
        Checkpointer("memory://run", background_type="process")


def test_weights_that_no_known_optimizer_trains_are_copied_at_once(tmp_path, held_copy):
    net, optimizer = training()
    net[0].requires_grad_(False)
    other = nn.Linear(64, 64)
    state = {"train": TrainState(net, optimizer), "other": TrainState(other)}
    expected = bits([net[0].weight, other.weight])
    with Checkpointer(tmp_path, snapshot="overlapped") as checkpoints:
        checkpoints.save(1, state, background=True)
        net[0].weight.data.zero_(), other.weight.data.zero_()
        held_copy.set()
        checkpoints.restore(state)
    assert bits([net[0].weight, other.weight]) == expected


def offloaded(rank, root, background_type):
    def build(seed):
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
        fully_shard(net, mesh=cpu_mesh(2), offload_policy=CPUOffloadPolicy(pin_memory=False))
        return net, torch.optim.AdamW(net.parameters(), fused=True)

    state, saved = TrainState(*(parts := build(0))), {}
    with Checkpointer(root, snapshot="overlapped", background_type=background_type) as checkpoints:
        for step in range(3):  # The last save has no step after it.
            stepped(*parts)
            saved[step] = bits(state.state_dict())
            checkpoints.save(step, {"train": state}, background=True)
    for step, expected in saved.items():
        checkpoints.restore({"train": (other := TrainState(*build(1)))}, step)
        assert bits(other.state_dict()) == expected


@pytest.mark.parametrize("kind", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_overlapped_saves_under_fsdp_with_cpu_offload_are_exact_and_silent(tmp_path, capfd, kind):
    run_ranks(2, offloaded, tmp_path, kind)
    assert "checkpoint" not in "".join(capfd.readouterr()).lower()


def test_overlapped_saves_beside_random_changes_are_exact_or_fail(tmp_path):
    outcomes = overlaps.run(tmp_path, 15)
    assert outcomes["usual", "saved"] > 0 == outcomes["usual", "failed"]


def test_ranks_that_share_a_pool_need_room_for_all_their_snapshots():
    host, *own = (MemoryPool((n,), f"pool {n}", free) for n, free in enumerate((100, 70, 50)))
    assert shortage([(60, [host, own[0]]), (40, [host, own[1]])]) is None
    assert "101 bytes of pool 0" in shortage([(61, [host, own[0]]), (40, [host, own[1]])])
    assert "51 bytes of pool 2" in shortage([(9, [host, own[0]]), (51, [host, own[1]])])


def test_every_cgroup_above_a_process_counts_with_the_cache_that_it_can_drop(tmp_path):
    files = {
        "proc/sys/kernel/random/boot_id": "boot",
        "proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB",
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/memory.max": "9000",
        "sys/fs/cgroup/job/memory.current": "7000",
        "sys/fs/cgroup/job/memory.stat": "anon 5\nactive_file 400\ninactive_file 600\nshmem 7",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/memory.current": "1",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    pools = {each.name.split(" on ")[0]: each.free for each in memory_pools(root=tmp_path)}
    assert pools == {"the memory": 8192 // 2, "the cgroup '/job'": 3000 // 2}


def limit_address_space(room):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))


@pytest.fixture
def cgroup():
    """A new one below this process's own, and the file of its limit."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    old = [f"memory{path}" for _, controllers, path in lines if controllers == "memory"]
    folder = Path("/sys/fs/cgroup", old[0] if old else f".{lines[-1][2]}", uuid.uuid4().hex)
    limit = folder / ("memory.limit_in_bytes" if old else "memory.max")
    with contextlib.suppress(OSError):
        folder.mkdir()
    try:
        yield limit if limit.exists() else pytest.skip("It needs to make a memory cgroup.")
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


def short_of_memory(rank, root, limit):
    """Each rank's snapshot of 160 MiB would fit into the cgroup alone."""
    state = {f"of {rank}": torch.full((40 * MiB,), rank + 1.0)}
    options = {"max_deltas": 3, "memory_limit": 32 * MiB, "thread_count": 1}
    with Checkpointer(root, **options) as checkpoints, our_warnings() as messages:
        checkpoints.save(0, state_at(0))
        if limit:
            limit.write_text(str(300 * MiB))
            (limit.parent / "cgroup.procs").write_text(str(os.getpid()))
        elif rank == 1:
            limit_address_space(150 * MiB)
        dist.barrier()
        for step in (1, 2):
            checkpoints.save(step, state, background=True)
            assert checkpoints.report.step == step
        state[f"of {rank}"].zero_()
        assert checkpoints.restore(state) == 2
    assert state[f"of {rank}"].aminmax() == (rank + 1, rank + 1)
    return [each for each in messages if "foreground" in each]


@pytest.mark.slow
def test_ranks_whose_cgroup_cannot_hold_their_snapshots_save_in_the_foreground(tmp_path, cgroup):
    [warning], others = run_ranks(2, short_of_memory, tmp_path, cgroup)
    assert (f"need {320 * MiB:,} bytes of the cgroup" in warning, others) == (True, [])


@pytest.mark.slow
def test_one_rank_that_is_short_of_address_space_takes_all_to_the_foreground(tmp_path):
    [warning], others = run_ranks(2, short_of_memory, tmp_path, None)
    assert (f"need {160 * MiB:,} bytes of the address space" in warning, others) == (True, [])
