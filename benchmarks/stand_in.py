"""A stand-in for an accelerator, under which host tensors take the code path of a device's."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from dcp_ext.tensors import devices, views
from dcp_ext.tensors.buffers import Bytes, empty_bytes


class Stream:
    """It counts the copies that cross the bus, and the waits for them.

    If it `is_late`, such a copy ends only when its thread waits. So a buffer that is used too early
    has wrong bytes, and one that is reused too early fails the wait.
    """

    def __init__(self, *, is_late: bool) -> None:
        self.copies = self.waits = 0
        self.unfinished: dict[int, list[Callable[[], object]]] = {}  # by thread
        self._is_late, self._copy = is_late, views._copy
        self._pinned: list[Bytes] = []
        self._counting = threading.Lock()

    def pinned_bytes(self, size: int) -> Bytes:
        self._pinned.append(memory := empty_bytes(size))
        return memory

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        to_host, from_host = self._is_pinned(target), self._is_pinned(source)
        with self._counting:
            self.copies += to_host or from_host
        if to_host and (source.is_conj() or source.is_neg()):
            raise AssertionError("The signs would be flipped before the bytes arrive.")
        if not (self._is_late and to_host):
            self._copy(target, source)
        if self._is_late and (to_host or from_host):
            sent = source.clone()
            end = (lambda: self._copy(target, sent)) if to_host else (lambda: _same(source, sent))
            self.unfinished.setdefault(threading.get_ident(), []).append(end)

    def copy_storage(self, target: torch.UntypedStorage, source: torch.UntypedStorage) -> None:
        self.copy(*(torch.empty(0, dtype=torch.uint8).set_(each) for each in (target, source)))

    def synchronize(self) -> None:
        with self._counting:
            self.waits += 1
        with torch.inference_mode():
            for end in self.unfinished.pop(threading.get_ident(), ()):
                end()

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return any(0 <= tensor.data_ptr() - each.ctypes.data < each.size for each in self._pinned)


def _same(source: torch.Tensor, sent: torch.Tensor) -> None:
    if not torch.equal(source, sent):
        raise AssertionError("A pinned buffer was changed while the device was reading it.")


@contextmanager
def stand_in_device(*, is_late: bool) -> Iterator[Stream]:
    stream = Stream(is_late=is_late)
    with ExitStack() as stack:
        for owner, name, value in (
            (torch.Tensor, "is_cpu", False),
            (torch.accelerator, "current_stream", lambda device: stream),
            (torch.accelerator, "set_stream", lambda stream: None),
            (devices, "pinned_bytes", stream.pinned_bytes),
            (devices, "copy_storage", stream.copy_storage),
            (devices, "wait_for", Stream.synchronize),
            (views, "_copy", stream.copy),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield stream
    if stream.unfinished:
        raise AssertionError("A copy was never waited for.")
