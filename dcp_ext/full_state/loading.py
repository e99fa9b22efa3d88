"""`load_full`: whole tensors, from a file or a model directory, into a state sharded any way."""

import functools
import pickle
import socket
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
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
from dcp_ext.full_state.matching import KeyedShard, Matching
from dcp_ext.full_state.model_load import ModelLoad
from dcp_ext.full_state.quantization import Codes, find_codes
from dcp_ext.full_state.safetensors_files import tensors_of
from dcp_ext.full_state.scattering import Scattering, Wants
from dcp_ext.full_state.single_file import Configs
from dcp_ext.full_state.stubs import Saved
from dcp_ext.load.dispatch import LoadAssignment
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.load.rank_load import Load, LoadOptions, channel_of
from dcp_ext.load.requests import LoadJob
from dcp_ext.load.sinks import Destination, ItemSink, Target
from dcp_ext.pauses import autograd_paused
from dcp_ext.planning.renaming import Rename, check_rename, saved_keys_by_name
from dcp_ext.planning.routing import FileView, Route, Router
from dcp_ext.state.model import is_extra_state
from dcp_ext.tensors.ties import identity_of
from dcp_ext.tensors.tree import KeyPath, LazyTensor, TensorStub, Tree, all_members, dotted, leaves


class IncompatibleKeys(NamedTuple):
    """What `load_full` has not loaded. It is the same on all ranks."""

    missing_keys: list[str]  # the state's, which the files lack or have in another size
    unexpected_keys: list[str]  # the files', which no rank has


class _Options(NamedTuple):
    strict: bool
    ignore_mismatched_sizes: bool
    rename: Rename | None
    allow_lossy_cast: bool
    trust_pickle: bool


class _Opened(NamedTuple):
    """What rank 0 has found."""

    tree: Tree
    saved: list[Saved]
    url: str
    name: str  # of the weights' file
    configs: Configs
    codes: dict[int, Codes]
    ties: dict[str, str] | None  # None unless `tree` has been translated for a model
    catalog: Catalog | None  # of safetensors
    identities: dict[str, object] | None  # of their files


class _Gap(NamedTuple):
    """A key of the state that the files do not fill."""

    origin: str  # the key whose initial value it gets
    stub: TensorStub | None
    is_optional: bool  # No directory has it, so it is not missing once it is initialised.


class _Needs(NamedTuple):
    wants: Wants
    sees_the_same: bool
    host: str
    reads: dict[int, list[ReadItem]]
    gaps: dict[str, _Gap]
    has_found_any: bool
    skipped: set[int]  # saved tensors of another size


class _Plan(NamedTuple):
    """What rank 0 has decided for all ranks."""

    passed_on: list[int]  # the saved tensors that go through rank 0
    fresh: dict[str, Saved]  # by origin: initial values, which rank 0 has made
    rng_states: tuple[torch.Tensor, torch.Tensor] | None  # before it made them, and after
    result: IncompatibleKeys


def load_full(
    path: PathLike,
    state: dict[Any, Any] | Stateful,
    *,
    strict: bool = True,
    ignore_mismatched_sizes: bool = False,
    rename: Rename | None = None,
    allow_lossy_cast: bool = False,
    trust_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    process_group: dist.ProcessGroup | None = None,
    audit: PathLike | None = None,
    memory_limit: int | None = None,
    progress: bool = False,
) -> IncompatibleKeys:
    """Loads whole tensors into `state`, in place, however that is sharded.

    Call it on every rank. A failure is raised on all ranks, and keys and shapes are checked before
    anything is changed. Only rank 0 needs to see the files. If all ranks see the very same
    safetensors, each reads its own part.

    Args:
        path: A file or a Hugging Face model directory, as for `save_full`.
        state: As for `save_full`. An optimizer may be fresh. An empty dict gets all that the file
            has in its place. A model of transformers, PEFT or diffusers gets what
            `from_pretrained` would give it, with initial values for what a directory lacks.
        strict: Whether it is an error that the file lacks a key, and worth a warning that it has
            tensors which `state` does not. To load nothing is always an error.
        ignore_mismatched_sizes: Treat a tensor that was saved in another shape as missing, even
            if `strict` is set.
        rename: Maps prefixes of the file's dotted keys to the state's, or is a function from the
            one key to the other.
        allow_lossy_cast: Load values that do not fit the target's dtype.
        trust_pickle: Unpickle a `.pt` file without restriction, which may run its code.
        storage_options: Passed to fsspec.
        process_group: The ranks that take part; by default, all.
        audit: A directory or URL for the audit log, one file per rank.
        memory_limit: The most extra bytes that reading its own part takes on this rank.
        progress: Show a progress bar on rank 0.

    Returns:
        `missing_keys` and `unexpected_keys`, as from `Module.load_state_dict`, for all ranks.
    """
    options = _Options(strict, ignore_mismatched_sizes, rename, allow_lossy_cast, trust_pickle)
    arguments = process_group, storage_options, audit, memory_limit, progress
    with full_call("load", path, *arguments) as call:
        return _Loading(call, state, options).run()


class _Loading:
    _opened: _Opened
    _matching: Matching
    _model: ModelLoad | None

    def __init__(self, call: FullCall, state: Any, options: _Options) -> None:
        self._call, self._state, self._options = call, state, options
        self._scattering = Scattering(call.channel, allow_lossy_cast=options.allow_lossy_cast)
        self._reads: dict[int, list[ReadItem]] = {}  # by the saved tensor's number
        self._targets: list[Target] = []  # by the `index` of a read's `dest_index`
        self._gaps: dict[str, _Gap] = {}
        self._ignored: set[int] = set()  # on rank 0: saved tensors that are not unexpected

    def run(self) -> IncompatibleKeys:
        call, channel = self._call, self._call.channel
        opened = channel.broadcast(lambda: pickle.dumps(self._open()))
        call.operation.end_phase("metadata")
        plan, assignment = channel.scatter(lambda: self._match(opened), self._assign)
        call.operation.end_phase("plan")
        if assignment:
            with channel.together():
                self._read_own_parts(assignment, _without(self._reads, set(plan.passed_on)))
                self._check_unchanged()
        if plan.passed_on:
            with channel.together():
                self._pass_through_rank_0(plan.passed_on)
                self._check_unchanged()
        if plan.fresh:
            with channel.together():
                self._fill_gaps(plan)
        with channel.together():
            self._finish(plan.result)
        return plan.result

    def _open(self) -> _Opened:
        options, scattering, file = self._options, self._scattering, self._call.own_file
        check_rename(options.rename)
        file = file.with_name(file.weights_name())
        catalog = identities = ties = None
        if file.kind == "pt":
            tree, saved = scattering.describe(file.read(trust_pickle=options.trust_pickle))
        else:
            catalog = file.catalog()
            reader, identities = ItemReader(catalog, [file.directory]), file.identities(catalog)
            tree, saved = scattering.describe(tensors_of(catalog, reader))
        configs = file.configs()
        codes = find_codes({each.key: each for each in saved}, configs.quantization)
        if codes:  # Weights that have been dequantized take their inputs as they are.
            self._ignored = {each.number for each in saved if each.key.endswith("activation_scale")}
        self._model = ModelLoad.of(self._state)
        if self._model:
            flat = {dotted(path): value for path, value in leaves(tree, _all_but_extra_state)}
            flat = {
                name: flat[key] for name, key in saved_keys_by_name(flat, options.rename).items()
            }
            tree, ties, ignored = self._model.translate(
                file.url, flat, configs, scattering.are_equal
            )
            self._ignored |= ignored
        return _Opened(tree, saved, file.url, file.name, configs, codes, ties, catalog, identities)

    def _match(self, pickled: bytes) -> _Needs:
        opened = self._opened = pickle.loads(pickled)
        options, tree, rename = self._options, opened.tree, self._options.rename
        check_rename(rename)
        if self._call.channel.rank:
            self._model = None if opened.ties is None else ModelLoad.of(self._state)
        if opened.ties is not None:
            rename = None  # Rank 0 has applied it.
        if self._model:
            tree = self._model.for_own_keys(tree, opened.ties, opened.configs)
        matching = self._matching = Matching(
            self._state,
            tree,
            rename,
            opened.codes,
            skips_other_sizes=options.ignore_mismatched_sizes,
            checks_casts=not options.allow_lossy_cast,
        )
        self._gaps, is_proven = self._find_gaps(), self._sees_the_same()
        if self._model:
            self._model.check_ties()
        for number, shards in matching.targets.items() if is_proven else ():
            index = whole_index(opened.catalog.metadata, opened.saved[number].key)
            distinct = {(each.shard.box, identity_of(each.shard.tensor)): each for each in shards}
            self._reads[number] = [self._read_of(index, each) for each in distinct.values()]
        wants, host = Wants.of(matching.targets), socket.gethostname()
        skipped = {each.number for of_key in matching.of_other_size.values() for each in of_key}
        return _Needs(
            wants, is_proven, host, self._reads, self._gaps, matching.has_found_any, skipped
        )

    def _find_gaps(self) -> dict[str, _Gap]:
        """Returns this rank's, or raises if `strict` does not allow them."""
        model, matching = self._model, self._matching
        missing = matching.missing_keys()
        optional = model.optional(missing) if model else set()
        if model:
            missing = [k for k in missing if model.expects(k) or k in matching.of_other_size]
        lacking = [key for key in missing if not (key in optional or key in matching.of_other_size)]
        if self._options.strict and lacking:
            advice = matching.advice()
            if model and self._opened.configs.is_model:
                advice += (
                    " To initialise what it lacks, as from_pretrained does, pass strict=False."
                )
            raise StateMismatchError(f"{self._opened.url!r} lacks {some_of(lacking)}. {advice}")
        return {
            key: _Gap(
                model.origin_of(key) if model else key, matching.stub_of(key), key in optional
            )
            for key in missing
        }

    def _read_of(self, index: MetadataIndex, wanted: KeyedShard) -> ReadItem:
        key, (box, tensor) = wanted
        own, (offsets, sizes) = MetadataIndex(key, None, len(self._targets)), map(torch.Size, box)
        checks_casts = not self._options.allow_lossy_cast
        self._targets.append(Target(key, box, tensor, checks_casts=checks_casts))
        return ReadItem(LoadItemType.TENSOR, own, offsets, index, offsets, sizes)

    def _sees_the_same(self) -> bool:
        """Equal names, sizes and headers prove nothing: two fine-tunes of one model have those."""
        file, catalog, identities = self._call.file, self._opened.catalog, self._opened.identities
        if catalog is None or file is None or identities is None:
            return False
        with suppress(StorageError):
            return self._call.channel.rank == 0 or (
                None not in identities.values() and self._identities(catalog) == identities
            )
        return False

    def _identities(self, catalog: Catalog) -> dict[str, object]:
        return self._call.own_file.with_name(self._opened.name).identities(catalog)

    def _assign(self, needs: list[_Needs]) -> list[tuple[_Plan, LoadAssignment | None]]:
        """Returns the plan, with each rank's route to the tensors that it reads itself."""
        catalog, size = self._opened.catalog, len(needs)
        are_shared = all(each.sees_the_same for each in needs)
        plan = self._plan(needs, are_shared=are_shared)
        if not (catalog and are_shared):
            return [(plan, None)] * size
        hosts, load_id = Counter(each.host for each in needs), self._call.operation.id
        routes = [Route({})] * size
        # On one host the page cache reads each byte once, and hands it on far faster than gloo.
        if len(hosts) > 1 or not self._call.own_file.directory.is_local:
            router = Router(catalog, [FileView(shared=True)] * size, "prefer")
            routes, _ = router.route([_without(each.reads, set(plan.passed_on)) for each in needs])
        # Each rank has just looked at the files. So they need to meet only for an exchange.
        assign = functools.partial(LoadAssignment, is_shared=any(each.members for each in routes))
        return [
            (plan, assign(load_id, rank, size, hosts[each.host], routes[rank]))
            for rank, each in enumerate(needs)
        ]

    def _plan(self, needs: list[_Needs], *, are_shared: bool) -> _Plan:
        opened, scattering = self._opened, self._scattering
        gaps = {key: gap for each in needs for key, gap in each.gaps.items()}
        if gaps and not any(each.has_found_any for each in needs):
            raise StateMismatchError(
                f"Nothing in {opened.url!r} fits the state, which has {some_of(gaps)}. "
                f"{self._matching.advice()}"
            )
        passed_on = scattering.choose([each.wants for each in needs], only_tied=are_shared)
        unread = (each for each in opened.saved if not scattering.is_wanted(each))
        ignored = self._ignored.union(*(each.skipped for each in needs))
        unexpected = [each.key for each in unread if each.number not in ignored]
        if (
            self._options.strict
            and unexpected
            and opened.ties is not None
            and opened.configs.adapter
        ):
            raise StateMismatchError(
                f"The adapter in {opened.url!r} has {some_of(unexpected)}, which the model's "
                "lacks. Build the model with PeftConfig.from_pretrained of that path."
            )
        before = torch.get_rng_state()
        fresh = self._initial_values(gaps)
        missing = [
            key for key, gap in gaps.items() if not (gap.is_optional and gap.origin in fresh)
        ]
        rng_states = (before, torch.get_rng_state()) if fresh else None
        return _Plan(passed_on, fresh, rng_states, IncompatibleKeys(missing, unexpected))

    def _initial_values(self, gaps: Mapping[str, _Gap]) -> dict[str, Saved]:
        """Makes them on rank 0 alone, so that replicas agree whatever their seeds are."""
        if not (gaps and self._model and self._opened.configs.is_model):
            return {}
        values = self._model.fresh({gap.origin: gap.stub for gap in gaps.values() if gap.stub})
        if left := [key for key, gap in gaps.items() if gap.origin not in values]:
            problem = (
                f"{self._opened.url!r} lacks {some_of(left)}, which cannot be initialised here."
            )
            if any(gaps[key].is_optional for key in left):
                problem += " Only plain LoRA can, without ensure_weight_tying or trainable tokens."
            if self._options.strict:
                raise StateMismatchError(f"{problem} Pass strict=False, and set them yourself.")
            warn(f"{problem} If the model was on the meta device, set them yourself.")
        lazy = {k: LazyTensor(v.dtype, tuple(v.shape), v.detach) for k, v in values.items()}
        return dict(self._scattering.describe(lazy)[0])

    def _fill_gaps(self, plan: _Plan) -> None:
        for key, gap in self._gaps.items():
            if gap.origin in plan.fresh:
                self._matching.bind_missing(key, plan.fresh[gap.origin])
        fresh = list(plan.fresh.values())
        numbers, everything = [each.number for each in fresh], [*self._opened.saved, *fresh]
        self._scattering.run(everything, self._matching.targets, numbers, lambda *_: None)
        # Ranks that were seeded alike stay alike, as if each had drawn the values itself.
        if plan.rng_states and torch.equal(torch.get_rng_state(), plan.rng_states[0]):
            torch.set_rng_state(plan.rng_states[1])

    @autograd_paused
    def _read_own_parts(self, assignment: LoadAssignment, reads: list[ReadItem]) -> None:
        """As a checkpoint is loaded, so that what several ranks need is read once."""
        call, catalog = self._call, self._opened.catalog
        assert catalog

        def sink_for(item: StoredItem, url: str, of_item: Sequence[ReadItem]) -> ItemSink:
            targets = [self._targets[read.dest_index.index or 0] for read in of_item]
            return ItemSink.of(item, url, Destination(targets))

        group = call.channel.process_group or dist.group.WORLD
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
            name = opened.name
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
        if catalog and self._identities(catalog) != opened.identities:
            raise CheckpointNotFoundError(
                f"{opened.url!r} was replaced while it was being loaded. The state may hold parts "
                "of both. Load again."
            )

    def _finish(self, result: IncompatibleKeys) -> None:
        failure = FirstFailure()
        before, after = ([self._model.complete], [self._model.tie]) if self._model else ([], [])
        for step in (*before, *self._matching.steps, *after):
            with failure.deferring():  # The next may be a collective.
                step()
        failure.raise_if_any()
        if self._options.strict and result.unexpected_keys and self._call.channel.rank == 0:
            unread = some_of(result.unexpected_keys)
            warn(f"{self._opened.url!r} has tensors that were not loaded: {unread}.")


def _without(reads: Mapping[int, list[ReadItem]], numbers: set[int]) -> list[ReadItem]:
    return [read for number, each in reads.items() if number not in numbers for read in each]


def _all_but_extra_state(path: KeyPath, value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A module's extra state is one value, whatever it holds."""
    return None if path and is_extra_state(path[-1]) else all_members(path, value)
