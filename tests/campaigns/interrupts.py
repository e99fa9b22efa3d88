"""Interrupts saves and loads at seeded moments: `python -m tests.campaigns.interrupts [ONE] [TWO]`.

ONE interrupts go to a single process, and TWO to one or both of two ranks. Half are real signals.
The others are raised at a chosen line of dcp_ext or DCP, or as any function is entered.
"""

import collections
import contextlib
import errno
import faulthandler
import gc
import itertools
import logging
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from dcp_ext import Checkpointer, CheckpointError
from tests.ranks import open_descriptors, run_ranks
from tests.support import MiB, load, save

TIMEOUT = 6  # of the job
ERRORS = [
    *[KeyboardInterrupt] * 4,
    SystemExit,
    MemoryError,
    lambda: OSError(errno.EMFILE, "Too many open files"),
    lambda: TimeoutError("from the user's alarm"),
]


class Interrupter:
    """Calls `work`, and raises `error` in it after `fraction` of what it took the time before."""

    def __init__(self, work):
        self.work, self.events, self.seconds = work, 0, 0

    def measure(self):
        self.events = self._traced(None, None)
        started = time.monotonic()
        self.work()
        self.seconds = time.monotonic() - started

    def call(self, fraction, error, *, by_signal):
        self.has_fired, self.where = False, None
        if not by_signal:
            self._traced(int(fraction * self.events), error)
            return
        signal.signal(signal.SIGALRM, lambda _, frame: self._fire(frame, error))
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + fraction * self.seconds)
            self.work()
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _fire(self, frame, error):
        self.has_fired = True
        stack = itertools.islice(traceback.walk_stack(frame), 3)
        self.where = ", from ".join(f"{each.f_code.co_filename}:{line}" for each, line in stack)
        raise error

    def _traced(self, fatal, error):
        count = 0

        def trace(frame, event, _):
            nonlocal count
            name = frame.f_code.co_filename
            is_ours = "/dcp_ext/" in name or "/distributed/checkpoint/" in name
            if event == "call" or (event == "line" and is_ours):
                if count == fatal:
                    self._fire(frame, error)
                count += 1
            return trace if is_ours else None

        sys.settrace(trace)
        try:
            self.work()
        finally:
            sys.settrace(None)
        return count


def state_of(step, rank=0):
    own = {f"{rank}/{n}": torch.full((MiB // 2,), float(step)) for n in range(3)}
    return own | {"replicated": torch.full((MiB // 2,), float(step)), "step": step}


def step_in(state):
    step = state.pop("step")
    assert all(tensor.eq(step).all() for tensor in state.values())
    return step


class Trainer:
    """Each operation checks what it loads, and notes what has been reported as saved."""

    def __init__(self, root, rank=0, threads=4):
        self.root, self.rank = root, rank
        self.options = {"thread_count": threads, "timeout": TIMEOUT / 10}
        self.checkpoints = Checkpointer(
            f"{root}/run", keep_last=2, sync_files=False, **self.options
        )
        self.step = self.reported = self.overwritten = 0

    def save(self, background=False):
        step = self.step
        self.checkpoints.save(step, state_of(step, self.rank), background=background)
        self.checkpoints.wait()
        self.reported = step

    def background_save(self):
        self.save(background=True)

    def restore(self):
        step = self.checkpoints.restore(state := state_of(-1, self.rank))
        assert step == step_in(state) >= self.reported, "a step was lost"

    def overwrite(self):
        threads, step = self.options["thread_count"], self.step
        save(state_of(step), f"{self.root}/plain", thread_count=threads, sync_files=False)
        self.overwritten = step

    def load(self):
        load(state := state_of(-1), f"{self.root}/plain", **self.options)
        assert step_in(state) >= self.overwritten, "an overwrite was lost"

    def calls_begun(self):
        return self.checkpoints._job.group._calls

    def operation(self, name):
        def work():
            getattr(self, name)()

        return work


def measured(trainer, names):
    interrupters = {name: Interrupter(trainer.operation(name)) for name in names}
    for name, interrupter in interrupters.items():
        getattr(trainer, name)()
        interrupter.measure()
    return interrupters


def interrupt(interrupter, fraction, error, by_signal):
    """Anything may come out of an interrupted call, but a wrong value."""
    try:
        interrupter.call(fraction, error, by_signal=by_signal)
    except AssertionError as failure:
        if "metadata is None" not in str(failure):  # DCP's own
            raise
    except BaseException as failure:
        if not (interrupter.has_fired or isinstance(failure, CheckpointError | type(error))):
            raise
    # A file that is caught between `open` and its owner is closed only as its frames go.
    error.__traceback__ = None


def check_nothing_is_left(descriptors):
    def threads():
        # An interrupt inside `Thread.start` can leave one listed that never started.
        return [t for t in threading.enumerate() if t.name.startswith("dcp_ext") and t.is_alive()]

    deadline = time.monotonic() + TIMEOUT
    while threads() or len(open_descriptors()) > descriptors:
        assert time.monotonic() < deadline, (threads(), open_descriptors(), descriptors)
        gc.collect()
    assert (gc.isenabled(), torch.is_grad_enabled()) == (True, True)


@contextlib.contextmanager
def naming(number, name, interrupter):
    faulthandler.dump_traceback_later(6 * TIMEOUT, exit=True)
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"interrupt {number}: {name} at {interrupter.where}") from error
    finally:
        faulthandler.cancel_dump_traceback_later()


def alone(_, root, count, seed):
    dist.destroy_process_group()
    logging.disable()
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finalizer.
    names, rng = ["save", "background_save", "restore", "overwrite", "load"], random.Random(seed)
    places = [(root / "threads", 4), (root / "no threads", 1), (f"memory://{root}", 4)]
    trainers = [Trainer(place, threads=threads) for place, threads in places]
    pairs = [(trainer, measured(trainer, names)) for trainer in trainers]
    descriptors, outcomes = len(open_descriptors()), collections.Counter()
    while (number := outcomes.total()) < count:
        (trainer, interrupters), name = rng.choice(pairs), rng.choice(names)
        trainer.step += 1
        interrupter, error = interrupters[name], rng.choice(ERRORS)()
        with naming(number, name, interrupter):
            interrupt(interrupter, rng.random(), error, by_signal=rng.random() < 0.5)
            trainer.checkpoints.wait()
            check_nothing_is_left(descriptors)
            trainer.load() if name in ("overwrite", "load") else trainer.restore()
            trainer.step += rng.choice([0, 1])
            getattr(trainer, name)()
        outcomes[name] += interrupter.has_fired
    return outcomes


def on_two_ranks(rank, root, count, seed):
    logging.disable()
    sys.unraisablehook = lambda _: None
    harness = dist.new_group(timeout=timedelta(seconds=10 * TIMEOUT))
    names, rng = ["save", "background_save", "restore"], random.Random(seed)
    trainers = [Trainer(root / "shared", rank), Trainer(root / f"node {rank}", rank)]
    pairs = [(trainer, measured(trainer, names)) for trainer in trainers]
    outcomes, longest = collections.Counter(), 0
    while (number := outcomes.total()) < count:
        (trainer, interrupters), name = rng.choice(pairs), rng.choice(names)
        trainer.step += 1
        interrupter, error = interrupters[name], rng.choice(ERRORS)()
        victims, by_signal = rng.choice([{0}, {1}, {0, 1}]), rng.random() < 0.5
        fraction = [rng.random() if each in victims else 1000 for each in (0, 1)][rank]
        with naming(number, name, interrupter):
            dist.barrier(harness)
            started, calls = time.monotonic(), trainer.calls_begun()
            interrupt(interrupter, fraction, error, by_signal)
            with contextlib.suppress(CheckpointError, type(error)):  # as the other rank's
                trainer.checkpoints.wait()
            longest = max(longest, time.monotonic() - started)
            shared = [None, None]
            dist.all_gather_object(shared, (interrupter.has_fired, trainer.reported), harness)
            trainer.reported = max(reported for _, reported in shared)
            check_nothing_is_left(float("inf"))
            is_a_call_behind = trainer.calls_begun() == calls
            try:
                trainer.restore()
            except Exception as failure:
                # A rank that was interrupted before its call began now hears how that one ended.
                if not (is_a_call_behind and isinstance(failure, CheckpointError | type(error))):
                    raise
                trainer.restore()
            trainer.step += rng.choice([0, 1])
            trainer.save()
        outcomes[name] += any(has_fired for has_fired, _ in shared)
    return outcomes, longest


def run_alone(root, count, seed=0):
    """How many interrupts each operation got."""
    return run_ranks(1, alone, root, count, seed, deadline=120 + count)[0]


def run_on_two_ranks(root, count, seed=0):
    """The same, and the seconds of the longest interrupted call."""
    deadline = 120 + count * TIMEOUT
    results = run_ranks(2, on_two_ranks, root, count, seed, timeout=TIMEOUT, deadline=deadline)
    return results[0][0], max(longest for _, longest in results)


if __name__ == "__main__":
    from tests.campaigns.interrupts import run_alone, run_on_two_ranks  # for the ranks to import

    one, two, seed = map(int, sys.argv[1:] + ["1000", "100", "0"][len(sys.argv) - 1 :])
    with tempfile.TemporaryDirectory() as directory:
        print("One process:", dict(run_alone(Path(directory, "one"), one, seed)))
        outcomes, longest = run_on_two_ranks(Path(directory, "two"), two, seed)
        print(f"Two ranks: {dict(outcomes)}; longest call {longest:.1f} s, timeout {TIMEOUT} s")
