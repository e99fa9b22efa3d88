"""`dcp-ext doctor`, alone. `test_two_hosts.py` runs it under torchrun."""

import os
import resource
import signal
import time

import pytest
import torch.distributed as dist

from benchmarks.servers import reserve_port
from dcp_ext.tools.doctor import checks, ranks, round_trips
from tests.cli.support import run, run_json
from tests.clusters import mounts
from tests.ranks import run_ranks

TRIPS = ["plain", "compressed", "background", "resharded", "full state"]


@pytest.fixture(autouse=True)
def small_and_alone(monkeypatch):
    monkeypatch.setattr(checks, "_TIMED_SIZES", (1 << 20,))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def not_ok(result):
    found = result["checks"].items()
    return {name: check["status"] for name, check in found if check["status"] != "ok"}


def test_a_sound_directory_passes_and_is_left_as_it_was(tmp_path):
    (tmp_path / "mine").touch()
    result = run_json("doctor", tmp_path / "new/run")
    assert (result["healthy"], not_ok(result)) == (True, {})
    assert set(TRIPS) <= result["checks"].keys()
    assert result["checks"]["rates"]["figures"]["read_bytes_per_second"] > 0
    assert result["checks"]["rates"]["figures"]["direct_write_bytes_per_second"] > 0
    assert "bit for bit" in run("doctor", tmp_path).stdout
    assert os.listdir(tmp_path) == ["mine"]


def test_a_mount_without_renames_gets_the_url_to_use(tmp_path, monkeypatch):
    mounts.mountpoint_s3(monkeypatch)
    result = run_json("doctor", tmp_path, code=1)
    assert not_ok(result) == {"storage": "failed"} | dict.fromkeys([*TRIPS, "rates"], "skipped")
    assert "s3://BUCKET/" in result["checks"]["storage"]["detail"]
    assert not os.listdir(tmp_path)


def test_a_mount_that_cannot_rename_folders_is_fine(tmp_path, monkeypatch):
    mounts.gcsfuse(monkeypatch)
    result = run_json("doctor", tmp_path)
    assert (not_ok(result), result["checks"]["storage"]["figures"]["folder rename"]) == ({}, False)


def test_a_path_that_is_a_file_and_a_low_limit_come_with_advice(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    found = run_json("doctor", tmp_path / "file", code=1)["checks"]
    assert (found["directory"]["status"], found["descriptors"]["status"]) == ("failed", "warning")
    assert found["clean-up"]["status"] == "ok"
    assert "ulimit -n" in found["descriptors"]["advice"]
    assert all(check["advice"] for check in found.values() if check["status"] == "failed")


def test_wrong_values_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(round_trips, "load_full", lambda *_, **__: None)
    assert not_ok(run_json("doctor", tmp_path, code=1)) == {"full state": "failed"}


def test_a_check_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_TIME_FOR_CHECKS", 1)
    monkeypatch.setattr(checks, "_abilities", lambda _: time.sleep(3))
    found = run_json("doctor", tmp_path, code=1)["checks"]
    assert "did not finish" in found["storage"]["detail"]
    assert not os.listdir(tmp_path)


def test_sigterm_leaves_nothing_behind(tmp_path, monkeypatch):
    def interrupted(folder):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)
        folder.replace("written late", b"")

    monkeypatch.setattr(checks, "_abilities", interrupted)
    run("doctor", tmp_path, code=143)
    assert not os.listdir(tmp_path)


def one_rank_goes_silent(rank, path, port):
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_PORT=str(port))
    ranks._SLACK, checks._TIME_FOR_CHECKS = 1, 3
    if rank:
        checks.Doctor._storage = lambda _: os._exit(1)
    return run_json("doctor", path, code=1)["checks"]["ranks"]


@pytest.mark.slow
def test_a_rank_that_dies_is_a_finding(tmp_path):
    found, _ = run_ranks(2, one_rank_goes_silent, tmp_path, reserve_port(), may_die=True)
    assert (found["status"], found["detail"]) == ("failed", "Rank 1 has stopped answering.")
    assert not os.listdir(tmp_path)
