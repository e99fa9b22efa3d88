import random
import struct

import numpy as np
import pytest
import torch
import zstandard

from dcp_ext import CorruptCheckpointError, UnsupportedFormatError
from dcp_ext.format.codec import Codec
from dcp_ext.tensors.buffers import Arena, as_bytes, empty_bytes
from tests.support import weights

PLANES, FOLDED = 1, 2


def bytes_of(tensor):
    return tensor.view(torch.uint8).numpy()


def encoded(tensor):
    return np.concatenate(Codec().encode(bytes_of(tensor), tensor.itemsize, Arena(1)))


def decoded(frame, size):
    out = empty_bytes(size)
    Codec().decode(frame, out)
    return out.tobytes()


def gaussian(count, dtype, scale=0.02, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(count, generator=generator, dtype=torch.float64) * scale).to(dtype)


@pytest.mark.parametrize("planes", [1, 2, 4, 8])
@pytest.mark.parametrize("kind", ["noise", "zeros", "floats", "counting"])
def test_frames_round_trip(planes, kind):
    data = {
        "noise": random.Random(0).randbytes(80_000),
        "zeros": bytes(80_000),
        "floats": weights(20_000).numpy().tobytes(),
        "counting": np.arange(10_000).tobytes(),
    }[kind]
    frame = np.concatenate(Codec().encode(as_bytes(data), planes, Arena(1)))
    out = empty_bytes(len(data))
    Codec().decode(frame, out)
    assert out.tobytes() == data
    assert len(frame) <= len(data) + 12


def test_a_cut_frame_is_refused():
    data = as_bytes(weights(5000).numpy().tobytes())
    frame = np.concatenate(Codec().encode(data, 4, Arena(1)))
    for size in (0, 5, 12, 20, len(frame) - 1):
        with pytest.raises(CorruptCheckpointError):
            Codec().decode(frame[:size], empty_bytes(len(data)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_weights_of_any_scale_and_length_are_folded_with_their_outliers(dtype):
    rng = random.Random(0)
    for seed in range(25):
        tensor = gaussian(rng.randint(33_000, 70_000), dtype, 10 ** rng.uniform(-30, 30), seed)
        for special in (0.0, -0.0, float("inf"), -float("inf"), float("nan")):
            tensor[rng.choice([0, -1, len(tensor) // 2, rng.randrange(len(tensor))])] = special
        frame = encoded(tensor)
        assert decoded(frame, tensor.nbytes) == bytes_of(tensor).tobytes()
        assert frame[0] == FOLDED or dtype == torch.float64


def test_outliers_that_the_sample_misses_are_stored_in_planes():
    tensor = gaussian(65_536, torch.bfloat16)
    tensor[1::17] = 0  # The sample has every 17th element, from the first.
    taken = []
    arena = Arena(0, lambda size: taken.append(size) or empty_bytes(size))
    frame = np.concatenate(Codec().encode(bytes_of(tensor), 2, arena))
    assert (frame[0], decoded(frame, tensor.nbytes)) == (PLANES, bytes_of(tensor).tobytes())
    assert sum(taken) == tensor.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_folded_frame_is_what_the_format_says(dtype):
    tensor, width = gaussian(40_001, dtype), dtype.itemsize
    tensor[7] = 1e30
    body, size = encoded(tensor)[12:].tobytes(), tensor.nbytes
    columns = (size // width - 1) // 64 * 64
    base, count = struct.unpack_from("<BI", body, size - columns)
    table = body[size - columns + 5 :]
    pairs = zstandard.decompress(table[5 * count :])
    tops = [(pair & 0x80) + base + (pair & 7) for pair in pairs]
    tops += [(pair & 0x40) * 2 + base + (pair >> 3 & 7) for pair in pairs]
    for number, place in enumerate(struct.unpack_from(f"<{count}I", table)):
        tops[place] = table[4 * count + number]

    raw = bytes_of(tensor).tobytes()
    rows = [raw[row * (columns + 1) :][:columns] for row in range(width)]
    differences = bytes(a ^ b for row in rows[1:] for a, b in zip(rows[0], row, strict=True))
    between = bytes(raw[row * (columns + 1) - 1] for row in range(1, width))
    assert count
    assert tops == [rows[(width - 1 - column) % width][column] for column in range(columns)]
    assert body[: size - columns] == differences + between + raw[width * (columns + 1) - 1 :]


def test_a_device_gets_a_folded_frame_as_one_plane():
    tensor = gaussian(40_000, torch.bfloat16)
    out = empty_bytes(tensor.nbytes)
    assert Codec().decode_split(encoded(tensor), out) == 1
    assert out.tobytes() == bytes_of(tensor).tobytes()


def with_body(body, planes=2, size=80_000, encoding=FOLDED):
    return as_bytes(struct.pack("<HHII", encoding, planes, size, len(body)) + body)


def test_each_malformed_folded_frame_is_refused():
    rest, pairs = bytes(80_000 - 39_936), zstandard.compress(bytes(39_936 // 2))
    no_outliers, noise = bytes(5), zstandard.compress(random.Random(0).randbytes(39_936 // 2))
    assert decoded(with_body(rest + no_outliers + pairs), 80_000) == bytes(80_000)
    for body, cause in [
        (rest[:100], "ends inside its outliers"),
        (rest + struct.pack("<BI", 0, 1 << 31) + pairs, "ends inside its outliers"),
        (rest + struct.pack("<BIIB", 0, 1, 39_936, 0) + pairs, "outside its block"),
        (rest + no_outliers + zstandard.compress(bytes(39_936)), "wrong size"),
        (rest + no_outliers + noise[:-9], "wrong size"),
        (rest + no_outliers, "does not decompress"),
    ]:
        with pytest.raises(CorruptCheckpointError, match=cause):
            decoded(with_body(body), 80_000)
    for planes, size in [(1, 80_000), (3, 80_000), (2, 128), (2, 0)]:
        with pytest.raises(CorruptCheckpointError, match="planes"):
            decoded(with_body(b"", planes, size), size)


def test_a_later_encoding_is_refused_by_number():
    with pytest.raises(UnsupportedFormatError, match="encoding 3 needs a newer"):
        decoded(with_body(b"", encoding=3), 80_000)
