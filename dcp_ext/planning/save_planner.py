"""The save planner."""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from dcp_ext.compat.internals import is_declared_shard, is_whole_tensor, layout_key
from dcp_ext.compat.overrides import Overrides
from dcp_ext.compat.workarounds import (
    ConcurrentSaveGuard,
    CopyIndex,
    attached,
    follow_hook,
    lean_flattening,
    plan_cache_of,
    without_wrapped_hooks,
    wrap_hooks,
)
from dcp_ext.distributed.collective import RankGroup, whole_job
from dcp_ext.distributed.job import this_node
from dcp_ext.errors import UntrustedPickleError, failures_reported, some_of, warn
from dcp_ext.format.catalog import own_alias, replica_alias, without_mesh
from dcp_ext.format.tree_spec import attach_tree_specs, encode_tree_spec
from dcp_ext.format.values import load_value
from dcp_ext.pauses import collector_paused
from dcp_ext.planning.contexts import SaveContext
from dcp_ext.planning.plans import CachedPlanning, LocalityPlan, PlanCache, SamePlan
from dcp_ext.planning.replicas import (
    RankStateInfo,
    Replicas,
    ShardName,
    Slice,
    assign,
    differing_keys,
    keys_by_mesh,
    planned_size,
    warn_of_values,
)
from dcp_ext.planning.write_items import (
    SoleShards,
    common_ties,
    describe_writes,
    plan_writes,
    pool,
    sole_keys,
    tied_items_of,
    under_key,
    with_own_properties,
)
from dcp_ext.tensors.buffers import checksum_of
from dcp_ext.tensors.fingerprints import fingerprint_tensors
from dcp_ext.tensors.shards import (
    Meshes,
    find_ties,
    has_sharded_tensor,
    is_parameter,
    packed_shard,
    warn_of_pickled_shards,
)
from dcp_ext.tensors.views import is_dense

_ALWAYS_LOADABLE = (bool, int, float, str, type(None))
_PLAN_HOOKS = ("create_local_plan", "create_global_plan", "finish_plan")
_DATA_HOOKS = ("resolve_data", "lookup_object", "transform_object")


class LocalitySavePlanner(DefaultSavePlanner):
    """A `DefaultSavePlanner` after which each rank finds what it needs in its own files.

    Every rank stores its own copy of small replicated items. Plain tensors and objects are
    compared across ranks, and where they differ, each rank's value is stored. Tied tensors are
    stored once.

    Args:
        replicas: How often a large replicated item is stored: `"once"`, once per `"node"`, or
            once per `"rank"`. The others are `DefaultSavePlanner`'s.
    """

    def __init__(
        self,
        flatten_state_dict: bool = True,
        flatten_sharded_tensors: bool = True,
        dedup_replicated_tensors: bool | None = None,
        dedup_save_to_lowest_rank: bool = False,
        enable_plan_caching: bool = False,
        *,
        replicas: Replicas = "once",
    ) -> None:
        if replicas not in get_args(Replicas):
            raise ValueError(f"replicas must be one of {get_args(Replicas)}, not {replicas!r}")
        super().__init__(
            flatten_state_dict,
            flatten_sharded_tensors,
            dedup_replicated_tensors,
            dedup_save_to_lowest_rank,
        )
        self._replicas = replicas
        self._caches_plans = enable_plan_caching
        self._cached: CachedPlanning | None = None
        self._sole_items: list[WriteItem] = []
        self._tree_spec: bytes | None = None
        self._context = SaveContext()
        self.hook_overrides = Overrides(self, LocalitySavePlanner)
        self._guard = ConcurrentSaveGuard("planner")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        follow_hook(cls, "set_up_planner", LocalitySavePlanner, LocalitySavePlanner._note_overrides)

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        self._guard.take()
        self._context = attached(storage_meta, SaveContext) or SaveContext()
        self._note_overrides()
        self._cached = None
        # A subclass may choose other items than last time, for which it has to see them.
        if self._caches_plans and not self.hook_overrides.any_of(*_PLAN_HOOKS):
            self._cached = CachedPlanning(
                self._context.plan_cache or plan_cache_of(self, PlanCache)
            )
        with lean_flattening(self, has_sharded_tensor(state_dict)):
            super().set_up_planner(state_dict, storage_meta, is_coordinator)
        self._tree_spec = encode_tree_spec(state_dict, self.mappings) if self.mappings else None

    def create_local_plan(self) -> SavePlan:
        with failures_reported(self._context.on_failure):
            plan = LocalityPlan.of(self._unshortened_local_plan())
            self.plan = plan = replace(plan, state_info=self._state_info(plan.items))
            keys = set()
            if self._not_overridden:
                keys = sole_keys(self.state_dict, plan.state_info.ties, self._group.size)
            self._sole_items = [item for item in plan.items if item.index.fqn in keys]
            same = self._cached.shorten(plan, keys) if self._cached else None
            return same or self._without_sole_items(plan, keys)

    @collector_paused
    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        with failures_reported(self._context.on_failure):
            if len(all_plans) > 1 and not isinstance(all_plans[0], LocalityPlan | SamePlan):
                _warn_of_rebuilt_plan("create_local_plan")
            if not self._cached:
                return self._plan_anew(all_plans)
            settings = (self._replicas, self.dedup_save_to_lowest_rank, self._not_overridden)
            planned = self._cached.global_plan(all_plans, settings, self._plan_anew)
            self._context.locator = self._cached.locator if self._not_overridden else None
            return planned

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        is_ours = isinstance(new_plan, LocalityPlan | SamePlan)
        if self._group.size > 1 and self.is_coordinator and not is_ours:
            _warn_of_rebuilt_plan("create_global_plan")
        plan = self._cached.restore(new_plan) if self._cached else LocalityPlan.of(new_plan)
        sole = [i for i in self._sole_items if i.index.fqn not in plan.not_sole and planned_size(i)]
        self._has_added_copies = True
        items = [*_copies_to_write(plan, self._context), *sole, *plan.items]
        return super().finish_plan(replace(plan, items=items))

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        part = write_item if isinstance(write_item, Slice) else None
        whole = super().resolve_data(part.whole if part else write_item)
        self._guard.check()
        if not part:
            return whole
        assert isinstance(whole, torch.Tensor)
        assert part.tensor_data
        return whole.detach().narrow(part.dim, part.start, part.tensor_data.chunk.sizes[part.dim])

    def lookup_object(self, index: MetadataIndex) -> Any:
        if index.fqn not in self.state_dict:
            index = MetadataIndex(without_mesh(index.fqn), index.offset, index.index)
        shard = packed_shard(self.state_dict.get(index.fqn), index)
        return super().lookup_object(index) if shard is None else shard

    def __getstate__(self) -> dict[str, Any]:
        """Leaves an earlier save's state behind when a process-type async save pickles it."""
        forgotten: dict[str, Any] = {"_cached": None, "_sole_items": [], "_context": SaveContext()}
        return without_wrapped_hooks(vars(self)) | forgotten

    @property
    def _group(self) -> RankGroup:
        return self._context.group or whole_job()

    def _sees_all(self, plans: list[LocalityPlan]) -> bool:
        """Whether these are all ranks' plans. Under use_collectives=False each rank has its own."""
        return len(plans) > 1 or self._group.size == 1

    @property
    def _not_overridden(self) -> bool:
        hooks = (*_PLAN_HOOKS, "_create_global_plan", "_dedup_save_plans")
        return self._context.not_overridden and not self.hook_overrides.any_of(*hooks)

    def _note_overrides(self) -> None:
        self.__dict__ = without_wrapped_hooks(vars(self))
        self.hook_overrides = Overrides(self, LocalitySavePlanner)
        if self.hook_overrides.any_of("finish_plan"):
            wrap_hooks(self, finish_plan=LocalitySavePlanner._finish_with_copies)

    def _finish_with_copies(self, hook: Callable[..., SavePlan], new_plan: SavePlan) -> SavePlan:
        """Goes round a subclass's `finish_plan`, and adds the copies if that skips `super`."""
        self._has_added_copies = False
        try:
            plan = hook(new_plan)
        except BaseException as error:
            if self._context.on_unwritten:
                self._context.on_unwritten(new_plan, error)
            raise
        if self._has_added_copies:
            return plan
        copies = _copies_to_write(LocalityPlan.of(new_plan), self._context)
        return replace(plan, items=[*copies, *plan.items]) if copies else plan

    def _unshortened_local_plan(self) -> SavePlan:
        inherited: Any = super().create_local_plan
        if inherited.__func__ is not DefaultSavePlanner.create_local_plan:
            return super().create_local_plan()  # Another planner is mixed in.
        paths = self.mappings if self.flatten_state_dict else None
        items = plan_writes(self.state_dict)
        if self.hook_overrides.any_of(*_PLAN_HOOKS):
            items = list(map(with_own_properties, items))
        return SavePlan(items, planner_data=paths)

    def _without_sole_items(self, plan: LocalityPlan, keys: set[str]) -> LocalityPlan:
        if not keys:
            return plan
        paths, size = plan.planner_data, sum(map(planned_size, self._sole_items))
        info = plan.state_info
        return replace(
            plan,
            items=[item for item in plan.items if item.index.fqn not in keys],
            planner_data=paths and {key: path for key, path in paths.items() if key not in keys},
            sole_shards=SoleShards.of(self._sole_items, paths or {}),
            state_info=replace(info, sliceable_keys=info.sliceable_keys - keys, sole_size=size),
        )

    def _plan_anew(self, plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        ours = [LocalityPlan.of(plan) for plan in plans]
        warn_of_values([plan.state_info for plan in ours])
        return super().create_global_plan(list(ours))

    def _create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        local = [LocalityPlan.of(plan) for plan in all_plans]
        sole = pool([plan.sole_shards for plan in local])
        whole: list[SavePlan] = [
            replace(plan, items=plan.items + items, not_sole=frozenset(i.index.fqn for i in items))
            for plan, items in zip(local, sole.others, strict=True)
        ]
        plans = self._dedup_save_plans(whole)
        items, is_complete = [plan.items for plan in plans], self._sees_all(local)
        metadata = Metadata(describe_writes(items, sole.entries, is_complete=is_complete))
        if self.flatten_state_dict:
            metadata.planner_data = self.mappings | sole.paths if sole.paths else {}
            for plan in reversed(plans):
                metadata.planner_data.update(plan.planner_data or {})
            entries = metadata.state_dict_metadata  # They get the state dict's order.
            metadata.planner_data |= {key: (key,) for key in entries if without_mesh(key) != key}
            in_order = {key: entries[key] for key in metadata.planner_data if key in entries}
            metadata.state_dict_metadata = in_order | entries
            attach_tree_specs(metadata, [plan.state_info.tree_spec for plan in local])
        return plans, metadata

    def _dedup_save_plans(self, all_plans: list[SavePlan]) -> list[SavePlan]:
        plans = [LocalityPlan.of(plan) for plan in all_plans]
        items, infos = [plan.items for plan in plans], [plan.state_info for plan in plans]
        by_mesh = keys_by_mesh(infos)
        for rank, own in enumerate(by_mesh):
            if own:
                items[rank] = [
                    under_key(i, own[i.index.fqn]) if i.index.fqn in own else i for i in items[rank]
                ]
        sees_all = self._sees_all(plans)  # Another rank may hold different values under two keys.
        if ties := common_ties(items, [of_rank.ties for of_rank in infos]) if sees_all else {}:
            differing = differing_keys(infos).union(*by_mesh)
            ties = {key: original for key, original in ties.items() if key not in differing}
            items = [[item for item in of_rank if item.index.fqn not in ties] for of_rank in items]
        shares = assign(
            items,
            infos,
            self._replicas,
            to_lowest_rank=self.dedup_save_to_lowest_rank,
            may_slice=not transforms_data(self),
        )
        return [
            replace(
                plan,
                items=share.originals + tied_items_of(share.originals, ties),
                state_info=RankStateInfo(),
                sole_shards=None,
                rank=rank,
                replicas=share.replicas + tied_items_of(share.replicas, ties),
                own_values=share.own_values,
                ties=ties,
            )
            for rank, (plan, share) in enumerate(zip(plans, shares, strict=True))
        ]

    def _state_info(self, items: list[WriteItem]) -> RankStateInfo:
        has_peers = self._group.size > 1
        tensors, fingerprints, object_sizes, untrusted = {}, {}, {}, []
        for item in items:
            if item.type == WriteItemType.SHARD:
                continue
            key = item.index.fqn
            value = self.state_dict[key]
            if isinstance(value, torch.Tensor) and is_dense(value):
                if has_peers and not value.is_meta:
                    tensors[key] = value.detach()
                continue
            needs_check = item.tensor_data is None and type(value) not in _ALWAYS_LOADABLE
            if (has_peers or needs_check) and (pickled := _pickled(value)):
                fingerprints[key], object_sizes[key] = checksum_of(pickled), len(pickled)
                if has_peers:
                    warn_of_pickled_shards(key, value)
                if needs_check and not _loads_safely(pickled):
                    untrusted.append(key)
        fingerprints.update(fingerprint_tensors(tensors))
        untrusted += _untrusted_tensors(self.state_dict)
        sharded = (key for key, value in self.state_dict.items() if layout_key(value))
        shard_fingerprints, meshes = self._shard_info(items) if has_peers else ({}, {})
        compared = [*fingerprints, *meshes] if has_peers else []
        return RankStateInfo(
            this_node(),
            fingerprints,
            object_sizes,
            frozenset([*tensors, *sharded]),
            tuple(untrusted),
            ties={} if transforms_data(self) else find_ties(self.state_dict),
            tree_spec=self._tree_spec,
            shard_fingerprints=shard_fingerprints,
            meshes=meshes,
            parameters=frozenset(key for key in compared if is_parameter(self.state_dict[key])),
            rank=self._group.rank,
        )

    def _shard_info(self, items: list[WriteItem]) -> tuple[dict[ShardName, int], dict[str, int]]:
        """Fingerprints and meshes of the shards that a rank outside their mesh may hold too."""
        known, ranks, meshes, shards = Meshes(self._group.job_ranks), self._group.size, {}, {}
        for item in items:
            key, value = item.index.fqn, self.state_dict.get(item.index.fqn)
            mesh = known.of(value) if item.type == WriteItemType.SHARD else None
            if mesh and mesh[1] < ranks:
                meshes[key] = mesh[0]
            if (key in meshes or is_declared_shard(value)) and planned_size(item):
                shard = LocalitySavePlanner.lookup_object(self, item.index).detach()
                shards[key, tuple(item.index.offset or ())] = shard
        dense = {at: each for at, each in shards.items() if is_dense(each) and not each.is_meta}
        found = fingerprint_tensors(dense)
        for name, shard in shards.items():
            found[name] = found.get(name) or checksum_of(_pickled(shard) or b"")
        return {name: found[name] for name in shards}, meshes


def transforms_data(planner: SavePlanner) -> bool:
    """Whether it overrides a data hook. It then expects whole items, and may reuse a buffer."""
    if isinstance(planner, LocalitySavePlanner):
        return planner.hook_overrides.any_of(*_DATA_HOOKS)
    return Overrides(planner, DefaultSavePlanner).any_of(*_DATA_HOOKS)


def _warn_of_rebuilt_plan(method: str) -> None:
    warn(
        f"{method} returned a new SavePlan, which drops what LocalitySavePlanner keeps in it. Of "
        "values that differ between ranks only one is saved. Use dataclasses.replace(plan, ...)."
    )


def _pickled(value: Any) -> bytes | None:
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
    except Exception:
        return None  # A subclass may serialise it; if not, writing it fails with this error.
    return stream.getvalue()


def _loads_safely(pickled: bytes) -> bool:
    try:
        load_value(io.BytesIO(pickled), map_location="cpu")
    except UntrustedPickleError:
        return False
    return True


def _untrusted_tensors(state_dict: dict[str, Any]) -> list[str]:
    """The keys of tensor subclasses that a load would refuse. It tries one of each class."""
    loads: dict[type, bool] = {torch.Tensor: True, torch.nn.Parameter: True}
    untrusted = []
    for key, value in state_dict.items():
        if not isinstance(value, torch.Tensor) or loads.get(type(value)) or layout_key(value):
            continue
        if not (isinstance(value, DTensor) or is_whole_tensor(value)):
            continue
        local = value.to_local() if isinstance(value, DTensor) else value
        if type(local) not in loads:
            pickled = None if is_dense(local) else _pickled(local)
            loads[type(local)] = not pickled or _loads_safely(pickled)
        if not loads[type(local)]:
            untrusted.append(key)
    return untrusted


def _copies_to_write(plan: LocalityPlan, context: SaveContext) -> list[WriteItem]:
    """The rank's replicas and own values, under their aliases.

    They go first in a plan. Then their offsets agree on all ranks, and their tables compress.
    """
    # File writers hand out a name prefix. Others, such as Hugging Face's, cannot hold copies.
    if not (context.not_overridden or hasattr(plan.storage_data, "prefix")):
        if keys := [item.index.fqn for item in plan.own_values]:
            warn(
                f"The values of {some_of(keys)} differ between ranks, and this storage writer "
                "keeps only the lowest rank's."
            )
        return []
    aliased = [(item, replica_alias(item.index, plan.rank)) for item in plan.replicas]
    for item in plan.own_values:
        shape = item.tensor_data.size if item.tensor_data else None
        aliased.append((item, own_alias(item.index.fqn, plan.rank, shape)))
    return [replace(item, index=CopyIndex(item.index, alias)) for item, alias in aliased]
