"""Saving in DCP's background process, of which each rank has one for all its Checkpointers."""

import signal
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import SavePlanner, StorageWriter, async_save
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from dcp_ext.errors import CheckpointError

_last_in_line: threading.Event | None = None


class _AlreadyStaged(BlockingAsyncStager):
    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return state_dict


def in_line(save: Callable[[], None]) -> Callable[[], None]:
    """Has `save` wait for earlier ones. With a lock, ranks could take them in different orders."""
    global _last_in_line
    previous, done = _last_in_line, threading.Event()
    _last_in_line = done

    def run() -> None:
        try:
            if previous:
                previous.wait()
            save()
        finally:
            done.set()

    return run


def save_in_process(
    snapshot: dict[str, Any],
    writer: StorageWriter,
    planner: SavePlanner,
    group: dist.ProcessGroup | None,
) -> None:
    """For a thread that ends with the save."""
    # Ctrl-C goes to the process too, and DCP never starts another. It inherits this thread's mask.
    resource_tracker.ensure_running()  # Starting this later would clear the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    future: Any = async_save(
        snapshot,
        storage_writer=writer,
        planner=planner,
        process_group=group,
        async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        async_stager=_AlreadyStaged(),
    )
    try:
        future.result()
    except ConnectionError as error:
        raise CheckpointError(
            "DCP's background process has died, and it starts no other. Save with "
            "background=False, or with background_type='thread'."
        ) from error
