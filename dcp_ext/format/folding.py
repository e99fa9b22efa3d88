"""Takes the top byte out of every element of a block, and puts it back, with XOR alone.

Joining byte planes widens every byte, which takes numpy twice as many passes. Here the block is cut
into as many rows as an element has bytes, with one byte between them. That puts them out of step,
so every column holds exactly one top byte. With the rows' differences, it gives the whole column.
"""

import numpy as np

from dcp_ext.format.buffers import Bytes

_WORDS = {width: np.dtype(f"<u{width}") for width in (2, 4, 8)}


def column_count(size: int, width: int) -> int:
    """How many top bytes are taken out of `size` bytes of elements with `width` bytes each."""
    return (size // width - 1) // 64 * 64


def fold(block: Bytes, width: int, tops: Bytes, rest: Bytes, scratch: Bytes) -> None:
    """Fills `tops`, and `rest` with everything else. `scratch` is as long as `tops`."""
    columns = len(tops)
    first, step, spare = block[:columns], columns + 1, rest[(width - 1) * columns :]
    for row in range(1, width):
        difference = rest[(row - 1) * columns : row * columns]
        np.bitwise_xor(first, block[row * step : row * step + columns], out=difference)
        change = _at_tops_of(row, difference, width, scratch)
        np.bitwise_xor(first if row == 1 else tops, change, out=tops)
        spare[row - 1] = block[row * step - 1]
    spare[width - 1 :] = block[width * step - 1 :]


def unfold(block: Bytes, width: int, rest: Bytes) -> None:
    """Fills `block`, which starts with the top bytes."""
    columns = len(block) - len(rest)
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
