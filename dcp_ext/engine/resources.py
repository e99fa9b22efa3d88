"""How many threads and files, and how much memory, a rank may use, and how much is still free."""

import os
import resource
import shutil
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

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

# For each version of cgroups: its mount, the files of its limit and its usage, and its page cache.
_VERSION_2 = "", "memory.max", "memory.current", ("active_file", "inactive_file")
_VERSION_1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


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


class MemoryPool(NamedTuple):
    """Memory that a process draws on. Processes that share it give the same `identity`."""

    identity: tuple[object, ...]
    name: str
    free: int


def memory_pools(*, with_shared: bool = False, root: Path = Path("/")) -> list[MemoryPool]:
    """The host's memory, that of each cgroup above this process, and its address space.

    Some of each is held back, for training and for the buffers of a save.
    """
    host, pools = socket.gethostname(), list[MemoryPool]()
    with suppress(OSError):  # Only Linux tells.
        kernel = (root / "proc/sys/kernel/random/boot_id").read_text()  # also across containers
        for identity, name, free in _limits(root):
            held_back = max(free // 10, min(free // 2, DEFAULT_MEMORY_LIMIT))
            pools.append(MemoryPool((kernel, identity), f"{name} on {host}", free - held_back))
        if with_shared:
            identity, free = os.stat("/dev/shm").st_dev, shutil.disk_usage("/dev/shm").free
            pools.append(MemoryPool((kernel, "shm", identity), f"/dev/shm on {host}", free))
    return pools


def shortage(requests: Sequence[tuple[int, list[MemoryPool]]]) -> str | None:
    """Describes a pool that is too small, given each rank's bytes and its pools."""
    needed = Counter[object]()
    for size, pools in requests:
        needed.update({pool.identity: size for pool in pools})
    for pool in (pool for size, pools in requests if size for pool in pools):
        if needed[pool.identity] > pool.free:
            return (
                f"they need {needed[pool.identity]:,} bytes of {pool.name}, which can spare "
                f"{max(pool.free, 0):,}"
            )
    return None


def _limits(root: Path) -> Iterator[tuple[object, str, int]]:
    with suppress(KeyError):
        yield "host", "the memory", 1024 * _numbers(root / "proc/meminfo")["MemAvailable"]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        used = 1024 * _numbers(root / "proc/self/status")["VmSize"]
        yield os.urandom(8), "the address space under `ulimit -v`", limit - used
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache = _VERSION_1 if controllers else _VERSION_2
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
            # A container sees only some of these, and without a limit the file says "max".
            with suppress(OSError, ValueError):
                limit, used = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                cached = sum(_numbers(folder / "memory.stat").get(name, 0) for name in cache)
                yield folder.stat().st_ino, f"the cgroup {str(group)!r}", limit - used + cached


def _numbers(file: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in file.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if row[1:] and row[1].isdigit()}
