"""What subclasses of the stock classes expect to find in `self.fs`."""

from collections.abc import Mapping
from typing import Any

import fsspec
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemBase

from dcp_ext.storage.remote.services import filesystem_classes
from dcp_ext.torch_compat import FsspecAdapter


def stock_filesystem(url: str | None, options: Mapping[str, Any]) -> FileSystemBase:
    if url is None:
        return FileSystem()
    filesystem_classes(url)  # A missing extra is reported now, not at the first save.
    return _OnDemand(url, options)


class _OnDemand(FsspecAdapter):
    """Holds no connection unless a subclass uses it, so it can be pickled and forked."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options

    def __getattr__(self, name: str) -> Any:
        if name != "fs":
            raise AttributeError(name)
        return fsspec.url_to_fs(self._url, **self._options)[0]
