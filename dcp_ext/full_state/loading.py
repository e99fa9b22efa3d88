"""`load_full`: whole tensors, from a file or a model directory, into a state sharded any way."""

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
from dcp_ext.engine.resources import DEFAULT_MEMORY_LIMIT
from dcp_ext.errors import CheckpointNotFoundError, StateMismatchError, StorageError, some_of, warn
from dcp_ext.format.blocks import StoredItem
from dcp_ext.format.catalog import Catalog, whole_index
from dcp_ext.fs.locations import PathLike
from dcp_ext.full_state.calls import FullCall, full_call
from dcp_ext.full_state.matching import Converted, KeyedShard, Matching, Saved
from dcp_ext.full_state.safetensors_files import tensors_of
from dcp_ext.full_state.scattering import Scattering, Wants
from dcp_ext.full_state.transformers_model import TransformersModel
from dcp_ext.load.dispatch import LoadAssignment
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.load.rank_load import Load, LoadOptions, channel_of
from dcp_ext.load.requests import LoadJob
from dcp_ext.load.sinks import Destination, ItemSink, Target
from dcp_ext.pauses import autograd_paused
from dcp_ext.planning.renaming import Rename, check_rename, saved_keys_by_name
from dcp_ext.planning.routing import FileView, Router
from dcp_ext.planning.sources import LocalReads
from dcp_ext.state.model import ModelState
from dcp_ext.state.unsaved import initialise_buffers
from dcp_ext.tensors.ties import identity_of
from dcp_ext.tensors.tree import Tree


class _Opened(NamedTuple):
    """What rank 0 has found."""

    tree: Tree
    saved: list[Saved]
    url: str
    is_directory: bool
    is_renamed: bool  # `tree` has the state's keys already
    catalog: Catalog | None  # of safetensors
    identities: dict[str, object]  # of their files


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
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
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
        channel, model = call.channel, TransformersModel.of(state)
        scattering = Scattering(channel, allow_lossy_cast=allow_lossy_cast)

        def open_file() -> _Opened:
            file = call.own_file
            if file.kind == "pt":
                tree, saved = scattering.describe(file.read(trust_pickle=trust_pickle))
                return _Opened(tree, saved, file.url, False, False, None, {})
            catalog = file.catalog()
            tree, saved = scattering.describe(
                tensors_of(catalog, ItemReader(catalog, [file.directory]))
            )
            if model and isinstance(state, nn.Module):
                check_rename(rename)
                tree = {name: tree[key] for name, key in saved_keys_by_name(tree, rename).items()}
                tree = _for_transformers(model, state, tree, is_directory=file.is_directory)
            known = catalog, file.identities(catalog)
            return _Opened(tree, saved, file.url, file.is_directory, bool(model), *known)

        opened = channel.share(open_file)
        call.operation.end_phase("metadata")
        with channel.together():
            check_rename(rename)
            matching = Matching(state, opened.tree, None if opened.is_renamed else rename)
            if strict and (missing := matching.missing_keys()):
                raise StateMismatchError(
                    f"{opened.url!r} lacks {some_of(missing)}. {matching.advice()}"
                )

        def choose(by_rank: list[tuple[Wants, bool]]) -> tuple[list[int], bool]:
            are_shared = all(is_proven for _, is_proven in by_rank)
            return scattering.choose(
                [each for each, _ in by_rank], only_tied=are_shared
            ), are_shared

        passed_on, are_shared = channel.gather(
            lambda: (Wants.of(matching.targets), _sees_the_same(call, opened)), choose
        )
        if are_shared:
            own = {n: matching.targets[n] for n in matching.targets.keys() - set(passed_on)}
            _read_own_parts(call, opened, own, checks_casts=not allow_lossy_cast)
        if passed_on:
            _pass_through_rank_0(call, opened, scattering, matching.targets, passed_on)
        channel.decide(lambda: _check_unchanged(call, opened))
        with channel.together():
            if model and isinstance(state, nn.Module) and opened.is_directory:
                initialise_buffers(state)
            failure = FirstFailure()
            for step in matching.steps:
                with failure.deferring():  # The next may be a collective.
                    step()
            failure.raise_if_any()
            unread = [
                k for k in scattering.unread_keys() if not (model and model.is_ignored_on_load(k))
            ]
            if strict and unread:
                warn(f"{opened.url!r} has tensors that were not loaded: {some_of(unread)}.")
            for keys in scattering.conflicts():
                warn(
                    f"{keys} were saved with different values, but are tied here. The last one won."
                )


def _for_transformers(
    model: TransformersModel, state: nn.Module, saved: Mapping[str, Saved], *, is_directory: bool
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


def _sees_the_same(call: FullCall, opened: _Opened) -> bool:
    """Equal names, sizes and headers prove nothing: two fine-tunes of one model have those."""
    if not (opened.catalog and call.file) or call.channel.rank == 0:
        return opened.catalog is not None and call.file is not None
    with suppress(StorageError):
        is_known = None not in opened.identities.values()
        return is_known and call.file.identities(opened.catalog) == opened.identities
    return False


def _check_unchanged(call: FullCall, opened: _Opened) -> None:
    if opened.catalog and call.own_file.identities(opened.catalog) != opened.identities:
        raise CheckpointNotFoundError(
            f"{opened.url!r} was replaced while it was being loaded. The state may hold parts of "
            "both. Load again."
        )


@autograd_paused
def _read_own_parts(
    call: FullCall,
    opened: _Opened,
    wanted: Mapping[int, list[KeyedShard]],
    *,
    checks_casts: bool,
) -> None:
    """As a checkpoint is loaded, so that what several ranks need is read once."""
    channel, catalog, targets, items = call.channel, opened.catalog, list[Target](), []
    assert catalog
    with channel.together():
        for number, shards in wanted.items():
            index = whole_index(catalog.metadata, opened.saved[number].key)
            distinct = {(each.shard.box, identity_of(each.shard.tensor)): each for each in shards}
            for key, (box, tensor) in distinct.values():
                offsets, sizes = map(torch.Size, box)
                own = MetadataIndex(key, None, len(targets))
                items.append(ReadItem(LoadItemType.TENSOR, own, offsets, index, offsets, sizes))
                targets.append(Target(key, box, tensor, checks_casts=checks_casts))

    def route(by_rank: list[tuple[str, list[ReadItem]]]) -> list[LoadAssignment]:
        router = Router(catalog, [FileView(shared=True)] * channel.size, "prefer")
        routes, _ = router.route([each for _, each in by_rank])
        hosts = Counter(host for host, _ in by_rank)
        return [
            LoadAssignment(call.operation.id, rank, channel.size, hosts[host], routes[rank])
            for rank, (host, _) in enumerate(by_rank)
        ]

    def sink_for(item: StoredItem, url: str, reads: Sequence[ReadItem]) -> ItemSink:
        return ItemSink.of(
            item, url, Destination([targets[r.dest_index.index or 0] for r in reads])
        )

    assignment = channel.deal(lambda: (socket.gethostname(), items), route)
    call.operation.end_phase("plan")
    group = channel.group or dist.group.WORLD
    options = LoadOptions(
        locality="prefer",
        process_group=group if group and has_cpu_backend(group) and has_store() else None,
        timeout=DEFAULT_TIMEOUT,
        thread_count=None,
        memory_limit=call.memory_limit,
        progress=call.progress,
    )
    job = LoadJob(catalog, call.own_file.directory, None, sink_for, call.operation)
    with channel.together(), channel_of(assignment, options) as store:
        Load(job, assignment, options, store).run(items, assignment.route, LocalReads())


def _pass_through_rank_0(
    call: FullCall,
    opened: _Opened,
    scattering: Scattering,
    targets: Mapping[int, list[KeyedShard]],
    numbers: list[int],
) -> None:
    operation, is_reader = call.operation, call.channel.rank == 0
    files: dict[str, records.File] = {}

    def note(saved: Saved, shards: list[KeyedShard]) -> None:
        name = opened.url.rpartition("/")[2]
        if opened.catalog:
            name = next(opened.catalog.originals_of(saved.key)).location.relative_path
        size = sum(each.shard.box.volume for each in shards) * saved.dtype.itemsize
        reason: records.Reason = "no own copy" if is_reader else "from peer"
        operation.keys.append(
            records.Key(
                key=saved.key,
                file=name,
                writer_rank=None,
                raw_bytes=size,
                stored_bytes=size,
                reason=reason,
            )
        )
        if is_reader:
            files.setdefault(
                name, records.File(file=name, writer_rank=None)
            ).stored_bytes += saved.size
        else:
            operation.peer_bytes += saved.size
        advance(saved.size)

    total = sum(opened.saved[number].size for number in numbers)
    with (
        call.channel.together(),
        progress_bar("Loading", total, shown=call.progress and is_reader) as advance,
    ):
        scattering.run(opened.saved, targets, numbers, note)
    operation.files += files.values()
    operation.end_phase("exchange")
