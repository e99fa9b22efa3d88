"""Loads a non-tensor value without running the checkpoint's code.

This allows what `torch.load(weights_only=True)` allows, plus numpy values and the standard
containers. Torch's own unpickler cannot be extended that far: it fills no deque or defaultdict.
"""

import _compat_pickle
import collections
import io
import pickle
import types
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import IO, Any, ClassVar

import numpy as np
import torch

from dcp_ext.compat.internals import user_safe_globals, weights_only_globals
from dcp_ext.errors import UntrustedPickleError
from dcp_ext.format.archive import LOCAL_SIGNATURE

_SCALARS = (bool, bytes, complex, float, int, str)
_CONTAINERS = (dict, frozenset, list, range, set, slice, tuple)
_PLAIN_DTYPE_STATE = (None, None, None)  # no subarray, no names, no fields

_EXTRA_GLOBALS: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in (*_SCALARS, *_CONTAINERS)},
    "collections.defaultdict": collections.defaultdict,
    "collections.deque": collections.deque,
    "_io.BytesIO": io.BytesIO,
}


def load_value(source: IO[bytes] | str, **options: Any) -> Any:
    """Loads a stream from its start, or a local file. `options` are `torch.load`'s."""
    _refuse_torchscript(source)
    try:
        return _load_with(_DataUnpickler, source, options)
    except _NamesSomethingError:
        return _load_with(_ValueUnpickler, source, options)


def load_pickle(data: bytes) -> Any:
    """As `load_value`, for a bare pickle."""
    return _ValueUnpickler(io.BytesIO(data)).load()


def load_item(key: str, stream: IO[bytes], *, trust_pickle: bool, **options: Any) -> Any:
    """Loads a checkpoint's value, or a tensor that is stored as `torch.save` stores it."""
    options = {"map_location": _OwnDevice()} | options
    if trust_pickle:
        return torch.load(stream, weights_only=False, **options)
    try:
        return load_value(stream, **options)
    except UntrustedPickleError as error:
        raise UntrustedPickleError(
            f"The value of {key!r} was not loaded: {error}, which could run code. If you trust "
            "the checkpoint, pass trust_pickle=True to LocalityLoadPlanner or Checkpointer, or "
            "--trust-pickle to a command, or allow the class with "
            "torch.serialization.add_safe_globals."
        ) from None


class _OwnDevice(dict[Any, Any]):
    """A `map_location` from any device to this rank's, or to the host if it has none.

    It is a dict, because torch takes no function as the `map_location` of a tensor subclass.
    """

    def get(self, location: Any, default: Any = None) -> Any:
        if (kind := str(location).partition(":")[0]) in ("cpu", "meta"):
            return location
        own = torch.accelerator.current_accelerator(check_available=True)
        is_here = own is not None and own.type == kind
        return f"{kind}:{torch.accelerator.current_device_index()}" if is_here else "cpu"


def _refuse_torchscript(source: IO[bytes] | str) -> None:
    """Refuses TorchScript, which `torch.load` hands to `torch.jit.load`, past any unpickler."""
    with open(source, "rb") if isinstance(source, str) else nullcontext(source) as stream:
        stream.seek(0)
        is_archive = stream.read(len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE
        stream.seek(0)
        if is_archive and "constants.pkl" in torch.PyTorchFileReader(stream).get_all_records():
            raise _refusal("TorchScript")


def _load_with(unpickler: type, source: IO[bytes] | str, options: dict[str, Any]) -> Any:
    if not isinstance(source, str):
        source.seek(0)
    module = types.SimpleNamespace(
        __name__="restricted_pickle",
        Unpickler=unpickler,
        load=lambda stream, **options: unpickler(stream, **options).load(),
    )
    return torch.load(source, weights_only=False, pickle_module=module, **options)


def _refusal(what: str) -> UntrustedPickleError:
    return UntrustedPickleError(f"it needs {what}")


def _numpy_dtype(*arguments: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(arguments[0], copy=True)
    # An array of objects is an array of pointers, which a pickle could forge.
    if dtype.kind not in "biufcmMSU":
        raise _refusal(f"the numpy dtype {str(dtype)!r}")
    return dtype


def _never_called(*_: Any) -> None:
    raise _refusal("to call 'numpy.ndarray'")  # An array's pickle only names its class.


def _empty_array(*_: Any) -> np.ndarray[Any, Any]:
    return np.empty(0, np.int8)


def _numpy_scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0] if data else dtype.type()


# A pickle could forge pointers with the real ones.
_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _numpy_dtype,
    "numpy.ndarray": _never_called,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}


class _NamesSomethingError(Exception):
    """The pickle names a class or a function, so it needs `_ValueUnpickler`."""


class _DataUnpickler(pickle.Unpickler):
    """The fast C unpickler, for values that name no class, such as a sampler's list of indices."""

    def find_class(self, module: str, name: str) -> Any:
        raise _NamesSomethingError


class _ValueUnpickler(pickle._Unpickler):
    """Builds only allowed classes. It is the Python unpickler, as the C one cannot check BUILD."""

    stack: list[Any]
    memo: dict[int, Any]

    def load(self) -> Any:
        self._substitutes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        value = super().load()
        self.memo.clear()
        if names := list(self._substitutes.values()):  # Only the value can keep one alive.
            raise _refusal(f"{names[0]!r} itself")
        return value

    def find_class(self, module: str, name: str) -> Any:
        # Torch writes protocol 2, which uses Python 2's names.
        renamed = (_compat_pickle.IMPORT_MAPPING.get(module, module), name)
        dotted = ".".join(_compat_pickle.NAME_MAPPING.get((module, name), renamed))
        for allowed in (user_safe_globals(), weights_only_globals(), _EXTRA_GLOBALS):
            if dotted in allowed:
                return allowed[dotted]
        if dotted not in _SUBSTITUTES:
            raise _refusal(repr(dotted))

        def substitute(*arguments: Any) -> Any:
            return _SUBSTITUTES[dotted](*arguments)

        self._substitutes[substitute] = dotted
        return substitute

    def _load_state(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, type | types.FunctionType):
            raise _refusal(f"to modify {target.__name__!r}")
        if isinstance(target, np.dtype):
            _, _, _, _, _, _, _, flags, *_ = state
            if state[2:5] != _PLAIN_DTYPE_STATE or flags != target.flags:
                raise _refusal("a numpy dtype with fields or objects")
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _load_state,
    }
