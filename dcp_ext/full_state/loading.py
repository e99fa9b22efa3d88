"""`load_full`: whole tensors, from a file or a model directory, into a state sharded any way."""

import functools
import pickle
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.distributed.checkpoint.stateful import Stateful

from dcp_ext.audit import records
from dcp_ext.audit.operation import progress_bar
from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT
from dcp_ext.distributed.job import has_store
from dcp_ext.errors import CheckpointNotFoundError, StateMismatchError, StorageError, some_of, warn
from dcp_ext.format.blocks import StoredItem
from dcp_ext.format.catalog import Catalog, whole_index
from dcp_ext.fs.locations import PathLike
from dcp_ext.full_state.calls import FullCall, full_call
from dcp_ext.full_state.from_pretrained import LoadRules
from dcp_ext.full_state.matching import Converted, KeyedShard, Matching, Saved
from dcp_ext.full_state.safetensors_files import tensors_of
from dcp_ext.full_state.scattering import Scattering, Wants
from dcp_ext.load.dispatch import LoadAssignment
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.load.rank_load import Load, LoadOptions, channel_of
from dcp_ext.load.requests import LoadJob
from dcp_ext.load.sinks import Destination, ItemSink, Target
from dcp_ext.pauses import autograd_paused
from dcp_ext.planning.renaming import Rename, check_rename, saved_keys_by_name
from dcp_ext.planning.routing import FileView, Route, Router
from dcp_ext.state.model import ModelState
from dcp_ext.state.unsaved import initialise_buffers
from dcp_ext.tensors.ties import identity_of
from dcp_ext.tensors.tree import Tree


class _Opened(NamedTuple):
    """What rank 0 has found."""

    tree: Tree
    saved: list[Saved]
    url: str
    is_directory: bool = False
    is_renamed: bool = False  # `tree` has the state's keys already
    catalog: Catalog | None = None  # of safetensors
    identities: dict[str, object] | None = None  # of their files
    generation_config: bytes | None = None


class _Needs(NamedTuple):
    wants: Wants
    sees_the_same: bool
    host: str
    reads: dict[int, list[ReadItem]]


def load_full(
    path: PathLike,
    state: dict[Any, Any] | Stateful,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    allow_lossy_cast: bool = False,
    trust_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    process_group: dist.ProcessGroup | None = None,
    audit: PathLike | None = None,
    memory_limit: int | None = None,
    progress: bool = False,
) -> None:
    """Loads whole tensors into `state`, in place, however that is sharded.

    Call it on every rank. A failure is raised on all ranks, and keys and shapes are checked before
    anything is changed. Only rank 0 needs to see the files. If all ranks see the very same
    safetensors, each reads its own part.

    Args:
        path: A file or a Hugging Face model directory, as for `save_full`.
        state: As for `save_full`. An optimizer may be fresh. An empty dict gets all that the file
            has in its place. A transformers model also takes the keys and layouts that
            `from_pretrained` does.
        strict: Whether it is an error that the file lacks a key, and worth a warning that it has
            tensors which `state` does not.
        rename: Maps prefixes of the file's dotted keys to the state's, or is a function from the
            one key to the other.
        allow_lossy_cast: Load values that do not fit the target's dtype.
        trust_pickle: Unpickle a `.pt` file without restriction, which may run its code.
        storage_options: Passed to fsspec.
        process_group: The ranks that take part; by default, all.
        audit: A directory or URL for the audit log, one file per rank.
        memory_limit: The most extra bytes that reading its own part takes on this rank.
        progress: Show a progress bar on rank 0.
    """
    options = process_group, storage_options, audit, memory_limit, progress
    with full_call("load", path, *options) as call:
        _Loading(call, state, rename, strict=strict, allows_loss=allow_lossy_cast).run(trust_pickle)


class _Loading:
    _opened: _Opened
    _matching: Matching

    def __init__(
        self, call: FullCall, state: Any, rename: Rename | None, *, strict: bool, allows_loss: bool
    ) -> None:
        self._call, self._state, self._rename = call, state, rename
        self._is_strict, self._allows_loss = strict, allows_loss
        model = LoadRules.of(state)
        self._model = model if model and model.library == "transformers" else None
        self._scattering = Scattering(call.channel, allow_lossy_cast=allows_loss)
        self._reads: dict[int, list[ReadItem]] = {}  # by the saved tensor's number
        self._targets: list[Target] = []  # by the `index` of a read's `dest_index`

    def run(self, trust_pickle: bool) -> None:
        call, channel = self._call, self._call.channel
        opened = channel.decide(lambda: pickle.dumps(self._open(trust_pickle)))
        call.operation.end_phase("metadata")
        passed_on, assignment = channel.deal(lambda: self._match(opened), self._assign)
        call.operation.end_phase("plan")
        if assignment:
            with channel.together():
                self._read_own_parts(assignment, _without(self._reads, set(passed_on)))
                self._check_unchanged()
        if passed_on:
            with channel.together():
                self._pass_through_rank_0(passed_on)
                self._check_unchanged()
        with channel.together():
            self._finish()

    def _open(self, trust_pickle: bool) -> _Opened:
        file, model, describe = self._call.own_file, self._model, self._scattering.describe
        check_rename(self._rename)
        if file.kind == "pt":
            return _Opened(*describe(file.read(trust_pickle=trust_pickle)), file.url)
        catalog = file.catalog()
        tree, saved = describe(tensors_of(catalog, ItemReader(catalog, [file.directory])))
        if model:
            tree = {name: tree[key] for name, key in saved_keys_by_name(tree, self._rename).items()}
            tree = _for_transformers(model, self._state, tree, is_directory=file.is_directory)
        known = catalog, file.identities(catalog), file.generation_config() if model else None
        return _Opened(tree, saved, file.url, file.is_directory, bool(model), *known)

    def _match(self, pickled: bytes) -> _Needs:
        opened = self._opened = pickle.loads(pickled)
        check_rename(self._rename)
        matching = Matching(self._state, opened.tree, None if opened.is_renamed else self._rename)
        if self._is_strict and (missing := matching.missing_keys()):
            raise StateMismatchError(
                f"{opened.url!r} lacks {some_of(missing)}. {matching.advice()}"
            )
        self._matching, is_proven = matching, self._sees_the_same()
        for number, shards in matching.targets.items() if is_proven else ():
            index = whole_index(opened.catalog.metadata, opened.saved[number].key)
            distinct = {(each.shard.box, identity_of(each.shard.tensor)): each for each in shards}
            self._reads[number] = [self._read_of(index, each) for each in distinct.values()]
        return _Needs(Wants.of(matching.targets), is_proven, socket.gethostname(), self._reads)

    def _read_of(self, index: MetadataIndex, wanted: KeyedShard) -> ReadItem:
        key, (box, tensor) = wanted
        own, (offsets, sizes) = MetadataIndex(key, None, len(self._targets)), map(torch.Size, box)
        self._targets.append(Target(key, box, tensor, checks_casts=not self._allows_loss))
        return ReadItem(LoadItemType.TENSOR, own, offsets, index, offsets, sizes)

    def _sees_the_same(self) -> bool:
        """Equal names, sizes and headers prove nothing: two fine-tunes of one model have those."""
        file, catalog, identities = self._call.file, self._opened.catalog, self._opened.identities
        if catalog is None or file is None or identities is None:
            return False
        with suppress(StorageError):
            return self._call.channel.rank == 0 or (
                None not in identities.values() and file.identities(catalog) == identities
            )
        return False

    def _assign(self, needs: list[_Needs]) -> list[tuple[list[int], LoadAssignment | None]]:
        """The tensors that go through rank 0, and each rank's route to the others."""
        catalog, size = self._opened.catalog, len(needs)
        are_shared = all(each.sees_the_same for each in needs)
        passed_on = self._scattering.choose([each.wants for each in needs], only_tied=are_shared)
        if not (catalog and are_shared):
            return [(passed_on, None)] * size
        hosts, load_id = Counter(each.host for each in needs), self._call.operation.id
        routes = [Route({})] * size
        # On one host the page cache reads each byte once, and hands it on far faster than gloo.
        if len(hosts) > 1 or not self._call.own_file.directory.is_local:
            router = Router(catalog, [FileView(shared=True)] * size, "prefer")
            routes, _ = router.route([_without(each.reads, set(passed_on)) for each in needs])
        # Each rank has just looked at the files. So they need to meet only for an exchange.
        assign = functools.partial(LoadAssignment, is_shared=any(each.members for each in routes))
        return [
            (passed_on, assign(load_id, rank, size, hosts[each.host], routes[rank]))
            for rank, each in enumerate(needs)
        ]

    @autograd_paused
    def _read_own_parts(self, assignment: LoadAssignment, reads: list[ReadItem]) -> None:
        """As a checkpoint is loaded, so that what several ranks need is read once."""
        call, catalog = self._call, self._opened.catalog
        assert catalog

        def sink_for(item: StoredItem, url: str, of_item: Sequence[ReadItem]) -> ItemSink:
            targets = [self._targets[read.dest_index.index or 0] for read in of_item]
            return ItemSink.of(item, url, Destination(targets))

        group = call.channel.group or dist.group.WORLD
        options = LoadOptions(
            locality="prefer",
            process_group=group if group and has_cpu_backend(group) and has_store() else None,
            timeout=DEFAULT_TIMEOUT,
            thread_count=None,
            memory_limit=call.memory_limit,
            progress=call.progress,
        )
        job = LoadJob(catalog, call.own_file.directory, None, sink_for, call.operation)
        with channel_of(assignment, options) as store:
            Load(job, assignment, options, store).run(reads, assignment.route)

    def _pass_through_rank_0(self, numbers: list[int]) -> None:
        opened, operation = self._opened, self._call.operation
        is_reader, files = self._call.channel.rank == 0, dict[str, records.File]()

        def note(saved: Saved, shards: list[KeyedShard]) -> None:
            name = opened.url.rpartition("/")[2]
            if opened.catalog:
                name = next(opened.catalog.originals_of(saved.key)).location.relative_path
            size = sum(each.shard.box.volume for each in shards) * saved.dtype.itemsize
            line = records.Key(
                key=saved.key, file=name, writer_rank=None, raw_bytes=size, stored_bytes=size
            )
            line.reason = "no own copy" if is_reader else "from peer"
            operation.keys.append(line)
            if is_reader:
                files.setdefault(name, records.File(file=name, writer_rank=None))
                files[name].stored_bytes += saved.size
            else:
                operation.peer_bytes += saved.size
            advance(saved.size)

        total = sum(opened.saved[number].size for number in numbers)
        with progress_bar("Loading", total, shown=self._call.progress and is_reader) as advance:
            self._scattering.run(opened.saved, self._matching.targets, numbers, note)
        operation.files += files.values()
        operation.end_phase("exchange")

    def _check_unchanged(self) -> None:
        """For each rank that has read, since a file is opened by its name more than once."""
        opened, has_read = self._opened, self._call.channel.rank == 0 or self._reads
        catalog = opened.catalog if has_read else None
        if catalog and self._call.own_file.identities(catalog) != opened.identities:
            raise CheckpointNotFoundError(
                f"{opened.url!r} was replaced while it was being loaded. The state may hold parts "
                "of both. Load again."
            )

    def _finish(self) -> None:
        model, failure = self._model, FirstFailure()
        if model and self._opened.is_directory:
            with failure.deferring():
                initialise_buffers(self._state)
                model.adopt_generation_config(self._opened.generation_config)
        for step in self._matching.steps:
            with failure.deferring():  # The next may be a collective.
                step()
        failure.raise_if_any()
        unread = self._scattering.unread_keys()
        unread = [key for key in unread if not (model and model.is_ignored_on_load(key))]
        if self._is_strict and unread:
            warn(f"{self._opened.url!r} has tensors that were not loaded: {some_of(unread)}.")
        for keys in self._scattering.conflicts():
            warn(f"{keys} were saved with different values, but are tied here. The last one won.")


def _without(reads: Mapping[int, list[ReadItem]], numbers: set[int]) -> list[ReadItem]:
    return [read for number, each in reads.items() if number not in numbers for read in each]


def _for_transformers(
    model: LoadRules, state: nn.Module, saved: Mapping[str, Saved], *, is_directory: bool
) -> Tree:
    own_keys = ModelState([state]).names
    tree: dict[str, Saved | Converted] = dict(saved)
    for key, each in model.from_files(saved, own_keys, is_directory=is_directory).items():
        pieces = [(saved[piece.key], piece) for piece in each.pieces]
        tree[key] = Converted(each.dtype, tuple(each.shape), pieces)
    # `to_empty` and tensor parallelism part tied weights, and a file may have either one.
    for pair in model.ties.items():
        for key, other in (pair, pair[::-1]):
            if key not in tree and other in tree:
                tree[key] = tree[other]
    return tree
