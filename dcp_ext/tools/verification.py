"""`verify`: reads every file from end to end, and notes all damage, NaN and infinity."""

import errno
import functools
import io
import os
import threading
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, cast

import msgspec
import torch

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.engine.pipeline import Pipeline, Worker
from dcp_ext.engine.read_loop import ReadQueue, Sink
from dcp_ext.errors import (
    CorruptCheckpointError,
    StorageError,
    UnfinishedCheckpointError,
    UnsupportedFormatError,
    some_of,
)
from dcp_ext.format import names
from dcp_ext.format.archive import LOCAL_SIGNATURE
from dcp_ext.format.blocks import Block, FileRecord, RawFile, decode_footer, from_record, raw_tensor
from dcp_ext.format.catalog import Catalog, ItemAddress, ItemCopy, address_of
from dcp_ext.format.manifest import Manifest
from dcp_ext.format.metadata import MAX_METADATA_SIZE, decode_metadata
from dcp_ext.format.transform import extension_registry
from dcp_ext.fs.directory import Directory
from dcp_ext.full_state.single_file import SingleFile
from dcp_ext.load.item_reader import ItemReader, budget_for
from dcp_ext.run.pruning import WholeRun
from dcp_ext.run.run_files import RECORD
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, MiB, as_bytes, checksum, empty_bytes
from dcp_ext.tensors.tree import LazyTensor
from dcp_ext.tensors.views import DTYPE_NAMES, is_dense
from dcp_ext.tools.checkpoint import Checkpoint, check_record, is_run, open_directories
from dcp_ext.tools.contents import (
    ChunkedTensor,
    Openable,
    Value,
    contents_of,
    open_source,
    single_file_among,
)
from dcp_ext.tools.text import Advance, Progress, counted

_ZIP_END, _ZIP_END_SIZE = b"PK\x05\x06", 22
_AT_ONCE = 4 * MiB  # elements


class Damage(msgspec.Struct):
    """One damaged place, and the keys that it affects."""

    file: str
    problem: str
    keys: list[str] = []
    offset: int | None = None


class NonFinite(msgspec.Struct):
    """How many elements of a tensor are NaN, and how many are infinite."""

    key: str
    nan: int
    infinite: int
    step: int | None = None


class Verification(msgspec.Struct, kw_only=True):
    """The result of `verify`, and its JSON."""

    version: int = 1
    paths: list[str]
    sound: bool = True
    files: int = 0
    checked_bytes: int = 0
    damage: list[Damage] = []
    notes: list[str] = []
    steps: dict[int, bool] | None = None  # of a run: whether each is sound
    non_finite: list[NonFinite] | None = None  # if they were looked for

    def add(self, *damage: Damage) -> None:
        self.damage += damage
        self.sound = not self.damage


def verify_paths(
    paths: Sequence[str],
    options: Mapping[str, Any],
    progress: Progress,
    *,
    finite: bool,
    trust_pickle: bool,
) -> Verification:
    """Verifies a run, a checkpoint or a file. With `finite`, it also looks for NaN and infinity."""
    is_file = any(SingleFile.named(path, options) for path in paths)
    if not is_file and is_run(roots := open_directories(paths, options)):
        return _verify_run(roots, progress, finite)
    if file := single_file_among(paths, options):
        result = _verify_file(file, progress, trust_pickle)
    else:
        result = verify(open_directories(paths, options), progress)
    if finite and result.sound:
        result.non_finite = _non_finite_in(open_source(paths, options), trust_pickle, step=None)
    return result


def _verify_file(file: SingleFile, progress: Progress, trust_pickle: bool) -> Verification:
    sizes = file.sizes()
    result = Verification(paths=[file.url], files=len(sizes))
    try:
        if file.kind == "pt":
            result.notes.append(
                "A .pt file is checked by the CRCs of its records, where it has any."
            )
            file.read(trust_pickle=trust_pickle)
            result.checked_bytes = sum(sizes.values())
        else:
            _check_safetensors(file, result, progress)
    except CorruptCheckpointError as error:
        result.add(Damage(file.url, str(error)))
    return result


def _check_safetensors(file: SingleFile, result: Verification, progress: Progress) -> None:
    """Checks the blocks of those safetensors that have checksums."""
    catalog = file.catalog()
    raw_files = {name: raw for name, raw in catalog.raw_files.items() if raw.has_checksums}
    if len(raw_files) < len(catalog.raw_files):
        result.notes.append(
            "Safetensors that dcp_ext did not write have no checksums: only their headers and "
            "sizes were checked."
        )
    found = [(file.directory, name, raw.size) for name, raw in raw_files.items()]
    _run_checks(catalog, found, result, progress)


def _verify_run(roots: Sequence[Directory], progress: Progress, finite: bool) -> Verification:
    """Verifies every step that has committed, unless it was set aside."""
    steps: dict[int, bool] = {}
    non_finite: list[NonFinite] = []
    paths = [root.url for root in roots]
    result = Verification(paths=paths, steps=steps, non_finite=non_finite if finite else None)
    try:
        whole = WholeRun(roots)
    except CorruptCheckpointError as error:
        result.add(Damage(roots[0].url, str(error)))
        return result
    whole.run.check_readable()
    strays = whole.strays()
    for folder in whole.run.having("unrecognised", "unfinished", "set aside"):
        if folder in strays:
            result.add(Damage(roots[0].url_of(folder.name), folder.problem))
        else:
            result.notes.append(f"{folder.name!r} is {folder.status}, and was not checked.")
    for step in whole.finished_steps():
        own = _verify_step(whole, step, progress, finite)
        if own is None:
            result.notes.append(f"Step {step} was removed or replaced meanwhile.")
            continue
        steps[step] = own.sound
        non_finite += own.non_finite or ()
        result.files += own.files
        result.checked_bytes += own.checked_bytes
        result.notes += (f"Step {step}: {note}" for note in own.notes)
        result.add(*own.damage)
    return result


def _verify_step(
    whole: WholeRun, step: int, progress: Progress, finite: bool
) -> Verification | None:
    """Verifies one step of a run. Returns None if a job has removed or replaced it meanwhile."""
    if not (folders := whole.folders_of(step)):
        damaged = whole.finished_steps()[step]
        damage = Damage(whole.scans[0].root.url_of(damaged.name), damaged.problem)
        return Verification(paths=[], sound=False, damage=[damage])
    try:
        result = verify(folders, progress)
        if finite and result.sound:
            result.non_finite = _non_finite_in(Checkpoint(folders), trust_pickle=False, step=step)
    except (CorruptCheckpointError, FileNotFoundError):
        if not whole.has_changed(step):
            raise
        return None
    return result if result.sound or not whole.has_changed(step) else None


def verify(directories: Sequence[Directory], progress: Progress) -> Verification:
    """Verifies one checkpoint. It checks each file in every directory that has it."""
    result = Verification(paths=[directory.url for directory in directories])
    present = {directory: set(directory.names()) for directory in directories}
    for directory, its_names in present.items():
        _check_metadata(directory, sorted(its_names), result)
    try:
        checkpoint = Checkpoint(directories)
    except (CorruptCheckpointError, UnfinishedCheckpointError) as error:
        if result.sound:
            result.add(Damage(directories[0].url_of(names.METADATA), str(error)))
        result.notes.append("Without sound metadata, the data files cannot be checked.")
        result.add(*_damaged_records(directories, None))
        return result
    result.add(*_damaged_records(directories, checkpoint.catalog.manifest))
    _check_files(checkpoint, result, progress)
    if checkpoint.catalog.bases and result.sound:
        _check_rebuilt(checkpoint, result, progress)
    for rank in checkpoint.uncommitted_ranks():
        result.add(Damage(directories[0].url_of(names.rank_metadata(rank)), "it is missing"))
    if holes := [key for key in checkpoint.catalog.keys if not checkpoint.catalog.is_complete(key)]:
        result.add(Damage(result.paths[0], "some ranks' shards were never saved", holes))
    strays = filter(names.is_written_before_commit, set().union(*present.values()))
    if unused := sorted({*strays} - checkpoint.catalog.by_file.keys()):
        result.notes.append(f"Not part of this save, and not checked: {some_of(unused)}.")
    if not checkpoint.catalog.manifest:
        result.notes.append(
            "Stock's checkpoints have CRCs of the values only. They cannot show damage to the "
            "metadata, or a file of the same form from another rank or save."
        )
    return result


def _check_metadata(directory: Directory, present: list[str], result: Verification) -> None:
    """Decodes each metadata file whole, whereas a load reads only the part that it needs."""
    for name in present:
        if names.is_metadata(name):
            try:
                decode_metadata(directory.read(name, MAX_METADATA_SIZE))
            except CorruptCheckpointError as error:
                result.add(Damage(directory.url_of(name), str(error)))
        if names.is_metadata(name) or name == RECORD:
            result.files += 1
            result.checked_bytes += directory.size(name) or 0


def _damaged_records(folders: Sequence[Directory], manifest: Manifest | None) -> Iterator[Damage]:
    for folder in folders:
        try:
            check_record(folder, manifest)
        except CorruptCheckpointError as error:
            yield Damage(folder.url_of(RECORD), str(error))


def _check_files(checkpoint: Checkpoint, result: Verification, progress: Progress) -> None:
    """Checks that each data file is in some directory, and that all its copies are sound."""
    found = []
    for name, pieces in checkpoint.catalog.by_file.items():
        sizes = {directory: directory.size(name) for directory in checkpoint.directories}
        found += [(each, name, size) for each, size in sizes.items() if size is not None]
        if all(size is None for size in sizes.values()):
            keys = sorted({piece.key for piece in pieces})
            result.add(Damage(checkpoint.directories[0].url_of(name), "it is missing", keys))
    saved_in = checkpoint.catalog.directories
    if len({name for _, name, _ in found}) < len(checkpoint.catalog.by_file) and saved_in > 1:
        result.notes.append(f"It was saved in {saved_in} nodes' directories. Give all of them.")
    _run_checks(checkpoint.catalog, found, result, progress)
    result.files += len(found)


def _check_rebuilt(checkpoint: Checkpoint, result: Verification, progress: Progress) -> None:
    """Rebuilds each of a delta's blocks from its bases. It notes each item's first damage."""
    catalog, problems = checkpoint.catalog, defaultdict(set)
    reader = ItemReader(catalog, checkpoint.directories)
    pieces = [p for n, of in catalog.by_file.items() if catalog.records[n].is_delta for p in of]
    with progress(sum(piece.location.length for piece in pieces)) as advance:
        for piece in pieces:
            try:
                reader.rebuild(piece)
            except CorruptCheckpointError as error:
                problems[error.file or result.paths[0], str(error)].add(piece.key)
            advance(piece.location.length)
    for (file, problem), keys in problems.items():
        result.add(Damage(file, problem, sorted(keys)))
    chain = some_of([base.name for base in catalog.bases])
    result.notes.append(f"It is a delta. Of {chain}, only what it needs was checked.")


def _run_checks(
    catalog: Catalog,
    found: Sequence[tuple[Directory, str, int]],
    result: Verification,
    progress: Progress,
) -> None:
    """Reads the files side by side. `found` has each one's directory, name and size."""
    checks = []
    with (
        progress(sum(size for _, _, size in found)) as advance,
        Pipeline(budget_for([directory for directory, _, _ in found])) as pipeline,
    ):
        for directory, name, size in found:
            checks.append(FileCheck(directory, name, catalog, advance))
            checks[-1].submit(size, pipeline)
    for check in checks:
        result.checked_bytes += check.checked_bytes
        result.add(*sorted(check.damage, key=lambda each: each.offset or 0))
    if unchecked := sorted({key for check in checks for key in check.unchecked_keys}):
        count = counted(len(unchecked), "key")
        result.notes.append(f"No CRC was saved for {count}: {some_of(unchecked)}.")


class FileCheck:
    """Checks one file. To the read loop it is a file that notes damage and goes on."""

    def __init__(self, directory: Directory, name: str, catalog: Catalog, advance: Advance) -> None:
        self.damage: list[Damage] = []
        self.checked_bytes = 0
        self.unchecked_keys: set[str] = set()  # stored without a CRC
        self._url, self._reader = directory.url_of(name), directory.reader(name)
        self.is_local = directory.is_local
        self._advance = advance
        self._lock = threading.Lock()
        self._pieces, self._record = catalog.by_file[name], catalog.record_of(name)
        self._by_address: dict[ItemAddress, list[ItemCopy]] = defaultdict(list)
        for piece in self._pieces:
            self._by_address[address_of(piece.location)].append(piece)

    def submit(self, size: int, pipeline: Pipeline) -> None:
        queue = ReadQueue(pipeline)
        if isinstance(self._record, RawFile):
            self._queue_tensors(self._record, queue)
        elif self._record:
            self._queue_blocks(size, self._record, queue)
        else:
            self._submit_archives(size, pipeline)
        queue.flush()
        pipeline.then(self._reader.close)

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        if not self._read(offset, buffers):
            for buffer in buffers:
                buffer[:] = as_bytes(os.urandom(len(buffer)))  # It may still hold an equal block.
        self._count(sum(map(len, buffers)))

    def read_again(self, key: str, block: Block, buffer: Bytes) -> None:
        """Reads a block that failed its checksum again, as it may have been damaged in transit."""
        pieces = [p for p in self._pieces if p.location.offset <= block.offset < p.end]
        if not self._read(block.offset, [buffer]):
            self._note(f"block {block.number} cannot be read", pieces, block.offset)
        elif not block.is_intact(buffer):
            self._note(f"block {block.number} fails its checksum", pieces, block.offset)

    def _note(self, problem: str, affected: Sequence[ItemCopy], offset: int | None) -> None:
        self.damage.append(Damage(self._url, problem, sorted({p.key for p in affected}), offset))

    def _count(self, size: int) -> None:
        with self._lock:
            self.checked_bytes += size
            self._advance(size)

    def _read(self, offset: int, buffers: Sequence[Bytes]) -> bool:
        """Returns False if the medium fails. An outage or a refusal is no damage, and raises."""
        try:
            self._reader.read_into(offset, buffers)
        except StorageError as error:
            if error.errno != errno.EIO or "://" in self._url:
                raise
            return False
        return True

    def _queue_blocks(self, size: int, record: FileRecord, queue: ReadQueue) -> None:
        """Checks the size and the footer of one of our files, and queues all its blocks."""
        if size != record.size:
            self._note(f"it has {size} bytes, not {record.size}", self._pieces, None)
            if size < record.size:
                return
        footer = empty_bytes(record.footer_size)
        try:
            is_read = self._read(record.footer_offset, [footer])
            if not is_read or checksum([footer]) != record.footer_checksum:
                raise CorruptCheckpointError("its block table is damaged, or from another save")
            records = decode_footer(footer)
            for (_, offset), [piece, *_] in self._by_address.items():
                from_record(piece.key, piece.location, records.get(offset))
        except CorruptCheckpointError as error:
            self._note(str(error), self._pieces, record.footer_offset)
            return
        self._count(record.footer_size)
        for item in records.values():  # also one that no key uses
            location = StorageInfo(record.name, item.offset, item.stored_size, record.transforms)
            queue.read(self, Sink(), from_record("", location, item).blocks)

    def _queue_tensors(self, file: RawFile, queue: ReadQueue) -> None:
        self._count(min(file.tensors, default=file.size))  # the header, which has been checked
        for offset, (layout, _) in file.tensors.items():
            item = raw_tensor("", StorageInfo("", offset, layout.size), file, BLOCK_SIZE)
            queue.read(self, Sink(), item.blocks)

    def _submit_archives(self, size: int, pipeline: Pipeline) -> None:
        if lost := [piece for piece in self._pieces if piece.end > size]:
            self._note(f"it has {size} bytes, not {lost[-1].end}", lost, None)
        for pieces in self._by_address.values():
            if pieces[0].end <= size:
                location = pieces[0].location
                cost = 2 * location.length if location.transform_descriptors else 0
                pipeline.submit(functools.partial(self._check_archive, pieces), cost)

    def _check_archive(self, pieces: list[ItemCopy], _: Worker) -> None:
        """Checks one of stock's items, which is a zip archive with CRCs."""
        piece, location = pieces[0], pieces[0].location
        try:
            descriptors = location.transform_descriptors or ()
            transforms: Sequence[Any] = extension_registry().from_descriptor_list(descriptors)
        except ValueError as error:
            raise UnsupportedFormatError(f"Cannot check {piece.key!r}: {error}.") from None
        try:
            stream = _window(self._read, location.offset, location.length)
            for transform in transforms:
                stream = io.BytesIO(transform.transform_from(stream).read())
            if not _check_zip(stream, is_tensor=piece.shape is not None):
                self.unchecked_keys.update(each.key for each in pieces)
        except (StorageError, UnsupportedFormatError, MemoryError):
            raise
        except Exception as error:
            self._note(f"the archive is damaged ({error})", pieces, location.offset)
        self._count(location.length)


def _check_zip(stream: IO[bytes], *, is_tensor: bool) -> bool:
    """Checks an archive's CRCs. Returns False for other bytes, or if torch has left them out."""
    head = stream.read(10)
    if head[8:] == b'{"':
        raise UnsupportedFormatError("Stock's safetensors serialization has no reader.")
    if not (is_tensor or head.startswith(LOCAL_SIGNATURE)):
        stream.seek(max(stream.seek(0, io.SEEK_END) - _ZIP_END_SIZE, 0))
        if not stream.read().startswith(_ZIP_END):
            return False
    with zipfile.ZipFile(stream) as archive:
        records = archive.infolist()
        has_crcs = any(record.CRC for record in records)
        for record in records if has_crcs else ():
            with archive.open(record) as content:
                while content.read(BLOCK_SIZE):
                    pass
    return has_crcs


class _Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, read: Callable[[int, Sequence[Bytes]], bool], start: int, size: int) -> None:
        self._read, self._start, self._size, self._position = read, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, out: Any) -> int:
        buffer = as_bytes(out)[: max(0, self._size - self._position)]
        if not self._read(self._start + self._position, [buffer]):
            raise EOFError("it cannot be read")
        self._position += len(buffer)
        return len(buffer)


def _window(read: Callable[[int, Sequence[Bytes]], bool], start: int, size: int) -> IO[bytes]:
    raw = _Window(read, start, size)
    if size <= 4 * BLOCK_SIZE:  # one request
        raw.readinto(content := bytearray(size))
        return io.BytesIO(content)
    return cast(IO[bytes], io.BufferedReader(raw, 4 * BLOCK_SIZE))


def _non_finite_in(source: Openable, trust_pickle: bool, step: int | None) -> list[NonFinite]:
    """Returns the tensors that hold NaN or infinity. `step` only labels them."""
    contents, found = contents_of(source, trust_pickle=trust_pickle), []
    for key, first in contents.values.items():
        entry = NonFinite(key, 0, 0, step)
        for value in contents.per_rank.get(key, {0: first}).values():
            for tensor in _float_tensors(value):
                _count_non_finite(tensor, entry)
        if entry.nan or entry.infinite:
            found.append(entry)
    return found


def _float_tensors(value: Value) -> list[torch.Tensor]:
    """Reads a value's float tensors. It unpickles nothing, so it misses those in a pickle."""
    if isinstance(value, LazyTensor):
        if not _is_float(value.dtype):
            return []
        parts = value.stored() if isinstance(value, ChunkedTensor) else [value.read()]
    else:
        parts = [value.stored()]
    return [p for p in parts if isinstance(p, torch.Tensor) and is_dense(p) and _is_float(p.dtype)]


def _is_float(dtype: torch.dtype) -> bool:
    """Whether the dtype can hold NaN or infinity, which four-bit floats cannot."""
    return (dtype.is_floating_point or dtype.is_complex) and "float4" not in DTYPE_NAMES[dtype]


def _count_non_finite(tensor: torch.Tensor, entry: NonFinite) -> None:
    for part in tensor.reshape(-1).split(_AT_ONCE):
        values = part.float() if part.itemsize == 1 else part  # torch cannot test all 8-bit floats.
        entry.nan += int(values.isnan().sum())
        entry.infinite += int(values.isinf().sum())
