"""Short ways to save, load and compare."""

import contextlib
import functools
import io
import os
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from dcp_ext import (
    CheckpointReader,
    CheckpointWarning,
    CheckpointWriter,
    LocalityLoadPlanner,
    LocalitySavePlanner,
)

MiB = 1 << 20


def save(state, path, *, replicas="once", **options):
    writer = CheckpointWriter(path, **options)
    dcp.save(state, storage_writer=writer, planner=LocalitySavePlanner(replicas=replicas))
    return writer.report


def load(state, path, **options):
    reader = CheckpointReader(path, **options)
    dcp.load(state, storage_reader=reader, planner=LocalityLoadPlanner())
    return reader.report


def weights(*shape, dtype=torch.float32, seed=0):
    return _weights(shape, dtype, seed).clone()


@functools.lru_cache(16)  # Drawing takes ten times as long as copying.
def _weights(shape, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * 0.02).to(dtype)


def sample_state(seed=0):
    return {
        "model": {
            "big": weights(700, 1024, seed=seed),
            "half": weights(300, 40, dtype=torch.bfloat16, seed=seed),
        },
        "step": torch.tensor(7 + seed),
        "config": {"name": f"run {seed}", "betas": (0.9, 0.99 - seed)},
    }


def local_parts(value):
    if isinstance(value, ShardedTensor):
        return [shard.tensor for shard in value.local_shards()]
    return [value.to_local() if isinstance(value, DTensor) else value]


def bits(state):
    """A value that is equal for two states exactly if they are, bit for bit, on this rank."""
    if isinstance(state, dict):
        return {str(key): bits(value) for key, value in state.items()}
    if isinstance(state, list):
        return [bits(value) for value in state]
    if not isinstance(state, torch.Tensor):
        return repr(state)
    return [(part.dtype, tuple(part.shape), _bytes(part)) for part in local_parts(state)]


class _Bytes(bytes):
    def __repr__(self):  # pytest would take minutes to show the difference
        return f"<{len(self)} bytes {hash(self):x}>"


def _bytes(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.itemsize == 1:
        tensor = tensor.view(torch.uint8)
    is_dense = tensor.is_contiguous() and tensor.numel() > 1  # One element may have any stride.
    if type(tensor) is not torch.Tensor or not is_dense:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return _Bytes(tensor.view(-1).view(torch.uint8).numpy() if tensor.numel() else b"")


def blank(state):
    """A state of the same form that holds none of `state`'s values."""
    if isinstance(state, dict):
        return {key: blank(value) for key, value in state.items()}
    return torch.full_like(state, 3) if isinstance(state, torch.Tensor) else None


def loaded(like, path, **options):
    state = blank(like)
    load(state, path, **options)
    return bits(state)


@contextlib.contextmanager
def fails_with(kind, match=""):
    """DCP wraps each rank's error in a CheckpointException."""
    with pytest.raises(dcp.CheckpointException) as caught:
        yield
    errors = [error for error, _ in caught.value.failures.values()]
    assert any(isinstance(error, kind) for error in errors), caught.value
    with pytest.raises(kind, match=match or "."):
        raise next(error for error in errors if isinstance(error, kind))


@contextlib.contextmanager
def warns(*patterns):
    """Expects a warning for each pattern, here or on ranks. Any other still fails the test."""
    with contextlib.ExitStack() as stack:
        for pattern in patterns:
            stack.enter_context(pytest.warns(CheckpointWarning, match=pattern))
        yield


@contextlib.contextmanager
def our_warnings():
    """The texts of this process's warnings, once the block ends. They all count as expected."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if each.category is CheckpointWarning]


def data_files(path):
    return sorted(Path(path).glob("*.distcp"))


def stored_size(path):
    return sum(file.stat().st_size for file in Path(path).iterdir())


def flip_bit(file, offset, bit=0):
    with open(file, "r+b") as stream:
        byte = os.pread(stream.fileno(), 1, offset)[0]
        os.pwrite(stream.fileno(), bytes([byte ^ 1 << bit]), offset)


@contextlib.contextmanager
def bytes_read():
    """A list whose sum is what the kernel has handed this process from files, by `preadv`."""
    counts, preadv = [], os.preadv

    def counting(*arguments):
        count = preadv(*arguments)
        counts.append(count)
        return count

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", counting)
        yield counts


def torchscript_archive():
    """What `torch.load` takes for one. Newer torch cannot write a real one."""
    torch.save({}, stream := io.BytesIO())
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("archive/constants.pkl", b"")
    return stream.getvalue()
