"""What a save replaces and when, and that a failed one leaves the old checkpoint whole."""

import os
import resource
import signal
import threading
import time

import torch.distributed.checkpoint as dcp

from dcp_ext import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointWriter,
    LocalitySavePlanner,
    StorageError,
)
from tests.ranks import run_ranks
from tests.support import (
    MiB,
    bits,
    data_files,
    fails_with,
    loaded,
    sample_state,
    save,
)


def test_an_overwrite_removes_only_what_it_replaces_and_dead_orphans(tmp_path):
    dcp.save(sample_state(0), storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=2))
    replaced = set(data_files(tmp_path))
    kept = {tmp_path / name for name in ("notes.txt", "mine.distcp", "__9_1.distcp")}
    for file in (*kept, tmp_path / "__9_2.distcp"):
        file.touch()
        if file.name != "__9_1.distcp":
            os.utime(file, (0, time.time() - 2 * 24 * 3600))
    report = save(sample_state(1), tmp_path)
    new = {tmp_path / name for name in (*report.files, ".metadata")}
    assert set(tmp_path.iterdir()) == kept | new
    assert not new & replaced
    assert loaded(sample_state(), tmp_path) == bits(sample_state(1))


def test_overwrite_false_refuses(tmp_path):
    save(sample_state(), tmp_path, overwrite=False)
    with fails_with(CheckpointExistsError, "overwrite=False"):
        save(sample_state(), tmp_path, overwrite=False)


def test_data_is_durable_before_the_commit_and_removed_after_it(tmp_path, monkeypatch):
    save(sample_state(0), tmp_path)
    calls = []

    def watch(name, describe):
        real = getattr(os, name)

        def watched(*arguments):
            call = (name, os.path.splitext(describe(*arguments))[1] or "other")
            if calls[-1:] != [call]:
                calls.append(call)
            return real(*arguments)

        monkeypatch.setattr(os, name, watched)

    for name in ("writev", "fsync"):  # Files are unbuffered, so a write is also the flush.
        watch(name, lambda descriptor, *_: os.readlink(f"/proc/self/fd/{descriptor}"))
    watch("replace", lambda source, destination: str(destination))
    watch("unlink", str)
    save(sample_state(1), tmp_path)
    assert calls == [
        ("unlink", "other"),  # the file that has shown that renaming works
        ("writev", ".distcp"),
        ("fsync", ".distcp"),
        ("fsync", "other"),
        ("writev", ".tmp"),
        ("fsync", ".tmp"),
        ("replace", "other"),
        ("fsync", "other"),
        ("unlink", ".distcp"),
        ("unlink", ".tmp"),  # the intent
        ("unlink", "other"),  # the marker
    ]


class Overtaken(LocalitySavePlanner):
    """Lets another save commit between its own planning and writing, and then fails."""

    def finish_plan(self, plan):
        other = threading.Thread(target=save, args=(sample_state(1), "memory://overlapping"))
        other.start()
        other.join()
        return super().finish_plan(plan)

    def resolve_data(self, write_item):
        if write_item.index.fqn == "step":
            raise ZeroDivisionError("midway")
        return super().resolve_data(write_item)


def test_overlapping_saves_never_share_a_file():
    with fails_with(ZeroDivisionError):
        writer = CheckpointWriter("memory://overlapping")
        dcp.save(sample_state(0), storage_writer=writer, planner=Overtaken())
    assert loaded(sample_state(), "memory://overlapping") == bits(sample_state(1))


class UnpicklableError(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} {why}")


class FailingPlanner(LocalitySavePlanner):
    def resolve_data(self, write_item):
        raise UnpicklableError("the disk", "is on fire")


class ForgetfulWriter(CheckpointWriter):
    def finish(self, metadata, results):
        super().finish(metadata, results[:1])


def failed_overwrites(rank, path):
    save(sample_state(0), path)
    planner = FailingPlanner() if rank else LocalitySavePlanner()
    with fails_with(CheckpointError, "the disk is on fire"):
        dcp.save(sample_state(1), storage_writer=CheckpointWriter(path), planner=planner)
    with fails_with(CheckpointError, "No rank wrote"):
        dcp.save(sample_state(1), storage_writer=ForgetfulWriter(path))
    if rank:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MiB, MiB))
    with fails_with(StorageError, r"__1_\d+.distcp.*File too large"):
        save(sample_state(1), path, thread_count=2)
    assert loaded(sample_state(), path) == bits(sample_state(0))


def test_one_ranks_failure_reaches_all_and_spares_the_old_checkpoint(tmp_path):
    run_ranks(2, failed_overwrites, tmp_path)
