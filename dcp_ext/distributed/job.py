"""What this process knows of its job: the default group, the timeouts and the node."""

import os
import socket

import torch.distributed as dist

from dcp_ext.compat.internals import all_groups, chosen_timeout

_DEFAULT_TIMEOUT = 30 * 60.0
NO_STORE = "a job on the MPI backend has no Store for its ranks to meet in"
LONGEST_WAIT = 20 * 24 * 3600.0  # gloo and the Store count milliseconds in 32 bits


def default_group() -> dist.ProcessGroup | None:
    """All ranks of the job, or None outside one. Only a front end may fall back on it."""
    return dist.group.WORLD if dist.is_available() else None


def has_store() -> bool:
    """Whether the job has a Store. MPI needs none, so torch makes a dummy that fails every call."""
    return default_group() is None or dist.get_backend() != dist.Backend.MPI


def job_timeout() -> float:
    """The seconds that the user gave `init_process_group`, or else half an hour."""
    return _timeout_of(default_group())


def longest_timeout() -> float:
    """The longest timeout of any group, since DCP does not say which one its call runs on."""
    return max(map(_timeout_of, all_groups()), default=_DEFAULT_TIMEOUT)


def _timeout_of(group: dist.ProcessGroup | None) -> float:
    chosen = None if group is None else chosen_timeout(group)
    return min(chosen.total_seconds(), LONGEST_WAIT) if chosen else _DEFAULT_TIMEOUT


def this_node() -> str:
    """A name for this node. Containers may share a host name, so it has torchrun's number too."""
    return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
