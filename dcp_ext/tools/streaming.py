"""`stream_weights`: a model's tensors for an inference engine, as an export would hold them."""

import functools
import weakref
from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from dcp_ext.compat.internals import is_whole_tensor
from dcp_ext.engine.resources import check_limits
from dcp_ext.errors import CheckpointNotFoundError, StateMismatchError, some_of, warn
from dcp_ext.format import names
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX
from dcp_ext.fs.locations import Locations, PathLike
from dcp_ext.full_state.export_plan import Distributed
from dcp_ext.full_state.single_file import SingleFile
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.run.following import Applied, Update, applied
from dcp_ext.run.restoring import MAY_BE_A_RACE
from dcp_ext.state.export_casts import cast_tensors, check_export_cast, check_export_dtype
from dcp_ext.tensors.pieces import reoriented
from dcp_ext.tensors.shards import identity_of
from dcp_ext.tensors.tree import KeyPath, LazyTensor, dotted, mapped
from dcp_ext.tools.checkpoint import Checkpoint
from dcp_ext.tools.contents import Contents, contents_in, contents_of, open_source
from dcp_ext.tools.keys import key_of
from dcp_ext.tools.lazy_export import LazyShards, sources_of
from dcp_ext.tools.model_export import find_model, model_dtypes, model_files, train_states
from dcp_ext.tools.runs import open_step

Pairs: TypeAlias = Generator[tuple[str, torch.Tensor], None, None]
# Yields the source's tensors of these keys in order, in these dtypes, on this device.
_Read: TypeAlias = Callable[
    [Mapping[str, torch.dtype], torch.device], Generator[torch.Tensor, None, None]
]

_MOST_ATTEMPTS = 8


def stream_weights(
    path: PathLike | Update,
    *,
    step: int | Literal["latest", "best"] | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    key: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    memory_limit: int | None = None,
) -> Pairs:
    """Yields a model's `(name, tensor)` pairs, with the names and layouts of `save_pretrained`.

    It needs no ranks. Threads read ahead, and verify each tensor before it is yielded. If the step
    expires meanwhile, it warns and yields all names again, from the step that has taken its place.

    Args:
        path: A run, a checkpoint, a model directory or a file of weights, which may be a URL. Or an
            update from `Checkpointer.updates`, which it applies. It then yields only the tensors
            that have changed, as views of the follower's own.
        step: Of a run. By default it is the latest.
        device: Where the tensors go. By default it is the CPU.
        dtype: Casts the floats, as an export does.
        key: Where the model lies in the saved state, if that has several.
        storage_options: Passed to fsspec.
        memory_limit: The most bytes that it holds besides the largest tensor. By default it is
            256 MiB, or what the threads need.
    """
    check_export_dtype(dtype)
    check_limits(memory_limit, None)
    device = torch.device("cpu" if device is None else device)
    if device.type == "meta":
        raise ValueError(
            "The meta device holds no values. For names and shapes, use open_checkpoint."
        )
    if isinstance(path, Update):
        if step is not None:
            raise ValueError("An update is of one step, so it takes no step=.")
        update = applied(path)
        return _noting_the_end(update, _changed_by(update, key, dtype), device)
    request = _Request(path, step, dtype, key, storage_options or {}, memory_limit)
    return _closed_at_exit(_outlasting_retention(request, request.open(), device))


@dataclass(frozen=True)
class _Weights:
    """A model's tensors by name, each as parts of those that its source has."""

    tensors: Mapping[str, Distributed]
    sources: Mapping[str, Distributed]  # by key. Each is one part, which has its number.
    read: _Read
    save_id: str | None = None

    def pairs(self, device: torch.device) -> Pairs:
        """Reads each of the source's tensors once, and holds it until its last part has gone."""
        unordered = {name: sorted(sources_of(each)) for name, each in self.tensors.items()}
        needs = dict(sorted(unordered.items(), key=lambda item: item[1]))
        last_users = {number: name for name, numbers in needs.items() for number in numbers}
        keys = {number: key for key, each in self.sources.items() for number in sources_of(each)}
        dtypes = {keys[number]: self.tensors[name].dtype for number, name in last_users.items()}
        held: dict[int, torch.Tensor] = {}
        with closing(self.read(dtypes, device)) as in_order:
            for name, numbers in needs.items():
                held |= {number: next(in_order) for number in numbers if number not in held}
                yield name, _assembled(self.tensors[name], held, device)
                held = {number: each for number, each in held.items() if last_users[number] != name}
            next(in_order, None)  # It may have a last check.


def _assembled(
    tensor: Distributed, sources: Mapping[int, torch.Tensor], device: torch.device
) -> torch.Tensor:
    """Returns a view of its source if it lies there in one piece, and otherwise a copy."""
    views = {
        part.box: reoriented(part.local.of(sources[part.holders[0][1]]), part.dims)
        for part in tensor.parts
    }
    if len(views) == 1:
        return views.popitem()[1].contiguous()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    for box, view in views.items():
        box.of(whole).copy_(view)
    return whole


@dataclass(frozen=True, repr=False)  # The storage options may hold credentials.
class _Request:
    """The arguments of `stream_weights`, which may have to open their path more than once."""

    path: PathLike
    step: int | str | None
    dtype: torch.dtype | None
    key: str | None
    storage_options: Mapping[str, Any]
    memory_limit: int | None

    def open(self) -> _Weights:
        """A step may expire once it has been listed, so only an error that comes twice counts."""
        failures: list[str] = []
        while True:
            try:
                return self._open_once()
            except MAY_BE_A_RACE as error:
                if str(error) in failures or len(failures) == _MOST_ATTEMPTS:
                    raise
                failures.append(str(error))

    def _open_once(self) -> _Weights:
        source = self._source()
        if isinstance(source, SingleFile):
            return self._open_files(source.with_name(source.weights_name()))
        source.check_has_all_ranks()
        reader = ItemReader(source.catalog, source.directories, self.memory_limit)
        tensors, sources = _model_in(contents_of(source), self.key, self.dtype)
        return _Weights(tensors, sources, reader.read_ahead, _save_id(source))

    def _source(self) -> Checkpoint | SingleFile:
        """As the commands open it, and also the directory of an adapter or of `.bin` files."""
        paths, options = [self.path], self.storage_options
        files = SingleFile(self.path, Locations(options, None, None))
        present = files.directory.names() if files.is_directory and self.step is None else []
        has_weights = any(names.without_index(name) in names.WEIGHTS for name in present)
        if has_weights and not any(map(names.is_dcps, present)):
            return files
        which = None if self.step is None else str(self.step)
        return open_step(paths, which, options) or open_source(paths, options)

    def _open_files(self, file: SingleFile) -> _Weights:
        """A model directory has the right names already."""
        if file.kind == "pt":
            contents = contents_of(file)
            read: _Read = functools.partial(_read_in_turn, contents)
        else:
            catalog = file.catalog()
            reader = ItemReader(catalog, [file.directory], self.memory_limit)
            stored = file.tensors(catalog)
            in_order = (item.key for items in catalog.by_file.values() for item in items)
            contents = contents_in({key: stored[key] for key in in_order}, file.url)
            identities = functools.partial(file.identities, catalog.raw_files)
            read = functools.partial(_read_unless_replaced, reader, identities, identities(), file)
        if not file.is_directory:
            return _Weights(*_model_in(contents, self.key, self.dtype), read)
        shards = _shards_under(contents, f"{self.key}." if self.key else "")
        known = model_dtypes(contents, file.directory, self.dtype) if self.dtype else {}
        tensors = _without_ties(cast_tensors(shards.tensors, self.dtype, known))
        return _Weights(tensors, shards.tensors, read)


def _outlasting_retention(request: _Request, weights: _Weights, device: torch.device) -> Pairs:
    for _ in range(_MOST_ATTEMPTS):
        try:
            yield from weights.pairs(device)
            return
        except StateMismatchError as error:  # Its advice is for loads into a state dict.
            raise ValueError(
                f"{error.key!r} does not survive the cast to {request.dtype}."
            ) from error
        except MAY_BE_A_RACE:
            if weights.save_id is None or (newer := request.open()).save_id == weights.save_id:
                raise
        warn(
            "A step has expired or was replaced while its weights were being streamed. All of them "
            "come again, from the step that has taken its place."
        )
        weights = newer
    raise CheckpointNotFoundError(
        f"Steps expire faster than their weights are streamed: {_MOST_ATTEMPTS} attempts failed. "
        "Raise keep_last in the job that saves them, or pin a step."
    )


def _closed_at_exit(pairs: Pairs) -> Pairs:
    """Python would close an open stream only after it has halted the workers, and wait for them."""
    stream = weakref.ref(pairs)

    def close() -> None:
        if still_open := stream():
            with suppress(ValueError):  # A daemon thread is in it, and will never close it.
                still_open.close()

    weakref.finalize(pairs, close)
    return pairs


def _noting_the_end(update: Applied, weights: _Weights, device: torch.device) -> Pairs:
    """The engine may lack any of these until it has had them all, so the next update has them."""
    yield from weights.pairs(device)
    update.unstreamed.difference_update(weights.sources)


def _changed_by(update: Applied, key: str | None, dtype: torch.dtype | None) -> _Weights:
    """Returns the weights that have a part of a tensor that is to be streamed."""
    distinct: dict[Hashable, LazyTensor] = {}

    def held(path: KeyPath, tensor: torch.Tensor) -> LazyTensor:
        if not is_whole_tensor(tensor):
            raise ValueError(
                f"The follower has only a shard of {dotted(path)!r}. For whole tensors, call "
                "updates() without a state."
            )
        lazy = LazyTensor(tensor.dtype, tuple(tensor.shape), tensor.detach)
        return distinct.setdefault(identity_of(tensor), lazy)

    contents = contents_in(mapped(update.values, held), "the state")
    tensors, sources = _model_in(contents, key, dtype)
    changed = {n for each in sources.keys() & update.to_stream for n in sources_of(sources[each])}
    tensors = {name: each for name, each in tensors.items() if changed & sources_of(each)}
    return _Weights(tensors, sources, functools.partial(_read_in_turn, contents))


def _model_in(
    contents: Contents, key: str | None, dtype: torch.dtype | None
) -> tuple[dict[str, Distributed], dict[str, Distributed]]:
    """Returns the model's tensors by name, and the source's by key."""
    shards = _shards_under(contents, prefix := _prefix_of_model(contents, key))
    if saved := find_model(contents, shards.tensors, {}):
        return _without_ties(model_files(saved, shards, dtype, None).tensors), shards.tensors
    # Without a config, nothing would tell the engine of ties. So each name gets its tensor.
    tensors = {each.removeprefix(prefix): tensor for each, tensor in shards.tensors.items()}
    return cast_tensors(tensors, dtype, {}), shards.tensors


def _prefix_of_model(contents: Contents, key: str | None) -> str:
    """Returns that of the one `TrainState`'s model, or else of the one dict that has tensors."""
    scope = f"{key}." if key else ""
    prefixes = {prefix for prefix, _ in train_states(contents) if prefix.startswith(scope)}
    if key and not prefixes:
        return scope
    prefixes = prefixes or {
        f"{key_of(path[:-1])}." if path[1:] else ""
        for each, path in contents.typed_paths.items()
        if isinstance(contents.values[each], LazyTensor) and not each.startswith(RNG_KEY_PREFIX)
    }
    if len(prefixes) > 1:
        raise ValueError(
            f"There are tensors under {some_of(sorted(each[:-1] for each in prefixes))}. Name the "
            "model with key=."
        )
    return next(iter(prefixes), "")


def _shards_under(contents: Contents, prefix: str) -> LazyShards:
    tensors = {
        key: value
        for key, value in contents.values.items()
        if isinstance(value, LazyTensor) and key.startswith(prefix)
        if not key.startswith(RNG_KEY_PREFIX)
    }
    if not tensors:
        raise StateMismatchError(
            f"There is no dense tensor under {prefix[:-1]!r}. The keys are "
            f"{some_of(contents.values)}."
        )
    return LazyShards(tensors)


def _without_ties(tensors: Mapping[str, Distributed]) -> dict[str, Distributed]:
    """Keeps the first name of each tensor, as `save_pretrained` does."""
    first_names = {tensor: name for name, tensor in reversed(list(tensors.items()))}
    return {name: tensor for name, tensor in tensors.items() if first_names[tensor] == name}


def _save_id(checkpoint: Checkpoint) -> str | None:
    return checkpoint.catalog.manifest.save_id if checkpoint.catalog.manifest else None


def _read_in_turn(
    contents: Contents, dtypes: Mapping[str, torch.dtype], device: torch.device
) -> Generator[torch.Tensor, None, None]:
    """For tensors that are in memory already, or in a mapped file."""
    for key, dtype in dtypes.items():
        check_export_cast(key, tensor := contents.values[key].read(), dtype)
        yield tensor.to(device, dtype)


def _read_unless_replaced(
    reader: ItemReader,
    identities: Callable[[], object],
    at_first: object,
    file: SingleFile,
    dtypes: Mapping[str, torch.dtype],
    device: torch.device,
) -> Generator[torch.Tensor, None, None]:
    """Other programs' safetensors have no checksums, by which a mix of two would be noticed."""
    yield from reader.read_ahead(dtypes, device)
    if identities() != at_first:
        raise CheckpointNotFoundError(
            f"{file.url!r} was replaced while it was being read, so the tensors may be of both "
            "models. Stream them again."
        )
