"""The calls that each further MiB of large bf16 tensors costs, on the host and for a device.

On many cores, threads queue for the interpreter lock. Calls stand for that without such a machine.
"""

import argparse
import functools
import sys
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType

import torch
import torch.distributed.checkpoint as dcp

from benchmarks import stand_in
from dcp_ext import CheckpointReader, CheckpointWriter, LocalityLoadPlanner, LocalitySavePlanner
from dcp_ext.tensors.buffers import MiB

_COLUMNS = 4096


def count_calls(action: Callable[[], object]) -> int:
    """Python's and C's, on this thread and on all that it starts.

    A call of the stand-in counts as one, whatever it does inside.
    """
    counts, inside = Counter[int](), dict[int, FrameType]()

    def note(frame: FrameType, event: str, _: object) -> None:
        if (thread := threading.get_ident()) in inside:
            if event == "return" and frame is inside[thread]:
                del inside[thread]
        elif event in ("call", "c_call"):
            counts[thread] += 1
            if frame.f_code.co_filename == stand_in.__file__:
                inside[thread] = frame

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return counts.total()


def counts_for(
    state: dict[str, torch.Tensor], parent: str | None, compression: str | None, on_device: bool
) -> list[tuple[int, int, int]]:
    """The calls, copies and waits of a save, and those of a load."""
    targets = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    with tempfile.TemporaryDirectory(dir=parent) as path:
        writer = CheckpointWriter(path, compression="zstd" if compression else None)
        save = functools.partial(dcp.save, storage_writer=writer, planner=LocalitySavePlanner())
        reader, planner = CheckpointReader(path), LocalityLoadPlanner()
        load = functools.partial(dcp.load, storage_reader=reader, planner=planner)
        counts = []
        for action, tensors in ((save, state), (load, targets)):
            with stand_in.stand_in_device(is_late=False) if on_device else nullcontext() as stream:
                calls = count_calls(functools.partial(action, tensors, no_dist=True))
            counts.append((calls, stream.copies, stream.waits) if stream else (calls, 0, 0))
    if not all(map(torch.equal, state.values(), targets.values())):
        raise SystemExit("The load gave wrong values.")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--tensors", type=int, default=8)
    parser.add_argument("--mib", type=int, nargs=2, default=[32, 96], help="of each tensor")
    parser.add_argument("--dir", help="where to write; by default, the temporary directory")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    small, large = (
        {str(n): (torch.randn(rows, _COLUMNS) * 0.02).bfloat16() for n in range(arguments.tensors)}
        for rows in (mib * MiB // 2 // _COLUMNS for mib in arguments.mib)
    )
    further = arguments.tensors * (arguments.mib[1] - arguments.mib[0])
    print(f"{'For each further MiB':24}", *(f"{each:>7}" for each in ("calls", "copies", "waits")))
    for place in ("host", "device"):
        for compression in (None, "zstd"):
            _, few, many = (  # The first round fills caches.
                counts_for(state, arguments.dir, compression, place == "device")
                for state in (small, small, large)
            )
            for action, before, after in zip(("save", "load"), few, many, strict=True):
                rates = ((b - a) / further for a, b in zip(before, after, strict=True))
                label = ", ".join(filter(None, (place, action, compression)))
                print(f"{label:24}", *(f"{rate:7.2f}" for rate in rates))


if __name__ == "__main__":
    main()
