"""Stopping a run and resuming it in new processes, under each layout."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict

from dcp_ext import Checkpointer
from tests.layouts import cpu_group
from tests.ranks import BACKENDS, run_ranks
from tests.support import bits, our_warnings, warns
from tests.training import LAYOUTS, Training, whole


def tensors_of(training):
    """As torch sees them. For FSDP1 it needs a default group that serves the CPU."""
    default = dist.group.WORLD
    dist.group.WORLD = cpu_group() or default
    model, optimizer = get_state_dict(training.model, training.optimizer)
    dist.group.WORLD = default
    return bits(whole({"model": model, "optimizer": optimizer["state"]}))


def first_job(rank, root, layouts):
    """The losses of a run that never saves, and what torch says it held after three steps."""
    expected = {}
    for layout in layouts:
        unbroken = Training(layout, seed=0)
        losses = [unbroken.step() for _ in range(6)]
        training = Training(layout, seed=0)
        with Checkpointer(root / layout, compression="zstd", sync_files=False) as checkpoints:
            assert checkpoints.restore(training.state) is None
            checkpoints.save(0, training.state)
            assert [training.step() for _ in range(3)] == losses[:3], layout
            with our_warnings() as messages:
                checkpoints.save(3, training.state, background=True)
                held = tensors_of(training)
                assert training.step() == losses[3], layout
                checkpoints.wait()
        drifted = ["different values on different ranks" in each for each in messages]
        assert drifted == [True] * (layout == "plain" and rank == 0), layout
        expected[layout] = losses, held
    return expected


def resumed_losses(root, layout):
    losses = {}
    for wanted, done in ((None, 3), (0, 0)):
        training = Training(layout, seed=1)
        with Checkpointer(root / layout) as checkpoints, our_warnings() as messages:
            assert checkpoints.restore(training.state, wanted) == done
        assert messages == []
        assert bool(training.optimizer.state) == bool(done)
        losses[done] = [training.step() for _ in range(done, 6)]
    return losses


def resumed_tensors(rank, root, pairs):
    found = []
    for saved, layout in pairs:
        training = Training(layout, seed=1)
        with Checkpointer(root / saved) as checkpoints:
            assert checkpoints.restore(training.state) == 3
        assert training.scheduler.last_epoch == 3
        found.append(tensors_of(training))
    return found


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, backend):
    root = tmp_path_factory.mktemp("runs")
    return root, run_ranks(4, first_job, root, LAYOUTS, backend=backend)


def second_job(rank, root):
    return {layout: resumed_losses(root, layout) for layout in LAYOUTS}


@pytest.fixture(scope="module")
def resumed(stopped, backend):
    return run_ranks(4, second_job, stopped[0], backend=backend)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_resumed_run_has_the_same_losses_bit_for_bit(stopped, resumed, layout):
    for expected, losses in zip(stopped[1], resumed, strict=True):
        unbroken, _ = expected[layout]
        assert losses[layout] == {3: unbroken[3:], 0: unbroken}


def test_another_world_size_or_layout_gets_the_same_full_tensors(stopped, backend):
    root, expected = stopped
    layouts = [layout for layout in LAYOUTS if layout != "plain"]  # whose ranks drift apart
    pairs = [(layout, layout) for layout in layouts]
    pairs += zip(layouts, [*layouts[1:], "plain"], strict=True)
    with warns("'data.position' were saved per rank"):
        results = run_ranks(2, resumed_tensors, root, pairs, backend=backend)
    for found in results:
        for (saved, layout), tensors in zip(pairs, found, strict=True):
            assert tensors == expected[0][saved][1], (saved, layout)


def streams_after_growing(rank, root):
    training = Training("ddp", seed=1)
    seeded = torch.get_rng_state()
    with Checkpointer(root / "ddp") as checkpoints, our_warnings() as messages:
        checkpoints.restore(training.state)
    assert any("RNG state for 4 of these 5 ranks" in message for message in messages)
    assert torch.equal(torch.get_rng_state(), seeded) == (rank == 4)
    return torch.rand(()).item()


def test_a_rank_that_saved_no_rng_state_does_not_get_anothers(stopped, backend):
    assert len(set(run_ranks(5, streams_after_growing, stopped[0], backend=backend))) == 5
