import collections
import random

import pytest

from dcp_ext import CheckpointError
from tests.campaigns import damage, kills
from tests.campaigns.parsers import PARSERS


def test_random_damage_never_loads_wrong_values(tmp_path):
    outcomes = damage.run(tmp_path, 200)
    assert all(outcomes[kind, "CorruptCheckpointError"] > 20 for kind in ("flip", "cut", "splice"))


def test_a_kill_during_an_overwrite_leaves_a_whole_checkpoint(tmp_path):
    assert kills.run(tmp_path, 5).total() == 5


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
