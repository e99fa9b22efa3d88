"""A copy or a new root never ends the training of the run that it came from."""

import pytest

from dcp_ext import Checkpointer, CheckpointError
from tests.cli.support import run
from tests.runs import restored, run_of, state_at
from tests.support import warns


def resume(root, step, later, **options):
    with Checkpointer(root, **options) as checkpoints:
        checkpoints.restore(state_at(0), step)
        checkpoints.save(later, state_at(later))


@pytest.mark.parametrize("source", ["side", "side/checkpoint-21"])
def test_a_branch_is_not_copied_over_the_steps_that_were_saved_in_a_root(tmp_path, source):
    run_of(root := tmp_path / "root", [10, 20])
    run("cp", root, tmp_path / "side")
    resume(tmp_path / "side", 20, 21)
    resume(root, None, 30)
    assert "would set aside the steps 30" in run("cp", tmp_path / source, root, code=2).stderr
    assert restored(root) == 30


def test_a_new_root_that_has_not_restored_leaves_a_moved_runs_mirror_alone(tmp_path):
    run_of(tmp_path / "first", [10, 20], mirror=(mirror := tmp_path / "mirror"))
    (tmp_path / "first").rename(tmp_path / "done")
    with pytest.raises(CheckpointError, match=r"call restore\(\) first"):
        run_of(tmp_path / "second", [30], mirror=mirror, keep_last=1)
    assert Checkpointer(mirror).steps() == [10, 20]


def test_clearing_away_a_rollback_keeps_what_an_omitted_rule_has_kept(tmp_path):
    run_of(tmp_path, [10, 11, 12], keep_last=2, keep_every=10)
    with warns("were set aside"):
        resume(tmp_path, 11, 13, keep_last=1)
    run("prune", tmp_path, "--set-aside")
    assert Checkpointer(tmp_path).steps() == [10, 13]
