"""Errors say where they happened, in fields that survive the way to other ranks."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from dcp_ext import Checkpointer, CheckpointExistsError, CheckpointNotFoundError, CheckpointReader
from tests.runs import run_of, state_at
from tests.support import data_files, flip_bit, load, save, weights


def where(error):
    error = pickle.loads(pickle.dumps(error))
    return error.checkpoint, error.file, error.key


def where_load_fails(state, path):
    with pytest.raises(dcp.CheckpointException) as caught:
        load(state, path)
    return where(caught.value.failures[0][0])


def test_a_load_names_the_checkpoint_the_file_and_the_key_as_far_as_they_are_known(tmp_path):
    save(state := {"w": weights(5000) * 1e30}, tmp_path)
    path, [file] = str(tmp_path), data_files(tmp_path)
    assert where_load_fails({"w": torch.zeros(5000).half()}, tmp_path) == (path, None, "w")
    flip_bit(file, 9000)
    assert where_load_fails(state, tmp_path) == (path, str(file), "w")
    file.unlink()
    assert where_load_fails(state, tmp_path) == (path, str(file), None)
    flip_bit(tmp_path / ".metadata", 50)
    assert where_load_fails(state, tmp_path) == (path, f"{path}/.metadata", None)


def test_a_path_without_a_checkpoint_and_a_run_name_themselves(tmp_path):
    with pytest.raises(CheckpointNotFoundError) as absent:
        CheckpointReader(tmp_path).read_metadata()
    run_of(tmp_path, [2])
    with pytest.raises(CheckpointExistsError) as taken:
        Checkpointer(tmp_path).save(1, state_at(1))
    assert where(absent.value) == where(taken.value) == (str(tmp_path), None, None)
