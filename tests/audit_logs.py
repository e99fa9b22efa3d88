"""Makes up audit logs, and runs `dcp-ext audit` on them."""

import json
from pathlib import Path

from typer.testing import CliRunner

from dcp_ext.cli.app import app

FROZEN = Path(__file__).parent / "fixtures" / "audit-v1"


def run_audit(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)])


def summary_of(*arguments):
    result = run_audit(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def findings_in(log):
    [operation] = summary_of(log)["operations"]
    return [finding["text"] for finding in operation["findings"]]


def start(**fields):
    return {
        "event": "start",
        "operation": "load",
        "checkpoint": "/run/step-1",
        "time": "2026-01-01T00:00:00.000+00:00",
        "user": "trainer",
        "host": "node",
        "pid": 1,
        "world_size": 2,
        "versions": {},
    } | fields


def read(writer, size, reason, **fields):
    """The records of a file from which one item was read."""
    shared = {"file": f"__{writer}_0.distcp", "writer_rank": writer, "stored_bytes": size}
    key = {"event": "key", "key": "w", "raw_bytes": size, "reason": reason}
    return [{"event": "file"} | shared | fields, key | shared | fields]


def end(outcome="loaded", phases=None, **fields):
    phases = phases or {"read": 1.0}
    timing = {"seconds": sum(phases.values()), "phases": phases}
    return {"event": "end", "outcome": outcome} | timing | fields


def write_log(directory, rank, records, operation_id="a"):
    shared = {"version": 1, "operation_id": operation_id, "rank": rank}
    directory.mkdir(exist_ok=True)
    with open(directory / f"{len(list(directory.iterdir())):04}.jsonl", "w") as file:
        file.writelines(json.dumps(shared | record) + "\n" for record in records)
    return directory
