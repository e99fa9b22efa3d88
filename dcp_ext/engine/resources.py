"""How many threads and files, and how much memory, a rank may use."""

import os
import resource
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dcp_ext.tensors.buffers import BLOCK_SIZE, LARGE_BLOCK_SIZE, MiB

DEFAULT_MEMORY_LIMIT = 256 * MiB  # It grows with the threads, where those work on local files.
_SMALLEST_MEMORY_LIMIT = 16 * MiB
# Each call that gives up the interpreter lock makes all other threads wait, so tasks are large.
_LARGEST_TASK = 16 * MiB
_MOST_THREADS = 32  # by default
_FEW_THREADS = 4
_MOST_OPEN_FILES = 128
REMOTE_THREADS = 16  # they wait for the network, so cores do not bound them


@dataclass(frozen=True)
class Budget:
    """A rank's threads, and their memory.

    Half of `memory_limit` is the workers' scratch, and half is for data on its way.
    """

    threads: int
    task_size: int
    in_flight: int
    keeps_scratch: bool = True  # Otherwise a worker keeps a block's worth between tasks.

    @classmethod
    def of(
        cls, memory_limit: int | None, thread_count: int | None, ranks_on_host: int, *, remote: bool
    ) -> "Budget":
        """The budget of a load, from the user's options or else from the host's cores."""
        if not remote:
            return cls.for_threads(memory_limit, thread_count or fair_share(ranks_on_host))
        # A download's task is one request, and holds its bytes twice at most.
        limit, threads = memory_limit or DEFAULT_MEMORY_LIMIT, thread_count or REMOTE_THREADS
        share = limit // max(threads, REMOTE_THREADS)
        task_size = min(_LARGEST_TASK, max(1, share // 2 // BLOCK_SIZE - 1) * BLOCK_SIZE)
        threads = min(threads, limit // (2 * (task_size + BLOCK_SIZE)))
        return cls(threads, task_size, limit // 2 - threads * BLOCK_SIZE, keeps_scratch=False)

    @classmethod
    def for_threads(
        cls, memory_limit: int | None, threads: int, *, is_delta: bool = False
    ) -> "Budget":
        """The budget for local work. Under a small limit, tasks shrink and then threads go."""

        def needed(task_size: int) -> int:
            """By one thread. For a delta it also holds its task's base, and a block's changes."""
            block = min(task_size, LARGE_BLOCK_SIZE)
            return 2 * (2 * task_size + block) + is_delta * (2 * task_size + 8 * block)

        for_all = min(threads, _MOST_THREADS) * needed(_LARGEST_TASK)
        limit, task_size = memory_limit or max(DEFAULT_MEMORY_LIMIT, for_all), _LARGEST_TASK
        smallest = LARGE_BLOCK_SIZE if limit >= 32 * LARGE_BLOCK_SIZE else BLOCK_SIZE
        while task_size > smallest and threads * needed(task_size) > limit:
            task_size //= 2
        # Small tasks may meet large blocks, which outgrow the scratch and so must be fewer.
        in_flight = limit // (2 if task_size >= LARGE_BLOCK_SIZE else 8 if is_delta else 4)
        return cls(max(1, min(threads, limit // needed(task_size))), task_size, in_flight)

    def for_size(self, size: int) -> "Budget":
        """With smaller tasks, if `size` bytes would otherwise leave threads without any."""
        task_size = self.task_size
        share = size // (4 * self.threads)
        while self.keeps_scratch and task_size > max(share, LARGE_BLOCK_SIZE):
            task_size //= 2
        return replace(self, task_size=task_size)

    @property
    def has_few_threads(self) -> bool:
        """Whether shortcuts pay that save CPU time at the price of more calls.

        Few threads are short of CPU time, and many of the interpreter lock.
        """
        return self.threads <= _FEW_THREADS

    @property
    def largest_block(self) -> int:
        """The largest block that a save writes."""
        return min(self.task_size, LARGE_BLOCK_SIZE)

    @property
    def local_request(self) -> int:
        """How much a worker reads at a time from a local file, to check it while it is cached."""
        return self.largest_block // (2 if self.has_few_threads else 1)

    @property
    def write_size(self) -> int:
        """How much a worker writes at a time, for the same reason."""
        return self.largest_block if self.has_few_threads else self.task_size

    @property
    def messages(self) -> int:
        """How many messages a rank may hold for its peers. Downloads leave more room for them."""
        tasks = self.in_flight // self.task_size
        return tasks // 2 if self.keeps_scratch else tasks * 3 // 2

    @property
    def scratch_size(self) -> int:
        return self.task_size if self.keeps_scratch else BLOCK_SIZE


def check_limits(memory_limit: int | None, thread_count: int | None) -> None:
    if memory_limit is not None and (
        not isinstance(memory_limit, int) or memory_limit < _SMALLEST_MEMORY_LIMIT
    ):
        raise ValueError(
            f"memory_limit is a number of bytes, at least {_SMALLEST_MEMORY_LIMIT} (16 MiB), "
            f"not {memory_limit!r}"
        )
    if thread_count is not None and (not isinstance(thread_count, int) or thread_count < 1):
        raise ValueError(f"thread_count must be a positive integer, not {thread_count!r}")


def most_open_files() -> int:
    """How many files may be open at once. Most descriptors are left to the rest of the program."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return _MOST_OPEN_FILES
    return max(2, min(_MOST_OPEN_FILES, limit // 8))


def fair_share(ranks_on_host: int, *, spare: bool = False) -> int:
    """The smaller of this rank's affinity and its part of the host's, or the cgroup's, cores.

    With `spare`, half of them are left to the training loop, its data loader and its collectives.
    """
    cores = os.cpu_count() or 1
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    ranks = max(ranks_on_host, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    share = min(affinity, min(cores, _cgroup_cores() or cores) // ranks, _MOST_THREADS)
    # A second thread lets one task cross the bus while another is written.
    return max(share // (1 + spare), 2 if torch.accelerator.current_accelerator() else 1)


def _cgroup_cores(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The cgroup's quota in cores, if any. Version 2 writes none as "max", and version 1 as -1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(n) for file in files for n in (root / file).read_text().split())
            if quota > 0:
                return -(-quota // period)
    return None
