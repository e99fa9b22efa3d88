"""The load planner."""

import dataclasses
import io
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from dcp_ext.errors import (
    StateMismatchError,
    UntrustedPickleError,
    failures_reported,
    some_of,
    warn,
)
from dcp_ext.format.copies import Copies
from dcp_ext.format.manifest import manifest_of
from dcp_ext.format.values import load_value
from dcp_ext.planning.agreement import FailedPlan, PendingMetadata, raise_if_failed
from dcp_ext.planning.coverage import check_coverage
from dcp_ext.planning.reads import plan_reads
from dcp_ext.planning.routes import View
from dcp_ext.planning.sources import PlainLoadPlan, Sources, choose_sources
from dcp_ext.planning.subclassing import overrides
from dcp_ext.torch_compat import set_element


@dataclass
class _PlanWithSources(LoadPlan):
    sources: Sources = field(default_factory=dict)


class LocalityLoadPlanner(DefaultLoadPlanner):
    """A `DefaultLoadPlanner` that reads each rank's own copies and runs no code from a checkpoint.

    Args:
        trust_pickle: Unpickle non-tensor values without restriction, as stock does. The others
            are `DefaultLoadPlanner`'s.
    """

    def __init__(
        self,
        flatten_state_dict: bool = True,
        flatten_sharded_tensors: bool = True,
        allow_partial_load: bool = False,
        *,
        trust_pickle: bool = False,
    ) -> None:
        super().__init__(flatten_state_dict, flatten_sharded_tensors, allow_partial_load)
        self._trust_pickle = trust_pickle

    def create_local_plan(self) -> LoadPlan:
        metadata = self._metadata()
        if isinstance(metadata, PendingMetadata):
            return LoadPlan([])  # CheckpointReader asks again when it has the metadata.
        manifest = manifest_of(metadata)
        with failures_reported():
            try:
                items = self._plan_reads(metadata, Copies(metadata, manifest))
            except StateMismatchError as error:
                if manifest and manifest.directories > 1:
                    return FailedPlan([], failure=error)  # Another node may have a newer commit.
                raise
        sees_items_again = overrides(self, LocalityLoadPlanner, "create_global_plan", "finish_plan")
        return LoadPlan(items) if sees_items_again else PlainLoadPlan(items)

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        plans = super().create_global_plan(global_plan)
        if all(isinstance(plan.storage_data, View) for plan in plans):
            return plans  # CheckpointReader does the routing.
        with failures_reported():
            for plan in plans:
                raise_if_failed(plan)
            metadata = self._metadata()
            copies = Copies(metadata, manifest_of(metadata))
            choice = choose_sources([plan.items for plan in plans], metadata, copies)
        if choice.notice:
            warn(choice.notice)
        return [
            _PlanWithSources(plan.items, plan.storage_data, plan.planner_data, sources)
            for plan, sources in zip(plans, choice.sources, strict=True)
        ]

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        if isinstance(new_plan, _PlanWithSources):
            items = [self._redirected(item, new_plan.sources) for item in new_plan.items]
            new_plan = dataclasses.replace(new_plan, items=items)
        return super().finish_plan(new_plan)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        loaded = self._unpickle(key, value)
        set_element(self.original_state_dict, self.mappings.get(key, (key,)), loaded)

    def _metadata(self) -> Metadata:
        assert self.metadata is not None, "set_up_planner comes first"
        return self.metadata

    def _plan_reads(self, metadata: Metadata, copies: Copies) -> list[ReadItem]:
        if self._missing_keys() and metadata.version is None:
            # Torch before 2.4 flattened differently. Stock detects that and flattens again.
            with suppress(RuntimeError):
                super().create_local_plan()
        if (missing := self._missing_keys()) and not self.allow_partial_load:
            raise StateMismatchError(f"Missing key in checkpoint: {some_of(missing)}.")
        items = plan_reads(self.state_dict, metadata, copies.per_rank_keys)
        check_coverage(self.state_dict, items, metadata)
        return items

    def _missing_keys(self) -> list[str]:
        saved = self._metadata().state_dict_metadata
        return [key for key in self.state_dict if key not in saved]

    def _redirected(self, item: ReadItem, sources: Sources) -> ReadItem:
        if (location := sources.get(item.storage_index)) is None:
            return item
        alias = MetadataIndex(f"{item.storage_index.fqn} (own copy)", item.storage_index.offset)
        # Stock's reader looks locations up in this very dict.
        self._metadata().storage_data[alias] = location
        return dataclasses.replace(item, storage_index=alias)

    def _unpickle(self, key: str, stream: io.BytesIO) -> Any:
        if self._trust_pickle:
            return torch.load(stream, weights_only=False)
        try:
            return load_value(stream)
        except UntrustedPickleError as error:
            raise UntrustedPickleError(
                f"The value of {key!r} was not loaded: {error}, which could run code. If you trust "
                "the checkpoint, pass trust_pickle=True to LocalityLoadPlanner, or allow the "
                "class with torch.serialization.add_safe_globals."
            ) from None
