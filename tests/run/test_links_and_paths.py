"""Runs with links in them, and states and URLs that must not pass in silence."""

import pytest
import torch

from dcp_ext import (
    Checkpointer,
    CheckpointError,
    CheckpointExistsError,
    StateMismatchError,
    StorageError,
    TrainState,
    load_full,
    save_full,
)
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.fs.secrets import redact_urls
from dcp_ext.tensors.buffers import MiB, empty_bytes


def test_retention_removes_a_link_and_not_the_run_that_it_leads_to(tmp_path):
    Checkpointer(tmp_path / "old").save(100, {"n": 1})
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "checkpoint-100").symlink_to(tmp_path / "old" / "checkpoint-100")
    fork = Checkpointer(tmp_path / "new", keep_last=1)
    assert fork.restore({"n": 0}) == 100
    fork.save(101, {"n": 2})
    assert (fork.steps(), Checkpointer(tmp_path / "old").restore({"n": 0})) == ([101], 100)


def test_a_step_that_is_a_link_is_not_saved_again(tmp_path):
    Checkpointer(tmp_path / "old").save(100, {"n": 1})
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "checkpoint-100").symlink_to(tmp_path / "old" / "checkpoint-100")
    fork = Checkpointer(tmp_path / "new")
    fork.restore({"n": 0})
    with pytest.raises(CheckpointExistsError, match="is a link"):
        fork.save(100, {"n": 2})
    Checkpointer(tmp_path / "old").restore(state := {"n": 0})
    assert state == {"n": 1}


@pytest.mark.parametrize("wrap", [TrainState, lambda model: model], ids=["TrainState", "bare"])
def test_a_model_on_the_meta_device_is_refused(tmp_path, wrap):
    Checkpointer(tmp_path).save(1, {"net": wrap(torch.nn.Linear(2, 2))})
    with pytest.raises(StateMismatchError, match="to_empty"):
        Checkpointer(tmp_path).restore({"net": wrap(torch.nn.Linear(2, 2, device="meta"))})


def test_a_folder_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Checkpointer("~no such user").save(1, {"n": 1})
    assert (tmp_path / "~no such user/checkpoint-1").is_dir()


def test_a_link_to_a_missing_volume_does_not_start_a_run_afresh(tmp_path):
    for name in ("root", "checkpoint-5"):
        (tmp_path / name).symlink_to(tmp_path / "not mounted")
    with pytest.raises(StorageError, match="link"):
        Checkpointer(tmp_path / "root" / "run").restore({})
    with pytest.raises(CheckpointError, match="checkpoint-5"):
        Checkpointer(tmp_path).restore({})


def test_a_stateful_in_a_list_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"'gan\.nets'"):
        Checkpointer(tmp_path).save(1, {"gan": {"nets": [torch.nn.Linear(1, 1)]}})


def test_a_question_mark_is_part_of_a_name_outside_http():
    save_full("memory://what?/model.pt", {"n": 1})
    load_full("memory://what?/model.pt", state := {"n": 0})
    assert state == {"n": 1}


def test_a_discarded_file_spares_the_old_one_where_nothing_can_be_aborted():
    directory = RemoteDirectory("simplecache::memory://spooled", {})
    directory.replace("file", b"old")
    file = directory.publish("file", 40 * MiB)
    file.write([empty_bytes(30 * MiB)])
    file.discard()
    assert RemoteDirectory("memory://spooled", {}).read("file") == b"old"


def test_a_password_with_a_quote_is_masked_in_text():
    assert redact_urls("at 'sftp://me:pa'ss@host/run'") == "at 'sftp://me:***@host/run'"
