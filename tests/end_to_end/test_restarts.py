"""torchrun restarts a job on the Store that the last attempt has left its keys in."""

import os

from dcp_ext import Checkpointer
from tests.ranks import fork
from tests.torchrun import run_agent


def launch(root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = ["--standalone", "--max-restarts=10", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run_agent(*options, "-m", "tests.end_to_end.restarted_job", root)


def test_a_job_is_killed_and_resumes_ten_times_on_one_store(tmp_path):
    launcher = fork(launch, tmp_path)
    launcher.join(400)
    launcher.terminate()
    assert launcher.exitcode == 0
    for rank in (0, 1):
        lines = (tmp_path / f"rank-{rank}").read_text().splitlines()
        assert lines == [f"{attempt + 1} {attempt}" for attempt in range(11)]
    assert Checkpointer(tmp_path / "run").steps() == [12]
