"""Folded frames: takes the top byte out of every element of a block, and packs two into one.

Joining byte planes widens every byte, which takes numpy twice as many passes. Here the block is cut
into as many rows as an element has bytes, with one byte between them. That puts them out of step,
so every column holds exactly one top byte. With the rows' differences, it gives the whole column.
Packing the top bytes in pairs then halves the symbols that zstd has to code.
"""

import struct

import numpy as np

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.tensors.buffers import Bytes, as_bytes

_WORDS = {width: np.dtype(f"<u{width}") for width in (2, 4, 8)}

_HEADER = struct.Struct("<BI")  # base, number of outliers
_PLACE = np.dtype("<u4")
_SIGN, _STEPS, _OUT_OF_REACH = 0x80, 0x07, 0x78
_BYTES_PER_OUTLIER = 1024  # With more outliers, their list would add 0.25% to a bf16 block.


def column_count(size: int, width: int) -> int:
    """How many top bytes are taken out of `size` bytes of elements with `width` bytes each."""
    return (size // width - 1) // 64 * 64


def fold(block: Bytes, width: int, tops: Bytes, rest: Bytes, scratch: Bytes) -> None:
    """Puts the top bytes of `block` into `tops`, and all else into `rest`."""
    columns = len(tops)  # and so is the length of `scratch`
    first, step, spare = block[:columns], columns + 1, rest[(width - 1) * columns :]
    for row in range(1, width):
        difference = rest[(row - 1) * columns : row * columns]
        np.bitwise_xor(first, block[row * step : row * step + columns], out=difference)
        change = _at_tops_of(row, difference, width, scratch)
        np.bitwise_xor(first if row == 1 else tops, change, out=tops)
        spare[row - 1] = block[row * step - 1]
    spare[width - 1 :] = block[width * step - 1 :]


def unfold(block: Bytes, width: int, rest: Bytes) -> None:
    """Undoes `fold` in `block`, which starts with the top bytes."""
    columns = block.size - rest.size
    first, step, spare = block[:columns], columns + 1, rest[(width - 1) * columns :]
    differences = [rest[row * columns : (row + 1) * columns] for row in range(width - 1)]
    for row, difference in enumerate(differences, 1):
        first ^= _at_tops_of(row, difference, width, block[columns : 2 * columns])
    for row, difference in enumerate(differences, 1):
        np.bitwise_xor(first, difference, out=block[row * step : row * step + columns])
        block[row * step - 1] = spare[row - 1]
    block[width * step - 1 :] = spare[width - 1 :]


def _at_tops_of(row: int, difference: Bytes, width: int, out: Bytes) -> Bytes:
    """`difference`, with zeros in the columns whose top byte is in another row."""
    words = _WORDS[width]
    np.bitwise_and(difference.view(words), 0xFF << 8 * (width - 1 - row), out=out.view(words))
    return out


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
    if len(places) > tops.size // _BYTES_PER_OUTLIER:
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
    count = _HEADER.unpack_from(data.data)[1] if data.size >= _HEADER.size else 0
    size = _HEADER.size + count * (_PLACE.itemsize + 1)
    if data.size < size:
        raise CorruptCheckpointError("a frame ends inside its outliers")
    return data[:size], data[size:]


def unpack(tops: Bytes, table: Bytes) -> None:
    """Undoes `pack` in `tops`, whose first half holds the pairs."""
    base, count = _HEADER.unpack_from(table.data)
    pairs, second = tops[: tops.size // 2], tops[tops.size // 2 :]
    # The second's sign goes to the top, where a signed shift leaves it as its steps come down.
    signed = np.add(pairs, pairs, out=second).view(np.int8)
    signed >>= 4
    tops &= _SIGN | _STEPS
    tops += base
    values_at = table.size - count
    try:
        tops.put(table[_HEADER.size : values_at].view(_PLACE), table[values_at:])
    except IndexError:
        raise CorruptCheckpointError("an outlier lies outside its block") from None
