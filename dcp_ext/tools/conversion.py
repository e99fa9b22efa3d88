"""`convert`: between checkpoints, safetensors and `.pt` files."""

import copy
import dataclasses
import functools
import io
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from dcp_ext.engine.discovery import find_base
from dcp_ext.engine.endpoint import new_operation
from dcp_ext.errors import CheckpointExistsError, CorruptCheckpointError, some_of
from dcp_ext.format import names
from dcp_ext.format.catalog import address_of, own_alias, replica_alias
from dcp_ext.format.safetensors_header import can_hold
from dcp_ext.format.tree_spec import attach_tree_specs, encode_tree_spec, encoded_tree_spec
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import Locations, PathLike
from dcp_ext.full_state.model_directory import ModelFiles, adapted_config, assets_in, plan_directory
from dcp_ext.full_state.safetensors_files import Replacement, files_of
from dcp_ext.full_state.single_file import SingleFile
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.run.run_files import RECORD
from dcp_ext.save.rank_files import RankItems, SaveOptions
from dcp_ext.save.rank_save import Role, Save
from dcp_ext.state.export_casts import cast_dtypes, cast_tensors, check_export_cast
from dcp_ext.state.pretrained import CONFIG
from dcp_ext.tensors.buffers import MiB
from dcp_ext.tensors.tree import LazyTensor, TensorStub
from dcp_ext.tools.checkpoint import Checkpoint, is_run, open_directories
from dcp_ext.tools.contents import Contents, Openable, Value, contents_of
from dcp_ext.tools.keys import Ending, Selection, TypedPath, endings_by_rank, key_of, nested
from dcp_ext.tools.lazy_export import LazyShards
from dcp_ext.tools.model_export import IncompleteModelError, find_model, model_dtypes, model_files
from dcp_ext.tools.text import Progress

# A save holds an item for each of its open files, so larger ones are written one by one.
_LARGEST_SIDE_BY_SIDE = 16 * MiB


@dataclasses.dataclass(frozen=True, slots=True)
class _OutputItem:
    """An item of the new checkpoint. Those of one rank with the same `origin` are stored once."""

    index: MetadataIndex  # an alias, for a copy
    rank: int
    origin: Hashable
    stub: TensorStub | None  # None unless it is a dense tensor
    read: Callable[[], torch.Tensor | bytes]

    @property
    def size(self) -> int:
        return self.stub.size if self.stub else 0


class Conversion(msgspec.Struct, kw_only=True):
    """What `convert` has written. It is also the command's JSON."""

    version: int = 1
    path: str
    format: Literal["dcp_ext", "safetensors", "pt"]
    keys: int
    stored_bytes: int
    dropped_keys: list[str] = []  # that the format cannot hold
    lowest_rank_only: list[str] = []


def open_destination(
    path: PathLike, source: Openable, options: Mapping[str, Any], *, as_model: bool, overwrite: bool
) -> SingleFile | Directory:
    """Opens `path`, or refuses it if writing there would destroy something."""
    locations = Locations(options, None, None)
    model = SingleFile(path, locations, is_directory=True) if as_model else None
    destination = model or SingleFile.named(path, options) or locations.open(path, path)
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
    """Identifies its files or directories, by whichever path or link they were reached."""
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
    """Writes the chosen keys of a source in another form, and reads them only as it goes."""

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
        self._model_directory: Directory | None = None
        if isinstance(source, SingleFile) and source.is_directory:
            self._model_directory = source.directory
        if isinstance(source, Checkpoint):
            source.check_has_all_ranks()
            if holes := [key for key in self._typed_paths if not source.catalog.is_complete(key)]:
                raise CorruptCheckpointError(f"The checkpoint holds only part of {some_of(holes)}.")

    @functools.cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        """The dtype that each tensor gets. The export of a model asks its rules instead."""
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
            file.write_torch_file(tree)
        return self._result(file, [file.name], self._typed_paths, typed_paths)

    def to_safetensors(
        self, file: SingleFile, max_shard_size: int, assets_from: PathLike | None
    ) -> Conversion:
        """Writes a file or a model directory, which gets the model alone if a config is known."""
        chosen = self._typed_paths
        assets = self._assets(file, assets_from) if file.is_directory else {}
        is_step = file.is_directory and not self._model_directory
        given = assets if assets_from else {}
        if is_step and (saved := find_model(self._contents, chosen, given)):
            # Whoever picks a part of a model's tensors, and no config, wants those tensors.
            is_picked = bool(self._selection.include or self._selection.exclude) and not assets_from
            with suppress(*[IncompleteModelError] * is_picked), self._shards(saved.keys) as shards:
                files = model_files(saved, shards, self._dtype, assets)
                plan = plan_directory(file.directory, files, assets, max_shard_size)
                shards.write(file.directory, plan)
                return self._written(file, files, self._tensor_keys(saved.keys))
        with self._shards(chosen) as shards:
            known = {key_of(chosen[key]): to for key, to in self._dtypes.items() if key in chosen}
            files = ModelFiles(file.name, cast_tensors(shards.tensors, self._dtype, known), {})
            if file.is_directory:
                plan = plan_directory(file.directory, files, assets, max_shard_size)
            else:
                plan = Replacement(file.directory, file.name, files.tensors, max_shard_size, {})
            shards.write(file.directory, plan)
        return self._written(file, files, chosen)

    def _assets(self, file: SingleFile, assets_from: PathLike | None) -> dict[str, bytes]:
        """Returns those of `assets_from`, or the source's, or else the destination's config."""
        source = file.other_directory(assets_from) if assets_from else self._model_directory
        if source:
            return assets_in(source, self._dtype)
        if file.directory.size(CONFIG):
            return {CONFIG: adapted_config(file.directory.read(CONFIG), self._dtype)}
        return {}

    def _tensor_keys(self, keys: Iterable[str]) -> list[str]:
        """Returns those of `keys` that a safetensors file can hold."""
        values = self._contents.values
        return [key for key in keys if can_hold(key_of(self._typed_paths[key]), values[key])]

    @contextmanager
    def _shards(self, keys: Iterable[str]) -> Iterator[LazyShards]:
        """Yields the tensors among `keys`, under their new names, with a progress bar."""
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

    def to_checkpoint(
        self, path: PathLike, options: Mapping[str, Any], *, compress: bool
    ) -> Conversion:
        """Saves as each of the source's ranks in turn, so files, shards and copies stay theirs."""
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
        [directory], locations = open_directories([path], options), Locations(options, None, None)
        metadata.storage_meta = StorageMeta(checkpoint_id=directory.url)
        by_rank: list[list[_OutputItem]] = [[] for _ in range(world_size)]
        for each in outputs:
            by_rank[each.rank].append(each)
        how = SaveOptions(
            compression="zstd" if compress else None, has_one_directory=True, is_only_writer=True
        )
        operation = new_operation(self, "save", path, locations, 0)
        save = Save(path, locations, how, Role(0, is_coordinator=True), operation)
        total = sum({(each.rank, each.origin): each.size for each in outputs}.values())
        with self._progress(total) as advance:
            _save_in_turn(save, metadata, [_rank_items(each, advance) for each in by_rank])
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

    def _read_cast(self, key: str, read: Callable[..., Any], *arguments: object) -> Any:
        if not isinstance(stored := read(*arguments), torch.Tensor):
            return stored
        check_export_cast(key, stored, dtype := self._dtypes.get(key, stored.dtype))
        return stored.to(dtype)

    def _chosen(self, endings: list[Ending]) -> list[Ending]:
        wants, stripped = self._selection.wants, self._selection.stripped
        return [(stripped(path), end) for path, end in endings if path and wants(key_of(path))]

    def _metadata(self, entries: dict[str, STORAGE_TYPES]) -> Metadata:
        """Returns the new checkpoint's metadata, with each rank's containers of the chosen keys."""
        source, contents = self._source, self._contents
        paths = {key_of(path): _dcp_path(path) for path in self._typed_paths.values()}
        metadata = Metadata(entries, paths)
        if not isinstance(source, Checkpoint):
            stored = [(path, None) for path in contents.typed_paths.values()]
            by_rank = [[*stored, *contents.empty_mappings]]
        elif not any(self._selection):
            saved, ranks = source.catalog.metadata, range(source.catalog.world_size)
            metadata.planner_data = copy.copy(saved.planner_data)
            attach_tree_specs(metadata, [encoded_tree_spec(saved, rank) for rank in ranks])
            return metadata
        else:
            has_specs = encoded_tree_spec(source.catalog.metadata, 0)
            by_rank = endings_by_rank(source.catalog) if has_specs else []
        distinct = {id(endings): endings for endings in by_rank}
        encoded = {
            number: encode_tree_spec(nested(self._chosen(endings)), entries)
            for number, endings in distinct.items()
        }
        attach_tree_specs(metadata, [encoded[id(endings)] for endings in by_rank])
        return metadata

    def _outputs_of(self, checkpoint: Checkpoint) -> Iterator[_OutputItem]:
        """Yields each stored chunk, value and copy of the chosen keys."""
        reader = ItemReader(checkpoint.catalog, checkpoint.directories)
        for key, typed_path in self._typed_paths.items():
            name, value = key_of(typed_path), self._contents.values[key]
            for item in checkpoint.catalog.items_of(key):
                index, stub = MetadataIndex(name, item.index.offset), None
                if item.copy_of_rank is not None and key in checkpoint.catalog.per_rank_keys:
                    index = own_alias(name, item.rank, item.shape)
                elif item.copy_of_rank is not None:
                    index = replica_alias(index, item.rank)
                if isinstance(value, LazyTensor) and item.shape is not None:
                    stub = TensorStub(value.dtype, item.shape)
                read = functools.partial(self._read_cast, key, reader.read, item)
                yield _OutputItem(index, item.rank, address_of(item.location), stub, read)

    def _output_of(self, key: str) -> _OutputItem:
        name, value = key_of(self._typed_paths[key]), self._contents.values[key]
        if isinstance(value, LazyTensor):
            index = MetadataIndex(name, [0] * len(value.shape))
            return _OutputItem(index, 0, value, value, self._cast(key, value).read)
        return _OutputItem(MetadataIndex(name), 0, value, None, value.stored)


def _in_one_tree(typed_paths: Mapping[str, TypedPath], source: Checkpoint) -> dict[str, TypedPath]:
    """Drops keys where one rank saved a value and another a container. The lower rank wins."""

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
    """Returns an object's value, or a lazy tensor that reports when it is read."""

    def read() -> Any:
        result = value.read()
        advance(value.size)
        return result

    return dataclasses.replace(value, read=read) if isinstance(value, LazyTensor) else read()


def _dcp_path(typed_path: TypedPath) -> tuple[str | int, ...]:
    return tuple(step.key if step.kind is list else str(step.key) for step in typed_path)


def _entry_of(value: object) -> STORAGE_TYPES:
    if not isinstance(value, TensorStub):
        return BytesStorageMetadata()
    size = torch.Size(value.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(value.dtype), size, [whole])


def _save_in_turn(save: Save, metadata: Metadata, by_rank: Sequence[RankItems]) -> None:
    """Takes every rank's part in `save`. They name no host, so each may use all its cores."""
    try:
        assignments = save.assign_ranks([save.prepare()._replace(host="")] * len(by_rank), None)
        save.commit(metadata, list(map(save.write, by_rank, assignments)))
    except BaseException as error:
        save.abandon(error)
        raise


def _rank_items(outputs: Sequence[_OutputItem], advance: Callable[[int], None]) -> RankItems:
    """Returns what a save takes for one rank. A repeated origin makes a tied item."""

    def read(output: _OutputItem) -> torch.Tensor | io.BytesIO:
        data = output.read()
        advance(output.size)
        return io.BytesIO(data) if isinstance(data, bytes) else data

    stored: dict[Hashable, _OutputItem] = {}
    tied, ties = [], {}
    for each in outputs:
        if (first := stored.setdefault((each.origin, each.index.offset), each)) is not each:
            tied.append(_write_item(each))
            ties[each.index.fqn] = first.index.fqn
    reads: list[Any] = [functools.partial(read, each) for each in stored.values()]
    is_large = any(each.size > _LARGEST_SIDE_BY_SIDE for each in outputs)
    return RankItems(list(map(_write_item, stored.values())), reads, tied, ties, is_large)


def _write_item(output: _OutputItem) -> WriteItem:
    if not isinstance(entry := _entry_of(output.stub), TensorStorageMetadata):
        return WriteItem(output.index, WriteItemType.BYTE_IO)
    data = TensorWriteData(entry.chunks[0], entry.properties, entry.size)
    return WriteItem(output.index, WriteItemType.TENSOR, tensor_data=data)
