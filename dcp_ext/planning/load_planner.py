"""The load planner."""

import dataclasses
import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from dcp_ext.compat.internals import is_declared_shard, set_element
from dcp_ext.compat.overrides import Overrides
from dcp_ext.compat.workarounds import (
    PendingMetadata,
    follow_hook,
    lean_flattening,
    redirected,
    without_wrapped_hooks,
    wrap_hooks,
)
from dcp_ext.distributed.collective import whole_job
from dcp_ext.errors import StateMismatchError, failures_reported, some_of, warn
from dcp_ext.format.catalog import without_mesh
from dcp_ext.format.tree_spec import encoded_tree_spec
from dcp_ext.format.values import load_item
from dcp_ext.pauses import collector_paused
from dcp_ext.planning.containers import Conformer, Targets, new_tensor
from dcp_ext.planning.contexts import LoadContext
from dcp_ext.planning.plans import FailedPlan, LocalityLoadPlan, raise_if_failed
from dcp_ext.planning.read_items import (
    Mismatch,
    ReadPlanner,
    TargetChecks,
    check_coverage,
    check_unread,
    key_usage,
)
from dcp_ext.planning.renaming import Rename, check_rename, saved_keys_by_name, suggest_rename
from dcp_ext.planning.routing import FileView
from dcp_ext.planning.saved_tree import SavedTrees, same_form
from dcp_ext.planning.sources import MeshChoice, check_meshes, choose_sources
from dcp_ext.tensors.shards import check_pickled_shards, has_sharded_tensor, packed_shard
from dcp_ext.tensors.tree import KeyPath

_TENSOR_HOOKS = ("resolve_tensor", "commit_tensor", "lookup_tensor", "transform_tensor")
PLAN_HOOKS = ("create_local_plan", "create_global_plan", "finish_plan")


class LocalityLoadPlanner(DefaultLoadPlanner):
    """A `DefaultLoadPlanner` that loads what was saved or says why not, and runs none of its code.

    It checks keys, shapes, dtypes and coverage before any tensor is touched, gives containers
    their saved form, and reads each rank's own copies.

    Args:
        trust_pickle: Unpickle non-tensor values without restriction, as stock does.
        allow_lossy_cast: Cast to the target's dtype even if values overflow or are cut.
        rename: Maps prefixes of saved keys to their replacements, or is a function from a saved
            key to a key of the state dict. The others are `DefaultLoadPlanner`'s.
    """

    def __init__(
        self,
        flatten_state_dict: bool = True,
        flatten_sharded_tensors: bool = True,
        allow_partial_load: bool = False,
        *,
        trust_pickle: bool = False,
        allow_lossy_cast: bool = False,
        rename: Rename | None = None,
    ) -> None:
        check_rename(rename)
        super().__init__(flatten_state_dict, flatten_sharded_tensors, allow_partial_load)
        self.allow_lossy_cast = allow_lossy_cast
        self.trust_pickle = trust_pickle
        self._rename = rename
        self._targets = Targets({}, {})
        self._flattened: tuple[dict[str, Any], dict[str, KeyPath]] = {}, {}
        self.hook_overrides = Overrides(self, LocalityLoadPlanner)
        self._load: LoadContext | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        follow_hook(cls, "set_up_planner", LocalityLoadPlanner, LocalityLoadPlanner._begin_load)

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        with lean_flattening(self, has_sharded_tensor(state_dict)):
            super().set_up_planner(state_dict, metadata, is_coordinator)
        self._begin_load()

    @collector_paused
    def create_local_plan(self) -> LoadPlan:
        self._begin_load()  # It may be for a second round, with other metadata.
        if isinstance(self.metadata, PendingMetadata):
            return LoadPlan([])  # CheckpointReader asks again when it has the metadata.
        context = self._context()
        with failures_reported(context.on_failure):
            try:
                return self._plan(context)
            except StateMismatchError as error:
                if context.catalog.directories > 1:
                    return FailedPlan([], failure=error)  # Another node may have a newer commit.
                raise

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        plans, context = super().create_global_plan(global_plan), self._context()
        with failures_reported(context.on_failure):
            ours = [plan for plan in plans if isinstance(plan, LocalityLoadPlan)]
            if len(ours) == len(plans):
                usages = [plan.key_usage for plan in ours]
                check_unread(usages, context.catalog.metadata, is_partial=self.allow_partial_load)
                reads = {at: key for plan in ours for at, key in plan.mesh_reads.items()}
                check_meshes(reads, context.catalog.mesh_keys)
            if all(isinstance(plan.storage_data, FileView) for plan in plans):
                return plans  # CheckpointReader does the routing.
            for plan in plans:
                raise_if_failed(plan)
            by_rank, notice = choose_sources([plan.items for plan in plans], context.catalog)
        if notice:
            warn(notice)
        return [
            LocalityLoadPlan(plan.items, plan.storage_data, plan.planner_data, sources=sources)
            for plan, sources in zip(plans, by_rank, strict=True)
        ]

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        new_plan = self._redirected(new_plan, new_plan)
        if not self._targets.values:
            self._targets.rebuild()  # Otherwise it waits for the first value to arrive.
        return super().finish_plan(new_plan)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        loaded = load_item(read_item.storage_index.fqn, value, trust_pickle=self.trust_pickle)
        check_pickled_shards(key, self.state_dict.get(key), loaded)
        wanted = self._targets.wanted.get(key)
        if wanted and wanted.device and isinstance(loaded, torch.Tensor):
            loaded = loaded if loaded.device == wanted.device else loaded.to(wanted.device)
        self._targets.rebuild()
        if slot := self._targets.slots.get(key):
            slot.container[slot.key] = loaded
        else:
            set_element(self.original_state_dict, self.mappings.get(key, (key,)), loaded)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        shard = packed_shard(self.state_dict.get(index.fqn), index)
        return super().lookup_tensor(index) if shard is None else shard

    def transform_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape == read_item.lengths and not self.hook_overrides.any_of("transform_tensor"):
            return tensor
        part: torch.Tensor = super().transform_tensor(read_item, tensor)
        return part

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        self._targets.rebuild()
        super().commit_tensor(read_item, tensor)

    def __getstate__(self) -> dict[str, Any]:
        return without_wrapped_hooks(vars(self)) | {"_load": None}

    def _begin_load(self) -> None:
        """Forgets the last load's checks, and notes what is overridden now."""
        self.__dict__ = without_wrapped_hooks(vars(self))
        self.hook_overrides, self._load = Overrides(self, LocalityLoadPlanner), None
        if self.hook_overrides.any_of(*PLAN_HOOKS):
            wrap_hooks(self, finish_plan=LocalityLoadPlanner._finish_checked)

    def _finish_checked(self, hook: Callable[[LoadPlan], LoadPlan], new_plan: LoadPlan) -> LoadPlan:
        """Goes round `finish_plan` where a subclass may have made the items or changed them."""
        plan = self._redirected(hook(new_plan), new_plan)
        if not isinstance(self.metadata, PendingMetadata):
            context = self._context()
            self._checked(plan.items, drops_repeats=False)
            if not context.reader_checks:
                check_coverage(self.state_dict, plan.items, context)
        return plan

    def _context(self) -> LoadContext:
        assert self.metadata is not None, "set_up_planner comes first"
        if self._load is None or self._load.catalog.metadata is not self.metadata:
            self._load = LoadContext.of(self.metadata, whole_job())
        return self._load

    def _plan(self, context: LoadContext) -> LocalityLoadPlan:
        catalog, metadata = context.catalog, context.catalog.metadata
        entries = metadata.state_dict_metadata
        named = [k for k in entries if without_mesh(k) == k] if catalog.mesh_keys else entries
        saved_keys = saved_keys_by_name(named, self._rename)
        self._conform(context, saved_keys)
        reads = ReadPlanner(catalog, self.allow_lossy_cast)
        meshes = MeshChoice(catalog, context.group)
        targets, sources, items = self._targets, {}, []
        for key in self.state_dict:
            saved_key = targets.wanted[key].key if key in targets.wanted else saved_keys.get(key)
            if saved_key is not None and saved_key in entries:
                sources[key] = saved_key
            elif not self.allow_partial_load:
                reads.mismatches.add(Mismatch.MISSING, key)
        self._undeclare(sources, reads)
        for key, saved_key in sources.items():
            target = self.state_dict[key]
            if key in targets.wanted and not isinstance(target, torch.Tensor):
                items += reads.plan_any(key, saved_key, targets.wanted[key].rank)
            else:
                items += reads.plan(key, meshes.saved_key(saved_key, target), target)
        if reads.mismatches:
            hint = self._hint(saved_keys) if Mismatch.MISSING in reads.mismatches else ""
            raise reads.mismatches.error(context.checkpoint, hint, context.file_problems())
        # If a subclass may yet change the items, the checks wait for the finished plan.
        if is_final := not self.hook_overrides.any_of(*PLAN_HOOKS):
            is_plain = not self.hook_overrides.any_of(*_TENSOR_HOOKS)
            items = self._checked(items, drops_repeats=is_plain)
        top_level = set(map(str, self.original_state_dict))
        read = {*sources.values(), *targets.repeats}
        usage = key_usage(saved_keys, metadata, read, top_level, targets.unwanted)
        return LocalityLoadPlan(
            items, key_usage=usage, mesh_reads=meshes.reads, may_keep_local=is_final
        )

    def _undeclare(self, sources: dict[str, str], reads: ReadPlanner) -> None:
        """Treats declared shards as whole tensors if they were saved before being declared."""
        targets, size = self.state_dict, self._context().group.size
        declared = (key for key in sources if is_declared_shard(targets[key]))
        if keys := [k for k in declared if reads.was_undeclared(sources[k], targets[k], size)]:
            targets.update({key: targets[key].detach() for key in keys})
            warn(
                f"{some_of(keys)} are declared as shards, but were saved as whole tensors, so each "
                "rank gets the one that it saved. Save again before you change the ranks."
            )

    def _checked(self, items: list[ReadItem], *, drops_repeats: bool) -> list[ReadItem]:
        """Puts the checks of `items` round the tensor hooks, and returns those to be read."""
        context = self._context()
        checks_casts = not (self.allow_lossy_cast or context.reader_checks)
        checks = TargetChecks(self.state_dict, items, context.catalog, checks_casts=checks_casts)
        items = checks.without_repeats(items) if drops_repeats else items
        if checks.are_needed:
            wrap_hooks(self, resolve_tensor=checks.resolve, commit_tensor=checks.commit)
        return items

    def _conform(self, context: LoadContext, saved_keys: dict[str, str]) -> None:
        metadata = context.catalog.metadata
        if self.state_dict is not self._targets.values:  # A second round starts afresh.
            self._flattened = self.state_dict, self.mappings
        self.state_dict, self.mappings = self._flattened
        if metadata.version is None and not self.state_dict.keys() <= saved_keys.keys():
            # Torch before 2.4 flattened differently. Stock detects that and flattens again.
            with suppress(RuntimeError, ValueError):
                super().create_local_plan()
        self._targets = Targets(dict(self.state_dict), dict(self.mappings))
        self.state_dict, self.mappings = self._targets.values, self._targets.paths
        if not self.flatten_state_dict:
            return
        # A subclass that picks or places values itself knows nothing of new containers.
        hooks = ("set_up_planner", "load_bytes", *PLAN_HOOKS, *_TENSOR_HOOKS)
        kept = {key for key, saved in saved_keys.items() if key == saved} if self._rename else None
        trees, rank = None, context.group.rank if context.rank is None else context.rank
        if not self.hook_overrides.any_of(*hooks):
            trees = SavedTrees(context, rank, kept, trust_pickle=self.trust_pickle)
        choose = same_form if context.reader_checks else new_tensor
        # Stock's reader does not tell the rank, which matters if the ranks' containers differ.
        is_certain = encoded_tree_spec(metadata, context.rank) != b""
        renamed = set() if kept is None else saved_keys.keys() - kept
        conformer = Conformer(self._targets, trees, renamed, choose if is_certain else None)
        conformer.conform(self.original_state_dict)

    def _hint(self, saved_keys: dict[str, str]) -> str:
        if not self._rename and (rename := suggest_rename(self.state_dict.keys(), saved_keys)):
            return f" All are found with LocalityLoadPlanner(rename={rename})."
        spare = [key for key in saved_keys if key not in self.state_dict]
        return f" Saved, but not asked for: {some_of(spare, 3)}." if spare else ""

    def _redirected(self, plan: LoadPlan, scattered: LoadPlan) -> LoadPlan:
        """Points stock's reader at this rank's own copies, unless that has been done."""
        if not (isinstance(scattered, LocalityLoadPlan) and (sources := scattered.sources)):
            return plan
        metadata, items = self._context().catalog.metadata, list(plan.items)
        for number, item in enumerate(items):
            if location := sources.get(item.storage_index):
                index = redirected(item.storage_index, location, metadata)
                items[number] = dataclasses.replace(item, storage_index=index)
        return dataclasses.replace(plan, items=items)
