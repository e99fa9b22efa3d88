"""An HTTP proxy on loopback that counts, delays, throttles and breaks requests."""

import http.client
import io
import random
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, TypeAlias

_CHUNK = 256 * 1024

# A number is a status with which the proxy answers in the server's place.
Fault: TypeAlias = (
    int | Literal["reset", "cut request", "cut answer", "lost answer", "stall", "flip"]
)
TRANSIENT_FAULTS: list[Fault] = [429, 500, 503, "reset", "cut request", "cut answer", "lost answer"]


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    fault: Fault | None = None
    sent: int = 0  # of the request's body
    received: int = 0  # of the answer's


def at_random(share: float, seed: int) -> Callable[[Request], Fault | None]:
    chance = random.Random(seed)
    return lambda _: chance.choice(TRANSIENT_FAULTS) if chance.random() < share else None


class Proxy(ThreadingHTTPServer):
    """A context manager. Its attributes may be changed while it runs."""

    request_queue_size = 256

    def __init__(self, upstream_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.delay = 0.0  # seconds for each request
        self.rate = float("inf")  # bytes per second for each connection
        self.fault: Callable[[Request], Fault | None] = lambda _: None
        self.requests: list[Request] = []
        self.most_at_once = self.under_way = 0
        self.lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self) -> "Proxy":
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    def take(self) -> list[Request]:
        """The requests since the last call."""
        with self.lock:
            requests, self.requests = self.requests, []
        return requests

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up, or a server that is down, ends the connection and no more."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def setup(self) -> None:
        super().setup()
        self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)

    def finish(self) -> None:
        self._upstream.close()
        super().finish()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _serve(self) -> None:
        proxy, request = self.server, Request(self.command, self.path, self.headers)
        with proxy.lock:
            request.fault = proxy.fault(request)
            proxy.requests.append(request)
            proxy.under_way += 1
            proxy.most_at_once = max(proxy.most_at_once, proxy.under_way)
        try:
            time.sleep(proxy.delay)
            if isinstance(request.fault, int):
                self._refuse(request, request.fault)
            elif request.fault == "stall":
                proxy.closing.wait()
                self._reset()
            elif request.fault == "reset":
                self._reset()
            else:
                self._forward(request)
        finally:
            with proxy.lock:
                proxy.under_way -= 1

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _refuse(self, request: Request, status: int) -> None:
        request.sent = len(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def _forward(self, request: Request) -> None:
        upstream, size = self._upstream, int(self.headers.get("Content-Length", 0))
        upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() != "expect":
                upstream.putheader(name, value)
        upstream.endheaders()
        is_cut = request.fault == "cut request"
        for chunk in self._paced(self.rfile.read, size // 2 if is_cut else size):
            upstream.send(chunk)
            request.sent += len(chunk)
        if is_cut:
            self._reset()
            return
        answer = upstream.getresponse()
        if request.fault == "lost answer":
            answer.read()
            self._reset()
        else:
            self._answer(request, answer)

    def _answer(self, request: Request, answer: http.client.HTTPResponse) -> None:
        self.send_response_only(answer.status, answer.reason)
        for name, value in answer.getheaders():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        read: Callable[[int], bytes] = answer.read
        size = answer.length
        if size is None:
            content = answer.read()
            read, size = io.BytesIO(content).read, len(content)
            self.send_header("Content-Length", str(size))
        self.end_headers()
        is_cut = request.fault == "cut answer"
        for chunk in self._paced(read, size // 2 if is_cut else size):
            if request.fault == "flip" and not request.received:
                chunk = chunk[:-1] + bytes([chunk[-1] ^ 1])
            request.received += len(chunk)
            self.wfile.write(chunk)
        if is_cut:
            self.close_connection = True
        else:
            answer.read()  # frees the connection after an answer without a body

    def _paced(self, read: Callable[[int], bytes], size: int) -> Iterator[bytes]:
        started, done = time.monotonic(), 0
        while done < size:
            if not (chunk := read(min(_CHUNK, size - done))):
                raise ConnectionError
            done += len(chunk)
            if (early := started + done / self.server.rate - time.monotonic()) > 0:
                time.sleep(early)
            yield chunk

    def _reset(self) -> None:
        self.close_connection = True
        with suppress(OSError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
