"""`follow`, beside a job that saves, removes and rolls back."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dcp_ext import Checkpointer, CorruptCheckpointError, TrainState
from dcp_ext.run import following
from tests.ranks import run_ranks
from tests.run.test_checkpointer_ranks import sharded_at
from tests.runs import folders, run_of, state_at
from tests.support import bits, data_files, flip_bit, warns, weights


def save_steps(rank, root, count):
    with Checkpointer(root, keep_last=1, sync_files=False) as checkpoints:
        for step in range(1, count + 1):
            state = {"sharded": weights(100_000, seed=step), "step": step, "other": weights(9)}
            checkpoints.save(step, state)


def follow_steps(rank, root, count):
    state, steps = sharded_at(0), []
    with Checkpointer(root) as checkpoints:
        for step in checkpoints.follow(state, timeout=60):
            assert bits(state) == bits(sharded_at(step))
            steps.append(step)
            if step == count:
                break
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("followers", [1, 2])
def test_a_follower_gets_whole_increasing_steps_and_the_last(tmp_path, followers):
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(run_ranks, followers, follow_steps, tmp_path / "run", 300)
        run_ranks(1, save_steps, tmp_path / "run", 300)
        steps, *others = pending.result()
    assert others == [steps] * (followers - 1)
    assert (steps, steps[-1]) == (sorted(set(steps)), 300)


def test_it_takes_only_the_weights_and_changes_nothing(tmp_path):
    model, target = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    Checkpointer(tmp_path).save(1, {"net": TrainState(model, optimizer), "tokens": 5})
    before = folders(tmp_path), os.stat(tmp_path).st_mtime_ns, bits(torch.get_rng_state())
    assert list(Checkpointer(tmp_path).follow({"net": TrainState(target)}, timeout=0)) == [1]
    assert bits(target.state_dict()) == bits(model.state_dict())
    assert (folders(tmp_path), os.stat(tmp_path).st_mtime_ns, bits(torch.get_rng_state())) == before
    assert list(Checkpointer(tmp_path / "not yet").follow({}, timeout=0)) == []


def test_after_a_rollback_it_follows_the_new_history(tmp_path):
    trainer, state = run_of(tmp_path, [1, 2, 3]), state_at(0)
    steps = Checkpointer(tmp_path).follow(state, timeout=0)
    assert next(steps) == 3
    trainer.restore(state_at(0), 1)
    with warns("set aside"):
        trainer.save(2, state_at(20))
    assert (list(steps), bits(state)) == ([2], bits(state_at(20)))


def test_a_damaged_step_leaves_the_state_whole(tmp_path):
    trainer, state = run_of(tmp_path, [1]), state_at(0)
    steps = Checkpointer(tmp_path).follow(state, timeout=0)
    assert next(steps) == 1
    trainer.save(2, state_at(2))
    flip_bit(data_files(tmp_path / "checkpoint-2")[0], 100_000)
    with warns("Step 2 is damaged"):
        assert (list(steps), bits(state)) == ([], bits(state_at(1)))


def test_an_older_step_that_damage_leads_back_to_is_yielded(tmp_path):
    trainer, state = run_of(tmp_path, [1, 2]), state_at(0)
    steps = Checkpointer(tmp_path).follow(state, timeout=0)
    assert next(steps) == 2
    trainer.save(3, state_at(3))
    for step in (2, 3):
        flip_bit(data_files(tmp_path / f"checkpoint-{step}")[0], 100_000)
    with warns("is damaged"):
        assert (list(steps), bits(state)) == ([1], bits(state_at(1)))


def test_if_the_only_step_is_damaged_it_waits_for_the_next_or_raises(tmp_path):
    trainer, state = run_of(tmp_path, [1], keep_last=1), state_at(0)
    flip_bit(data_files(tmp_path / "checkpoint-1")[0], 100_000)
    with warns("partly loaded"), pytest.raises(CorruptCheckpointError):
        next(Checkpointer(tmp_path).follow(state, timeout=0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(following, "warn", lambda _: trainer.save(2, state_at(2)))
        assert next(Checkpointer(tmp_path).follow(state, timeout=60)) == 2
    assert bits(state) == bits(state_at(2))


class Settings:
    def __init__(self, scales):
        self.scales = scales

    def state_dict(self):
        return {"scales": self.scales}

    def load_state_dict(self, state):
        self.scales = state["scales"]


@pytest.mark.parametrize("blank", [lambda: None, dict], ids=["None", "an empty dict"])
def test_a_target_without_a_form_takes_that_of_each_step(tmp_path, blank):
    def state_with(scales):
        return {"top": scales(), "inner": {"scales": scales()}, "held": Settings(scales())}

    trainer, state = Checkpointer(tmp_path, max_deltas=5), state_with(blank)
    own, steps = state["top"], Checkpointer(tmp_path).follow(state, timeout=0)
    forms = [
        {"a": 1},
        {"a": 2, "b": weights(9)},
        {"b": weights(9, seed=1), "c": {"d": 1}},
        {"b": 3},
    ]
    for step, form in enumerate(forms):
        trainer.save(step, state_with(form.copy))
        assert next(steps) == step
        found = [state["top"], state["inner"]["scales"], state["held"].scales]
        assert bits(found) == bits([form] * 3)
        assert own is None or state["top"] is own
