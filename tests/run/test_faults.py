"""What can befall a run in one process: other jobs, signals, and steps that only look bad."""

import errno
import io
import math
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.testing._internal.two_tensor import TwoTensor

from dcp_ext import (
    AccessDeniedError,
    Checkpointer,
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointReader,
    CheckpointWriter,
    CorruptCheckpointError,
    LocalityLoadPlanner,
    LocalitySavePlanner,
    StorageError,
    UnsupportedFormatError,
    UntrustedPickleError,
)
from dcp_ext.format import manifest
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.load.planned_load import PlannedLoad
from dcp_ext.run import loading, run_files
from dcp_ext.save.claim import Claim
from dcp_ext.save.rank_save import Save
from dcp_ext.tensors.views import DTYPES
from tests.ranks import run_ranks
from tests.runs import age, folders, restored, run_of, state_at, unwritable
from tests.support import (
    MiB,
    bits,
    blank,
    data_files,
    fails_with,
    flip_bit,
    load,
    loaded,
    our_warnings,
    save,
    warns,
    weights,
)


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    return str(tmp_path / "run") if request.param == "local" else f"memory://{tmp_path}/run"


@pytest.fixture
def before(monkeypatch):
    """`before(owner, name, action)` does `action` once, when that method is next called."""

    def arrange(owner, name, action):
        original, pending = getattr(owner, name), [action]

        def wrapper(*arguments, **options):
            if pending:
                pending.pop()()
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, wrapper)

    return arrange


HOOKS = ["prepare", "assign_ranks", "write", "commit"]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_handler_that_saves_inside_a_save_is_refused_and_the_step_is_saved(root, before, hook):
    checkpoints = run_of(root, [1], keep_last=1)

    def handler(*_):
        with pytest.raises(CheckpointError, match="set a flag"):
            checkpoints.save(2, state_at(2))
        checkpoints.close()

    previous = signal.signal(signal.SIGTERM, handler)
    before(Save, hook, lambda: signal.raise_signal(signal.SIGTERM))
    checkpoints.save(2, state_at(2))
    signal.signal(signal.SIGTERM, previous)
    assert (restored(root), folders(root)) == (2, ["checkpoint-2"])


@pytest.mark.parametrize("hook", HOOKS)
def test_a_handler_that_saves_by_other_means_and_exits_keeps_its_save(root, before, hook):
    def handler():
        run_of(root, [2], keep_last=1)
        save(state_at(2), f"{root}-plain")
        sys.exit()

    checkpoints = run_of(root, [1], keep_last=1)
    before(Save, hook, handler)
    with pytest.raises(SystemExit):
        checkpoints.save(2, state_at(7))
    assert restored(root) == 2
    assert loaded(state_at(0), f"{root}-plain") == bits(state_at(2))


@pytest.mark.parametrize("hook", HOOKS)
def test_a_plain_save_inside_another_leaves_both_whole(root, before, hook):
    before(Save, hook, lambda: save(state_at(1), f"{root}/inner"))
    save(state_at(2), f"{root}/outer")
    assert loaded(state_at(0), f"{root}/inner") == bits(state_at(1))
    assert loaded(state_at(0), f"{root}/outer") == bits(state_at(2))
    assert folders(f"{root}/outer") == [".metadata", "__0_0.distcp"]


def test_a_handler_may_save_while_the_loop_waits_for_a_background_save(tmp_path, before):
    checkpoints, release = Checkpointer(tmp_path), threading.Event()

    def handler(*_):
        release.set()
        checkpoints.save(2, state_at(2))

    before(Save, "write", lambda: release.wait(60))
    checkpoints.save(1, state_at(1), background=True)
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    checkpoints.save(3, state_at(3))
    signal.signal(signal.SIGALRM, previous)
    assert checkpoints.steps() == [1, 2, 3]


@pytest.mark.parametrize("moment", ["write", "commit", "publish"])
def test_a_requeued_job_saves_the_step_that_the_old_one_is_writing(root, before, moment):
    old_job = run_of(root, [1], keep_last=1)
    owner, name = (Claim, "commit") if moment == "publish" else (Save, moment)
    before(owner, name, lambda: run_of(root, [], keep_last=1).save(2, state_at(2), info="new"))
    if moment == "publish":  # It is past stopping, so its files are left alone, and it wins.
        old_job.save(2, state_at(2), info="old")
    else:
        with pytest.raises(CheckpointError, match="another job"):
            old_job.save(2, state_at(7), info="old")
    with our_warnings() as messages:
        assert (restored(root), folders(root)) == (2, ["checkpoint-2"])
    assert (old_job.info(2), messages) == ("old" if moment == "publish" else "new", [])


def test_of_two_jobs_that_commit_one_step_the_info_stays_with_the_data(tmp_path, before):
    """The first job has seen the second's record over its own data, when the second commits."""
    begun, may_commit = threading.Event(), threading.Event()
    second = threading.Thread(target=lambda: Checkpointer(tmp_path).save(2, state_at(2), info=2))

    def let_the_second_begin():
        before(Save, "prepare", lambda: begun.set() or may_commit.wait(60))
        second.start()
        assert begun.wait(60)
        before(run_files, "encode", lambda: may_commit.set() or second.join())

    before(Claim, "commit", let_the_second_begin)
    Checkpointer(tmp_path).save(2, state_at(7), info=7)
    assert (restored(tmp_path), Checkpointer(tmp_path).info(2)) == (2, 2)


def test_a_folder_that_was_removed_while_its_save_was_being_stopped_is_in_nobodys_way(tmp_path):
    run_of(tmp_path, [1])
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2" / ".withdrawn").touch()
    assert restored(tmp_path) == 1
    run_of(tmp_path, [2])
    assert restored(tmp_path) == 2


def test_a_save_that_a_later_step_has_overtaken_fails_and_leaves_nothing(root, before):
    slow_job = run_of(root, [1])
    before(Claim, "commit", lambda: run_of(root, [3]))
    with pytest.raises(CheckpointError):
        slow_job.save(2, state_at(2))
    assert run_of(root, [4]).steps() == [1, 3, 4]
    assert folders(root) == ["checkpoint-1", "checkpoint-3", "checkpoint-4"]


@pytest.mark.parametrize("lost", ["*.distcp", ".saving-*"])
def test_a_save_whose_files_or_marker_are_gone_does_not_commit(tmp_path, before, lost):
    save(state_at(1), tmp_path)
    old = set(tmp_path.iterdir())
    before(CheckpointWriter, "finish", lambda: [f.unlink() for f in {*tmp_path.glob(lost)} - old])
    with fails_with(CheckpointError, "was not committed"):
        save(state_at(2), tmp_path)
    assert (loaded(state_at(0), tmp_path), set(tmp_path.iterdir())) == (bits(state_at(1)), old)


def test_a_save_that_seemed_dead_cannot_commit_over_the_one_that_cleared_it(root, before):
    def a_later_save():
        age(root, days=2)
        save(state_at(3), root)

    save(state_at(1), root)
    before(CheckpointWriter, "finish", a_later_save)
    with fails_with(CheckpointError, "marker is gone"):
        save(state_at(2), root)
    assert (loaded(state_at(0), root), len(folders(root))) == (bits(state_at(3)), 2)


@pytest.mark.parametrize(
    "moment", [(loading, "find_metadata"), (PlannedLoad, "offer"), (PlannedLoad, "read")]
)
def test_a_restore_whose_step_expires_takes_the_next(root, before, moment):
    trainer = run_of(root, [1], keep_last=1)
    before(*moment, lambda: trainer.save(2, state_at(2)))
    with our_warnings() as messages:
        assert restored(root) == 2
    assert messages == []


def test_a_restore_that_cannot_keep_up_says_so(root, monkeypatch):
    trainer, read_data = run_of(root, [1], keep_last=1), PlannedLoad.read

    def too_slow(*arguments):
        trainer.save(step := trainer.steps()[-1] + 1, state_at(step))
        return read_data(*arguments)

    monkeypatch.setattr(PlannedLoad, "read", too_slow)
    with pytest.raises(CheckpointNotFoundError, match="Raise keep_last"):
        restored(root, timeout=0.001)


def test_a_load_during_an_overwrite_reports_no_damage(root, before):
    save(state_at(1), root)
    before(CheckpointReader, "read_data", lambda: save(state_at(2), root))
    with fails_with(CheckpointNotFoundError, "replaced or removed"):
        load(state_at(0), root)


def test_a_tensor_subclass_is_untrusted_and_not_damaged(tmp_path):
    def state_of(step):
        return {"pair": TwoTensor(weights(9, seed=step), weights(9, seed=step + 5))}

    with our_warnings() as messages, Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"pair": weights(9)})
        checkpoints.save(2, state_of(2))
    assert ["'pair' hold classes" in message for message in messages] == [True]
    with pytest.raises(UntrustedPickleError, match=r"'pair'.*TwoTensor"):
        Checkpointer(tmp_path).restore(state_of(0))
    assert Checkpointer(tmp_path, trust_pickle=True).restore(state := state_of(0)) == 2
    assert bits([state["pair"].a, state["pair"].b]) == bits([weights(9, seed=s) for s in (2, 7)])


@pytest.mark.parametrize(
    "lack", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
@pytest.mark.parametrize("victim", ["torch.load", "msgspec.msgpack.decode"])
def test_a_lack_of_memory_is_no_reason_to_roll_back(tmp_path, monkeypatch, victim, lack):
    def fail(*_, **__):
        raise MemoryError if victim != "torch.load" else lack

    with Checkpointer(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"sparse": torch.eye(3).to_sparse()})
    monkeypatch.setattr(victim, fail)
    with pytest.raises((CheckpointError, MemoryError)) as caught:
        Checkpointer(tmp_path).restore({"sparse": torch.eye(3).to_sparse()})
    assert not isinstance(caught.value, CorruptCheckpointError)


def test_a_dtype_of_a_newer_torch_is_no_reason_to_roll_back(tmp_path, monkeypatch):
    run_of(tmp_path, [1]).save(2, state_at(2) | {"weights": weights(50_000, dtype=torch.half)})
    monkeypatch.delitem(DTYPES, "float16")
    with pytest.raises(UnsupportedFormatError, match="float16"):
        restored(tmp_path)


def test_an_outage_of_the_mirror_that_could_repair_a_step_is_no_reason_to_roll_back(
    tmp_path, monkeypatch
):
    local, mirror, size = tmp_path / "local", tmp_path / "mirror", LocalDirectory.size
    run_of(local, [1, 2], mirror=mirror)
    data_files(local / "checkpoint-2")[0].unlink()

    def failing(directory, name):
        if directory.path.parent == mirror and name.endswith(".distcp"):
            raise StorageError("not now")
        return size(directory, name)

    monkeypatch.setattr(LocalDirectory, "size", failing)
    with pytest.raises(StorageError, match="not now"):
        restored(local, mirror=mirror)


def test_metadata_past_a_readers_limit_is_not_committed_nor_taken_for_damage(tmp_path, monkeypatch):
    many = {f"{n} {'long' * 100}": n for n in range(100)}
    checkpoints = run_of(tmp_path, [1])
    checkpoints.save(2, state_at(2) | many)
    monkeypatch.setattr(manifest, "_MAX_SIZE", 20_000)
    with pytest.raises(CheckpointError, match=r"Nothing was committed.*limit"):
        checkpoints.save(3, state_at(3) | many)
    assert (checkpoints.steps(), data_files(tmp_path / "checkpoint-3")) == ([1, 2], [])
    with pytest.raises(CheckpointError, match=r"checkpoint-2.*limit"):
        restored(tmp_path)


def test_what_a_reader_would_refuse_is_refused_by_the_writer(tmp_path):
    class Cyclic(LocalitySavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            metadata.planner_data["itself"] = metadata.planner_data
            return plans, metadata

    save(state_at(1), tmp_path)
    with fails_with(CheckpointError, "no reader would accept.*cycle"):
        dcp.save(state_at(2), storage_writer=CheckpointWriter(tmp_path), planner=Cyclic())
    with fails_with(CheckpointError, "No reader would accept.*256"):
        save({"deep": torch.zeros([1] * 300 + [0])}, tmp_path)
    assert loaded(state_at(0), tmp_path) == bits(state_at(1))


def test_a_state_that_nests_deeper_than_an_outline_may_loads(tmp_path):
    state = {"number": 1}
    for _ in range(110):
        state = {"inner": state}
    save(state, tmp_path)
    assert loaded(state, tmp_path) == bits(state)


@pytest.mark.parametrize("background", [False, True])
def test_a_save_is_not_skipped_for_an_earlier_ones_failure(tmp_path, background):
    checkpoints = run_of(tmp_path, [1])
    checkpoints.save(2, {"bad": unwritable()}, background=True)
    with pytest.raises(CheckpointError, match=r"Step 3 .* saved all the same.*meta device"):
        checkpoints.save(3, state_at(3), background=background)
    assert (checkpoints.steps(), restored(tmp_path)) == ([1, 3], 3)


def test_what_a_crash_left_is_cleared_before_the_next_save_needs_the_space(tmp_path, before):
    run_of(tmp_path, [1, 2])
    (tmp_path / "checkpoint-2/.metadata").rename(tmp_path / "checkpoint-2/checkpoint.unfinished")
    found = []
    before(Save, "write", lambda: found.extend(tmp_path.glob("*/*.distcp")))
    run_of(tmp_path, [3])
    assert found == [tmp_path / "checkpoint-1/__0_0.distcp"]


def protect_an_old_step(rank, mode):
    torch.distributed.destroy_process_group()
    with tempfile.TemporaryDirectory() as warm_up:  # imports what it needs while it may
        run_of(warm_up, [1])
        restored(warm_up)
        folders(warm_up)
    os.seteuid(os.geteuid() or 65534)  # Nothing is forbidden to root.
    with tempfile.TemporaryDirectory() as root, our_warnings() as messages:
        checkpoints = run_of(root, [1], keep_last=2)
        Path(root, "checkpoint-1").chmod(mode)
        for step in range(2, 9):
            checkpoints.save(step, state_at(step))
        assert folders(root) == ["checkpoint-1", "checkpoint-7", "checkpoint-8"]
        assert (restored(root), restored(root, 7)) == (8, 7)
        if not mode:
            with pytest.raises(AccessDeniedError):
                restored(root, 1)
        Path(root, "checkpoint-1").chmod(0o755)
        assert restored(root, 1) == 1
        checkpoints.save(9, state_at(9))
        assert folders(root) == ["checkpoint-8", "checkpoint-9"]
    return messages


@pytest.mark.parametrize("mode", [0o555, 0])
def test_a_step_that_cannot_be_removed_holds_up_no_other(mode):
    [[message]] = run_ranks(1, protect_an_old_step, mode)
    assert "has to leave the steps 1" in message


@pytest.mark.slow
def test_a_large_keep_last_counts_only_committed_steps(root):
    run_of(root, range(1, 31), keep_last=100)
    rolled_back = Checkpointer(root, keep_last=100)
    rolled_back.restore(state_at(0), 10)
    with warns("steps 11, 12, .* were set aside"):
        for step in range(41, 51):
            rolled_back.save(step, state_at(step))
    assert run_of(root, [51], keep_last=18).steps() == [*range(4, 11), *range(41, 52)]
    assert run_of(root, [52], keep_last=18).steps() == [*range(5, 11), *range(41, 53)]
    assert run_of(root, [53], keep_last=2, keep_every=5).steps() == [5, 10, 45, 50, 52, 53]


def copy_data(source, destination):
    for file in (source / ".metadata", *data_files(source)):
        shutil.copy(file, destination)


def test_another_steps_files_are_noticed(tmp_path):
    local, mirror = tmp_path / "local", tmp_path / "mirror"
    run_of(local, [1, 2, 3], mirror=mirror)
    copy_data(local / "checkpoint-2", local / "checkpoint-3")
    with pytest.raises(CorruptCheckpointError, match=r"Step 3 .* holds the files of step 2"):
        restored(local, 3)
    with our_warnings() as messages:
        assert (restored(local), restored(local, mirror=mirror)) == (2, 3)
    assert ["Step 3 is damaged" in message for message in messages] == [True]


def test_another_runs_files_of_the_same_step_are_noticed(tmp_path):
    for name in "ab":
        run_of(tmp_path / name, [1])
    copy_data(tmp_path / "a/checkpoint-1", tmp_path / "b/checkpoint-1")
    with pytest.raises(CorruptCheckpointError, match="holds the files of another run"):
        restored(tmp_path / "b")


def test_damage_is_believed_only_if_it_shows_twice(tmp_path, before):
    run_of(tmp_path, [1, 2])
    [file] = data_files(tmp_path / "checkpoint-2")
    flip_bit(file, 100_000)
    before(PlannedLoad, "read", lambda: before(loading, "find_metadata", repair))

    def repair():
        flip_bit(file, 100_000)

    assert restored(tmp_path) == 2


def test_a_subclass_can_catch_that_there_is_no_checkpoint(tmp_path):
    class Passing(CheckpointReader):
        def read_metadata(self):
            return super().read_metadata()

    class WithDefault(Passing):
        def read_metadata(self):
            try:
                return super().read_metadata()
            except FileNotFoundError:
                self.reset(tmp_path / "default")
                return super().read_metadata()

    save(state_at(1), tmp_path / "default")
    dcp.load(state := state_at(0), storage_reader=WithDefault(tmp_path / "absent"))
    assert bits(state) == bits(state_at(1))
    with fails_with(CheckpointNotFoundError, "absent"):
        dcp.load(state, storage_reader=Passing(tmp_path / "absent"))


def test_hooks_that_are_set_on_an_instance_run(tmp_path):
    planner, elsewhere = LocalitySavePlanner(), torch.zeros(9)
    planner.transform_object = lambda _, value: value * 2
    dcp.save({"w": weights(9)}, storage_writer=CheckpointWriter(tmp_path), planner=planner)
    planner = LocalityLoadPlanner()
    planner.resolve_tensor = lambda _: elsewhere
    dcp.load({"w": torch.zeros(9)}, storage_reader=CheckpointReader(tmp_path), planner=planner)
    assert bits(elsewhere) == bits(weights(9) * 2)


@pytest.mark.parametrize("hook", ["write_data", "finish"])
def test_a_subclass_may_try_a_hook_again(tmp_path, before, hook):
    def twice(writer, *arguments, **options):
        def fail():
            raise OSError(errno.EIO, "once")

        before(os, "fsync", fail)
        with pytest.raises(StorageError, match="once"):
            getattr(CheckpointWriter, hook)(writer, *arguments, **options)
        return getattr(CheckpointWriter, hook)(writer, *arguments, **options)

    dcp.save(
        state_at(1), storage_writer=type("Retrying", (CheckpointWriter,), {hook: twice})(tmp_path)
    )
    assert loaded(state_at(0), tmp_path) == bits(state_at(1))


def test_everything_works_without_threads(root, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with Checkpointer(root, keep_last=1, thread_count=4) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state_at(step), background=True)
    assert (restored(root, thread_count=4), folders(root)) == (2, ["checkpoint-2"])


def few_descriptors(rank, root):
    state = {str(n): weights(4, seed=n) for n in range(600)}
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    save(state, root / "files", single_file_per_rank=False, sync_files=False, thread_count=64)
    assert loaded(state, root / "files", thread_count=64) == bits(state)

    checkpoints, hoard = run_of(root / "run", [1], keep_last=1), []
    with pytest.raises(OSError, match="Too many"):
        hoard.extend(iter(lambda: io.FileIO(os.devnull), None))
    for call in (
        lambda: checkpoints.save(2, state_at(2)),
        lambda: checkpoints.restore(state_at(0)),
    ):
        with pytest.raises(StorageError, match="Too many open files"):
            call()
    hoard.clear()
    checkpoints.save(2, state_at(2))
    assert restored(root / "run") == 2


def test_few_descriptors_suffice_and_none_is_a_passing_failure(tmp_path):
    run_ranks(1, few_descriptors, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"memory_limit": 1 << 200, "thread_count": 10**9},
        {"memory_limit": 16 * MiB, "thread_count": 10**30, "keep_last": 10**30},
        {"keep_every": 10**30, "timeout": 10**400},
    ],
)
def test_arguments_at_their_extremes_work(root, options):
    with Checkpointer(root, **options) as checkpoints:
        for step in (0, 2**63 - 2, 2**63 - 1):
            checkpoints.save(step, state_at(1), background=True)
        assert checkpoints.restore(state := blank(state_at(0))) == 2**63 - 1
    assert bits(state) == bits(state_at(1))


@pytest.mark.parametrize("timeout", [0, -math.inf, math.nan, None, "30"])
def test_a_timeout_that_is_no_duration_is_refused_at_once(tmp_path, timeout):
    with pytest.raises(ValueError, match="timeout"):
        Checkpointer(tmp_path, timeout=timeout)
