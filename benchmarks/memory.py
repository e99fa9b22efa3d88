"""The extra memory that saving and loading one 1.5 GiB tensor takes, each case in a new process."""

import multiprocessing
import tempfile
import warnings
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.measure import measure
from dcp_ext import CheckpointReader, CheckpointWriter

CASES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "zstd": {"compression": "zstd"},
    "zstd, thread_count=16, strided": {"compression": "zstd", "threads": 16, "strided": True},
}


def extra_memory(compression: Any = None, threads: int | None = None, strided: bool = False) -> int:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    tensor = torch.empty(96, 2, 1 << 22, dtype=torch.bfloat16)
    tensor.copy_(torch.randn(1 << 22) * 0.02)
    state = {"tensor": tensor.transpose(0, 1) if strided else tensor}

    def save_and_load() -> None:
        with tempfile.TemporaryDirectory() as path:
            writer = CheckpointWriter(path, compression=compression, thread_count=threads)
            dcp.save(state, storage_writer=writer)
            dcp.load(state, storage_reader=CheckpointReader(path, thread_count=threads))

    return measure(save_and_load)[0].extra_memory


if __name__ == "__main__":
    for name, options in CASES.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"{name}: {pool.apply(extra_memory, kwds=options) / (1 << 20):.0f} MiB")
