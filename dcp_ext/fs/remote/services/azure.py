"""Azure Blob Storage, through adlfs's client."""

import uuid
from typing import Any

from dcp_ext.fs.remote.retries import LIMITS, stall_timeout
from dcp_ext.fs.remote.services.base import Download, FileStatus, Multipart, Service, UploadPart
from dcp_ext.fs.remote.services.event_loop import Body, alive, blocking

_FOLDER = "hdi_isfolder"  # marks a directory in an account with a hierarchical namespace


class AzureService(Service):
    """Calls Azure's SDK through the client of an adlfs filesystem."""

    def __init__(self, filesystem: Any, options: dict[str, Any]) -> None:
        self._fs = filesystem(**options)
        given = ("timeout", "connection_timeout", "read_timeout")
        self._timeouts = {name: options[name] for name in given if options.get(name)}

    @staticmethod
    def root_of(filesystem: Any, origin: str, path: str) -> str:
        # adlfs finds the container in each form of authority, but would cut a path at "#".
        container = filesystem._strip_protocol(f"abfs://{origin.partition('://')[2]}/")
        return f"{container.rstrip('/')}{path}".strip("/")

    @property
    def once(self) -> dict[str, Any]:
        """Options for a single attempt. The SDK's own retries wait 15 s and more."""
        return {"retry_total": 0, "read_timeout": stall_timeout()} | self._timeouts

    def blob(self, path: str) -> Any:
        container, _, name = path.partition("/")
        return self._fs.service_client.get_blob_client(container, name)

    @blocking
    async def entries(self, path: str) -> dict[str, bool]:
        container, _, name = path.partition("/")
        prefix = f"{name}/" if name else ""
        client = self._fs.service_client.get_container_client(container)
        entries: dict[str, bool] = {}
        async for each in client.walk_blobs(prefix or None, delimiter="/", **self.once):
            alive()
            name = each.name[len(prefix) :].removesuffix("/")
            entries[name] = entries.get(name, False) or each.name.endswith("/")
        return entries

    @blocking
    async def status(self, path: str) -> FileStatus:
        properties = await self.blob(path).get_blob_properties(**self.once)
        return FileStatus(properties.size, properties.last_modified.timestamp(), properties.etag)

    @blocking
    async def download(self, path: str, sink: Download) -> None:
        wanted = {"offset": sink.wanted.start, "length": len(sink.wanted)} if sink.wanted else {}
        alive(LIMITS.opaque_call)  # The SDK hands over no bytes early, but notices a silence.
        answer = await self.blob(path).download_blob(**wanted, **self.once)
        sink.begin(answer.size)
        async for chunk in answer.chunks():
            alive(LIMITS.opaque_call)
            sink.write(chunk)

    @blocking
    async def put(self, path: str, data: memoryview) -> None:
        alive(LIMITS.opaque_call if len(data) > 1 << 20 else None)  # The SDK reads it all first.
        await self.blob(path).upload_blob(bytes(data), overwrite=True, **self.once)

    def transfer(self, path: str) -> Multipart:
        return _Blocks(self, path)

    @blocking
    async def remove(self, path: str) -> None:
        await self.blob(path).delete_blob(**self.once)

    @blocking
    async def remove_directory(self, path: str) -> None:
        if "/" in path:
            properties = await self.blob(path).get_blob_properties(**self.once)
            if _FOLDER in map(str.lower, properties.metadata):
                await self.blob(path).delete_blob(**self.once)


class _Blocks(Multipart):
    """A block blob's upload. It needs no abort: Azure hides uncommitted blocks, and drops them."""

    def __init__(self, service: AzureService, path: str) -> None:
        self._service, self._path = service, path
        self._ids: dict[int, str] = {}

    @blocking
    async def send(self, part: UploadPart) -> None:
        block = self._ids.setdefault(part.number, uuid.uuid4().hex)
        blob, once = self._service.blob(self._path), self._service.once
        await blob.stage_block(block, Body(part.data), length=len(part.data), **once)

    @blocking
    async def complete(self) -> None:
        """Commits the list, which names each id's latest block, so a repeat works too."""
        blocks = [self._ids[number] for number in sorted(self._ids)]
        alive(LIMITS.opaque_call)
        await self._service.blob(self._path).commit_block_list(blocks, **self._service.once)
