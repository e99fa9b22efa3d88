"""The ways round DCP's hooks."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint import (
    _storage_utils,
    format_utils,
    state_dict_loader,
    state_dict_saver,
)
from torch.distributed.checkpoint._async_process_executor import (
    _ProcessBasedAsyncCheckpointExecutor,
)
from torch.distributed.checkpoint._async_thread_executor import _ThreadBasedAsyncCheckpointExecutor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from dcp_ext.compat.internals import ShardedTensor
from dcp_ext.errors import CheckpointError, report_failure

_ATTRIBUTE = "_dcp_ext_reader"


def called_by_dcp_load() -> bool:
    """Whether the caller runs inside the planning step of one of DCP's load functions."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__")
        if module == "torch.distributed.checkpoint.state_dict_loader":
            return frame.f_code.co_name == "local_step"
        frame = frame.f_back
    return False


class _Unavailable(Mapping[Any, Any]):
    def __init__(self, error: CheckpointError) -> None:
        self._error = error

    def _fail(self) -> NoReturn:
        report_failure(self._error)
        raise self._error

    def __getitem__(self, key: object) -> Any:
        self._fail()

    def __iter__(self) -> Iterator[Any]:
        self._fail()

    def __len__(self) -> int:
        self._fail()


class PendingMetadata(Metadata):
    """Stands in on a rank that found none, until another rank hands over the real one.

    `LocalityLoadPlanner` waits for that. Any other use raises `error`.
    """

    def __init__(self, error: CheckpointError) -> None:
        unavailable: Any = _Unavailable(error)
        super().__init__(unavailable, unavailable, unavailable)


@dataclass(frozen=True)
class ReaderLink:
    """The defaults stand for another reader."""

    checkpoint: str | None = None
    rank: int | None = None
    checks_casts: bool = False
    file_problems: Callable[[], list[str]] = list  # asked only if the state does not fit

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # Metadata that is sent or stored leaves its link behind.


def link_reader(metadata: Metadata, link: ReaderLink) -> None:
    setattr(metadata, _ATTRIBUTE, link)


def reader_of(metadata: Metadata) -> ReaderLink:
    link = getattr(metadata, _ATTRIBUTE, None)
    return link if isinstance(link, ReaderLink) else ReaderLink()


def is_async_save_thread(thread: threading.Thread) -> bool:
    """DCP starts one for each async save of the thread type."""
    return thread.name.startswith("AsyncCheckpointExecutor")


class ConcurrentSaveGuard:
    """A save waits for an async one, whose thread ends with it.

    On any other thread the end cannot be seen, because DCP does not report failures. There the
    later save takes over, and the earlier one fails if it is still running.
    """

    def __init__(self, shared: str) -> None:
        self._shared = shared
        self._queueing = threading.RLock()  # A signal handler may save while it is held.
        self._async_save: threading.Thread | None = None
        self._users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._latest: threading.Thread | None = None

    def wait(self) -> None:
        thread = threading.current_thread()
        if thread is self._async_save:
            return
        with self._queueing:
            if self._async_save:
                self._async_save.join()
            self._async_save = thread if is_async_save_thread(thread) else None

    def take(self) -> None:
        self.wait()
        self._latest = threading.current_thread()
        self._users.add(threading.current_thread())

    def check(self) -> None:
        """A thread that took no turn works for the one that did."""
        thread = threading.current_thread()
        if thread is not self._latest and thread in self._users:
            raise CheckpointError(
                f"Another thread began a save with the same {self._shared}, so this save was not "
                f"committed. Give each of the saves that overlap its own {self._shared}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return ConcurrentSaveGuard, (self._shared,)


class CopyIndex(MetadataIndex):
    """The index of a copy while it is being written.

    Planner hooks see the true key. The alias takes its place when the write's result is pickled
    to the coordinator, so that even stock's writer files the copy apart from the original.
    """

    alias: MetadataIndex

    def __init__(self, index: MetadataIndex, alias: MetadataIndex) -> None:
        super().__init__(index.fqn, index.offset, index.index)
        object.__setattr__(self, "alias", alias)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MetadataIndex):
            return NotImplemented
        return (self.fqn, self.offset) == (other.fqn, other.offset)

    __hash__ = MetadataIndex.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return MetadataIndex, (self.alias.fqn, self.alias.offset)


@contextmanager
def lean_flattening(
    planner: DefaultLoadPlanner | DefaultSavePlanner, state_dict: Mapping[str, Any]
) -> Iterator[None]:
    """That step rebuilds every container, which takes time, drops empty ones and changes keys."""
    wanted = planner.flatten_sharded_tensors
    planner.flatten_sharded_tensors = wanted and _has_sharded_tensor(state_dict)
    try:
        yield
    finally:
        planner.flatten_sharded_tensors = wanted


def _has_sharded_tensor(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return isinstance(value, ShardedTensor)
    if isinstance(value, list):
        return any(map(_has_sharded_tensor, value))
    return isinstance(value, Mapping) and any(map(_has_sharded_tensor, value.values()))


def storage_namespaces() -> list[Any]:
    """The modules in which DCP and its users look up `FileSystemWriter` and `FileSystemReader`."""
    return [torch.distributed.checkpoint, _storage_utils, format_utils]


def funnels() -> list[tuple[Any, str]]:
    """Where DCP looks up the functions that get every save's and load's storage and planner."""
    return [
        (state_dict_saver, "_save_state_dict"),
        (state_dict_loader, "_load_state_dict"),
        (format_utils, "_save_state_dict"),
        (format_utils, "_load_state_dict"),
        (_ThreadBasedAsyncCheckpointExecutor, "execute_save"),
        (_ProcessBasedAsyncCheckpointExecutor, "execute_save"),
    ]
