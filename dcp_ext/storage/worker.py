"""What one thread keeps from task to task: scratch memory, a codec and its own device streams."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dcp_ext.format.buffers import BLOCK_SIZE, Arena, Bytes
from dcp_ext.format.codec import Codec

_ALIGNMENT_SLACK = BLOCK_SIZE // 4


def caller_event(tensor: torch.Tensor) -> torch.Event | None:
    """Marks the work that the calling thread has queued for `tensor`'s device."""
    if tensor.is_cpu:
        return None
    event = torch.Event(tensor.device)
    event.record(torch.accelerator.current_stream(tensor.device))
    return event


def _pinned_bytes(size: int) -> Bytes:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


class Worker:
    def __init__(self, task_size: int) -> None:
        self.codec = Codec()
        self.arena = Arena(2 * task_size + _ALIGNMENT_SLACK)
        self._pinned = Arena(task_size, _pinned_bytes)
        self._streams: dict[torch.device, torch.Stream] = {}

    def staging(self, size: int, *, for_device: bool) -> Bytes:
        return (self._pinned if for_device else self.arena).take(size)

    @contextmanager
    def copying(self, device: torch.device, after: torch.Event | None) -> Iterator[None]:
        """Queues the body's copies on this thread's side stream, behind the caller's work."""
        # Inference mode may write to any tensor, whichever mode created it.
        with torch.inference_mode():
            if after is None:
                yield
                return
            if device not in self._streams:
                self._streams[device] = torch.Stream(device)
            stream = self._streams[device]
            stream.wait_event(after)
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
