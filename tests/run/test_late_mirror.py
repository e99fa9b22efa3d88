"""`mirror_every`: uploads beside training, to a mirror that is slow, down, or was left halfway."""

import gc
import shutil
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dcp_ext import Checkpointer, StorageError
from dcp_ext.distributed.store import wait_until
from dcp_ext.run import late_mirror
from tests.ranks import run_ranks
from tests.run.test_checkpointer_ranks import job, sharded_at
from tests.runs import folders, restored, run_of, state_at
from tests.support import bits, data_files, flip_bit, our_warnings, warns


class Link:
    """Holds up the data files, or refuses everything."""

    def __init__(self):
        self.is_open, self.is_holding, self.is_down = threading.Event(), threading.Event(), False
        self.is_open.set()


@pytest.fixture
def link(monkeypatch):
    link = Link()

    class Far(MemoryFileSystem):
        protocol = "far"

        @classmethod
        def _strip_protocol(cls, path):
            if link.is_down and "://" not in path:
                raise PermissionError("the link is down")
            return super()._strip_protocol(path.removeprefix("far://"))

    def copy_file(*arguments, copy_file=late_mirror.copy_file):
        link.is_holding.set()
        assert link.is_open.wait(60)
        return copy_file(*arguments)

    fsspec.register_implementation("far", Far, clobber=True)
    monkeypatch.setattr(late_mirror, "copy_file", copy_file)
    monkeypatch.setattr(late_mirror, "_SHORTEST_PAUSE", 0.01)
    yield link
    link.is_open.set()


@pytest.fixture
def mirror(tmp_path, link):
    return f"far://{tmp_path}/mirror"


def settled(checkpoints):
    begun = checkpoints._late_mirror._begun
    assert wait_until(lambda: begun.is_done or begun.failure, 60)


def test_steps_go_so_far_apart_and_the_last_at_close_and_the_mirror_keeps_its_own(tmp_path, mirror):
    seen, lags = set(), []
    with Checkpointer(tmp_path, mirror=mirror, mirror_every=3, keep_last=2) as checkpoints:
        for step in range(1, 9):
            checkpoints.save(step, state_at(step), info=step)
            lags.append(checkpoints.report.mirror_lag)
            settled(checkpoints)
            seen |= {*Checkpointer(mirror).steps()}
        assert Checkpointer(mirror).steps() == [4, 7]
    assert (seen, lags) == ({1, 4, 7}, [1, 1, 2, 3, 1, 2, 3, 1])
    assert folders(mirror) == folders(tmp_path) == ["checkpoint-7", "checkpoint-8"]
    assert restored(mirror) == Checkpointer(mirror).info(8) == 8


def test_a_slow_mirror_holds_one_step_and_no_save(tmp_path, mirror, link):
    link.is_open.clear()
    with run_of(tmp_path, range(1, 6), mirror=mirror, mirror_every=1, keep_last=1) as checkpoints:
        assert link.is_holding.wait(60)
        assert folders(tmp_path) == ["checkpoint-1", "checkpoint-5"]
        assert (checkpoints.report.mirror_lag, Checkpointer(mirror).steps()) == (5, [])
        link.is_open.set()
    assert (folders(mirror), restored(mirror)) == (["checkpoint-5"], 5)


def test_an_outage_warns_once_and_the_mirror_catches_up(tmp_path, mirror, link):
    link.is_down, options = True, {"mirror": mirror, "mirror_every": 1, "keep_last": 1}
    with our_warnings() as messages, Checkpointer(tmp_path, **options) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, state_at(step))
            settled(checkpoints)
        assert folders(tmp_path) == ["checkpoint-3"]
        link.is_down = False
    assert [("link is down" in each, "Training goes on" in each) for each in messages] == [
        (True, True)
    ]
    assert restored(mirror) == 3


def test_in_an_outage_the_root_restores_but_an_empty_one_is_no_fresh_start(tmp_path, mirror, link):
    options = {"mirror": mirror, "mirror_every": 1}
    run_of(tmp_path / "run", [1], **options).close()
    link.is_down = True
    with warns("only the root was used", "Step 1 has not reached the mirror"):
        assert restored(tmp_path / "run", **options) == 1
    with pytest.raises(StorageError, match="link is down"):
        restored(tmp_path / "empty", **options)


@pytest.mark.parametrize("limit", ["timeout", "stop_at"])
def test_close_gives_up_and_the_next_job_finishes_the_upload(tmp_path, mirror, link, limit):
    link.is_open.clear()
    options = {"mirror": mirror, "mirror_every": 1}
    checkpoints = run_of(
        tmp_path, [1], **options, **{"stop_at": 1.1e9} if limit == "stop_at" else {}
    )
    assert link.is_holding.wait(60)
    with warns("Step 1 has not reached the mirror. The time ran out"):
        checkpoints.close(timeout=0.01 if limit == "timeout" else None)
    link.is_open.set()
    checkpoints._late_mirror._begun._thread.join()
    assert (folders(mirror), Checkpointer(mirror).steps()) == (["checkpoint-1"], [])
    assert restored(tmp_path, **options) == restored(mirror) == 1
    assert folders(mirror) == ["checkpoint-1"]


def test_a_rollback_cancels_the_upload_and_reaches_the_mirror_at_once(tmp_path, mirror, link):
    with run_of(tmp_path, [1], mirror=mirror, mirror_every=10) as checkpoints:
        for step in (2, 11):
            settled(checkpoints)
            checkpoints.save(step, state_at(step))
        settled(checkpoints)
        link.is_open.clear()
        checkpoints.save(21, state_at(21))
        checkpoints.restore(state_at(0), 2)
        with warns("set aside"):
            checkpoints.save(3, state_at(3))
        link.is_open.set()
        settled(checkpoints)
        assert (Checkpointer(mirror).steps(), restored(mirror)) == ([1, 3], 3)


def test_a_step_that_is_saved_again_replaces_the_mirrors_only_when_whole(tmp_path, mirror, link):
    with Checkpointer(tmp_path, mirror=mirror, mirror_every=10) as checkpoints:
        checkpoints.save(1, state_at(1))
        settled(checkpoints)
        link.is_open.clear()
        checkpoints.save(1, state_at(5), info="again")
        flip_bit(file := data_files(tmp_path / "checkpoint-1")[0], 100_000)
        with warns("the mirror's earlier save"):
            assert restored(tmp_path, mirror=mirror) == 1
        flip_bit(file, 100_000)
        link.is_open.set()
    Checkpointer(mirror).restore(state := state_at(0))
    assert (bits(state), Checkpointer(mirror).info(1)) == (bits(state_at(5)), "again")
    assert len(folders(mirror)) == 1


def test_damage_and_another_runs_steps_are_never_committed_over(tmp_path, mirror, link):
    link.is_open.clear()
    checkpoints = run_of(tmp_path / "a", [1], mirror=mirror, mirror_every=1)
    flip_bit(data_files(tmp_path / "a/checkpoint-1")[0], 100_000)
    link.is_open.set()
    with warns("fails its checksum"):
        checkpoints.close()
    assert Checkpointer(mirror).steps() == []
    fsspec.filesystem("far").rm(mirror, recursive=True)
    run_of(mirror, [5])
    with warns("different runs"):
        run_of(tmp_path / "b", [6], mirror=mirror, mirror_every=1).close()
    assert folders(mirror) == ["checkpoint-5"]


@pytest.mark.slow
def test_nodes_upload_their_files_and_a_restore_takes_the_newest_whole_step(tmp_path):
    a, b, c = disks = [tmp_path / name for name in "abc"]
    options = {"mirror": tmp_path / "mirror", "mirror_every": 100, "peer_copies": 1}
    job([a, b, b, c], saves={1: 1, 2: 2, 3: 3}, **options)
    assert Checkpointer(tmp_path / "mirror").steps() == [1, 3]
    job(disks, saves={4: 4}, peer_copies=1)
    shutil.rmtree(a)
    assert job(disks, peer_copies=1)[:2] == (4, 4)
    shutil.rmtree(b)
    step, values, _, messages = job(disks, **options)
    assert (step, values) == (3, 3)
    assert "no rank can see" in messages[0][0]


def one_rank_fails(rank, base):
    def refuse_once(*arguments, copy_file=late_mirror.copy_file):
        late_mirror.copy_file = copy_file
        raise StorageError("not this time")

    if rank:
        late_mirror.copy_file = refuse_once
    with Checkpointer(base / str(rank), mirror=base / "mirror", mirror_every=1) as checkpoints:
        checkpoints.save(1, sharded_at(1))
    Checkpointer(base / "mirror").restore(state := sharded_at(0))
    assert bits(state) == bits(sharded_at(1))


def test_the_commit_waits_for_a_node_whose_upload_has_failed(tmp_path):
    run_ranks(2, one_rank_fails, tmp_path)


def test_the_upload_of_a_checkpointer_that_is_dropped_is_not_tried_forever(tmp_path, mirror, link):
    link.is_down = True
    settled(checkpoints := run_of(tmp_path, [1], mirror=mirror, mirror_every=1))
    thread = checkpoints._late_mirror._begun._thread
    del checkpoints
    gc.collect()
    assert thread.done.wait(60)
