"""Large values go past the Store."""

import pytest

from benchmarks.store_traffic import commit_traffic
from dcp_ext import Checkpointer
from dcp_ext.distributed import gloo
from dcp_ext.distributed.store import NotConnectedError
from tests.ranks import run_ranks
from tests.runs import own_state
from tests.support import MiB, bits, our_warnings


def test_the_store_serves_small_metadata_and_none_of_large(monkeypatch):
    monkeypatch.setattr(gloo, "MOST_SERVED_BY_STORE", 8 * MiB)
    small, large = (commit_traffic(48, size).size for size in (MiB, 1000 * MiB))
    assert (small // MiB, large // MiB) == (6, 0)


def down_a_tree(rank, root, can_connect):
    def refuse(connection, channel, name, *arguments):
        if name in ("prepare", "metadata"):
            raise NotConnectedError("there is no network")
        return real_open(connection, channel, name, *arguments)

    gloo.MOST_SERVED_BY_STORE, real_open = 0, gloo.Connection.open
    gloo.Connection.open = real_open if can_connect else refuse
    with our_warnings() as messages:
        with Checkpointer(root / str(rank), replicas="rank") as run:
            run.save(1, own_state(rank, 1))
            assert run.restore(state := own_state(rank, 0)) == 1
            assert bits(state) == bits(own_state(rank, 1))
            run.save(2, {"n": 2})
        # All nodes but one are new, so they also get the metadata of a load that way.
        with Checkpointer(root / ("0" if rank == 0 else f"new {rank}")) as run:
            assert run.restore(state := {"n": 0}, rng=False) == state["n"] == 2
    metadata = (root / str(rank) / "checkpoint-1/.metadata").read_bytes()
    return metadata, sum("Store has to serve" in each for each in messages)


@pytest.mark.parametrize("can_connect", [True, False])
def test_every_node_gets_the_metadata_down_a_tree_or_else_from_the_store(tmp_path, can_connect):
    metadata, warnings = zip(*run_ranks(4, down_a_tree, tmp_path, can_connect), strict=True)
    assert len(set(metadata)) == 1
    assert warnings == (0 if can_connect else 3, 0, 0, 0)
