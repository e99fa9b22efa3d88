"""A web server, which can only be read, and may offer no listing, no HEAD and no ranges."""

import html
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urljoin

from aiohttp import ClientResponse

from dcp_ext.errors import StorageError
from dcp_ext.format import names
from dcp_ext.fs.directory import FileTooLargeError
from dcp_ext.fs.remote.download import Download, Whole
from dcp_ext.fs.remote.retries import StatusError, TransientError, kind_of
from dcp_ext.fs.remote.services import answers
from dcp_ext.fs.remote.services.base import FileStatus, Service
from dcp_ext.fs.remote.services.event_loop import alive, blocking
from dcp_ext.tensors.buffers import MiB

_LINK = re.compile(r"""href=["']([^"'?#]+)""", re.I)
_LARGEST_INDEX = 16 * MiB
_MOST_RANKS_PROBED = 4096
_END_OF_URL = "\0"  # Names are added to a path after this, and go in front of the URL's query.


class HttpService(Service):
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
            if answer.status == 200 and (size := answers.length_of(answer)) is not None:
                return FileStatus(size, _modified(answer), answer.headers.get("ETag"))
            if answer.status not in (200, 403, 405, 501):  # A signed URL may allow GET alone.
                await answers.check(answer)
        async with self._request("GET", path, range(1)) as answer:
            if answer.status == 416:
                return FileStatus(0, None)
            await answers.check(answer)
            return FileStatus(await _size(answer), _modified(answer), answer.headers.get("ETag"))

    @blocking
    async def download(self, path: str, sink: Download) -> None:
        async with self._request("GET", path, sink.wanted) as answer:
            await answers.receive(answer, sink)

    def _refuse(self, *_: object) -> NoReturn:
        raise StorageError("http:// and https:// URLs can only be read")

    def put(self, path: str, data: memoryview) -> NoReturn:
        self._refuse()

    def transfer(self, path: str) -> NoReturn:
        self._refuse()

    def remove(self, path: str) -> NoReturn:
        self._refuse()

    def make_directory(self, path: str) -> NoReturn:
        self._refuse()

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, wanted: range | None = None
    ) -> AsyncIterator[ClientResponse]:
        root, _, added = path.partition(_END_OF_URL)
        base, mark, query = root.partition("?")
        url = self._fs.encode_url(f"{base.rstrip('/')}{quote(added)}{mark}{query}")
        options = {"timeout": answers.NO_TIMEOUT} | self._fs.kwargs
        options["headers"] = {**options.get("headers", {}), **answers.headers_for(wanted)}
        session = await self._fs.set_session()
        async with session.request(method, url, **options) as answer:
            alive()
            yield answer

    async def _index(self, path: str) -> dict[str, bool]:
        page = Whole(_LARGEST_INDEX)
        async with self._request("GET", f"{path}/") as answer:
            if not await _is_found(answer) or answer.content_type != "text/html":
                return {}
            with suppress(FileTooLargeError):
                await answers.receive(answer, page)
            here = answer.url.raw_path
        links = _LINK.findall(page.content().decode(errors="replace"))
        paths = (urljoin(here, html.unescape(link)) for link in links)
        below = (unquote(path[len(here) :]) for path in paths if path.startswith(here))
        return {
            name.removesuffix("/"): name.endswith("/") for name in below if "/" not in name[:-1]
        }

    async def _exists(self, path: str) -> bool:
        async with self._request("GET", path, range(1)) as answer:
            # Some servers answer every unknown path with a page.
            return await _is_found(answer) and answer.content_type != "text/html"


async def _is_found(answer: ClientResponse) -> bool:
    try:
        await answers.check(answer)
    except StatusError as error:
        if kind_of(error) is TransientError:
            raise
        return False
    return True


async def _size(answer: ClientResponse) -> int:
    if answer.status == 206:
        sent = answers.CONTENT_RANGE.match(answer.headers.get("Content-Range", ""))
        if not sent or not sent[2]:
            raise StorageError("the server does not tell the file's size")
        return int(sent[2])
    if (size := answers.length_of(answer)) is None:
        size = 0
        async for chunk in answer.content.iter_any():
            alive()
            size += len(chunk)
    return size


def _modified(answer: ClientResponse) -> float | None:
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(answer.headers["Last-Modified"]).timestamp()
    return None
