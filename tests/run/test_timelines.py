"""A rollback holds wherever an abandoned step turns up, and two runs are never taken for one."""

import shutil
import time
from pathlib import Path

import pytest
import torch

from dcp_ext import Checkpointer, CheckpointError, CheckpointExistsError, CheckpointWriter
from dcp_ext.run.run_files import Timeline, tips
from tests.cli.support import run, run_json
from tests.ranks import run_ranks
from tests.run.test_checkpointer_ranks import resume
from tests.runs import folders, restored, run_of, state_at
from tests.support import bits, flip_bit, our_warnings, warns

FIXTURES = Path(__file__).parents[1] / "fixtures"
MILESTONES = {"keep_last": 1, "keep_every": 100}


def roll_back(root, to, steps, **options):
    with Checkpointer(root, **options) as checkpoints, our_warnings():
        checkpoints.restore(state_at(0), to)
        for step in steps:
            checkpoints.save(step, state_at(step))


def test_a_timeline_abandons_what_lies_past_any_of_its_forks_and_every_side_branch():
    first = Timeline.of_new_run()
    second = first.forked_at(100)
    third = second.forked_at(120)
    fourth = third.forked_at(50)
    assert [third.last_step_of(each.id) for each in (first, second)] == [100, 120]
    assert [fourth.last_step_of(each.id) for each in (first, second, third)] == [50, 50, 50]
    assert third.last_step_of(third.id) == third.last_step_of(fourth.id) == float("inf")
    earlier, later = sorted([first.forked_at(150), third], key=lambda each: each.id)
    assert later.last_step_of(earlier.id) == -1
    assert tips([first, second, earlier, later]) == [later, earlier]


def test_a_rollback_on_a_host_whose_clock_is_behind_is_still_the_later(monkeypatch):
    second = Timeline.of_new_run().forked_at(100)
    monkeypatch.setattr(time, "time", lambda: 0.0)
    assert second.forked_at(110).id > second.id


def on_three_pairs_of_nodes(rank, base):
    def job(disks, wanted, saves):
        options = {"peer_copies": 1, "keep_last": 2, "keep_every": 100}
        return resume(rank, [base / disk for disk in disks], wanted, saves, options)[:3]

    job("AB", None, {100: 100, 150: 150, 160: 160})
    job("AC", None, {170: 170, 180: 180})
    job("AC", 100, {110: 1110, 120: 1120})
    return job("BA", None, {150: 1150}), job("AB", None, {})


@pytest.mark.slow
def test_a_node_that_returns_does_not_undo_a_rollback(tmp_path):
    for returned, after in run_ranks(2, on_three_pairs_of_nodes, tmp_path):
        assert (returned[:2], after[:2]) == ((120, 1120), (150, 1150))


def save_again_while_a_node_is_away(rank, base):
    def job(disks, saves):
        return resume(rank, [base / disk for disk in disks], None, saves, {"peer_copies": 1})[:2]

    job("AB", {1: 1, 2: 2})
    job("AC", {2: 20})
    return job("AB", {}), job("BA", {})


def test_a_node_that_returns_with_a_steps_earlier_save_is_no_damage(tmp_path):
    assert run_ranks(2, save_again_while_a_node_is_away, tmp_path) == [((2, 20), (2, 20))] * 2


@pytest.mark.parametrize("every", [None, 1])
def test_a_job_without_the_mirror_rolls_back_the_mirrors_steps_too(tmp_path, every):
    root, options = tmp_path / "run", {"mirror": f"memory://{tmp_path}", "mirror_every": every}
    for step in (100, 160):
        run_of(root, [step], **options).close()
    shutil.rmtree(root / "checkpoint-160")  # The rollback sees no later step at all.
    roll_back(root, 100, [110])
    assert restored(root, **options) == 110
    roll_back(root, None, [120], **options)
    assert restored(options["mirror"]) == 120


def test_a_rollback_while_the_late_mirror_is_down_reaches_it(tmp_path):
    root, volume = tmp_path / "run", tmp_path / "volume"
    options = {"mirror": volume / "mirror", "mirror_every": 1, **MILESTONES}
    run_of(root, [100, 160], **options).close()
    volume.rename(tmp_path / "away")
    volume.touch()
    run_of(root, [170], **MILESTONES)
    with Checkpointer(root, **options) as checkpoints, our_warnings():
        checkpoints.restore(state_at(0), 100)
        volume.unlink()
        (tmp_path / "away").rename(volume)
        checkpoints.save(110, state_at(110))
    assert restored(root, **options) == restored(volume / "mirror") == 110


@pytest.mark.parametrize("source", ["", "checkpoint-110"])
def test_a_backup_hears_of_a_rollback_from_any_later_step(tmp_path, source):
    root, backup = tmp_path / "run", f"memory://{tmp_path}/backup"
    checkpoints = run_of(root, [100, *range(151, 161)], keep_last=10, keep_every=100)
    run("cp", root, backup)
    checkpoints.pin(160)
    run_of(root, [170], **MILESTONES)
    roll_back(root, 100, [110], **MILESTONES)
    run("cp", root / source, backup)
    assert (restored(backup), Checkpointer(backup).steps()) == (110, [100, 110])
    assert run_of(backup, [160, 161], **MILESTONES).steps() == [100, 161]


def test_a_steps_record_alone_tells_of_the_rollback(tmp_path):
    run_of(root := tmp_path / "run", [100, 160])
    backup = shutil.copytree(root, tmp_path / "backup")
    roll_back(root, 100, [110])
    shutil.copytree(root / "checkpoint-110", backup / "checkpoint-110")
    assert restored(backup) == 110
    assert run_json("ls", backup)["steps"][-1]["status"] == "set aside"
    run_of(backup, [120])
    assert len(list(backup.glob("rollback-*"))) == 1


@pytest.mark.parametrize("every", [None, 1])
def test_an_abandoned_step_that_has_lost_its_record_is_in_nobodys_way(tmp_path, every):
    root, options = tmp_path / "run", {"mirror": tmp_path / "mirror", "mirror_every": every}
    run_of(root, [1, 5], **options).close()
    (tmp_path / "mirror/checkpoint-5/checkpoint.json").unlink()
    roll_back(root, 1, [2], **options)
    assert restored(tmp_path / "mirror") == 2


def test_a_follower_hears_of_a_rollback_after_its_step_has_expired(tmp_path):
    trainer, state = run_of(tmp_path, [100, 160], **MILESTONES), state_at(0)
    steps = Checkpointer(tmp_path).follow(state, timeout=0)
    assert next(steps) == 160
    trainer.save(170, state_at(170))
    roll_back(tmp_path, 100, [110, 120], **MILESTONES)
    assert (list(steps), bits(state)) == ([120], bits(state_at(120)))


def test_a_job_that_missed_a_rollback_cannot_undo_it(tmp_path):
    old_job = run_of(tmp_path, [1, 2, 3])
    roll_back(tmp_path, 1, [2])
    with pytest.raises(CheckpointExistsError, match="Another job has rolled"):
        old_job.save(4, state_at(4))
    assert old_job.restore(state_at(0)) == 2
    old_job.save(3, state_at(3))
    assert restored(tmp_path) == 3


def test_a_damaged_record_is_set_aside_by_its_save_and_not_by_its_number(tmp_path):
    root = f"{tmp_path}/run"
    run_of(root, [1, 2])
    for _ in range(2):
        flip_bit(f"{root}/checkpoint-2/checkpoint.json", 12)
        with Checkpointer(root) as checkpoints, warns("Step 2 is damaged", "were set aside"):
            checkpoints.restore(state_at(0))
            checkpoints.save(2, state_at(2))
    assert restored(root) == 2


@pytest.mark.parametrize("every", [None, 1])
@pytest.mark.parametrize("own_steps", [[], [1]])
def test_another_runs_mirror_is_refused_and_left_alone(tmp_path, every, own_steps):
    options = {"mirror": tmp_path / "mirror", "mirror_every": every, "keep_last": 1}
    run_of(tmp_path / "first", [5], **options).close()
    run_of(tmp_path / "second", own_steps)
    refusal = "different runs" if own_steps else "Give a new run a new mirror"
    with pytest.raises(CheckpointError, match=refusal):
        restored(tmp_path / "second", **options)
    if not every:
        with pytest.raises(CheckpointError, match=refusal):
            run_of(tmp_path / "second", [9], **options)
    assert folders(tmp_path / "mirror") == ["checkpoint-5"]


def test_a_run_goes_on_from_its_mirror_in_the_next_jobs_scratch_directory(tmp_path):
    options = {"mirror": tmp_path / "mirror", "mirror_every": 1}
    run_of(tmp_path / "job 1", [5], **options).close()
    shutil.rmtree(tmp_path / "job 1")
    with Checkpointer(tmp_path / "job 2", **options) as checkpoints:
        with warns("That run goes on in"):
            assert checkpoints.restore(state_at(0)) == 5
        checkpoints.save(6, state_at(6))
    assert restored(tmp_path / "job 2", **options) == restored(tmp_path / "mirror") == 6


def test_a_follower_does_not_take_a_new_run_for_the_old(tmp_path):
    run_of(root := tmp_path / "run", [1])
    steps = Checkpointer(root).follow(state_at(0), timeout=0)
    assert next(steps) == 1
    shutil.rmtree(root)
    run_of(root, [2])
    with pytest.raises(CheckpointError, match="different runs"):
        next(steps)


@pytest.mark.parametrize("make", [Checkpointer, CheckpointWriter])
def test_an_empty_mirror_is_not_the_working_directory(tmp_path, make):
    with pytest.raises(ValueError, match="empty string"):
        make(tmp_path, mirror="")
    with pytest.raises(ValueError, match="empty string"):
        Checkpointer("")


def test_a_run_of_version_1_keeps_its_rollback_and_gets_timelines(tmp_path):
    root = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    stale = shutil.copytree(root, tmp_path / "mirror")
    with Checkpointer(root) as checkpoints, warns("steps 2 of .* were set aside"):
        checkpoints.restore({}, 1, rng=False)
        checkpoints.save(3, state_at(3))
    assert Checkpointer(root, mirror=stale).steps() == [1, 3]
    run("cp", root, stale)
    assert (Checkpointer(stale).steps(), restored(stale)) == ([1, 3], 3)


def test_a_run_of_version_2_is_read_and_goes_on(tmp_path):
    """Frozen, on an object store: steps 2, 3 and 9 under keep_every=2, then a rollback to 3 without
    that rule. Steps 9 and 4 were pinned, and step 6 is not finite."""
    root, state = shutil.copytree(FIXTURES / "run-v2", tmp_path / "run"), {"w": torch.zeros(2)}
    with Checkpointer(root, keep_last=1) as checkpoints:
        with warns("Step 6 has NaN.*newest finite step is 5"):
            assert checkpoints.restore(state, rng=False) == 6
        assert (checkpoints.steps(), checkpoints.info(6)) == ([2, 4, 5, 6], {"timeline": "second"})
        Checkpointer(root).restore(state, 4, rng=False)
        assert state["w"].tolist() == [40, 1]
        for step in (9, 10):
            checkpoints.save(step, state)
        assert checkpoints.steps() == [2, 4, 10]
