"""The two file formats, against the safetensors library and plain torch."""

import collections
import functools
import json
import os
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from dcp_ext import CorruptCheckpointError, StorageError, UntrustedPickleError, load_full, save_full
from dcp_ext.fs.local import LocalDirectory
from tests.support import bits, flip_bit, torchscript_archive, weights

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint32, torch.int64, torch.bfloat16),
    *(torch.float16, torch.float64, torch.complex64, torch.float8_e4m3fn, torch.float4_e2m1fn_x2),
]


def odd_tensors():
    raw = torch.arange(48, dtype=torch.uint8).remainder(2).view(2, 24)
    return {str(dtype): raw.clone().view(dtype) for dtype in DTYPES} | {
        "scalar": torch.tensor(float("nan")),
        "empty": torch.ones(0, 3),
        "transposed ключ\n": weights(3, 5).t(),
        "view": weights(1000)[3:6],
    }


def everything_in(path, **options):
    load_full(path, state := {}, **options)
    return state


def test_safetensors_agree_with_the_library_both_ways(tmp_path):
    state = odd_tensors()
    save_full(tmp_path / "ours.safetensors", state)
    assert bits(load_file(tmp_path / "ours.safetensors")) == bits(state)
    save_file({k: v.contiguous() for k, v in state.items()}, tmp_path / "theirs.safetensors")
    assert bits(everything_in(tmp_path / "theirs.safetensors")) == bits(state)


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_files_agree_with_torch_both_ways(tmp_path, is_zip):
    values = {"none": None, 3: (1, {2}), "array": np.arange(3), "count": collections.Counter("aa")}
    state = {"tensors": odd_tensors(), "values": values, "list": [weights(2), "x"], "nothing": {}}
    if not is_zip:  # The format before torch 1.6 lacks the newer dtypes.
        state["tensors"] = {"half": weights(3, dtype=torch.float16)}
    save_full(tmp_path / "ours.pt", state)
    assert bits(torch.load(tmp_path / "ours.pt", weights_only=False)) == bits(state)
    assert (tmp_path / "ours.pt").stat().st_size < 9000  # The view came without its base.
    torch.save(state, tmp_path / "theirs.pth", _use_new_zipfile_serialization=is_zip)
    assert bits(loaded := everything_in(tmp_path / "theirs.pth")) == bits(state)
    assert repr(loaded["values"]) == repr(values)


def test_a_sparse_tensor_travels_whole(tmp_path):
    save_full(tmp_path / "a.pt", {"s": torch.eye(3).to_sparse()})
    load_full(tmp_path / "a.pt", state := {"s": torch.zeros(3, 3).to_sparse()})
    assert torch.equal(state["s"].to_dense(), torch.eye(3))


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_urls_and_the_home_directory(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in (f"memory://{tmp_path.name}/new folder", "memory:/", "~/new [folder]"):
        save_full(f"{folder}/{name}", odd_tensors(), max_shard_size=100)
        assert bits(everything_in(f"{folder}/{name}")) == bits(odd_tensors())


def test_tied_weights_are_stored_once_as_the_library_does(tmp_path):
    def model(seed, *, tied):
        torch.manual_seed(seed)
        pair = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        if tied:
            pair[1].weight = pair[0].weight
        return pair

    expected = bits(model(0, tied=True).state_dict())
    save_full(tmp_path / "ours.safetensors", model(0, tied=True))
    assert sorted(load_file(tmp_path / "ours.safetensors")) == ["0.bias", "0.weight", "1.bias"]
    load_model(theirs := model(1, tied=True), tmp_path / "ours.safetensors")
    assert bits(theirs.state_dict()) == expected
    save_model(model(0, tied=True), str(tmp_path / "theirs.safetensors"))
    for name in ("ours", "theirs"):
        load_full(tmp_path / f"{name}.safetensors", untied := model(1, tied=False))
        assert bits(untied.state_dict()) == expected
    save_full(tmp_path / "ours.pt", model(0, tied=True))
    saved = torch.load(tmp_path / "ours.pt")
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()


def generation(seed):
    return {key: weights(25, seed=seed + number) for number, key in enumerate("abcd")}


def test_shards_have_hugging_faces_names_and_index(tmp_path):
    save_full(tmp_path / "model.safetensors", generation(0), max_shard_size=200)
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    index = tmp_path / "model.safetensors.index.json"
    assert sorted(os.listdir(tmp_path)) == [first, second, index.name]
    assert json.loads(index.read_text()) == {
        "metadata": {"total_size": 400},
        "weight_map": {"a": first, "b": first, "c": second, "d": second},
    }
    assert bits(everything_in(index)) == bits(generation(0))
    (tmp_path / second).unlink()
    with pytest.raises(CorruptCheckpointError, match=f"{second}' is missing"):
        everything_in(index)


@pytest.mark.parametrize("new_size", [100, 200, 400])
@pytest.mark.parametrize("old_size", [200, 400])
def test_an_overwrite_shows_the_old_state_or_the_new_at_every_step(
    tmp_path, monkeypatch, old_size, new_size
):
    path, seen = tmp_path / "model.safetensors", []
    save_full(path, generation(0), max_shard_size=old_size)
    (tmp_path / "config.json").write_text("{}")

    def then_look(change, *arguments):
        change(*arguments)
        seen.append(bits(everything_in(path)))

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, functools.partial(then_look, getattr(os, name)))
    save_full(path, generation(10), max_shard_size=new_size)
    assert all(each in (bits(generation(0)), bits(generation(10))) for each in seen)
    assert seen[-1] == bits(generation(10))
    assert len(os.listdir(tmp_path)) == {100: 6, 200: 4, 400: 2}[new_size]


def test_a_failed_overwrite_leaves_no_shard_behind(tmp_path, monkeypatch):
    save_full(path := tmp_path / "model.safetensors", generation(0), max_shard_size=200)
    before, move = sorted(os.listdir(tmp_path)), LocalDirectory.move

    def fail_second(directory, temporary, name):
        if name.startswith("model-00002"):
            raise StorageError("full")
        return move(directory, temporary, name)

    monkeypatch.setattr(LocalDirectory, "move", fail_second)
    with pytest.raises(StorageError):
        save_full(path, generation(10), max_shard_size=200)
    assert sorted(os.listdir(tmp_path)) == before
    assert bits(everything_in(path)) == bits(generation(0))


def with_header(header, data=bytes(8)):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        (with_header([1]), "malformed"),
        (with_header({"a": {"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]}}), "malformed"),
        (with_header({"a": {"dtype": "F32", "shape": [2**50], "data_offsets": [0, 8]}}), "shape"),
        (with_header({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}), "not 12"),
    ],
)
def test_a_malformed_safetensors_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(CorruptCheckpointError, match=f"bad.safetensors.*{message}"):
        everything_in(tmp_path / "bad.safetensors")


def test_an_index_cannot_point_outside(tmp_path):
    index = tmp_path / "m.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(CorruptCheckpointError, match="outside"):
        everything_in(index)


def test_a_damaged_torch_file_does_not_load(tmp_path):
    torch.save({"a": weights(10_000)}, path := tmp_path / "a.pt")
    flip_bit(path, 20_000)
    with pytest.raises(CorruptCheckpointError, match="CRC"):
        everything_in(path)
    os.truncate(path, 20_000)
    with pytest.raises(CorruptCheckpointError, match=r"a\.pt"):
        everything_in(path)


class MakesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_torch_file_runs_no_code_unless_trusted(tmp_path):
    torch.save({"x": MakesDirectory(tmp_path / "ran")}, tmp_path / "a.pt")
    with pytest.raises(UntrustedPickleError, match="trust_pickle"):
        everything_in(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()
    everything_in(tmp_path / "a.pt", trust_pickle=True)
    assert (tmp_path / "ran").exists()


def test_a_torchscript_archive_is_refused(tmp_path):
    (tmp_path / "a.pt").write_bytes(torchscript_archive())
    with pytest.raises(UntrustedPickleError, match="TorchScript"):
        everything_in(tmp_path / "a.pt")
