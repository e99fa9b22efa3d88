"""What the writer and the reader have in common: a path that may be a URL, and an audit trail."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import fsspec
import torch
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemBase

from dcp_ext.audit.operation import Operation, RunCall
from dcp_ext.compat.internals import fsspec_adapter
from dcp_ext.fs.locations import Locations, PathLike, normalise, shown
from dcp_ext.fs.remote.services import filesystem_classes


def new_operation(
    owner: object,
    kind: Literal["save", "load"],
    path: PathLike,
    locations: Locations,
    rank: int,
    *,
    started: float | None = None,
    run_call: RunCall | None = None,
) -> Operation:
    """Begins the audit trail of one rank's save or load. It ends with `owner` at the latest."""
    write_log = functools.partial(locations.write_log, path, loading=kind == "load")
    operation = Operation(
        owner,
        kind,
        str(shown(path)),
        write_log if locations.audit else None,
        str(torch.__version__),
        started,
        locations.retries.take,
        run_call,
    )
    operation.rank = rank
    return operation


class Endpoint:
    path: PathLike
    fs: Any
    _locations: Locations
    _operation: Operation | None = None

    @property
    def checkpoint_id(self) -> PathLike:
        """The path, without any secrets."""
        return shown(self.path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        path = normalise(checkpoint_id)
        return isinstance(path, str) or FileSystem.validate_checkpoint_id(checkpoint_id)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        super().reset()  # type: ignore[misc]
        if checkpoint_id:
            self._point_at(checkpoint_id)

    def _point_at(self, path: PathLike) -> None:
        """Sets `path`, and the `fs` that subclasses of the stock classes expect."""
        self.path, options = normalise(path), self._locations.options
        self.fs = _OnDemand(self.path, options) if isinstance(self.path, str) else FileSystem()

    def _begin(
        self, kind: Literal["save", "load"], rank: int | None, started: float | None = None
    ) -> Operation:
        if self._operation:
            self._operation.abandon()
        self._operation = new_operation(
            self, kind, self.path, self._locations, rank or 0, started=started
        )
        return self._operation


@FileSystemBase.register
class _OnDemand:
    """Holds no connection unless a subclass uses it, so it can be pickled and forked."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        filesystem_classes(url)  # A missing extra is reported now, not at the first save.
        self._url, self._options = url, options

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(fsspec_adapter(fsspec.url_to_fs(self._url, **self._options)[0]), name)
