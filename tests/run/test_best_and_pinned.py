"""`keep_best`, `best_step`, `pin` and `unpin`."""

import random
import shutil

import pytest

from dcp_ext import Checkpointer, CheckpointNotFoundError
from dcp_ext.run import scan
from tests.cli.support import run_json
from tests.runs import restored, run_of, state_at
from tests.support import our_warnings, warns


def save_losses(root, losses, wanted=None, **options):
    with Checkpointer(root, sync_files=False, **options) as checkpoints:
        checkpoints.restore(state_at(0), wanted)
        for step, loss in losses.items():
            checkpoints.save(step, state_at(step), info={"loss": loss})
    return checkpoints.steps()


@pytest.mark.parametrize("seed", range(4))
def test_the_kept_steps_are_right_through_restarts_rollbacks_and_saving_again(tmp_path, seed):
    rng, live, step = random.Random(seed), {}, 0
    mode, sign = rng.choice([("min", 1), ("max", -1)])
    options = {
        "keep_last": 2,
        "keep_every": 9,
        "keep_best": 3,
        "best_by": "loss",
        "best_mode": mode,
    }
    checkpoints = Checkpointer(tmp_path, sync_files=False, **options)
    for _ in range(40):
        if live and rng.random() < 0.2:
            checkpoints = Checkpointer(tmp_path, sync_files=False, **options)
            step = checkpoints.restore(state_at(0), rng.choice(sorted(live)[-4:]))
            live = {old: loss for old, loss in live.items() if old <= step}
        step += rng.choice([0, 1, 1, 1, 2])
        live[step] = rng.choice([None, float("nan"), -sign * float("inf"), *range(12)])
        with our_warnings():
            checkpoints.save(step, state_at(step), info={"loss": live[step]})
        best = [s for _, s in sorted((sign * v, s) for s, v in live.items() if type(v) is int)]
        live = {s: v for s, v in live.items() if s in (*best[:3], *sorted(live)[-2:]) or s % 9 == 0}
        assert checkpoints.steps() == sorted(live)
        assert Checkpointer(tmp_path).best_step() == (best[0] if best else None)


def test_an_older_run_is_ranked_once_and_later_saves_read_no_old_records(tmp_path, monkeypatch):
    save_losses(tmp_path, {step: abs(step - 7) for step in range(1, 60)})
    options = {"keep_last": 100, "keep_best": 30, "best_by": "loss"}
    save_losses(tmp_path, {60: 99}, **options)
    examined, examine = set(), scan._examine
    monkeypatch.setattr(scan, "_examine", lambda *a: examined.add(a[2]) or examine(*a))
    Checkpointer(tmp_path, **options).save(61, state_at(61))
    assert min(examined) > 50
    assert save_losses(tmp_path, {62: 99}, keep_best=2, best_by="loss") == [6, 7, 62]


def test_a_metric_that_is_no_number_is_named(tmp_path):
    with warns("is no number"):
        assert save_losses(tmp_path, {1: "0.1", 2: 5, 3: 6}, keep_best=1, best_by="loss") == [2, 3]
    with warns("info has 'loss', but best_by is 'los'"):
        save_losses(tmp_path / "typo", {1: 1}, keep_best=1, best_by="los")
    with pytest.raises(ValueError, match="best_by"):
        run_of(tmp_path / "other", [1]).best_step()


def test_a_pin_holds_for_other_jobs_and_in_the_mirror_until_it_is_taken_away(tmp_path):
    root, options = tmp_path / "run", {"keep_last": 1, "mirror": f"memory://{tmp_path}"}
    trainer = run_of(root, [1], **options)
    Checkpointer(root).pin(1)
    for step in (2, 3):
        trainer.save(step, state_at(step))
    assert restored(root, 1) == restored(options["mirror"], 1) == 1
    with pytest.raises(CheckpointNotFoundError, match="Step 2"):
        trainer.pin(2)
    root.rename(tmp_path / "away")
    assert save_losses(root, {4: 0}, **options) == [1, 4]
    trainer.unpin(1)
    trainer.save(5, state_at(5))
    assert trainer.steps() == [5]


def test_a_pin_does_not_pass_to_the_step_that_replaces_it(tmp_path):
    checkpoints = run_of(tmp_path, [1, 2])
    checkpoints.pin(1)
    checkpoints.pin(2)
    with warns("set aside"):
        assert save_losses(tmp_path, {2: 0, 3: 0}, 1, keep_last=1) == [1, 3]


@pytest.mark.parametrize("every", [None, 4])
def test_what_an_omitted_rule_has_kept_stays_until_it_is_pruned(tmp_path, every):
    root, mirror = tmp_path / "run", tmp_path / "mirror"
    tiers = {"mirror": mirror, "mirror_every": every, "keep_last": 1}
    losses = {step: abs(step - 4) for step in range(1, 12)}
    save_losses(root, losses, keep_every=3, keep_best=1, best_by="loss", **tiers)
    mirrored = Checkpointer(mirror).steps()[:-1]
    assert save_losses(root, {12: 0, 13: 0}, **tiers) == sorted({3, 4, 6, 9, *mirrored, 13})
    save_losses(root, {14: 0})
    save_losses(root, {15: 0, 16: 0}, keep_every=5, **tiers)
    assert Checkpointer(root).steps() == [3, 4, 6, 9, 15, 16]
    assert {*mirrored} <= {*Checkpointer(mirror).steps()}
    assert run_json("prune", root)["kept"] == [15, 16]


def test_a_rule_that_is_given_again_decides_again(tmp_path):
    ranking = {"keep_best": 1, "best_by": "loss"}
    save_losses(tmp_path, {1: 5, 2: 1, 3: 6}, **ranking)
    assert save_losses(tmp_path, {4: 0, 5: 7}, keep_last=1) == [2, 5]
    assert save_losses(tmp_path, {6: 0, 7: 8}, **ranking) == [6, 7]


def test_a_rollback_does_not_forget_the_rules_of_the_steps_that_it_abandons(tmp_path):
    save_losses(tmp_path, {1: 0, 2: 0, 3: 0})
    save_losses(tmp_path, {4: 0, 5: 0}, keep_last=3, keep_every=2)
    with warns("set aside"):
        assert save_losses(tmp_path, {4: 0, 5: 0, 6: 0}, 3, keep_last=1) == [2, 6]


def test_a_late_mirror_keeps_the_milestones_of_a_job_that_the_root_never_saw(tmp_path):
    root, tiers = tmp_path / "run", {"mirror": tmp_path / "mirror", "mirror_every": 1}
    save_losses(root, {1: 0}, **tiers)
    stale = shutil.copytree(root, tmp_path / "stale")
    for step in (2, 3):
        save_losses(root, {step: 0}, keep_every=2, **tiers)
    for step in (4, 5):
        run_of(stale, [step], keep_last=1, **tiers).close()
    assert Checkpointer(tmp_path / "mirror").steps() == [2, 5]
