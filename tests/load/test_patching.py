"""A follower of deltas fetches the differences alone, and applies them in place."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dcp_ext import Checkpointer, CorruptCheckpointError
from dcp_ext.load import patching
from tests.deltas import drifting, policy, publish
from tests.ranks import run_ranks
from tests.support import (
    bits,
    bytes_read,
    data_files,
    flip_bit,
    our_warnings,
    stored_size,
    warns,
    weights,
)

LARGE = 2_200_000


def fetched_for(step, steps, state, dim=None):
    with bytes_read() as counts:
        assert next(steps) == step
    assert bits(state) == bits(policy(step, dim))
    return sum(counts)


def test_a_follower_fetches_only_the_deltas_that_it_lacks(tmp_path):
    steps = Checkpointer(tmp_path).follow(state := policy(999))
    addresses = [each.data_ptr() for each in state["model"].values()]
    for new, is_whole in (([1, 2], True), ([3], False), ([4, 5, 6], False), ([7, 8], True)):
        publish(tmp_path, new, max_deltas=5)
        fetched = fetched_for(new[-1], steps, state)
        of_new = sum(stored_size(tmp_path / f"checkpoint-{step}") for step in new)
        assert fetched <= of_new
        assert (fetched > LARGE) == is_whole
    assert addresses == [each.data_ptr() for each in state["model"].values()]


def test_only_a_tensor_that_was_altered_is_loaded_whole(tmp_path):
    steps = Checkpointer(tmp_path).follow(state := policy(999))
    for step, key in enumerate(["large", "frozen", "cube", None, "large", None], 1):
        if key:
            state["model"][key].view(-1)[7] += 1
        publish(tmp_path, [step], max_deltas=9)
        assert (fetched_for(step, steps, state) > LARGE) == (key == "large")


def test_words_that_come_out_wrong_are_found_by_their_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(patching, "fingerprint_tensors", lambda of: dict.fromkeys(of, 0))
    steps = Checkpointer(tmp_path).follow(state := policy(999))
    for step in (1, 2):
        publish(tmp_path, [step])
        assert fetched_for(step, steps, state) > LARGE
        changing = policy(2)["model"]["large"] != policy(1)["model"]["large"]
        state["model"]["large"][tuple(changing.nonzero()[9])] = 5


def test_a_damaged_delta_changes_nothing(tmp_path):
    publish(tmp_path, [1])
    steps = Checkpointer(tmp_path).follow(state := policy(999), timeout=0)
    next(steps)
    publish(tmp_path, [2])
    [file] = data_files(tmp_path / "checkpoint-2")
    flip_bit(file, file.stat().st_size // 2)
    data_files(tmp_path / "checkpoint-1")[0].unlink()  # so that it cannot load that again
    with pytest.raises(CorruptCheckpointError), warns("stays as it is"):
        next(steps)
    assert bits(state) == bits(policy(1))


def test_modules_ties_casts_and_views_follow(tmp_path):
    def saved(step):
        weight = drifting(step, 300, 200, dtype=torch.float32)
        others = {key: drifting(step, 90, 70, seed=n) for n, key in enumerate(["cast", "t", "a"])}
        whole = {"whole": weights(5000, seed=step), "z": torch.view_as_complex(weight.view(-1, 2))}
        return {"net": {"0.weight": weight, "1.weight": weight}, **others, **whole}

    net = nn.Sequential(*(nn.Linear(200, 300, bias=False) for _ in range(2)))
    net[1].weight = net[0].weight
    fused = torch.zeros(90, 140, dtype=torch.bfloat16)
    state = saved(99) | {"net": net, "cast": torch.zeros(90, 70), "a": fused[:, 70:]}
    state["t"] = torch.zeros(70, 90, dtype=torch.bfloat16).t()
    trainer, steps = Checkpointer(tmp_path, max_deltas=9), Checkpointer(tmp_path).follow(state)
    for step in range(4):
        trainer.save(step, expected := saved(step))
        version = net[0].weight._version
        with our_warnings() as messages:
            assert next(steps) == step
        assert [each[:18] for each in messages] == ["'cast', 'z' cannot"] * (step == 1)
        expected["cast"] = expected["cast"].float()
        assert bits(state | {"net": dict(net.state_dict())}) == bits(expected)
        assert net[0].weight._version > version
    assert not fused[:, :70].any()


def train_and_follow(rank, root, dim):
    steps, fetched = Checkpointer(root).follow(state := policy(999, dim)), []
    with Checkpointer(root, max_deltas=9) as trainer:
        for step in range(1, 6):
            trainer.save(step, policy(step, 0))
            if step == 4 and rank == 1:
                state["model"]["large"].to_local()[3, 3] = 1
            dist.barrier()
            fetched.append(fetched_for(step, steps, state, dim))
    return fetched


@pytest.mark.parametrize(
    "dim",
    [
        0,
        pytest.param(1, marks=pytest.mark.slow),
        pytest.param("replicated", marks=pytest.mark.slow),
    ],
)
def test_ranks_of_any_layout_fetch_a_delta_once_between_them(tmp_path, dim):
    by_rank = run_ranks(3, train_and_follow, tmp_path, dim)
    for step, fetched in enumerate(map(sum, zip(*by_rank, strict=True)), 1):
        if step in (1, 4):
            assert fetched > LARGE
        else:
            assert fetched < stored_size(tmp_path / f"checkpoint-{step}")
