"""Traced operations against the same operations on real tensors."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.fingerprints import summable_digest
from dcp_ext.tensors.pieces import Traced, reoriented


@given(st.data())
def test_the_pieces_make_up_what_torch_would_have_made(data):
    source = torch.arange(24).view(2, 3, 4)
    pair = [source, Traced.of("w", source.dtype, source.shape)]
    for _ in range(data.draw(st.integers(0, 5))):
        a, b = (data.draw(st.integers(-pair[0].ndim, pair[0].ndim - 1)) for _ in "ab")
        operations = [
            lambda t, a=a, b=b: torch.transpose(t, a, b).contiguous(),
            lambda t, a=a: torch.cat(torch.chunk(t, 2, dim=a)[::-1], dim=a),
            lambda t, a=a: torch.split(t, 2, dim=a)[-1],
            lambda t, a=a, b=b: torch.stack([c.squeeze(a) for c in t.split(1, a)], dim=b),
            lambda t, a=a: torch.stack([t, t], dim=a),
        ]
        pair = list(map(data.draw(st.sampled_from(operations)), pair))
    expected, traced = pair
    built = torch.full(traced.shape, -1)
    for piece in traced.pieces:
        piece.box.of(built).copy_(reoriented(piece.source.of(source), piece.dims))
        back = piece.reversed()
        assert torch.equal(reoriented(back.source.of(expected), back.dims), back.box.of(source))
    assert torch.equal(built, expected)


def test_a_summable_digest_ignores_the_sharding_and_notices_a_swap():
    def digest(tensor, *boxes):
        return sum(summable_digest(box.of(tensor), box, (4, 6)) for box in boxes) % 2**64

    whole, tensor = Box.whole((4, 6)), torch.arange(24.0).view(4, 6)
    rows, columns = (
        [Box((0, 0), (1, 6)), Box((1, 0), (3, 6))],
        [Box((0, n), (4, 3)) for n in (0, 3)],
    )
    assert digest(tensor, whole) == digest(tensor, *rows) == digest(tensor, *columns)
    assert digest(tensor.flip(1), whole) != digest(tensor, whole)
