"""No override of a load planner's hooks turns a check off, under our reader or stock's."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan

from dcp_ext import (
    CheckpointReader,
    CheckpointWriter,
    LocalityLoadPlanner,
    LocalitySavePlanner,
    StateMismatchError,
)
from dcp_ext.compat.overrides import Overrides
from tests.ranks import run_ranks
from tests.support import fails_with, save

HOOKS = [
    "set_up_planner",
    "create_local_plan",
    "create_global_plan",
    "finish_plan",
    "lookup_tensor",
    "transform_tensor",
    "resolve_tensor",
    "commit_tensor",
]


def subclass_overriding(hook):
    def passing_on(self, *args):
        return getattr(LocalityLoadPlanner, hook)(self, *args)

    return type("Overriding", (LocalityLoadPlanner,), {hook: passing_on})()


def instance_overriding(hook):
    planner = LocalityLoadPlanner()
    setattr(planner, hook, getattr(planner, hook))
    return planner


class OnItsOwn(LocalityLoadPlanner):
    """Never calls `super`, and loads through temporary tensors, as DCP's docs show."""

    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        self.state_dict, self.metadata = state_dict, metadata

    def create_local_plan(self):
        return create_default_local_load_plan(self.state_dict, self.metadata)

    def finish_plan(self, new_plan):
        return new_plan

    def resolve_tensor(self, read_item):
        return torch.empty_like(self.state_dict[read_item.dest_index.fqn])

    def commit_tensor(self, read_item, tensor):
        self.state_dict[read_item.dest_index.fqn].copy_(tensor)


class SetsItselfUp(LocalityLoadPlanner):
    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        self.original_state_dict, self.state_dict, self.mappings = state_dict, state_dict, {}
        self.metadata, self.is_coordinator = metadata, is_coordinator


@pytest.fixture(params=[CheckpointReader, dcp.FileSystemReader])
def load(request, tmp_path):
    def load(state, planner):
        dcp.load(state, storage_reader=request.param(tmp_path), planner=planner)
        return state

    return load


@pytest.fixture(params=[(m, h) for m in (subclass_overriding, instance_overriding) for h in HOOKS])
def planner(request):
    make, hook = request.param
    return make(hook)


def test_casts_and_ties_are_checked_whichever_hook_is_overridden(tmp_path, load, planner):
    save({"a": torch.tensor([1e30]), "b": torch.tensor([2.0])}, tmp_path)
    with fails_with(StateMismatchError, "'a' does not survive the cast"):
        load({"a": torch.zeros(1, dtype=torch.half), "b": torch.zeros(1)}, planner)
    with fails_with(StateMismatchError, "'a' and 'b' are one tensor"):
        load(dict.fromkeys("ab", torch.zeros(1)), planner)


def test_casts_and_ties_are_checked_for_a_subclass_that_never_calls_super(tmp_path, load):
    save({"a": torch.tensor([1e30]), "b": torch.tensor([2.0])}, tmp_path)
    with fails_with(StateMismatchError, "'a' does not survive the cast"):
        load({"a": torch.zeros(1, dtype=torch.half), "b": torch.zeros(1)}, OnItsOwn())
    with fails_with(StateMismatchError, "'a' and 'b' are one tensor"):
        load(dict.fromkeys("ab", torch.zeros(1)), OnItsOwn())
    assert load({"a": torch.zeros(1), "b": torch.zeros(1, dtype=torch.half)}, OnItsOwn())["b"] == 2


def test_a_planner_that_sets_itself_up_keeps_no_check_from_its_last_load(tmp_path, load):
    planner, tied = SetsItselfUp(), torch.zeros(1)
    save({"a": torch.tensor([1.0]), "b": torch.tensor([1.0])}, tmp_path)
    load({"a": tied, "b": tied}, planner)
    save({"a": torch.tensor([5.0])}, tmp_path)
    assert load({"a": tied}, planner)["a"] == 5


def test_a_hook_that_resolves_a_tensor_itself_gets_the_target(tmp_path, load):
    class Doubling(LocalityLoadPlanner):
        def commit_tensor(self, read_item, tensor):
            self.resolve_tensor(read_item).mul_(2)

    save({"w": torch.ones(1)}, tmp_path)
    assert load({"w": torch.zeros(1, dtype=torch.half)}, Doubling())["w"] == 2


def own_values_without_super(rank, path):
    saver, loader = (
        type("Finishing", (base,), {"finish_plan": lambda self, plan: plan})()
        for base in (LocalitySavePlanner, LocalityLoadPlanner)
    )
    dcp.save({"own": torch.tensor([rank])}, storage_writer=CheckpointWriter(path), planner=saver)
    dcp.load(state := {"own": torch.tensor([9])}, checkpoint_id=path, planner=loader)
    return state["own"].item()


def test_each_rank_keeps_its_own_value_though_finish_plan_never_calls_super(tmp_path):
    assert run_ranks(2, own_values_without_super, tmp_path) == [0, 1]


def test_holes_are_found_in_a_plan_that_a_subclass_has_made(tmp_path, load):
    dcp.save({"w": torch.ones(4)}, checkpoint_id=tmp_path)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    metadata.state_dict_metadata["w"].size = torch.Size([8])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with fails_with(StateMismatchError, "only part of what this rank needs"):
        load({"w": torch.zeros(8)}, OnItsOwn())


def test_a_tied_target_is_filled_even_if_a_subclass_drops_the_last_key(tmp_path, load):
    class Dropping(LocalityLoadPlanner):
        def finish_plan(self, plan):
            return dcp.LoadPlan(
                [i for i in plan.items if i.dest_index.fqn != "b"], plan.storage_data
            )

    save({"a": torch.tensor([1.0]), "b": torch.tensor([2.0])}, tmp_path)
    assert load(dict.fromkeys("ab", torch.zeros(1)), Dropping())["a"] == 1


def test_a_planner_that_has_checked_a_load_can_be_copied_and_is_freed_at_once(tmp_path, load):
    save({"a": torch.tensor([1.0]), "b": torch.tensor([1.0])}, tmp_path)
    load(dict.fromkeys("ab", torch.zeros(1)), planner := subclass_overriding("finish_plan"))
    assert load({"a": torch.zeros(1), "b": torch.zeros(1)}, copy.deepcopy(planner))["a"] == 1
    gc.disable()
    reference, planner = weakref.ref(planner), None
    is_freed = reference() is None
    gc.enable()
    assert is_freed


def test_the_record_has_what_a_subclass_a_mixin_or_the_instance_defines():
    class Base:
        def hook(self):
            pass

    class Mixin:
        def hook(self):
            pass

    patched = Base()
    patched.hook = print
    changed = [type("Sub", (Base,), {"hook": print})(), type("Mixed", (Base, Mixin), {})(), patched]
    assert all(Overrides(each, Base).any_of("other", "hook") for each in [*changed, Mixin()])
    assert not any(Overrides(each, Base).any_of("other") for each in changed)
    assert not Overrides(type("Plain", (Base,), {})(), Base).any_of("hook")
