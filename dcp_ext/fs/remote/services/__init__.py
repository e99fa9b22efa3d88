"""Chooses the service that a URL's requests go through."""

import importlib
import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec
import fsspec.asyn
from fsspec.utils import tokenize

from dcp_ext.errors import MissingExtraError, StorageError
from dcp_ext.fs.remote.services.base import Service
from dcp_ext.fs.remote.services.generic import GenericService, MemoryService

_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("sftp", "ssh"), "sftp"),
    **dict.fromkeys(("http", "https"), "http"),
}
# By the module of the very class: what a subclass overrides must not be bypassed.
_SERVICES = {
    "s3fs.core": ("s3", "S3Service"),
    "gcsfs.core": ("gcs", "GcsService"),
    "gcsfs.extended_gcsfs": ("gcs", "GcsService"),
    "adlfs.spec": ("azure", "AzureService"),
    "sshfs.spec": ("sftp", "SftpService"),
    "fsspec.implementations.http": ("http", "HttpService"),
}
_ORIGIN = re.compile(r"([^/]*//[^/?]*)")  # a URL's scheme and authority
_CHAIN = re.compile(r"(?:^|::)([a-zA-Z][\w+.-]*)(?=://|::)")

# In a forked child, fsspec 2025.3 would wait forever for its parent's event loop.
os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)

# Connections are reused from save to save. A forked child makes its own, and keeps its parent's
# alive: closing those would disturb the sockets that the two share.
_connected: dict[tuple[int, str], Service] = {}


def filesystem_classes(url: str) -> list[Any]:
    """Returns fsspec's class for each protocol in `url`, without making a request."""
    return [_filesystem_class(protocol) for protocol in _CHAIN.findall(url)]


def open_service(url: str, options: Mapping[str, Any]) -> tuple[Service, str]:
    """Returns the service for `url`, and the path by which it knows that."""
    filesystem, *wrapped = filesystem_classes(url)
    options = _with_host_key_check(url, options)
    if wrapped or filesystem.__module__ not in _SERVICES:
        fs, root = fsspec.url_to_fs(url, **options)
        is_memory = type(fs).__module__ == "fsspec.implementations.memory"
        return (MemoryService if is_memory else GenericService)(fs), root.rstrip("/") or root
    module, name = _SERVICES[filesystem.__module__]
    kind = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    _, origin, path = _ORIGIN.split(url, maxsplit=1)
    # As in `url_to_fs`, options may stand under the protocol's name.
    protocol, arguments = origin.partition(":")[0], dict(options)
    try:
        in_url = filesystem._get_kwargs_from_urls(origin)
    except ValueError:
        raise StorageError(
            "its host or port is not valid. A password with /, ? or # belongs in storage_options"
        ) from None
    arguments = in_url | arguments.pop(protocol, {}) | arguments
    key = os.getpid(), tokenize(filesystem, arguments)
    if key not in _connected:
        _connected.setdefault(key, kind(filesystem, arguments | {"skip_instance_cache": True}))
    return _connected[key], kind.root_of(filesystem, origin, path)


def _with_host_key_check(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Makes sshfs check the host's key. With `()`, asyncssh reads the files that `ssh` does."""
    checked = dict(options)
    for protocol in _CHAIN.findall(url):
        modules = {base.__module__ for base in _filesystem_class(protocol).__mro__}
        if "sshfs.spec" in modules:
            checked[protocol] = {"known_hosts": (), **checked.get(protocol, {})}
        elif _filesystem_class(protocol).__module__ == "fsspec.implementations.sftp":
            raise MissingExtraError(
                f"fsspec's own {protocol}:// accepts any host's key. Run: pip install "
                '"dcp-ext[sftp]"'
            )
    return checked


def _filesystem_class(protocol: str) -> Any:
    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        advice = f'Run: pip install "dcp-ext[{extra}]"' if extra else str(error)
        cause = error.__cause__ or error
        raise MissingExtraError(
            f"{protocol}:// needs a package that cannot be imported ({cause}). {advice}"
        ) from None
    except ValueError:
        raise StorageError(
            f"fsspec knows no protocol {protocol!r}. A filesystem of your own must be registered "
            "in every process, with fsspec.register_implementation."
        ) from None
