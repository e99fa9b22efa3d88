"""torchrun restarts a job on the Store that the last attempt has left its keys in."""

import os
import subprocess
import sys
from pathlib import Path

from dcp_ext import Checkpointer


def test_a_job_is_killed_and_resumes_ten_times_on_one_store(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=10"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run(
        [*command, "-m", "tests.end_to_end.restarted_job", tmp_path],
        capture_output=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr
    for rank in (0, 1):
        lines = (tmp_path / f"rank-{rank}").read_text().splitlines()
        assert lines == [f"{attempt + 1} {attempt}" for attempt in range(11)]
    assert Checkpointer(tmp_path / "run").steps() == [12]
