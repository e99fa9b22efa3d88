"""Makes code that takes no writer, reader or planner use ours."""

import atexit
import functools
import inspect
import multiprocessing
import sys
from abc import ABCMeta
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import (
    FileSystem,
    FileSystemReader,
    FileSystemWriter,
    SerializationFormat,
)
from typing_extensions import Unpack

from dcp_ext.compat.workarounds import funnels, storage_namespaces
from dcp_ext.drop_in.options import InstallOptions, Options
from dcp_ext.errors import warn
from dcp_ext.load.reader import CheckpointReader
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.save_planner import LocalitySavePlanner
from dcp_ext.save.writer import CheckpointWriter

_REFUSED = dict.fromkeys(
    ("mirror", "fallback"), "it is one checkpoint's path, which all would share"
)

_active: list["Installation"] = []
_patches = ExitStack()

OURS: dict[type, Any] = {
    FileSystemWriter: CheckpointWriter,
    FileSystemReader: CheckpointReader,
    DefaultSavePlanner: LocalitySavePlanner,
    DefaultLoadPlanner: LocalityLoadPlanner,
}


class Installation:
    """Undoes `install`, by `uninstall` or at the end of a `with` block."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._has_caught = False

    def uninstall(self) -> None:
        was_active = self in _active
        if was_active:
            _active.remove(self)
        if not _active:
            _patches.close()
        if was_active:
            self._warn_if_idle()

    def _warn_if_idle(self) -> None:
        if not self._has_caught:
            warn(
                "install() has ended without having seen a save or a load of DCP's in this "
                "process. It cannot reach code that calls torch.save, such as Lightning's DDP "
                "strategy or Hugging Face's Trainer. Checkpointer and save_full work without it."
            )

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._has_caught |= failure is not None  # The save may have been still to come.
        self.uninstall()


@atexit.register
def _warn_at_exit() -> None:
    """Warns of unused installations, except in a spawned worker, which repeats its script's."""
    if multiprocessing.parent_process() is None and not hasattr(sys, "last_value"):
        for installation in _active:
            installation._warn_if_idle()  # noqa: SLF001


def install(**options: Unpack[InstallOptions]) -> Installation:
    """Makes this process's DCP calls use dcp_ext, where they would use stock's plain classes.

    That is `checkpoint_id=`, `dcp.FileSystemWriter` and `dcp.FileSystemReader`, and planners that
    are absent or the default ones. Subclasses are left alone. Of several installations, the
    latest that is still in place gives the options.

    Args:
        options: Of `CheckpointWriter`, `CheckpointReader` and the two planners.
    """
    installation = Installation(Options("install", options, _REFUSED, "."))
    if not _active:
        modules, functions = storage_namespaces(), funnels()
        for module in modules:
            _patch(module, "FileSystemWriter", _Writer)
            _patch(module, "FileSystemReader", _Reader)
        for owner, name in functions:
            _patch(owner, name, _substituting(getattr(owner, name)))
    _active.append(installation)
    return installation


def _patch(owner: object, name: str, value: object) -> None:
    _patches.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


class _Proxy(ABCMeta):
    """Makes ours when called, and passes for stock's class in `isinstance` and as a base.

    A module that was imported meanwhile keeps this class, so it makes stock's once uninstalled.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in (_Writer, _Reader):
            return super().__call__(*args, **kwargs)
        stock = cls.__mro__[1]
        if not _active:
            return stock(*args, **kwargs)
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        return construct(stock, arguments, _active[-1]._options)  # noqa: SLF001

    def __instancecheck__(cls, instance: object) -> bool:
        if cls in (_Writer, _Reader):
            return isinstance(instance, cls.__mro__[1])
        return super().__instancecheck__(instance)


class _ProxyForProtocol(_Proxy, type(FileSystemWriter)):  # type: ignore[misc]
    """Stock's writer is a Protocol's subclass, and those have a metaclass of their own."""


def _accepts(cls: type, checkpoint_id: Any) -> bool:
    stock: Any = cls.__mro__[1]
    judge = OURS[stock] if _active and cls in (_Writer, _Reader) else FileSystemReader
    return bool(judge.validate_checkpoint_id(checkpoint_id))


class _Writer(FileSystemWriter, metaclass=_ProxyForProtocol):
    validate_checkpoint_id: Any = classmethod(_accepts)


class _Reader(FileSystemReader, metaclass=_Proxy):
    validate_checkpoint_id: Any = classmethod(_accepts)


def _substituting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps one of DCP's functions, to replace stock's objects that were made in other ways."""
    signature = inspect.signature(function)
    saves = "storage_writer" in signature.parameters
    storage = "storage_writer" if saves else "storage_reader"
    default_planner = DefaultSavePlanner if saves else DefaultLoadPlanner

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _active:
            return function(*args, **kwargs)
        for installation in _active:
            installation._has_caught = True  # noqa: SLF001
        options, bound = _active[-1]._options, signature.bind(*args, **kwargs)  # noqa: SLF001
        given = bound.arguments
        # An async save would resolve this later: in another process, or after `uninstall`.
        if given.get(storage) is None and given.get("checkpoint_id"):
            given[storage] = _Writer(given["checkpoint_id"])
        given[storage] = substitute(given.get(storage), options)
        planner = given.get("planner")
        given["planner"] = (
            options.make(OURS[default_planner]) if planner is None else substitute(planner, options)
        )
        return function(**given)

    return call


def construct(stock: type, arguments: dict[str, Any], options: Options) -> Any:
    """Ours for what `stock(**arguments)` would be. The caller's arguments win over `options`."""
    if arguments.get("serialization_format") == SerializationFormat.SAFETENSORS:
        return stock(**arguments)  # We do not write that.
    return options.make(OURS[stock], **arguments)


def substitute(given: Any, options: Options) -> Any:
    """Ours in place of stock's plain object. A subclass, or storage with another `fs`, stays."""
    stock = type(given)
    if stock not in OURS or type(getattr(given, "fs", FileSystem())) is not FileSystem:
        return given
    state = {**vars(given), **vars(getattr(given, "transforms", given))}
    arguments = {}
    for name, parameter in inspect.signature(stock).parameters.items():
        # Stock keeps each argument under its name, give or take an underscore.
        spellings = (name, f"_{name}", name.removeprefix("_"))
        value = next((state[each] for each in spellings if each in state), parameter.default)
        if value != parameter.default and value != ():
            arguments[name] = value
    return construct(stock, arguments, options)
