"""Box arithmetic, compared with the sets of elements that the boxes stand for."""

import itertools
import math
import random

import torch
from hypothesis import given
from hypothesis import strategies as st

from dcp_ext.tensors.boxes import Box, Cut, boxes_of_cuts, boxes_of_range, fill, overlap

shapes = st.lists(st.integers(1, 5), max_size=3).map(tuple)


@st.composite
def box_in(draw, shape):
    starts = [draw(st.integers(0, extent)) for extent in shape]
    sizes = [draw(st.integers(0, extent - at)) for extent, at in zip(shape, starts, strict=True)]
    return Box(tuple(starts), tuple(sizes))


@st.composite
def shape_and_boxes(draw, fewest, most):
    shape = draw(shapes)
    return shape, draw(st.lists(box_in(shape), min_size=fewest, max_size=most))


def elements(box, shape):
    """Their row-major numbers, in order."""
    numbers = torch.arange(math.prod(shape)).view(shape)
    for dim, (start, size) in enumerate(zip(*box, strict=True)):
        numbers = numbers.narrow(dim, start, size)
    return numbers.flatten().tolist()


@given(shape_and_boxes(2, 2))
def test_an_intersection_has_the_common_elements(case):
    shape, (first, second) = case
    common = first.intersection(second)
    expected = sorted({*elements(first, shape)} & {*elements(second, shape)})
    assert (elements(common, shape) if common else []) == expected
    assert (common is None) == (not expected)


@given(shape_and_boxes(2, 2))
def test_a_relative_box_selects_the_same_elements_from_the_outer_one(case):
    shape, (outer, other) = case
    if inner := outer.intersection(other):
        part = outer.of(torch.arange(math.prod(shape)).view(shape))
        assert inner.relative_to(outer).of(part).flatten().tolist() == elements(inner, shape)


@given(shape_and_boxes(1, 1))
def test_a_span_runs_from_the_first_element_to_the_last(case):
    shape, [box] = case
    held = elements(box, shape)
    assert box.span(shape) == (range(held[0], held[-1] + 1) if held else range(0))


@given(shape_and_boxes(0, 5))
def test_boxes_overlap_if_an_element_is_in_two_and_fill_if_each_is_in_one(case):
    shape, boxes = case
    held = sorted(number for box in boxes for number in elements(box, shape))
    assert overlap(boxes) == (len(held) != len(set(held)))
    assert fill(boxes, math.prod(shape)) == (held == list(range(math.prod(shape))))


@given(shapes, st.data())
def test_a_grid_fills_its_tensor_and_no_cell_can_be_spared(shape, data):
    cuts = [sorted({0, extent, *data.draw(st.sets(st.integers(0, extent)))}) for extent in shape]
    cells = itertools.product(*map(itertools.pairwise, cuts))
    boxes = [Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in cells]
    assert fill(boxes, math.prod(shape))
    assert not fill(boxes[1:], math.prod(shape))


@given(shapes, st.data())
def test_the_boxes_of_a_range_hold_its_elements_in_order(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    boxes = list(boxes_of_range(shape, start, stop))
    assert [number for box in boxes for number in elements(box, shape)] == [*range(start, stop)]
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


def test_boxes_of_a_range_hold_exactly_its_elements_in_order():
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(0, 4))]
        start, stop = sorted(rng.randint(0, math.prod(shape)) for _ in range(2))
        numbers = torch.arange(math.prod(shape)).view(shape)
        boxes = boxes_of_range(shape, start, stop)
        assert [n for box in boxes for n in box.of(numbers).flatten()] == list(range(start, stop))


def chunk(tensor, parts, dim):
    chunks = list(tensor.chunk(parts, dim))
    return chunks + [tensor.narrow(dim, 0, 0)] * (parts - len(chunks))


@given(st.data(), st.lists(st.integers(1, 13), min_size=1, max_size=3))
def test_cuts_leave_what_chunking_leaves(data, shape):
    whole = local = torch.arange(math.prod(shape)).view(shape)
    cuts = []
    for _ in range(data.draw(st.integers(0, 3))):
        dim, parts = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.integers(1, 3))
        cuts.append(
            cut := Cut(dim, parts, *(data.draw(st.integers(*r)) for r in [(0, parts - 1), (1, 3)]))
        )
        groups = chunk(local, cut.groups, dim)
        local = torch.cat([chunk(group, parts, dim)[cut.part] for group in groups], dim)
    boxes = dict(boxes_of_cuts(shape, cuts))
    assert fill(list(boxes.values()), local.numel())
    for offsets, box in boxes.items():
        assert torch.equal(box.of(local), Box(offsets, box.sizes).of(whole))


@given(st.data(), st.lists(st.integers(1, 5), max_size=4), st.booleans())
def test_positions_are_located_in_a_tensor_that_holds_a_box(data, shape, is_transposed):
    offsets = [data.draw(st.integers(0, extent - 1)) for extent in shape]
    sizes = [data.draw(st.integers(1, n - at)) for n, at in zip(shape, offsets, strict=True)]
    box, whole = Box(tuple(offsets), tuple(sizes)), torch.arange(math.prod(shape)).view(shape)
    dims = list(range(len(shape)))[:: -1 if is_transposed else 1]
    part = box.of(whole).permute(dims).clone(memory_format=torch.contiguous_format).permute(dims)
    positions = whole.flatten()[:: data.draw(st.integers(1, 3))].contiguous().numpy()
    chosen, found = box.locate(positions, shape, part.stride())
    expected = sorted({*positions.tolist()} & {*part.flatten().tolist()})
    assert positions[chosen].tolist() == expected
    assert part.as_strided([part.numel()], [1])[found].tolist() == expected
