"""Other libraries' ways to read safetensors files for a device, where they are installed."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open

from benchmarks.states import Tensors

# A tensor that it yields is only valid until it yields the next.
Loader = Callable[[list[str], torch.device], Tensors]


def installed_loaders(device: torch.device) -> dict[str, Loader]:
    is_cuda = device.type == "cuda"
    loaders: dict[str, Loader] = {"safetensors": read_safetensors}
    if is_cuda and hasattr(safe_open, "prefetch"):
        loaders["safetensors, prefetch"] = _prefetched
    if importlib.util.find_spec("fastsafetensors"):
        loaders["fastsafetensors"] = _fastsafetensors
    if is_cuda and importlib.util.find_spec("instanttensor"):
        loaders["InstantTensor"] = _instanttensor
    if importlib.util.find_spec("runai_model_streamer"):
        loaders["Run:ai streamer"] = _runai
    return loaders


def read_safetensors(paths: list[str], device: torch.device) -> Tensors:
    for path in paths:
        with safe_open(path, "pt", device=str(device)) as file:
            keys = file.keys()
            yield from ((key, file.get_tensor(key)) for key in keys)


def _prefetched(paths: list[str], device: torch.device) -> Tensors:
    for path in paths:
        file: Any = safe_open(path, "pt", device=str(device))
        with file, file.prefetch(threads=len(os.sched_getaffinity(0))) as tensors:
            yield from tensors


def _fastsafetensors(paths: list[str], device: torch.device) -> Tensors:
    from fastsafetensors import fastsafe_open

    # GPUDirect Storage needs a driver and a file system that few machines have.
    with fastsafe_open(paths, device=str(device), nogds=True) as files:
        keys = files.keys()
        yield from ((key, files.get_tensor(key)) for key in keys)


def _instanttensor(paths: list[str], device: torch.device) -> Tensors:
    import instanttensor

    with instanttensor.safe_open(paths, "pt", device.index, copy=False) as files:
        yield from files.tensors()


def _runai(paths: list[str], device: torch.device) -> Tensors:
    """On one rank it reads into the host's memory, whatever the device."""
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(paths)
        yield from streamer.get_tensors()
