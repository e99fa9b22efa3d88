import gc
import getpass
import json
import logging
import os
import socket
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

from dcp_ext import (
    CheckpointNotFoundError,
    CheckpointReader,
    CorruptCheckpointError,
    StateMismatchError,
)
from tests.ranks import run_ranks
from tests.support import (
    MiB,
    blank,
    bytes_read,
    fails_with,
    flip_bit,
    load,
    our_warnings,
    sample_state,
    save,
    weights,
)


def logs_in(directory):
    """Each log's records, by rank."""
    logs = [list(map(json.loads, file.read_text().splitlines())) for file in directory.iterdir()]
    return sorted(logs, key=lambda log: log[0]["rank"])


def events(log, kind):
    return [record for record in log if record["event"] == kind]


def audited(rank, root):
    state = {"large": weights(MiB), "step": torch.tensor(1)}
    save(state, root / "checkpoint", audit=root / "saves", compression="zstd")
    with bytes_read() as counts:
        report = load(blank(state), root / "checkpoint", audit=root / "loads")
    return report, counts


def test_the_log_agrees_with_the_filesystem(tmp_path):
    results = run_ranks(2, audited, tmp_path)
    saves, loads = logs_in(tmp_path / "saves"), logs_in(tmp_path / "loads")
    assert [log[-1]["outcome"] for log in saves + loads] == [
        "committed",
        "written",
        "loaded",
        "loaded",
    ]
    for logs in (saves, loads):
        assert len({(r["version"], r["operation_id"]) for log in logs for r in log}) == 1
    for rank, (report, counts) in enumerate(results):
        name = f"__{rank}_0.distcp"
        [written], [read] = events(saves[rank], "file"), events(loads[rank], "file")
        assert written["stored_bytes"] == (tmp_path / "checkpoint" / name).stat().st_size
        assert (read["file"], read["stored_bytes"], read["requests"]) == (
            name,
            sum(counts),
            len(counts),
        )
        assert (report.own_bytes, report.requests, report.files) == (
            sum(counts),
            len(counts),
            (name,),
        )
        keys = events(loads[rank], "key")
        assert {(key["key"], key["writer_rank"], key["reason"]) for key in keys} == {
            ("step", rank, "own file"),
            ("large", rank, "own file"),
            ("large", 1 - rank, "from peer"),
        }
        assert sum(key["raw_bytes"] for key in keys) == report.raw_bytes == 4 * MiB + 8
        start = loads[rank][0]
        assert (start["user"], start["host"]) == (getpass.getuser(), socket.gethostname())
        assert (start["world_size"], start["versions"]["torch"]) == (2, torch.__version__)
        assert list(loads[rank][-1]["phases"]) == ["metadata", "plan", "check", "exchange", "read"]


@pytest.mark.parametrize(
    "kind", [CheckpointNotFoundError, StateMismatchError, CorruptCheckpointError]
)
def test_failures_are_logged_with_their_cause(tmp_path, kind):
    path = tmp_path / "checkpoint"
    if kind is not CheckpointNotFoundError:
        save({"w": weights(1000)}, path)
        flip_bit(path / "__0_0.distcp", 1000)
    with fails_with(kind):
        load(
            {"w": torch.zeros(7 if kind is StateMismatchError else 1000)},
            path,
            audit=tmp_path / "log",
        )
    [log] = logs_in(tmp_path / "log")
    assert (log[-1]["outcome"], log[-1]["error"].split(":")[0]) == ("failed", kind.__name__)


def test_a_failure_in_stocks_planner_is_logged_as_abandoned(tmp_path):
    save({}, tmp_path / "checkpoint")
    reader = CheckpointReader(tmp_path / "checkpoint", audit=tmp_path / "log")
    with fails_with(RuntimeError, "Missing key"):
        dcp.load({"w": 1}, storage_reader=reader)
    dcp.load({}, storage_reader=reader)
    del reader
    gc.collect()
    assert sorted(log[-1]["outcome"] for log in logs_in(tmp_path / "log")) == [
        "abandoned",
        "loaded",
    ]


def test_a_log_that_cannot_be_written_warns_and_never_fails_the_save(tmp_path):
    (tmp_path / "file").touch()
    with our_warnings() as messages:
        report = save(sample_state(), tmp_path / "checkpoint", audit=tmp_path / "file" / "log")
    assert (report.outcome, len(messages)) == ("committed", 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The audit log")
        assert save({}, tmp_path / "checkpoint", audit=tmp_path / "file").outcome == "committed"


def test_a_load_never_writes_into_the_checkpoint(tmp_path):
    save(sample_state(), tmp_path)
    before = os.listdir(tmp_path)
    with our_warnings() as messages:
        load(sample_state(), tmp_path, audit=tmp_path / "logs")
    assert os.listdir(tmp_path) == before
    assert "inside the checkpoint" in messages[0]


def test_the_logger_gets_the_same_records_and_keys_stay_text(tmp_path, caplog):
    with caplog.at_level(logging.DEBUG, "dcp_ext"):
        save({"\x1b[2J\nkey": 1}, tmp_path / "checkpoint", audit=tmp_path / "log")
    ours = [record for record in caplog.records if record.name == "dcp_ext"]
    assert [[record.audit for record in ours]] == logs_in(tmp_path / "log")
    assert (
        "\x1b[2J" not in "".join(caplog.messages) + next((tmp_path / "log").iterdir()).read_text()
    )


def with_progress(rank, path):
    with open(path / str(rank), "w") as sys.stderr:
        save(sample_state(), path / "checkpoint", progress=True)
        load(sample_state(), path / "checkpoint", progress=True)
    return (path / str(rank)).read_text()


def test_progress_shows_on_rank_0_alone(tmp_path):
    first, second = run_ranks(2, with_progress, tmp_path)
    assert ([line.split()[0] for line in first.splitlines()], second) == (["Saving", "Loading"], "")


def test_importing_the_package_does_not_import_torch():
    code = "import sys, dcp_ext, dcp_ext.audit.records; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
