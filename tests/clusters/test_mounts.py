"""Mounts that lack renames or exclusive creates."""

import os
import sys

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dcp_ext import Checkpointer, StorageError, save_full
from dcp_ext.fs import local
from tests.clusters import mounts
from tests.ranks import run_ranks
from tests.runs import folders, own_state, state_at
from tests.support import bits, fails_with, loaded, our_warnings, save, warns


def train_and_roll_back(rank, root, mount):
    mount(pytest.MonkeyPatch())
    for step in (1, 2):
        save(own_state(rank, step), root / "plain")
    assert loaded(own_state(rank, 0), root / "plain") == bits(own_state(rank, 2))
    with Checkpointer(root / "run") as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, own_state(rank, step))
    with Checkpointer(root / "run", keep_last=2) as checkpoints, our_warnings() as messages:
        checkpoints.restore(own_state(rank, 0), 1)
        for step in (2, 3):
            checkpoints.save(step, own_state(rank, 10 * step))
    assert ["set aside" in message for message in messages] == [True]
    with Checkpointer(root / "run") as checkpoints:
        checkpoints.save(4, own_state(rank, 40))
        for step in (2, 3, 4):
            checkpoints.restore(state := own_state(rank, 0), step)
            assert bits(state) == bits(own_state(rank, 10 * step))
        return checkpoints.steps()


@pytest.mark.parametrize(
    "mount", [mounts.gcsfuse, pytest.param(mounts.no_exclusive_create, marks=pytest.mark.slow)]
)
def test_several_ranks_save_and_roll_back(tmp_path, mount):
    assert run_ranks(3, train_and_roll_back, tmp_path, mount) == [[2, 3, 4]] * 3
    assert ("checkpoint-2.1" in folders(tmp_path / "run")) == (mount is mounts.gcsfuse)


def without_renames(rank, root):
    patch = pytest.MonkeyPatch()
    mounts.mountpoint_s3(patch)
    patch.setattr(os.path, "ismount", lambda path: path == root)
    patch.setattr(local, "_LocalAppender", lambda *_: pytest.fail("Data was written."))
    with fails_with(StorageError, "cannot rename.*'s3://BUCKET/plain'"):
        save(own_state(rank, 1), root / "plain")
    with pytest.raises(StorageError, match="'s3://BUCKET/run'"):
        Checkpointer(root / "run").save(1, own_state(rank, 1))
    with pytest.raises(StorageError, match="'s3://BUCKET/export'"):
        save_full(root / "export/model.pt", state_at(1))


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_file_renames_a_save_names_the_url_before_it_writes(tmp_path, ranks):
    run_ranks(ranks, without_renames, tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_checkpoint_loads_from_a_mount_without_renames(tmp_path, monkeypatch):
    save(state_at(1), tmp_path)
    mounts.mountpoint_s3(monkeypatch)
    assert loaded(state_at(0), tmp_path) == bits(state_at(1))


class Hub(MemoryFileSystem):
    protocol = "hf"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("hf://"))


def test_a_save_to_a_hugging_face_repository_warns_of_its_commits(monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "hf", Hub)
    with warns("limits commits per hour"):
        save(state_at(1), "hf://someone/model/step-1")
    save(state_at(1), "hf://buckets/someone/bucket/step-1")
    assert loaded(state_at(0), "hf://someone/model/step-1") == bits(state_at(1))
