"""What a client's exception means, and whether asking again may help."""

import errno
from collections.abc import Iterator

from dcp_ext.errors import AccessDeniedError, BucketNotFoundError, StorageError
from dcp_ext.storage.directory import MissingFileError


class TransientError(StorageError):
    """The same request may well succeed in a moment."""


class BrokenUploadError(StorageError):
    """A transient failure hit a stream that cannot go on. The file can be written anew."""


class StatusError(Exception):
    """An HTTP answer that is not the expected one."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status} {text}".strip())
        self.status = status


# The error codes of S3 and Azure that say more than their status does.
_BY_CODE: dict[str, type[StorageError]] = {
    "NoSuchBucket": BucketNotFoundError,
    "ContainerNotFound": BucketNotFoundError,
    "NoSuchUpload": StorageError,
    "ExpiredToken": AccessDeniedError,
    "InvalidToken": AccessDeniedError,
    "BadDigest": TransientError,
    "IncompleteBody": TransientError,
    "OperationAborted": TransientError,
    "RequestTimeout": TransientError,
    "XAmzContentSHA256Mismatch": TransientError,
}
_BY_STATUS: dict[int, type[StorageError]] = {
    401: AccessDeniedError,
    403: AccessDeniedError,
    404: MissingFileError,
    410: MissingFileError,
    408: TransientError,
    429: TransientError,
    501: StorageError,  # not implemented
    505: StorageError,  # HTTP version not supported
    507: StorageError,  # no space left
}
# By name, because each client is an optional dependency.
_BY_CLASS: dict[str, type[StorageError]] = {
    "FileNotFoundError": MissingFileError,
    "PermissionError": AccessDeniedError,
    # Python's own, and their namesakes in asyncio, botocore and requests
    **dict.fromkeys(("ConnectionError", "TimeoutError", "EOFError", "gaierror"), TransientError),
    "IncompleteRead": TransientError,
    # aiohttp
    **dict.fromkeys(("ClientConnectionError", "ClientPayloadError"), TransientError),
    # botocore
    **dict.fromkeys(("NoCredentialsError", "PartialCredentialsError"), AccessDeniedError),
    **dict.fromkeys(("HTTPClientError", "ResponseParserError"), TransientError),
    "IncompleteReadError": TransientError,
    # azure-core
    "ClientAuthenticationError": AccessDeniedError,
    **dict.fromkeys(("ServiceRequestError", "ServiceResponseError"), TransientError),
    # google-auth
    "RefreshError": AccessDeniedError,
    "TransportError": TransientError,
    # asyncssh
    **dict.fromkeys(("SFTPNoSuchFile", "SFTPNoSuchPath"), MissingFileError),
    "SFTPPermissionDenied": AccessDeniedError,
    **dict.fromkeys(("ConnectionLost", "SFTPConnectionLost", "SFTPNoConnection"), TransientError),
    "ChannelOpenError": TransientError,
}
_TRANSIENT_ERRNOS = {
    None,  # a filesystem that says no more gets the benefit of the doubt
    errno.EAGAIN,
    errno.EBUSY,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETUNREACH,
}


def kind_of(error: BaseException) -> type[StorageError]:
    """Clients wrap each other's errors, so the service's own answer is looked for first."""
    chain = list(_causes(error))
    if any("CERTIFICATE_VERIFY_FAILED" in str(each) for each in chain):
        return StorageError
    for judge in (_by_answer, _by_class):
        if kind := next(filter(None, map(judge, chain)), None):
            return kind
    is_vague = type(error) in (OSError, BlockingIOError)
    is_transient = is_vague and getattr(error, "errno", None) in _TRANSIENT_ERRNOS
    return TransientError if is_transient else StorageError


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):  # a chain can be a cycle
        if not isinstance(error, BaseException):
            return
        yield error
        error = error.__cause__ or getattr(error, "inner_exception", None)


def _by_answer(error: BaseException) -> type[StorageError] | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        code = response.get("Error", {}).get("Code")
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        code = getattr(error, "error_code", None)
        status = getattr(error, "status", None) or getattr(response, "status_code", None)
    if isinstance(code, str) and code in _BY_CODE:
        return _BY_CODE[code]
    if not isinstance(status, int) or status < 300:
        return None
    return _BY_STATUS.get(status, TransientError if status >= 500 else StorageError)


def _by_class(error: BaseException) -> type[StorageError] | None:
    names = (base.__name__ for base in type(error).__mro__)
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)
