"""`load_full`: whole tensors, from a file or a model directory, into a state sharded any way."""

import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.stateful import Stateful

from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.errors import CheckpointNotFoundError, StateMismatchError, StorageError, some_of, warn
from dcp_ext.format.catalog import Catalog
from dcp_ext.fs.locations import PathLike
from dcp_ext.full_state.calls import FullCall, full_call
from dcp_ext.full_state.from_pretrained import ModelLoad
from dcp_ext.full_state.matching import Matching
from dcp_ext.full_state.quantization import Codes, find_codes
from dcp_ext.full_state.reading import Reading, SavedFiles
from dcp_ext.full_state.saved_tensors import SavedTensor, SavedValues
from dcp_ext.full_state.single_file import Configs
from dcp_ext.planning.renaming import Rename, check_rename, saved_keys_by_name
from dcp_ext.state.restorable import is_extra_state
from dcp_ext.tensors.tree import KeyPath, LazyTensor, TensorStub, Tree, all_members, dotted, leaves

_INITIAL_VALUES = "initial values"  # the name of their file in rank 0's memory


class IncompatibleKeys(NamedTuple):
    """What `load_full` has not loaded. It is the same on all ranks."""

    missing_keys: list[str]  # the state's, which the files lack or have in another size
    unexpected_keys: list[str]  # the files', which no rank has


class _Opened(NamedTuple):
    """What rank 0 has found."""

    tree: Tree
    saved: list[SavedTensor]  # by number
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
    """What a rank has made of the files, for rank 0."""

    wanted: set[int]  # the numbers of the saved tensors that it loads
    skipped: set[int]  # and of those that have another size
    tied: dict[tuple[int, int], tuple[str, str]]  # as from `Matching.tied_targets`
    gaps: dict[str, _Gap]
    has_found_any: bool
    sees_the_same: bool


class _Plan(NamedTuple):
    """What rank 0 has decided for all ranks."""

    are_shared: bool  # All ranks see the very same safetensors.
    fresh: dict[str, SavedTensor]  # by origin: initial values, which rank 0 has made
    rng_states: tuple[torch.Tensor, torch.Tensor]  # before it made them, and after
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
        memory_limit: The most extra bytes that reading and passing data on take on this rank.
        progress: Show a progress bar on rank 0.

    Returns:
        `missing_keys` and `unexpected_keys`, as from `Module.load_state_dict`, for all ranks.
    """
    options = strict, ignore_mismatched_sizes, rename, allow_lossy_cast, trust_pickle
    arguments = process_group, storage_options, audit, memory_limit, progress
    with full_call("load", path, *arguments) as call:
        return _FullLoad(call, state, *options).run()


@dataclass
class _FullLoad:
    """One rank's part in a `load_full`. Nothing changes until all ranks have matched their keys."""

    _call: FullCall
    _state: Any
    _strict: bool
    _ignore_mismatched_sizes: bool
    _rename: Rename | None
    _allow_lossy_cast: bool
    _trust_pickle: bool
    _values: SavedValues = field(default_factory=SavedValues)
    _ignored: set[int] = field(default_factory=set)  # on rank 0: tensors that are not unexpected
    _model: ModelLoad | None = None

    def run(self) -> IncompatibleKeys:
        ranks = self._call.ranks
        # Unpickling may fail on one rank, so it is part of a step whose failure all hear of.
        opened = ranks.broadcast(lambda: pickle.dumps(self._open()))
        self._call.operation.end_phase("metadata")
        plan = ranks.gather(lambda: self._match(pickle.loads(opened)), self._plan)
        self._read(plan)
        with ranks.together():
            self._finish(plan)
        return plan.result

    def _open(self) -> _Opened:
        """Runs on rank 0, and lists the files' tensors, under a model's keys if it has rules."""
        check_rename(self._rename)
        file = self._call.own_file.with_name(self._call.own_file.weights_name())
        catalog = identities = ties = None
        if file.kind == "pt":
            tree, saved = self._values.describe(file.read(trust_pickle=self._trust_pickle))
        else:
            catalog = file.catalog()
            identities = file.identities(catalog.raw_files)
            tree, saved = self._values.describe(file.tensors(catalog))
        configs = file.configs()
        codes = find_codes({each.key: each for each in saved}, configs.quantization)
        if codes:  # Weights that have been dequantized take their inputs as they are.
            self._ignored = {each.number for each in saved if each.key.endswith("activation_scale")}
        self._model = ModelLoad.of(self._state)
        if self._model:
            flat, are_equal = _flat_and_renamed(tree, self._rename), self._values.are_equal
            tree, ties, ignored = self._model.translate(file.url, flat, configs, are_equal)
            self._ignored |= ignored
        return _Opened(tree, saved, file.url, file.name, configs, codes, ties, catalog, identities)

    def _match(self, opened: _Opened) -> _Needs:
        """Finds this rank's target for each saved value."""
        self._opened: _Opened = opened
        check_rename(self._rename)
        tree, is_translated = opened.tree, opened.ties is not None
        if self._call.ranks.rank and is_translated:
            self._model = ModelLoad.of(self._state)
        if self._model:
            tree = self._model.for_own_keys(tree, opened.ties or {}, opened.configs)
        matching = self._matching = Matching(
            self._state,
            tree,
            None if is_translated else self._rename,  # Rank 0 has applied it.
            opened.codes,
            skips_other_sizes=self._ignore_mismatched_sizes,
            checks_casts=not self._allow_lossy_cast,
        )
        self._gaps = self._find_gaps()
        if self._model:
            self._model.check_ties()
        return _Needs(
            set(matching.targets),
            {each.number for of_key in matching.of_other_size.values() for each in of_key},
            matching.tied_targets(),
            self._gaps,
            matching.has_found_any,
            self._sees_the_same(),
        )

    def _find_gaps(self) -> dict[str, _Gap]:
        """Returns this rank's gaps, or raises if `strict` does not allow them."""
        model, matching = self._model, self._matching
        missing = matching.missing_keys()
        optional = model.optional(missing) if model else set()
        if model:
            missing = [k for k in missing if model.expects(k) or k in matching.of_other_size]
        lacking = [key for key in missing if not (key in optional or key in matching.of_other_size)]
        if self._strict and lacking:
            advice = matching.advice()
            if model and self._opened.configs.is_model:
                advice += (
                    " To initialise what it lacks, as from_pretrained does, pass strict=False."
                )
            raise StateMismatchError(f"{self._opened.url!r} lacks {some_of(lacking)}. {advice}")
        origins = {key: model.origin_of(key) if model else key for key in missing}
        stubs = matching.stubs
        return {key: _Gap(origins[key], stubs.get(key), key in optional) for key in missing}

    def _sees_the_same(self) -> bool:
        """Whether this rank's safetensors are proven to be rank 0's.

        Equal names, sizes and headers prove nothing: two fine-tunes of one model have those.
        """
        identities = self._opened.identities
        if self._call.file is None or identities is None:
            return False
        with suppress(StorageError):
            return self._call.ranks.rank == 0 or (
                None not in identities.values() and self._is_unchanged()
            )
        return False

    def _is_unchanged(self) -> bool:
        """Whether this rank's path now leads to the safetensors that rank 0 has opened."""
        known, file = self._opened.identities, self._call.own_file.with_name(self._opened.name)
        return known is None or file.identities(known) == known

    def _plan(self, needs: list[_Needs]) -> _Plan:
        """Runs on rank 0, makes the checks that need all ranks' keys, and fills the gaps."""
        gaps = {key: gap for each in needs for key, gap in each.gaps.items()}
        if gaps and not any(each.has_found_any for each in needs):
            raise StateMismatchError(
                f"Nothing in {self._opened.url!r} fits the state, which has {some_of(gaps)}. "
                f"{self._matching.advice()}"
            )
        self._check_tied({pair: keys for each in needs for pair, keys in each.tied.items()})
        unexpected = self._unexpected_keys(needs)
        before = torch.get_rng_state()
        fresh = self._initial_values(gaps)
        missing = [
            key for key, gap in gaps.items() if not (gap.is_optional and gap.origin in fresh)
        ]
        are_shared = all(each.sees_the_same for each in needs)
        result = IncompatibleKeys(missing, unexpected)
        return _Plan(are_shared, fresh, (before, torch.get_rng_state()), result)

    def _check_tied(self, tied: Mapping[tuple[int, int], tuple[str, str]]) -> None:
        """Refuses different values for one target. Of equal ones, a rank then reads only one."""
        for (first, second), (key, other) in tied.items():
            if not self._values.are_equal(self._opened.saved[first], self._opened.saved[second]):
                raise StateMismatchError(
                    f"{key!r} and {other!r} are one tensor here, but were saved with different "
                    "values. Part them before the model is sharded or given to an optimizer, as "
                    "with `module.weight = nn.Parameter(module.weight.clone())`."
                )

    def _unexpected_keys(self, needs: list[_Needs]) -> list[str]:
        """Returns the files' keys that no rank loads. In an adapter, those are an error."""
        opened = self._opened
        known = self._ignored.union(*(each.wanted | each.skipped for each in needs))
        unexpected = [each.key for each in opened.saved if each.number not in known]
        if self._strict and unexpected and self._model and opened.configs.adapter:
            raise StateMismatchError(
                f"The adapter in {opened.url!r} has {some_of(unexpected)}, which the model's "
                "lacks. Build the model with PeftConfig.from_pretrained of that path."
            )
        return unexpected

    def _initial_values(self, gaps: Mapping[str, _Gap]) -> dict[str, SavedTensor]:
        """Makes values for the gaps. Rank 0 alone does, so replicas agree whatever their seeds."""
        if not (gaps and self._model and self._opened.configs.is_model):
            return {}
        values = self._model.fresh({gap.origin: gap.stub for gap in gaps.values() if gap.stub})
        if left := [key for key, gap in gaps.items() if gap.origin not in values]:
            problem = (
                f"{self._opened.url!r} lacks {some_of(left)}, which cannot be initialised here."
            )
            if any(gaps[key].is_optional for key in left):
                problem += " Only plain LoRA can, without ensure_weight_tying or trainable tokens."
            if self._strict:
                raise StateMismatchError(f"{problem} Pass strict=False, and set them yourself.")
            warn(f"{problem} If the model was on the meta device, set them yourself.")
        lazy = {k: LazyTensor(v.dtype, tuple(v.shape), v.cpu) for k, v in values.items()}
        return dict(self._values.describe(lazy)[0])

    def _read(self, plan: _Plan) -> None:
        """Fills all targets, from the files and with the initial values."""
        call, opened, operation = self._call, self._opened, self._call.operation
        is_reader = plan.are_shared or call.ranks.rank == 0
        directory = call.own_file.directory if is_reader and opened.catalog else None
        files = SavedFiles(opened.catalog, directory, self._values, opened.url)
        reading = Reading(call, files, are_shared=plan.are_shared)

        def plan_reads() -> tuple[str, list[ReadItem]]:
            if not opened.catalog:
                files.add_in_memory(opened.name, opened.saved)
            if plan.fresh:
                files.add_in_memory(_INITIAL_VALUES, plan.fresh.values())
            for key, gap in self._gaps.items():
                if gap.origin in plan.fresh:
                    self._matching.bind_missing(key, plan.fresh[gap.origin])
            saved, targets = [*opened.saved, *plan.fresh.values()], self._matching.targets
            return reading.plan(saved, targets, checks_casts=not self._allow_lossy_cast)

        assignment = call.ranks.scatter(plan_reads, reading.assign)
        operation.end_phase("plan")
        with call.ranks.together():
            reading.run(assignment)
            if is_reader and not self._is_unchanged():  # A file is opened more than once.
                raise CheckpointNotFoundError(
                    f"{opened.url!r} was replaced while it was being loaded. The state may hold "
                    "parts of both. Load again."
                )
        operation.files = [each for each in operation.files if each.file != _INITIAL_VALUES]
        operation.keys = [each for each in operation.keys if each.file != _INITIAL_VALUES]

    def _finish(self, plan: _Plan) -> None:
        """Hands the loaded values to their objects, and completes a model."""
        # Ranks that were seeded alike stay alike, as if each had drawn the initial values itself.
        if plan.fresh and torch.equal(torch.get_rng_state(), plan.rng_states[0]):
            torch.set_rng_state(plan.rng_states[1])
        failure = FirstFailure()
        before, after = ([self._model.complete], [self._model.tie]) if self._model else ([], [])
        for step in (*before, *self._matching.steps, *after):
            with failure.deferring():  # The next may be a collective.
                step()
        failure.raise_if_any()
        if self._strict and plan.result.unexpected_keys and self._call.ranks.rank == 0:
            unread = some_of(plan.result.unexpected_keys)
            warn(f"{self._opened.url!r} has tensors that were not loaded: {unread}.")


def _flat_and_renamed(tree: Tree, rename: Rename | None) -> dict[str, Any]:
    """Returns the saved values by dotted key. A module's extra state stays one value."""

    def members(path: KeyPath, value: Any) -> Iterable[tuple[Any, Any]] | None:
        return None if path and is_extra_state(path[-1]) else all_members(path, value)

    flat = {dotted(path): value for path, value in leaves(tree, members)}
    return {name: flat[key] for name, key in saved_keys_by_name(flat, rename).items()}
