"""Puts the spans of an export together, from the parts that the ranks hold."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from dcp_ext.audit.operation import progress_bar
from dcp_ext.distributed.collective import FirstFailure, RankGroup
from dcp_ext.distributed.point_to_point import MESSAGE_SIZE, Peers
from dcp_ext.engine.pipeline import Pipeline, Task, Worker
from dcp_ext.engine.resources import Budget, fair_share
from dcp_ext.full_state.export_plan import Distributed, Part, Rounds, Span, plan_export
from dcp_ext.pauses import autograd_paused
from dcp_ext.state.export_casts import check_export_cast
from dcp_ext.tensors.boxes import Box, boxes_of_range
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, checksum, cut, empty_bytes
from dcp_ext.tensors.devices import DeviceStream, await_copies, stream_for
from dcp_ext.tensors.pieces import reoriented
from dcp_ext.tensors.views import bytes_of, copy_whole, memory_of

Checksums: TypeAlias = dict[tuple[str, int], list[int]]  # of each span, by its file and offset


class _SpanInputs(NamedTuple):
    """What the calling thread has found of a span, for a worker to complete."""

    data: Bytes | None  # with all but the `own` parts, unless those are all that there is
    own: list[tuple[Part, torch.Tensor, DeviceStream]]


class Assembly:
    """One rank's part in completing spans. `shard` returns one of its shards, by number.

    The calling thread passes parts between the ranks, and workers do the rest. With `reads_lazily`,
    `shard` reads a tensor, which is freed once its spans are written.
    """

    def __init__(
        self,
        ranks: RankGroup,
        shard: Callable[[int], torch.Tensor],
        memory_limit: int | None,
        *,
        reads_lazily: bool = False,
    ) -> None:
        self._ranks, self._shard, self._reads_lazily = ranks, shard, reads_lazily
        self.budget = Budget.for_threads(memory_limit, fair_share(1))

    def plan(
        self,
        files: Mapping[str, Mapping[str, Distributed]],
        header_sizes: Mapping[str, int],
        writers: Sequence[int],
        *,
        one_writer_each: bool,
        files_at_once: int = 1,
    ) -> Rounds:
        """Returns this rank's spans. All ranks call it, and rank 0's arguments count."""

        def plan_for_all(_: object) -> list[Rounds]:
            return plan_export(
                files,
                header_sizes,
                writers,
                self._ranks.size,
                min(MESSAGE_SIZE, self.budget.task_size),
                one_writer_each=one_writer_each,
                threads=self.budget.threads,
                files_at_once=files_at_once,
            )

        return self._ranks.scatter(self._connect, plan_for_all)

    @autograd_paused
    def run(
        self,
        rounds: Rounds,
        put: Callable[[Span, Bytes], None] | None,
        advance: Callable[[int], None] = lambda _: None,
        *,
        in_order: bool = False,
        end_round: Callable[[], None] = lambda: None,
    ) -> Checksums:
        """Has workers checksum and `put` this rank's spans. If it fails, it ends the round."""
        checksums: Checksums = {}
        pipeline, last = Pipeline(self.budget), None

        def write(span: Span, inputs: _SpanInputs, after: Task | None, worker: Worker) -> None:
            data = _completed(span, inputs, worker)
            if not span.is_seam:
                checksums[span.file, span.offset] = [checksum([b]) for b in cut(data, BLOCK_SIZE)]
            if after:
                pipeline.wait_for(after)
            if put:
                put(span, data)

        def take_part(span: Span, failure: FirstFailure) -> None:
            nonlocal last
            if self._reads_lazily and _begins_tensor_over(self.budget.in_flight, span):
                pipeline.drain()  # A span that waits would keep all of the previous tensor.
            if span.writer != self._ranks.rank:
                self._send(span, failure)
            elif inputs := self._collect(span, failure):
                with failure.deferring():
                    after = last if in_order else None
                    work = functools.partial(write, span, inputs, after)
                    last = pipeline.submit(work, span.size, after)
                    pipeline.then(functools.partial(advance, span.written_size))

        try:
            with pipeline:
                for spans in rounds:
                    with self._ranks.together():
                        failure = FirstFailure()
                        for span in spans:
                            take_part(span, failure)
                        failure.raise_if_any()
                        pipeline.drain()
                        end_round()
        finally:
            pipeline.stop()
        return checksums

    def gather(
        self, keys: Mapping[Distributed, str], *, progress: bool
    ) -> dict[Distributed, torch.Tensor]:
        """Returns whole tensors on rank 0's host. All ranks call it, and rank 0 has the `keys`."""
        whole: dict[Distributed, torch.Tensor] = {}
        files: dict[str, dict[str, Distributed]] = {}  # Each tensor counts as a file.
        memory: dict[str, Bytes] = {}

        def put(span: Span, data: Bytes) -> None:
            memory[span.file][span.offset : span.offset + span.size] = data

        total = sum(each.size for each in keys)
        with progress_bar("Saving", total, shown=progress and bool(keys)) as advance:
            with self._ranks.together():
                for tensor, key in keys.items():
                    if len(tensor.parts) == 1 and (holder := tensor.parts[0].holders[0])[0] == 0:
                        check_export_cast(key, own := self._shard(holder[1]), tensor.dtype)
                        whole[tensor] = own.to("cpu", tensor.dtype)  # It keeps its strides.
                        advance(tensor.size)
                    else:
                        name, whole[tensor] = str(len(files)), tensor.empty()
                        files[name], memory[name] = {key: tensor}, bytes_of(whole[tensor])
            rounds = self.plan(files, dict.fromkeys(files, 0), [0], one_writer_each=True)
            self.run(rounds, put, advance)
        return whole

    def _connect(self) -> None:
        """Allocates the one message now, so that no transfer fails and leaves a rank waiting."""
        if self._ranks.size > 1 and (group := self._ranks.process_group):
            self._peers = Peers(group, range(self._ranks.size), None)
            self._buffer = torch.empty(MESSAGE_SIZE, dtype=torch.uint8, device=self._peers.device)

    def _send(self, span: Span, failure: FirstFailure) -> None:
        """Sends this rank's part of a span to its writer, even if it could not copy the values."""
        [part] = span.parts
        if boxes := [box for box, _, _ in _regions(span, part)]:
            message, places = self._message(span, boxes)
            with failure.deferring():
                view = self._view(part)
                for box, place in zip(boxes, places, strict=True):
                    _copy(span, part, view, box, place)
                await_copies([message if view.is_cpu else view])
            self._peers.send_tensor(message, span.writer)

    def _collect(self, span: Span, failure: FirstFailure) -> _SpanInputs | None:
        """Receives the other ranks' parts. None once this rank has failed."""
        data, own = None, []
        for part in span.parts:
            if (sender := part.holders[0][0]) == span.writer:
                with failure.deferring():
                    if not failure.error:
                        own.append((part, view := self._view(part), stream_for(view)))
            elif boxes := [box for box, _, _ in _regions(span, part)]:
                message, arrived = self._message(span, boxes)
                self._peers.receive_tensor(message, sender)
                with failure.deferring():
                    data = empty_bytes(span.size) if data is None else data
                    for (_, place), values in zip(_places(span, part, data), arrived, strict=True):
                        copy_whole(values, place)
                    await_copies([message])
        return None if failure.error else _SpanInputs(data, own)

    def _message(self, span: Span, boxes: list[Box]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns a message that holds the boxes one after the other, and a view of each."""
        volumes = [box.volume for box in boxes]
        message = self._buffer[: sum(volumes) * span.dtype.itemsize]
        runs = message.view(span.dtype).split(volumes)
        return message, [run.view(box.sizes) for run, box in zip(runs, boxes, strict=True)]

    def _view(self, part: Part) -> torch.Tensor:
        return reoriented(part.local.of(self._shard(part.holders[0][1])), part.dims)


def _begins_tensor_over(size: int, span: Span) -> bool:
    return span.elements.start == 0 and math.prod(span.shape) * span.dtype.itemsize > size


def _regions(span: Span, part: Part) -> Iterator[tuple[Box, Box, int]]:
    """Yields each box that the two share, the run of the span that it is in, and its start."""
    start = 0
    for outer in boxes_of_range(span.shape, span.elements.start, span.elements.stop):
        if common := outer.intersection(part.box):
            yield common, outer, start
        start += outer.volume


def _places(span: Span, part: Part, data: Bytes) -> Iterator[tuple[Box, torch.Tensor]]:
    """Yields each box that the two share, and where it belongs in the span's `data`."""
    elements = torch.from_numpy(data).view(span.dtype)
    for box, outer, start in _regions(span, part):
        yield box, box.relative_to(outer).of(elements[start:][: outer.volume].view(outer.sizes))


def _completed(span: Span, inputs: _SpanInputs, worker: Worker) -> Bytes:
    """Adds this rank's parts, and returns the span's bytes. They last until the task ends."""
    data, own = inputs
    if data is None:
        if len(span.parts) == 1 and (memory := _own_memory(span, *own[0][:2])) is not None:
            return memory
        data = worker.staging(span.size, own[0][2])
    for part, view, stream in own:
        with worker.on(stream):
            for box, place in _places(span, part, data):
                _copy(span, part, view, box, place)
    worker.await_device()
    return data


def _own_memory(span: Span, part: Part, view: torch.Tensor) -> Bytes | None:
    """Returns the span's bytes without a copy, if they lie in `view` as they are."""
    reach = part.box.span(span.shape)
    if len(reach) != part.box.volume or view.dtype != span.dtype:
        return None
    if (memory := memory_of(view)) is None:
        return None
    return memory[(span.elements.start - reach.start) * span.dtype.itemsize :][: span.size]


def _copy(span: Span, part: Part, view: torch.Tensor, box: Box, out: torch.Tensor) -> None:
    """Copies and casts one box of a part, whose values are `view`."""
    values = box.relative_to(part.box).of(view)
    check_export_cast(span.key, values, span.dtype)
    copy_whole(values, out)
