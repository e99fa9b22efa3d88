"""Where this process stands in its job."""

import os
import socket

import torch.distributed as dist

from dcp_ext.compat.internals import all_groups, chosen_timeout

_DEFAULT_TIMEOUT = 30 * 60.0
NO_STORE = "a job on the MPI backend has no Store for its ranks to meet in"
LONGEST_WAIT = 20 * 24 * 3600.0  # gloo and the Store count milliseconds in 32 bits


def job_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def job_rank() -> int:
    return dist.get_rank() if job_size() > 1 else 0


def has_store() -> bool:
    """MPI needs none, so torch makes a dummy on which every call fails."""
    return job_size() == 1 or dist.get_backend() != dist.Backend.MPI


def job_timeout() -> float:
    """The seconds that the user gave `init_process_group`, or else half an hour."""
    return _timeout_of(dist.group.WORLD)


def longest_timeout() -> float:
    """For a wait within a call of DCP's, which does not say which group it runs on."""
    return max(map(_timeout_of, all_groups()), default=_DEFAULT_TIMEOUT)


def _timeout_of(group: dist.ProcessGroup | None) -> float:
    chosen = None if group is None else chosen_timeout(group)
    return min(chosen.total_seconds(), LONGEST_WAIT) if chosen else _DEFAULT_TIMEOUT


def this_node() -> str:
    """Containers may share a host name, so torchrun's node number is part of the answer."""
    return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
