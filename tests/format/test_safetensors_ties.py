"""Tied keys are notes in a safetensors header, beside notes of other kinds."""

from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from dcp_ext import load_full, save_full
from tests.support import bits, weights

NAMES = ["format", "dcp_ext_checksums", "dcp_ext_save", "dcp_ext_tie:format"]


@pytest.mark.parametrize("shard_size", [10, 1000])
@pytest.mark.parametrize("is_tied", [True, False])
def test_keys_with_the_names_of_notes_come_back(tmp_path, is_tied, shard_size):
    state = {"pt": weights(5), "other": weights(5, seed=1)}
    state |= {name: state["pt"] if is_tied else state["pt"] + n for n, name in enumerate(NAMES)}
    save_full(tmp_path, state, max_shard_size=shard_size)
    load_full(tmp_path, found := {})
    assert bits(found) == bits(state)
    assert (found["format"] is found["pt"]) == is_tied
    for path in tmp_path.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            assert file.metadata()["format"] == "pt"


def test_a_stored_file_with_escaped_ties_still_loads():
    path = Path(__file__).parents[1] / "fixtures/safetensors-ties/model.safetensors"
    assert b'"dcp_ext_tie:dcp_ext_tie:format":"w"' in path.read_bytes()
    load_full(path, found := {})
    assert bits(found) == bits(dict.fromkeys(["w", "plain", *NAMES], torch.arange(5.0)))
    assert all(each is found["w"] for each in found.values())


@pytest.mark.parametrize(("note", "keys"), [("pt", {"pt", "w"}), ("w", {"pt", "w", "format"})])
def test_another_writers_format_note_is_a_tie_unless_it_is_the_usual_one(tmp_path, note, keys):
    tensors = {"pt": torch.ones(2), "w": torch.zeros(2)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": note})
    load_full(tmp_path, found := {})
    assert found.keys() == keys


def test_a_tied_key_with_the_name_of_the_notes_themselves_is_refused(tmp_path):
    with pytest.raises(ValueError, match="__metadata__"):
        save_full(tmp_path, dict.fromkeys(["w", "__metadata__"], weights(5)))
    assert not list(tmp_path.iterdir())
