"""The load planner."""

import dataclasses
import io
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from dcp_ext.compat.internals import set_element
from dcp_ext.compat.overrides import overrides
from dcp_ext.compat.workarounds import PendingMetadata, lean_flattening, reader_of
from dcp_ext.errors import StateMismatchError, failures_reported, some_of, warn
from dcp_ext.format.catalog import Copies
from dcp_ext.format.manifest import manifest_of
from dcp_ext.format.tree_spec import TreeSpec, tree_spec_of
from dcp_ext.format.values import load_item
from dcp_ext.pauses import collector_paused
from dcp_ext.planning.containers import Conformer, Path, Targets
from dcp_ext.planning.plans import FailedPlan, LocalityLoadPlan, raise_if_failed
from dcp_ext.planning.read_items import ReadPlanner, key_usage, warn_of_unread
from dcp_ext.planning.renaming import Rename, check_rename, saved_keys_by_name, suggest_rename
from dcp_ext.planning.routing import FileView
from dcp_ext.planning.sources import Sources, choose_sources
from dcp_ext.planning.target_checks import TemporaryTargets, TiedTargets, risky_casts
from dcp_ext.tensors.shards import check_pickled_shards

TENSOR_HOOKS = ("resolve_tensor", "commit_tensor", "lookup_tensor", "transform_tensor")
_PLAN_HOOKS = ("set_up_planner", "create_local_plan", "create_global_plan", "finish_plan")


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
        self._trust_pickle = trust_pickle
        self._rename = rename
        self._targets = Targets({}, {})
        self._flattened: tuple[dict[str, Any], dict[str, Path]] = {}, {}
        self._temporaries: TemporaryTargets | None = None

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        with lean_flattening(self, state_dict):
            super().set_up_planner(state_dict, metadata, is_coordinator)

    @collector_paused
    def create_local_plan(self) -> LoadPlan:
        metadata = self._metadata()
        if isinstance(metadata, PendingMetadata):
            return LoadPlan([])  # CheckpointReader asks again when it has the metadata.
        manifest = manifest_of(metadata)
        with failures_reported():
            try:
                return self._plan(metadata, Copies(metadata, manifest))
            except StateMismatchError as error:
                if manifest and manifest.directories > 1:
                    return FailedPlan([], failure=error)  # Another node may have a newer commit.
                raise

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        plans = super().create_global_plan(global_plan)
        metadata = self._metadata()
        with failures_reported():
            ours = [plan for plan in plans if isinstance(plan, LocalityLoadPlan)]
            if len(ours) == len(plans):
                warn_of_unread([plan.key_usage for plan in ours], metadata)
            if all(isinstance(plan.storage_data, FileView) for plan in plans):
                return plans  # CheckpointReader does the routing.
            for plan in plans:
                raise_if_failed(plan)
            copies = Copies(metadata, manifest_of(metadata))
            choice = choose_sources([plan.items for plan in plans], metadata, copies)
        if choice.notice:
            warn(choice.notice)
        return [
            LocalityLoadPlan(plan.items, plan.storage_data, plan.planner_data, sources=sources)
            for plan, sources in zip(plans, choice.sources, strict=True)
        ]

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        if isinstance(new_plan, LocalityLoadPlan) and new_plan.sources:
            items = [self._redirected(item, new_plan.sources) for item in new_plan.items]
            new_plan = dataclasses.replace(new_plan, items=items)
        if not self._targets.values:
            self._targets.rebuild()  # Otherwise it waits for the first value to arrive.
        return super().finish_plan(new_plan)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        loaded = load_item(key, value, trust_pickle=self._trust_pickle)
        check_pickled_shards(key, self.state_dict.get(key), loaded)
        self._targets.rebuild()
        if slot := self._targets.slots.get(key):
            slot.container[slot.key] = loaded
        else:
            set_element(self.original_state_dict, self.mappings.get(key, (key,)), loaded)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        target: torch.Tensor = super().resolve_tensor(read_item)
        return self._temporaries.resolve(read_item, target) if self._temporaries else target

    def transform_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> torch.Tensor:
        if type(self) is LocalityLoadPlanner and tensor.shape == read_item.lengths:
            return tensor
        part: torch.Tensor = super().transform_tensor(read_item, tensor)
        return part

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        self._targets.rebuild()
        if self._temporaries:
            self._temporaries.commit(read_item, tensor)
        super().commit_tensor(read_item, tensor)

    def _inspects(self, key: str) -> bool:
        """Whether a reader must go through `resolve_tensor` for this key."""
        return self._temporaries is not None and self._temporaries.involves(key)

    def _metadata(self) -> Metadata:
        assert self.metadata is not None, "set_up_planner comes first"
        return self.metadata

    def _plan(self, metadata: Metadata, copies: Copies) -> LocalityLoadPlan:
        saved_keys = saved_keys_by_name(metadata.state_dict_metadata, self._rename)
        self._conform(metadata, saved_keys)
        reads = ReadPlanner(metadata, copies.per_rank_keys, self.allow_lossy_cast)
        items = []
        for key, target in self.state_dict.items():
            if key in saved_keys:
                items += reads.plan(key, saved_keys[key], target)
            elif not self.allow_partial_load:
                reads.mismatches.missing.append(key)
        reader = reader_of(metadata)
        if reads.mismatches:
            hint = self._hint(saved_keys) if reads.mismatches.missing else ""
            raise reads.mismatches.error(reader.checkpoint, hint, reader.file_problems())

        self._temporaries = None
        if not self._overrides(*TENSOR_HOOKS):
            # A subclass may drop the very key that was to fill a tied target.
            ties = TiedTargets(self.state_dict, [] if self._overrides(*_PLAN_HOOKS[1:]) else items)
            items = ties.without_repeats(items, metadata)
            casts = {}
            if not (self.allow_lossy_cast or reader.checks_casts):
                casts = risky_casts(self.state_dict, items, metadata, copies.per_rank_keys)
            self._temporaries = TemporaryTargets(ties, casts)
        top_level = set(map(str, self.original_state_dict))
        return LocalityLoadPlan(
            items,
            key_usage=key_usage(saved_keys, metadata, self.state_dict.keys(), top_level),
            may_keep_local=not self._overrides("create_global_plan", "finish_plan"),
        )

    def _conform(self, metadata: Metadata, saved_keys: dict[str, str]) -> None:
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
        may_rebuild = not self._overrides("load_bytes", *_PLAN_HOOKS, *TENSOR_HOOKS)
        entries = metadata.state_dict_metadata
        if self._rename:
            entries = {key: entries[key] for key, saved in saved_keys.items() if key == saved}
        renamed = saved_keys.keys() - entries.keys()

        def tree_spec() -> TreeSpec:
            return tree_spec_of(metadata, reader_of(metadata).rank) if may_rebuild else None

        Conformer(self._targets, tree_spec, entries, renamed).conform(self.original_state_dict)

    def _hint(self, saved_keys: dict[str, str]) -> str:
        if not self._rename and (rename := suggest_rename(self.state_dict.keys(), saved_keys)):
            return f" All are found with LocalityLoadPlanner(rename={rename})."
        spare = [key for key in saved_keys if key not in self.state_dict]
        return f" Saved, but not asked for: {some_of(spare, 3)}." if spare else ""

    def _overrides(self, *methods: str) -> bool:
        return overrides(self, LocalityLoadPlanner, *methods)

    def _redirected(self, item: ReadItem, sources: Sources) -> ReadItem:
        if (location := sources.get(item.storage_index)) is None:
            return item
        alias = MetadataIndex(f"{item.storage_index.fqn} (own copy)", item.storage_index.offset)
        # Stock's reader looks locations up in this very dict.
        self._metadata().storage_data[alias] = location
        return dataclasses.replace(item, storage_index=alias)
