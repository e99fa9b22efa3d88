"""Digests by which ranks learn whether values are the same, without sending them."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import xxhash

from dcp_ext.tensors.boxes import Box, boxes_of_range
from dcp_ext.tensors.buffers import MiB, checksum, checksum_of
from dcp_ext.tensors.views import INTEGER_OF_SIZE, copy_range, memory_of

Key = TypeVar("Key")

_SLAB_SIZE = 8 * MiB
_WORDS_IN_CACHE = 32 * 1024
# Odd 64-bit constants, as signed integers: those of the SplitMix64 generator.
_STEP = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXES = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


def fingerprint_tensors(tensors: dict[Key, torch.Tensor]) -> dict[Key, int]:
    """64 bits for each dense tensor, over its dtype, shape and raw bits in row-major order."""
    # Every kernel is queued before the first result is waited for.
    digests = {
        key: _host_digest(tensor) if tensor.is_cpu else device_digest(tensor)
        for key, tensor in tensors.items()
    }
    return {
        key: checksum_of(f"{tensor.dtype}{tuple(tensor.shape)}{int(digests[key])}".encode())
        for key, tensor in tensors.items()
    }


def fingerprint_of(tensor: torch.Tensor) -> int:
    """To be compared with another of the same form, on the same kind of device."""
    return _host_digest(tensor) if tensor.is_cpu else int(device_digest(tensor))


def _host_digest(tensor: torch.Tensor) -> int:
    if (memory := memory_of(tensor)) is not None:
        return checksum([memory])
    hasher = xxhash.xxh3_64()
    for start in range(0, tensor.nbytes, _SLAB_SIZE):
        slab = torch.empty(min(_SLAB_SIZE, tensor.nbytes - start), dtype=torch.uint8, device="cpu")
        copy_range(tensor, start, slab)
        hasher.update(slab.numpy().data)
    return hasher.intdigest()


def device_digest(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of a mix of each 64-bit word with its position, from elementwise kernels alone."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, tensor.nbytes, _SLAB_SIZE):
        size = min(_SLAB_SIZE, tensor.nbytes - start)
        slab = torch.zeros(size + -size % 8, dtype=torch.uint8, device=tensor.device)
        copy_range(tensor, start, slab[:size])
        words = slab.view(torch.int64)
        first = start // 8 + 1
        words += torch.arange(first, first + len(words), device=tensor.device) * _STEP
        total += _mixed(words).sum()
    return total


def summable_digest(shard: torch.Tensor, box: Box, shape: Sequence[int]) -> int:
    """Summed over a tensor's shards modulo 2**64, it is the same under every sharding."""
    total = torch.zeros((), dtype=torch.int64, device=shard.device)
    bits = torch.view_as_real(shard.resolve_conj()) if shard.is_complex() else shard[..., None]
    for start in range(0, box.volume, _SLAB_SIZE // 8):
        for part in boxes_of_range(box.sizes, start, min(start + _SLAB_SIZE // 8, box.volume)):
            words = part.of(bits).view(INTEGER_OF_SIZE[bits.itemsize]).to(torch.int64, copy=True)
            firsts = (*map(int.__add__, box.offsets, part.offsets), 0)
            stride = 1
            for dim, extent in reversed(list(enumerate((*shape, bits.shape[-1])))):
                indices = torch.arange(words.shape[dim], device=shard.device) + firsts[dim]
                words += (indices * stride * _STEP).view(-1, *[1] * (len(shape) - dim))
                stride *= extent
            total += _mixed(words).sum()
    return int(total)


def digest_of_words(positions: npt.NDArray[np.int64], words: npt.NDArray[Any]) -> int:
    """Of some unsigned words. It can be summed over parts of them, modulo 2**64."""
    total = 0
    for start in range(0, len(words), _WORDS_IN_CACHE):
        part = slice(start, start + _WORDS_IN_CACHE)
        mixed = (positions[part] + 1).view(np.uint64)
        mixed *= _STEP % (1 << 64)
        mixed += words[part]
        for shift, factor in _MIXES:
            mixed ^= mixed >> shift
            mixed *= factor % (1 << 64)
        mixed ^= mixed >> 31
        total += int(mixed.sum())
    return total % (1 << 64)


def _mixed(words: torch.Tensor) -> torch.Tensor:
    for shift, factor in _MIXES:
        words ^= _logical_shift(words, shift)
        words *= factor
    return words ^ _logical_shift(words, 31)


def _logical_shift(words: torch.Tensor, shift: int) -> torch.Tensor:
    return (words >> shift) & ((1 << 64 - shift) - 1)
