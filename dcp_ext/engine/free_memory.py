"""How much more memory this process can take before something refuses it, or kills it."""

import os
import resource
import shutil
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dcp_ext.engine.resources import DEFAULT_MEMORY_LIMIT

# For each version of cgroups: its mount, the files of its limit and its usage, and its page cache.
_VERSION_2 = "", "memory.max", "memory.current", ("active_file", "inactive_file")
_VERSION_1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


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
