"""A torchrun job with background saves, killed with SIGKILL at seeded moments and restarted.

The full campaign: python -m tests.end_to_end.test_killed 20
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.servers import reserve_port
from tests.ranks import fork, redirect
from tests.torchrun import run_agent

RANKS = 2


def launch(root, logs, steps, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    redirect(stdout=logs / "output", stderr=logs / "output")
    options = [f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run_agent(*options, "-m", "tests.end_to_end.killed_job", root, logs, steps)


@contextlib.contextmanager
def torchrun(root, logs, steps):
    logs.mkdir()
    launcher = fork(launch, root, logs, steps, reserve_port())
    try:
        yield launcher
    finally:
        launcher.terminate()
        launcher.join(120)


def events(logs, rank):
    """Each whole line's event, step, digest and process id."""
    text = (logs / str(rank)).read_text() if (logs / str(rank)).exists() else ""
    lines = map(str.split, text.split("\n")[:-1])
    return [(event, int(step), digest, int(pid)) for event, step, digest, pid in lines]


def run_to_the_end(root, logs, steps):
    with torchrun(root, logs, steps) as launcher:
        launcher.join(600)
        assert launcher.exitcode == 0, (logs / "output").read_text()


def time_of_line(count, launcher, logs):
    deadline = time.monotonic() + 300
    while any(len(events(logs, rank)) < count for rank in range(RANKS)):
        assert launcher.is_alive(), (logs / "output").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return time.monotonic()


def run_and_kill(root, logs, steps, chance):
    """The moment is a share of the time between two saves, so it fits any machine."""
    share, victims = chance.random(), chance.choice([[0], [1], [0, 1]])
    with torchrun(root, logs, steps) as launcher:
        first, second = (time_of_line(count, launcher, logs) for count in (2, 3))
        time.sleep(share * (second - first))
        for rank in victims:
            os.kill(events(logs, rank)[0][3], signal.SIGKILL)
        launcher.join(120)
        assert launcher.exitcode not in (None, 0)


def campaign(base, kills, report=lambda line: None):
    steps, chance, root = 3 * kills + 6, random.Random(0), base / "run"
    run_to_the_end(base / "unbroken", base / "expected", steps)
    expected = [[line[2] for line in events(base / "expected", rank)] for rank in range(RANKS)]
    committed = 0
    for attempt in range(kills + 1):
        logs = base / f"attempt-{attempt}"
        if attempt < kills:
            run_and_kill(root, logs, steps, chance)
        else:
            run_to_the_end(root, logs, steps)
        for rank in range(RANKS):
            lines = events(logs, rank)
            assert lines[0][1] >= committed
            assert [line[2] for line in lines] == [expected[rank][line[1]] for line in lines]
        committed = lines[-1][1] - 1  # A save begins only when the one before has committed.
        unfinished = [path.parent.name for path in root.glob("*/checkpoint.unfinished")]
        report(f"resumed at {lines[0][1]}, reached {lines[-1][1]}, unfinished: {unfinished}")
    assert lines[-1][1] == steps
    assert os.listdir(root) == [f"checkpoint-{steps}"]


def test_a_killed_job_resumes_from_a_whole_checkpoint_and_ends_with_the_same_weights(tmp_path):
    campaign(tmp_path, kills=2)


if __name__ == "__main__":
    from tests.end_to_end.test_killed import campaign  # for the agent to import

    with tempfile.TemporaryDirectory() as directory:
        campaign(Path(directory), int(sys.argv[1]), print)
    print("Every restart had a whole checkpoint, and the final weights are the unbroken run's.")
