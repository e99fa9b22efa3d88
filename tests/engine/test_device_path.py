"""The accelerator path's ordering, on host tensors and a stream that runs its copies late."""

import threading

import pytest
import torch

from dcp_ext.engine import pipeline
from dcp_ext.format import codec
from dcp_ext.load import sinks
from dcp_ext.save import data_files as writing
from dcp_ext.tensors import views
from dcp_ext.tensors.buffers import empty_bytes
from tests.support import bits, blank, data_files, load, loaded, sample_state, save, weights

_current = threading.local()


class LateStream:
    """Nothing is copied before `synchronize`, so a buffer used or reused too early shows."""

    def __init__(self, device):
        self.waited_for, self.copies = None, []

    def wait_event(self, event):
        self.waited_for = event

    def __enter__(self):
        assert self.waited_for == "the caller's work"
        _current.stream = self

    def __exit__(self, *_):
        del _current.stream

    def synchronize(self):
        with torch.inference_mode():
            while self.copies:
                destination, source = self.copies.pop(0)
                destination.copy_(source)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_buffers_are_used_only_after_their_copies(tmp_path, monkeypatch, compression, thread_count):
    state = sample_state() | {
        "long": weights(3000, 1100),
        "strided": weights(900, 700).t(),
        "noise": torch.randint(-(2**62), 2**62, (5000,)) * 2 + torch.randint(2, (5000,)),
        "complex": weights(999).to(torch.cdouble),
        "one element, with a stride": weights(4, 4)[2:3, 1],
        "bytes": torch.ones(5000, dtype=torch.bool),
    }
    save(state, tmp_path / "host", compression=compression)
    monkeypatch.setattr(codec, "_SMALLEST_WORTH_FOLDING", float("inf"))  # A device never folds.
    save(state, tmp_path / "host, in planes", compression=compression)
    ready = pipeline.Ready(torch.device("cpu"), "the caller's work")
    monkeypatch.setattr(torch, "Stream", LateStream)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda device: None)
    monkeypatch.setattr(pipeline, "_pinned_bytes", empty_bytes)
    monkeypatch.setattr(views, "_copy", lambda *pair: _current.stream.copies.append(pair))
    for module in (writing, sinks):
        monkeypatch.setattr(module, "caller_event", lambda tensor: ready)
    for module in (writing, views):
        monkeypatch.setattr(module, "memory_of", lambda tensor: None)

    save(state, tmp_path / "device", compression=compression, thread_count=thread_count)
    for name in ("device", "host"):
        targets = blank(state) | {"one element, with a stride": torch.zeros(4, 4)[2:3, 1]}
        load(targets, tmp_path / name, thread_count=thread_count)
        assert bits(targets) == bits(state)
    # So the planes that torch splits and joins are those that numpy does.
    on_host, on_device = (data_files(tmp_path / name)[0] for name in ("host, in planes", "device"))
    assert hash(on_host.read_bytes()) == hash(on_device.read_bytes())
    monkeypatch.undo()
    assert loaded(state, tmp_path / "device") == bits(state)
