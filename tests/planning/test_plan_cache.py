"""The plan cache, with a list of caches in place of ranks."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext import CheckpointError
from dcp_ext.planning.plans import CachedPlanning, LocalityPlan, PlanCache
from dcp_ext.planning.replicas import RankStateInfo

STATES = [
    {"model": torch.ones(2)},
    {"model": torch.ones(2, dtype=torch.bfloat16)},
    {"model": torch.ones(2), "optim": torch.ones(3)},
]


def items_of(state):
    return create_default_local_save_plan(state, True).items


class Save:
    """Each call of `next(steps)` is one of DCP's steps, on all ranks."""

    def __init__(self, caches, states, fingerprints=None):
        self.states, self.was_planned = states, False
        self.steps = self._steps([CachedPlanning(cache) for cache in caches], fingerprints)

    def run(self):
        list(self.steps)
        return self

    def _steps(self, ranks, fingerprints):
        infos = [
            RankStateInfo(fingerprints={"model": each}) for each in fingerprints or [0] * len(ranks)
        ]
        local = zip(ranks, self.states, infos, strict=True)
        plans = [(rank, LocalityPlan(items_of(state), state_info=f)) for rank, state, f in local]
        self.sent = [rank.shorten(plan, set()) or plan for rank, plan in plans]
        yield
        plans, self.metadata = ranks[0].global_plan(self.sent, None, self._create)
        yield
        finished = [rank.restore(plan) for rank, plan in zip(ranks, plans, strict=True)]
        assert [plan.items for plan in finished] == list(map(items_of, self.states))
        assert self.metadata.planner_data == [plan.items for plan in finished]

    def _create(self, plans):
        self.was_planned = True
        final = [dataclasses.replace(plan, rank=rank) for rank, plan in enumerate(plans)]
        return final, Metadata({}, planner_data=[plan.items for plan in plans])


@pytest.fixture
def caches():
    caches = [PlanCache(), PlanCache()]
    Save(caches, [STATES[0]] * 2).run()
    return caches


def test_an_unchanged_state_is_neither_sent_nor_planned_again(caches):
    save = Save(caches, [STATES[0]] * 2).run()
    assert ([plan.items for plan in save.sent], save.was_planned) == ([[], []], False)


@pytest.mark.parametrize("changed", STATES[1:])
def test_only_a_rank_whose_keys_or_dtypes_have_changed_sends_its_plan(caches, changed):
    save = Save(caches, [STATES[0], changed]).run()
    assert ([plan.items for plan in save.sent], save.was_planned) == ([[], items_of(changed)], True)


def test_values_that_begin_to_differ_between_ranks_are_planned_again(caches):
    assert Save(caches, [STATES[0]] * 2, fingerprints=[1, 2]).run().was_planned
    assert not Save(caches, [STATES[0]] * 2, fingerprints=[3, 4]).run().was_planned


def test_each_save_gets_metadata_of_its_own(caches):
    Save(caches, [STATES[0]] * 2).run().metadata.storage_data = "completed by the writer"
    assert Save(caches, [STATES[0]] * 2).run().metadata.storage_data is None


def test_a_plan_of_another_group_is_refused_and_the_next_save_works(caches):
    with pytest.raises(CheckpointError, match="another process group"):
        Save(caches[:1], STATES[:1]).run()
    assert Save(caches[:1], STATES[:1]).run().was_planned


def test_a_rank_keeps_its_own_plan_in_a_group_where_it_has_another_place():
    caches, states = [PlanCache() for _ in range(4)], [*STATES, STATES[0]]
    for group in ((0, 1, 2), (0, 2, 3), (0, 3, 2), (0, 1, 2)):
        own = [states[rank] for rank in group]
        save = Save([caches[rank] for rank in group], own).run()
        assert save.metadata.planner_data == list(map(items_of, own))


@given(
    st.lists(st.tuples(st.sampled_from(STATES), st.sampled_from(STATES)), min_size=1, max_size=4),
    st.lists(st.integers(0, 3), max_size=12),
)
def test_saves_that_overlap_or_stop_halfway_each_get_their_own_plan(states, turns):
    caches = [PlanCache(), PlanCache()]
    saves = [Save(caches, each) for each in states]
    for turn in turns:
        next(saves[turn % len(saves)].steps, None)
    assert Save(caches, states[0]).run().metadata.planner_data == list(map(items_of, states[0]))
