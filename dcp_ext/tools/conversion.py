"""`convert`: between checkpoints, safetensors and `.pt` files."""

import copy
import dataclasses
import functools
import io
import math
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from dcp_ext.engine.discovery import find_base
from dcp_ext.engine.pipeline import Pipeline
from dcp_ext.errors import CheckpointExistsError, CorruptCheckpointError, some_of
from dcp_ext.format import names
from dcp_ext.format.catalog import address_of, own_alias, replica_alias
from dcp_ext.format.index import Row
from dcp_ext.format.safetensors_header import can_hold
from dcp_ext.format.tree_spec import attach_tree_specs, encode_tree_spec, encoded_tree_spec
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import Locations, PathLike
from dcp_ext.full_state import torch_file
from dcp_ext.full_state.export_casts import cast_dtypes, cast_tensors, check_export_cast
from dcp_ext.full_state.model_directory import ModelFiles, adapted_config, assets_in, plan_directory
from dcp_ext.full_state.safetensors_files import Replacement, files_of
from dcp_ext.full_state.single_file import SingleFile
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.planning.results import Results
from dcp_ext.run.run_files import RECORD
from dcp_ext.save.claim import Claim, check_none_missing
from dcp_ext.save.data_files import (
    FileWriter,
    WriteJob,
    WriteSource,
    partition,
    plan_resources,
    write_files,
)
from dcp_ext.save.finalize import finalize_metadata
from dcp_ext.state.pretrained import CONFIG
from dcp_ext.tensors.tree import LazyTensor
from dcp_ext.tools.checkpoint import Checkpoint, is_run, open_directories
from dcp_ext.tools.contents import (
    Contents,
    Openable,
    Value,
    contents_of,
)
from dcp_ext.tools.keys import Ending, Selection, TypedPath, endings_by_rank, key_of, nested
from dcp_ext.tools.lazy_export import LazyShards
from dcp_ext.tools.model_export import IncompleteModelError, find_model, model_dtypes, model_files
from dcp_ext.tools.verification import Progress


@dataclass(frozen=True, slots=True)
class Output:
    """Outputs of one rank that have the same `origin` are stored once."""

    index: MetadataIndex  # an alias, for a copy
    rank: int
    origin: Hashable
    size: int
    read: Callable[[], torch.Tensor | bytes]


class Conversion(msgspec.Struct, kw_only=True):
    version: int = 1
    path: str
    format: Literal["dcp_ext", "safetensors", "pt"]
    keys: int
    stored_bytes: int
    dropped_keys: list[str] = []  # that the format cannot hold
    lowest_rank_only: list[str] = []


def open_destination(
    path: PathLike,
    source: Openable,
    options: Mapping[str, Any],
    *,
    as_model: bool,
    overwrite: bool,
) -> SingleFile | Directory:
    model = (
        SingleFile(path, Locations(options, None, None), is_directory=True) if as_model else None
    )
    destination = model or SingleFile.named(path, options) or open_directories([path], options)[0]
    places = _places(destination)
    if _places(source) & places:
        raise ValueError(f"{destination.url!r} is the source. Convert to another path.")
    if any(_places(base) & places for base in _bases_of(source)):
        raise ValueError(f"{destination.url!r} is a base of the source. Convert to another path.")
    present = destination.sizes() if isinstance(destination, SingleFile) else destination.names()
    if isinstance(destination, Directory) and RECORD in present:
        raise CheckpointExistsError(f"{destination.url!r} is a step of a run. Choose another path.")
    if isinstance(destination, Directory) and is_run([destination]):
        raise CheckpointExistsError(f"{destination.url!r} holds a run. Choose another path.")
    if isinstance(destination, Directory) and names.is_model_directory(present):
        raise CheckpointExistsError(
            f"{destination.url!r} is a model directory. Pass --format hf, or choose another path."
        )
    if present and not overwrite:
        raise CheckpointExistsError(f"{destination.url!r} exists. Pass --overwrite to replace it.")
    return destination


def _bases_of(source: Openable) -> list[Directory]:
    if not isinstance(source, Checkpoint):
        return []
    found = (find_base(each, base) for each in source.directories for base in source.catalog.bases)
    return list(filter(None, found))


def _places(subject: Openable | Directory) -> set[object]:
    """Its files or directories, by whichever path or link they were reached."""
    if isinstance(subject, SingleFile):
        pairs = [(subject.directory, name) for name in subject.sizes()]
        pairs += [(subject.directory, "")] * subject.is_directory
    else:
        pairs = [(each, "") for each in getattr(subject, "directories", [subject])]
    urls = [(directory.url_of(name), directory.is_local) for directory, name in pairs]
    return {
        os.stat(url)[1:3] if is_local and os.path.exists(url) else url.partition("://")[2] or url
        for url, is_local in urls
    }


class Converter:
    def __init__(
        self,
        source: Openable,
        selection: Selection,
        progress: Progress,
        *,
        dtype: torch.dtype | None,
        trust_pickle: bool,
    ) -> None:
        self._dtype = dtype
        self._source, self._selection, self._progress = source, selection, progress
        self._contents: Contents = contents_of(source, trust_pickle=trust_pickle)
        selection.check_against(list(self._contents.values))
        self._typed_paths = selection.apply(self._contents.typed_paths)
        is_model = isinstance(source, SingleFile) and source.is_directory
        self._model_directory = (
            source.directory if isinstance(source, SingleFile) and is_model else None
        )
        if isinstance(source, Checkpoint):
            if lost := list(map(names.rank_metadata, source.uncommitted_ranks())):
                raise CorruptCheckpointError(f"The checkpoint lacks {some_of(lost)}.")
            if holes := [key for key in self._typed_paths if not source.catalog.is_complete(key)]:
                raise CorruptCheckpointError(f"The checkpoint holds only part of {some_of(holes)}.")

    @functools.cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        """The dtype that each tensor gets. A model's own export builds it once, and asks that."""
        dtype, contents = self._dtype, self._contents
        known = model_dtypes(contents, self._model_directory, dtype) if dtype else {}
        return cast_dtypes(contents.values, dtype, known)

    def to_torch_file(self, file: SingleFile) -> Conversion:
        values, typed_paths = self._contents.values, self._typed_paths
        if isinstance(self._source, Checkpoint):
            typed_paths = _in_one_tree(typed_paths, self._source)
        keys = {values[key]: key for key in reversed(typed_paths)}
        with self._progress(sum(value.size for value in keys)) as advance:
            ready = {each: _counted(self._cast(key, each), advance) for each, key in keys.items()}
            members = [(typed_path, ready[values[key]]) for key, typed_path in typed_paths.items()]
            tree = nested([*members, *self._chosen(self._contents.empty_mappings)])
            torch_file.write(file.directory, file.name, tree)
        return self._result(file, [file.name], self._typed_paths, typed_paths)

    def to_safetensors(
        self, file: SingleFile, max_shard_size: int, assets_from: PathLike | None
    ) -> Conversion:
        """A model directory gets the model alone, and its configs, if any config is known."""
        chosen = self._typed_paths
        assets = self._assets(file, assets_from) if file.is_directory else {}
        is_step = file.is_directory and not self._model_directory
        saved = (
            find_model(self._contents, chosen, assets if assets_from else {}) if is_step else None
        )
        if saved:
            # Whoever picks a part of a model's tensors, and no config, wants those tensors.
            is_picked = bool(self._selection.include or self._selection.exclude) and not assets_from
            with suppress(*[IncompleteModelError] * is_picked), self._shards(saved.keys) as shards:
                files = model_files(saved, shards, self._dtype, assets)
                shards.write(
                    file.directory, plan_directory(file.directory, files, assets, max_shard_size)
                )
                return self._written(file, files, self._tensor_keys(saved.keys))
        with self._shards(chosen) as shards:
            known = {
                key_of(chosen[key]): self._dtypes[key] for key in chosen if key in self._dtypes
            }
            files = ModelFiles(file.name, cast_tensors(shards.tensors, self._dtype, known), {})
            if file.is_directory:
                plan = plan_directory(file.directory, files, assets, max_shard_size)
            else:
                plan = Replacement(file.directory, file.name, files.tensors, max_shard_size, {})
            shards.write(file.directory, plan)
        return self._written(file, files, chosen)

    def _assets(self, file: SingleFile, assets_from: PathLike | None) -> dict[str, bytes]:
        source = file.other_directory(assets_from) if assets_from else self._model_directory
        if source:
            return assets_in(source, self._dtype)
        if file.directory.size(CONFIG):
            return {CONFIG: adapted_config(file.directory.read(CONFIG), self._dtype)}
        return {}

    def _tensor_keys(self, keys: Iterable[str]) -> list[str]:
        """Those that a safetensors file can hold."""
        values = self._contents.values
        return [key for key in keys if can_hold(key_of(self._typed_paths[key]), values[key])]

    @contextmanager
    def _shards(self, keys: Iterable[str]) -> Iterator[LazyShards]:
        """The tensors among `keys`, under their new names. Reading them advances a progress bar."""
        if not (values := {key: self._contents.values[key] for key in self._tensor_keys(keys)}):
            raise ValueError("A safetensors file holds only tensors, and none was chosen.")
        distinct = {*values.values()}
        with self._progress(sum(each.size for each in distinct)) as advance:
            ready = {each: _counted(each, advance) for each in distinct}
            yield LazyShards({key_of(self._typed_paths[k]): ready[v] for k, v in values.items()})

    def _written(self, file: SingleFile, files: ModelFiles, wanted: Collection[str]) -> Conversion:
        written = files_of(file.directory, files.name)
        result = self._result(file, written, wanted, self._tensor_keys(wanted))
        result.keys = len(files.tensors)
        return result

    def _result(
        self, file: SingleFile, written: list[str], wanted: Collection[str], kept: Collection[str]
    ) -> Conversion:
        kept = dict.fromkeys(kept)
        return Conversion(
            path=file.url,
            format=file.kind,
            keys=len(kept),
            stored_bytes=sum(file.directory.size(name) or 0 for name in written),
            dropped_keys=[key for key in wanted if key not in kept],
            lowest_rank_only=[key for key in kept if key in self._contents.per_rank],
        )

    def to_checkpoint(self, directory: Directory, *, compress: bool) -> Conversion:
        """A checkpoint keeps its ranks' files, shards, copies and own values."""
        source, typed_paths = self._source, self._typed_paths
        if isinstance(source, Checkpoint):
            entries = {key: source.catalog.metadata.state_dict_metadata[key] for key in typed_paths}
            outputs, world_size = list(self._outputs_of(source)), source.catalog.world_size
        else:
            entries = {key: _entry_of(self._contents.values[key]) for key in typed_paths}
            outputs, world_size = list(map(self._output_of, typed_paths)), 1
        metadata = self._metadata(
            {key_of(typed_paths[key]): self._cast_entry(key, each) for key, each in entries.items()}
        )
        metadata.storage_meta = StorageMeta(checkpoint_id=directory.url)
        total = sum({(each.rank, each.origin): each.size for each in outputs}.values())
        with self._progress(total) as advance:
            write_checkpoint(
                directory,
                metadata,
                outputs,
                world_size=world_size,
                compress=compress,
                advance=advance,
            )
        size = sum(Checkpoint([directory]).catalog.file_sizes().values())
        return Conversion(
            path=directory.url, format="dcp_ext", keys=len(typed_paths), stored_bytes=size
        )

    def _cast(self, key: str, value: Value) -> Value:
        if not (self._dtype and isinstance(value, LazyTensor)):
            return value
        read = functools.partial(self._read_cast, key, value.read)
        return LazyTensor(self._dtypes[key], value.shape, read)

    def _cast_entry(self, key: str, entry: STORAGE_TYPES) -> STORAGE_TYPES:
        if not (self._dtype and isinstance(entry, TensorStorageMetadata)):
            return entry
        dtype = self._dtypes.get(key, entry.properties.dtype)
        properties = dataclasses.replace(entry.properties, dtype=dtype)
        return TensorStorageMetadata(properties, entry.size, entry.chunks)

    def _read_cast(self, key: str, read: Callable[[], Any]) -> Any:
        if not isinstance(stored := read(), torch.Tensor):
            return stored
        check_export_cast(key, stored, dtype := self._dtypes.get(key, stored.dtype))
        return stored.to(dtype)

    def _chosen(self, endings: list[Ending]) -> list[Ending]:
        wants, stripped = self._selection.wants, self._selection.stripped
        return [
            (stripped(typed_path), end)
            for typed_path, end in endings
            if typed_path and wants(key_of(typed_path))
        ]

    def _metadata(self, entries: dict[str, STORAGE_TYPES]) -> Metadata:
        source, contents = self._source, self._contents
        paths = {
            key_of(typed_path): _dcp_path(typed_path) for typed_path in self._typed_paths.values()
        }
        metadata = Metadata(entries, paths)
        if not isinstance(source, Checkpoint):
            by_rank = [
                [*((r, None) for r in contents.typed_paths.values()), *contents.empty_mappings]
            ]
        elif not any(self._selection):
            metadata.planner_data = copy.copy(source.catalog.metadata.planner_data)
            ranks = range(source.catalog.world_size)
            attach_tree_specs(
                metadata, [encoded_tree_spec(source.catalog.metadata, rank) for rank in ranks]
            )
            return metadata
        else:
            by_rank = (
                endings_by_rank(source.catalog)
                if encoded_tree_spec(source.catalog.metadata, 0)
                else []
            )
        distinct = {id(endings): endings for endings in by_rank}
        encoded = {
            number: encode_tree_spec(nested(self._chosen(endings)), entries)
            for number, endings in distinct.items()
        }
        attach_tree_specs(metadata, [encoded[id(endings)] for endings in by_rank])
        return metadata

    def _outputs_of(self, checkpoint: Checkpoint) -> Iterator[Output]:
        reader = ItemReader(checkpoint.catalog, checkpoint.directories)
        for key, typed_path in self._typed_paths.items():
            name, value = key_of(typed_path), self._contents.values[key]
            for piece in checkpoint.catalog.items_of(key):
                index, size = MetadataIndex(name, piece.index.offset), piece.location.length
                if piece.copy_of_rank is not None and key in checkpoint.catalog.per_rank_keys:
                    index = own_alias(name, piece.rank, piece.shape)
                elif piece.copy_of_rank is not None:
                    index = replica_alias(index, piece.rank)
                if isinstance(value, LazyTensor) and piece.shape is not None:
                    size = math.prod(piece.shape) * value.dtype.itemsize
                read = functools.partial(
                    self._read_cast, key, functools.partial(reader.read, piece)
                )
                yield Output(index, piece.rank, address_of(piece.location), size, read)

    def _output_of(self, key: str) -> Output:
        name, value = key_of(self._typed_paths[key]), self._contents.values[key]
        if isinstance(value, LazyTensor):
            index = MetadataIndex(name, [0] * len(value.shape))
            return Output(index, 0, value, value.size, self._cast(key, value).read)
        return Output(MetadataIndex(name), 0, value, value.size, value.stored)


def _in_one_tree(typed_paths: Mapping[str, TypedPath], source: Checkpoint) -> dict[str, TypedPath]:
    """Where one rank saved a value and another a container, the lower rank's stays."""

    def rank_of(key: str) -> int:
        return min(piece.rank for piece in source.catalog.items_of(key))

    by_path = {_dcp_path(at): key for key, at in typed_paths.items()}
    inner = defaultdict(list)
    for path, key in by_path.items():
        for outer in filter(None, (by_path.get(path[:end]) for end in range(len(path)))):
            inner[outer].append(key)
    dropped: set[str] = set()
    for outer, keys in inner.items():
        if (own := rank_of(outer)) != (lowest := min(map(rank_of, keys))):
            dropped.update(keys if own < lowest else [outer])
    return {key: at for key, at in typed_paths.items() if key not in dropped}


def _counted(value: Value, advance: Callable[[int], None]) -> Any:
    """What goes in a file's tree: an object as it is, and a tensor that reports when it is read."""

    def read() -> Any:
        result = value.read()
        advance(value.size)
        return result

    return dataclasses.replace(value, read=read) if isinstance(value, LazyTensor) else read()


def _dcp_path(typed_path: TypedPath) -> tuple[str | int, ...]:
    return tuple(step.key if step.kind is list else str(step.key) for step in typed_path)


def _entry_of(value: Value) -> STORAGE_TYPES:
    if not isinstance(value, LazyTensor):
        return BytesStorageMetadata()
    size = torch.Size(value.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(value.dtype), size, [whole])


def write_checkpoint(
    directory: Directory,
    metadata: Metadata,
    outputs: Sequence[Output],
    *,
    world_size: int,
    compress: bool,
    advance: Callable[[int], None],
) -> None:
    """Writes any number of ranks' files, and commits as a save does, so an old one survives."""
    claim = Claim(directory, uuid.uuid4().hex)
    by_rank: dict[int, list[Output]] = defaultdict(list)
    for output in outputs:
        by_rank[output.rank].append(output)
    directory.prepare()
    try:
        claim.from_zero = not claim.claim_directory(overwrite=True)
        results = [
            _write_rank(directory, of_rank, claim.first_number, compress, advance)
            for _, of_rank in sorted(by_rank.items())
        ]
        directory.sync()
        final = finalize_metadata(
            metadata, results, save_id=claim.save_id, world_size=world_size, directories=1
        )
        found = claim.prepare(final.metadata, final.files)
        check_none_missing(final.files - found, directory.url)
        claim.commit()
    except BaseException:
        claim.withdraw(has_stopped=True)
        raise
    claim.clean_up(final.files)


def _write_rank(
    directory: Directory,
    outputs: Sequence[Output],
    first_number: int,
    compress: bool,
    advance: Callable[[int], None],
) -> Results:
    distinct = {output.origin: output for output in outputs}
    size = sum(output.size for output in distinct.values())
    budget, _, most_files = plan_resources([directory], size, None, None, 1)
    contents = partition([_source(output, advance) for output in distinct.values()], most_files)
    files = [
        FileWriter(names.data_file(outputs[0].rank, number), items)
        for number, items in enumerate(contents, first_number)
    ]
    # Each open file holds a whole item, beside those whose tasks are under way.
    room = budget.in_flight // max(1, *(output.size for output in outputs))
    job = WriteJob(Pipeline(budget), directory.create, room < 8, compress, lambda _: None)
    write_files(files, job, most_open=max(1, room // 2) if room >= 8 else 1)
    places = {
        item.source.index: (number, item.record.offset, item.record.stored_size)
        for number, file in enumerate(files)
        for item in file.items
    }
    rows: list[Row] = [
        (each.index.fqn, each.index.offset, *places[distinct[each.origin].index])
        for each in outputs
    ]
    return Results.of([file.record for file in files], rows)


def _source(output: Output, advance: Callable[[int], None]) -> WriteSource:
    def read() -> torch.Tensor | io.BytesIO:
        data = output.read()
        advance(output.size)
        return io.BytesIO(data) if isinstance(data, bytes) else data

    return WriteSource(output.index, output.size, read)
