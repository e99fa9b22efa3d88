"""Which changes of dtype lose more than rounding does."""

import functools

import torch

from dcp_ext.errors import StateMismatchError, located
from dcp_ext.tensors.views import DTYPE_NAMES

_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
_SLAB = 1 << 18  # elements that are widened at a time


def describe_cast(source: torch.dtype, target: torch.dtype) -> str:
    return f"{DTYPE_NAMES[source]} to {DTYPE_NAMES[target]}"


@functools.cache
def is_possible(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether torch can cast between the two at all."""
    if source == target or (source, target in _QUANTIZED) == (torch.float32, True):
        return True
    if _QUANTIZED & {source, target}:
        return False
    if source.is_complex and not target.is_complex:
        source = source.to_real()  # Otherwise the trial would warn.
    try:
        torch.empty(1, dtype=source, device="cpu").to(target)
    except RuntimeError:
        return False
    return True


def always_loses(source: torch.dtype, target: torch.dtype) -> bool:
    return source != target and (target in _QUANTIZED or source.is_complex > target.is_complex)


@functools.cache
def may_lose(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether some value of `source` does not fit `target`. If none, no value is looked at."""
    if source in (target, torch.bool):
        return False
    if always_loses(source, target) or _is_float(source) != _is_float(target):
        return True
    if _is_float(source):
        is_byte = target.itemsize == 1  # some of those have no infinity
        return is_byte or torch.finfo(source).max > torch.finfo(target).max
    if target == torch.bool:
        return True
    narrow, wide = torch.iinfo(source), torch.iinfo(target)
    return narrow.min < wide.min or narrow.max > wide.max


def check_cast(key: str, values: torch.Tensor, target: torch.dtype) -> None:
    """Raises if a cast to `target` would change a value, other than by rounding a float."""
    if loss := loss_of(values, target):
        cast = describe_cast(values.dtype, target)
        error = StateMismatchError(
            f"{key!r} does not survive the cast from {cast}: {loss}. The state dict is now partly "
            "loaded. Give the target the saved dtype, or pass allow_lossy_cast=True to "
            "LocalityLoadPlanner, Checkpointer or load_full."
        )
        raise located(error, key=key)


def loss_of(values: torch.Tensor, target: torch.dtype) -> str | None:
    """Describes the first value that the cast would change by more than rounding, if any."""
    if not may_lose(values.dtype, target):
        return None
    if always_loses(values.dtype, target):
        return "the cast is always lossy"
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if target.is_complex:
        target = target.to_real()
    if values.numel() and _is_in_range(values, target):  # A device is then waited for only once.
        return None
    for slab in values.reshape(-1).split(_SLAB):
        if slab.numel() and not _is_in_range(slab, target):
            cast = slab.to(target)
            for at in _lost(slab, cast).nonzero()[:1]:
                return f"{slab[at].item()} would become {cast[at].item()}"
    return None


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_in_range(values: torch.Tensor, target: torch.dtype) -> bool:
    """Whether these are floats that fit a float `target`: the quick test for the usual cast."""
    if not (values.is_floating_point() and target.is_floating_point and values.itemsize > 1):
        return False
    low, high = torch.aminmax(values)
    return torch.finfo(target).min <= float(low) and float(high) <= torch.finfo(target).max


def _lost(values: torch.Tensor, cast: torch.Tensor) -> torch.Tensor:
    """The mask of the values that `cast` has changed by more than rounding."""
    before, after = values.double(), cast.double()
    if not values.is_floating_point():
        # Doubles do not tell all 64-bit integers apart, and a round trip hides a changed sign.
        return (before != after) | (cast.to(values.dtype) != values)
    if not cast.is_floating_point():
        return before != after
    # Some casts saturate, so a finite result does not prove that the value fitted.
    info = torch.finfo(cast.dtype)
    slack = info.max * info.eps / 2
    fits = after.isfinite() & (before <= info.max + slack) & (before >= info.min - slack)
    return ~(fits | (before == after) | (before.isnan() & after.isnan()))
