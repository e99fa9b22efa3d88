"""Checkpointer in one process, on a local disk and on a store that cannot rename."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from dcp_ext import (
    AccessDeniedError,
    Checkpointer,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    StorageError,
    TrainState,
    UnfinishedCheckpointError,
    UnsupportedFormatError,
)
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.run import run_files
from dcp_ext.save.rank_save import Save
from tests.ranks import fork
from tests.runs import Unsavable, age, folders, restored, run_of, state_at, unwritable
from tests.support import bits, data_files, flip_bit, loaded, our_warnings, warns


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    return str(tmp_path / "run") if request.param == "local" else f"memory://{tmp_path}/run"


def write(path, content=b"x"):
    fs, path = fsspec.url_to_fs(path, **{} if "://" in path else {"auto_mkdir": True})
    fs.pipe_file(path, content)


def test_a_first_run_restores_nothing_and_writes_nothing(tmp_path):
    assert restored(tmp_path / "run") is None
    assert os.listdir(tmp_path) == []


def test_the_newest_step_is_the_highest_number(root):
    checkpoints = run_of(root, [0, 9, np.int64(10), torch.tensor(100)])
    assert checkpoints.steps() == [0, 9, 10, 100]
    assert folders(root) == [f"checkpoint-{step}" for step in (0, 10, 100, 9)]
    assert (restored(root), restored(root, 9), restored(root, 0)) == (100, 9, 0)


def test_info_comes_back_and_is_readable_json(root):
    info = {"loss": 0.1, "note": "é\n", "best": float("inf"), "tokens": 2**70}
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, state_at(1), info=info, background=True)
        expected, info["loss"] = dict(info), 9
        checkpoints.save(2, state_at(2))
        assert (checkpoints.info(1), checkpoints.info(2)) == (expected, None)
        with fsspec.open(f"{checkpoints.path(1)}/checkpoint.json") as file:
            assert json.load(file)["info"] == expected


def test_the_three_generators_are_restored_unless_declined(tmp_path):
    def draw():
        return random.gauss(0, 1), np.random.normal(), torch.rand(()).item()

    draw()  # leaves the second value of each pair of normal numbers waiting
    run_of(tmp_path, [1])
    first = draw()
    restored(tmp_path)
    assert draw() == first
    Checkpointer(tmp_path).restore(state_at(0), rng=False)
    assert not set(draw()) & set(first)


def test_options_reach_all_four_classes(tmp_path):
    options = {"compression": "zstd", "audit": tmp_path / "log", "replicas": "rank"}
    with Checkpointer(tmp_path / "run", **options) as checkpoints:
        checkpoints.save(1, {"old": {"zeros": torch.zeros(100_000)}})
    assert sum(file.stat().st_size for file in data_files(checkpoints.path(1))) < 40_000
    target = {"new": {"zeros": torch.ones(100_000), "extra": 1}}
    options |= {"rename": {"old.": "new."}, "allow_partial_load": True}
    Checkpointer(tmp_path / "run", **options).restore(target)
    assert not target["new"]["zeros"].any()
    assert len(os.listdir(tmp_path / "log")) == 2


@pytest.mark.parametrize("rename", [{"": "all."}, lambda key: f"all.{key}"])
def test_renaming_every_key_spares_the_rng_state(tmp_path, rename):
    run_of(tmp_path, [1])
    expected, target = torch.rand(()), {"all": state_at(0)}
    Checkpointer(tmp_path, rename=rename).restore(target)
    assert (bits(target["all"]), torch.rand(())) == (bits(state_at(1)), expected)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 1}, [7]),
        ({"keep_last": 3}, [5, 6, 7]),
        ({"keep_last": 2, "keep_every": 3}, [3, 6, 7]),
        ({"keep_every": 2}, [2, 4, 6, 7]),
    ],
)
def test_retention(root, options, kept):
    assert run_of(root, range(1, 8), **options).steps() == kept
    assert folders(root) == [f"checkpoint-{step}" for step in kept]


def test_exports_expire_with_their_step_and_nothing_else_is_removed(root):
    strangers = ["checkpoint-0/model.bin", "checkpoint-1.bak/a", "logs/b", "checkpoint-best/c"]
    checkpoints = run_of(root, [1], keep_last=1)
    for name in (*strangers, "checkpoint-1/hf/deep/[w].safetensors", "checkpoint-1/config.json"):
        write(f"{root}/{name}")
    checkpoints.save(2, state_at(2))
    assert folders(root) == sorted(["checkpoint-2", *(name.split("/")[0] for name in strangers)])
    assert restored(root) == 2


def test_a_link_in_an_expired_step_goes_and_its_target_stays(tmp_path):
    checkpoints = run_of(tmp_path / "run", [1], keep_last=1)
    write(f"{tmp_path}/tokenizer/vocabulary")
    os.symlink(tmp_path / "tokenizer", f"{checkpoints.path(1)}/tokenizer")
    checkpoints.save(2, state_at(2))
    assert folders(tmp_path / "run") == ["checkpoint-2"]
    assert os.listdir(tmp_path / "tokenizer") == ["vocabulary"]


def test_a_failed_save_removes_nothing_and_is_cleared_once_it_is_dead(root, monkeypatch):
    checkpoints = run_of(root, [1], keep_last=1)
    for step in (2, 3, 9):
        with pytest.raises(CheckpointError, match="cannot be saved"):
            checkpoints.save(step, {"bad": Unsavable()})
    assert restored(root) == 1
    with pytest.raises(UnfinishedCheckpointError):
        restored(root, 2)
    checkpoints.save(3, state_at(3))
    assert folders(root) == ["checkpoint-3", "checkpoint-9"]  # It may be a running job's.
    in_two_days = time.time() + 48 * 3600
    monkeypatch.setattr(time, "time", lambda: in_two_days)  # Only the storage's clock counts.
    checkpoints.save(4, state_at(4))
    assert folders(root) == ["checkpoint-4", "checkpoint-9"]
    monkeypatch.undo()
    age(f"{root}/checkpoint-9", days=2)
    checkpoints.save(5, state_at(5))
    assert folders(root) == ["checkpoint-5"]


def test_retention_that_is_denied_warns_and_the_save_stands(tmp_path, monkeypatch):
    checkpoints, remove = run_of(tmp_path, [1], keep_last=1), LocalDirectory.remove

    def denying(directory, name):
        if name == ".metadata":
            raise AccessDeniedError("no deleting")
        remove(directory, name)

    monkeypatch.setattr(LocalDirectory, "remove", denying)
    with our_warnings() as messages:
        checkpoints.save(2, state_at(2))
    assert "no deleting" in messages[0]
    assert (restored(tmp_path), restored(tmp_path, 1)) == (2, 1)


def largest_file(folder):
    return max(data_files(folder), key=lambda file: file.stat().st_size)


DAMAGE = {
    "a bit in a tensor": lambda folder: flip_bit(largest_file(folder), 100_000),
    "a missing file": lambda folder: largest_file(folder).unlink(),
    "a bit in the metadata": lambda folder: flip_bit(folder / ".metadata", 100),
    "missing metadata": lambda folder: (folder / ".metadata").unlink(),
    "a bit in the record": lambda folder: flip_bit(folder / "checkpoint.json", 12),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_step_is_skipped_with_a_warning_and_then_set_aside(tmp_path, damage):
    run_of(tmp_path, [1, 2, 3])
    DAMAGE[damage](tmp_path / "checkpoint-3")
    with pytest.raises(CorruptCheckpointError):
        restored(tmp_path, 3)
    checkpoints, state = Checkpointer(tmp_path, keep_last=2), state_at(0)
    with our_warnings() as messages:
        assert checkpoints.restore(state) == 2
        checkpoints.save(3, state_at(3))
    assert bits(state) == bits(state_at(2))
    assert "Step 3 is damaged, so step 2 was restored" in messages[0]
    assert (checkpoints.steps(), restored(tmp_path)) == ([2, 3], 3)
    assert len(list(tmp_path.glob("set-aside-3-*"))) == 1


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_run_whose_steps_are_all_damaged_is_not_started_afresh(tmp_path, damage):
    run_of(tmp_path, [1, 2])
    for folder in tmp_path.iterdir():
        DAMAGE[damage](folder)
    with pytest.raises(CorruptCheckpointError, match="Every step"):
        restored(tmp_path)


def test_a_list_that_a_damaged_step_had_filled_gets_the_earlier_steps_content(tmp_path):
    with Checkpointer(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"evals": [{"loss": n} for n in range(step)], **state_at(step)})
    DAMAGE["a bit in a tensor"](tmp_path / "checkpoint-2")
    state = {"evals": [], **state_at(0)}
    with warns("Step 2 is damaged, so step 1 was restored"):
        assert Checkpointer(tmp_path).restore(state) == 1
    assert state["evals"] == [{"loss": 0}]


def test_a_mismatch_is_no_reason_to_try_an_earlier_step(tmp_path):
    run_of(tmp_path, [1]).save(2, {"other": 1})
    with pytest.raises(StateMismatchError, match="weights"):
        restored(tmp_path)


@pytest.mark.parametrize("kind", [AccessDeniedError, StorageError])
@pytest.mark.parametrize("operation", ["names", "read", "reader"])
def test_denied_access_and_outages_raise(tmp_path, monkeypatch, kind, operation):
    run_of(tmp_path, [1, 2])
    original = getattr(LocalDirectory, operation)

    def failing(directory, *arguments):
        if directory.path.name == "checkpoint-2":
            raise kind("not now")
        return original(directory, *arguments)

    monkeypatch.setattr(LocalDirectory, operation, failing)
    with pytest.raises(kind, match="not now"):
        restored(tmp_path)


STRANGERS = {
    "another trainer's": lambda root: write(f"{root}/checkpoint-7/model.safetensors"),
    "a file": lambda root: write(f"{root}/checkpoint-7"),
    "stock DCP's": lambda root: dcp.save(state_at(7), checkpoint_id=f"{root}/checkpoint-7"),
}


@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_folder_that_is_not_ours_is_neither_passed_over_nor_written_to(root, stranger):
    STRANGERS[stranger](root)
    checkpoints = Checkpointer(root, keep_last=1)
    for step in (3, 8):
        with pytest.raises(CheckpointError, match=r"'checkpoint-7' in .* is not Checkpointer's"):
            restored(root)
        with pytest.raises(CheckpointExistsError, match="Move it away"):
            checkpoints.save(7, state_at(7))
        checkpoints.save(step, state_at(step))
    assert (restored(root), folders(root)) == (8, ["checkpoint-7", "checkpoint-8"])


def test_a_copy_under_another_number_and_a_steps_own_path_are_refused(tmp_path):
    run_of(tmp_path, [1])
    with pytest.raises(CheckpointNotFoundError, match="is one checkpoint"):
        restored(tmp_path / "checkpoint-1")
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-5")
    with pytest.raises(CheckpointError, match="saved as step 1"):
        restored(tmp_path)


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(run_files, "RUN_VERSION", 3)
        run_of(tmp_path, [1])
    with pytest.raises(UnsupportedFormatError, match="version 3"):
        restored(tmp_path)


def test_a_job_that_did_not_restore_cannot_harm_the_run(root):
    run_of(root, [5, 6])
    for step in (1, 6):
        with pytest.raises(CheckpointExistsError, match=r"Call restore\(\) first"):
            Checkpointer(root, keep_last=1).save(step, state_at(0))
    assert (restored(root), restored(root, 5)) == (6, 5)


def test_a_job_may_save_its_current_step_again(root):
    checkpoints = run_of(root, [1], keep_last=1)
    write(f"{checkpoints.path(1)}/export")
    checkpoints.save(1, state_at(4), info="final")
    assert loaded(state_at(0), checkpoints.path(1)) == bits(state_at(4))
    assert (checkpoints.info(1), folders(root)) == ("final", ["checkpoint-1"])
    assert "export" in folders(checkpoints.path(1))


def test_looking_at_old_steps_changes_nothing(root):
    checkpoints = run_of(root, [1, 2, 3])
    assert [checkpoints.restore(state_at(0), step) for step in (3, 1, 2)] == [3, 1, 2]
    assert (checkpoints.steps(), restored(root)) == ([1, 2, 3], 3)
    with pytest.raises(CheckpointNotFoundError, match="It has 3, 2, 1"):
        restored(root, 4)


def test_after_a_rollback_the_new_history_counts_and_the_old_one_survives(root):
    run_of(root, [1, 2, 3, 9])
    for history in (10, 20):
        checkpoints = Checkpointer(root, keep_last=3)
        checkpoints.restore(state_at(0), 1)
        with our_warnings() as messages:
            checkpoints.save(2, state_at(history + 2))
            checkpoints.save(3, state_at(history + 3))
        assert ["were set aside" in message for message in messages] == [True]
        assert checkpoints.steps() == [1, 2, 3]
        state = state_at(0)
        assert Checkpointer(root).restore(state) == 3
        assert bits(state) == loaded(state, checkpoints.path(3)) == bits(state_at(history + 3))
    assert checkpoints.path(3).endswith("checkpoint-3.2" if "://" in root else "checkpoint-3")
    with pytest.raises(CheckpointNotFoundError, match="set aside"):
        restored(root, 9)
    run_of(root, [30], keep_last=1)
    left = [name for name in folders(root) if not name.startswith("rollback")]
    found = [loaded(state, f"{root}/{name}") for name in left]
    assert sorted(map(str, found)) == sorted(str(bits(state_at(n))) for n in (2, 3, 9, 12, 13, 30))


def test_a_background_save_has_the_values_of_its_call_and_runs_alone(tmp_path, monkeypatch):
    release, write_data, order = threading.Event(), Save.write, []

    def held(writer, *arguments):
        assert release.wait(60)
        order.append(folders(tmp_path))
        return write_data(writer, *arguments)

    monkeypatch.setattr(Save, "write", held)
    state = state_at(1)
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state, background=True)
        state["weights"].copy_(state_at(2)["weights"])
        state["meta"]["step"] = 2
        release.set()
        checkpoints.save(2, state, background=True)
    assert order == [["checkpoint-1"], ["checkpoint-1", "checkpoint-2"]]
    assert (restored(tmp_path), restored(tmp_path, 1)) == (2, 1)


@pytest.mark.parametrize(
    "call",
    [
        Checkpointer.wait,
        Checkpointer.steps,
        lambda checkpoints: checkpoints.restore(state_at(0)),
        lambda checkpoints: checkpoints.__exit__(None, None, None),
    ],
)
def test_a_background_failure_is_raised_once_by_the_next_call(tmp_path, call):
    checkpoints = run_of(tmp_path, [1])
    checkpoints.save(2, {"bad": unwritable()}, background=True)
    with pytest.raises(CheckpointError, match="meta device"):
        call(checkpoints)
    assert checkpoints.steps() == [1]


def test_a_value_that_cannot_be_pickled_fails_a_background_save_at_once(tmp_path):
    with Checkpointer(tmp_path) as checkpoints, pytest.raises(CheckpointError, match="'bad'"):
        checkpoints.save(1, {"bad": Unsavable()}, background=True)
    assert folders(tmp_path) == []


def test_a_background_failure_does_not_hide_the_loops_own(tmp_path, caplog):
    def loop():
        with Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(1, {"bad": unwritable()}, background=True)
            raise FloatingPointError

    with pytest.raises(FloatingPointError):
        loop()
    assert "The last background save failed too" in caplog.text


@pytest.mark.slow
def test_a_script_that_just_ends_finishes_its_save_and_reports_a_failure(tmp_path):
    script = (
        "import atexit; atexit.register(print, 'the last exit handler')\n"
        "import sys; from dcp_ext import Checkpointer\n"
        "from tests.runs import state_at, unwritable\n"
        "Checkpointer(sys.argv[1] + '/good').save(1, state_at(1), background=True)\n"
        "Checkpointer(sys.argv[1] + '/bad').save(1, {'bad': unwritable()}, background=True)"
    )
    command = [sys.executable, "-c", script, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert restored(tmp_path / "good") == 1
    assert "StateMismatchError: Cannot save 'bad'" in result.stderr.splitlines()[-1]
    assert (result.returncode, result.stdout) == (1, "the last exit handler\n")


def save_and_leave(root, fails):
    Checkpointer(root).save(1, {"bad": unwritable()} if fails else state_at(1), background=True)


def test_a_child_of_multiprocessing_fails_with_its_last_save(tmp_path):
    for status in (0, 1):
        child = fork(save_and_leave, tmp_path / str(status), status)
        child.join(120)
        assert child.exitcode == status


def test_a_mirror_follows_the_run_and_stands_in_for_it(tmp_path, root):
    local = tmp_path / "local"
    run_of(local, [1, 2, 3, 4], mirror=root, keep_last=3)
    assert folders(local) == folders(root) == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    DAMAGE["a bit in a tensor"](local / "checkpoint-4")
    assert restored(local, mirror=root) == 4
    checkpoints = Checkpointer(local, mirror=root)
    checkpoints.restore(state_at(0), 2)
    with warns("steps 3, 4 of .* were set aside"):
        checkpoints.save(3, state_at(3), info="new")
    shutil.rmtree(local)
    assert restored(local, mirror=root) == restored(root) == 3
    assert checkpoints.info(3) == "new"
    assert checkpoints.path(3).startswith(root)


def test_a_mirror_that_is_down_stops_a_restore_but_not_the_local_commit(tmp_path):
    local, mirror = tmp_path / "local", tmp_path / "mirror"
    checkpoints = run_of(local, [1], mirror=mirror, keep_last=1)
    mirror.rename(tmp_path / "away")
    mirror.touch()
    with pytest.raises(StorageError, match=r"Step 2 has committed .* the mirror did not get it"):
        checkpoints.save(2, state_at(2))
    with pytest.raises(StorageError, match="mirror"):
        restored(tmp_path / "new disk", mirror=mirror)
    assert restored(local) == 2
    (tmp_path / "away").replace(mirror.unlink() or mirror)
    checkpoints.save(2, state_at(2))
    assert folders(local) == folders(mirror) == ["checkpoint-2"]
    assert restored(mirror) == 2


@pytest.mark.parametrize(
    ("call", "kind", "match"),
    [
        (lambda root: Checkpointer(root, keep_last=0), ValueError, "keep_last"),
        (lambda root: Checkpointer(root, keep_every=1.5), ValueError, "keep_every"),
        (lambda root: Checkpointer(root, keep=3), TypeError, "unknown options 'keep'"),
        (lambda root: Checkpointer(root, locality="near"), ValueError, "locality"),
        (lambda root: Checkpointer(root, fallback="x"), TypeError, "mirror="),
        (lambda root: Checkpointer(root, mirror=root), ValueError, "another place"),
        (lambda root: Checkpointer(root, background_type="fork"), ValueError, "'fork'"),
        (lambda root: Checkpointer(root).save(-1, {}), ValueError, "from 0"),
        (lambda root: Checkpointer(root).save({}, 1), TypeError, "state must be a dict"),
        (lambda root: Checkpointer(root).save(1.0, {}), TypeError, "an integer"),
        (lambda root: Checkpointer(root).save(1, {}, info=torch.ones(())), TypeError, "item"),
        (lambda root: Checkpointer(root).save(1, {}, info="x" * 2**20), ValueError, "large"),
        (lambda root: Checkpointer(root).save(1, {"dcp_ext_rng_0": 1}), ValueError, "RNG"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(tmp_path, call, kind, match):
    with pytest.raises(kind, match=match):
        call(tmp_path)
    assert os.listdir(tmp_path) == []


def frozen_net():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[0].requires_grad_(False).weight.copy_(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    model[0].bias.fill_(0.5)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    return TrainState(model, optimizer, scheduler, trainable_only=True)


def test_the_released_format_of_a_run_is_read():
    """Frozen: step 2, then a rollback to step 1 and step 2 again, on an object store."""
    checkpoints, net = Checkpointer(Path(__file__).parents[1] / "fixtures/run-v1"), frozen_net()
    with our_warnings() as messages:
        assert checkpoints.restore({"net": net}) == 2
    assert messages == []
    assert (checkpoints.steps(), checkpoints.info(2)) == ([1, 2], {"history": "second"})
    assert net.model[1].weight.tolist() == [[-0.5, -0.5], [-0.5, -0.5]]
    assert [bits(each) for each in net.optimizer.state.values()] == [
        bits({"momentum_buffer": torch.ones(2, 2)})
    ]
    assert net.scheduler.last_epoch == 1
    assert random.random() == random.Random(7).random()
    assert np.random.rand() == np.random.RandomState(7).rand()
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(7))


def test_a_run_of_the_released_format_goes_on(tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", tmp_path / "run")
    with Checkpointer(root, keep_last=2) as checkpoints, our_warnings() as messages:
        state, net = {"net": frozen_net()}, frozen_net()
        assert checkpoints.restore(state) == 2
        for step in (2, 3):
            checkpoints.save(step, state, info=step)
        assert (checkpoints.steps(), checkpoints.info(2)) == ([2, 3], 2)
        assert checkpoints.restore({"net": net}) == 3
    assert (net.model[1].weight.tolist(), messages) == ([[-0.5, -0.5], [-0.5, -0.5]], [])
    assert len(list(root.glob("set-aside-2-*"))) == 1


def test_a_step_has_the_index_that_makes_large_metadata_quick_to_open(tmp_path):
    run_of(tmp_path, [1])
    assert b"\0index1\n" in (tmp_path / "checkpoint-1/.metadata").read_bytes()[-32:]
