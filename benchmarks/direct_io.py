"""A save to a disk through the page cache and past it: time, CPU time, and what stays cached."""

import argparse
import ctypes
import mmap
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from benchmarks import states
from benchmarks.measure import with_spread
from dcp_ext import CheckpointWriter, LocalitySavePlanner


def cached_bytes(directory: Path) -> int:
    pages = 0
    for file in directory.iterdir():
        with (
            open(file, "rb") as stream,
            mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as mapped,
        ):
            flags = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
            start = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
            if ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), flags.ctypes):
                raise OSError(f"mincore failed on {file}")
            pages += int((flags & 1).sum())
    return pages * mmap.PAGESIZE


def one_save(state: states.State, root: str, *, is_direct: bool) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory(dir=root) as path:
        writer = CheckpointWriter(path, direct_io=is_direct)
        started, busy = time.perf_counter(), time.process_time()
        dcp.save(state, storage_writer=writer, planner=LocalitySavePlanner(), no_dist=True)
        seconds = time.perf_counter() - started, time.process_time() - busy
        return *seconds, cached_bytes(Path(path)) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.direct_io", description=__doc__)
    parser.add_argument("--synthetic", type=float, default=1, metavar="GIB")
    parser.add_argument("--dir", default="/var/tmp", help="on a disk")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    state = dict(states.llama_shaped(arguments.synthetic, torch.device("cpu")))
    by_round = [
        [one_save(state, arguments.dir, is_direct=each) for each in (False, True)]
        for _ in range(arguments.repeats + 1)
    ]
    print(f"{'':9}", *(f"{each:>27}" for each in ("save s", "CPU s", "left in the cache MiB")))
    for name, measured in zip(("buffered", "direct"), zip(*by_round[1:], strict=True), strict=True):
        print(f"{name:9}", *(f"{with_spread(each):>27}" for each in zip(*measured, strict=True)))


if __name__ == "__main__":
    main()
