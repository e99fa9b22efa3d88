"""Saves that share a writer, a planner or cached plans, and overlap."""

import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from dcp_ext import CheckpointError, CheckpointWriter, LocalitySavePlanner
from tests.ranks import run_ranks
from tests.support import bits, fails_with, loaded, sample_state


class Pausing(LocalitySavePlanner):
    """Holds its first save between planning and writing."""

    def __init__(self):
        super().__init__()
        self.paused, self.resume = threading.Event(), threading.Event()

    def finish_plan(self, new_plan):
        plan = super().finish_plan(new_plan)
        if not self.paused.is_set():
            self.paused.set()
            self.resume.wait(60)
        return plan


either_shared = pytest.mark.parametrize("shared", ["storage_writer", "planner"])


def arguments_of_two_saves(root, shared):
    first = {"storage_writer": CheckpointWriter(root), "planner": Pausing()}
    second = {"storage_writer": CheckpointWriter(root), "planner": LocalitySavePlanner()}
    second[shared] = first[shared]
    return first | {"checkpoint_id": root / "0"}, second | {"checkpoint_id": root / "1"}


@either_shared
def test_a_save_waits_for_the_async_one_before_it(tmp_path, shared):
    first, second = arguments_of_two_saves(tmp_path, shared)
    earlier = dcp.async_save(sample_state(0), **first)
    first["planner"].paused.wait(60)
    threading.Timer(0.3, first["planner"].resume.set).start()  # time for the second to overtake
    dcp.save(sample_state(1), **second)
    earlier.result()
    for seed in (0, 1):
        assert loaded(sample_state(), tmp_path / str(seed)) == bits(sample_state(seed))


@either_shared
def test_a_save_that_another_thread_overtook_commits_nothing(tmp_path, shared):
    first, second = arguments_of_two_saves(tmp_path, shared)
    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(dcp.save, sample_state(0), **first)
        first["planner"].paused.wait(60)
        dcp.save(sample_state(1), **second)
        first["planner"].resume.set()
        with fails_with(CheckpointError, "Another thread began a save"):
            earlier.result()
    assert not (tmp_path / "0/.metadata").exists()
    assert loaded(sample_state(), tmp_path / "1") == bits(sample_state(1))


class Interposing(CheckpointWriter):
    """Runs a whole other save, on another thread, just before one of its own hooks."""

    def __init__(self, path, hook, other_save):
        super().__init__(path)
        own = getattr(self, hook)

        def after_the_other(*arguments):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(other_save).result()
            return own(*arguments)

        setattr(self, hook, after_the_other)


def save_with_cache(state, writer, group=None):
    planner = LocalitySavePlanner(enable_plan_caching=True)
    metadata = dcp.save(state, storage_writer=writer, planner=planner, process_group=group)
    assert {key.partition(".")[0] for key in metadata.state_dict_metadata} == state.keys()


def overlap_cached_saves(rank, root, hook):
    def part_of(seed, keys):
        return {key: sample_state(seed)[key] for key in keys}

    group = dist.new_group() if dist.is_initialized() else None
    kinds, saved = [["model"], ["model", "step", "config"]], []

    def one_more(keys):
        saved.append(keys)
        return part_of(len(saved), keys), root / str(len(saved))

    for outer, inner, later in itertools.product(kinds, repeat=3):
        state, path = one_more(inner)
        other = functools.partial(save_with_cache, state, CheckpointWriter(path), group)
        state, path = one_more(outer)
        save_with_cache(state, Interposing(path, hook, other))
        state, path = one_more(later)
        save_with_cache(state, CheckpointWriter(path))
    for seed, keys in enumerate(saved, 1):
        assert loaded(part_of(0, keys), root / str(seed)) == bits(part_of(seed, keys))


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["prepare_local_plan", "prepare_global_plan", "write_data"])
def test_overlapping_saves_with_cached_plans_hold_all_of_their_keys(tmp_path, hook):
    overlap_cached_saves(0, tmp_path, hook)


@pytest.mark.slow
def test_overlapping_saves_with_cached_plans_on_two_ranks(tmp_path):
    run_ranks(2, overlap_cached_saves, tmp_path, "prepare_local_plan")
