"""Checkpoints whose ranks see different directories, and the second tier."""

import os
import shutil

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import (
    CheckpointNotFoundError,
    CheckpointReader,
    CheckpointWriter,
    CorruptCheckpointError,
    LocalityError,
    StateMismatchError,
    StorageError,
)
from tests.ranks import run_ranks
from tests.support import MiB, bits, data_files, fails_with, flip_bit, load, loaded, save, weights


def whole_state(seed):
    return {
        "sharded": weights(2001, 1000, seed=seed),
        "replicated": weights(MiB, seed=seed),
        "step": seed,
    }


def state_of(seed):
    state, mesh = whole_state(seed), init_device_mesh("cpu", (dist.get_world_size(),))
    return state | {
        "sharded": distribute_tensor(state["sharded"], mesh, [Shard(0)], src_data_rank=None)
    }


def save_on(rank, root, disks, seed=0, mirror=None):
    save(state_of(seed), root / disks[rank], mirror=mirror)


def load_on(rank, root, disks, seed=0, fallback=None):
    target = state_of(9)
    report = load(target, root / disks[rank], fallback=fallback)
    assert bits(target) == bits(state_of(seed))
    return report


def load_fails_on(rank, root, disks, kind, match, options, planner=None):
    with fails_with(kind, match):
        reader = CheckpointReader(root / disks[rank], **options)
        dcp.load(state_of(9), storage_reader=reader, planner=planner)


@pytest.fixture(scope="module")
def saved_once(tmp_path_factory):
    root = tmp_path_factory.mktemp("disks")
    run_ranks(4, save_on, root, "AABB", 0, root / "mirror")
    return root


@pytest.fixture
def root(saved_once, tmp_path):
    return shutil.copytree(saved_once, tmp_path / "disks")


def test_each_directory_holds_its_ranks_files_and_the_metadata(root):
    assert sorted(os.listdir(root / "A")) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert sorted(os.listdir(root / "B")) == [".metadata", "__2_0.distcp", "__3_0.distcp"]
    assert (root / "A/.metadata").read_bytes() == (root / "B/.metadata").read_bytes()
    assert [report.foreign_bytes for report in run_ranks(4, load_on, root, "AABB")] == [0] * 4


@pytest.mark.slow
@pytest.mark.parametrize("disks", ["BBAA", "ABBB", "AB", "BAB", "AABBC", "CAB"])
def test_nodes_come_back_in_any_order_and_number(root, disks):
    reports = run_ranks(len(disks), load_on, root, disks)
    read = sum(report.own_bytes + report.foreign_bytes for report in reports)
    assert read < 1.1 * sum(file.stat().st_size for file in data_files(root / "mirror"))
    assert not (root / "C").exists()


@pytest.mark.parametrize(
    ("disks", "kind", "match", "options"),
    [
        ("ABC", CheckpointNotFoundError, "LocalityLoadPlanner.*fallback", {}),
        ("AA", CorruptCheckpointError, "no rank can see '__2_0.distcp', '__3_0.distcp'", {}),
        ("BA", LocalityError, "locality='off'", {"locality": "off"}),
        ("BBAA", LocalityError, "locality='require'", {"locality": "require"}),
    ],
)
def test_what_cannot_load_says_why(root, disks, kind, match, options):
    run_ranks(len(disks), load_fails_on, root, disks, kind, match, options)


def test_unrelated_saves_are_listed(root):
    run_ranks(4, save_on, root, "CCDD", 1)
    run_ranks(2, load_fails_on, root, "AD", CorruptCheckpointError, "unrelated.*/A'.*/D'", {})


def test_an_overwrite_cleans_every_directory(root):
    run_ranks(2, save_on, root, "BA", 1)
    assert [name[:4] for disk in "BA" for name in sorted(os.listdir(root / disk))] == [
        *(".met", "__0_", ".met", "__1_")
    ]
    run_ranks(2, load_on, root, "BA", 1)


def test_an_overwrite_on_a_new_node_reuses_no_file_name(root):
    run_ranks(2, save_on, root, "CA", 1)
    run_ranks(2, load_on, root, "AC", 1)


def second_commit_fails(rank, root):
    if rank >= 2:
        os.replace = lambda *_: os.close(-1)
    with fails_with(StorageError, "some nodes' directories only"):
        save(state_of(1) | {"new key": 1}, root / "AABB"[rank])


def load_new_key(rank, root, disks):
    target = state_of(9) | {"new key": None}
    load(target, root / disks[rank])
    assert bits(target) == bits(state_of(1) | {"new key": 1})
    with fails_with(StateMismatchError, "'typo'"):
        load({"typo": None}, root / disks[rank])


@pytest.mark.slow
@pytest.mark.parametrize("disks", ["AABB", "BBAA"])
def test_a_crash_between_two_nodes_commits_leaves_a_whole_save(root, disks):
    run_ranks(4, second_commit_fails, root)
    assert (root / "A/.metadata").read_bytes() != (root / "B/.metadata").read_bytes()
    run_ranks(4, load_new_key, root, disks)


def without_collectives(rank, root):
    dcp.save(state_of(0), storage_writer=CheckpointWriter(root / "AB"[rank]), use_collectives=False)
    load_on(rank, root, "AB")
    load_fails_on(rank, root, "BA", CheckpointNotFoundError, "their own part", {})


def test_a_save_without_collectives_loads_where_it_was_saved(tmp_path):
    run_ranks(2, without_collectives, tmp_path)


def test_the_mirror_is_an_ordinary_checkpoint(root):
    target = whole_state(9)
    dcp.load(target, checkpoint_id=root / "mirror")
    assert bits(target) == bits(whole_state(0))


def test_a_replaced_node_fetches_just_its_share(root):
    shutil.rmtree(root / "B")
    reports = run_ranks(4, load_on, root, "AABB", 0, root / "mirror")
    shares = [0, 0, *(file.stat().st_size for file in data_files(root / "mirror")[2:])]
    assert [report.fallback_bytes for report in reports] == pytest.approx(shares, abs=3000)


def test_only_damage_comes_from_the_fallback(root):
    flip_bit(root / "A/__1_0.distcp", MiB // 2)
    flip_bit(root / "B/.metadata", 50)
    reports = run_ranks(4, load_on, root, "AABB", 0, root / "mirror")
    assert [0 < report.fallback_bytes <= MiB for report in reports] == [False, True, False, False]


def test_a_stale_fallback_is_never_mixed_in(root):
    run_ranks(4, save_on, root, "AABB", 1)
    run_ranks(3, load_on, root, "ABC", 1, root / "mirror")
    options = {"fallback": root / "mirror"}
    run_ranks(2, load_fails_on, root, "AC", CorruptCheckpointError, "missing", options)


def mirror_fails(rank, root):
    with fails_with(StorageError, "commit at .* stands, but the mirror"):
        save_on(
            rank, root, "AB", 1, root / ("mirror" if rank == 0 else "A/.metadata/not a directory")
        )
    load_on(rank, root, "AB", 1)
    with fails_with(StorageError, "stands.*all ranks must share one mirror"):
        save_on(rank, root, "AB", 1, root / ("mirror" if rank == 0 else "unmounted"))


def test_a_failed_mirror_keeps_its_old_checkpoint_and_the_local_commit_stands(root):
    run_ranks(2, mirror_fails, root)
    assert loaded(whole_state(9), root / "mirror") == bits(whole_state(0))
