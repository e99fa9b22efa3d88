"""The coordinator of the scale benchmark, whose other ranks are simulated."""

import pickle

import pytest
import torch.distributed.checkpoint as dcp

from benchmarks.scale import Simulation
from benchmarks.simulated_ranks import Model


def simulated(root, ranks, tensors, *, row="dcp_ext", is_exact=False):
    root.mkdir()
    job = Simulation(row, Model(tensors, ranks), root, is_exact=is_exact)
    job.saves()
    job.load(ranks * 4 // 5)
    messages = map(pickle.loads, job.coordinator.scattered)
    return [(each[0] if row == "Checkpointer" else each).storage_data.route for each in messages]


def test_imitated_ranks_lead_to_the_metadata_and_the_routes_of_running_ones(tmp_path):
    outcomes = []
    for is_exact in (False, True):
        routes = simulated(root := tmp_path / str(is_exact), 7, 20, is_exact=is_exact)
        metadata = dcp.FileSystemReader(root / "checkpoint-1").read_metadata()
        transfers = [route.transfers for route in routes]
        outcomes.append((metadata.state_dict_metadata, metadata.storage_data, transfers))
    assert outcomes[0] == outcomes[1]
    assert any(transfers)


@pytest.mark.slow
def test_a_simulated_checkpointer_routes_as_the_four_classes_do(tmp_path):
    def pieces(row):
        routes = simulated(tmp_path / row, 7, 20, row=row)
        return [sum(len(transfer.pieces) for transfer in route.transfers) for route in routes]

    assert pieces("Checkpointer") == pieces("dcp_ext") != [0] * 5


@pytest.mark.slow
def test_routes_do_not_grow_with_the_number_of_like_tensors(tmp_path):
    def pieces(tensors):
        routes = simulated(tmp_path / str(tensors), 20, tensors)
        return sum(len(transfer.pieces) for route in routes for transfer in route.transfers)

    assert 0 < pieces(900) == pieces(90)
