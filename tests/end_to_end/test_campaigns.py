import collections
import random

import pytest

from dcp_ext import CheckpointError
from tests.campaigns import (
    damage,
    deltas,
    histories,
    interleavings,
    interrupts,
    kills,
    peers,
    preemptions,
    serving,
)
from tests.campaigns.parsers import PARSERS


def test_random_damage_never_loads_wrong_values(tmp_path):
    outcomes = damage.run(tmp_path, 200)
    assert all(outcomes[kind, "CorruptCheckpointError"] > 20 for kind in ("flip", "cut", "splice"))


def test_damaged_missing_and_swapped_bases_never_load_wrong_values(tmp_path):
    outcomes = damage.run_on_chains(tmp_path, 200)
    kinds = "flip", "cut", "missing", "swapped"
    assert all(outcomes[kind, "CorruptCheckpointError"] > 5 for kind in kinds)


def test_deltas_and_their_follower_outlast_kills_and_rollbacks(tmp_path):
    counts = deltas.run(tmp_path, 25)
    assert min(counts["listed deltas"], counts["steps yielded"]) > 1


def test_a_server_has_the_trainers_logits_and_fetches_little_more_than_the_deltas(services):
    assert serving.run(services.place("s3"), "experts", 6)["as deltas"] > 0


def test_no_history_of_rollbacks_nodes_and_copies_brings_an_abandoned_step_back(tmp_path):
    counts, failures = histories.run(tmp_path, range(16))
    assert failures == {}
    assert min(counts["restores beside abandoned steps"], counts["steps followed"]) > 10


def test_a_kill_during_an_overwrite_leaves_a_whole_checkpoint(tmp_path):
    assert kills.run(tmp_path, 5).total() == 5


def test_a_preempted_job_saves_where_it_stops_and_ends_with_the_unbroken_weights(tmp_path):
    first, second = preemptions.run(tmp_path, [0, 3])
    assert first < second


def test_two_jobs_with_peer_copies_leave_a_step_that_either_disk_restores(tmp_path):
    assert peers.run(tmp_path, stride=23) > 2


@pytest.mark.parametrize("scene", interleavings.SCENES)
def test_no_interleaving_of_two_savers_and_a_loader_loses_a_checkpoint(tmp_path, scene):
    passed, failures = interleavings.explore(tmp_path, range(50), scene)
    assert failures == {}
    assert sum(passed.values()) > 40


@pytest.mark.filterwarnings("ignore::dcp_ext.CheckpointWarning")
def test_interrupts_leave_nothing_running_and_lose_no_step(tmp_path):
    assert interrupts.run_alone(tmp_path, 100).total() == 100


@pytest.mark.filterwarnings("ignore::dcp_ext.CheckpointWarning")
def test_interrupts_on_two_ranks_hang_neither(tmp_path):
    outcomes, _ = interrupts.run_on_two_ranks(tmp_path, 12)
    assert outcomes.total() == 12


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_raises_only_our_errors(name):
    (parse, samples), rng, outcomes = PARSERS[name], random.Random(0), collections.Counter()
    samples = list(samples())
    for sample in samples:
        parse(sample)
    for _ in range(1500):
        try:
            parse(damage.mutated(rng, rng.choice(samples), samples)[1])
            outcomes["parsed"] += 1
        except CheckpointError:
            outcomes["refused"] += 1
    assert min(outcomes["parsed"], outcomes["refused"]) > 20
