"""`CheckpointWriter(base=)`, and loads of what it writes."""

import shutil
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard

from dcp_ext import (
    Checkpointer,
    CheckpointError,
    CheckpointWriter,
    CorruptCheckpointError,
    LocalitySavePlanner,
    UnsupportedFormatError,
    extension_registry,
    open_checkpoint,
)
from dcp_ext.engine.data_file import DeltaFile
from tests.deltas import drifting, policy, save_chain
from tests.ranks import data_files_opened, foreign, run_ranks
from tests.support import (
    MiB,
    bits,
    blank,
    data_files,
    fails_with,
    flip_bit,
    load,
    loaded,
    save,
    stored_size,
    weights,
)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_each_delta_of_a_chain_is_small_and_loads(tmp_path, compression, is_remote):
    root = f"memory://{uuid.uuid4().hex}" if is_remote else tmp_path
    full, *deltas = save_chain(root, 4, compression=compression, memory_limit=16 * MiB)
    assert [each.base for each in (full, *deltas)] == [None, "0", "1", "2"]
    assert all(each.stored_bytes < full.raw_bytes / 50 for each in deltas)
    for step in range(4):
        assert loaded(policy(0), f"{root}/{step}", memory_limit=16 * MiB) == bits(policy(step))


def test_new_keys_other_forms_and_any_dtype_come_back(tmp_path):
    def state(step):
        return {
            "large": drifting(step, 2000, 1000),
            "strided": drifting(step, 300, 200).t(),
            "fp8": drifting(step, 5000, dtype=torch.float8_e4m3fn),
            "complex": torch.view_as_complex(drifting(step, 999, 2, dtype=torch.float32)),
            "bool": drifting(step, 3000).view(torch.int16) % 2 == 0,
            "nan": torch.tensor([float("nan"), -0.0 if step else 0.0] * 400, dtype=torch.float64),
            "empty": torch.zeros(0, 3),
            "grows": weights(10 + step),
            "recast": weights(50).to([torch.float16, torch.bfloat16][step]),
            "long value": bytes([step]) * (2 * MiB),
            f"new {step}": weights(7),
        }

    save(state(0), tmp_path / "a")
    assert save(state(1), tmp_path / "b", base=tmp_path / "a").stored_bytes < 100_000
    assert loaded(state(1), tmp_path / "b") == bits(state(1))
    assert bits(open_checkpoint(tmp_path / "b").lazy("large")[700:705, 3:9]) == bits(
        state(1)["large"][700:705, 3:9]
    )


def test_an_unchanged_state_takes_almost_nothing_and_an_unrelated_one_no_more_than_alone(tmp_path):
    first, other = ({"w": weights(2000, 1000, dtype=torch.bfloat16, seed=n)} for n in (0, 1))
    save(first, tmp_path / "a")
    assert save(first, tmp_path / "same", base=tmp_path / "a").stored_bytes < 400
    save(other, tmp_path / "other", base=tmp_path / "a")
    save(other, tmp_path / "alone", compression="zstd")
    assert stored_size(tmp_path / "other") < 1.001 * stored_size(tmp_path / "alone")
    assert loaded(other, tmp_path / "other") == bits(other)


def test_a_block_is_stored_whole_before_its_stack_outgrows_twice_its_size(tmp_path):
    words, sizes = torch.randint(1 << 30, (100_000,), dtype=torch.int32), []
    for step in range(12):
        words[step % 3 :: 3] = torch.randint(1 << 30, (len(words[step % 3 :: 3]),))
        save({"w": words}, tmp_path / str(step), base=tmp_path / str(step - 1) if step else None)
        sizes.append(load(state := blank({"w": words}), tmp_path / str(step)).needed_bytes)
        assert state["w"].equal(words)
    assert 1.5 * words.nbytes < max(sizes) < 2.01 * words.nbytes


def test_a_save_from_memory_keeps_its_stacks_as_small_without_walking_them(tmp_path, monkeypatch):
    words, sizes = torch.randint(1 << 30, (100_000,), dtype=torch.int32), []
    state, walks, stacked = {"w": words, "frozen": weights(MiB)}, [], DeltaFile._stacked
    with Checkpointer(tmp_path, max_deltas=99) as checkpoints:
        for step in range(12):
            words[step % 3 :: 3] = torch.randint(1 << 30, (len(words[step % 3 :: 3]),))
            with monkeypatch.context() as patch:
                patch.setattr(DeltaFile, "_stacked", lambda *a: walks.append(1) or stacked(*a))
                checkpoints.save(step, state)
            checkpoints.restore(target := blank(state), rng=False)
            assert bits(target) == bits(state)
            sizes.append(checkpoints.report.stored_bytes - state["frozen"].nbytes)
    assert 1.5 * words.nbytes < max(sizes) < 2.01 * words.nbytes
    assert not walks


@pytest.mark.parametrize("limits", [(16 * MiB, None), (None, 16 * MiB)])
def test_a_delta_is_cut_as_its_base_is_whatever_blocks_it_would_choose(tmp_path, limits):
    first, second = ({"w": drifting(step, 4096, 1024)} for step in (0, 1))
    save(first, tmp_path / "0", memory_limit=limits[0])
    report = save(second, tmp_path / "1", base=tmp_path / "0", memory_limit=limits[1])
    assert report.stored_bytes < second["w"].nbytes / 50
    assert loaded(second, tmp_path / "1") == bits(second)


def test_threads_that_share_an_open_delta_each_get_their_values(tmp_path):
    states = [{str(n): drifting(step, 99, 99, seed=n) for n in range(60)} for step in range(3)]
    for step, state in enumerate(states):
        save(state, tmp_path / str(step), base=tmp_path / str(step - 1) if step else None)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(5):
            opened = open_checkpoint(tmp_path / "2")
            with ThreadPoolExecutor(8) as pool:
                values = dict(zip(state, pool.map(opened.__getitem__, state), strict=True))
            assert bits(values) == bits(state)
    finally:
        sys.setswitchinterval(interval)


def test_stock_refuses_a_delta_and_reads_a_save_with_nothing_in_common(tmp_path):
    save_chain(tmp_path, 2)
    with fails_with(ValueError, "dcp_ext.blocks"):
        dcp.load(policy(0), checkpoint_id=tmp_path / "1")
    with fails_with(UnsupportedFormatError, "dcp-ext convert"):
        dcp.load(
            policy(0), storage_reader=dcp.FileSystemReader(tmp_path / "1", extension_registry())
        )
    assert save({"other": weights(9)}, tmp_path / "2", base=tmp_path / "1").base is None
    dcp.load(state := {"other": torch.zeros(9)}, checkpoint_id=tmp_path / "2")
    assert state["other"].equal(weights(9))


def test_a_chain_can_be_moved_and_its_folders_renamed_or_linked(tmp_path):
    save_chain(tmp_path / "old", 3)
    root = (tmp_path / "old").rename(tmp_path / "new")
    (root / "0").rename(root / "first")
    save(policy(50), root / "0")
    (tmp_path / "latest").symlink_to(root / "2")
    for path in (root / "2", tmp_path / "latest"):
        assert loaded(policy(0), path) == bits(policy(2))


@pytest.mark.parametrize("harm", ["missing", "replaced", "damaged"])
@pytest.mark.parametrize("base", ["0", "1"])
def test_a_base_that_is_not_sound_is_named(tmp_path, harm, base):
    save_chain(tmp_path, 3)
    if harm == "damaged":
        flip_bit(data_files(tmp_path / base)[0], 5000)
    else:
        shutil.rmtree(tmp_path / base)
    if harm == "replaced":
        save(policy(7), tmp_path / base)
    with fails_with(CorruptCheckpointError, f"needs its base '{base}'"):
        load(policy(0), tmp_path / "2")
    with fails_with(CheckpointError, f"The base cannot be read.*/{base}/"):
        save(policy(3), tmp_path / "3", base=tmp_path / "2")
    assert not (tmp_path / "3" / ".metadata").exists()


def test_a_base_that_cannot_serve_is_refused(tmp_path):
    save_chain(tmp_path, 2)
    dcp.save(policy(0), checkpoint_id=tmp_path / "stock")
    for base in (tmp_path / "a" / "b", tmp_path / "new", "memory://0"):
        with pytest.raises(ValueError, match="another folder beside"):
            CheckpointWriter(tmp_path / "new", base=base)
    with pytest.raises(ValueError, match="_extensions"):
        CheckpointWriter(tmp_path / "new", base=tmp_path / "0", _extensions=[ZStandard()])
    for base, problem in (("stock", "dcp-ext convert"), ("typo", "no checkpoint at")):
        with fails_with(CheckpointError, problem):
            save(policy(2), tmp_path / "new", base=tmp_path / base)
    with fails_with(ValueError, "one that it needs"):
        save(policy(2), tmp_path / "0", base=tmp_path / "1")
    assert loaded(policy(0), tmp_path / "1") == bits(policy(1))


def test_a_mirror_gets_a_delta_only_beside_its_base_and_mends_the_base_as_a_fallback(tmp_path):
    root, mirror = tmp_path / "root", tmp_path / "mirror"
    save(policy(0), root / "0", mirror=mirror / "0")
    with fails_with(CheckpointError, "not beside the mirror"):
        save(policy(1), root / "1", base=root / "0", mirror=tmp_path / "elsewhere" / "1")
    for holder in (root, mirror):
        with fails_with(ValueError, "is the base"):
            save(policy(1), root / "1", base=root / "0", mirror=holder / "0")
    save(policy(1), root / "1", base=root / "0", mirror=mirror / "1")
    flip_bit(data_files(root / "0")[0], 5000)
    assert loaded(policy(0), root / "1", fallback=mirror / "1") == bits(policy(1))
    shutil.rmtree(root)
    assert loaded(policy(0), root / "1", fallback=mirror / "1") == bits(policy(1))


def save_and_load_own(rank, root, dim):
    save_chain(root, 3, dim)
    with data_files_opened() as opened:
        assert loaded(policy(0, dim), root / "2") == bits(policy(2, dim))
    assert not foreign(opened, rank)
    return save(policy(3, 1), root / "other layout", base=root / "2").base


def load_as(rank, path, dims):
    for dim in dims:
        report = load(state := policy(0, dim), path)
        assert bits(state) == bits(policy(2, dim))
    return report.own_bytes + report.foreign_bytes


@pytest.mark.parametrize("dim", [0, "replicated"])
def test_ranks_read_their_own_files_and_any_layout_reads_the_chain_once(tmp_path, dim):
    assert run_ranks(2, save_and_load_own, tmp_path, dim) == [None, None]
    assert stored_size(tmp_path / "2") < stored_size(tmp_path / "0") / 30
    read = run_ranks(3, load_as, tmp_path / "2", [0, "replicated", 1])
    assert sum(read) < 1.05 * sum(stored_size(tmp_path / str(step)) for step in range(3))


def with_peer_copies(rank, disks):
    root = disks / str(rank)
    save_chain(root, 3, 0, peer_copies=1)
    for harm in (lambda: flip_bit(root / "0" / "__1_0.distcp", 5000), lambda: shutil.rmtree(root)):
        dist.barrier()
        harm() if rank == 1 else None
        dist.barrier()
        for dim in (0, 1):
            assert loaded(policy(0, dim), root / "2") == bits(policy(2, dim))
    save(policy(0, 0), root / "no copies")
    with fails_with(CheckpointError, "peer copies lack the base"):
        save(policy(1, 0), root / "delta", base=root / "no copies", peer_copies=1)


@pytest.mark.slow
def test_peer_copies_mend_a_base_and_stand_in_for_a_lost_disk(tmp_path):
    run_ranks(3, with_peer_copies, tmp_path)


@pytest.mark.filterwarnings("ignore:.*(torch.distributed is disabled|existing checkpoint)")
def test_a_background_save_with_a_cached_plan_is_a_delta(tmp_path):
    for step in range(3):
        writer = CheckpointWriter(tmp_path / str(step), base=tmp_path / "0" if step else None)
        planner = LocalitySavePlanner(enable_plan_caching=True)
        dcp.async_save(policy(step), storage_writer=writer, planner=planner).result()
    assert writer.report.base == "0"
    assert loaded(policy(0), tmp_path / "2") == bits(policy(2))
