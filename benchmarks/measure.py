"""Time and memory of one collective step, on the worst rank."""

import argparse
import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Cost:
    seconds: float
    extra_memory: int


@contextmanager
def job() -> Iterator[tuple[int, int]]:
    """This process's rank and the world size, under torchrun or alone."""
    if "RANK" not in os.environ:
        yield 0, 1
        return
    dist.init_process_group("gloo")
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def device_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """The options that the benchmarks of one device have in common."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dir", default="/dev/shm")
    parser.add_argument("--repeats", type=int, default=3, help="rounds after the warm-up")
    return parser


def use_device(device: torch.device) -> torch.device:
    """Makes `device` the current one, and returns it with its index: by default, this rank's."""
    if device.type == "cpu":
        return device
    index = device.index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def chosen(names: Sequence[str], only: Sequence[str] | None) -> list[str]:
    """The rows that `--only` leaves."""
    if unknown := set(only or ()).difference(names):
        raise SystemExit(f"--only: there is no row {sorted(unknown)}; there are {list(names)}")
    return [name for name in names if name in (only or names)]


def from_all_ranks(value: T) -> list[T]:
    """Also serves as a barrier."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def measure(step: Callable[[], T]) -> tuple[Cost, T]:
    gc.collect()
    # Otherwise a step could reuse, unseen, what an earlier one freed.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
    before = _memory("VmRSS")
    _wait_for_device()
    from_all_ranks(None)
    started = time.perf_counter()
    result = step()
    _wait_for_device()
    costs = from_all_ranks((time.perf_counter() - started, _memory("VmHWM") - before))
    return Cost(*map(max, zip(*costs, strict=True))), result


def _wait_for_device() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def after_warm_up(rounds: Sequence[T], count: int = 1) -> Sequence[T]:
    """The rounds after the first `count`. With `--repeats 0` there are none, so it is the last."""
    return rounds[count:] or rounds[-1:]


def evict(directory: Path) -> None:
    """Drops files, which must have been synced, from the page cache."""
    for file in filter(Path.is_file, directory.rglob("*")):
        with open(file, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def size_of(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.iterdir())


def _memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def with_spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, and the lowest and the highest."""
    low, median, high = min(values), statistics.median(values), max(values)
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"
