"""Two jobs save to one path while a third loads: `python -m tests.campaigns.interleavings [RUNS]`.

Each job is a thread that stops before every storage call, and a seeded scheduler lets one go on at
a time. So a seed is one interleaving, and `explore(root, [seed])` repeats it. All scenes but
the last use only the public interface, so they can be run against an earlier release.
"""

import collections
import contextlib
import functools
import logging
import os
import random
import shutil
import sys
import tempfile
import threading
import time
import warnings
from datetime import datetime, timezone
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

from dcp_ext import Checkpointer, CheckpointError, CheckpointNotFoundError
from tests.support import load, save, weights

DAY = 24 * 3600
FROZEN = weights(10_000)  # so that no delta outweighs its full step
_FILE_EVENTS = {
    "open",
    "os.listdir",
    "os.scandir",
    "os.mkdir",
    "os.remove",
    "os.rename",
    "os.rmdir",
}
_now, _stat, _start = time.time, os.stat, threading.Thread.start


class Crash(BaseException):
    pass


class Job(threading.Thread):
    def __init__(self, work, root, rng):
        super().__init__(daemon=True)
        self.work, self.root, self.failure = work, str(root), None
        self.clock_offset = rng.choice([0, 0, -3 * DAY, 3 * DAY])
        self.calls_until_crash = float("inf")
        self.go, self.stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.has_ended = False

    def run(self):
        self.go.acquire()
        try:
            self.work()
        except BaseException as error:
            self.failure = error
        self.has_ended = True
        self.stopped.release()

    def take_turn(self):
        self.go.release()
        assert self.stopped.acquire(timeout=60), "a job hangs"


def pause(path=None):
    job = threading.current_thread()
    if isinstance(job, Job) and (path is None or str(path).startswith(job.root)):
        job.calls_until_crash -= 1
        if job.calls_until_crash < 0:
            raise Crash
        job.stopped.release()
        job.go.acquire()


sys.addaudithook(lambda event, arguments: pause(arguments[0]) if event in _FILE_EVENTS else None)


class Bucket(fsspec.AbstractFileSystem):
    """An object store with a clock of its own. A listing comes in two pages."""

    protocol = "bucket"
    objects, clock_offset = {}, 0

    def ls(self, path, detail=True, **_):
        entries = {}
        for is_on_page in (lambda name: name < "checkpoint-3", lambda name: name >= "checkpoint-3"):
            pause()
            for key, (content, _) in self.objects.items():
                name, deeper, _ = key.removeprefix(f"{path}/").partition("/")
                if key.startswith(f"{path}/") and is_on_page(name):
                    kind = "directory" if deeper else "file"
                    entries[name] = {"name": f"{path}/{name}", "type": kind, "size": len(content)}
        return [entries[name] for name in sorted(entries)]

    def info(self, path, **_):
        return {"name": path, "type": "file", "size": len(self._object(path)[0])}

    def modified(self, path):
        return datetime.fromtimestamp(self._object(path)[1], timezone.utc)

    def cat_file(self, path, start=None, end=None, **_):
        return self._object(path)[0][start:end]

    def pipe_file(self, path, value, **_):
        pause()
        self.objects[path] = value, _now() + self.clock_offset

    def rm_file(self, path):
        pause()
        self.objects.pop(path, None)

    def _object(self, path):
        pause()
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path]


fsspec.register_implementation("bucket", Bucket, clobber=True)


@contextlib.contextmanager
def scheduled():
    def start(thread):
        if isinstance(threading.current_thread(), Job):  # It does the work itself, in order.
            raise RuntimeError("can't start new thread")
        _start(thread)

    def clock():
        return _now() + getattr(threading.current_thread(), "clock_offset", 0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", start)
        patch.setattr(time, "time", clock)
        patch.setattr(os, "stat", lambda path, **options: pause(path) or _stat(path, **options))
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


def interleave(jobs, rng):
    """Turns are of very different lengths, since faults need both long pauses and close races."""
    order, usual = [], rng.choice([1, 4, 15, 50])
    for job in jobs:
        job.start()
    while running := [job for job in jobs if not job.has_ended]:
        job = rng.choice(running)
        for _ in range(1 + int(rng.expovariate(1 / rng.choice([1, usual, usual, 150])))):
            if not job.has_ended:
                job.take_turn()
                order.append(jobs.index(job))
    for job in jobs:
        if job.failure and not isinstance(job.failure, Crash):
            raise job.failure
    return bytes(order)


def state_of(step, author):
    """All have the same size, so that only checksums and values tell them apart."""
    state = {key: torch.full((8,), 10.0 * step + author) for key in "ab"}
    return state | {"frozen": FROZEN.clone()}


def values_in(state):
    [value] = {number for key in "ab" for number in state[key].tolist()}
    return divmod(int(value), 10)


class World:
    """The storage of one interleaving, and what the jobs have been told."""

    def __init__(self, root, rng):
        self.root, self.rng, self.reported, self.begun = root, rng, [], set()
        self.kind = rng.choice(["disk", "bucket", "bucket", "disk with mirror"])
        self.path = "bucket://run" if self.kind == "bucket" else str(root / "run")
        self.options = {"mirror": "bucket://run"} if "mirror" in self.kind else {}
        Bucket.objects, Bucket.clock_offset = {}, rng.choice([0, -3 * DAY, 3 * DAY])

    def run(self, savers, loader):
        jobs = [Job(work, self.root, self.rng) for work in (*savers, loader)]
        if has_crash := self.rng.random() < 0.25:
            jobs[0].calls_until_crash = self.rng.randrange(120)
        already = len(self.reported)
        order = interleave(jobs, self.rng)
        assert has_crash or len(self.reported) > already, "the jobs have failed each other"
        return order

    def leave_a_dead_save(self, save_it):
        job = Job(save_it, self.root, self.rng)
        job.calls_until_crash = self.rng.randrange(60)
        interleave([job], self.rng)
        for key, (content, modified) in Bucket.objects.items():
            Bucket.objects[key] = content, modified - 2 * DAY
        for file in self.root.rglob("*"):
            os.utime(file, (0, _now() - 2 * DAY))


class Runs(World):
    def __init__(self, root, rng, keep_last, max_deltas=None):
        super().__init__(root, rng)
        self.keep_last, self.max_deltas = keep_last, max_deltas

    def checkpointer(self):
        # Jobs that differ in when a step is full remove the bases that the others are using.
        deltas = self.max_deltas and self.rng.randint(1, self.max_deltas)
        return Checkpointer(self.path, keep_last=self.keep_last, max_deltas=deltas, **self.options)

    def save(self, checkpoints, step, author):
        self.begun.add((step, author))
        checkpoints.save(step, state_of(step, author))
        self.reported.append(step)

    def restore(self, checkpoints=None, wanted=None):
        newest, state = wanted or max(self.reported), state_of(0, 0)
        step = (checkpoints or self.checkpointer()).restore(state, wanted, rng=False)
        assert step is not None, "restore() found no step"
        assert step >= newest, f"step {newest} was reported, and {step} restored"
        assert values_in(state)[0] == step
        assert values_in(state) in self.begun
        return step

    def train(self, author, strides):
        checkpoints = self.checkpointer()
        step = self.restore(checkpoints)
        for stride in strides:
            with contextlib.suppress(CheckpointError):
                self.save(checkpoints, step := step + stride, author)
        return checkpoints

    def explore(self):
        rng = self.rng
        self.save(self.checkpointer(), 1, 0)
        if rng.random() < 0.25:
            self.leave_a_dead_save(lambda: self.save(self.checkpointer(), 3, 0))
        strides = [[1], [1], [2], [1, 1], [1, 1], [0, 1], [2, 1]]
        savers = [functools.partial(self.train, n, rng.choice(strides)) for n in (1, 2)]
        order = self.run(savers, lambda: [self.restore() for _ in range(2)])
        self.restore()
        listed = self.checkpointer().steps() if self.max_deltas else ()
        for step in listed if self.keep_last else set(self.reported):
            self.restore(wanted=step)
        self.save(Checkpointer(self.path, keep_last=1, **self.options), 99, 0)
        assert self.checkpointer().steps() == [self.restore()] == [99]
        return order


class Tiers(Runs):
    """The savers have a late mirror, and a fourth job copies and prunes the root and the mirror."""

    def __init__(self, root, rng, max_deltas=None):
        super().__init__(root, rng, rng.choice([1, 1, 2]), max_deltas)
        self.kind, self.path = "disk with late mirror", str(root / "run")
        self.mirror = rng.choice(["bucket://mirror", str(root / "mirror")])
        self.options, self.mirrored = {"mirror": self.mirror, "mirror_every": 1}, 1

    def train(self, author, strides):
        super().train(author, strides).close()

    def maintain(self):
        from dcp_ext.tools import runs
        from dcp_ext.tools.checkpoint import open_directories

        def copy(to):
            steps = runs.copy([self.path], to, {}, lambda _: contextlib.nullcontext(int)).steps
            assert not any(each.problem for each in steps)
            if to == self.mirror:
                self.mirrored = max([self.mirrored, *(each.step for each in steps if each.path)])

        def prune(path):
            runs.prune(open_directories([path], {}), {"keep_last": 1}, dry_run=False)

        chores = [
            (copy, self.mirror),
            (copy, "bucket://copy"),
            (prune, self.path),
            (prune, self.mirror),
        ]
        for chore, place in self.rng.sample(chores, 3):
            with contextlib.suppress(CheckpointError):
                chore(place)

    def restore_from_mirror(self):
        oldest, state = self.mirrored, state_of(0, 0)
        step = Checkpointer(self.mirror).restore(state, rng=False)
        assert (step or 0) >= oldest, f"the mirror had step {oldest}, and restored {step}"
        assert values_in(state)[0] == step
        assert values_in(state) in self.begun
        self.mirrored = max(self.mirrored, step)

    def explore(self):
        rng, first = self.rng, self.checkpointer()
        self.save(first, 1, 0)
        first.close()
        strides = [[1], [2], [1, 1], [0, 1]]
        savers = [functools.partial(self.train, n, rng.choice(strides)) for n in (1, 2)]
        jobs = [*savers, self.maintain] if rng.random() < 0.5 else [self.maintain, *savers]
        order = self.run(jobs, lambda: [(self.restore(), self.restore_from_mirror()) for _ in "ab"])
        self.restore_from_mirror()
        for other in map(Checkpointer, ["bucket://copy", self.mirror]):
            for step in other.steps():
                self.restore(other, step)
        with Checkpointer(self.path, keep_last=1, **self.options) as last:
            self.restore(last)
            self.save(last, 99, 0)
        assert self.checkpointer().steps() == [self.restore(Checkpointer(self.mirror))] == [99]
        return order


class Overwrites(World):
    def save(self, author):
        self.begun.add((0, author))
        save(state_of(0, author), self.path, **self.options)
        self.reported.append(author)

    def load(self, may_be_gone=True):
        try:
            load(state := state_of(0, 0), self.path)
        except dcp.CheckpointException as wrapper:
            [(error, _)] = wrapper.failures.values()
            if not (may_be_gone and isinstance(error, CheckpointNotFoundError)):
                raise error from None
        else:
            assert values_in(state) in self.begun
            assert may_be_gone or values_in(state) != (0, 0), "no overwrite has stayed"

    def overwrite(self, author, times):
        for _ in range(times):
            with contextlib.suppress(dcp.CheckpointException):
                self.save(author)

    def explore(self):
        rng = self.rng
        if rng.random() < 0.7:
            self.save(0)
        if rng.random() < 0.25:
            self.leave_a_dead_save(lambda: self.overwrite(0, 1))
        savers = [functools.partial(self.overwrite, n, rng.choice([1, 2])) for n in (1, 2)]
        order = self.run(savers, lambda: [self.load() for _ in range(2)])
        self.load(may_be_gone=False)
        return order


SCENES = {
    "keep_last=1": functools.partial(Runs, keep_last=1),
    "keep all": functools.partial(Runs, keep_last=None),
    "overwrites": Overwrites,
    "late mirror, cp and prune": Tiers,
    "deltas": functools.partial(Runs, keep_last=1, max_deltas=3),
    "deltas, late mirror, cp and prune": functools.partial(Tiers, max_deltas=3),
}


def explore(root, seeds, scene="keep_last=1"):
    """The number of distinct interleavings on each kind of storage, and each failure by seed."""
    orders, failures = collections.defaultdict(set), {}
    for seed in seeds:
        (folder := root / str(seed)).mkdir()
        with scheduled(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            world = SCENES[scene](folder, random.Random(seed))
            try:
                order = world.explore()
                assert not [each.message for each in caught if "damaged" in str(each.message)]
                orders[world.kind].add(order)
            except Exception as error:
                failures[seed] = error
        shutil.rmtree(folder)
    return {kind: len(orders[kind]) for kind in sorted(orders)}, failures


if __name__ == "__main__":
    logging.disable()
    runs, failed = int([*sys.argv, 5600][1]), False
    for scene, count in zip(SCENES, (runs, *[runs // 4] * 5), strict=True):
        with tempfile.TemporaryDirectory() as directory:
            passed, failures = explore(Path(directory), range(count), scene)
        print(f"{scene}: {sum(passed.values())} distinct passed {passed}, {len(failures)} failed")
        for seed, error in list(failures.items())[:8]:
            print(f"  seed {seed}: {error!r:.300}")
        failed |= bool(failures)
    sys.exit(failed)
