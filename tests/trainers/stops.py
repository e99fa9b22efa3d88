"""Ways to stop a job. Each is called after every optimizer step, on all ranks."""

import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

STOPPED = 143


@dataclass
class Sigterm:
    """To each rank, at the end of that step."""

    step: int

    def __call__(self, step):
        if step == self.step:
            signal.raise_signal(signal.SIGTERM)


@dataclass
class Moment:
    """A signal from another thread, `delay` seconds after the job's first few `steps`.

    With `run`, it then also waits for a save to begin there. SIGKILL goes to all ranks.
    """

    signal: int
    rank: int
    steps: int
    delay: float
    run: Path | None = None

    def __call__(self, step):
        self.steps -= 1
        if self.steps == 0:
            pids = [None] * dist.get_world_size()
            dist.all_gather_object(pids, os.getpid())
            if dist.get_rank() == self.rank:
                others = [pid for pid in pids if pid != os.getpid()]
                threading.Thread(target=self._send, args=[others], daemon=True).start()

    def _send(self, others):
        earlier = unfinished_saves(self.run) if self.run else set()
        while self.run and not unfinished_saves(self.run) - earlier:
            time.sleep(0.0005)
        time.sleep(self.delay)
        for pid in [*others * (self.signal == signal.SIGKILL), os.getpid()]:
            os.kill(pid, self.signal)


def unfinished_saves(run):
    return {each for each in run.glob("checkpoint-*") if not (each / ".metadata").exists()}


def is_stopped(train):
    """Whether `train` has exited as it does after a signal."""
    try:
        train()
    except SystemExit as stop:
        assert stop.code == STOPPED  # noqa: PT017
        return True
    return False
