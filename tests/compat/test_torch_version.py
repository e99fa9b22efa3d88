"""A torch that is newer than those tested, and one that has changed what dcp_ext relies on."""

import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import _async_thread_executor, format_utils

import dcp_ext
from dcp_ext import CheckpointError, CheckpointWriter
from dcp_ext.compat import torch_version, workarounds
from tests.support import fails_with, loaded, our_warnings, save, weights

CHANGED = "has changed something that dcp_ext .* relies on"


@pytest.mark.parametrize(
    ("version", "count"), [("2.11.0", 0), ("2.16.3+cu130", 0), ("2.17.0a0+git1", 1), ("3.0.0", 1)]
)
def test_only_a_newer_torch_is_warned_of(monkeypatch, version, count):
    monkeypatch.setattr(torch, "__version__", version)
    with our_warnings() as messages:
        torch_version.warn_if_untested()
    assert [version in message for message in messages] == [True] * count


@pytest.mark.slow
def test_a_newer_torch_warns_once_and_a_missing_name_is_explained():
    program = """
import sys, warnings, torch.distributed.checkpoint._traverse as private, torch, dcp_ext
warnings.simplefilter("always", dcp_ext.CheckpointWarning)
torch.__version__ = type(torch.__version__)("2.99.0")
if sys.argv[1:]:
    del private.set_element
dcp_ext.CheckpointWriter, dcp_ext.CheckpointReader, dcp_ext.Checkpointer
"""
    whole, changed = (
        subprocess.run([sys.executable, "-c", program, *extra], capture_output=True, text=True)
        for extra in ([], ["changed"])
    )
    assert (whole.returncode, whole.stderr.count("was tested up to")) == (0, 1)
    last_line = changed.stderr.splitlines()[-1]
    assert "torch 2.99.0 has changed" in last_line
    assert "set_element" in last_line


def test_a_name_that_one_feature_needs_fails_only_that_feature(tmp_path, monkeypatch):
    monkeypatch.delattr(format_utils, "_load_state_dict")
    with pytest.raises(CheckpointError, match=f"{CHANGED}.*_load_state_dict"):
        dcp_ext.install()
    assert dcp.FileSystemWriter.__module__.startswith("torch")
    save({"w": weights(2)}, tmp_path)
    assert loaded({"w": weights(2)}, tmp_path)


def test_a_change_that_would_go_unnoticed_is_an_error(tmp_path, monkeypatch):
    save({"w": weights(2)}, tmp_path)
    for check in (workarounds._check_planning_step, workarounds._check_async_thread_name):
        check.cache_clear()
    pool = _async_thread_executor.ThreadPoolExecutor
    monkeypatch.setattr(_async_thread_executor, "ThreadPoolExecutor", lambda **_: pool(1))
    with fails_with(CheckpointError, f"{CHANGED}.*threads"):
        dcp.async_save({"w": weights(2)}, storage_writer=CheckpointWriter(tmp_path)).result()
    monkeypatch.setattr(workarounds, "load_plain_state", lambda: None)
    with pytest.raises(CheckpointError, match=f"{CHANGED}.*local_step"):
        dcp_ext.CheckpointReader(tmp_path).read_metadata()
