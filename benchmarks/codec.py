"""The codec against ZipNN and blosc2, where installed, on one core and real weights."""

import argparse
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import states
from benchmarks.measure import with_spread
from dcp_ext.format.codec import Codec
from dcp_ext.tensors.buffers import LARGE_BLOCK_SIZE, Arena, Bytes, MiB, cut

# Compresses data to a list of buffers, and fills an array from such a list.
Pair = tuple[Callable[[Bytes], list[Any]], Callable[[list[Any], Bytes], object]]


def ours(dtype: torch.dtype, size: int, *, folds: bool) -> Pair:
    block, task = LARGE_BLOCK_SIZE, 4 * LARGE_BLOCK_SIZE
    codec, arena, store = Codec(block, folds=folds), Arena(task), Arena(size + MiB)

    def compress(data: Bytes) -> list[Any]:
        frames = []
        store.reset()
        for span in cut(data, task):
            for parts in codec.encode_blocks(span, block, dtype.itemsize, arena):
                frames.append(np.concatenate(parts, out=store.take(sum(map(len, parts)))))
            arena.reset()
        return frames

    def decompress(frames: list[Any], out: Bytes) -> None:
        for frame, place in zip(frames, cut(out, block), strict=True):
            codec.decode(frame, place)

    return compress, decompress


def zipnn(dtype: torch.dtype, piece: int) -> Pair:
    from zipnn import ZipNN

    codec = ZipNN(bytearray_dtype=str(dtype).removeprefix("torch."), threads=1)

    def compress(data: Bytes) -> list[Any]:
        # It reorders the bits of its input in place, so it needs a copy of live weights.
        starts = range(0, len(data), piece)
        return [codec.compress(bytearray(data[start : start + piece].data)) for start in starts]

    def decompress(pieces: list[Any], out: Bytes) -> None:
        for number, each in enumerate(pieces):
            out[number * piece : (number + 1) * piece] = np.frombuffer(codec.decompress(each), "u1")

    return compress, decompress


def blosc2(dtype: torch.dtype) -> Pair:
    import blosc2

    options = {"codec": blosc2.Codec.ZSTD, "clevel": 1, "typesize": dtype.itemsize, "nthreads": 1}
    return (
        lambda data: [blosc2.compress2(data, **options)],
        lambda pieces, out: blosc2.decompress2(pieces[0], dst=out, nthreads=1),
    )


def codecs(dtype: torch.dtype, size: int) -> Iterator[tuple[str, Pair]]:
    yield "dcp_ext, folded", ours(dtype, size, folds=True)
    yield "dcp_ext, in planes", ours(dtype, size, folds=False)
    if importlib.util.find_spec("zipnn"):
        for mib in (1, 64):
            yield f"ZipNN, {mib} MiB a call", zipnn(dtype, mib * MiB)
    if importlib.util.find_spec("blosc2"):
        yield "blosc2, shuffle and zstd 1", blosc2(dtype)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.codec", description=__doc__)
    parser.add_argument("--model", default=states.DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    state = states.model_state(arguments.model, torch.device("cpu"), shard=False, optimizer=False)
    weights = torch.cat([tensor.flatten() for tensor in states.local_tensors(state)])
    data = weights.view(torch.uint8).numpy()
    out = np.zeros_like(data)
    contenders = dict(codecs(weights.dtype, len(data)))
    rounds: dict[str, list[tuple[float, float, float]]] = {name: [] for name in contenders}
    for _ in range(arguments.repeats + 1):
        for name, (compress, decompress) in contenders.items():
            out[:] = 0
            started = time.perf_counter()
            stored = compress(data)
            between = time.perf_counter()
            decompress(stored, out)
            ended = time.perf_counter()
            if not np.array_equal(out, data):
                raise SystemExit(f"{name} gave wrong values")
            rounds[name].append((sum(map(len, stored)), between - started, ended - between))
    print(f"{arguments.model}, {weights.dtype}: size, GB/s compressing and decompressing")
    for name, measured in rounds.items():
        sizes, *seconds = zip(*measured[1:], strict=True)
        rates = (with_spread([len(data) / each / 1e9 for each in of_step]) for of_step in seconds)
        print(f"{name:28}", f"{sizes[0] / len(data):.4f}", *rates)


if __name__ == "__main__":
    main()
