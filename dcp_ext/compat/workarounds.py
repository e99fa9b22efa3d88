"""Every way in which dcp_ext goes round DCP's hooks, each with what forces it.

`tests/compat/test_workarounds.py` shows each reason on stock's own classes, so a test fails when
torch changes and a workaround breaks or can go.
"""

import collections
import functools
import inspect
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint import format_utils, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta

from dcp_ext.compat.internals import StorageInfo, load_plain_state
from dcp_ext.compat.torch_version import unsupported, uses_private_names
from dcp_ext.errors import CheckpointError

T = TypeVar("T")

_CONTEXT = "_dcp_ext_context"
_OWN_COPY = " (own copy)"
_PLANNING_STEP = "local_step"
_ASYNC_SAVE_THREAD = "AsyncCheckpointExecutor"

# 1. DCP never shows a planner the writer or the reader. All that passes from those to it is the
# `StorageMeta` of a save and the `Metadata` of a load, so the context rides on these. Nor does a
# planner see a `Stateful`, so what that has to say rides on its state dict.


@dataclass(frozen=True)
class _Attached:
    """Holds a context on its carrier, and keeps it out of pickles."""

    context: object

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, ()  # A pickle gets something empty that readers allow.


def attach(carrier: StorageMeta | Metadata | Mapping[Any, Any], context: object) -> None:
    setattr(carrier, _CONTEXT, _Attached(context))


def attached(carrier: object, kind: type[T]) -> T | None:
    context = getattr(getattr(carrier, _CONTEXT, None), "context", None)
    return context if isinstance(context, kind) else None


def detach(carrier: StorageMeta | Metadata) -> None:
    vars(carrier).pop(_CONTEXT, None)


# 2. DCP buries what `read_metadata` raises, and fails the load although another rank may have the
# metadata. A user who calls it wants the error, and only the call stack tells the two apart.


def called_by_dcp_load() -> bool:
    """Whether the caller runs inside the planning step of one of DCP's load functions."""
    _check_planning_step()
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__")
        if module == "torch.distributed.checkpoint.state_dict_loader":
            return frame.f_code.co_name == _PLANNING_STEP
        frame = frame.f_back
    return False


@functools.cache
def _check_planning_step() -> None:
    inner = inspect.unwrap(load_plain_state).__code__.co_consts
    if _PLANNING_STEP not in (each.co_name for each in inner if inspect.iscode(each)):
        raise unsupported(f"DCP's load has no step {_PLANNING_STEP!r}")


class PendingMetadata(Metadata):
    """What a rank plans with if it has none, until another rank hands over the real one.

    `LocalityLoadPlanner` waits for that. Any other use calls `resolve`.
    """

    def __init__(self, fetch: Callable[[], Metadata]) -> None:
        self._fetch = fetch
        names = ("state_dict_metadata", "planner_data", "storage_data")
        super().__init__(*(_Fetching(self, name) for name in names))  # type: ignore[arg-type]

    def resolve(self) -> None:
        """Becomes what `fetch` returns, in place, since DCP has passed this object around."""
        self.__dict__, self.__class__ = vars(self._fetch()), Metadata  # type: ignore[assignment]


class _Fetching(Mapping[Any, Any]):
    """One field of a `PendingMetadata`, which fetches the real one on first use."""

    def __init__(self, metadata: Metadata, name: str) -> None:
        self._metadata, self._name = metadata, name

    def __getitem__(self, key: object) -> Any:
        return self._real()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._real())

    def __len__(self) -> int:
        return len(self._real())

    def _real(self) -> Mapping[Any, Any]:
        if isinstance(self._metadata, PendingMetadata):
            self._metadata.resolve()
        real: Mapping[Any, Any] = getattr(self._metadata, self._name)
        return real


class DefersMetadataFailure:
    """A reader whose `read_metadata` gives DCP a `PendingMetadata` in place of an error.

    Only the outermost override does, so that a subclass can catch what `super()` raises.
    """

    read_metadata: Callable[..., Metadata]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not _defers(cls.read_metadata):
            cls.read_metadata = _deferring(cls.read_metadata)

    def _pending_metadata(self, error: CheckpointError, started: float) -> PendingMetadata:
        raise NotImplementedError


def _deferring(read_metadata: Callable[..., Metadata]) -> Callable[..., Metadata]:
    @functools.wraps(read_metadata)
    def wrapper(self: DefersMetadataFailure, *args: Any, **kwargs: Any) -> Metadata:
        started = time.perf_counter()
        try:
            return read_metadata(self, *args, **kwargs)
        except CheckpointError as error:
            outermost = type(self).read_metadata
            is_overridden = outermost is not wrapper and _defers(outermost)
            if is_overridden or "read_metadata" in vars(self) or not called_by_dcp_load():
                raise
            return self._pending_metadata(error, started)

    vars(wrapper)["deferring"] = wrapper
    return wrapper


def _defers(method: object) -> bool:
    return getattr(method, "deferring", None) is method  # `functools.wraps` copies attributes.


# 3. With plan caching, stock's planner drops the plan that it was sent, and gives the writer an
# earlier save's, `storage_data` and all. So the new one notes itself when DCP unpickles it.


@dataclass
class ScatteredData:
    """Base of what the coordinator's writer puts into each plan's `storage_data`."""

    save_id: str
    is_used: bool = field(default=False, kw_only=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (type(self), vars(self))


_Scattered = TypeVar("_Scattered", bound=ScatteredData)
_latest: ContextVar[ScatteredData | None] = ContextVar("dcp_ext_scattered", default=None)


def _arrive(kind: type[ScatteredData], fields: dict[str, Any]) -> ScatteredData:
    note_scattered(data := kind(**fields))
    return data


def note_scattered(data: ScatteredData | None) -> None:
    _latest.set(data)


def take_scattered(in_plan: object, kind: type[_Scattered]) -> _Scattered:
    """Returns this save's data. What is used already belongs to an earlier or a nested save."""
    latest = _latest.get()
    is_same = latest and isinstance(in_plan, kind) and latest.save_id == in_plan.save_id
    for data in [in_plan] if is_same else [latest, in_plan]:
        if isinstance(data, kind) and not data.is_used:
            data.is_used = True
            return data
    raise CheckpointError("CheckpointWriter.prepare_global_plan was not called for this save.")


# 4. `enable_plan_caching` promises that a new planner finds the plans of the last one of its class,
# and an async save of the process type unpickles a new planner each time. So the cache is global.

_plan_caches: dict[type, Any] = {}


def plan_cache_of(planner: DefaultSavePlanner, new: Callable[[], T]) -> T:
    cache: T = _plan_caches.setdefault(type(planner), new())
    return cache


# 5. DCP tells neither a writer nor a planner that a save has ended.


class ConcurrentSaveGuard:
    """Keeps apart the saves that share a writer or a planner, which holds only one's state.

    A save waits for an async one, whose thread ends with it. On any other thread the end cannot be
    seen, because DCP does not report failures. There the later save takes over, and the earlier one
    fails if it is still running.
    """

    def __init__(self, shared: str) -> None:
        self._shared = shared
        self._queueing = threading.RLock()  # A signal handler may save while it is held.
        self._async_save: threading.Thread | None = None
        self._users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._latest: threading.Thread | None = None

    def wait(self) -> None:
        thread = threading.current_thread()
        if thread is not threading.main_thread():
            _check_async_thread_name()
        if thread is self._async_save:
            return
        with self._queueing:
            if self._async_save:
                self._async_save.join()
            self._async_save = thread if thread.name.startswith(_ASYNC_SAVE_THREAD) else None

    def take(self) -> None:
        self.wait()
        self._latest = threading.current_thread()
        self._users.add(threading.current_thread())

    def check(self) -> None:
        """Raises if another thread has taken over. One that took no turn works for one that did."""
        thread = threading.current_thread()
        if thread is not self._latest and thread in self._users:
            raise CheckpointError(
                f"Another thread began a save with the same {self._shared}, so this save was not "
                f"committed. Give each of the saves that overlap its own {self._shared}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return ConcurrentSaveGuard, (self._shared,)


@functools.cache
@uses_private_names
def _check_async_thread_name() -> None:
    from torch.distributed.checkpoint import _async_thread_executor

    executor = _async_thread_executor._ThreadBasedAsyncCheckpointExecutor()._executor
    if not str(executor._thread_name_prefix).startswith(_ASYNC_SAVE_THREAD):
        raise unsupported(f"the threads of async saves are not named {_ASYNC_SAVE_THREAD!r}")


# 6. Stock's writer files each result under its item's index, and its reader looks each read up by
# its index. So for them a copy needs an index of its own, which planner hooks must not see.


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


def redirected(index: MetadataIndex, location: StorageInfo, metadata: Metadata) -> MetadataIndex:
    """Returns an index under which stock's reader, sharing `storage_data`, finds `location`."""
    alias = MetadataIndex(index.fqn + _OWN_COPY, index.offset)
    metadata.storage_data[alias] = location
    return alias


def saved_key_of(index: MetadataIndex) -> str:
    """Returns the key that `index` was saved under, whether or not it was redirected."""
    return index.fqn.removesuffix(_OWN_COPY)


# 7. Under stock's reader a planner can check values only in its hooks, and DCP's docs have
# subclasses override those without calling `super`. So the checks go round whatever is there.


def follow_hook(kind: type, name: str, base: type, then: Callable[[Any], None]) -> None:
    """If `kind` overrides that hook of `base`, has `then` called with the object after it."""
    owner = next(each for each in kind.__mro__ if name in vars(each))
    if owner is not kind and issubclass(owner, base):
        return  # It is `base`'s own, or it is followed already.
    hook = vars(owner)[name]

    @functools.wraps(hook)
    def followed(self: object, *args: Any, **kwargs: Any) -> Any:
        result = hook(self, *args, **kwargs)
        then(self)
        return result

    setattr(kind, name, followed)


def wrap_hooks(owner: object, **wrappers: Callable[..., Any]) -> None:
    """Wraps hooks of `owner`. A wrapper gets `owner`, the hook as it was, and its arguments.

    When one of these hooks calls another, that call is not wrapped.
    """
    own, running = without_wrapped_hooks(vars(owner)), list[str]()
    for name, wrapper in wrappers.items():
        hook = _WrappedHook(weakref.ref(owner), name, own.get(name), wrapper, running)
        setattr(owner, name, hook)


def without_wrapped_hooks(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an object's attributes as they were before `wrap_hooks`."""
    return {
        name: value.on_instance if isinstance(value, _WrappedHook) else value
        for name, value in attributes.items()
        if not isinstance(value, _WrappedHook) or value.on_instance
    }


@dataclass(eq=False)
class _WrappedHook:
    """Stands on an instance in place of one hook, and calls its wrapper."""

    owner: Callable[[], object]  # weak, since a cycle would keep a planner's state dict alive
    name: str
    on_instance: Any
    wrapper: Callable[..., Any]
    running: list[str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self.owner()
        hook = self.on_instance or getattr(type(owner), self.name).__get__(owner)
        is_current = vars(owner).get(self.name) is self  # A user's hook may have kept an old one.
        if self.running or not is_current:
            return hook(*args, **kwargs)
        self.running.append(self.name)
        try:
            return self.wrapper(owner, hook, *args, **kwargs)
        finally:
            self.running.clear()


# 8. Stock's planners flatten nested ShardedTensors by rebuilding every container, which takes time,
# drops empty ones and changes keys. They do so even if there is none.


@contextmanager
def lean_flattening(
    planner: DefaultLoadPlanner | DefaultSavePlanner, has_sharded_tensor: bool
) -> Iterator[None]:
    """Spares stock's `set_up_planner` the search for ShardedTensors if there are none."""
    wanted = planner.flatten_sharded_tensors
    planner.flatten_sharded_tensors = wanted and has_sharded_tensor
    try:
        yield
    finally:
        planner.flatten_sharded_tensors = wanted


# 9. Frameworks take no writer, reader or planner, so `install` patches where DCP looks them up.


@uses_private_names
def storage_namespaces() -> list[Any]:
    """Returns the modules in which `FileSystemWriter` and `FileSystemReader` are looked up."""
    from torch.distributed.checkpoint import _storage_utils

    return [torch.distributed.checkpoint, _storage_utils, format_utils]


@uses_private_names
def funnels() -> list[tuple[Any, str]]:
    """Returns where DCP looks up the functions that get each call's storage and planner."""
    from torch.distributed.checkpoint import _async_process_executor, _async_thread_executor

    found: list[tuple[Any, str]] = [
        (state_dict_saver, "_save_state_dict"),
        (state_dict_loader, "_load_state_dict"),
        (format_utils, "_save_state_dict"),
        (format_utils, "_load_state_dict"),
        (_async_thread_executor._ThreadBasedAsyncCheckpointExecutor, "execute_save"),
        (_async_process_executor._ProcessBasedAsyncCheckpointExecutor, "execute_save"),
    ]
    for owner, name in found:
        getattr(owner, name)  # fails before anything is patched
    return found
