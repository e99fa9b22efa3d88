"""Saves that share a writer or a planner, and overlap."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed.checkpoint as dcp

from dcp_ext import CheckpointError, CheckpointWriter, LocalitySavePlanner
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
