"""The time and memory that `dcp-ext audit --html` takes as a simulated log grows.

Run it with `python -m benchmarks.audit_log`. The peer only parses each line with `json`.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from dcp_ext.audit.records import AUDIT_VERSION, End, File, Key, Record, Start

# Ranks, keys for each, operations, and whether each rank reads from nearly every other.
CASES = [
    (1, 1, 1, False),
    (256, 1000, 1, False),
    (512, 1000, 1, False),
    (1024, 1000, 1, False),
    (1024, 2000, 1, False),
    (1024, 1000, 1, True),
    (1024, 10, 10, False),
    (1024, 10, 40, False),
]

_PEER = """
import json, pathlib, sys
for file in pathlib.Path(sys.argv[1]).iterdir():
    for line in file.open("rb"):
        json.loads(line)
"""


def simulate_load(
    directory: Path, ranks: int, keys: int, *, number: int = 0, all_to_all: bool = False
) -> None:
    """Logs a load in which the last rank but two is slow and takes a tenth from rank 0's file."""
    directory.mkdir(exist_ok=True)
    for rank in range(ranks):
        shared = {"version": AUDIT_VERSION, "operation_id": f"{number:08x}" * 4, "rank": rank}
        records = _records(rank, ranks, keys, number, all_to_all)
        lines = (json.dumps(shared | msgspec.to_builtins(record)) + "\n" for record in records)
        (directory / f"{number:06}-load-rank{rank}.jsonl").write_text("".join(lines))


def _records(rank: int, ranks: int, keys: int, number: int, all_to_all: bool) -> Iterator[Record]:
    is_odd_one, jitter = rank == ranks - 3, random.Random(rank).uniform
    yield Start(
        operation="load",
        checkpoint=f"s3://runs/checkpoint-{number}",
        time=f"2026-01-01T{number // 60:02}:{number % 60:02}:00.000+00:00",
        user="trainer",
        host=f"node-{rank // 8}",
        pid=rank,
        world_size=ranks,
        versions={},
    )
    fetched: Counter[int] = Counter()
    for key in range(keys):
        writer = (rank + key) % ranks if all_to_all else 0 if is_odd_one and key % 10 == 0 else rank
        name, size = [("weight", 1_340_000), ("exp_avg", 1_680_000)][key % 2]
        fetched[writer] += size
        yield Key(
            key=f"net.layers.{key // 2}.{name}",
            file=f"__{writer}_0.distcp",
            writer_rank=writer,
            raw_bytes=2_000_000,
            stored_bytes=size,
            reason="own file" if writer == rank else "no own copy",
        )
    for writer, size in fetched.items():
        yield File(file=f"__{writer}_0.distcp", writer_rank=writer, stored_bytes=size, requests=1)
    phases = {"metadata": jitter(0.4, 0.6), "plan": jitter(1, 1.2), "check": jitter(0.1, 0.3)}
    phases["read"] = 9.0 if is_odd_one else jitter(3, 4)
    yield End(outcome="loaded", seconds=sum(phases.values()), phases=phases)


def _cost(*arguments: str) -> tuple[float, float]:
    """The seconds and the peak MiB of a new Python process."""
    started = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, *arguments], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{arguments} exited with {process.returncode}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    print("| Ranks x keys x loads | Log | Time | Against `json` | Peak memory | Page |")
    print("|---|---|---|---|---|---|")
    for ranks, keys, operations, all_to_all in CASES:
        with tempfile.TemporaryDirectory() as directory:
            log, page = Path(directory, "log"), Path(directory, "report.html")
            for number in range(operations):
                simulate_load(log, ranks, keys, number=number, all_to_all=all_to_all)
            seconds, memory = _cost("-m", "dcp_ext", "audit", str(log), "--html", str(page))
            peer_seconds, _ = _cost("-c", _PEER, str(log))
            size = sum(file.stat().st_size for file in log.iterdir())
            print(
                f"| {ranks} x {keys} x {operations}{', all to all' * all_to_all} "
                f"| {size / 1e6:.0f} MB | {seconds:.2f} s | {seconds / peer_seconds:.2f}x "
                f"| {memory:.0f} MiB | {page.stat().st_size / 1e3:.0f} kB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
