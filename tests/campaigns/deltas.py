"""A trainer of deltas and its follower, both killed: `python -m tests.campaigns.deltas [STEPS]`.

The trainer also rolls back, and each restart has another number of ranks.
"""

import collections
import os
import random
import signal
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dcp_ext import Checkpointer, CheckpointError
from tests.cli.support import run_json
from tests.deltas import policy
from tests.ranks import run_ranks
from tests.support import bits, loaded

ROWS = 600


def state_of(step, job, dim=None):
    """A step that is saved again after a rollback has other values."""
    return policy(step + 3 * job, dim, ROWS) | {"made": [step, job]}


def die_after(seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()


def train(rank, root, job, back, last, victim, delay):
    warnings.simplefilter("ignore")
    checkpoints = Checkpointer(root, max_deltas=5, keep_last=2)
    steps = checkpoints.steps()
    wanted = steps[max(0, len(steps) - 1 - back)] if steps else None
    first = checkpoints.restore(state := state_of(0, 0, 0), wanted) or 0
    assert not steps or bits(state) == bits(state_of(first, state["made"][1], 0))
    try:
        for step in range(first + 1, last + 1):
            checkpoints.save(step, state_of(step, job, 0), background=job % 2 == 0)
            if step == first + 2 and rank == victim:
                die_after(delay)
        checkpoints.close()
    except CheckpointError as error:
        if victim is None or "damaged" in str(error):
            raise


def follow(rank, root, log, last, victim, delay):
    state = state_of(0, 0, 1)
    try:
        for count, step in enumerate(Checkpointer(root).follow(state)):
            assert bits(state) == bits(state_of(step, state["made"][1], 1))
            if rank == 0:
                with open(log, "a") as file:
                    file.write(f"{step}\n")
            if step == last:
                return True
            if count == 4 and rank == victim:
                die_after(delay)
    except CheckpointError as error:
        if "has died" not in str(error) and "Rank" not in str(error):
            raise
    return False


def keep_following(root, last, rng):
    """How often the follower was killed."""
    for kills in range(last):
        ranks = rng.choice([1, 2])
        plan = root.with_name("yielded"), last, rng.randrange(ranks), rng.random()
        if any(run_ranks(ranks, follow, root, *plan, may_die=True, timeout=20, deadline=600)):
            return kills
    raise AssertionError("the follower never got to the end")


def check_listed(root, counts):
    for each in run_json("ls", root)["steps"]:
        if each["status"] in ("committed", "set aside") and each["format"]:
            found = loaded(state_of(0, 0) | {"made": [0, 0]}, root / each["name"])
            assert found == bits(state_of(each["step"], int(found["made"][1])))
            counts["listed deltas" if each["base"] else "listed full steps"] += 1


def run(folder, last, seed=0):
    rng, root, counts = random.Random(seed), folder / "run", collections.Counter()
    with ThreadPoolExecutor(1) as pool:
        follower = pool.submit(keep_following, root, last, random.Random(seed))
        for job in range(10 * last):
            ranks, back = [2, 2, 1, 3][job % 4], rng.choice([1, 2]) * (job % 3 == 2)
            plan = job, back, last, rng.randrange(ranks), 1.5 * rng.random()
            run_ranks(ranks, train, root, *plan, may_die=True, timeout=20)
            check_listed(root, counts)
            counts["trainer jobs"] += 1
            if Checkpointer(root).steps()[-1] == last:
                break
        counts["follower kills"] = follower.result()
    counts["rollbacks"] = len(list(root.glob("rollback-*")))
    counts["steps yielded"] = len(root.with_name("yielded").read_text().split())
    return counts


if __name__ == "__main__":
    from tests.campaigns.deltas import run  # so that the ranks can import their function

    with tempfile.TemporaryDirectory() as directory:
        print(dict(run(Path(directory), int([*sys.argv, 200][1]))))
