"""`should_save`, `should_stop`, `report` and `on_commit`."""

import gc
import itertools
import os
import random
import signal
import threading
import time
import types
from datetime import datetime, timedelta

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from dcp_ext import Checkpointer, CheckpointError
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.distributed.store import StoreChannel
from dcp_ext.run import late_mirror, schedule
from dcp_ext.save.rank_save import Save
from tests.cli.support import run, run_json
from tests.ranks import BACKENDS, run_ranks
from tests.run.test_late_mirror import settled
from tests.runs import restored, state_at
from tests.support import data_files, warns


class Clock:
    def __init__(self):
        self.now = 2e9

    def time(self):
        return self.now

    monotonic = time


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(schedule, "time", clock := Clock())
    return clock


def train(checkpoints, steps, each_step=lambda step: None):
    saved = []
    for step in range(1, steps + 1):
        each_step(step)
        if checkpoints.should_save(step):
            assert checkpoints.should_save(step)
            checkpoints.save(step, state_at(step), background=step % 2 == 0)
            assert not checkpoints.should_save(step)
            saved.append(step)
        if checkpoints.should_stop:
            break
    return saved


def test_saves_come_by_steps_and_by_seconds_since_the_last(tmp_path, clock):
    def take_a_minute(_):
        clock.now += 60

    with Checkpointer(tmp_path, save_every=5, save_interval=170) as checkpoints:
        assert train(checkpoints, 11, take_a_minute) == [3, 5, 8, 10]
    with Checkpointer(tmp_path, save_every=5) as checkpoints:
        assert not checkpoints.should_save(checkpoints.restore(state_at(0)))


def test_stop_at_leaves_room_for_a_step_and_a_save(clock):
    plan = schedule.Schedule(RankGroup(None), None, None, (), clock.now + 1000)
    for step in range(1, 20):
        clock.now += 100
        if plan.should_save(step, 250, is_saving=False):
            break
    assert (step, plan.should_stop) == (7, True)  # Step 8 and its save would end at 1050.


def test_stop_at_leaves_room_for_the_late_mirrors_upload(tmp_path, clock, monkeypatch):
    def slowly(*arguments, copy_file=late_mirror.copy_file):
        clock.now += 100
        return copy_file(*arguments)

    monkeypatch.setattr(late_mirror, "time", clock)
    monkeypatch.setattr(late_mirror, "copy_file", slowly)
    options = {"mirror": tmp_path / "mirror", "mirror_every": 1000, "stop_at": clock.now + 1000}
    with Checkpointer(tmp_path / "run", **options) as checkpoints:
        checkpoints.save(0, state_at(0))
        settled(checkpoints)
        [last] = train(checkpoints, 99, lambda _: setattr(clock, "now", clock.now + 10))
    assert restored(tmp_path / "mirror") == last
    assert options["stop_at"] - 150 < clock.now < options["stop_at"]


@pytest.mark.parametrize(
    ("stop_at", "advice"),
    [
        ("1900000000", "float"),
        (3600, "Add a duration"),
        (datetime(2030, 1, 1), "timestamp"),
        (timedelta(hours=1), "total_seconds"),
    ],
)
def test_a_stop_at_that_is_no_unix_time_gets_the_advice_that_fits(tmp_path, stop_at, advice):
    with pytest.raises(ValueError, match=advice):
        Checkpointer(tmp_path, stop_at=stop_at)


def test_a_checkpointer_that_is_dropped_gives_its_signals_back(tmp_path):
    before = signal.getsignal(signal.SIGUSR1)
    Checkpointer(tmp_path, stop_on=signal.SIGUSR1).save(1, state_at(1))
    gc.collect()
    assert signal.getsignal(signal.SIGUSR1) is before


def test_a_signal_leads_to_one_save_and_the_users_handler_still_runs(tmp_path):
    heard = []
    earlier = signal.signal(signal.SIGUSR1, own := lambda *_: heard.append(1))
    try:
        with Checkpointer(tmp_path, stop_on=[signal.SIGUSR1]) as checkpoints:
            assert train(
                checkpoints, 9, lambda step: step == 3 and signal.raise_signal(signal.SIGUSR1)
            ) == [3]
            assert not checkpoints.should_save(4)
        assert (checkpoints.should_stop, heard, signal.getsignal(signal.SIGUSR1)) == (
            True,
            [1],
            own,
        )
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_handlers_are_removed_in_any_order_and_ctrl_c_raises_nothing(tmp_path):
    before = signal.getsignal(signal.SIGINT)
    first, second = (Checkpointer(tmp_path, stop_on=signal.SIGINT) for _ in range(2))
    first.close()
    signal.raise_signal(signal.SIGINT)
    assert second.should_save(1)
    second.close()
    assert signal.getsignal(signal.SIGINT) is before


def fork_and_terminate(rank, root):
    with Checkpointer(root, stop_on=[signal.SIGTERM]):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_can_still_be_terminated(tmp_path):
    assert run_ranks(1, fork_and_terminate, tmp_path) == [-signal.SIGTERM]


@pytest.mark.parametrize(
    "options",
    [
        {"save_every": 0},
        {"save_interval": float("nan")},
        {"stop_at": 3600},
        {"stop_on": [signal.SIGKILL]},
        {"stop_on": "SIGTERM"},
        {"keep_best": 1},
        {"best_by": "loss", "best_mode": "low"},
        {"mirror_every": 1},
        {"peer_copies": -1},
    ],
)
def test_a_bad_argument_is_named_at_once(tmp_path, options):
    with pytest.raises(ValueError, match=list(options)[-1].replace("keep_best", "best_by")):
        Checkpointer(tmp_path, **options)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4), st.booleans()), max_size=40))
def test_ranks_at_any_pace_agree_on_the_step_to_stop_at(turns):
    shared, counts, stops = schedule._Decided(), [0, 0, 0], {}
    for rank, ahead, stop in turns:
        if rank not in stops:
            counts[rank] += 1
            shared = shared.with_wishes(counts[rank], ahead, save=False, stop=stop)
            stops |= {rank: counts[rank]} if shared.stop == counts[rank] else {}
    assert set(stops.values()) <= {shared.stop}
    assert all(
        count < (shared.stop or 99) for rank, count in enumerate(counts) if rank not in stops
    )


def test_a_rank_of_a_large_job_asks_the_store_only_every_few_seconds(clock, monkeypatch):
    monkeypatch.setattr("dcp_ext.distributed.store.default_store", dist.HashStore)
    asked, swap = [], StoreChannel.swap
    monkeypatch.setattr(StoreChannel, "swap", lambda *all_: asked.append(clock.now) or swap(*all_))
    group = types.SimpleNamespace(size=10_000, job_id="job")
    plan, began = schedule.Schedule(group, None, None, (), clock.now + 100), clock.now
    for step in itertools.count():
        clock.now += 0.125
        if plan.should_save(step, 10, is_saving=False):
            break
    assert 85 < clock.now - began <= 90
    assert len(asked) <= 90 / 2 + 2


def test_a_checkpointer_that_is_entered_again_listens_again(tmp_path):
    checkpoints, before = Checkpointer(tmp_path, stop_on=signal.SIGUSR1), signal.SIG_DFL
    for step in (1, 2):
        with checkpoints:
            assert not checkpoints.should_stop
            signal.raise_signal(signal.SIGUSR1)
            assert (checkpoints.should_save(step), checkpoints.should_stop) == (True, True)
        assert signal.getsignal(signal.SIGUSR1) == before


def drift(rank, root):
    def work(step):
        time.sleep(pace.random() * 0.004 * rank)
        if (rank, step) == (2, 40):  # the slowest, which decides no step by being first
            signal.raise_signal(signal.SIGTERM)

    pace = random.Random(rank)
    with Checkpointer(
        root, save_every=25, save_interval=0.05, stop_on=[signal.SIGTERM]
    ) as checkpoints:
        return train(checkpoints, 1000, work)


@pytest.mark.parametrize("backend", BACKENDS)
def test_ranks_that_drift_apart_save_and_stop_at_the_same_steps(tmp_path, backend):
    first, *others = run_ranks(3, drift, tmp_path, backend=backend)
    assert others == [first] * 2
    assert 40 <= first[-1] <= 51  # The others may have gone on until the next save.
    assert Checkpointer(tmp_path).steps() == first


def test_nothing_waits_for_a_background_save_and_on_commit_gets_its_report(tmp_path, monkeypatch):
    seen, release, write = [], threading.Event(), Save.write

    def held(*arguments, **options):
        assert release.wait(60)
        return write(*arguments, **options)

    monkeypatch.setattr(Save, "write", held)

    def on_commit(report):
        seen.append((report, checkpoints.steps()))
        with pytest.raises(CheckpointError, match="on_commit cannot"):
            checkpoints.pin(report.step)

    with Checkpointer(tmp_path, save_interval=1e-9, on_commit=on_commit) as checkpoints:
        checkpoints.save(1, state_at(1), background=True)
        assert (checkpoints.should_save(2), checkpoints.report) == (True, None)
        release.set()
    [(report, steps)] = seen
    assert (report, report.operation, report.step, steps) == (checkpoints.report, "save", 1, [1])
    assert 0 < report.blocked_seconds < report.seconds
    assert report.stored_bytes == sum(
        f.stat().st_size for f in data_files(tmp_path / "checkpoint-1")
    )
    assert 200_000 < report.raw_bytes < report.stored_bytes


def test_an_error_in_on_commit_does_not_fail_the_save(tmp_path):
    with warns("on_commit raised ZeroDivisionError"):
        Checkpointer(tmp_path, on_commit=lambda _: 1 / 0).save(1, state_at(1))
    assert restored(tmp_path) == 1


class Slow:
    def state_dict(self):
        return {"value": 1}

    def load_state_dict(self, state):
        time.sleep(0.2)


def test_the_audit_log_names_the_step_and_covers_the_whole_restore(tmp_path):
    with Checkpointer(tmp_path / "run", audit=tmp_path / "log") as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"slow": Slow()}, background=step == 2)
        checkpoints.restore({"slow": Slow()})
    assert checkpoints.report.operation == "restore"
    first, second, restore = run_json("audit", tmp_path / "log")["operations"]
    assert [each["step"] for each in (first, second, restore)] == [1, 2, 2]
    assert first["blocked_seconds"] == first["seconds"]
    assert second["blocked_seconds"] < second["seconds"]
    assert (
        checkpoints.report.seconds
        >= restore["seconds"]
        >= restore["detail"]["ranks"][0]["phases"]["apply"]
        >= 0.2
    )
    run("audit", tmp_path / "log", "--html", page := tmp_path / "page.html")
    assert page.read_text().count("<title>step 2: ") == 3
