import errno
import os
import re
import tempfile
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

from dcp_ext.fs import huge_pages
from dcp_ext.tensors.buffers import MiB
from tests.support import bits, blank, data_files, loaded, save, weights

pytestmark = pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="there is no /dev/shm")


@pytest.fixture
def in_memory(monkeypatch):
    monkeypatch.setattr(huge_pages, "_SLOW", float("inf"))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        with open(f"{directory}/probe", "wb") as probe:
            os.unlink(probe.name)
            if huge_pages._collapse(probe.fileno(), 0, huge_pages.HUGE_PAGE) is None:
                pytest.skip("/dev/shm is small, or this kernel gives it no huge pages")
        yield Path(directory)


@pytest.fixture
def state():
    return {"a": weights(2500, 1001), "b": weights(2300, 1001), "step": 3}


def huge_bytes():
    return 1024 * int(re.findall(r"ShmemHugePages: +(\d+)", Path("/proc/meminfo").read_text())[0])


def data_of(path):
    return [file.read_bytes() for file in data_files(path)]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_files_on_tmpfs_have_the_same_bytes_as_elsewhere(in_memory, tmp_path, state, compression):
    for path in (in_memory, tmp_path):
        save(state, path, compression=compression)
    assert data_of(in_memory) == data_of(tmp_path)
    assert loaded(state, in_memory) == bits(state)


def test_files_on_tmpfs_get_huge_pages_and_stock_reads_them(in_memory, state):
    before = huge_bytes()
    save(state, in_memory)
    assert huge_bytes() - before >= 16 * MiB
    assert str(in_memory) not in Path("/proc/self/maps").read_text()
    target = blank(state)
    dcp.load(target, checkpoint_id=in_memory)
    assert bits(target) == bits(state)


def test_a_kernel_that_declines_is_asked_once(in_memory, state, monkeypatch):
    asked = []
    monkeypatch.setattr(huge_pages._libc, "madvise", lambda *request: asked.append(request) or -1)
    save(state, in_memory, compression="zstd")
    assert len(asked) == 1
    assert loaded(state, in_memory) == bits(state)


def test_slow_requests_get_rarer_and_harm_no_data(in_memory, monkeypatch):
    monkeypatch.setattr(huge_pages, "_SLOW", 0)
    monkeypatch.setattr(huge_pages, "_FIRST_GAP", 8 * MiB)
    starts, collapse = [], huge_pages._collapse

    def watching(descriptor, start, stop):
        starts.append(start // MiB)
        return collapse(descriptor, start, stop)

    monkeypatch.setattr(huge_pages, "_collapse", watching)
    state = {"large": weights(12 * MiB)}
    save(state, in_memory)
    assert starts == [0, 10, 44]
    assert loaded(state, in_memory) == bits(state)


def test_a_save_that_fits_does_not_fail_for_want_of_pages_ahead(in_memory, state, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    save(state, in_memory)
    assert loaded(state, in_memory) == bits(state)


def test_files_on_a_disk_are_only_appended_to(tmp_path, state, monkeypatch):
    with tempfile.TemporaryFile(dir=tmp_path) as probe:
        if huge_pages._is_in_memory(probe.fileno()):
            pytest.skip("the temporary directory is on tmpfs")
    for name in ("pwrite", "ftruncate"):
        monkeypatch.delattr(os, name)
    save(state, tmp_path)
    assert loaded(state, tmp_path) == bits(state)
