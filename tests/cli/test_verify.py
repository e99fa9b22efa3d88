import errno
import os
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard

from dcp_ext import Checkpointer
from tests.cli.support import NO_TENSORS, PER_RANK, cannot_run, copy_of, run, run_json
from tests.support import data_files, flip_bit, save, stored_size, warns, weights


def locations(path):
    """By stock's own reading of the metadata."""
    with open(path / ".metadata", "rb") as file:
        stored = pickle.load(file).storage_data
    return {(index.fqn, at.relative_path): at for index, at in stored.items()}


def flip_in(path, key, rank=0):
    at = locations(path)[key, f"__{rank}_0.distcp"]
    flip_bit(path / at.relative_path, at.offset + at.length // 2)


@pytest.mark.parametrize("names", ["plain", "zstd", "stock", "node0 node1", "lone0 lone1"])
def test_a_sound_checkpoint_is_read_to_its_last_byte(samples, names):
    paths = [samples / name for name in names.split()]
    result = run_json("verify", *paths)
    assert (result["sound"], result["damage"]) == (True, [])
    assert result["checked_bytes"] == sum(map(stored_size, paths))
    assert "Sound" in run("verify", *paths).stdout


@pytest.mark.parametrize("name", ["plain", "zstd"])
def test_a_flipped_bit_is_found_anywhere(tmp_path, samples, name):
    path, seeded = copy_of(samples / name, tmp_path), random.Random(0)
    for file in sorted(path.iterdir()):
        size = file.stat().st_size
        # The ends hold the copies, the small items and the footer.
        spans = (range(min(size, 4000)), range(max(size - 4000, 0), size), range(size))
        for offset in [0, size - 1, *(at for span in spans for at in seeded.sample(span, 12))]:
            flip_bit(file, offset, bit := seeded.randrange(8))
            result = run_json("verify", path, code=1)
            assert [damage["file"] for damage in result["damage"]] == [str(file)], offset
            flip_bit(file, offset, bit)


@pytest.mark.parametrize("name", ["plain", "zstd", "stock"])
def test_all_damage_is_listed_with_its_keys(tmp_path, samples, name):
    path = copy_of(samples / name, tmp_path)
    flip_in(path, "model.rows", 0)
    flip_in(path, "model.rows", 1)
    at = locations(path)["model.columns", "__1_0.distcp"]
    flip_bit(path / at.relative_path, at.offset + 150)
    found = {(d["file"], *d["keys"]) for d in run_json("verify", path, code=1)["damage"]}
    first, second = map(str, data_files(path))
    assert found == {(first, "model.rows"), (second, "model.rows"), (second, "model.columns")}
    assert "Damaged in 3 places, affecting 2 keys" in run("verify", path, code=1).stdout


def test_damage_to_tied_weights_names_both_keys(tmp_path):
    save(dict.fromkeys("ab", weights(100)), tmp_path)
    flip_in(tmp_path, "a")
    assert run_json("verify", tmp_path, code=1)["damage"][0]["keys"] == ["a", "b"]


@pytest.mark.parametrize("name", ["plain", "stock"])
def test_missing_and_short_files(tmp_path, samples, name):
    path = copy_of(samples / name, tmp_path)
    first, second = data_files(path)
    first.unlink()
    os.truncate(second, 5000)
    missing, short = run_json("verify", path, code=1)["damage"]
    assert (missing["file"], missing["problem"]) == (str(first), "it is missing")
    assert (short["file"], "model.rows" in short["keys"]) == (str(second), True)
    (path / ".metadata").unlink()
    assert "has not finished" in run("verify", path, code=1).stdout


def test_node_directories(samples):
    result = run_json("verify", samples / "node0", code=1)
    assert [os.path.basename(damage["file"]) for damage in result["damage"]] == ["__1_0.distcp"]
    assert "2 nodes' directories" in result["notes"][0]
    assert "never saved" in run("verify", samples / "lone0", code=1).stdout
    assert "different saves" in cannot_run("verify", samples / "plain", samples / "zstd")
    assert "absent" in cannot_run("verify", samples / "plain", samples / "absent")


def test_each_directorys_copy_of_a_file_is_checked(tmp_path, samples):
    flip_in(mirror := copy_of(samples / "plain", tmp_path), "model.rows")
    [damage] = run_json("verify", samples / "plain", mirror, code=1)["damage"]
    assert damage["file"].startswith(str(mirror))


def test_a_steps_record_is_checked(tmp_path):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"w": torch.ones(1)})
    flip_bit(record := tmp_path / "checkpoint-1" / "checkpoint.json", 30)
    assert str(record) in run("verify", record.parent, code=1).stdout


def test_a_bad_sector_is_damage_and_a_refusal_is_not(tmp_path, monkeypatch):
    save({"a": weights(100), "b": weights(2**20), "c": weights(100)}, tmp_path)
    preadv, code = os.preadv, errno.EIO

    def failing(file, buffers, offset):
        if offset <= 2**21 < offset + sum(map(len, buffers)):
            raise OSError(code, os.strerror(code))
        return preadv(file, buffers, offset)

    monkeypatch.setattr(os, "preadv", failing)
    [damage] = run_json("verify", tmp_path, code=1)["damage"]
    assert (damage["keys"], damage["problem"]) == (["b"], "block 1 cannot be read")
    code = errno.EACCES
    assert "Permission denied" in cannot_run("verify", tmp_path)


@pytest.mark.parametrize("extensions", [[], [ZStandard()]])
def test_large_and_compressed_stock_items(tmp_path, extensions):
    writer = dcp.FileSystemWriter(tmp_path, _extensions=extensions)
    dcp.save({"w": weights(3 * 2**20), "n": 1}, storage_writer=writer)
    run("verify", tmp_path)
    flip_in(tmp_path, "w")
    assert run_json("verify", tmp_path, code=1)["damage"][0]["keys"] == ["w"]


def test_stock_items_without_crcs_are_not_vouched_for(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        dcp.save({"w": weights(100)}, checkpoint_id=tmp_path)
    assert "No CRC was saved for 1 key: 'w'" in run("verify", tmp_path).stdout


def test_single_files(tmp_path, samples):
    with warns(PER_RANK, NO_TENSORS):
        for name in ("a.pt", "a.safetensors"):
            run("convert", samples / "plain", tmp_path / name)
            run("verify", tmp_path / name)
    flip_bit(tmp_path / "a.pt", 10**6)
    os.truncate(tmp_path / "a.safetensors", 10**6)
    for name in ("a.pt", "a.safetensors"):
        run("verify", tmp_path / name, code=1)
