import argparse
import collections
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint._extension import ZStandard

from dcp_ext import Checkpointer, TrainState, load_full
from tests.cli.support import (
    NO_TENSORS,
    PER_RANK,
    cannot_run,
    copy_of,
    run,
    run_json,
    sharded_state,
    whole_state,
)
from tests.ranks import data_files_opened, foreign, run_ranks
from tests.runs import restored, run_of
from tests.support import (
    bits,
    blank,
    data_files,
    flip_bit,
    load,
    loaded,
    save,
    stored_size,
    warns,
    weights,
)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def _loads_back(rank, paths):
    expected = sharded_state(rank)
    for path in paths:
        with data_files_opened() as opened:
            report = load(state := blank(expected), path)
        assert bits(state) == bits(expected)
        assert (foreign(opened, rank), report.peer_bytes) == (set(), 0)


def test_a_checkpoint_keeps_its_locality_and_each_ranks_values(tmp_path, samples):
    run("convert", samples / "plain", tmp_path / "small", "--compress")
    run("convert", samples / "zstd", tmp_path / "large")
    result = run("convert", samples / "node1", samples / "node0", tmp_path / "merged")
    assert not result.stderr
    assert stored_size(tmp_path / "small") < 0.9 * stored_size(tmp_path / "large")
    for path in (paths := sorted(tmp_path.iterdir())):
        run("verify", path)
        keys = {key["key"]: key for key in run_json("inspect", path)["keys"]}
        assert keys["model.head"]["tied_to"] == "model.embed"
    run_ranks(2, _loads_back, paths)


@pytest.mark.parametrize("names", ["zstd", "stock", "lone0 lone1"])
def test_stock_torch_reads_the_result(tmp_path, samples, names):
    run("convert", *(samples / name for name in names.split()), tmp_path)
    expected = {key: whole_state()[key] for key in ("model", "loader")}
    dcp.load(state := blank(expected), checkpoint_id=tmp_path)
    assert bits(state) == bits(expected)


def test_a_pt_file_is_nested_and_says_what_it_drops(tmp_path, samples):
    with warns(PER_RANK):
        result = run("convert", samples / "zstd", tmp_path / "a.pt")
    assert "'loader.position', 'loader.buffer' were saved per rank" in result.stderr
    state = torch.load(tmp_path / "a.pt")
    assert bits(state) == bits(whole_state())
    assert list(state["optim"]["state"]) == [0]
    assert state["model"]["head"].data_ptr() == state["model"]["embed"].data_ptr()


def test_stocks_optimizer_indices_are_numbers_again(tmp_path, samples):
    run("convert", samples / "stock", tmp_path / "a.pt")
    assert list(torch.load(tmp_path / "a.pt")["optim"]["state"]) == [0]


def test_safetensors_with_a_filter_a_prefix_and_shards(tmp_path, samples):
    chosen = ("--include=model", "--exclude=*.one row", "--strip-prefix=model.")
    run("convert", samples / "zstd", tmp_path / "m.safetensors", *chosen, "--max-shard-size=1MB")
    first, second = (load_file(tmp_path / f"m-0000{n}-of-00002.safetensors") for n in (1, 2))
    expected = {key: whole_state()["model"][key] for key in ("rows", "columns", "embed")}
    assert bits(first | second) == bits(expected)

    with warns(PER_RANK, NO_TENSORS):
        result = run_json("convert", samples / "zstd", tmp_path / "all.safetensors")
    assert sorted(result["dropped_keys"]) == ["loader.position", "optim.param_groups.0.params"]
    assert result["lowest_rank_only"] == ["loader.buffer"]
    assert result["stored_bytes"] == (tmp_path / "all.safetensors").stat().st_size


def test_single_files_become_checkpoints_and_come_back(tmp_path):
    state = whole_state() | {
        "milestones": collections.Counter([3, 7]),
        "list": [weights(2), {"a": None}, "text"],
        "tuple": (weights(2), 1),
        "strided": weights(5, 3).t(),
        "empty": torch.ones(0, 2),
    }
    torch.save(state, tmp_path / "a.pt")
    run("convert", tmp_path / "a.pt", tmp_path / "b", "--compress")
    load(target := blank(state) | {"list": [torch.ones(2), {"a": 1}, ""]}, tmp_path / "b")
    assert bits(target) == bits(state)
    run("convert", tmp_path / "b", tmp_path / "c.pth")
    again = torch.load(tmp_path / "c.pth")
    assert bits(again) == bits(state)
    assert repr(again["milestones"]) == repr(state["milestones"])

    save_file({"module.a.weight": weights(3)}, tmp_path / "d.safetensors")
    run("convert", tmp_path / "d.safetensors", tmp_path / "e", "--strip-prefix=module")
    assert loaded({"a.weight": weights(3)}, tmp_path / "e") == bits({"a.weight": weights(3)})


def test_keys_are_renamed_into_a_file_and_into_a_checkpoint(tmp_path):
    save({"net": {"trunk": {"w": weights(3)}, "head": weights(2)}}, tmp_path / "a")
    expected = {"model": {"body": {"w": weights(3)}}, "net": {"head": weights(2)}}
    for name in ("b.pt", "b"):
        run("convert", tmp_path / "a", tmp_path / name, "--rename=net.trunk=model.body")
    assert bits(torch.load(tmp_path / "b.pt")) == loaded(expected, tmp_path / "b") == bits(expected)


def test_stocks_own_compression_and_odd_tensors(tmp_path):
    state = {"strided": weights(2000, 600).t(), "small": weights(3, 5).t(), "empty": torch.ones(0)}
    for extensions in ([], [ZStandard()]):
        writer = dcp.FileSystemWriter(tmp_path / "a", _extensions=extensions)
        dcp.save(state, storage_writer=writer)
        run("convert", tmp_path / "a", tmp_path / "b", "--compress", "--overwrite")
        assert loaded(state, tmp_path / "b") == bits(state)
        run("diff", tmp_path / "a", tmp_path / "b")


def _loads_the_loader(rank, path):
    expected = whole_state(rank)["loader"]
    assert loaded(expected, path) == bits(expected)


def test_a_filtered_checkpoint_keeps_per_rank_values(tmp_path, samples):
    run("convert", samples / "plain", tmp_path, "--include=loader", "--strip-prefix=loader")
    assert stored_size(tmp_path) < 20_000
    run_ranks(2, _loads_the_loader, tmp_path)


def test_foreign_classes_are_copied_unopened_and_loaded_only_on_trust(tmp_path):
    with pytest.warns(UserWarning, match="refuses"):
        save({"args": argparse.Namespace(a=1), "w": weights(2)}, tmp_path / "a")
    run("convert", tmp_path / "a", tmp_path / "b", "--compress")
    assert "--trust-pickle" in cannot_run("convert", tmp_path / "b", tmp_path / "c.pt")
    run("convert", tmp_path / "b", tmp_path / "c.pt", "--trust-pickle")
    assert torch.load(tmp_path / "c.pt", weights_only=False)["args"].a == 1


def test_the_source_is_never_the_destination(tmp_path, samples):
    source = copy_of(samples / "plain", tmp_path)
    (tmp_path / "link").symlink_to(source)
    with warns(PER_RANK, NO_TENSORS):
        run("convert", source, tmp_path / "hf" / "m.safetensors", "--max-shard-size=1MB")
    shard = next((tmp_path / "hf").glob("m-00001*"))
    before = contents(source), contents(tmp_path / "hf")
    for pair in [
        (source, f"{source}/"),
        (source, tmp_path / "link"),
        (source, tmp_path / "absent" / ".." / source.name),
        (shard, tmp_path / "hf" / "m.safetensors"),
        (tmp_path / "hf" / "m.safetensors", shard),
    ]:
        assert "is the source" in cannot_run("convert", *pair, "--overwrite")
    assert (contents(source), contents(tmp_path / "hf")) == before


def test_a_run_and_its_steps_are_never_the_destination(tmp_path, samples):
    run_of(tmp_path, [1])
    for place, message in ((tmp_path, "holds a run"), (tmp_path / "checkpoint-1", "is a step")):
        assert message in cannot_run("convert", samples / "plain", place, "--overwrite")
    assert restored(tmp_path) == 1


def test_a_train_state_resumes_from_a_converted_step(tmp_path):
    def after(steps):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(1.0))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
        return TrainState(model, optimizer, scheduler)

    Checkpointer(tmp_path).save(2, {"net": after(2)})
    run("convert", tmp_path / "checkpoint-2", tmp_path / "a.pt", "--include=net")
    load_full(tmp_path / "a.pt", {"net": (fresh := after(0))})
    assert (fresh.scheduler.last_epoch, fresh.scheduler.get_last_lr()) == (2, [0.25])


@pytest.mark.parametrize("name", ["out", "out.pt", "out.safetensors"])
def test_a_destination_is_replaced_only_on_request_and_on_success(tmp_path, samples, name):
    destination = tmp_path / "to" / name
    run("convert", samples / "plain", destination, "--include=model.columns")
    folder = destination if name == "out" else destination.parent
    before = contents(folder)
    assert "--overwrite" in cannot_run("convert", samples / "zstd", destination)
    flip_bit(data_files(damaged := copy_of(samples / "zstd", tmp_path))[1], 500_000)
    assert "model.rows" in run("convert", damaged, destination, "--overwrite", code=1).stderr
    assert contents(folder) == before
    dropped = {"out": [], "out.pt": [PER_RANK], "out.safetensors": [PER_RANK, NO_TENSORS]}
    with warns(*dropped[name]):
        run("convert", samples / "zstd", destination, "--overwrite")
    run("diff", samples / "zstd", destination, "--include=model")
    assert len(os.listdir(folder)) == len(before)


def test_a_missing_node_is_damage_unless_replicas_stand_in(tmp_path, samples):
    assert "__1_0.distcp" in run("convert", samples / "node0", tmp_path / "a", code=1).stderr
    assert "__1.metadata" in run("convert", samples / "lone0", tmp_path / "a", code=1).stderr
    for node in ("node0", "node1"):
        run("convert", samples / node, tmp_path / "a", "--include=model.embed")
        run("diff", samples / "plain", tmp_path / "a", "--include=model.embed")
        shutil.rmtree(tmp_path / "a")


def test_options_that_cannot_be_meant_are_refused(tmp_path):
    torch.save(
        {"a": {"w": weights(1)}, "b": {"w": weights(1)}, "w": 1}, source := tmp_path / "a.pt"
    )
    for arguments, message in [
        (["x.pt", "--compress"], "--compress is for"),
        (["x", "--max-shard-size=1GB"], "--max-shard-size is for"),
        (["x.safetensors", "--max-shard-size=big"], "500MB"),
        (["x", "--include=c"], "No key matches 'c'"),
        (["x", "--exclude=c"], "No key matches 'c'"),
        (["x", "--strip-prefix=c"], "No key matches 'c.'"),
        (["x", "--exclude=*"], "No key is left"),
        (["x", "--strip-prefix=a"], "would both become 'w'"),
    ]:
        assert message in cannot_run("convert", source, tmp_path / arguments[0], *arguments[1:])
    assert os.listdir(tmp_path) == ["a.pt"]


def save_ragged_lists(rank, path):
    save({"a": [torch.ones(1)] * rank, "b": [torch.ones(1)] * (1 - rank)}, path)


def test_a_file_gets_the_lowest_ranks_form_of_a_container(tmp_path):
    run_ranks(2, save_ragged_lists, tmp_path / "in")
    with warns("containers differ, so these were dropped: 'b', 'a.0'|dropped: 'a.0', 'b'"):
        run("convert", tmp_path / "in", tmp_path / "out.pt")
    assert repr(torch.load(tmp_path / "out.pt")) == repr({"a": [], "b": [torch.ones(1)]})
