"""Who writes each range of an export's files, and who sends it what. It does no I/O."""

import bisect
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import BLOCK_SIZE, MiB
from dcp_ext.tensors.pieces import Dims, Traced
from dcp_ext.tensors.tree import TensorStub

# The ranks meet after a writer's threads have each written this much, so that none waits long.
ROUND_SIZE = 64 * MiB
# An NFS client may send a whole cached page for a write to a part of it, with zeros in place of
# other clients' bytes. So each page of a file has one writer. This is Linux's largest usual page.
PAGE_SIZE = 64 * 1024


class Part(NamedTuple):
    """A `box` of a file's tensor, which is the box `local` of a shard, reoriented by `dims`."""

    box: Box
    holders: tuple[tuple[int, int], ...]  # ranks that have equal shards, each with its number there
    local: Box
    dims: Dims

    @classmethod
    def of_shard(cls, box: Box, *holders: tuple[int, int]) -> "Part":
        return cls(box, holders, Box.whole(box.sizes), (*range(len(box.sizes)),))


@dataclass(frozen=True, eq=False)
class Distributed(TensorStub):
    """A tensor whose parts lie on the ranks. Its dtype may differ from theirs."""

    parts: tuple[Part, ...]


def assembled(traced: Traced, sources: Mapping[str, Distributed]) -> Distributed:
    """Returns a file's tensor, given its pieces of `sources`, whose parts are whole shards."""
    parts = (
        Part(found.box, part.holders, found.source.relative_to(part.box), found.dims)
        for piece in traced.pieces
        for part in sources[piece.key].parts
        if (found := piece.from_within(part.box))
    )
    return Distributed(traced.dtype, tuple(traced.shape), tuple(parts))


class Span(NamedTuple):
    """Whole blocks of one tensor, which one rank puts together, checksums and writes.

    If it begins on another writer's page, that writer gets those bytes as a *seam*: a further span,
    which is written and not checksummed.
    """

    file: str
    offset: int  # in the file's data
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    elements: range
    writer: int
    parts: list[Part]  # each with the one holder that provides it
    skipped: int = 0  # the bytes at its start that its seam writes
    is_seam: bool = False

    @property
    def size(self) -> int:
        return len(self.elements) * self.dtype.itemsize

    @property
    def written_size(self) -> int:
        return self.size - self.skipped


Rounds: TypeAlias = list[list[Span]]


def plan_export(
    files: Mapping[str, Mapping[str, Distributed]],
    header_sizes: Mapping[str, int],
    writers: Sequence[int],
    world_size: int,
    span_size: int,
    *,
    one_writer_each: bool,
    threads: int = 1,
    files_at_once: int = 1,
) -> list[Rounds]:
    """Returns each rank's spans, as writer or sender, in one common order, so none can deadlock.

    With `one_writer_each`, a file's spans go to one of `writers`, in the order of the bytes.
    Otherwise `files_at_once` files take turns, since each takes only one write at a time.
    """
    turns, in_turns = itertools.count(), list[tuple[tuple[int, float], Span]]()
    for number, (file, owner) in enumerate(zip(files, itertools.cycle(writers))):
        spans = _spans_of(file, files[file], span_size, owner)
        size = sum(tensor.size for tensor in files[file].values())
        if one_writer_each:
            spans = (_with_writer(span, owner, next(turns)) for span in spans)
        else:
            spans = _shared_among(writers, spans, header_sizes[file], turns)
        batch = number if one_writer_each else number // files_at_once
        in_turns += (((batch, span.offset / size), span) for span in spans)
    ordered = [span for _, span in sorted(in_turns, key=operator.itemgetter(0))]
    return _in_rounds(ordered, world_size, ROUND_SIZE * (1 if one_writer_each else threads))


def _spans_of(
    file: str, tensors: Mapping[str, Distributed], span_size: int, writer: int
) -> Iterator[Span]:
    offset = 0
    for key, tensor in tensors.items():
        for elements, parts in _cut(tensor, span_size):
            span = Span(file, offset, key, tensor.dtype, tensor.shape, elements, writer, parts)
            offset += span.size
            yield span


def _shared_among(
    writers: Sequence[int], spans: Iterable[Span], header_size: int, turns: Iterator[int]
) -> Iterator[Span]:
    """Gives each of a file's spans to a rank that holds most of it, if that one may write.

    A page is written by the writer of its first byte. For the header's pages, that is rank 0.
    """
    may_write, page_writer = set(writers), 0
    for span, turn in zip(spans, turns, strict=False):
        left_on_page, writer = -(header_size + span.offset) % PAGE_SIZE, page_writer
        if span.size > left_on_page:
            most = max(span.parts, key=functools.partial(_share, span.shape, span.elements))
            writer = most.holders[turn % len(most.holders)][0]
            writer = writer if writer in may_write else writers[turn % len(writers)]
        yield from _with_seam(_with_writer(span, writer, turn), left_on_page, page_writer)
        page_writer = writer


def _in_rounds(spans: Iterable[Span], world_size: int, round_size: int) -> list[Rounds]:
    """Lists each span for its writer and its senders, so that all writers advance together."""
    written, timeline = Counter[int](), list[tuple[int, Span]]()
    for span in spans:
        timeline.append((written[span.writer], span))
        written[span.writer] += span.written_size
    count = -(-max(written.values(), default=0) // round_size)
    plans: list[Rounds] = [[[] for _ in range(count)] for _ in range(world_size)]
    for position, span in sorted(timeline, key=operator.itemgetter(0)):
        plans[span.writer][position // round_size].append(span)
        for part in span.parts:
            if (sender := part.holders[0][0]) != span.writer:
                plans[sender][position // round_size].append(span._replace(parts=[part]))
    return plans


def _cut(tensor: Distributed, span_size: int) -> Iterator[tuple[range, list[Part]]]:
    """Cuts a tensor into spans, and where each part begins, so that little has to travel."""
    itemsize = tensor.dtype.itemsize
    count, block = tensor.size // itemsize, BLOCK_SIZE // itemsize
    reaches = [part.box.span(tensor.shape) for part in tensor.parts]
    starts = {reach.start - reach.start % block for reach in reaches}
    edges = [*sorted({*range(0, count, span_size // itemsize), *starts}), count]
    touching: list[list[Part]] = [[] for _ in edges[1:]]
    for part, reach in zip(tensor.parts, reaches, strict=True):
        for at in range(
            bisect.bisect(edges, reach.start) - 1, bisect.bisect_left(edges, reach.stop)
        ):
            touching[at].append(part)
    return zip(itertools.starmap(range, itertools.pairwise(edges)), touching, strict=True)


def _with_seam(span: Span, left_on_page: int, page_writer: int) -> list[Span]:
    """Splits off what lies on another writer's page. It takes the same holders' bytes."""
    if not left_on_page or span.writer == page_writer:
        return [span]
    elements = span.elements[: left_on_page // span.dtype.itemsize]
    parts = [part for part in span.parts if _share(span.shape, elements, part) > 0]
    seam = span._replace(elements=elements, writer=page_writer, parts=parts, is_seam=True)
    return [seam, span._replace(skipped=seam.size)]


def _share(shape: Sequence[int], elements: range, part: Part) -> int:
    """Returns how many of `elements` lie between the first and the last of `part`."""
    reach = part.box.span(shape)
    return min(reach.stop, elements.stop) - max(reach.start, elements.start)


def _with_writer(span: Span, writer: int, turn: int) -> Span:
    """Takes each part from `writer` if it has that, and otherwise from the holders in turn."""
    parts = []
    for part in span.parts:
        at = bisect.bisect_left(part.holders, (writer,))
        is_writers = at < len(part.holders) and part.holders[at][0] == writer
        holder = part.holders[at if is_writers else turn % len(part.holders)]
        parts.append(part._replace(holders=(holder,)))
    return span._replace(writer=writer, parts=parts)
