"""How many threads and files, and how much memory, a rank may use."""

import os
import resource
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dcp_ext.tensors.buffers import BLOCK_SIZE, MiB

DEFAULT_MEMORY_LIMIT = 256 * MiB
_SMALLEST_MEMORY_LIMIT = 16 * MiB
_LARGEST_TASK = 4 * BLOCK_SIZE
_LARGEST_REQUEST = 16 * BLOCK_SIZE
_MOST_OPEN_FILES = 128
REMOTE_THREADS = 16  # they wait for the network, so cores do not bound them


@dataclass(frozen=True)
class Budget:
    """Half of `memory_limit` is the workers' scratch, and half is for data on its way."""

    threads: int
    task_size: int
    in_flight: int
    keeps_scratch: bool = True  # Otherwise a worker keeps a block's worth between tasks.

    @classmethod
    def of(
        cls, memory_limit: int, thread_count: int | None, ranks_on_host: int, *, remote: bool
    ) -> "Budget":
        if remote:
            return cls._for_downloads(memory_limit, thread_count or REMOTE_THREADS)
        task_size = min(_LARGEST_TASK, max(1, memory_limit // 32 // BLOCK_SIZE) * BLOCK_SIZE)
        return cls._halved(memory_limit, thread_count or fair_share(ranks_on_host), task_size)

    @classmethod
    def for_uploads(cls, memory_limit: int, threads: int) -> "Budget":
        """Uploads gather their own parts, so tasks can be small and threads many."""
        return cls._halved(memory_limit, threads, BLOCK_SIZE)

    @classmethod
    def _halved(cls, memory_limit: int, threads: int, task_size: int) -> "Budget":
        affordable = memory_limit // 2 // (2 * task_size + BLOCK_SIZE)
        return cls(max(1, min(threads, affordable)), task_size, memory_limit // 2)

    @classmethod
    def _for_downloads(cls, memory_limit: int, threads: int) -> "Budget":
        """A task is a request, so it is large. It holds its bytes twice at most, and often not."""
        share = memory_limit // max(threads, REMOTE_THREADS)
        task_size = min(_LARGEST_REQUEST, max(1, share // 2 // BLOCK_SIZE - 1) * BLOCK_SIZE)
        threads = min(threads, memory_limit // (2 * (task_size + BLOCK_SIZE)))
        return cls(threads, task_size, memory_limit // 2 - threads * BLOCK_SIZE, False)

    def for_differences(self, memory_limit: int) -> "Budget":
        """A worker also holds its task's base, as stored and decoded, and a block's changes."""
        affordable = memory_limit // (6 * self.task_size + 10 * BLOCK_SIZE)
        return replace(self, threads=max(1, min(self.threads, affordable)))

    @property
    def messages(self) -> int:
        """How many a rank may hold for its peers. Downloads leave more room, and need it."""
        tasks = self.in_flight // self.task_size
        return tasks // 2 if self.keeps_scratch else tasks * 3 // 2

    @property
    def scratch_size(self) -> int:
        return self.task_size if self.keeps_scratch else BLOCK_SIZE


def check_limits(memory_limit: int, thread_count: int | None) -> None:
    if not isinstance(memory_limit, int) or memory_limit < _SMALLEST_MEMORY_LIMIT:
        raise ValueError(
            f"memory_limit is a number of bytes, at least {_SMALLEST_MEMORY_LIMIT} (16 MiB), "
            f"not {memory_limit!r}"
        )
    if thread_count is not None and (not isinstance(thread_count, int) or thread_count < 1):
        raise ValueError(f"thread_count must be a positive integer, not {thread_count!r}")


def most_open_files() -> int:
    """Leaves most of the process's descriptors to the rest of the program."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return _MOST_OPEN_FILES
    return max(2, min(_MOST_OPEN_FILES, limit // 8))


def fair_share(ranks_on_host: int, *, spare: bool = False) -> int:
    """The smaller of this rank's affinity and its part of the host's, or the cgroup's, cores.

    With `spare`, one of them is left to the training loop.
    """
    cores = os.cpu_count() or 1
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    ranks = max(ranks_on_host, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    share = min(affinity, min(cores, _cgroup_cores() or cores) // ranks)
    # A second thread lets one block cross the bus while another is written.
    return max(share - spare, 2 if torch.accelerator.current_accelerator() else 1)


def _cgroup_cores(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """None without a quota, which version 2 writes as "max" and version 1 as -1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(n) for file in files for n in (root / file).read_text().split())
            if quota > 0:
                return -(-quota // period)
    return None
