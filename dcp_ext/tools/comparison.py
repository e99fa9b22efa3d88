"""`diff`: which keys differ and by how much. Holds one tensor of each side at a time."""

import io
import math
import pickle
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import torch

from dcp_ext.errors import StateMismatchError, UntrustedPickleError
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.tensors.views import DTYPE_NAMES, bytes_of, is_dense
from dcp_ext.tools.contents import ChunkedTensor, Contents, LazyObject, Value
from dcp_ext.tools.keys import Selection, key_of
from dcp_ext.tools.text import Progress

_SLAB = 1 << 18  # elements that are widened at a time
_LONGEST_SHOWN = 60

Kind = Literal["only in a", "only in b", "ranks", "type", "shape", "dtype", "values"]


class KeyDifference(msgspec.Struct, kw_only=True):
    """How the two sides differ under one key."""

    key: str
    rank: int | None = None  # for a value that was saved per rank
    kind: Kind
    a: str | None = None
    b: str | None = None
    elements: int | None = None
    differing: int | None = None
    max_abs: float | None = None
    relative: float | None = None  # the norm of the difference, over that of a


class Diff(msgspec.Struct, kw_only=True):
    """The result of `diff`, and its JSON."""

    version: int = 1
    equal: bool
    keys: int
    differences: list[KeyDifference]


class Tolerance(NamedTuple):
    """How far floats may differ. With neither bound, their dtypes and bits must be the same."""

    absolute: float = 0
    relative: float = 0


def compare(
    a: Contents, b: Contents, selection: Selection, tolerance: Tolerance, progress: Progress
) -> Diff:
    """Compares the selected keys of both sides, under the names that `selection` gives them."""
    selection.check_against([*a.values, *b.values])
    ours, theirs = (
        {key_of(typed_path): key for key, typed_path in selection.apply(side.typed_paths).items()}
        for side in (a, b)
    )
    differences = []
    with progress(sum(a.values[ours[name]].size for name in ours.keys() & theirs)) as advance:
        for name in ours | theirs:
            if name not in theirs:
                differences.append(KeyDifference(key=name, kind="only in a"))
            elif name not in ours:
                differences.append(KeyDifference(key=name, kind="only in b"))
            else:
                sides = (_by_rank(a, ours[name]), _by_rank(b, theirs[name]))
                differences += _compare_ranks(name, *sides, tolerance)
                advance(a.values[ours[name]].size)
    return Diff(equal=not differences, keys=len(ours | theirs), differences=differences)


def _by_rank(contents: Contents, key: str) -> Mapping[int | None, Value]:
    return dict(contents.per_rank.get(key, {}).items()) or {None: contents.values[key]}


def _compare_ranks(
    key: str, a: Mapping[int | None, Value], b: Mapping[int | None, Value], tolerance: Tolerance
) -> list[KeyDifference]:
    """Compares a key's values rank by rank. A value under None is every rank's."""
    differences = []
    if None not in a and None not in b and a.keys() != b.keys():
        differences.append(KeyDifference(key=key, kind="ranks", a=_shown([*a]), b=_shown([*b])))
    for rank in b if None in a else a:
        ours, theirs = a.get(rank, a.get(None)), b.get(rank, b.get(None))
        if ours and theirs and (difference := _compare_lazy(key, ours, theirs, tolerance)):
            difference.rank = rank
            differences.append(difference)
    return differences


def _compare_lazy(key: str, a: Value, b: Value, tolerance: Tolerance) -> KeyDifference | None:
    """Reads and compares two values. Those that cannot be unpickled are compared as stored."""
    if isinstance(a, TensorStub) and isinstance(b, TensorStub) and a.shape != b.shape:
        return KeyDifference(key=key, kind="shape", a=_shown(a), b=_shown(b))
    try:
        ours, theirs = a.read(), b.read()
    except (UntrustedPickleError, StateMismatchError):  # Some subclasses have no dense form.
        stored = [e.stored() if isinstance(e, LazyObject | ChunkedTensor) else None for e in (a, b)]
        if _are_equal(*stored):
            return None
        return KeyDifference(key=key, kind="values", a="a pickle", b="another pickle")
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        return _compare_tensors(key, ours, theirs, tolerance)
    if _are_equal(ours, theirs):
        return None
    kind: Kind = "values" if type(ours) is type(theirs) else "type"
    return KeyDifference(key=key, kind=kind, a=_shown(ours), b=_shown(theirs))


def _compare_tensors(
    key: str, a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance
) -> KeyDifference | None:
    """Compares two tensors in slabs, so that widening them takes little memory."""
    kind: Kind = "shape" if a.shape != b.shape else "dtype" if a.dtype != b.dtype else "values"
    difference = KeyDifference(key=key, kind=kind, a=_shown(a), b=_shown(b))
    if kind == "shape":
        return difference
    a, b = _dense(a).reshape(-1), _dense(b).reshape(-1)
    differing, largest, squares, base = 0, torch.zeros((), dtype=torch.float64), 0.0, 0.0
    slabs = list(zip(a.split(_SLAB), b.split(_SLAB), strict=True)) if a.numel() else []
    if kind == "values" and all(np.array_equal(bytes_of(x), bytes_of(y)) for x, y in slabs):
        return None
    for ours, theirs in slabs:
        x, y = _widened(ours), _widened(theirs)
        same = (x == y) | (x.isnan() & y.isnan())
        gap = (x - y).abs().masked_fill(same, 0)
        if any(tolerance):
            same |= gap.isfinite() & (gap <= tolerance.absolute + tolerance.relative * y.abs())
        elif a.dtype == b.dtype:  # Doubles hide the sign of zero, and the low bits of an int64.
            bits = [bytes_of(each).reshape(len(ours), -1) for each in (ours, theirs)]
            same = torch.from_numpy((bits[0] == bits[1]).all(axis=1))
        differing += len(ours) - int(same.sum())
        largest = torch.maximum(largest, gap.max())
        squares += float(gap.square().sum())
        base += float(x.abs().nan_to_num(0, 0).square().sum())
    if not differing and any(tolerance):
        return None
    difference.elements, difference.differing = a.numel(), differing
    difference.max_abs = float(largest)
    difference.relative = math.sqrt(squares / base) if base else None
    return difference


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.detach() if is_dense(tensor) else tensor.to_dense()


def _widened(values: torch.Tensor) -> torch.Tensor:
    try:
        return values.to(torch.complex128 if values.is_complex() else torch.float64)
    except RuntimeError:  # Packed dtypes, such as fp4, have no casts.
        return values.view(torch.uint8)[:: values.itemsize].double()


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return _compare_tensors("", a, b, Tolerance()) is None
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_are_equal(a[key], b[key]) for key in a)
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    if isinstance(a, set | frozenset | str | int):
        return bool(a == b)
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return _pickled(a) == _pickled(b)  # also for NaN, and for classes without `==`


class _PicklerOfValues(pickle.Pickler):
    """Pickles tensors by value. Their own pickles name an address, so no two are equal."""

    def persistent_id(self, value: Any) -> tuple[str, bytes] | None:
        if not isinstance(value, torch.Tensor):
            return None
        flat = _dense(value).reshape(-1)
        return _shown(value), bytes_of(flat.contiguous()).tobytes() if flat.numel() else b""


def _pickled(value: Any) -> bytes:
    _PicklerOfValues(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor | TensorStub):
        return f"{DTYPE_NAMES[value.dtype]}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."
