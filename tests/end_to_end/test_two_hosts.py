"""Real torchrun jobs on two hosts: network namespaces that this test makes and joins."""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess

import pytest

from tests.ranks import fork, redirect
from tests.torchrun import run_agent

CLONE_NEWUTS = 0x04000000  # gives a process a host name of its own
ADDRESSES = {"a": "10.213.0.1", "b": "10.213.0.2"}


@contextlib.contextmanager
def network(addresses):
    """Each host's namespace. The bridge has one of its own."""
    names = {host: f"dcp-ext-{os.getpid()}-{host}" for host in ("switch", *addresses)}
    commands, switch = [f"netns add {name}" for name in names.values()], names["switch"]
    commands.append(f"-n {switch} link add bridge0 up type bridge")
    for host, address in addresses.items():
        name = names[host]
        commands.append(f"link add eth0 netns {name} type veth peer name to-{host} netns {switch}")
        commands.append(f"-n {switch} link set to-{host} master bridge0 up")
        commands.append(f"-n {name} address add {address}/29 dev eth0")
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


@pytest.fixture
def namespaces():
    with network(ADDRESSES) as names:
        yield names


def join_network(name):
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def launch(namespace, folder, output, interface, *arguments):
    join_network(namespace)
    assert ctypes.CDLL(None).unshare(CLONE_NEWUTS) == 0
    socket.sethostname("localhost")
    os.chdir(folder)
    redirect(stdout=output)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    run_agent(*arguments)


def torchrun(namespaces, root, order, *arguments, interface="eth0"):
    """With two ranks on each host, and the hosts in `order`. Their names resolve to loopback."""
    launchers, outputs = [], [root / f"output of {host}" for host in order]
    for number, (host, output) in enumerate(zip(order, outputs, strict=True)):
        (root / host).mkdir(exist_ok=True)
        output.write_text("")
        command = [
            *("--nnodes=2", "--nproc-per-node=2", f"--node-rank={number}"),
            *(f"--master-addr={ADDRESSES[order[0]]}", f"--local-addr={ADDRESSES[host]}"),
            *("-m", *arguments),
        ]
        launchers.append(fork(launch, namespaces[host], root / host, output, interface, *command))
    try:
        for launcher in launchers:
            launcher.join(240)
    finally:
        for launcher in launchers:
            launcher.terminate()
    return [launcher.exitcode for launcher in launchers], outputs[0].read_text()


def run_job(namespaces, root, order, action):
    """What each rank reports."""
    arguments = "tests.end_to_end.two_hosts_job", action, root / "mirror"
    assert torchrun(namespaces, root, order, *arguments)[0] == [0, 0]
    files = [root / order[rank // 2] / f"rank-{rank}.json" for rank in range(4)]
    return [json.loads(file.read_text()) for file in files]


def test_a_restore_goes_on_where_gloo_cannot_connect(namespaces, tmp_path):
    [message], *others = run_job(namespaces, tmp_path, "ab", "restore without gloo")
    assert "GLOO_SOCKET_IFNAME" in message
    assert others == [[]] * 3


def test_the_doctor_finds_the_unreachable_name_and_the_separate_disks(namespaces, tmp_path):
    def examine(interface):
        doctor = "dcp_ext", "doctor", "disk", "--json"
        codes, output = torchrun(namespaces, tmp_path, "ab", *doctor, interface=interface)
        assert os.listdir(tmp_path / "a") == os.listdir(tmp_path / "b") == []
        return codes, json.loads(output)["checks"]

    codes, checks = examine(None)
    assert (codes, checks["gloo"]["status"], checks["plain"]["status"]) == (
        [1, 1],
        "failed",
        "skipped",
    )
    assert "GLOO_SOCKET_IFNAME" in checks["gloo"]["detail"]
    assert "resolves to 127.0.0.1" in checks["gloo"]["advice"]
    assert "eth0 (10.213.0.2)" in checks["gloo"]["advice"]

    codes, checks = examine("eth0")
    assert checks.pop("directory")["figures"] == {"sharing": [[0, 1], [2, 3]]}
    assert (codes, {check["status"] for check in checks.values()}) == ([0, 0], {"ok"})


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
