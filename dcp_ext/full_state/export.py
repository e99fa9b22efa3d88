"""Writes safetensors files from all ranks in one pass, and never holds a whole tensor.

On a filesystem that allows it, the ranks write their pages into the same files, and rank 0 adds
the headers. Elsewhere a file is streamed by one rank. Its header then comes first, so the ranks go
through the data once before, for the checksums alone.
"""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from dcp_ext.audit import records
from dcp_ext.audit.operation import Operation, progress_bar
from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.distributed.point_to_point import MESSAGE_SIZE, TensorChannel, await_copies
from dcp_ext.engine.pipeline import Pipeline, Task, Worker
from dcp_ext.engine.resources import DEFAULT_MEMORY_LIMIT, Budget, fair_share
from dcp_ext.errors import CheckpointError, StorageError
from dcp_ext.format.safetensors_header import block_count, encode_header
from dcp_ext.fs.directory import Appender, Directory, temporary_name
from dcp_ext.fs.local import LocalDirectory, Patcher
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.fs.remote.upload import Senders
from dcp_ext.full_state.export_casts import check_export_cast
from dcp_ext.full_state.export_plan import PAGE_SIZE, Distributed, Part, Rounds, Span, plan_export
from dcp_ext.pauses import autograd_paused
from dcp_ext.tensors.boxes import Box, boxes_of_range
from dcp_ext.tensors.buffers import (
    BLOCK_SIZE,
    Bytes,
    as_bytes,
    checksum,
    checksum_of,
    cut,
    empty_bytes,
)
from dcp_ext.tensors.devices import DeviceStream, stream_for
from dcp_ext.tensors.pieces import reoriented
from dcp_ext.tensors.views import copy_whole, memory_of

_Checksums: TypeAlias = dict[tuple[str, int], list[int]]  # of each span, by its file and offset


@dataclass(frozen=True)
class PlannedFile:
    tensors: dict[str, Distributed]  # in the order of the data
    ties: dict[str, str]
    is_one_of_several: bool

    @property
    def data_size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @functools.cached_property
    def header_size(self) -> int:
        return len(self.header())

    def header(self, checksums: list[int] | None = None, digest: int = 0) -> bytes:
        blank = [0] * sum(block_count(tensor.size) for tensor in self.tensors.values())
        save_id = f"{digest:016x}" if self.is_one_of_several else None
        return encode_header(self.tensors, self.ties, checksums or blank, save_id)


class _Writers(NamedTuple):
    ranks: list[int]
    share_files: bool


class _SpanInputs(NamedTuple):
    """What the calling thread has found of a span, for a worker to complete."""

    data: Bytes | None  # with all but the `own` parts, unless those are all that there is
    own: list[tuple[Part, torch.Tensor, DeviceStream]]


class Export:
    """`directory` is None on a rank that could not open it. `shard` gives this rank's by number.

    With `reads_lazily`, each call of `shard` reads a tensor, so files are written one by one.
    """

    def __init__(
        self,
        channel: TensorChannel,
        directory: Directory | None,
        shard: Callable[[int], torch.Tensor],
        *,
        memory_limit: int | None = None,
        reads_lazily: bool = False,
        progress: bool = False,
        operation: Operation | None = None,
    ) -> None:
        self._channel, self._directory, self._shard = channel, directory, shard
        self._shows_progress, self._operation = progress and channel.rank == 0, operation
        self._reads_lazily = reads_lazily
        if isinstance(directory, RemoteDirectory):  # Half is for the parts of its uploads.
            memory_limit = (memory_limit or DEFAULT_MEMORY_LIMIT) // 2
            directory.senders = Senders(memory_limit)
        self._budget = Budget.for_threads(memory_limit, fair_share(1))

    @autograd_paused
    def write(self, files: Mapping[str, PlannedFile], on_ready: Callable[[], None]) -> None:
        """All ranks call it, and rank 0 has the `files`. Each of them appears only whole.

        Rank 0 calls `on_ready` once every value has passed its cast, and before any file appears.
        """
        self._on_ready = on_ready
        with ExitStack() as cleanup:
            self._write(files, self._find_writers(files, cleanup))

    def _write(self, files: Mapping[str, PlannedFile], writers: _Writers) -> None:
        channel = self._channel

        def plan(_: object) -> list[Rounds]:
            tensors = {name: file.tensors for name, file in files.items()}
            return plan_export(
                tensors,
                {name: file.header_size for name, file in files.items()},
                writers.ranks,
                channel.size,
                min(MESSAGE_SIZE, self._budget.task_size),
                one_writer_each=is_streamed,
                threads=self._budget.threads,
                files_at_once=1 if self._reads_lazily else self._budget.threads,
            )

        is_streamed = not writers.share_files
        rounds = channel.scatter(lambda: None, plan)
        if is_streamed:
            self._stream(files, rounds, writers.ranks)
        else:
            self._patch(files, rounds)
        if self._operation:
            self._note(rounds, self._operation)

    def _find_writers(self, files: Collection[str], cleanup: ExitStack) -> _Writers:
        """Finds the ranks that share rank 0's storage: they see a file that it has just made.

        The probes stay until `cleanup`, since a service may throttle an early removal.
        """
        channel, directory, patchers = self._channel, self._directory, list[Patcher]()

        def make_probe() -> tuple[bool, list[str]]:
            """All ranks sign one local file. At a URL, each that may get a file makes its own."""
            is_local = isinstance(directory, LocalDirectory)
            candidates = channel.size if is_local else min(channel.size, len(files))
            if candidates <= 1:
                return is_local, []
            names = [temporary_name(min(files)) for _ in range(1 if is_local else candidates)]
            cleanup.callback(self._remove, names)
            self._own().mark(names[0])
            return is_local, names

        def can_write() -> bool:
            is_candidate = is_local or channel.rank < len(probes)
            if not (is_candidate and directory and directory.is_local == is_local):
                return False
            with suppress(StorageError):
                if directory.size(probes[0]) == 0:
                    if isinstance(directory, LocalDirectory):
                        patchers.append(directory.patcher(probes[0]))
                    elif channel.rank:
                        directory.mark(probes[channel.rank])
                    return True
            return False

        def sign() -> bool:
            """All have the file open. A mounted bucket keeps only one's version, or fails."""
            with suppress(StorageError):
                while patchers:
                    with closing(patchers.pop()) as patcher:
                        patcher.write_at(channel.rank * PAGE_SIZE, as_bytes(b"\1"))
                return True
            return False

        def all_have_signed(signed: list[bool]) -> bool:
            signatures = empty_bytes(len(ranks))
            with suppress(StorageError), closing(self._own().reader(probes[0])) as reader:
                for at, rank in enumerate(ranks):
                    reader.read_into(rank * PAGE_SIZE, [signatures[at : at + 1]])
                return all(signed) and all(signatures)
            return False

        try:
            is_local, probes = channel.broadcast(make_probe)
            if not probes:
                return _Writers([0], is_local)
            ranks = channel.gather(can_write, lambda able: [r for r, it in enumerate(able) if it])
            if isinstance(directory, RemoteDirectory) and channel.rank == 0:
                cleanup.callback(_sleep_until, time.monotonic() + directory.service.change_interval)
            return _Writers(ranks or [0], is_local and channel.gather(sign, all_have_signed))
        finally:
            sign()

    def _remove(self, temporaries: Collection[str]) -> None:
        def remove(name: str) -> None:
            with suppress(StorageError):
                self._own().remove(name)

        self._own().for_each(list(temporaries), remove)

    def _patch(self, files: Mapping[str, PlannedFile], rounds: Rounds) -> None:
        channel, patchers = self._channel, dict[str, Patcher]()
        opening = threading.Lock()
        temporaries = {name: temporary_name(name) for name in files}

        def create() -> dict[str, tuple[str, int]]:
            for temporary in temporaries.values():
                self._local().mark(temporary)
            return {name: (temporaries[name], file.header_size) for name, file in files.items()}

        def put(span: Span, data: Bytes) -> None:
            temporary, data_at = places[span.file]
            with opening:
                if span.file not in patchers:
                    patchers[span.file] = self._local().patcher(temporary)
            patchers[span.file].write_at(data_at + span.offset + span.skipped, data[span.skipped :])

        def sync() -> None:
            with ExitStack() as stack:
                while patchers:
                    stack.callback(patchers.popitem()[1].close)

        def finish(checksums: list[_Checksums]) -> None:
            self._on_ready()
            for name, header in _headers(files, checksums).items():
                with closing(self._local().patcher(temporaries[name])) as patcher:
                    patcher.write_at(0, as_bytes(header))
                self._local().move(temporaries[name], name)
                del temporaries[name]

        try:
            places = channel.broadcast(create)
            own = self._pass(rounds, put, end_round=sync)
            channel.gather(lambda: own, finish)
        finally:
            with suppress(StorageError):
                sync()
            if temporaries:
                self._remove(temporaries.values())

    def _stream(self, files: Mapping[str, PlannedFile], rounds: Rounds, writers: list[int]) -> None:
        channel, opened = self._channel, list[tuple[str, Appender]]()

        def headers_by_rank(checksums: list[_Checksums]) -> list[dict[str, tuple[bytes, int]]]:
            self._on_ready()
            by_rank: list[dict[str, tuple[bytes, int]]] = [{} for _ in checksums]
            for at, (name, header) in enumerate(_headers(files, checksums).items()):
                by_rank[writers[at % len(writers)]][name] = header, files[name].data_size
            return by_rank

        def turn_to(name: str | None) -> None:
            if opened:
                opened[0][1].close()
                opened.clear()
            if name is not None:
                header, size = unwritten.pop(name)
                opened.append((name, self._own().publish(name, len(header) + size)))
                opened[0][1].write([as_bytes(header)])

        def put(span: Span, data: Bytes) -> None:
            if span.file in unwritten:
                turn_to(span.file)
            opened[0][1].write([data])

        announced = self._pass(rounds, None)
        unwritten = channel.scatter(lambda: announced, headers_by_rank)
        try:
            written = self._pass(rounds, put, in_order=True)
            with channel.together():
                if written != announced:
                    raise CheckpointError("The tensors changed while they were being saved.")
            with channel.together():
                for name in (*unwritten, None):  # Files of empty tensors have no span.
                    turn_to(name)
        finally:
            for _, file in opened:
                file.discard()

    def _pass(
        self,
        rounds: Rounds,
        put: Callable[[Span, Bytes], None] | None,
        *,
        in_order: bool = False,
        end_round: Callable[[], None] = lambda: None,
    ) -> _Checksums:
        """Workers gather, checksum and `put` the spans. A rank that fails keeps to the round."""
        checksums: _Checksums = {}
        total = sum(span.written_size for span in self._written(rounds))
        pipeline, last = Pipeline(self._budget), None

        def write(span: Span, inputs: _SpanInputs, after: Task | None, worker: Worker) -> None:
            data = _completed(span, inputs, worker)
            if not span.is_seam:
                checksums[span.file, span.offset] = [checksum([b]) for b in cut(data, BLOCK_SIZE)]
            if after:
                pipeline.wait_for(after)
            if put:
                put(span, data)

        shown = self._shows_progress and bool(put)
        try:
            with progress_bar("Saving", total, shown=shown) as advance, pipeline:
                for spans in rounds:
                    with self._channel.together():
                        failure = FirstFailure()
                        for span in spans:
                            if span.writer != self._channel.rank:
                                self._send(span, failure)
                            elif inputs := self._collect(span, failure):
                                with failure.deferring():
                                    after = last if in_order else None
                                    work = functools.partial(write, span, inputs, after)
                                    last = pipeline.submit(work, span.size, after)
                                    pipeline.then(functools.partial(advance, span.written_size))
                        failure.raise_if_any()
                        pipeline.drain()
                        end_round()
        finally:
            pipeline.stop()
        return checksums

    def _send(self, span: Span, failure: FirstFailure) -> None:
        [part] = span.parts
        if boxes := [box for box, _, _ in _regions(span, part)]:
            message, places = self._message(span, boxes)
            with failure.deferring():
                view = self._view(part)
                for box, place in zip(boxes, places, strict=True):
                    _copy(span, part, view, box, place)
                await_copies(message if view.is_cpu else view)
            self._channel.send(message, span.writer)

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
                self._channel.receive(message, sender)
                with failure.deferring():
                    data = empty_bytes(span.size) if data is None else data
                    for (_, place), values in zip(_places(span, part, data), arrived, strict=True):
                        copy_whole(values, place)
                    await_copies(message)
        return None if failure.error else _SpanInputs(data, own)

    def _message(self, span: Span, boxes: list[Box]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """It holds the boxes one after the other."""
        volumes = [box.volume for box in boxes]
        message = self._channel.message[: sum(volumes) * span.dtype.itemsize]
        runs = message.view(span.dtype).split(volumes)
        return message, [run.view(box.sizes) for run, box in zip(runs, boxes, strict=True)]

    def _view(self, part: Part) -> torch.Tensor:
        return reoriented(part.local.of(self._shard(part.holders[0][1])), part.dims)

    def _written(self, rounds: Rounds) -> Iterator[Span]:
        return (span for spans in rounds for span in spans if span.writer == self._channel.rank)

    def _note(self, rounds: Rounds, operation: Operation) -> None:
        """For the audit log."""
        rank, sizes = self._channel.rank, defaultdict[str, dict[str, int]](dict)
        for span in self._written(rounds):
            sizes[span.file][span.key] = sizes[span.file].get(span.key, 0) + span.written_size
        for file, by_key in sizes.items():
            operation.files.append(
                records.File(file=file, writer_rank=rank, stored_bytes=sum(by_key.values()))
            )
            operation.keys += (
                records.Key(key=key, file=file, writer_rank=rank, raw_bytes=size, stored_bytes=size)
                for key, size in by_key.items()
            )

    def _own(self) -> Directory:
        assert self._directory
        return self._directory

    def _local(self) -> LocalDirectory:
        assert isinstance(self._directory, LocalDirectory)
        return self._directory


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def _regions(span: Span, part: Part) -> Iterator[tuple[Box, Box, int]]:
    """Each box that the two have in common, the run of the span that it is in, and its start."""
    start = 0
    for outer in boxes_of_range(span.shape, span.elements.start, span.elements.stop):
        if common := outer.intersection(part.box):
            yield common, outer, start
        start += outer.volume


def _places(span: Span, part: Part, data: Bytes) -> Iterator[tuple[Box, torch.Tensor]]:
    """Each box that the two have in common, and where it belongs in the span's `data`."""
    elements = torch.from_numpy(data).view(span.dtype)
    for box, outer, start in _regions(span, part):
        yield box, box.relative_to(outer).of(elements[start:][: outer.volume].view(outer.sizes))


def _completed(span: Span, inputs: _SpanInputs, worker: Worker) -> Bytes:
    """The span's bytes. They are valid until the worker's task ends."""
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
    """If the span's bytes lie in `view` as they are."""
    reach = part.box.span(span.shape)
    if len(reach) != part.box.volume or view.dtype != span.dtype:
        return None
    if (memory := memory_of(view)) is None:
        return None
    return memory[(span.elements.start - reach.start) * span.dtype.itemsize :][: span.size]


def _copy(span: Span, part: Part, view: torch.Tensor, box: Box, out: torch.Tensor) -> None:
    """One box of a part, whose values are `view`."""
    values = box.relative_to(part.box).of(view)
    check_export_cast(span.key, values, span.dtype)
    copy_whole(values, out)


def _headers(files: Mapping[str, PlannedFile], by_rank: list[_Checksums]) -> dict[str, bytes]:
    by_file: dict[str, list[int]] = defaultdict(list)
    for (name, _), checksums in sorted(pair for of_rank in by_rank for pair in of_rank.items()):
        by_file[name] += checksums
    digest = checksum_of(repr([by_file[name] for name in files]).encode())
    return {name: file.header(by_file[name], digest) for name, file in files.items()}
