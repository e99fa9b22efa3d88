"""Damage gives an error that names it, and a failed save leaves the old checkpoint whole."""

import os
import pickle
import random
import resource
import shutil
import signal
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp

from dcp_ext import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointReader,
    CheckpointWriter,
    CorruptCheckpointError,
    LocalitySavePlanner,
    StorageError,
    UnfinishedCheckpointError,
    UnsupportedFormatError,
)
from dcp_ext.format.metadata import encode_metadata
from tests.ranks import run_ranks
from tests.support import (
    MiB,
    bits,
    blank,
    bytes_read,
    data_files,
    fails_with,
    flip_bit,
    load,
    loaded,
    sample_state,
    save,
    weights,
)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_flipped_bit_anywhere_is_caught(tmp_path, compression):
    state = {"w": weights(500), "empty": torch.zeros(0), "step": 3}
    save(state, tmp_path, compression=compression)
    rng = random.Random(0)
    # No load reads the envelope of an empty tensor.
    empty = (
        CheckpointReader(tmp_path)
        .read_metadata()
        .storage_data[dcp.metadata.MetadataIndex("empty", [0])]
    )
    for file in tmp_path.iterdir():
        for offset in range(0, file.stat().st_size, 13):
            if file.name == empty.relative_path and 0 <= offset - empty.offset < empty.length:
                continue
            bit = rng.randrange(8)
            flip_bit(file, offset, bit)
            with fails_with(CorruptCheckpointError, file.name):
                loaded(state, tmp_path)
            flip_bit(file, offset, bit)


def test_the_error_names_file_key_and_block(tmp_path):
    save({"w": weights(MiB)}, tmp_path)
    flip_bit(tmp_path / "__0_0.distcp", 2 * MiB + 5000)
    with fails_with(CorruptCheckpointError, r"Block 3 of 'w' in .*__0_0.distcp.* partly loaded"):
        load({"w": torch.zeros(MiB)}, tmp_path)


@pytest.mark.parametrize("value", [weights(500), weights(2 * MiB), "x" * 3000], ids=range(3))
def test_a_stock_checkpoint_is_checked_by_its_crcs(tmp_path, value):
    dcp.save({"w": value}, checkpoint_id=tmp_path)
    flip_bit(tmp_path / "__0_0.distcp", 1500)
    with fails_with(CorruptCheckpointError, "'w'.*CRC"):
        loaded({"w": value}, tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file, older: file.unlink(), ""),
        (lambda file, older: os.truncate(file, 100), "cut short"),
        (lambda file, older: shutil.copy(older, file), "another rank or save"),
    ],
    ids=["missing", "truncated", "stale"],
)
def test_a_wrong_file_is_named_before_the_target_is_touched(tmp_path, damage, cause):
    for seed in (0, 1):
        state = {key: weights(9, seed=seed) for key in "ab"}
        save(state, tmp_path / str(seed), single_file_per_rank=False)
    damage(tmp_path / "1" / "__0_1.distcp", tmp_path / "0" / "__0_1.distcp")
    target = blank(state)
    with fails_with(CorruptCheckpointError, f"__0_1.distcp.*{cause}"):
        load(target, tmp_path / "1")
    assert bits(target) == bits(blank(state))


def test_absent_metadata_says_why(tmp_path):
    save(sample_state(), tmp_path / "step-5")
    with pytest.raises(CheckpointNotFoundError, match="does not exist"):
        CheckpointReader(tmp_path / "typo").read_metadata()
    with fails_with(CheckpointNotFoundError, "'step-5'"):
        load(sample_state(), tmp_path)
    (tmp_path / "step-5" / ".metadata").unlink()
    with fails_with(UnfinishedCheckpointError, "not finished"):
        load(sample_state(), tmp_path / "step-5")


def test_metadata_that_lost_its_checksum_does_not_pass_for_stocks(tmp_path):
    save(sample_state(), tmp_path)
    os.truncate(tmp_path / ".metadata", (tmp_path / ".metadata").stat().st_size - 16)
    with pytest.raises(CorruptCheckpointError, match="lost its checksum"):
        CheckpointReader(tmp_path).read_metadata()


def test_a_newer_format_is_refused_by_name(tmp_path):
    save(sample_state(), tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.dcp_ext["version"] = 2
    (tmp_path / ".metadata").write_bytes(encode_metadata(metadata))
    with pytest.raises(UnsupportedFormatError, match="version 2"):
        CheckpointReader(tmp_path).read_metadata()


def test_only_the_blocks_needed_are_read(tmp_path):
    save({"big": weights(4 * MiB), "small": weights(10)}, tmp_path)
    with bytes_read() as counts:
        report = load({"small": torch.zeros(10)}, tmp_path)
    assert sum(counts) == report.own_bytes < 2000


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
