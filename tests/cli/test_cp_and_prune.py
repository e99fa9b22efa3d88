"""The commands that take a whole run: `cp`, `prune`, `verify` and the marks of `ls`."""

import os

import pytest

from dcp_ext import Checkpointer, open_checkpoint, save_full
from tests.cli.support import cannot_run, run, run_json
from tests.deltas import policy, publish
from tests.run.test_best_and_pinned import save_losses
from tests.run.test_checkpointer import write
from tests.run.test_checkpointer_ranks import job
from tests.runs import folders, restored, run_of, state_at
from tests.support import bits, data_files, flip_bit, loaded, save, warns


def statuses(*arguments, **options):
    return {each["step"]: each["status"] for each in run_json("cp", *arguments, **options)["steps"]}


def test_a_run_goes_to_a_store_and_back_with_its_pins_exports_and_rollbacks(tmp_path):
    root, store = tmp_path / "run", f"memory://{tmp_path}/store"
    checkpoints = run_of(root, [1, 2, 3], compression="zstd")
    checkpoints.pin(1)
    write(f"{checkpoints.path(2)}/export/weights")
    assert statuses(root, store) == dict.fromkeys([1, 2, 3], "copied")
    checkpoints.restore(state_at(0), 1)
    with warns("set aside"):
        checkpoints.save(2, state_at(2), info="new")
    write(f"{checkpoints.path(2)}/export/new")
    assert statuses(root, store) == {1: "already there", 2: "copied"}
    run("cp", store, back := tmp_path / "back")
    assert (restored(back), Checkpointer(back).info(2)) == (2, "new")
    assert os.listdir(back / "checkpoint-2/export") == ["new"]
    assert run_of(back, [3], keep_last=1).steps() == [1, 3]


def test_a_step_goes_into_a_run_and_a_plain_checkpoint_to_its_path(tmp_path):
    run_of(tmp_path / "run", [1, 2])
    run("cp", tmp_path / "run/checkpoint-2", tmp_path / "a")
    run("cp", f"{tmp_path}/run/checkpoint-1/", f"{tmp_path}/a/checkpoint-1/")
    assert [restored(tmp_path / "a", step) for step in (1, 2)] == [1, 2]
    run("cp", tmp_path / "run/checkpoint-1", tmp_path / "a/checkpoint-7", code=2)
    run("cp", tmp_path / "run", tmp_path / "run/inside", code=2)
    run_of(tmp_path / "other", [3])
    assert "different runs" in cannot_run("cp", tmp_path / "other", tmp_path / "a")
    for seed in (1, 2):
        save(state_at(seed), tmp_path / f"plain {seed}")
        run("cp", tmp_path / f"plain {seed}", tmp_path / "copy", code=2 * (seed - 1))
    assert loaded(state_at(0), tmp_path / "copy") == bits(state_at(1))
    assert sorted(os.listdir(tmp_path / "copy")) == sorted(os.listdir(tmp_path / "plain 1"))


def test_damage_is_not_copied_and_a_second_run_takes_only_what_is_missing(tmp_path):
    run_of(root := tmp_path / "run", [1, 2], single_file_per_rank=False)
    *_, last = files = data_files(root / "checkpoint-1")
    flip_bit(last, 100)
    assert statuses(root, tmp_path / "copy", code=1) == {1: "damaged", 2: "copied"}
    assert Checkpointer(tmp_path / "copy").steps() == [2]
    report = run_json("verify", root, code=1)
    assert (report["steps"], report["damage"][0]["file"]) == ({"1": False, "2": True}, str(last))
    flip_bit(last, 100)
    flip_bit(tmp_path / "copy/checkpoint-1" / files[0].name, 100)
    first, _ = run_json("cp", root, tmp_path / "copy")["steps"]
    assert first["copied_bytes"] == files[0].stat().st_size + last.stat().st_size
    assert restored(tmp_path / "copy", 1) == 1
    run("verify", tmp_path / "copy")


def test_prune_goes_by_the_runs_rules_and_ls_shows_what_they_hold(tmp_path):
    save_losses(tmp_path, {1: 5, 2: 1, 3: 4, 4: 3, 5: 6}, keep_last=9, keep_best=1, best_by="loss")
    Checkpointer(tmp_path).pin(3)
    save(state_at(0), tmp_path / "checkpoint-0")
    steps = run_json("ls", tmp_path)["steps"]
    marks = [[each["step"] for each in steps if each[m]] for m in ("best", "pinned", "refused")]
    assert marks == [[2], [3], [0]]
    assert run_json("prune", tmp_path)["removed"] == []
    before = folders(tmp_path)
    assert run_json("prune", tmp_path, "--keep-last=1", "--dry-run")["removed"] == [1, 4]
    assert folders(tmp_path) == before
    run("prune", tmp_path, "--keep-last=1")
    assert Checkpointer(tmp_path).steps() == [2, 3, 5]
    assert (tmp_path / "checkpoint-0").exists()
    run("prune", tmp_path / "checkpoint-5", code=2)
    data_files(tmp_path / "checkpoint-5")[0].unlink()
    run("prune", tmp_path, "--keep-last=1", "--best-mode=max", code=1)
    assert Checkpointer(tmp_path).steps() == [2, 3, 5]


@pytest.mark.slow
def test_node_local_directories_are_copied_into_one_and_pruned_only_together(tmp_path):
    disks = [tmp_path / name for name in "abc"]
    job(disks, saves={1: 1, 2: 2}, peer_copies=1)
    for some in (disks[:1], disks[:2]):
        run("prune", *some, "--keep-last=1", code=2)
    run("cp", disks[0], tmp_path / "copy", code=2)
    flip_bit(disks[0] / "checkpoint-2/__0_0.distcp", 5000)
    run("verify", *disks, code=1)
    run("cp", *disks, tmp_path / "copy")
    run("verify", tmp_path / "copy")
    flip_bit(disks[0] / "checkpoint-2/__0_0.distcp", 5000)
    for roots in (disks, [tmp_path / "copy"]):
        run("prune", *roots, "--keep-last=1")
        assert [folders(root) for root in roots] == [["checkpoint-2"]] * len(roots)
    assert job([tmp_path / "copy"] * 2)[:2] == (2, 2)


def test_two_runs_or_a_run_and_its_copy_are_not_taken_for_nodes(tmp_path):
    run_of(a := tmp_path / "a", [1, 2])
    run("cp", a, tmp_path / "backup")
    run_of(a, [3])
    run_of(tmp_path / "b", [2, 20])
    for other in (tmp_path / "b", tmp_path / "backup"):
        for command in (["prune", "--keep-last=1"], ["verify"], ["cp", tmp_path / "copy"]):
            assert "not the nodes of one run" in cannot_run(command[0], a, other, *command[1:])
    assert "No step has" in cannot_run("prune", a, "--keep-best=1", "--best-by=los")
    assert Checkpointer(a).steps() == [1, 2, 3]


def test_a_step_that_has_lost_its_record_is_damage(tmp_path):
    run_of(root := tmp_path / "run", [1, 2])
    (root / "checkpoint-2/checkpoint.json").unlink()
    run("verify", root, code=1)
    assert statuses(root, tmp_path / "copy", code=1) == {1: "copied", 2: "damaged"}


def test_prune_removes_nothing_while_the_newest_step_is_damaged(tmp_path):
    run_of(tmp_path, [1, 2])
    flip_bit(data_files(tmp_path / "checkpoint-2")[0], 100_000)
    assert "Nothing was removed" in run("prune", tmp_path, "--keep-last=1", code=1).output
    assert restored(tmp_path, 1) == 1


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_prune_removes_what_was_set_aside_and_then_its_bases(tmp_path, scheme):
    root = f"{scheme}{tmp_path}/run"
    publish(root, [1, 2, 3, 4])
    with Checkpointer(root, keep_last=1) as checkpoints, warns("set aside"):
        checkpoints.pin(3)
        checkpoints.restore(policy(0), 2)
        checkpoints.save(3, policy(3))
        assert run_json("prune", root, "--set-aside")["set_aside_removed"] == [4]
        assert checkpoints.steps() == [1, 2, 3]
        checkpoints.unpin(3)
        before = folders(root)
        for flags in (["--dry-run"], []):
            assert folders(root) == before
            result = run_json("prune", root, "--set-aside", *flags)
            assert (result["set_aside_removed"], result["removed"]) == ([3], [1, 2])
        checkpoints.save(4, policy(4))
    assert [each["name"].partition(".")[0] for each in run_json("ls", root)["steps"]] == [
        "checkpoint-4"
    ]


def test_an_export_that_has_changed_is_copied_again(tmp_path):
    run_of(root := tmp_path / "run", [1])
    for seed, options in enumerate([{}, {}, {"max_shard_size": 150_000}]):
        state = {key: state_at(seed + n)["weights"] for n, key in enumerate("ab")}
        save_full(root / "checkpoint-1/hf", state, **options)
        for is_new in (True, False):
            [step] = run_json("cp", root, tmp_path / "copy")["steps"]
            assert bool(step["copied_bytes"]) == is_new
        assert bits(dict(open_checkpoint(tmp_path / "copy/checkpoint-1/hf"))) == bits(state)
