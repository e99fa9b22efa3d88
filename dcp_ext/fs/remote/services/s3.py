"""Amazon S3 and its look-alikes, through s3fs's client."""

import uuid
from contextlib import suppress
from typing import Any

from dcp_ext.fs.remote.retries import LIMITS
from dcp_ext.fs.remote.services.base import Download, FileStatus, Multipart, Service, UploadPart
from dcp_ext.fs.remote.services.event_loop import Body, alive, blocking, range_header, stream_into

_UPLOAD_TAG = "dcp-ext-upload"


class S3Service(Service):
    """Calls S3's API through the client of an s3fs filesystem."""

    denial_hint = " (Without s3:ListBucket, S3 also denies access to a key that does not exist.)"

    def __init__(self, filesystem: Any, options: dict[str, Any]) -> None:
        # s3fs and botocore would each retry inside our retries, and 10 connections are too few.
        config: dict[str, Any] = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 128}
        config["read_timeout"] = LIMITS.longest_stall
        config |= options.get("config_kwargs") or {}
        self._filesystem, self._options = filesystem, options | {"config_kwargs": config}
        self.renew()

    def renew(self) -> bool:
        fs = self._filesystem(**self._options)
        fs.retries = 1
        # s3fs adds these in its own methods, and not to every call.
        given = fs.s3_additional_kwargs
        acl = {"ACL": given["acl"]} if given.get("acl") else {}
        fs.s3_additional_kwargs = fs.req_kw | acl | given
        self.fs = fs
        return True

    async def call(self, method: str, path: str, **arguments: Any) -> Any:
        """Makes one request. s3fs adds `s3_additional_kwargs`, and drops what does not apply."""
        bucket, key, _ = self.fs.split_path(path)
        return await self.fs._call_s3(method, Bucket=bucket, Key=key, **arguments)

    @blocking
    async def entries(self, path: str) -> dict[str, bool]:
        prefix = self._prefix(path)
        entries: dict[str, bool] = {}
        next_page: dict[str, str] = {}
        while True:
            page = await self.call(
                "list_objects_v2", path, Prefix=prefix, Delimiter="/", **next_page
            )
            alive()
            for each in page.get("Contents", ()):
                entries[each["Key"][len(prefix) :]] = False
            for each in page.get("CommonPrefixes", ()):
                entries[each["Prefix"][len(prefix) : -1]] = True
            if not page.get("IsTruncated"):
                return entries
            next_page = {"ContinuationToken": page["NextContinuationToken"]}

    @blocking
    async def status(self, path: str) -> FileStatus:
        head = await self.call("head_object", path)
        modified = head.get("LastModified")
        seconds = modified.timestamp() if modified else None
        return FileStatus(head["ContentLength"], seconds, head.get("ETag"))

    @blocking
    async def download(self, path: str, sink: Download) -> None:
        wanted = {"Range": range_header(sink.wanted)} if sink.wanted else {}
        answer = await self.call("get_object", path, **wanted)
        try:
            await stream_into(answer["Body"].read, answer.get("ContentLength"), sink)
        finally:
            answer["Body"].close()

    @blocking
    async def put(self, path: str, data: memoryview) -> None:
        await self.call("put_object", path, Body=Body(data) if data else b"")

    def transfer(self, path: str) -> Multipart:
        return _Multipart(self, path)

    @blocking
    async def remove(self, path: str) -> None:
        await self.call("delete_object", path)

    @blocking
    async def make_directory(self, path: str) -> None:
        """Checks the bucket, which some look-alikes would create at the first upload."""
        # Not HeadBucket, whose 404 can also mean that these credentials may not ask.
        with suppress(PermissionError):  # Writing an audit log needs no right to list.
            await self.call("list_objects_v2", path, Prefix=self._prefix(path), MaxKeys=1)

    def remove_directory(self, path: str) -> None:
        if self._prefix(path):
            self.remove(f"{path}/")  # the empty object by which consoles mark a folder

    def _prefix(self, path: str) -> str:
        key = self.fs.split_path(path)[1]
        return f"{key}/" if key else ""


class _Multipart(Multipart):
    """S3's multipart upload. A tag shows whether an attempt with a lost answer completed it."""

    def __init__(self, service: S3Service, path: str) -> None:
        self._service, self._path = service, path
        self._tag = uuid.uuid4().hex
        self._id = ""
        self._proofs = ["ETag"]
        self._parts: dict[int, dict[str, Any]] = {}
        self._may_have_begun = False

    async def _call(self, method: str, **arguments: Any) -> Any:
        return await self._service.call(method, self._path, **arguments)

    @blocking
    async def begin(self) -> None:
        if self._may_have_begun:
            await self._abort_unknown()
        self._may_have_begun = True
        metadata = self._service.fs.s3_additional_kwargs.get("Metadata", {})
        upload = await self._call(
            "create_multipart_upload", Metadata=metadata | {_UPLOAD_TAG: self._tag}
        )
        self._id = upload["UploadId"]
        if algorithm := upload.get("ChecksumAlgorithm"):
            self._proofs.append(f"Checksum{algorithm}")

    @blocking
    async def send(self, part: UploadPart) -> None:
        answer = await self._call(
            "upload_part", UploadId=self._id, PartNumber=part.number, Body=Body(part.data)
        )
        proof = {name: answer[name] for name in self._proofs if name in answer}
        self._parts[part.number] = {"PartNumber": part.number, **proof}

    @blocking
    async def complete(self) -> None:
        parts = [self._parts[number] for number in sorted(self._parts)]
        alive(LIMITS.opaque_call)  # It can take minutes. The client notices a dead connection.
        try:
            await self._call(
                "complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts}
            )
        except FileNotFoundError:
            # The upload is gone also if an attempt whose answer was lost has completed it.
            with suppress(FileNotFoundError):
                head = await self._call("head_object")
                tags = {name.lower(): tag for name, tag in head.get("Metadata", {}).items()}
                if tags.get(_UPLOAD_TAG) == self._tag:
                    return
            raise

    @blocking
    async def abort(self) -> None:
        await (self._abort(self._id) if self._id else self._abort_unknown())

    async def _abort(self, upload_id: str) -> None:
        with suppress(FileNotFoundError):
            await self._call("abort_multipart_upload", UploadId=upload_id)

    async def _abort_unknown(self) -> None:
        """Aborts the key's uploads, since an attempt whose answer was lost may have begun one."""
        key = self._service.fs.split_path(self._path)[1]
        page = {"Prefix": key[: key.rfind("/") + 1]}  # S3 Express takes only a folder.
        with suppress(PermissionError):
            while True:
                listed = await self._call("list_multipart_uploads", **page)
                alive()
                for upload in listed.get("Uploads", ()):
                    if upload["Key"] == key:
                        await self._abort(upload["UploadId"])
                if not listed.get("IsTruncated"):
                    return
                markers = ("KeyMarker", "UploadIdMarker")
                page |= {name: listed[f"Next{name}"] for name in markers if f"Next{name}" in listed}
