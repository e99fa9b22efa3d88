"""Each rank reads its own files, and what several need is read once."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import CheckpointReader, LocalityLoadPlanner, LocalitySavePlanner, StateMismatchError
from tests.layouts import LAYOUTS, CountingSGD, trained_state
from tests.ranks import data_files_opened, foreign, run_ranks
from tests.support import (
    MiB,
    bits,
    blank,
    bytes_read,
    fails_with,
    load,
    loaded,
    our_warnings,
    save,
    stored_size,
    warns,
    weights,
)


def own_files_only(rank, path, layout, optimizer):
    state = trained_state(layout, optimizer=optimizer)
    assert any(key == "step" for key in next(iter(state["optim"]["state"].values())))
    save(state, path / "shared")
    own = path / f"download {rank}"
    own.mkdir()
    for file in (path / "shared" / ".metadata", *(path / "shared").glob(f"__{rank}_*")):
        (own / file.name).write_bytes(file.read_bytes())
    for source, reader, planner in (
        (path / "shared", CheckpointReader, LocalityLoadPlanner),
        (own, functools.partial(CheckpointReader, locality="off"), dcp.DefaultLoadPlanner),
        (own, dcp.FileSystemReader, LocalityLoadPlanner),
    ):
        target = trained_state(layout, optimizer=optimizer, seed=1)
        with data_files_opened() as opened:
            dcp.load(target, storage_reader=reader(source), planner=planner())
        assert opened == {f"__{rank}_0.distcp"}
        assert bits(target) == bits(state)


@pytest.mark.parametrize(
    ("layout", "world_size", "optimizer"),
    [
        ("fsdp1", 2, torch.optim.AdamW),
        ("fsdp2", 2, torch.optim.AdamW),
        pytest.param("fsdp1", 4, torch.optim.AdamW, marks=pytest.mark.slow),
        pytest.param("fsdp2", 4, torch.optim.AdamW, marks=pytest.mark.slow),
        ("fsdp1", 2, CountingSGD),
    ],
)
def test_under_fsdp_a_rank_needs_only_its_own_file(tmp_path, layout, world_size, optimizer):
    run_ranks(world_size, own_files_only, tmp_path, layout, optimizer)


def same_topology(rank, root, layout):
    state, target = (trained_state(layout, width=384, seed=seed) for seed in (0, 1))
    dcp.save(state, checkpoint_id=root / "stock")
    save(state, root / "ours")
    with data_files_opened() as opened, bytes_read() as counts:
        report = load(target, root / "ours", locality="require")
    assert not foreign(opened, rank)
    assert bits(target) == bits(state)
    assert (report.own_bytes, report.foreign_bytes) == (sum(counts), 0)
    return sum(counts)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_local_balanced_and_stored_about_once(tmp_path, layout):
    read = run_ranks(4, same_topology, tmp_path, layout)
    one_copy = stored_size(tmp_path / "stock")
    written = [sum(f.stat().st_size for f in tmp_path.glob(f"ours/__{r}_*")) for r in range(4)]
    print(f"{layout}: {sum(written) / one_copy=:.3f} {4 * max(written) / sum(written)=:.3f}")
    assert stored_size(tmp_path / "ours") <= 1.05 * one_copy + 4 * MiB
    assert max(written) <= 1.2 * sum(written) / 4
    assert sum(read) <= sum(written)


def large_state(dim, seed=0):
    """Tensors of several blocks, sharded along `dim`, and one that is replicated."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    sharded = {
        str(n): distribute_tensor(
            weights(3001, 1000, seed=seed + n), mesh, [Shard(dim)], src_data_rank=None
        )
        for n in range(2)
    }
    return sharded | {"replicated": weights(1000, 1000, seed=seed)}


def save_large(rank, root):
    save(large_state(0), root / "plain")
    save(large_state(0), root / "zstd", compression="zstd")
    dcp.save(large_state(0), checkpoint_id=root / "stock")


def load_large(rank, root, dim):
    read = {}
    for name in ("plain", "zstd", "stock"):
        target = large_state(dim, seed=5)
        with bytes_read() as counts:
            dcp.load(target, storage_reader=CheckpointReader(root / name, memory_limit=32 * MiB))
        assert bits(target) == bits(large_state(dim))
        read[name] = sum(counts)
    return read


@pytest.mark.slow
@pytest.mark.parametrize(
    ("savers", "loaders", "dim"), [(4, 4, 0), (1, 4, 0), (4, 2, 0), (4, 3, 0), (4, 4, 1)]
)
def test_storage_is_read_about_once_on_any_topology(tmp_path, savers, loaders, dim):
    run_ranks(savers, save_large, tmp_path)
    by_rank = run_ranks(loaders, load_large, tmp_path, dim)
    for name in ("plain", "zstd", "stock"):
        ratio = sum(read[name] for read in by_rank) / stored_size(tmp_path / name)
        print(f"{savers} to {loaders}, dim {dim}, {name}: {ratio:.4f}")
        assert 0.99 < ratio <= 1.1


def replica_modes(rank, root):
    os.environ["GROUP_RANK"] = str(rank // 2)
    state = {"huge": weights(3, 1000, 1000), "rest": weights(400, 1000)}
    received = {}
    for replicas in ("once", "node", "rank"):
        written = save(state, root / replicas, replicas=replicas).stored_bytes
        target = blank(state)
        with data_files_opened() as opened:
            received[replicas] = load(target, root / replicas).peer_bytes
        assert bits(target) == bits(state)
        assert not foreign(opened, rank)
        share = {"once": 1 / 4, "node": 1 / 2, "rank": 1}[replicas]
        assert written == pytest.approx(13.6e6 * share, rel=0.1)
        assert received[replicas] == pytest.approx(13.6e6 - written, abs=1e4)
        by_stock = blank(state)
        dcp.load(by_stock, checkpoint_id=root / replicas)
        assert bits(by_stock) == bits(state)


@pytest.mark.slow
def test_replicas_trade_storage_for_traffic_and_stay_balanced(tmp_path):
    run_ranks(4, replica_modes, tmp_path)


def many_scalars(rank, path):
    save({f"optim.state.layer{n}.step": torch.tensor(1.0) for n in range(500)}, path)


def test_copies_cost_little_metadata(tmp_path):
    for ranks in (2, 4):
        run_ranks(ranks, many_scalars, tmp_path / str(ranks))
    two, four = ((tmp_path / ranks / ".metadata").stat().st_size for ranks in "24")
    assert (four - two) / (2 * 500) < 3  # bytes for each further copy; an entry takes 100


def per_rank_state(rank):
    return {
        "rng": torch.Generator().manual_seed(rank).get_state(),
        "large": weights(MiB, seed=rank),
        "position": 100 + rank,
        "same": weights(3),
    }


def ragged_state(rank):
    return {"shape": weights(*[2] * rank, seed=rank), "kind": weights(2) if rank else None}


def per_rank_values(rank, root):
    state = per_rank_state(rank) | ragged_state(rank)
    save(state, root / "ours")
    dcp.save(state, checkpoint_id=root / "stock", planner=LocalitySavePlanner())
    for path in (root / "ours", root / "stock"):
        with our_warnings() as messages:
            assert loaded(state, path) == bits(state)
            by_planner, by_reader = blank(state), blank(per_rank_state(rank))
            dcp.load(by_planner, checkpoint_id=path, planner=LocalityLoadPlanner())
            dcp.load(by_reader, storage_reader=CheckpointReader(path))
        assert bits(by_planner) == bits(state)
        assert bits(by_reader) == bits(per_rank_state(rank))
        assert not messages
    with fails_with(StateMismatchError, r"Rank 1 .* '(shape|kind)'.* shape \[2\]"):
        load(ragged_state(0), root / "ours")


def per_rank_values_elsewhere(rank, path):
    with our_warnings() as messages:
        assert loaded(per_rank_state(0), path) == bits(per_rank_state(rank % 3))
    mesh = init_device_mesh("cpu", (4,))
    target = {"large": distribute_tensor(torch.zeros(MiB), mesh, [Shard(0)])}
    load(target, path)
    assert torch.equal(target["large"].full_tensor(), per_rank_state(0)["large"])
    return [message for message in messages if "per rank" in message]


@pytest.mark.filterwarnings("ignore:.*no place for 4 of the saved keys.*'large'")
def test_values_that_differ_between_ranks_are_never_blended(tmp_path):
    run_ranks(3, per_rank_values, tmp_path)
    with warns("no place for 5 of the saved keys", "'large' were saved per rank"):
        messages = run_ranks(4, per_rank_values_elsewhere, tmp_path / "ours")
    assert [len(of_rank) for of_rank in messages] == [1, 0, 0, 0]
    with our_warnings() as messages:
        assert loaded(per_rank_state(0), tmp_path / "ours") == bits(per_rank_state(0))
    [message] = [message for message in messages if "per rank" in message]
    assert "'rng'" in message
    assert "'same'" not in message


def to_hugging_face(rank, path):
    writer = dcp.HuggingFaceStorageWriter(str(path), save_distributed=True)
    dcp.save(
        {"a": weights(3), "b": weights(4)}, storage_writer=writer, planner=LocalitySavePlanner()
    )


def test_copies_do_not_leak_into_hugging_face_files(tmp_path):
    run_ranks(2, to_hugging_face, tmp_path)
    assert sorted(k for file in tmp_path.rglob("*.safetensors") for k in load_file(file)) == [
        "a",
        "b",
    ]


def into_other_layouts(rank, root, saved):
    state = trained_state(saved)
    save(state, root / "ours", compression="zstd")
    dcp.save(state, checkpoint_id=root / "stock")
    for layout in LAYOUTS:
        by_us, by_stock = trained_state(layout, seed=1), trained_state(layout, seed=1)
        load(by_us, root / "ours")
        dcp.load(by_stock, checkpoint_id=root / "stock")
        assert bits(by_us) == bits(by_stock), layout


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["fsdp1", "fsdp2+tp"])
def test_a_trained_state_reshards_into_every_layout(tmp_path, saved):
    run_ranks(4, into_other_layouts, tmp_path, saved)
