"""Whole histories of a run against a plain model: `python -m tests.campaigns.histories [COUNT]`.

A seed gives a series of jobs on changing nodes, with rollbacks, other options, a mirror that is
down or loses files, `cp`, `prune` and a follower. The model knows only who saved what after what.
One history in 25 runs on two ranks, whose disks hold each other's copies.
"""

import collections
import contextlib
import json
import logging
import os
import queue
import random
import re
import sys
import tempfile
import threading
import time
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import fsspec
import pytest
import torch
import torch.distributed as dist

from dcp_ext import Checkpointer, CheckpointError
from dcp_ext.run import following, late_mirror
from dcp_ext.tools import runs
from dcp_ext.tools.checkpoint import open_directories
from tests.ranks import run_ranks
from tests.support import weights

FROZEN = weights(6_000)  # so that no delta outweighs its full step
DEADLINE = 60


class Save(NamedTuple):
    step: int
    rollbacks: frozenset[int]  # that it descends from, by number


class Model:
    """A rollback abandons each earlier save of a higher step. Saves are known by their number."""

    def __init__(self):
        self.saves, self.abandoned_by = [], []

    def roll_back(self, step):
        self.abandoned_by.append({n for n, save in enumerate(self.saves) if save.step > step})
        return len(self.abandoned_by) - 1

    def check(self, number, visible, reader):
        """Raises if a `visible` save descends from a rollback that has abandoned save `number`."""
        known = {rollback for seen in visible for rollback in self.saves[seen].rollbacks}
        is_abandoned = any(number in self.abandoned_by[rollback] for rollback in known)
        assert not is_abandoned, f"{reader} got the abandoned step {self.saves[number].step}"

    def has_stale(self, visible):
        """Whether a reader that goes by step numbers alone would be wrong."""
        known = {rollback for seen in visible for rollback in self.saves[seen].rollbacks}
        return any(visible & self.abandoned_by[rollback] for rollback in known)


def state_of(number):
    return {"number": torch.full((8,), float(number)), "frozen": FROZEN.clone()}


def number_in(state):
    [number] = {*state["number"].tolist()}
    assert torch.equal(state["frozen"], FROZEN)
    return int(number)


def visible_in(*places):
    """The saves that have committed there, by a look at the files alone."""
    numbers = set()
    for fs, path in map(fsspec.url_to_fs, map(str, places)):
        files = fs.find(path) if fs.isdir(path) else []
        for file in files:
            folder, _, name = file.rpartition("/")
            is_live = "/set-aside-" not in folder and f"{folder}/.metadata" in files
            if name == "checkpoint.json" and is_live:
                numbers.add(json.loads(fs.cat_file(file))["info"])
    return numbers


def has_stranger(place, step):
    """Whether a folder from `step` on has lost its record. A job refuses to guess whose it is."""
    fs, path = fsspec.url_to_fs(place)
    for folder, _, files in fs.walk(path):
        found = re.search(r"/checkpoint-(\d+)[.\d]*$", folder)
        if found and int(found[1]) >= step and files and "checkpoint.json" not in files:
            return True
    return False


class Follower(threading.Thread):
    """Runs only within `catch_up`, since its pause waits for the next call of that."""

    def __init__(self, place):
        super().__init__(daemon=True)
        self.place, self.state = place, state_of(-1)
        self.has_ended = False
        self.orders, self.news = queue.SimpleQueue(), queue.SimpleQueue()

    def run(self):
        with contextlib.suppress(CheckpointError, SystemExit):
            self.pause(0)
            for _ in Checkpointer(self.place).follow(self.state):
                self.news.put(number_in(self.state))
        self.news.put("ended")

    def pause(self, _):
        self.news.put("waiting")
        if self.orders.get() == "end":
            raise SystemExit

    def catch_up(self):
        """The saves that it yields until it has to wait."""
        numbers = []
        self.orders.put("look")
        while isinstance(news := self.news.get(timeout=DEADLINE), int):
            numbers.append(news)
        self.has_ended = news == "ended"
        return numbers


class History:
    def __init__(self, base, seed, rank, ranks, counts):
        self.base, self.rng, self.rank, self.ranks = base, random.Random(seed), rank, ranks
        self.counts, self.model, rng = counts, Model(), self.rng
        self.root, self.nodes = base / f"root {rank}", ["A", "B"][:ranks]
        self.is_url = ranks == 1 and rng.random() < 0.4  # Such a store cannot rename folders.
        self.mirror, self.backup = (
            f"memory://{base}/{name}" if self.is_url else f"{base}/volume/{name}"
            for name in ("mirror", "backup")
        )
        self.mirror_every, self.has_deltas = rng.choice([None, 1, 1, 15]), rng.random() < 0.5
        self.has_lost_files = False
        self.last = None  # the last job's places and its last save, until anything there is lost
        self.follower = self.held = None

    @property
    def disks(self):
        return [str(self.base / node) for node in self.nodes]

    def alone(self, action):
        """Rank 0 acts between the jobs, with numbers that are not the ranks' shared ones."""
        rng = random.Random(self.rng.random())
        self.meet()
        if self.rank == 0:
            action(rng)
        self.meet()

    def meet(self):
        if self.ranks > 1:
            dist.barrier()

    def explore(self):
        rng = self.rng
        self.alone(
            lambda _: [(self.base / name).mkdir(parents=True) for name in [*"ABC", "volume"]]
        )
        self.train(is_first=True)
        for _ in range(4):
            [chore] = rng.choices([self.copy, self.prune, self.lose_files], [3, 1, 1])
            self.alone(chore)
            if chore == self.lose_files:
                self.has_lost_files, self.last = True, None
            self.follow()
            if rng.random() < 0.5:  # One node leaves, and another comes or returns.
                away = [node for node in "ABC" if node not in self.nodes]
                self.nodes[rng.randrange(self.ranks)] = rng.choice(away)
            self.train()
        self.alone(self.copy)
        self.follow()
        for place in (self.mirror, self.backup):
            self.read(place)

    def train(self, is_first=False):
        rng = self.rng
        options = {"keep_last": rng.choice([None, 1, 2]), "keep_every": rng.choice([None, 20, 20])}
        options |= {"max_deltas": rng.choice([1, 3]) * self.has_deltas, "sync_files": False}
        options |= {"peer_copies": self.ranks - 1}
        # A job on a new disk that cannot see the mirror would begin another run.
        has_steps = bool(visible_in(*self.disks))
        has_mirror = not has_steps or rng.random() < 0.75
        is_down = has_mirror and has_steps and not self.is_url and rng.random() < 0.2
        if has_mirror:
            options |= {"mirror": self.mirror, "mirror_every": self.mirror_every}
        places = {*self.disks, *[self.mirror] * (has_mirror and not is_down)}
        expected = self.last[1] if self.last and self.last[0] == places and not is_down else None
        self.root.unlink(missing_ok=True)
        self.root.symlink_to(self.disks[self.rank])
        with self.outage() if is_down else contextlib.nullcontext():
            checkpoints, visible = Checkpointer(self.root, **options), visible_in(*places)
            self.meet()
            try:
                number = self.resume_and_save(checkpoints, visible, expected, is_first)
            finally:
                checkpoints.close(timeout=0 if is_down else None)
                for thread in threading.enumerate():
                    if thread.name == "dcp_ext upload":
                        thread.join(DEADLINE)
        self.last = None if number is None else (places, number)
        if number is not None and self.mirror in places:
            found = self.read(self.mirror)
            is_refused = found is None and has_stranger(self.mirror, self.model.saves[number].step)
            assert found == number or is_refused, "the mirror lacks the job's last step"
            self.last = None if is_refused else self.last

    def resume_and_save(self, checkpoints, visible, expected, is_first):
        """Returns the number of its last save, or None if it has found nothing to resume."""
        rng, model, state, rollbacks = self.rng, self.model, state_of(-1), frozenset()
        try:
            step = checkpoints.restore(state, rng=False)
        except CheckpointError:
            assert expected is None
            assert self.has_lost_files or not os.path.isdir(self.base / "volume")
            self.counts["refused restores"] += 1
            return None
        if step is None and not is_first:
            assert self.has_lost_files
            return None
        if step is not None:
            self.note_restored(number_in(state), step, visible, "a job")
            assert expected in (None, number_in(state)), "a job did not get the last one's step"
            rollbacks = model.saves[number_in(state)].rollbacks
            if rng.random() < 0.55:
                with contextlib.suppress(CheckpointError):  # That step may have lost its files.
                    steps = sorted(
                        {model.saves[n].step for n in visible if model.saves[n].step <= step}
                    )
                    step = checkpoints.restore(state, rng.choice(steps[:-1] or steps), rng=False)
                    self.note_restored(number_in(state), step, visible, "a rollback")
                    rollbacks = model.saves[number_in(state)].rollbacks | {model.roll_back(step)}
                    self.counts["rollbacks"] += 1
        step = step or 0
        for _ in range(4 if is_first else rng.randint(1, 3)):
            step += rng.choice([0, 5, 10, 10, 10, 20])
            model.saves.append(Save(step, rollbacks))
            number = len(model.saves) - 1
            checkpoints.save(step, state_of(number), info=number)
            self.counts["saves"] += 1
            self.counts["deltas"] += checkpoints.report.base_step is not None
        return number

    def note_restored(self, number, step, visible, reader):
        assert self.model.saves[number].step == step
        self.model.check(number, visible, reader)
        self.counts["restores"] += 1
        self.counts["restores beside abandoned steps"] += self.model.has_stale(visible)

    @contextlib.contextmanager
    def outage(self):
        volume, away = self.base / "volume", self.base / "away"
        self.alone(lambda _: (volume.rename(away), volume.touch()))
        self.counts["outages"] += 1
        yield
        self.alone(lambda _: (volume.unlink(), away.rename(volume)))

    def read(self, place):
        """The save that a job gets which has only `place`."""
        self.meet()
        state, visible = state_of(-1), visible_in(place)
        try:
            with Checkpointer(place) as checkpoints:
                step = checkpoints.restore(state, rng=False)
        except CheckpointError:
            assert self.has_lost_files or place == self.backup
            return None
        if step is None:
            return None
        self.note_restored(number_in(state), step, visible, "a reader")
        return number_in(state)

    def follow(self):
        if self.follower is None or self.follower.has_ended:
            return
        visible = visible_in(self.follower.place)
        for number in self.follower.catch_up():
            self.model.check(number, visible, "the follower")
            self.held = number
            self.counts["steps followed"] += 1
        assert self.has_lost_files or not self.follower.has_ended
        if self.held is not None and not self.has_lost_files:
            self.model.check(self.held, visible, "the waiting follower")

    def copy(self, rng):
        sources = rng.choice([self.disks, self.disks, [self.mirror]])
        with contextlib.suppress(CheckpointError, ValueError):
            runs.copy(sources, self.backup, {}, lambda _: contextlib.nullcontext(int))
            self.counts["copies"] += 1

    def prune(self, rng):
        places = rng.choice([self.disks, [self.mirror], [self.backup]])
        options = rng.choice([{}, {"set_aside": True}])
        with contextlib.suppress(CheckpointError, ValueError):
            runs.prune(open_directories(places, {}), {"keep_last": 1}, dry_run=False, **options)
            self.counts["prunings"] += 1

    def lose_files(self, rng):
        """A reader opens only four steps unasked, so with more it needs the rollback files."""
        fs, path = fsspec.url_to_fs(self.mirror)
        names = sorted(fs.ls(path, detail=False)) if fs.isdir(path) else []
        steps = [name for name in names if "/checkpoint-" in name]
        if len(steps) <= 4 and rng.random() < 0.5:
            for name in filter(lambda name: "/rollback-" in name, names):
                fs.rm(name)
        if steps:
            files = sorted(fs.find(rng.choice(steps)))
            for file in rng.choice([files, rng.sample(files, min(1, len(files)))]):
                fs.rm(file)
            self.counts["losses"] += 1


@contextlib.contextmanager
def followed(history):
    follower = history.follower = Follower(history.rng.choice([history.mirror, history.disks[0]]))
    clock = types.SimpleNamespace(
        sleep=follower.pause, perf_counter=time.perf_counter, monotonic=time.monotonic
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(following, "time", clock)
        follower.start()
        assert follower.news.get(timeout=DEADLINE) == "waiting"
        try:
            yield
        finally:
            follower.orders.put("end")
            follower.join(DEADLINE)


def explore(rank, base, seeds, ranks):
    """What has happened how often, and each failure by seed."""
    counts, failures = collections.Counter(), {}
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        patch.setattr(logging.getLogger("dcp_ext"), "disabled", True)
        patch.setattr(late_mirror, "_SHORTEST_PAUSE", 0.005)
        for seed in seeds:
            history = History(base / str(seed), seed, rank, ranks, counts)
            try:
                with followed(history) if ranks == 1 else contextlib.nullcontext():
                    history.explore()
                counts["histories"] += 1
            except Exception as error:
                if ranks > 1:  # The ranks may be out of step.
                    raise AssertionError(f"seed {seed}") from error
                failures[seed] = error
            if history.is_url:
                with contextlib.suppress(FileNotFoundError):
                    fsspec.filesystem("memory").rm(str(history.base), recursive=True)
    return counts, failures


def run(base, seeds):
    counts, failures = explore(0, base, [seed for seed in seeds if seed % 25], 1)
    on_two = [seed for seed in seeds if seed % 25 == 0]
    # The ranks' Store is a file that only grows, and that each new client reads from its start.
    for at in range(0, len(on_two), 4):
        batch = on_two[at : at + 4]
        [(more, _), _] = run_ranks(2, explore, base, batch, 2, deadline=200, timeout=DEADLINE)
        counts += more
    return counts, failures


if __name__ == "__main__":
    from tests.campaigns import histories  # so that the ranks can import what they are to run

    count, first = map(int, [*sys.argv[1:], *["2000", "0"][len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as directory:
        counts, failures = histories.run(Path(directory), range(first, first + count))
    print(f"{dict(counts)}, {len(failures)} failed")
    for seed, error in list(failures.items())[:8]:
        print(f"  seed {seed}: {error!r:.300}")
    sys.exit(bool(failures))
