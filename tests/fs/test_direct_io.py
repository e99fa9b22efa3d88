"""Saves that bypass the page cache."""

import errno
import fcntl
import os

import pytest

from benchmarks.direct_io import cached_bytes
from dcp_ext import StorageError
from tests.runs import restored, run_of
from tests.support import MiB, bits, data_files, fails_with, loaded, our_warnings, save, weights


def state_of(size):
    return {"a": weights(size), "b": weights(size + 1, seed=1), "note": "of an odd length"}


@pytest.mark.parametrize("size", [0, 511, 9 * MiB])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_the_files_are_those_of_a_buffered_save(tmp_path, size, compression):
    options = {"compression": compression, "thread_count": 2, "memory_limit": 32 * MiB + 1}
    contents = []
    for name in ("buffered", "direct"):
        save(state_of(size), tmp_path / name, direct_io=name == "direct", **options)
        contents.append([hash(file.read_bytes()) for file in data_files(tmp_path / name)])
    assert contents[0] == contents[1]


def test_next_to_nothing_stays_in_the_page_cache(tmp_path):
    save(state_of(4 * MiB), tmp_path, direct_io=True)
    with open(data_files(tmp_path)[0], "rb") as file:
        try:
            fcntl.fcntl(file, 1034)  # F_GET_SEALS
        except OSError:
            assert cached_bytes(tmp_path) < MiB
        else:
            pytest.skip("the temporary directory is in memory")


def refusing_flag(patch):
    real = fcntl.fcntl

    def refuse(descriptor, command, argument=0):
        if command == fcntl.F_SETFL and argument & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, command, argument)

    patch.setattr(fcntl, "fcntl", refuse)


def refusing_writes(patch, number=errno.EINVAL):
    real = os.write

    def refuse(descriptor, data):
        if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            return real(descriptor, data)
        if len(data) > 4096 and not os.lseek(descriptor, 0, os.SEEK_CUR):
            return real(descriptor, data[:4096])
        raise OSError(number, os.strerror(number))

    patch.setattr(os, "write", refuse)


@pytest.mark.parametrize("refuse", [refusing_flag, refusing_writes])
def test_a_refusal_gives_one_warning_and_an_ordinary_save(tmp_path, monkeypatch, refuse):
    refuse(monkeypatch)
    with our_warnings() as messages:
        save(state := state_of(9 * MiB), tmp_path, direct_io=True)
    assert ["refuses direct I/O" in each for each in messages] == [True]
    assert loaded(state, tmp_path) == bits(state)


def test_a_full_disk_is_no_refusal(tmp_path, monkeypatch):
    refusing_writes(monkeypatch, errno.ENOSPC)
    with fails_with(StorageError, "No space left"):
        save(state_of(MiB), tmp_path, direct_io=True)
    assert not data_files(tmp_path)


def test_a_run_takes_the_option_and_a_url_has_no_use_for_it(tmp_path):
    run_of(tmp_path / "run", [1, 2], direct_io=True, mirror=f"memory://{tmp_path}").close()
    assert restored(tmp_path / "run") == restored(f"memory://{tmp_path}") == 2
