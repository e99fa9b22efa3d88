"""A crash before each storage operation of a save with retention, and of a rollback."""

import contextlib
import itertools
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch.distributed as dist
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from dcp_ext import Checkpointer, CheckpointError
from dcp_ext.distributed.store import wait_until
from dcp_ext.fs.locations import Locations
from dcp_ext.fs.remote.retries import LIMITS
from dcp_ext.run import late_mirror
from dcp_ext.run.scan import Scan
from dcp_ext.tools import runs
from dcp_ext.tools.checkpoint import open_directories
from tests.ranks import run_ranks
from tests.run.test_checkpointer import write
from tests.runs import folders, restored, run_of, state_at
from tests.support import bits, loaded, our_warnings

pytestmark = pytest.mark.slow

_CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir"}
_fuses = []


class Fuse:
    """Lets so many changes through. From then on none succeeds, as if the process were dead."""

    def __init__(self, changes):
        self.left, self.has_blown = changes, False

    def burn(self):
        self.left -= 1
        if self.left < 0:
            self.has_blown = True
            raise OSError("crashed")


def _on_audit_event(event, arguments):
    if _fuses and (event in _CHANGES or (event == "open" and arguments[2] & os.O_CREAT)):
        _fuses[-1].burn()


sys.addaudithook(_on_audit_event)


@contextlib.contextmanager
def crashing_after(changes):
    fuse = Fuse(changes)

    def fused(original):
        return lambda *args, **kwargs: fuse.burn() or original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, our_warnings():
        for owner, name in ((MemoryFile, "commit"), (MemoryFileSystem, "rm_file")):
            patch.setattr(owner, name, fused(getattr(owner, name)))
        patch.setattr(LIMITS, "attempts", 1)
        patch.setattr(LIMITS, "attempts_in_outage", 1)
        patch.setattr(sys, "dont_write_bytecode", True)
        _fuses.append(fuse)
        try:
            yield fuse
        except CheckpointError:
            if not fuse.has_blown:
                raise
        finally:
            _fuses.pop()


@pytest.fixture(autouse=True)
def quick_storage(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # No machine goes down here.
    monkeypatch.setattr(MemoryFileSystem, "store", {})  # Each listing goes through all of it.


def places(kind, base):
    """An empty root, and the options."""
    MemoryFileSystem.store.clear()
    local, store = str(base / "run"), f"memory://{base}/run"
    return {"local": (local, {}), "store": (store, {}), "mirrored": (local, {"mirror": store})}[
        kind
    ]


def whole_steps(root, **options):
    """The steps, once each has been loaded and compared."""
    steps = Checkpointer(root, **options).steps()
    with our_warnings() as messages:
        assert [restored(root, step, **options) for step in steps] == steps
        assert restored(root, **options) == steps[-1]
    assert messages == []
    return steps


@pytest.mark.parametrize("kind", ["local", "store", "mirrored"])
def test_a_crash_in_retention_leaves_whole_steps_and_the_next_pass_finishes(tmp_path, kind):
    outcomes = set()
    for changes in itertools.count():
        root, options = places(kind, tmp_path / str(changes))
        checkpoints = run_of(root, [1, 2], **options)
        write(f"{checkpoints.path(1)}/export/weights")
        write(f"{checkpoints.path(1)}/config")
        write(f"{root}/notes")
        with crashing_after(changes) as fuse:
            run_of(root, [3], keep_last=1, **options)
        outcomes.add(tuple(whole_steps(root, **options)))
        for mirror in options.values():
            whole_steps(mirror)
        run_of(root, [4], keep_last=1, **options)
        # An empty probe goes only once it is a day old.
        assert [name for name in folders(root) if "probe" not in name] == ["checkpoint-4", "notes"]
        assert all(folders(mirror) == ["checkpoint-4"] for mirror in options.values())
        if not fuse.has_blown:
            break
    assert outcomes == {(1, 2), (1, 2, 3), (1, 3), (3,)}


@pytest.mark.parametrize("kind", ["local", "store"])
@pytest.mark.parametrize("chore", ["upload", "cp", "prune"])
def test_a_crash_in_an_upload_a_copy_or_pruning_is_made_good_by_the_next(tmp_path, kind, chore):
    def carry_out():
        if chore == "upload":
            restored(source, mirror=root, mirror_every=1, keep_last=1)
        elif chore == "cp":
            runs.copy([str(source)], root, {}, lambda _: contextlib.nullcontext(int))
        else:
            runs.prune(open_directories([root], {}), {"keep_last": 1}, dry_run=False)

    run_of(source := tmp_path / "source", [1])
    first = shutil.copytree(source / "checkpoint-1", tmp_path / "checkpoint-1")
    run_of(source, [2], single_file_per_rank=False, keep_last=1)
    outcomes = set()
    for changes in itertools.count():
        root, _ = places(kind, tmp_path / str(changes))
        runs.copy([str(first)], root, {}, lambda _: contextlib.nullcontext(int))
        run_of(root, [2] if chore == "prune" else [])
        with pytest.MonkeyPatch.context() as patch, crashing_after(changes) as fuse:
            patch.setattr(late_mirror, "_SHORTEST_PAUSE", 0.001)
            carry_out()
        wait_until(lambda: all("upload" not in each.name for each in threading.enumerate()), 60)
        outcomes.add(tuple(whole_steps(root)))
        carry_out()
        assert whole_steps(root)[-1] == 2
        assert chore == "upload" or len(folders(root)) == 1 + (chore == "cp")
        if not fuse.has_blown:
            break
    assert (
        outcomes
        == {"upload": {(1,), (1, 2), (2,)}, "cp": {(1,), (1, 2)}, "prune": {(1, 2), (2,)}}[chore]
    )


def values_set_aside(root):
    scan = Scan(Locations(None, None, None).open(root, root))
    scan.examine(scan.steps.values())
    run = scan.run()
    found = [loaded(state_at(0), f"{root}/{folder.name}") for folder in run.having("set aside")]
    return [each["meta"]["step"] for each in found]


@pytest.mark.parametrize("kind", ["local", "store", "mirrored"])
def test_a_crash_in_a_rollback_leaves_the_old_history_or_the_new(tmp_path, kind):
    outcomes = set()
    for changes in itertools.count():
        root, options = places(kind, tmp_path / str(changes))
        run_of(root, [1, 2, 3], **options)
        checkpoints = Checkpointer(root, **options)
        checkpoints.restore(state_at(0), 1)
        with crashing_after(changes) as fuse:
            checkpoints.save(2, state_at(2))
        steps = whole_steps(root, **options)
        outcomes.add(tuple(steps))
        with our_warnings(), Checkpointer(root, keep_last=1, **options) as checkpoints:
            checkpoints.restore(state_at(0))
            checkpoints.save(4, state_at(4))
        for tier in (root, *options.values()):
            assert whole_steps(tier) == [4]
            assert values_set_aside(tier) == ([] if 3 in steps else ["2", "3"])
        if not fuse.has_blown:
            break
    assert outcomes == {(1, 2, 3), (1,), (1, 2)}


def crash_on_one_of_two_disks(rank, base, crasher, copies):
    def state_of(step):
        return {f"of rank {rank}": state_at(step + rank)}

    def go_on(root, wanted, step, **options):
        with Checkpointer(root, peer_copies=copies, **options) as checkpoints:
            checkpoints.restore(state_of(0), wanted)
            checkpoints.save(step, state_of(step))

    os.fsync = lambda descriptor: None
    first, outcomes = base / "first" / str(rank), set()
    for step in (1, 2, 3):
        go_on(first, None, step)
    for changes in itertools.count():
        root = Path(shutil.copytree(first, base / str(changes) / str(rank)))
        allowed = changes if rank == crasher else 10**6
        with crashing_after(allowed) as fuse, contextlib.suppress(CheckpointError):
            go_on(root, 2, 3, keep_last=1)
        with Checkpointer(root) as checkpoints, our_warnings() as messages:
            checkpoints.restore(state_of(0))
            outcomes.add(tuple(steps := checkpoints.steps()))
            for step in steps:
                checkpoints.restore(state := state_of(0), step)
                assert bits(state) == bits(state_of(step))
        assert messages == []
        if copies:  # Either disk alone has a whole step.
            with Checkpointer(root if rank == changes % 2 else base / "empty") as checkpoints:
                step = checkpoints.restore(state := state_of(0))
                assert bits(state) == bits(state_of(step))
        go_on(root, None, 4, keep_last=1)
        assert [name for name in folders(root) if "checkpoint" in name] == ["checkpoint-4"]
        blown = [None, None]
        dist.all_gather_object(blown, fuse.has_blown)
        if not any(blown):
            break
    return outcomes


@pytest.mark.parametrize(("crasher", "copies"), [(0, 0), (1, 0), (1, 1)])
def test_a_crash_on_one_nodes_disk_leaves_steps_that_all_agree_on(tmp_path, crasher, copies):
    first, second = run_ranks(2, crash_on_one_of_two_disks, tmp_path, crasher, copies)
    assert first == second >= {(1, 2, 3), (1, 2), (3,)}
