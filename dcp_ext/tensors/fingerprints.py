"""Digests by which ranks learn whether values are the same, without sending them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import xxhash

from dcp_ext.tensors.boxes import Box, boxes_of_range
from dcp_ext.tensors.buffers import MiB, checksum, checksum_of
from dcp_ext.tensors.views import INTEGER_OF_SIZE, DeviceBytes, copy_range, memory_of

Key = TypeVar("Key")

_SLAB_SIZE = 8 * MiB
_ROW = 32 * 1024  # words that a device sums into one number
_WORDS_AT_ONCE = 256 * 1024
# Odd 64-bit constants, as signed integers: those of the SplitMix64 generator.
_STEP = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXES = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


def fingerprint_tensors(tensors: Mapping[Key, torch.Tensor]) -> dict[Key, int]:
    """64 bits for each dense tensor, over its dtype, shape and raw bits in row-major order.

    They can be compared only between tensors on the same kind of device.
    """
    digests = {key: _host_digest(tensor) for key, tensor in tensors.items() if tensor.is_cpu}
    for device in {tensor.device for key, tensor in tensors.items() if key not in digests}:
        there = {key: tensor for key, tensor in tensors.items() if tensor.device == device}
        digests |= zip(there, device_digests(list(there.values())), strict=True)
    return {
        key: checksum_of(f"{tensor.dtype}{tuple(tensor.shape)}{digests[key]}".encode())
        for key, tensor in tensors.items()
    }


def _host_digest(tensor: torch.Tensor) -> int:
    if (memory := memory_of(tensor)) is not None:
        return checksum([memory])
    hasher = xxhash.xxh3_64()
    for start in range(0, tensor.nbytes, _SLAB_SIZE):
        slab = torch.empty(min(_SLAB_SIZE, tensor.nbytes - start), dtype=torch.uint8, device="cpu")
        copy_range(tensor, start, slab)
        hasher.update(slab.numpy().data)
    return hasher.intdigest()


def device_digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Digests of tensors on one device, which is waited for once.

    The device multiplies each row of 16-bit words by fixed, random-looking 64-bit factors and sums
    it, which takes few kernels. Two different rows have the same sum with a chance below 2**-48.
    """
    factors = _mixed(torch.arange(1, _ROW + 1, device=tensors[0].device) * _STEP)
    sums, edges = [factors[:0]], [0]
    for tensor in map(DeviceBytes, tensors):
        for start in range(0, tensor.size, 2 * _SLAB_SIZE):
            size = min(2 * _SLAB_SIZE, tensor.size - start)
            new = torch.zeros if size % (2 * _ROW) else torch.empty
            rows = new((-(-size // (2 * _ROW)), _ROW), dtype=torch.int16, device=tensor.device)
            sums.append((tensor.gather(start, start + size, rows) * factors).sum(1))
        edges.append(edges[-1] - (-tensor.size // (2 * _ROW)))
    on_host = torch.cat(sums).cpu().numpy()
    return [checksum_of(on_host[a:b].tobytes()) for a, b in itertools.pairwise(edges)]


def summable_digest(shard: torch.Tensor, box: Box, shape: Sequence[int]) -> int:
    """A shard's digest. The sum over a tensor's shards, mod 2**64, is that of any sharding."""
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


def digests_of_words(
    positions: npt.NDArray[np.int64], words: npt.NDArray[Any], edges: Sequence[int]
) -> list[int]:
    """A digest of the unsigned words between each two `edges`. Those of parts add up mod 2**64."""
    totals = [0] * (len(edges) - 1)
    for start in range(0, len(words), _WORDS_AT_ONCE):
        part = slice(start, start + _WORDS_AT_ONCE)
        mixed = (positions[part] + 1).view(np.uint64)
        mixed *= _STEP % (1 << 64)
        mixed += words[part]
        shifted = np.empty_like(mixed)
        for shift, factor in _MIXES:
            mixed ^= np.right_shift(mixed, shift, out=shifted)
            mixed *= factor % (1 << 64)
        mixed ^= np.right_shift(mixed, 31, out=shifted)
        spans = itertools.pairwise(min(max(edge - start, 0), len(mixed)) for edge in edges)
        firsts = {at: low for at, (low, high) in enumerate(spans) if low < high}
        sums = np.add.reduceat(mixed, [*firsts.values()]).tolist()
        for at, each in zip(firsts, sums, strict=True):
            totals[at] += each
    return [total % (1 << 64) for total in totals]


def _mixed(words: torch.Tensor) -> torch.Tensor:
    """SplitMix64's output function, which overwrites `words`."""
    for shift, factor in _MIXES:
        words ^= _logical_shift(words, shift)
        words *= factor
    return words ^ _logical_shift(words, 31)


def _logical_shift(words: torch.Tensor, shift: int) -> torch.Tensor:
    return (words >> shift) & ((1 << 64 - shift) - 1)
