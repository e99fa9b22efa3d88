"""The schedule by which ranks pass stored pieces to each other."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from dcp_ext.format.buffers import MiB
from dcp_ext.torch_compat import StorageInfo

TRANSFER_SIZE = 32 * MiB

Link: TypeAlias = tuple[int, tuple[int, ...]]  # a source and a party


class Piece(NamedTuple):
    """The blocks of a stored item that hold `elements`, or with None all of its blocks."""

    key: str
    location: StorageInfo
    elements: range | None
    size: int  # an estimate


class Transfer(NamedTuple):
    """`source` reads the pieces and passes them to the others of the `party` that needs them.

    All ranks have their transfers in one common order, so none can wait in a cycle.
    """

    source: int
    party: tuple[int, ...]  # one object for all transfers that have it, so it is pickled once
    pieces: list[Piece]

    @property
    def receivers(self) -> list[int]:
        return [rank for rank in self.party if rank != self.source]


def in_common_order(pieces_by_link: Mapping[Link, list[Piece]]) -> list[Transfer]:
    """Batches the pieces and interleaves the sources, so that they all read at once."""
    by_source: dict[int, list[Transfer]] = defaultdict(list)
    parties: dict[tuple[int, ...], tuple[int, ...]] = {}
    for (source, party), pieces in pieces_by_link.items():
        transfers, size = by_source[source], math.inf
        for piece in pieces:
            if size + piece.size > TRANSFER_SIZE:
                transfers.append(Transfer(source, parties.setdefault(party, party), []))
                size = 0
            transfers[-1].pieces.append(piece)
            size += piece.size
    turns = sorted((turn, source) for source in by_source for turn in range(len(by_source[source])))
    return [by_source[source][turn] for turn, source in turns]


def connected_ranks(links: Iterable[Link]) -> list[tuple[int, ...]]:
    """The sets of ranks that need a common group. Gloo connects every pair within one."""
    sets: dict[int, frozenset[int]] = {}
    for source, party in links:
        ranks = {source, *party}
        if not ranks <= sets.get(source, frozenset()):
            joined = frozenset(ranks).union(*{sets[rank] for rank in ranks if rank in sets})
            sets.update(dict.fromkeys(joined, joined))
    return [tuple(sorted(ranks)) for ranks in set(sets.values())]
