"""Writes safetensors files from all ranks in one pass, and never holds a whole tensor.

On a filesystem that allows it, the ranks write their pages into the same files, and rank 0 adds
the headers. Elsewhere a file is streamed by one rank. Its header then comes first, so the ranks go
through the data once before, for the checksums alone.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress

import torch

from dcp_ext.audit import records
from dcp_ext.audit.operation import Operation, progress_bar
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.engine.resources import DEFAULT_MEMORY_LIMIT
from dcp_ext.errors import CheckpointError, StorageError
from dcp_ext.fs.directory import Appender, Directory, temporary_name
from dcp_ext.fs.local import LocalDirectory, Patcher
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.fs.remote.upload import Senders
from dcp_ext.full_state.assembly import Assembly, Checksums
from dcp_ext.full_state.export_plan import PAGE_SIZE, Rounds, Span
from dcp_ext.full_state.safetensors_files import PlannedFile, Replacement
from dcp_ext.tensors.buffers import Bytes, as_bytes, checksum_of, empty_bytes


class Export:
    """One rank's part in writing safetensors. `directory` is None if it could not open that.

    `shard` returns one of its shards, given its number. With `reads_lazily` that reads a tensor, so
    the files are written one by one.
    """

    def __init__(
        self,
        ranks: RankGroup,
        directory: Directory | None,
        shard: Callable[[int], torch.Tensor],
        *,
        memory_limit: int | None = None,
        reads_lazily: bool = False,
        progress: bool = False,
        operation: Operation | None = None,
    ) -> None:
        self._ranks, self._directory, self._reads_lazily = ranks, directory, reads_lazily
        self._shows_progress, self._operation = progress and ranks.rank == 0, operation
        if isinstance(directory, RemoteDirectory):  # Half is for the parts of its uploads.
            memory_limit = (memory_limit or DEFAULT_MEMORY_LIMIT) // 2
            directory.senders = Senders(memory_limit)
        self._assembly = Assembly(ranks, shard, memory_limit, reads_lazily=reads_lazily)

    def write(self, replacement: Replacement | None) -> None:
        """Writes and commits rank 0's `replacement`. The other ranks call it with None."""
        self._replacement, files = replacement, replacement.files if replacement else {}
        with replacement.writing() if replacement else nullcontext(), ExitStack() as cleanup:
            writers, share_files = self._find_writers(files, cleanup)
            rounds = self._assembly.plan(
                {name: file.tensors for name, file in files.items()},
                {name: file.header_size for name, file in files.items()},
                writers,
                one_writer_each=not share_files,
                files_at_once=1 if self._reads_lazily else self._assembly.budget.threads,
            )
            own = [span for spans in rounds for span in spans if span.writer == self._ranks.rank]
            total = sum(span.written_size for span in own)
            with progress_bar("Saving", total, shown=self._shows_progress) as self._advance:
                if share_files:
                    self._patch(files, rounds)
                else:
                    self._stream(files, rounds, writers)
        if self._operation:
            note_sizes(self._operation, ((s.file, s.key, s.written_size) for s in own))
            self._operation.end_phase("write")
        self._ranks.broadcast(lambda: replacement.commit() if replacement else None)

    def _find_writers(self, files: Collection[str], cleanup: ExitStack) -> tuple[list[int], bool]:
        """Returns the ranks that share rank 0's storage, and whether they can write one file.

        They see a probe that it has just made. The probes stay until `cleanup`, since a service may
        throttle an early removal.
        """
        group, directory, patchers = self._ranks, self._directory, list[Patcher]()

        def make_probe() -> tuple[bool, list[str]]:
            """All ranks sign one local file. At a URL, each that may get a file makes its own."""
            is_local = isinstance(directory, LocalDirectory)
            candidates = group.size if is_local else min(group.size, len(files))
            if candidates <= 1:
                return is_local, []
            names = [temporary_name(min(files)) for _ in range(1 if is_local else candidates)]
            cleanup.callback(self._remove, names)
            self._own().mark(names[0])
            return is_local, names

        def can_write() -> bool:
            is_candidate = is_local or group.rank < len(probes)
            if not (is_candidate and directory and directory.is_local == is_local):
                return False
            with suppress(StorageError):
                if directory.size(probes[0]) == 0:
                    if isinstance(directory, LocalDirectory):
                        patchers.append(Patcher(directory, probes[0]))
                    elif group.rank:
                        directory.mark(probes[group.rank])
                    return True
            return False

        def sign() -> bool:
            """Writes to the probe, which all have open. A mounted bucket loses some writes."""
            with suppress(StorageError):
                while patchers:
                    with closing(patchers.pop()) as patcher:
                        patcher.write_at(group.rank * PAGE_SIZE, as_bytes(b"\1"))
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
            is_local, probes = group.broadcast(make_probe)
            if not probes:
                return [0], is_local
            ranks = group.gather(can_write, lambda able: [r for r, it in enumerate(able) if it])
            if isinstance(directory, RemoteDirectory) and group.rank == 0:
                cleanup.callback(_sleep_until, time.monotonic() + directory.service.change_interval)
            return ranks or [0], is_local and group.gather(sign, all_have_signed)
        finally:
            sign()

    def _remove(self, temporaries: Collection[str]) -> None:
        def remove(name: str) -> None:
            with suppress(StorageError):
                self._own().remove(name)

        self._own().for_each(list(temporaries), remove)

    def _patch(self, files: Mapping[str, PlannedFile], rounds: Rounds) -> None:
        """Has all writers fill the same temporary files, which rank 0 then gives their names."""
        group, patchers = self._ranks, dict[str, Patcher]()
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
                    patchers[span.file] = Patcher(self._local(), temporary)
            patchers[span.file].write_at(data_at + span.offset + span.skipped, data[span.skipped :])

        def sync() -> None:
            with ExitStack() as stack:
                while patchers:
                    stack.callback(patchers.popitem()[1].close)

        def finish(checksums: list[Checksums]) -> None:
            for name, header in self._begin_to_publish(checksums).items():
                with closing(Patcher(self._local(), temporaries[name])) as patcher:
                    patcher.write_at(0, as_bytes(header))
                self._local().move(temporaries[name], name)
                del temporaries[name]

        try:
            places = group.broadcast(create)
            own = self._assembly.run(rounds, put, self._advance, end_round=sync)
            group.gather(lambda: own, finish)
        finally:
            with suppress(StorageError):
                sync()
            if temporaries:
                self._remove(temporaries.values())

    def _stream(self, files: Mapping[str, PlannedFile], rounds: Rounds, writers: list[int]) -> None:
        """Has each file written from start to end by one rank, after a pass for the checksums."""
        group, opened = self._ranks, list[tuple[str, Appender]]()

        def headers_by_rank(checksums: list[Checksums]) -> list[dict[str, tuple[bytes, int]]]:
            by_rank: list[dict[str, tuple[bytes, int]]] = [{} for _ in checksums]
            for at, (name, header) in enumerate(self._begin_to_publish(checksums).items()):
                by_rank[writers[at % len(writers)]][name] = header, files[name].data_size
            return by_rank

        def turn_to(name: str | None) -> None:
            """Publishes the open file, and begins the next."""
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

        announced = self._assembly.run(rounds, None)
        unwritten = group.scatter(lambda: announced, headers_by_rank)
        try:
            written = self._assembly.run(rounds, put, self._advance, in_order=True)
            with group.together():
                if written != announced:
                    raise CheckpointError("The tensors changed while they were being saved.")
            with group.together():
                for name in (*unwritten, None):  # Files of empty tensors have no span.
                    turn_to(name)
        finally:
            for _, file in opened:
                file.discard()

    def _begin_to_publish(self, by_rank: list[Checksums]) -> dict[str, bytes]:
        """Runs on rank 0 once every value has passed its cast, and returns the files' headers."""
        assert self._replacement
        self._replacement.write_other_files()
        files, by_file = self._replacement.files, defaultdict[str, list[int]](list)
        for (name, _), checksums in sorted(pair for own in by_rank for pair in own.items()):
            by_file[name] += checksums
        digest = checksum_of(repr([by_file[name] for name in files]).encode())
        return {name: file.header(by_file[name], digest) for name, file in files.items()}

    def _own(self) -> Directory:
        assert self._directory
        return self._directory

    def _local(self) -> LocalDirectory:
        assert isinstance(self._directory, LocalDirectory)
        return self._directory


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def note_sizes(operation: Operation, written: Iterable[tuple[str, str, int]]) -> None:
    """Tells the audit log how many bytes this rank has written to which file, for which key."""
    rank, sizes = operation.rank, defaultdict[str, Counter[str]](Counter)
    for file, key, size in written:
        sizes[file][key] += size
    for file, by_key in sizes.items():
        total = by_key.total()
        operation.files.append(records.File(file=file, writer_rank=rank, stored_bytes=total))
        operation.keys += (
            records.Key(key=key, file=file, writer_rank=rank, raw_bytes=size, stored_bytes=size)
            for key, size in by_key.items()
        )
