"""`Checkpointer(max_deltas=)`: which steps are deltas, and which must stay for them."""

import shutil
import uuid

import fsspec
import pytest
import torch
import torch.distributed as dist

from dcp_ext import Checkpointer, CheckpointError
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.run import step_folder
from tests.cli.support import run, run_json
from tests.deltas import policy, publish, restored
from tests.ranks import run_ranks
from tests.run.test_checkpointer import write
from tests.runs import folders, unwritable
from tests.support import bits, bytes_read, data_files, flip_bit, loaded, save, warns, weights


@pytest.fixture(params=["disk", "url"])
def root(request, tmp_path):
    return tmp_path / "run" if request.param == "disk" else f"memory://{uuid.uuid4().hex}/run"


def steps(root):
    """Those that are listed, once each has loaded."""
    return [restored(root, step) for step in Checkpointer(root).steps()]


def test_a_full_step_follows_so_many_deltas_also_across_restarts(root):
    assert publish(root, [1, 2, 5]) + publish(root, [6, 7, 8]) == [None, 1, 2, 5, None, 7]
    assert steps(root) == [1, 2, 5, 6, 7, 8]


@pytest.mark.parametrize("most", [-1, 1001, 2.0, True])
def test_a_bad_limit_is_refused(tmp_path, most):
    with pytest.raises(ValueError, match="max_deltas must be"):
        Checkpointer(tmp_path, max_deltas=most)


def test_a_chain_ends_once_it_outweighs_its_full_step(tmp_path):
    checkpoints, bases = Checkpointer(tmp_path, max_deltas=10), []
    for step in range(5):
        checkpoints.save(step, {"w": weights(200_000, seed=step)})
        bases.append(checkpoints.report.base_step)
    assert bases == [None, 0, 1, None, 3]


@pytest.mark.parametrize("background", [False, True])
def test_the_copy_in_memory_serves_only_as_the_step_that_has_committed(tmp_path, background):
    def bytes_read_to_save(step, **extra):
        with bytes_read() as counts:
            checkpoints.save(step, policy(step) | extra, background=background)
            checkpoints.wait()
        return sum(counts)

    checkpoints = Checkpointer(tmp_path, max_deltas=9)
    assert max(map(bytes_read_to_save, [1, 2, 3])) < 5000
    with pytest.raises(CheckpointError, match="meta device"):
        bytes_read_to_save(4, last=unwritable())
    assert bytes_read_to_save(5) > 2_000_000 > 5000 > bytes_read_to_save(6)
    assert steps(tmp_path) == [1, 2, 3, 5, 6]
    checkpoints.restore(policy(0), 2)
    with warns("set aside"):
        assert bytes_read_to_save(7) > 2_000_000
    assert (checkpoints.report.base_step, steps(tmp_path)) == (2, [1, 2, 7])


@pytest.mark.slow
def test_retention_keeps_what_kept_pinned_and_best_steps_need_and_no_more(root):
    options = {"keep_last": 1, "keep_every": 10, "keep_best": 1, "best_by": "loss"}
    with Checkpointer(root, max_deltas=3, **options) as checkpoints:
        for step in range(1, 24):
            checkpoints.save(step, policy(step), info={"loss": abs(step - 15)})
            checkpoints.pin(2) if step == 3 else None
        assert steps(root) == [1, 2, 9, 10, 13, 14, 15, 17, 18, 19, 20, 21, 22, 23]
        listed = run_json("ls", root)["steps"]
        assert [each["step"] for each in listed if not each["base_only"]] == [2, 10, 15, 20, 23]
        assert [each["base"] for each in listed[:3]] == [None, "checkpoint-1", None]
        assert "committed, base only" in run("ls", root).stdout
        checkpoints.unpin(2)
    assert run_json("prune", root, "--keep-every", 22)["kept"] == [13, 14, 15, 21, 22, 23]
    assert publish(root, [24], max_deltas=None, keep_last=1) == [None]
    assert steps(root) == [13, 14, 15, 24]
    run("prune", root)
    assert folders(root) == ["checkpoint-24"]


def test_a_save_looks_into_no_more_folders_as_kept_chains_pile_up(tmp_path, monkeypatch):
    checkpoints, listings = Checkpointer(tmp_path, max_deltas=3, keep_every=4), []
    names, state = LocalDirectory.names, {"w": weights(50_000)}
    monkeypatch.setattr(LocalDirectory, "names", lambda self: listings.append(step) or names(self))
    for step in range(1, 61):
        checkpoints.save(step, state)
    assert len(checkpoints.steps()) == 60
    assert listings.count(58) == listings.count(22)


def test_a_rollback_keeps_the_bases_of_what_it_sets_aside_even_if_one_is_saved_again(root):
    publish(root, [1, 2, 3, 4])
    with Checkpointer(root, keep_last=1) as checkpoints, warns("set aside"):
        checkpoints.restore(policy(0), 2)
        for step in (2, 3, 4, 5):
            checkpoints.save(step, policy(step + 100))
    listed = run_json("ls", root)["steps"]
    assert [each["step"] for each in listed if each["status"] == "committed"] == [1, 2, 2, 5]
    for each in (each for each in listed if each["status"] == "set aside"):
        assert loaded(policy(0), f"{root}/{each['name']}") == bits(policy(each["step"]))


def test_a_rollback_sets_aside_both_saves_of_a_step(root):
    publish(root, [1, 2, 3])
    with Checkpointer(root, max_deltas=3) as checkpoints, warns("set aside"):
        for step in (2, 1):
            checkpoints.restore(policy(0), step)
            checkpoints.save(2, policy(2))
    assert steps(root) == [1, 2]
    assert [each["status"] for each in run_json("ls", root)["steps"]].count("set aside") == 3


def test_a_step_that_is_saved_again_is_full_and_replaces_its_earlier_save(root):
    assert publish(root, [1, 2, 2, 2, 2, 3], keep_last=1) == [None, 1, None, None, None, 2]
    assert (folders(root), steps(root)) == (["checkpoint-2.1", "checkpoint-3"], [2, 3])


def test_restore_falls_back_to_the_newest_step_that_does_not_need_a_damaged_base(tmp_path):
    publish(tmp_path, range(1, 5))
    flip_bit(data_files(tmp_path / "checkpoint-3")[0], 5000)
    with warns("Step 4 is damaged, so step 2.*its base 'checkpoint-3'", "Step 3 is damaged"):
        assert restored(tmp_path) == 2
    assert run_json("verify", tmp_path, code=1)["steps"] == {
        "1": True,
        "2": True,
        "3": False,
        "4": False,
    }
    shutil.rmtree(tmp_path / "checkpoint-2")
    statuses = [each["status"] for each in run_json("ls", tmp_path, code=1)["steps"]]
    assert statuses == ["committed", "damaged", "damaged"]


@pytest.mark.parametrize("offset", [5000, -1])
def test_a_step_is_full_if_its_base_cannot_be_read(tmp_path, offset):
    checkpoints = Checkpointer(tmp_path, max_deltas=5, keep_last=1, cache_staged_state_dict=False)
    for step in (1, 2):
        checkpoints.save(step, policy(step))
    [file] = data_files(tmp_path / "checkpoint-1")
    flip_bit(file, offset % file.stat().st_size)
    with warns("Step 3 is saved in full.*checkpoint-1"):
        checkpoints.save(3, policy(3))
    assert steps(tmp_path) == [3]


def test_a_delta_that_cannot_be_removed_keeps_its_bases(tmp_path, monkeypatch):
    publish(tmp_path, [1, 2, 3, 4])
    withdraw = step_folder._Removal.withdraw

    def failing(self):
        if self._folder.url.endswith("checkpoint-3"):
            LocalDirectory(tmp_path).read("no such file")
        withdraw(self)

    monkeypatch.setattr(step_folder._Removal, "withdraw", failing)
    with warns(r"has to leave the steps 3\."):
        publish(tmp_path, [5], keep_last=1)
    assert steps(tmp_path) == [1, 2, 3, 5]


@pytest.mark.parametrize("every", [None, 6])
def test_a_mirror_gets_whole_chains(tmp_path, root, every):
    local, options = tmp_path / "local", {"mirror": root, "mirror_every": every, "keep_last": 1}
    assert publish(local, range(1, 8), **options) == [None, 1, 2, 3, None, 5, 6]
    assert steps(root) == [5, 6, 7]
    shutil.rmtree(local)
    assert restored(local, mirror=root) == 7
    assert publish(local, [8, 9], **options) == [None, 8]
    assert steps(root) == [8, 9]


def test_cp_brings_the_bases_that_a_step_lacks(tmp_path, root):
    source = tmp_path / "source"
    publish(source, range(1, 7))
    for step, copied in ((2, [1, 2]), (4, [3, 4])):
        result = run_json("cp", source / f"checkpoint-{step}", root)
        assert [each["step"] for each in result["steps"]] == copied
    run("cp", source, root)
    assert steps(root) == [1, 2, 3, 4, 5, 6]
    flip_bit(data_files(source / "checkpoint-5")[0], 5000)
    result = run_json("cp", source, tmp_path / "again", code=1)
    assert [each["step"] for each in result["steps"] if each["problem"]] == [5, 6]


def on_own_disks(rank, disks, order, first):
    options = {"peer_copies": 1, "mirror": disks / "mirror", "mirror_every": 100}
    return publish(disks / order[rank], [first, first + 1], 0, max_deltas=9, **options)


@pytest.mark.slow
def test_a_step_is_full_after_the_ranks_or_the_disks_have_changed(tmp_path):
    assert run_ranks(3, on_own_disks, tmp_path, "abc", 1)[0] == [None, 1]
    assert run_ranks(3, on_own_disks, tmp_path, "abc", 3)[0] == [2, 3]
    with warns("Step 5 is saved in full"):
        assert run_ranks(3, on_own_disks, tmp_path, "abd", 5)[0] == [None, 5]
    assert run_ranks(2, on_own_disks, tmp_path, "ab", 7)[0] == [None, 7]
    assert steps(tmp_path / "mirror") == [1, 2, 3, 4, 5, 6, 7, 8]


def with_a_value_that_grows(rank, root):
    with Checkpointer(root, max_deltas=5, background_type="process") as checkpoints:
        for step in range(3):
            state = policy(step) | {f"log of {rank}": "x" * (9000 + 1500 * step * rank)}
            checkpoints.save(step, state, background=True)
        checkpoints.wait()
        dist.barrier()
        return checkpoints.report.stored_bytes


@pytest.mark.slow
def test_replicas_are_cut_as_in_their_base_also_in_the_background_process(tmp_path):
    assert run_ranks(2, with_a_value_that_grows, tmp_path)[0] < 80_000
    state = {"model": {key: torch.zeros_like(each) for key, each in policy(0)["model"].items()}}
    assert next(Checkpointer(tmp_path).follow(state)) == 2
    assert bits(state["model"]) == bits(policy(2)["model"])


def test_a_step_that_is_saved_again_keeps_its_exports(root):
    publish(root, [1, 2])
    write(f"{root}/checkpoint-2/hf/weights", b"exported")
    write(f"{root}/checkpoint-2/notes", b"noted")
    publish(root, [2])
    for name, content in (("hf/weights", b"exported"), ("notes", b"noted")):
        with fsspec.open(f"{Checkpointer(root).path(2)}/{name}") as file:
            assert file.read() == content
    assert folders(root) == ["checkpoint-1", "checkpoint-2.1"]


def test_what_follows_a_linked_delta_loads(tmp_path):
    publish(old := tmp_path / "old", [1, 2])
    (new := tmp_path / "new").mkdir()
    (new / "checkpoint-2").symlink_to(old / "checkpoint-2")
    assert publish(new, [3, 4]) == [None, 3]
    assert steps(new) == [2, 3, 4]
    save(policy(3), new / "plain", base=new / "checkpoint-2")
    assert loaded(policy(0), new / "plain") == bits(policy(3))


@pytest.mark.parametrize("lost", ["*.distcp", ".metadata", "[_c]*", "*"])
@pytest.mark.parametrize("way", ["mirror", "late mirror", "cp"])
def test_a_delta_loads_in_a_tier_that_had_lost_a_base_of_its_base(tmp_path, way, lost):
    root, tier = tmp_path / "run", tmp_path / "tier"
    options = {} if way == "cp" else {"mirror": tier, "mirror_every": 1 if "late" in way else None}
    publish(root, [1, 2, 3], **options)
    run("cp", root, tier)
    for file in (tier / "checkpoint-1").glob(lost):
        file.unlink()
    with warns(*["Step 4 is saved in full"] * (way == "mirror")):
        publish(root, [4], **options)
    if way == "cp":
        run("cp", root / "checkpoint-4", tier)
    assert restored(tier) == 4


def test_a_step_from_the_late_mirror_is_saved_again_and_its_deltas_get_there(tmp_path):
    root, options = tmp_path / "run", {"mirror": tmp_path / "mirror", "mirror_every": 1}
    publish(root, [5], **options)
    shutil.rmtree(root)
    assert publish(root, [5, 6, 7], **options) == [None, 5, 6]
    assert steps(tmp_path / "mirror") == [5, 6, 7]
