"""The manual's preemption recipe, as it is printed, under two torchrun agents."""

import contextlib
import os
import re
import signal
import subprocess
import sys

from benchmarks.servers import reserve_port
from dcp_ext import Checkpointer
from dcp_ext.distributed.store import wait_until
from tests.end_to_end.test_docs import PROJECT, file_name, runnable_blocks

DEADLINE = 200


@contextlib.contextmanager
def two_agents(folder, last_step):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = str(PROJECT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={reserve_port()}"]
    command += ["--local-addr=127.0.0.1"]
    agents = []
    try:
        for node in range(2):
            with open(folder / f"log {node}", "w") as log:
                arguments = [*command, f"--node-rank={node}", "train.py", str(last_step)]
                agents.append(subprocess.Popen(arguments, cwd=folder, env=environment, stderr=log))
        yield agents
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait(DEADLINE)


def test_a_signal_to_one_node_saves_and_fails_the_job_and_the_next_one_ends(tmp_path):
    blocks = runnable_blocks("docs/recipes-preemption.md")
    [recipe] = [code for _, code, _ in blocks if file_name(code) == "train.py"]
    (tmp_path / "train.py").write_text(recipe)
    run = Checkpointer(root := tmp_path / "runs/preemptible")

    with two_agents(tmp_path, 10**9) as agents:
        assert wait_until(lambda: any(root.glob("*/.metadata")), DEADLINE)
        agents[1].send_signal(signal.SIGTERM)
        assert all(agent.wait(DEADLINE) for agent in agents)
    logs = [(tmp_path / f"log {node}").read_text() for node in range(2)]
    stopped_at = run.steps()[-1]
    assert [re.findall(r"^Stopped at step (\d+)", log, re.M) for log in logs] == [
        [str(stopped_at)]
    ] * 2, logs

    with two_agents(tmp_path, stopped_at + 3) as agents:
        assert [agent.wait(DEADLINE) for agent in agents] == [0, 0]
    assert run.steps()[-1] == stopped_at + 3
