"""Streams a file to a service in parts, several at a time, within a bound on memory."""

import functools
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from dcp_ext.errors import StorageError
from dcp_ext.fs.directory import Appender
from dcp_ext.fs.remote.retries import Retrier
from dcp_ext.fs.remote.services.base import Multipart, Service, UploadPart
from dcp_ext.tensors.buffers import Bytes, MiB, as_bytes, empty_bytes
from dcp_ext.threads import Call, Flag, in_background

# S3's limits are the tightest: 10,000 parts of 5 MiB to 5 GiB. GCS wants multiples of 256 KiB.
_SMALLEST_PART, _USUAL_PART, _LARGEST_PART = 5 * MiB, 8 * MiB, 4000 * MiB
_PLANNED_PARTS = 9_000

_PIECE = 8 * MiB


def part_size(usual: int, expected_size: int, number: int) -> int:
    """The size of part `number`. All are equal, as some stores demand, up to `expected_size`."""
    size = max(usual, -(-expected_size // (_PLANNED_PARTS * MiB)) * MiB)
    doublings = max(0, -(-(number - _PLANNED_PARTS) // 100))
    return min(size << doublings, _LARGEST_PART)


class Senders:
    """The memory and the requests that a directory's uploads share."""

    def __init__(self, memory: int = 128 * MiB, requests: int = 16) -> None:
        self.usual_part = _USUAL_PART if memory >= 8 * _USUAL_PART else _SMALLEST_PART
        self._memory, self._requests = memory, requests
        self._held = self._sending = 0
        self._spare: list[Bytes] = []
        self._lock = threading.RLock()
        self._changed = Flag()  # replaced by each change

    @property
    def most_files(self) -> int:
        """How many files can each fill one part while they send another."""
        return max(1, min(self._requests, self._memory // (2 * self.usual_part)))

    @property
    def largest_file(self) -> int:
        """Beyond this a file needs larger parts, of which fewer fit in memory."""
        return self.usual_part * _PLANNED_PARTS

    def take(self, size: int) -> Bytes:
        """Returns a buffer for a part. It waits for room only while parts are on their way."""
        while True:
            with self._lock:
                changed = self._changed
                if self._held + size <= self._memory or not self._sending:
                    self._held += size
                    if self._spare and len(self._spare[-1]) == size:
                        return self._spare.pop()
                    self._spare.clear()
                    break
            changed.wait()
        return empty_bytes(size)

    def give_back(self, buffer: Bytes) -> None:
        with self._lock:
            self._held -= len(buffer)
            self._spare.append(buffer)
            changed, self._changed = self._changed, Flag()
        changed.set()

    def rest(self) -> None:
        """Frees the spare buffers, unless an upload is under way."""
        with self._lock:
            if not self._held:
                self._spare.clear()

    def send(self, buffer: Bytes, request: Callable[[], None]) -> Call[None]:
        """Runs `request` in the background, and then takes `buffer` back."""

        def run() -> None:
            try:
                request()
            finally:
                with self._lock:
                    self._sending -= 1
                    self.give_back(buffer)

        while True:
            with self._lock:
                changed = self._changed
                if self._sending < self._requests:
                    self._sending += 1
                    break
            changed.wait()
        return in_background(run)


class RemoteAppender:
    """An `Appender` that uploads in parts. A file of one part is one request, at `close`."""

    on_close: Callable[[], None] | None = None  # gives a temporary file its name
    on_discard: Callable[[], None] | None = None  # removes what has arrived

    def __init__(
        self,
        service: Service,
        path: str,
        url: str,
        expected_size: int,
        retrier: Retrier,
        senders: Senders,
    ) -> None:
        self._service, self._path, self._what = service, path, f"write {url!r}"
        self._expected_size, self._retrier, self._senders = expected_size, retrier, senders
        self._transfer: Multipart | None = None
        self._buffer: Bytes | None = None
        self._filled = self._offset = self._count = 0
        self._sent: deque[Call[None]] = deque()
        self._failure: StorageError | None = None
        self._called_off = Flag()
        self._is_touched = self._is_complete = False

    def write(self, parts: Sequence[Bytes]) -> None:
        for data in parts:
            while len(data):
                # A full part waits for more data, so that the last one is known to be the last.
                if self._buffer is not None and self._filled == len(self._buffer):
                    self._send(is_last=False)
                if self._buffer is None:
                    size = part_size(self._senders.usual_part, self._expected_size, self._count + 1)
                    self._buffer, self._filled = self._senders.take(size), 0
                count = min(len(data), len(self._buffer) - self._filled)
                self._buffer[self._filled : self._filled + count] = data[:count]
                self._filled, data = self._filled + count, data[count:]

    def close(self) -> None:
        self._is_touched = True
        if transfer := self._transfer:
            self._send(is_last=True)
            self._collect(most_left=0)
            self._retrier.run(self._what, transfer.complete, repeatable=transfer.is_repeatable)
        else:
            data = memoryview(b"") if self._buffer is None else self._buffer[: self._filled].data
            self._retrier.run(self._what, lambda: self._service.put(self._path, data))
        self._is_complete = True
        self._release()
        if self.on_close:
            self.on_close()

    def discard(self) -> None:
        self._called_off.set()
        for part in self._sent:  # One that arrived after the abort would be kept, and billed.
            part.join()
        self._release()
        with suppress(StorageError):
            if self._transfer and not self._is_complete:
                self._retrier.run(self._what, self._transfer.abort)
        with suppress(StorageError):
            if self.on_discard and self._is_touched:
                self.on_discard()
        self._transfer, self._is_touched = None, False

    def _send(self, *, is_last: bool) -> None:
        assert self._buffer is not None
        if self._transfer is None:
            self._is_touched = True
            self._transfer = self._service.transfer(self._path)
            self._retrier.run(self._what, self._transfer.begin)
        self._collect(most_left=0 if self._service.sends_in_order else self._count)
        self._count += 1
        part = UploadPart(self._count, self._offset, self._buffer[: self._filled].data, is_last)
        self._offset += self._filled
        request = functools.partial(self._send_part, self._transfer, part)
        self._sent.append(self._senders.send(self._buffer, request))
        self._buffer = None

    def _send_part(self, transfer: Multipart, part: UploadPart) -> None:
        try:
            self._retrier.run(
                self._what,
                lambda: transfer.send(part),
                repeatable=transfer.is_repeatable,
                called_off=self._called_off,
            )
        except StorageError as error:
            self._failure = self._failure or error
            self._called_off.set()

    def _collect(self, most_left: int) -> None:
        """Waits until at most `most_left` parts are on their way. Raises the first failure."""
        while self._sent and (len(self._sent) > most_left or self._sent[0].done.is_set):
            self._sent[0].result()
            self._sent.popleft()
        if self._failure:
            raise self._failure

    def _release(self) -> None:
        if self._buffer is not None:
            self._senders.give_back(self._buffer)
            self._buffer = None
        self._senders.rest()


class Spool:
    """An `Appender` that uploads only at `close`, for a service that cannot abort a transfer."""

    def __init__(self, open_upload: Callable[[], Appender]) -> None:
        self._open_upload = open_upload
        self._upload: Appender | None = None
        self._file = tempfile.SpooledTemporaryFile(_PIECE)  # noqa: SIM115

    def write(self, parts: Sequence[Bytes]) -> None:
        for part in parts:
            self._file.write(part.data)

    def close(self) -> None:
        with self._file:
            self._file.seek(0)
            self._upload = self._open_upload()
            while piece := self._file.read(_PIECE):
                self._upload.write([as_bytes(piece)])
            self._upload.close()

    def discard(self) -> None:
        self._file.close()
        if self._upload:
            self._upload.discard()
