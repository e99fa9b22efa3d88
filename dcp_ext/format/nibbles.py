"""The top bytes of floats, two to a byte, which halves the symbols that zstd has to code.

Such a byte is a sign and seven bits of exponent. In most tensors nearly all exponents are among
eight neighbours, so three bits above a base say which. The few others are listed as outliers.
"""

import struct

import numpy as np

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.buffers import Bytes, as_bytes

_HEADER = struct.Struct("<BI")  # base, number of outliers
_PLACE = np.dtype("<u4")
_SIGN, _STEPS, _OUT_OF_REACH = 0x80, 0x07, 0x78
_BYTES_PER_OUTLIER = 1024  # With more outliers, their list would add 0.25% to a bf16 block.


def base_for(sample: Bytes) -> int | None:
    """The base that suits the most top bytes, unless it would leave too many outliers."""
    counts = np.bincount(sample & (_SIGN - 1), minlength=_SIGN)
    reached = np.convolve(counts, np.ones(_STEPS + 1, int), "valid")
    base = int(reached.argmax())
    return base if len(sample) - reached[base] <= len(sample) // _BYTES_PER_OUTLIER else None


def pack(tops: Bytes, base: int, scratch: Bytes) -> Bytes | None:
    """Packs `tops` into its own first half, and returns the table of its base and outliers.

    None if there are too many. `scratch` is as long as `tops`.
    """
    tops -= base
    np.bitwise_and(tops, _OUT_OF_REACH, out=scratch)
    places = np.flatnonzero(np.not_equal(scratch, 0, out=scratch.view(bool)))
    if len(places) > len(tops) // _BYTES_PER_OUTLIER:
        return None
    values = tops[places] + base
    tops[places] = 0
    # The second byte's sign and steps go into the four bits between the first's.
    first, second = tops.reshape(2, -1)
    first |= np.multiply(second, 8, out=scratch[: len(second)])
    second &= _SIGN
    second >>= 1
    first |= second
    return as_bytes(_HEADER.pack(base, len(places)) + places.astype(_PLACE).tobytes() + values.data)


def split_off_table(data: Bytes) -> tuple[Bytes, Bytes]:
    """The table at the start of `data`, and what follows it."""
    count = _HEADER.unpack_from(data.data)[1] if len(data) >= _HEADER.size else 0
    size = _HEADER.size + count * (_PLACE.itemsize + 1)
    if len(data) < size:
        raise CorruptCheckpointError("a frame ends inside its outliers")
    return data[:size], data[size:]


def unpack(tops: Bytes, table: Bytes) -> None:
    """Fills `tops` from its own first half."""
    base, count = _HEADER.unpack_from(table.data)
    pairs, second = tops[: len(tops) // 2], tops[len(tops) // 2 :]
    # The second's sign goes to the top, where a signed shift leaves it as its steps come down.
    signed = np.add(pairs, pairs, out=second).view(np.int8)
    signed >>= 4
    tops &= _SIGN | _STEPS
    tops += base
    values_at = len(table) - count
    try:
        tops.put(table[_HEADER.size : values_at].view(_PLACE), table[values_at:])
    except IndexError:
        raise CorruptCheckpointError("an outlier lies outside its block") from None
