"""Whole tensors at one path: a file, whose suffix chooses its format, or a model directory."""

import copy
import functools
import io
import json
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import IO, Any, Literal, NamedTuple, cast

import torch

from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.engine.discovery import entry_of, find_safetensors, read_index
from dcp_ext.errors import (
    AccessDeniedError,
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    UntrustedPickleError,
    some_of,
)
from dcp_ext.format import names
from dcp_ext.format.archive import LOCAL_SIGNATURE
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.values import load_value
from dcp_ext.fs.directory import Appender, Directory, MissingFileError, temporary_name
from dcp_ext.fs.locations import Locations, PathLike, shown, split_name
from dcp_ext.full_state import quantization, safetensors_files
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.state.pretrained import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from dcp_ext.tensors.buffers import BLOCK_SIZE, MiB, as_bytes, cut, empty_bytes
from dcp_ext.tensors.shards import identity_of
from dcp_ext.tensors.tree import KeyPath, LazyTensor, SliceableTensor, Tree, leaves, mapped
from dcp_ext.tensors.views import is_dense

DEFAULT_SHARD_SIZE = 5 * 10**9
_STEP = 32 * MiB  # A remote directory copies what one call reads or writes.


class Configs(NamedTuple):
    """What the files beside some weights say about them."""

    is_model: bool = False  # a whole model's, as opposed to an adapter's or a lone file
    quantization: Mapping[str, Any] = {}
    generation: bytes | None = None
    adapter: Mapping[str, Any] | None = None


def kind_of(path: PathLike) -> Literal["safetensors", "pt"] | None:
    """Returns the format that the suffix of `path` names, if any."""
    return _kind_of_name(split_name(path)[1])


def _kind_of_name(name: str) -> Literal["safetensors", "pt"] | None:
    if names.is_safetensors(name):
        return "safetensors"
    return "pt" if names.without_index(name.lower()).endswith((".pt", ".pth", ".bin")) else None


class SingleFile:
    """A path for whole tensors, which need not exist yet. It may be an index and its shards."""

    def __init__(
        self, path: PathLike, locations: Locations, *, is_directory: bool | None = None
    ) -> None:
        self.url, self._path, self._locations = os.fspath(shown(path)), path, locations
        self.is_directory = kind_of(path) is None if is_directory is None else is_directory
        self.kind = "safetensors" if self.is_directory else kind_of(path) or "safetensors"
        parent, name = (path, names.MODEL) if self.is_directory else split_name(path)
        self.name = name.removesuffix(names.INDEX_SUFFIX)
        self.directory = locations.open(parent, path)

    @classmethod
    def named(cls, path: PathLike, options: Mapping[str, Any]) -> "SingleFile | None":
        """Opens `path` if it has a file's suffix and is no directory."""
        file = cls(path, Locations(options, None, None)) if kind_of(path) else None
        return None if not file or file.directory.has_directory(file.name) else file

    @classmethod
    def existing(cls, path: PathLike, options: Mapping[str, Any]) -> "SingleFile | None":
        """As `named`, but it also opens a model directory."""
        if file := cls.named(path, options):
            return file
        file = cls(path, Locations(options, None, None), is_directory=True)
        is_checkpoint = file.directory.size(names.METADATA) is not None
        return (
            None if is_checkpoint or not names.is_model_directory(file.directory.names()) else file
        )

    def sizes(self) -> dict[str, int]:
        """Returns the size of each file that it now consists of."""
        is_torch = self.kind == "pt"
        files = [self.name] if is_torch else safetensors_files.files_of(self.directory, self.name)
        return {name: size for name in files if (size := self.directory.size(name)) is not None}

    def identities(self, shards: Iterable[str]) -> dict[str, object]:
        """Returns what tells each of its files from any other, or None where nothing does."""
        found: dict[str, object] = {}
        files = [*{entry_of(self.directory, self.name), *shards}]
        self.directory.for_each(
            files, lambda name: found.update({name: self.directory.identity(name)})
        )
        return found

    def weights_name(self) -> str:
        """Returns the file that `from_pretrained` would choose in a directory, or else this one."""
        if not self.is_directory:
            return self.name
        present = self.directory.names()
        stated = self._config(CONFIG).get("transformers_weights") if CONFIG in present else None
        choices = [stated] if stated and names.stays_inside(stated) else names.WEIGHTS
        found = [each for each in choices if {each, each + names.INDEX_SUFFIX} & {*present}]
        if any(map(names.is_dcps, present)):
            why = "it has a checkpoint's files. Load those with dcp.load or Checkpointer"
        elif found and ADAPTER_CONFIG in present and not _is_adapters(found[0]):
            raise StateMismatchError(
                f"{self.url!r} has both a model and an adapter. Load {found[0]!r} in it by its own "
                "path, and then the adapter's file."
            )
        elif found:
            return found[0].removesuffix(names.INDEX_SUFFIX)
        elif weights := sorted(filter(_kind_of_name, present)):
            why = (
                f"it has no {names.MODEL} and no index of it, only {some_of(weights)}. To load one "
                "of those, pass its own path"
            )
        else:
            why = f"it has no {names.MODEL}" if present else "the path is empty or does not exist"
        raise CheckpointNotFoundError(f"There is no model in {self.url!r}: {why}.")

    def with_name(self, name: str) -> "SingleFile":
        """Returns the same path, with its weights in the file `name`."""
        file = copy.copy(self)
        file.name, file.kind = name, _kind_of_name(name) or self.kind
        return file

    def configs(self) -> Configs:
        """Reads the configs of a directory, or those beside a variant's file."""
        stems = {each.partition(".")[0] for each in names.WEIGHTS}
        if not self.is_directory and self.name.partition(".")[0] not in stems:
            return Configs()
        if _is_adapters(self.name):
            return Configs(adapter=self._config(ADAPTER_CONFIG) or None)
        if not (config := self._config(CONFIG)):
            return Configs(self.is_directory)
        return Configs(True, quantization.settings_in(config), self._beside(GENERATION_CONFIG))

    def catalog(self) -> Catalog:
        """Reads the headers of safetensors."""
        return find_safetensors(self.directory, self.name).catalog

    def tensors(self, catalog: Catalog) -> dict[str, SliceableTensor]:
        """Returns the tensors of safetensors, to be read on demand. Tied keys have one object."""
        reader, tensors = ItemReader(catalog, [self.directory]), {}
        known: dict[object, SliceableTensor] = {}
        for key in catalog.keys:
            [item], entry = catalog.originals_of(key), catalog.tensor_entry(key)
            assert entry
            read = functools.partial(reader.assemble, key)
            lazy = SliceableTensor(entry.properties.dtype, tuple(entry.size), read, read)
            place = (item.location.relative_path, item.location.offset) if lazy.size else key
            tensors[key] = known.setdefault(place, lazy)
        return tensors

    def read(self, *, trust_pickle: bool = False, check: bool = True) -> Tree:
        """Returns the state, with a `LazyTensor` for each dense tensor. `check` reads CRCs."""
        if self.kind != "pt":
            return self.tensors(self.catalog())
        read = functools.partial(_read_torch_file, self.directory, trust=trust_pickle, check=check)
        entry = entry_of(self.directory, self.name)
        if not (index := names.is_index(entry) and read_index(self.directory, entry)):
            return read(self.name)
        shards = {name: read(name) for name in sorted({*index.values()})}
        if lost := [key for key, name in index.items() if key not in shards[name]]:
            raise CorruptCheckpointError(
                f"{self.directory.url_of(entry)!r} lists {some_of(lost)}, which its shards do not "
                "hold."
            )
        return {key: shards[name][key] for key, name in index.items()}

    def write_torch_file(self, tree: Tree) -> None:
        """Writes a `torch.save` file, which appears only whole. It holds all tensors in memory."""

        @functools.cache
        def fetch(lazy: LazyTensor) -> torch.Tensor:
            tensor = lazy.read()
            # Of a view, torch.save would store all that it is a view of.
            return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()

        size = sum(value.size for _, value in leaves(tree) if isinstance(value, LazyTensor))
        self.directory.prepare()
        self.directory.check_can_publish(lambda: temporary_name(self.name))
        state = mapped(tree, lambda _, lazy: fetch(lazy), lambda each: isinstance(each, LazyTensor))
        sink = _TorchSaveStream(file := self.directory.publish(self.name, size))
        try:
            torch.save(state, cast(IO[bytes], sink))
            sink.failure.raise_if_any()
            file.close()
        except BaseException:
            file.discard()
            raise

    def other_directory(self, path: PathLike) -> Directory:
        """Opens `path` with the same storage options."""
        return self._locations.open(path, self._path)

    def _beside(self, name: str) -> bytes | None:
        # Whoever may read a file need not be allowed to read those beside it.
        with suppress(MissingFileError, *(() if self.is_directory else [AccessDeniedError])):
            return self.directory.read(name)
        return None

    def _config(self, name: str) -> dict[str, Any]:
        content = self._beside(name)
        try:
            return {} if content is None else dict(json.loads(content))
        except (ValueError, TypeError) as error:
            url = self.directory.url_of(name)
            raise CorruptCheckpointError(f"{url!r} is malformed: {error}.") from None


def _is_adapters(name: str) -> bool:
    return name.startswith("adapter_model.")


def _read_torch_file(directory: Directory, name: str, *, trust: bool, check: bool) -> Tree:
    """Maps a `torch.save` file, and returns its state with a `LazyTensor` for each dense tensor."""
    url = directory.url_of(name)
    with _on_local_disk(directory, name) as path:
        try:
            state = _load(path, trust=trust, check=check)
        except UntrustedPickleError as error:
            raise UntrustedPickleError(
                f"{url!r} was not loaded: {error}, which could run code. If you trust the file, "
                "pass trust_pickle=True (--trust-pickle on the command line), or allow the class "
                "with torch.serialization.add_safe_globals."
            ) from None
        except (CheckpointError, MemoryError, ImportError):
            raise
        except Exception as error:
            raise CorruptCheckpointError(
                f"{url!r} is damaged, or torch.save did not write it ({error!r})."
            ) from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{url!r} holds a {type(state).__name__}, and not a dict.")
    seen: dict[object, LazyTensor] = {}

    def deferred(_: KeyPath, tensor: torch.Tensor) -> object:
        if not is_dense(tensor) or tensor.is_meta:
            return tensor
        lazy = LazyTensor(tensor.dtype, tuple(tensor.shape), tensor.detach)
        return seen.setdefault(identity_of(tensor), lazy)

    return cast(Tree, mapped(state, deferred))


@contextmanager
def _on_local_disk(directory: Directory, name: str) -> Iterator[str]:
    """Yields the file's path, or that of a temporary copy if it is at a URL."""
    if (size := directory.size(name)) is None:
        raise CheckpointNotFoundError(f"There is no file at {directory.url_of(name)!r}.")
    with closing(directory.reader(name)) as reader:
        if directory.is_local:
            if size:  # Reading a byte shows a refusal, which must not pass for damage.
                reader.read_into(0, [empty_bytes(1)])
            yield directory.url_of(name)
            return
        with tempfile.NamedTemporaryFile(prefix="dcp_ext-") as copy:  # A mapping outlives it.
            for start in range(0, size, _STEP):
                reader.read_into(start, [part := empty_bytes(min(_STEP, size - start))])
                copy.write(part.data)
            copy.flush()
            yield copy.name


def _load(path: str, *, trust: bool, check: bool) -> Any:
    with open(path, "rb") as file:
        is_zip = file.read(len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE  # since torch 1.6
    if is_zip and check:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                with archive.open(record) as content:
                    while record.CRC and content.read(BLOCK_SIZE):  # torch.load checks none
                        pass
    load = functools.partial(torch.load, weights_only=False) if trust else load_value
    return load(path, map_location="cpu", mmap=is_zip)


class _TorchSaveStream(io.RawIOBase):
    """Appends to a file. It keeps a failure back, which torch would replace with a vaguer one."""

    def __init__(self, file: Appender) -> None:
        self._file, self.failure = file, FirstFailure()

    def write(self, data: Any) -> int:
        with self.failure.deferring():
            for part in () if self.failure.error else cut(as_bytes(data), _STEP):
                self._file.write([part])
        return len(data)
