"""Saving in DCP's background process, of which each rank has one for all its Checkpointers."""

import functools
import io
import pickle
import signal
from multiprocessing import resource_tracker, util
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import SavePlanner, StorageWriter, async_save
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from dcp_ext.errors import CheckpointError
from dcp_ext.storage.staging import Stager, part_of_slab
from dcp_ext.threads import Flag
from dcp_ext.torch_compat import background_process

LINE: list[Flag] = []  # the saves that wait for the process, which is the whole program's


class SharedSnapshot(BlockingAsyncStager):
    """Arrives in the process as the snapshot, at the cost of one file descriptor."""

    def __init__(self, snapshot: dict[str, Any], stager: Stager) -> None:
        self._slab, tensors = stager.share()
        start = self._slab.data_ptr()
        parts = {id(t): (t.data_ptr() - start, t.dtype, t.shape, vars(t)) for t in tensors}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> object:
                return parts.get(id(value))

        Pickler(stream := io.BytesIO()).dump(snapshot)
        self._pickled = stream.getvalue()

    def stage(self, state_dict: dict[str, Any]) -> Any:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._slab, self._pickled)


def _unpack(slab: torch.Tensor, pickled: bytes) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, part: Any) -> torch.Tensor:
            offset, dtype, shape, attributes = part
            tensor = part_of_slab(slab, offset, dtype, shape)
            vars(tensor).update(attributes)
            return tensor

    return Unpickler(io.BytesIO(pickled)).load()


def save_in_process(
    snapshot: SharedSnapshot,
    writer: StorageWriter,
    planner: SavePlanner,
    group: dist.ProcessGroup | None,
) -> None:
    # Ctrl-C and a scheduler's SIGTERM go to the process too, and DCP never starts another. It
    # inherits this thread's mask.
    resource_tracker.ensure_running()  # Starting this later would clear the mask.
    _end_process_at_exit()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        future: Any = async_save(
            {},
            storage_writer=writer,
            planner=planner,
            process_group=group,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=snapshot,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        future.result()
    except (ConnectionError, RuntimeError) as error:
        has_died = isinstance(error, ConnectionError) or "process is dead" in str(error)
        what = "has died" if has_died else f"has lost those of the other ranks ({error})"
        raise CheckpointError(
            f"DCP's background process {what}, and it starts no other. Save with "
            "background=False, or with background_type='thread'."
        ) from error


@functools.cache
def _end_process_at_exit() -> None:
    """multiprocessing would send it SIGTERM, and then wait for it forever."""

    def end() -> None:
        for done in LINE:
            done.wait()
        if process := background_process():
            process.kill()
            process.join()

    util.Finalize(None, end, exitpriority=0)
