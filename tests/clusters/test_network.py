"""Jobs in which gloo cannot connect, and the sockets that ranks hold where it can."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

from dcp_ext import Checkpointer, CheckpointError, LocalityError, load_full, save_full
from dcp_ext.distributed import gloo
from dcp_ext.distributed.point_to_point import Peers
from tests.ranks import run_ranks, sockets
from tests.runs import own_state, run_of
from tests.support import MiB, bits, fails_with, loaded, our_warnings, save, weights


def lose_the_network(rank, how):
    """The default group is connected already, as NCCL would be."""
    if rank == 1 and how == "refused":
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
    elif rank == 1:
        gloo.lazy_gloo_group = lambda *_: threading.Event().wait()


def run_without_gloo(rank, root, how):
    lose_the_network(rank, how)
    with Checkpointer(root, timeout=1) as checkpoints, our_warnings() as messages:
        for step in (1, 2):
            checkpoints.save(step, own_state(rank, step))
        with pytest.raises(CheckpointError, match=r"background save.*GLOO_SOCKET_IFNAME"):
            checkpoints.save(3, own_state(rank, 3), background=True)
        assert checkpoints.restore(state := own_state(rank, 0)) == 2
    assert bits(state) == bits(own_state(rank, 2))
    return messages


@pytest.mark.parametrize("how", ["refused", pytest.param("silent", marks=pytest.mark.slow)])
def test_saves_and_restores_go_on_with_one_warning(tmp_path, how):
    [message], *others = run_ranks(3, run_without_gloo, tmp_path, how)
    assert "GLOO_SOCKET_IFNAME" in message
    assert others == [[], []]


def load_without_gloo(rank, root, how):
    save(state := own_state(rank, 1), root / "shared")
    save(state, root / str(rank))
    lose_the_network(rank, how)
    with our_warnings() as messages:
        assert loaded(state, root / "shared", timeout=1) == bits(state)
    with fails_with(LocalityError, "GLOO_SOCKET_IFNAME"):
        loaded(state, root / str(rank), timeout=1)
    return messages


@pytest.mark.filterwarnings("ignore:.*GLOO_SOCKET_IFNAME")
@pytest.mark.parametrize("how", ["refused", pytest.param("silent", marks=pytest.mark.slow)])
def test_a_load_goes_on_with_one_warning_unless_it_needs_other_ranks_files(tmp_path, how):
    [message] = sum(run_ranks(3, load_without_gloo, tmp_path, how), [])  # noqa: RUF017
    assert "GLOO_SOCKET_IFNAME" in message


def no_group_at_all(rank, root):
    lose_the_network(rank, "refused")
    calls = [
        lambda: Checkpointer(root).restore({}),
        lambda: save_full(root / "a.pt", {}),
        lambda: load_full(root / "a.pt", {}),
    ]
    for call in calls:
        with pytest.raises(CheckpointError, match=r"GLOO_SOCKET_IFNAME.*default group failed too"):
            call()


@pytest.mark.skipif(torch.cuda.is_available(), reason="The default group would work.")
def test_without_any_working_group_every_rank_names_the_variable(tmp_path):
    run_ranks(2, no_group_at_all, tmp_path, backend="cuda:gloo")


def own_group(rank, root):
    group, some = dist.new_group(), dist.new_group([0])
    lose_the_network(rank, "refused")
    with Checkpointer(root / str(rank), coordination_group=group) as checkpoints:
        checkpoints.save(2, own_state(rank, 2), background=True)
        dist.barrier()  # as training would
        with pytest.raises(CheckpointError, match="already has the steps"):
            checkpoints.save(1, own_state(rank, 1))
        assert checkpoints.restore(state := own_state(rank, 0)) == 2
    assert bits(state) == bits(own_state(rank, 2))
    with Checkpointer(root / "a", coordination_group=group) as first:
        first.save(1, own_state(rank, 1), background=True)
        assert run_of(root / "b", [1], coordination_group=group).steps() == first.steps() == [1]
    dist.barrier(group)  # It is still the user's.
    with pytest.raises(ValueError, match="of all ranks"):
        Checkpointer(root, coordination_group=some)
    dist.destroy_process_group(group)
    with pytest.raises(ValueError, match="a live group"):
        Checkpointer(root, coordination_group=group)
    with pytest.raises(CheckpointError, match="coordination_group is the default group"):
        Checkpointer(root, coordination_group=dist.group.WORLD).save(1, {}, background=True)


def test_a_coordination_group_takes_the_private_ones_place(tmp_path):
    run_ranks(2, own_group, tmp_path)


def extra_sockets(rank, root):
    state = {str(number): weights(MiB // 16, seed=number) for number in range(32)}
    save(state, root / "plain", sync_files=False)
    before, during, flush = sockets(), [], Peers.flush
    Peers.flush = lambda *args, **kwargs: (during.append(sockets()), flush(*args, **kwargs))
    for _ in range(2):
        assert loaded(state, root / "plain") == bits(state)
    in_load, after_load = max(during) - before, sockets() - before
    checkpoints = run_of(root / "run", [1], sync_files=False)
    checkpoints.restore(state := {"weights": torch.zeros(50_000)})
    in_run = sockets() - before
    dist.barrier()
    checkpoints.close()
    return in_load, after_load, in_run, sockets() - before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not loaded")
def test_on_16_ranks_each_has_sockets_only_to_those_it_talks_to(tmp_path):
    in_load, after_load, in_run, closed = zip(*run_ranks(16, extra_sockets, tmp_path), strict=True)
    assert max(in_load) <= 8
    # One listens. Rank 0 hears from every rank.
    expected = [1 + len(gloo.collective_neighbours(rank, 16)) for rank in range(16)]
    assert list(in_run) == expected
    assert max(in_run[1:]) <= 8
    assert set(after_load) == set(closed) == {0}


@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 100])
def test_neighbours_name_each_other(size):
    pairs = {(a, b) for a in range(size) for b in gloo.collective_neighbours(a, size)}
    assert pairs == {(b, a) for a, b in pairs if a != b}
