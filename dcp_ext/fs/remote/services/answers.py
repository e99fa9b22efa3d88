"""Reads aiohttp's answers, for the services that speak HTTP themselves."""

import re

from aiohttp import ClientResponse, ClientTimeout

from dcp_ext.errors import StorageError
from dcp_ext.fs.remote.download import Download, RangeIgnoredError, range_header
from dcp_ext.fs.remote.retries import StatusError
from dcp_ext.fs.remote.services.event_loop import stream_into

# aiohttp's default would end a download that is still making progress after five minutes.
NO_TIMEOUT = ClientTimeout(total=None)
CONTENT_RANGE = re.compile(r"bytes ([0-9]+)-[0-9]+/([0-9]+)?")


def headers_for(wanted: range | None) -> dict[str, str]:
    return {"Accept-Encoding": "identity"} | ({"Range": range_header(wanted)} if wanted else {})


def length_of(answer: ClientResponse) -> int | None:
    is_encoded = answer.headers.get("Content-Encoding", "identity") != "identity"
    return None if is_encoded else answer.content_length


async def check(answer: ClientResponse) -> None:
    if answer.status >= 300:
        is_page = answer.content_type == "text/html"
        detail = "" if is_page else (await answer.content.read(1024)).decode(errors="replace")
        raise StatusError(answer.status, f"{answer.reason or ''} {detail}")


async def receive(answer: ClientResponse, sink: Download) -> None:
    await check(answer)
    if sink.wanted:
        if answer.status != 206:
            raise RangeIgnoredError("the server ignores ranges")
        sent = CONTENT_RANGE.match(answer.headers.get("Content-Range", ""))
        if not sent or int(sent[1]) != sink.wanted.start:
            raise StorageError("the server sent another range than was asked for")
    await stream_into(answer.content.read, length_of(answer), sink)
