"""A web server as a service, and how aiohttp's answers are read, which `gcs.py` needs too."""

import html
import io
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urljoin

from aiohttp import ClientResponse, ClientTimeout

from dcp_ext.errors import StorageError
from dcp_ext.format import names
from dcp_ext.fs.directory import FileTooLargeError
from dcp_ext.fs.remote.retries import RangeIgnoredError, StatusError, TransientError, kind_of
from dcp_ext.fs.remote.services.base import Download, FileStatus, Service, Whole
from dcp_ext.fs.remote.services.event_loop import alive, blocking, range_header, stream_into
from dcp_ext.tensors.buffers import MiB

# aiohttp's default would end a download that is still making progress after five minutes.
NO_TIMEOUT = ClientTimeout(total=None)

_CONTENT_RANGE = re.compile(r"bytes ([0-9]+)-[0-9]+/([0-9]+)?")
_LINK = re.compile(r"""href=["']([^"'?#]+)""", re.I)
_LARGEST_INDEX = 16 * MiB
_MOST_RANKS_PROBED = 4096
_END_OF_URL = "\0"  # Names are added to a path after this, and go in front of the URL's query.


class HttpService(Service):
    """A web server, which can only be read, and may offer no listing, no HEAD and no ranges."""

    def __init__(self, filesystem: Any, options: dict[str, Any]) -> None:
        self._fs = filesystem(**options)

    @staticmethod
    def root_of(filesystem: Any, origin: str, path: str) -> str:
        return f"{origin}{path}{_END_OF_URL}"

    @blocking
    async def entries(self, path: str) -> dict[str, bool]:
        """The links of an index page, and those of a checkpoint's names that can be guessed."""
        entries = await self._index(path)
        if any(map(names.is_written_before_commit, entries)):
            guesses = [names.METADATA]  # Index pages often leave out hidden files.
        else:
            guesses = [names.METADATA, names.data_file(0, 0)]
            guesses += [names.MODEL, names.MODEL + names.INDEX_SUFFIX]
            for name in map(names.rank_metadata, range(_MOST_RANKS_PROBED)):
                if not await self._exists(f"{path}/{name}"):
                    break
                entries[name] = False
        return entries | {name: False for name in guesses if await self._exists(f"{path}/{name}")}

    @blocking
    async def status(self, path: str) -> FileStatus:
        async with self._request("HEAD", path) as answer:
            if answer.status == 200 and (size := _length_of(answer)) is not None:
                return FileStatus(size, _modified(answer), answer.headers.get("ETag"))
            if answer.status not in (200, 403, 405, 501):  # A signed URL may allow GET alone.
                await check(answer)
        async with self._request("GET", path, range(1)) as answer:
            if answer.status == 416:
                return FileStatus(0, None)
            await check(answer)
            return FileStatus(await _size(answer), _modified(answer), answer.headers.get("ETag"))

    @blocking
    async def download(self, path: str, sink: Download) -> None:
        async with self._request("GET", path, sink.wanted) as answer:
            await receive(answer, sink)

    def _refuse(self, *_: object) -> NoReturn:
        raise StorageError("http:// and https:// URLs can only be read")

    put = transfer = remove = make_directory = _refuse  # type: ignore[assignment]

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, wanted: range | None = None
    ) -> AsyncIterator[ClientResponse]:
        root, _, added = path.partition(_END_OF_URL)
        base, mark, query = root.partition("?")
        url = self._fs.encode_url(f"{base.rstrip('/')}{quote(added)}{mark}{query}")
        options = {"timeout": NO_TIMEOUT} | self._fs.kwargs
        options["headers"] = {**options.get("headers", {}), **headers_for(wanted)}
        session = await self._fs.set_session()
        async with session.request(method, url, **options) as answer:
            alive()
            yield answer

    async def _index(self, path: str) -> dict[str, bool]:
        page = io.BytesIO()
        async with self._request("GET", f"{path}/") as answer:
            if not await _is_found(answer) or answer.content_type != "text/html":
                return {}
            with suppress(FileTooLargeError):
                await receive(answer, Whole(page, _LARGEST_INDEX))
            here = answer.url.raw_path
        links = _LINK.findall(page.getvalue().decode(errors="replace"))
        paths = (urljoin(here, html.unescape(link)) for link in links)
        below = (unquote(path[len(here) :]) for path in paths if path.startswith(here))
        return {
            name.removesuffix("/"): name.endswith("/") for name in below if "/" not in name[:-1]
        }

    async def _exists(self, path: str) -> bool:
        async with self._request("GET", path, range(1)) as answer:
            # Some servers answer every unknown path with a page.
            return await _is_found(answer) and answer.content_type != "text/html"


def headers_for(wanted: range | None) -> dict[str, str]:
    return {"Accept-Encoding": "identity"} | ({"Range": range_header(wanted)} if wanted else {})


def _length_of(answer: ClientResponse) -> int | None:
    is_encoded = answer.headers.get("Content-Encoding", "identity") != "identity"
    return None if is_encoded else answer.content_length


async def check(answer: ClientResponse) -> None:
    """Raises a `StatusError` for any answer but a success."""
    if answer.status >= 300:
        is_page = answer.content_type == "text/html"
        detail = "" if is_page else (await answer.content.read(1024)).decode(errors="replace")
        raise StatusError(answer.status, f"{answer.reason or ''} {detail}")


async def receive(answer: ClientResponse, sink: Download) -> None:
    """Moves an answer's body into `sink`, after checking that it is the wanted range."""
    await check(answer)
    if sink.wanted:
        if answer.status != 206:
            raise RangeIgnoredError("the server ignores ranges")
        sent = _CONTENT_RANGE.match(answer.headers.get("Content-Range", ""))
        if not sent or int(sent[1]) != sink.wanted.start:
            raise StorageError("the server sent another range than was asked for")
    await stream_into(answer.content.read, _length_of(answer), sink)


async def _is_found(answer: ClientResponse) -> bool:
    try:
        await check(answer)
    except StatusError as error:
        if kind_of(error) is TransientError:
            raise
        return False
    return True


async def _size(answer: ClientResponse) -> int:
    """The file's size, from the answer to a request for its first byte."""
    if answer.status == 206:
        sent = _CONTENT_RANGE.match(answer.headers.get("Content-Range", ""))
        if not sent or not sent[2]:
            raise StorageError("the server does not tell the file's size")
        return int(sent[2])
    if (size := _length_of(answer)) is None:
        size = 0
        async for chunk in answer.content.iter_any():
            alive()
            size += len(chunk)
    return size


def _modified(answer: ClientResponse) -> float | None:
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(answer.headers["Last-Modified"]).timestamp()
    return None
