"""Saves to and loads from a real S3 server on loopback, and counts at a proxy. Needs `weed`."""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import remote_rank as rank
from benchmarks.measure import with_spread
from benchmarks.proxy import Proxy, Request, at_random
from benchmarks.servers import BUCKET, Server, reserve_port, s3_client, seaweedfs
from benchmarks.states import DEFAULT_MODEL

T = TypeVar("T")

MB = 1e6
DELAY, RATE, FAILING_SHARE = 0.03, 20 * MB, 0.1
_SMALL_TENSOR = "model.layers.1.input_layernorm.weight"


class Job:
    """Ranks in processes of their own, so that none shares an interpreter with the proxy."""

    def __init__(self, size: int, model: str, *, shard: bool = True) -> None:
        port, context = reserve_port(), multiprocessing.get_context("spawn")
        self._ranks = [ProcessPoolExecutor(1, context) for _ in range(size)]
        started = [
            pool.submit(rank.start, number, size, port, model, shard)
            for number, pool in enumerate(self._ranks)
        ]
        self.needed = sum(each.result() for each in started) // (1 if shard else size)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self._ranks:
            pool.shutdown()

    def run(self, step: Callable[..., T], *arguments: Any) -> list[T]:
        return [each.result() for each in [pool.submit(step, *arguments) for pool in self._ranks]]


@dataclass(frozen=True)
class Bench:
    arguments: argparse.Namespace
    server: Server
    proxy: Proxy
    job: Job

    def traffic(self) -> None:
        job, proxy, port = self.job, self.proxy, self.proxy.server_port
        for who in ("ours", "stock"):
            job.run(rank.save, who, who, self.server.port)

        def count(label: str, needed: int) -> None:
            gets = [each for each in proxy.take() if each.method == "GET"]
            size = sum(each.received for each in gets)
            print(f"{label:52} {size:>13,} bytes {size / needed:10.3f}x {len(gets):5} GETs")

        proxy.take()
        pairs = [("ours", "ours"), ("stock", "ours"), ("stock", "stock")]
        with Job(4, self.arguments.model, shard=self.arguments.layout == "fsdp") as larger:
            for writer, reader in pairs:
                label = f"{writer} writer, {reader} reader"
                for size, loaders in [(2, job), (4, larger)]:
                    loaders.run(rank.load, reader, writer, port)
                    count(f"{label}, 2 to {size} ranks", loaders.needed)
                needed, _ = job.run(rank.load_one, reader, writer, port, _SMALL_TENSOR)
                count(f"{label}, one tensor of {needed} bytes", needed)

    def speed(self) -> None:
        contenders = ["stock", "stock, 8 threads", "ours", "ours, zstd"]
        self.proxy.delay, self.proxy.rate = DELAY, RATE
        self.job.run(rank.save, "ours", "warm-up", self.server.port)
        for route, port in [("proxy", self.proxy.server_port), ("direct", self.server.port)]:
            runs: dict[tuple[str, str], list[rank.Outcome]] = {}
            for _ in range(self.arguments.repeats):
                for who in contenders:
                    runs.setdefault((who, "save"), []).append(
                        self.job.run(rank.save, who, who, port)[0]
                    )
                    if who != "stock, 8 threads":  # Its reader is stock's.
                        runs.setdefault((who, "load"), []).append(
                            self.job.run(rank.load, who, who, port)[0]
                        )
            seconds = {
                key: statistics.median(run.cost.seconds for run in runs[key]) for key in runs
            }
            for (who, step), taken in sorted(seconds.items(), key=lambda each: each[0][1]):
                memory = max(run.cost.extra_memory for run in runs[who, step]) / (1 << 20)
                spread = with_spread([run.cost.seconds for run in runs[who, step]])
                print(
                    f"{route:7}{step} {who:17}{spread:>21} s {self.job.needed / MB / taken:6.0f} "
                    f"MB/s {seconds['stock', step] / taken:6.1f}x stock {memory:5.0f} MiB extra",
                    flush=True,
                )
        self.proxy.delay, self.proxy.rate = 0, float("inf")

    def faults(self) -> None:
        """A step raises unless it succeeds with the right values."""
        proxy, retries = self.proxy, 0
        proxy.take()
        for seed in range(self.arguments.seeds):
            proxy.fault = at_random(FAILING_SHARE, seed)
            self.job.run(rank.alter)
            for step in (rank.save, rank.load):
                who = "ours, zstd" if seed % 2 else "ours"
                retries += sum(
                    each.retries for each in self.job.run(step, who, "faults", proxy.server_port)
                )
        proxy.fault, requests = lambda _: None, proxy.take()
        left = s3_client(self.server.port).list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
        print(
            f"{self.arguments.seeds} overwrites and loads had the right values. Of {len(requests)} "
            f"requests, {sum(each.fault is not None for each in requests)} got a fault; "
            f"{retries} retries were reported, and {len(left)} uploads were left open."
        )

    def outage(self) -> None:
        self.job.run(rank.save, "ours", "outage", self.server.port)
        stopped: list[float] = []

        def stop_midway(request: Request) -> None:
            if "partNumber=8" in request.path and not stopped:
                self.server.stop()
                stopped.append(time.monotonic())

        self.proxy.fault = stop_midway
        errors = self.job.run(rank.fail_to_overwrite, "outage", self.proxy.server_port)
        print(f"{time.monotonic() - stopped[0]:.0f} s after the server was killed:")
        for number, error in enumerate(errors):
            print(f"  rank {number}: {error}")
        self.server.start()
        self.job.run(rank.load, "ours", "outage", self.server.port)
        print("With the server back, the old checkpoint loaded with the right values.")


def main() -> None:
    parts = ["traffic", "speed", "faults", "outage"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a causal language model")
    parser.add_argument("--layout", choices=["fsdp", "ddp"], default="fsdp")
    parser.add_argument("--repeats", type=int, default=3, help="of each timed step")
    parser.add_argument("--seeds", type=int, default=20, help="saves and loads under faults")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not shutil.which("weed"):
        parser.error("weed is not on the PATH: install seaweedfs from conda-forge")
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "OMP_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryDirectory() as home,
        seaweedfs(Path(home)) as server,
        Proxy(server.port) as proxy,
        Job(2, arguments.model, shard=arguments.layout == "fsdp") as job,
    ):
        print(f"{arguments.model}, {job.needed / MB:.0f} MB, {arguments.layout} on 2 ranks")
        for part in filter(arguments.only.__contains__, parts):
            getattr(Bench(arguments, server, proxy, job), part)()


if __name__ == "__main__":
    main()
