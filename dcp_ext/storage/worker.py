"""What one thread keeps from task to task: scratch memory, a codec and its own device streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from dcp_ext.format.buffers import BLOCK_SIZE, Arena, Bytes
from dcp_ext.format.codec import Codec

_SLACK = BLOCK_SIZE // 4  # for envelopes and alignment


class Ready(NamedTuple):
    """The work that the calling thread had queued for a device when it resolved a tensor."""

    device: torch.device
    event: torch.Event


def caller_event(tensor: torch.Tensor) -> Ready | None:
    if tensor.is_cpu:
        return None
    event = torch.Event(tensor.device)
    event.record(torch.accelerator.current_stream(tensor.device))
    return Ready(tensor.device, event)


def _pinned_bytes(size: int) -> Bytes:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


class Worker:
    def __init__(self, task_size: int, *, has_own_thread: bool) -> None:
        self._needs_device = has_own_thread
        self.codec = Codec()
        self.arena = Arena(2 * task_size + _SLACK)
        self._pinned = Arena(task_size + _SLACK, _pinned_bytes)
        self._streams: dict[torch.device, torch.Stream] = {}

    def staging(self, size: int, after: Ready | None) -> Bytes:
        if after is None:
            return self.arena.take(size)
        self._adopt(after.device)
        return self._pinned.take(size)

    @contextmanager
    def copying(self, after: Ready | None) -> Iterator[None]:
        """Queues the body's copies on this thread's side stream, behind the caller's work."""
        # Inference mode may write to any tensor, whichever mode created it.
        with torch.inference_mode():
            if after is None:
                yield
                return
            device = after.device
            self._adopt(device)
            if device not in self._streams:
                self._streams[device] = torch.Stream(device)
            stream = self._streams[device]
            stream.wait_event(after.event)
            with stream:
                yield

    def await_copies(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def reset(self) -> None:
        """Ends a task: its copies complete, and its scratch memory is free again."""
        self.await_copies()
        self.arena.reset()
        self._pinned.reset()

    def _adopt(self, device: torch.device) -> None:
        """A new thread starts on device 0, where pinning or leaving a stream opens a context."""
        if self._needs_device:
            torch.accelerator.set_device_index(device)
            self._needs_device = False
