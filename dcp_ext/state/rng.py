"""One rank's global random number generators, as JSON: Python's, numpy's and torch's."""

import random
from typing import Any

import msgspec
import numpy as np
import torch

from dcp_ext.errors import UnsupportedFormatError, warn
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX

_VERSION = 1


class _Generators(msgspec.Struct):
    """The stored form."""

    version: int
    python: tuple[int, tuple[int, ...], float | None]
    numpy: dict[str, Any]
    torch: dict[str, bytes]  # by device type


def key_of(rank: int) -> str:
    """Returns a key for that rank alone, so that no rank ever gets another's random numbers."""
    return f"{RNG_KEY_PREFIX}{rank}"


def capture() -> str:
    states = {"cpu": torch.get_rng_state()}
    if device := torch.accelerator.current_accelerator(check_available=True):
        module = torch.get_device_module(device)
        # Asking would start a device that the job does not use.
        if getattr(module, "is_initialized", lambda: True)():
            states[device.type] = module.get_rng_state()
    generators = _Generators(
        _VERSION,
        random.getstate(),
        np.random.get_state(legacy=False),
        {kind: state.numpy().tobytes() for kind, state in states.items()},
    )
    return msgspec.json.encode(generators, enc_hook=lambda array: array.tolist()).decode()


def restore(text: str) -> None:
    """Sets the generators to what `capture` returned. It warns of a device that is gone."""
    fields = msgspec.json.decode(text)
    if fields["version"] != _VERSION:
        raise UnsupportedFormatError(
            f"The RNG state has version {fields['version']!r}, and this release reads version "
            f"{_VERSION}. Upgrade dcp_ext."
        )
    generators = msgspec.convert(fields, _Generators)
    random.setstate(generators.python)
    np.random.set_state(generators.numpy)
    device = torch.accelerator.current_accelerator(check_available=True)
    for kind, data in generators.torch.items():
        state = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        if kind == "cpu":
            torch.set_rng_state(state)
        elif device and device.type == kind:
            torch.get_device_module(device).set_rng_state(state)
        else:
            warn(f"The saved RNG state of {kind!r} was not restored: there is no such device.")
