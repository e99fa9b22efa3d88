"""What a client's exception means, and how a request is repeated if asking again may help."""

import errno
import itertools
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from dcp_ext.errors import (
    AccessDeniedError,
    BucketNotFoundError,
    CheckpointError,
    StorageError,
    logger,
)
from dcp_ext.fs.directory import MissingFileError
from dcp_ext.threads import Flag

_TRANSIENT_ERRNOS = {
    None,  # a filesystem that says no more gets the benefit of the doubt
    errno.EAGAIN,
    errno.EBUSY,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETUNREACH,
}

T = TypeVar("T")

_jitter = random.SystemRandom()  # Ranks often share a seed, and its sequence is the user's.
_counting = threading.RLock()  # A signal handler may save while its thread holds this.
_slow_attempts = ContextVar("dcp_ext_slow_attempts", default=0)


class TransientError(StorageError):
    """The same request may well succeed in a moment."""


class TokenRefreshError(TransientError, AccessDeniedError):
    """A token could not be refreshed. That counts as a denial only if it lasts."""


class BrokenUploadError(StorageError):
    """A transient failure hit a stream that cannot go on. The file can be written anew."""


class RangeIgnoredError(StorageError):
    """More bytes came than were asked for."""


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
    # google-auth, and gcsfs's wrapper for credentials that can never be refreshed
    "RefreshError": TokenRefreshError,
    "NonRetryableError": AccessDeniedError,
    "TransportError": TransientError,
    # asyncssh
    **dict.fromkeys(("SFTPNoSuchFile", "SFTPNoSuchPath"), MissingFileError),
    "SFTPPermissionDenied": AccessDeniedError,
    **dict.fromkeys(("ConnectionLost", "SFTPConnectionLost", "SFTPNoConnection"), TransientError),
    "ChannelOpenError": TransientError,
}


def kind_of(error: BaseException) -> type[StorageError]:
    """Returns our class for a client's error. Clients wrap errors, so all causes are looked at."""
    chain = list(_causes(error))
    if any("CERTIFICATE_VERIFY_FAILED" in str(each) for each in chain):
        return StorageError
    for judge in (_by_answer, _by_class):
        for each in chain:
            if kind := judge(each):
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


@dataclass
class Limits:
    """How often and how long a request is tried, in seconds. `docs/storage.md` states these."""

    attempts: int = 10
    attempts_in_outage: int = 2
    first_pause: float = 0.1
    longest_pause: float = 10.0
    deadline: float = 90.0  # no attempt starts later than this after the first
    stall: float = 20.0  # without a byte moving
    longest_stall: float = 80.0
    opaque_call: float = 600.0  # for a call whose progress cannot be seen
    renewal: float = 60.0  # between two new clients for one operation


LIMITS = Limits()


def stall_timeout() -> float:
    """How long this attempt may stall. It grows, or a server that is only busy would never do."""
    return min(LIMITS.longest_stall, LIMITS.stall * (1 << _slow_attempts.get()))


class Tally:
    """Counts the retries that no operation has reported yet."""

    def __init__(self) -> None:
        self._count = 0

    def add(self) -> None:
        with _counting:
            self._count += 1

    def take(self) -> int:
        with _counting:
            count, self._count = self._count, 0
        return count


class Retrier:
    """Repeats a directory's requests, and turns their errors into ours.

    After one request has used up its attempts, later ones get few until one is answered. Otherwise
    an outage would be waited out again for each file that is left to clean up.
    """

    def __init__(self, tally: Tally, scrub: Callable[[str], str]) -> None:
        self._tally, self._scrub = tally, scrub
        self._in_outage = False
        self.renew: Callable[[], bool] = lambda: False  # the service's
        self._renewed_at, self._renewing = -math.inf, threading.RLock()

    def run(
        self,
        what: str,
        request: Callable[[], T],
        *,
        repeatable: bool = True,
        called_off: Flag | None = None,
    ) -> T:
        """The result of `request`, or a `StorageError` that begins "Cannot `what`"."""
        started = time.monotonic()
        attempts = LIMITS.attempts_in_outage if self._in_outage else LIMITS.attempts
        slow_attempts, may_renew = 0, repeatable
        for attempt in itertools.count(1):
            _slow_attempts.set(slow_attempts)
            began = time.monotonic()
            try:
                result = request()
            except Exception as error:
                failure = self._translate(what, error)
            else:
                self._in_outage = False
                return result
            # Raised out here, so that the client's exception, which may hold secrets, is not kept.
            if isinstance(failure, AccessDeniedError) and may_renew:
                may_renew = False
                if self._has_new_client(since=began):
                    continue
            if not isinstance(failure, TransientError):
                raise failure
            if not repeatable:
                raise BrokenUploadError(str(failure))
            slow_attempts += time.monotonic() - began >= LIMITS.stall
            seconds = time.monotonic() - started
            if attempt >= attempts or seconds >= LIMITS.deadline:
                self._in_outage = True
                break
            if not self.pause(attempt, failure, called_off):
                break
        kind = AccessDeniedError if isinstance(failure, AccessDeniedError) else StorageError
        raise kind(f"{failure} (given up after attempt {attempt} and {seconds:.0f} s)")

    def pause(self, attempt: int, failure: StorageError, called_off: Flag | None = None) -> bool:
        """Waits before the next attempt, and counts it. False if it was called off meanwhile."""
        longest = min(LIMITS.longest_pause, LIMITS.first_pause * 2 ** (attempt - 1))
        if (called_off or Flag()).wait(_jitter.uniform(longest / 2, longest)):
            return False
        logger.info("Trying again after attempt %d. %s", attempt, failure)
        self._tally.add()
        return True

    def _has_new_client(self, since: float) -> bool:
        """Renews the client, to find rotated credentials. True if it is newer than `since`."""
        with self._renewing, suppress(Exception):  # The denial says more than a second failure.
            if time.monotonic() - self._renewed_at > LIMITS.renewal and self.renew():
                self._renewed_at = time.monotonic()
        return self._renewed_at > since

    def _translate(self, what: str, error: Exception) -> CheckpointError:
        if isinstance(error, CheckpointError):
            kind, cause = type(error), str(error)
        else:
            kind, cause = kind_of(error), f"{type(error).__name__}: {error}"
        # A server chooses this text, so it gets one line and no control characters.
        cause = " ".join(self._scrub(cause).split())[:600]
        failure = kind(f"Cannot {what}: {''.join(filter(str.isprintable, cause))}")
        if isinstance(failure, OSError) and isinstance(error, OSError):
            failure.errno = error.errno
        return failure
