"""The commands' exit codes for each kind of damage that a run can have."""

import os
import shutil

import pytest

from dcp_ext import Checkpointer
from dcp_ext.tools.checkpoint import Checkpoint
from tests.cli.support import run, run_json
from tests.runs import run_of, state_at
from tests.support import data_files, flip_bit, warns


def copy_from_step_1(*patterns):
    def copy(step):
        for file in (f for each in patterns for f in step.with_name("checkpoint-1").glob(each)):
            shutil.copy(file, step)

    return copy


def remove(*patterns):
    return lambda step: [file.unlink() for each in patterns for file in step.glob(each)]


EVERY_COMMAND = ["ls", "verify", "inspect", "plan", "diff", "convert"]
READING_DATA = ["verify", "diff", "convert"]
# What happens to step 2, and the commands that read enough to find it.
DAMAGE = {
    "a bit in the data": (lambda step: flip_bit(data_files(step)[0], 100_000), READING_DATA),
    "a data file is cut": (lambda step: os.truncate(data_files(step)[0], 9), READING_DATA),
    "a data file is gone": (remove("*.distcp"), READING_DATA),
    "a bit in the metadata": (lambda step: flip_bit(step / ".metadata", 99), EVERY_COMMAND),
    "the metadata is empty": (lambda step: os.truncate(step / ".metadata", 0), EVERY_COMMAND),
    "the metadata is gone": (remove(".metadata"), EVERY_COMMAND),
    "only the record is left": (remove(".metadata", "*.distcp"), EVERY_COMMAND),
    "a bit in the record": (lambda step: flip_bit(step / "checkpoint.json", 12), ["ls", "verify"]),
    "the record is gone": (remove("checkpoint.json"), ["ls", "verify"]),
    "another step's data": (copy_from_step_1(".metadata", "*.distcp"), ["ls", "verify"]),
    "another step's record": (copy_from_step_1("checkpoint.json"), ["ls", "verify"]),
    "another step altogether": (copy_from_step_1(".metadata", "[_c]*"), ["ls"]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_that_a_command_meets_is_exit_code_1(tmp_path, damage):
    (harm, finders), root = DAMAGE[damage], tmp_path / "run"
    run_of(root, [1, 2])
    harm(step := root / "checkpoint-2")
    arguments = {"ls": [root], "diff": [step, step], "convert": [step, tmp_path / "converted"]}
    for command in EVERY_COMMAND:
        run(command, *arguments.get(command, [step]), code=int(command in finders))
    statuses = [each["status"] for each in run_json("ls", root, code=int("ls" in finders))["steps"]]
    assert statuses == ["committed", "damaged" if "ls" in finders else "committed"]


def test_a_damaged_rollback_file_is_listed_as_damage(tmp_path):
    checkpoints = run_of(tmp_path, [1, 2])
    checkpoints.restore(state_at(0), 1)
    with warns("steps 2 of .* were set aside"):
        checkpoints.save(2, state_at(2))
    [file] = tmp_path.glob("rollback-*")
    flip_bit(file, 30)
    *_, last = run_json("ls", tmp_path, code=1)["steps"]
    assert (last["name"], last["status"]) == (file.name, "damaged")


def test_a_failed_save_is_no_damage(tmp_path):
    with pytest.raises(Exception, match="pickle"):
        Checkpointer(tmp_path).save(1, {"bad": lambda: 0})
    assert [each["status"] for each in run_json("ls", tmp_path)["steps"]] == ["unfinished"]
    run("inspect", tmp_path / "checkpoint-1", code=2)


def test_a_step_that_expires_while_it_is_listed_is_no_damage(tmp_path, monkeypatch):
    checkpoints, created = run_of(tmp_path, [1], keep_last=1), Checkpoint.created

    def after_the_next_save(checkpoint):
        monkeypatch.undo()
        checkpoints.save(2, state_at(2))
        return created(checkpoint)

    monkeypatch.setattr(Checkpoint, "created", after_the_next_save)
    assert [each["status"] for each in run_json("ls", tmp_path)["steps"]] == ["committed"]
