"""How much of the machine a rank takes for its own."""

import pytest

from dcp_ext.engine.resources import Budget, _cgroup_cores
from tests.support import MiB


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_cgroups_quota_counts_as_its_cores(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    assert _cgroup_cores(tmp_path) == cores


@pytest.mark.parametrize("threads", [1, 2, 14, 32])
@pytest.mark.parametrize("is_delta", [False, True])
def test_the_default_limit_has_room_for_large_tasks_on_every_thread(threads, is_delta):
    budget = Budget.for_threads(None, threads, is_delta=is_delta)
    assert (budget.threads, budget.task_size) == (threads, 16 * MiB)
    assert budget.in_flight >= 2 * threads * budget.task_size


@pytest.mark.parametrize("limit", [16, 50, 128, 256, 1000])
@pytest.mark.parametrize("threads", [1, 3, 16, 500])
def test_a_given_limit_holds_the_scratch_and_the_data_on_its_way(limit, threads):
    budget = Budget.for_threads(limit * MiB, threads)
    scratch = budget.threads * (2 * budget.task_size + budget.largest_block)
    assert scratch + budget.in_flight <= limit * MiB
    assert 1 <= budget.threads <= threads


def test_a_small_state_is_cut_so_that_all_threads_get_a_share():
    budget = Budget.for_threads(None, 8)
    sizes = [budget.for_size(size * MiB).task_size // MiB for size in (1, 128, 256, 10_000)]
    assert sizes == [4, 4, 8, 16]
