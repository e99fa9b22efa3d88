import getpass
import os
import socket
import time
from datetime import datetime

import pytest
import torch

from dcp_ext import Checkpointer, save_full
from tests.cli.support import cannot_run, copy_of, run, run_json, whole_state
from tests.support import data_files, flip_bit, save, warns


def data_size(path):
    return sum(file.stat().st_size for file in data_files(path))


def test_ls_lists_a_checkpointers_steps_beside_other_codes(tmp_path, samples):
    with Checkpointer(tmp_path) as checkpoints:
        for step in (9, 10, 100):
            checkpoints.save(step, {"w": torch.ones(step)}, info={"loss": step / 4})
    copy_of(samples / "stock", tmp_path).rename(tmp_path / "iter_0020")
    copy_of(samples / "stock", tmp_path / "checkpoint-30")
    copy_of(samples / "zstd", tmp_path).rename(tmp_path / "step-40")
    (tmp_path / "step-40" / ".metadata").unlink()
    (tmp_path / "logs").mkdir()
    (tmp_path / "notes-1.txt").write_text("")
    steps = run_json("ls", tmp_path)["steps"]
    assert [(s["step"], s["name"], s["status"], s["format"], s["world_size"]) for s in steps] == [
        (9, "checkpoint-9", "committed", "dcp_ext", 1),
        (10, "checkpoint-10", "committed", "dcp_ext", 1),
        (20, "iter_0020", "committed", "stock", 2),
        (30, "checkpoint-30/stock", "committed", "stock", 2),
        (40, "step-40", "unfinished", None, None),
        (100, "checkpoint-100", "committed", "dcp_ext", 1),
    ]
    assert [s["stored_bytes"] for s in steps] == [data_size(tmp_path / s["name"]) for s in steps]
    created = datetime.strptime(steps[0]["created"], "%Y-%m-%dT%H:%M:%S%z")
    assert abs(created.timestamp() - time.time()) < 600
    assert '{"loss": 2.5}' in run("ls", tmp_path).stdout


def test_ls_shows_damage_and_steps_that_were_set_aside(tmp_path):
    with Checkpointer(tmp_path) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, state := {"w": torch.ones(2)})
        checkpoints.restore(state, step=2)
        with warns("steps 3 of .* were set aside"):
            checkpoints.save(4, state)
    os.truncate(tmp_path / "checkpoint-1" / ".metadata", 100)
    steps = run_json("ls", tmp_path, code=1)["steps"]
    assert [step["status"] for step in steps] == ["damaged", "committed", "set aside", "committed"]
    assert steps[0]["problem"] in run("ls", tmp_path, code=1).stdout


@pytest.mark.parametrize("name", ["plain", "zstd", "stock"])
def test_inspect_agrees_with_the_state_and_the_files(samples, name):
    described = run_json("inspect", samples / name)
    keys = {key["key"]: key for key in described["keys"]}
    for key, tensor in whole_state()["model"].items():
        entry = keys[f"model.{key}"]
        assert (f"torch.{entry['dtype']}", entry["shape"]) == (str(tensor.dtype), [*tensor.shape])
        assert entry["raw_bytes"] == tensor.nbytes
    assert (keys["model.rows"]["grid"], keys["model.columns"]["grid"]) == ([2, 1], [1, 2])
    assert keys["loader.position"]["dtype"] is None
    assert [(f["file"], f["rank"], f["stored_bytes"]) for f in described["files"]] == [
        (file.name, rank, file.stat().st_size)
        for rank, file in enumerate(data_files(samples / name))
    ]
    footers = data_size(samples / name) - described["stored_bytes"]
    rows = keys["model.rows"]
    assert (rows["stored_bytes"] < rows["raw_bytes"]) == (name == "zstd")
    if name == "stock":
        assert (described["format"], described["user"], footers) == ("stock", None, 0)
        return
    assert 0 < footers < 3000
    assert (described["user"], described["host"]) == (getpass.getuser(), socket.gethostname())
    assert keys["model.head"]["tied_to"] == "model.embed"
    assert (keys["loader.buffer"]["per_rank"], keys["optim.state.0.step"]["copies"]) == (True, 2)


def test_inspect_draws_a_tree_of_the_chosen_keys(samples):
    def rows(*arguments):
        lines = run("inspect", samples / "plain", *arguments).stdout.split("\n\n")[1].splitlines()
        return [line.rstrip() for line in lines[2:]]

    assert [row.split("   ")[0] for row in rows("*.rows", "*.col*", "optim.state")] == [
        "model",
        "  rows",
        "  columns",
        "optim.state.0.step",
    ]
    assert "2 shards on dim 1" in rows("*.columns")[0]
    assert [row.split()[0] for row in rows("--depth=1")] == ["model", "optim", "loader"]
    assert "No key matches 'mdl'" in cannot_run("inspect", samples / "plain", "mdl")


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_inspect_opens_single_files(tmp_path, name):
    save_full(tmp_path / name, whole_state()["model"])
    keys = {key["key"]: key for key in run_json("inspect", tmp_path / name)["keys"]}
    assert (keys["rows"]["shape"], keys["head"]["tied_to"]) == ([700, 1024], "embed")
    assert "bfloat16" in run("inspect", tmp_path / name).stdout


def test_a_directory_with_a_files_suffix_is_a_checkpoint(tmp_path):
    save({"w": torch.ones(1)}, tmp_path / "last.pt")
    assert run_json("inspect", tmp_path / "last.pt")["format"] == "dcp_ext"


def test_damaged_metadata_is_a_finding(tmp_path, samples):
    metadata = copy_of(samples / "plain", tmp_path) / ".metadata"
    flip_bit(metadata, metadata.stat().st_size - 60)
    assert "checksum" in run("inspect", metadata.parent, code=1).stderr
