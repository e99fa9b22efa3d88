"""Google Cloud Storage's JSON API, with gcsfs's session and credentials.

gcsfs's own methods retry for half a minute inside each call, and that cannot be turned off.
"""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any
from urllib.parse import quote

from aiohttp import ClientResponse

from dcp_ext.errors import BucketNotFoundError, StorageError
from dcp_ext.fs.remote.retries import TransientError
from dcp_ext.fs.remote.services.base import Download, FileStatus, Multipart, Service, UploadPart
from dcp_ext.fs.remote.services.event_loop import Body, alive, blocking
from dcp_ext.fs.remote.services.http import NO_TIMEOUT, check, headers_for, receive

_INCOMPLETE = 308
_QUANTUM = 256 * 1024  # of every part but the last
_BINARY = "application/octet-stream"


class GcsService(Service):
    """Makes its own HTTP requests, with the credentials of a gcsfs filesystem."""

    sends_in_order = True
    change_interval = 1.0

    def __init__(self, filesystem: Any, options: dict[str, Any]) -> None:
        self._filesystem, self._options = filesystem, options
        self.renew()

    def renew(self) -> bool:
        self._fs = self._filesystem(**self._options)
        return True

    @asynccontextmanager
    async def request(
        self, method: str, url: str, headers: dict[str, str], data: Any = None, **query: str | None
    ) -> AsyncIterator[ClientResponse]:
        session = await self._fs._set_session()
        # Refreshing a token blocks, which must not stop the other requests.
        await asyncio.to_thread(self._fs.credentials.apply, headers)
        async with session.request(
            method,
            url,
            params=self._fs._get_params(query),
            headers=headers,
            data=data,
            timeout=NO_TIMEOUT,
            allow_redirects=method == "GET",
        ) as answer:
            yield answer

    @asynccontextmanager
    async def upload(
        self, path: str, kind: str, headers: dict[str, str], data: Any
    ) -> AsyncIterator[ClientResponse]:
        bucket, _, name = path.partition("/")
        url = self._objects(bucket, "/upload")
        async with self.request("POST", url, headers, data, uploadType=kind, name=name) as answer:
            await _check_bucket(answer)
            yield answer

    @blocking
    async def entries(self, path: str) -> dict[str, bool]:
        bucket, _, name = path.partition("/")
        prefix, token = f"{name}/" if name else "", None
        entries: dict[str, bool] = {}
        while True:
            query = {"prefix": prefix, "delimiter": "/", "pageToken": token}
            async with self.request("GET", self._objects(bucket), {}, **query) as answer:
                await _check_bucket(answer)
                page = await answer.json()
            alive()
            entries |= {each["name"][len(prefix) :]: False for each in page.get("items", ())}
            entries |= {each[len(prefix) : -1]: True for each in page.get("prefixes", ())}
            if not (token := page.get("nextPageToken")):
                return entries

    @blocking
    async def status(self, path: str) -> FileStatus:
        async with self.request("GET", self._object(path), {}) as answer:
            await check(answer)
            found = await answer.json()
        updated = datetime.fromisoformat(found["updated"].replace("Z", "+00:00"))
        return FileStatus(int(found["size"]), updated.timestamp(), found.get("generation"))

    @blocking
    async def download(self, path: str, sink: Download) -> None:
        url = self._object(path, "/download")
        async with self.request("GET", url, headers_for(sink.wanted), alt="media") as answer:
            await receive(answer, sink)

    @blocking
    async def put(self, path: str, data: memoryview) -> None:
        boundary = uuid.uuid4().hex
        head = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
            f"{json.dumps({'name': path.partition('/')[2]})}\r\n"
            f"--{boundary}\r\nContent-Type: {_BINARY}\r\n\r\n"
        )
        body = memoryview(b"".join([head.encode(), data, f"\r\n--{boundary}--".encode()]))
        headers = _describe(body, f'multipart/related; boundary="{boundary}"')
        async with self.upload(path, "multipart", headers, Body(body)) as answer:
            await answer.read()

    def transfer(self, path: str) -> Multipart:
        return _Resumable(self, path)

    @blocking
    async def remove(self, path: str) -> None:
        async with self.request("DELETE", self._object(path), {}) as answer:
            await check(answer)

    def remove_directory(self, path: str) -> None:
        if "/" in path:
            self.remove(f"{path}/")  # the empty object by which the console marks a folder

    def _objects(self, bucket: str, api: str = "") -> str:
        return f"{self._fs._location}{api}/storage/v1/b/{quote(bucket, safe='')}/o"

    def _object(self, path: str, api: str = "") -> str:
        bucket, _, name = path.partition("/")
        return f"{self._objects(bucket, api)}/{quote(name, safe='')}"


class _Resumable(Multipart):
    """A resumable upload, which its last part completes."""

    def __init__(self, service: GcsService, path: str) -> None:
        self._service, self._path = service, path
        self._session = ""
        self._stored: int | None = 0  # None after a request whose outcome is not known

    @blocking
    async def begin(self) -> None:
        headers = {"Content-Type": "application/json"}
        async with self._service.upload(self._path, "resumable", headers, b"{}") as answer:
            self._session = answer.headers["Location"]

    @blocking
    async def send(self, part: UploadPart) -> None:
        stop = part.offset + len(part.data)
        total = stop if part.is_last else "*"
        if self._stored is None:
            self._stored = await self._put(f"*/{total}", memoryview(b""), stop)
        while (start := self._stored) < stop:
            if start < part.offset:
                raise StorageError("the service has lost a part that it had acknowledged")
            self._stored = None
            rest = part.data[start - part.offset :]
            self._stored = await self._put(f"{start}-{stop - 1}/{total}", rest, stop)
            if self._stored <= start:
                raise TransientError("the service kept none of a part")

    @blocking
    async def abort(self) -> None:
        if self._session:
            async with self._service.request("DELETE", self._session, {}) as answer:
                if answer.status >= 500:  # 499 is the answer to a cancellation
                    await check(answer)

    async def _put(self, content_range: str, data: memoryview, stop: int) -> int:
        """Sends a range. Returns how many bytes the service has, which may be fewer."""
        headers = _describe(data) | {"Content-Range": f"bytes {content_range}"}
        async with self._service.request("PUT", self._session, headers, Body(data)) as answer:
            if answer.status == 400 and data:  # aiohttp may have repeated a part that had arrived
                raise TransientError(f"a part was refused: {await answer.text()}")
            if answer.status != _INCOMPLETE:
                await check(answer)
                return stop
            stored = int(answer.headers.get("Range", "0--1").partition("-")[2]) + 1
        if not content_range.endswith("*") and stored >= stop:
            raise TransientError("the service has every byte, but has not finished the object")
        return stored - stored % _QUANTUM


def _describe(data: memoryview, kind: str = _BINARY) -> dict[str, str]:
    return {"Content-Type": kind, "Content-Length": str(len(data))}


async def _check_bucket(answer: ClientResponse) -> None:
    """As `check`, for a request that names no object, so that a 404 means the bucket."""
    if answer.status == 404:
        raise BucketNotFoundError("the bucket does not exist")
    await check(answer)
