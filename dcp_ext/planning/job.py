"""Where this process stands in its job."""

import os
import socket

import torch.distributed as dist


def job_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def job_rank() -> int:
    return dist.get_rank() if job_size() > 1 else 0


def this_node() -> str:
    """Containers may share a host name, so torchrun's node number is part of the answer."""
    return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
