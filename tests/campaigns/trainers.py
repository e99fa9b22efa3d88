"""SIGTERM and kill -9 for attached trainers: `python -m tests.campaigns.trainers [COUNT]`.

Each trainer runs on two ranks, with dropout and gradient accumulation. It is stopped at COUNT
seeded moments, half of them during a save, and new processes restart it each time. It must end with
the weights, the optimizer and the logged losses of an unbroken job that was never attached.
"""

import collections
import functools
import random
import signal
import sys
import tempfile
from pathlib import Path

from tests.trainers.launch import run_job
from tests.trainers.stops import Moment, unfinished_saves

TRAINERS = {
    "Trainer": "hugging_face_jobs",
    "SFTTrainer": "hugging_face_jobs",
    "Lightning": "lightning_jobs",
}


def run(folder, trainer, count):
    """Counts what the signals have hit."""
    train, root = functools.partial(run_job, 2, TRAINERS[trainer], "campaign_job"), folder / "run"
    epochs, counts = count + 1, collections.Counter()  # An epoch has six steps.
    unbroken = train(folder / "unbroken", trainer, epochs, False, None)
    for seed in range(count):
        rng = random.Random(f"{trainer} {seed}")
        number, in_save = (signal.SIGKILL, signal.SIGTERM)[seed % 2], seed % 4 in (0, 3)
        delay = rng.random() * (0.005 if in_save else 0.03)
        moment = Moment(
            number, rng.randrange(2), rng.randint(2, 5), delay, root if in_save else None
        )
        outcomes = train(root, trainer, epochs, True, moment, may_die=True)
        assert outcomes == ["stopped" if number == signal.SIGTERM else None] * 2, seed
        counts[f"{number.name} {'in a save' if in_save else 'in an epoch'}"] += 1
        counts["saves that were cut off"] += bool(unfinished_saves(root))
    assert train(root, trainer, epochs, True, None) == unbroken
    return counts


if __name__ == "__main__":
    for name in TRAINERS:
        with tempfile.TemporaryDirectory() as directory:
            print(name, dict(run(Path(directory), name, int([*sys.argv, 10][1]))), flush=True)
