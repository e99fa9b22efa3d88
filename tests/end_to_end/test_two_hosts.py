"""Real torchrun jobs on two hosts: network namespaces that this test makes and joins by a veth."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ADDRESSES = {"a": "10.213.0.1", "b": "10.213.0.2"}


@pytest.fixture
def namespaces():
    names = {host: f"dcp-ext-{os.getpid()}-{host}" for host in ADDRESSES}
    commands = [f"netns add {name}" for name in names.values()]
    commands.append(f"link add eth0 netns {names['a']} type veth peer name eth0 netns {names['b']}")
    for host, name in names.items():
        commands.append(f"-n {name} address add {ADDRESSES[host]}/30 dev eth0")
        commands += [f"-n {name} link set {device} up" for device in ("lo", "eth0")]
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    try:
        for command in commands:
            result = subprocess.run(["ip", *command.split()], capture_output=True, text=True)
            if result.returncode:
                pytest.skip(f"cannot make network namespaces: {result.stderr.strip()}")
        yield names
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def run_job(namespaces, root, order, action):
    """The ranks' load reports, with two ranks on each host and the hosts in `order`."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    launchers = []
    for number, host in enumerate(order):
        (root / host).mkdir(exist_ok=True)
        command = [
            *(
                "ip",
                "netns",
                "exec",
                namespaces[host],
                sys.executable,
                "-m",
                "torch.distributed.run",
            ),
            *("--nnodes=2", "--nproc-per-node=2", f"--node-rank={number}"),
            *(f"--master-addr={ADDRESSES[order[0]]}", f"--local-addr={ADDRESSES[host]}"),
            *("-m", "tests.end_to_end.two_hosts_job", action, str(root / "mirror")),
        ]
        launchers.append(subprocess.Popen(command, cwd=root / host, env=environment))
    try:
        assert [launcher.wait(timeout=240) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    files = [root / order[rank // 2] / f"rank-{rank}.json" for rank in range(4)]
    return [json.loads(file.read_text()) for file in files]


def test_same_placement_swapped_hosts_and_a_wiped_disk(namespaces, tmp_path):
    def which(reports, figure):
        return [report[figure] > 0 for report in reports]

    reports = run_job(namespaces, tmp_path, "ab", "save")
    on_b = sorted(os.listdir(tmp_path / "b/disk/step-1"))
    assert on_b == [".metadata", "__2_0.distcp", "__3_0.distcp"]
    assert which(reports, "foreign_bytes") == which(reports, "fallback_bytes") == [False] * 4

    reports = run_job(namespaces, tmp_path, "ba", "load")
    assert which(reports, "own_bytes") == which(reports, "fallback_bytes") == [False] * 4

    shutil.rmtree(tmp_path / "b/disk")
    reports = run_job(namespaces, tmp_path, "ab", "load")
    assert which(reports, "fallback_bytes") == [False, False, True, True]
