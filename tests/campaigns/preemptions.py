"""SIGTERM at seeded moments of a torchrun job: `python -m tests.campaigns.preemptions [COUNT]`.

The signal goes to one rank, or to torchrun, which passes it on to all of the job's processes. Each
job resumes the last one's run, and a final one compares its weights with those of an unbroken run.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

from dcp_ext import Checkpointer
from dcp_ext.distributed.store import wait_until
from tests.support import bits
from tests.training import Training


def train(folder, background_type):
    dist.init_process_group("gloo")
    rank, training = dist.get_rank(), Training("fsdp2", seed=0)
    options = {"keep_last": 1, "save_every": 7, "stop_on": [signal.SIGTERM]}
    with Checkpointer(folder / "run", background_type=background_type, **options) as checkpoints:
        step = checkpoints.restore(training.state) or 0
        while not (checkpoints.should_stop or (folder / "final").exists()):
            training.step()
            if checkpoints.should_save(step := step + 1):
                checkpoints.save(step, training.state, background=True)
            if not (link := folder / f"pid-{rank}").is_symlink():
                link.symlink_to(str(os.getpid()))
    if not checkpoints.should_stop:
        resumed, unbroken = bits(training.net.state_dict()), Training("fsdp2", seed=0)
        for _ in range(step):
            unbroken.step()
        assert bits(unbroken.net.state_dict()) == resumed
    (folder / f"stopped-{rank}").write_text(str(step))
    dist.destroy_process_group()


def run_job(folder, background_type, send_signal):
    """The step at which it has stopped."""
    for file in (*folder.glob("pid-*"), *folder.glob("stopped-*")):
        file.unlink()
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [
        "--local-addr=127.0.0.1",
        "-m",
        "tests.campaigns.preemptions",
        folder,
        background_type,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with open(folder / "log", "w") as log:
        launcher = subprocess.Popen(
            command, cwd=Path(__file__).parents[2], env=environment, stderr=log
        )
    try:
        send_signal(launcher)
        launcher.wait(200)
    finally:
        launcher.terminate()
    stops = [int(file.read_text()) for file in folder.glob("stopped-*")]
    assert stops == Checkpointer(folder / "run").steps() * 2 != [], (folder / "log").read_text()
    return stops[0]


def run(folder, seeds):
    def preempt(launcher):
        assert wait_until(lambda: len(list(folder.glob("pid-*"))) == 2, 200)
        time.sleep(rng.random() * (8 if seed % 8 == 7 else 1))  # The process takes long to start.
        os.kill(
            launcher.pid if seed % 2 else int(os.readlink(folder / f"pid-{rng.randrange(2)}")),
            signal.SIGTERM,
        )

    stops = []
    for seed in seeds:
        rng = random.Random(seed)
        stops.append(run_job(folder, "process" if seed // 2 % 2 else "thread", preempt))
    (folder / "final").touch()
    assert run_job(folder, "thread", id) == stops[-1]
    return stops


if __name__ == "__main__" and "RANK" in os.environ:
    train(Path(sys.argv[1]), sys.argv[2])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print("Saved and stopped at", run(Path(directory), range(int([*sys.argv, 20][1]))))
