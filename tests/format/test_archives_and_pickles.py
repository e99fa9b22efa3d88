"""torch's zip archives, and what may be unpickled without trust."""

import collections
import io
import os
import pickle
import random
import zipfile
import zlib

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from dcp_ext import CorruptCheckpointError, UntrustedPickleError
from dcp_ext.compat.internals import StorageInfo
from dcp_ext.format.archive import append_crc, envelope, find_tensor
from dcp_ext.format.metadata import decode_metadata
from dcp_ext.format.values import load_value
from dcp_ext.tensors.views import Layout
from tests.support import weights


def torch_saved(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def test_torch_load_accepts_the_envelope():
    tensor = weights(3, 5)
    head, tail = envelope(tensor.dtype, (3, 5))
    archive = head + tensor.numpy().tobytes() + tail
    assert torch.equal(torch.load(io.BytesIO(archive), weights_only=True), tensor)
    assert (len(head) % 64, len(archive) % 64) == (0, 0)


def test_torch_load_accepts_an_envelope_of_over_4_gib(tmp_path):
    size = (5 << 30) + 3
    head, tail = envelope(torch.uint8, (size,))
    with open(tmp_path / "sparse.pt", "wb") as file:
        file.write(head)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\x07" + tail)
    tensor = torch.load(tmp_path / "sparse.pt", mmap=True, weights_only=True)
    assert (len(tensor), tensor[-1]) == (size, 7)
    with zipfile.ZipFile(tmp_path / "sparse.pt") as archive:
        assert archive.getinfo("a/data/0").file_size == size


def test_a_tensor_is_found_in_torchs_own_archive():
    tensor = weights(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    archive = torch_saved(tensor)
    layout, start = find_tensor(archive[:2048])
    assert layout == Layout(torch.float32, (2, 3, 4, 5), (0, 2, 3, 1))
    assert archive[start : start + layout.size] == tensor.permute(0, 2, 3, 1).numpy().tobytes()


@pytest.mark.parametrize(
    "value", [weights(4, 4)[1:], weights(4).to(torch.cfloat).conj(), weights(3).to_sparse(), [1]]
)
def test_what_is_not_one_dense_tensor_is_left_to_torch_load(value):
    assert find_tensor(torch_saved(value)) is None


def test_crcs_of_parts_join_to_the_crc_of_the_whole():
    data = random.Random(0).randbytes(5000)
    for cut in (0, 1, 3, 4, 777, 5000):
        joined = append_crc(zlib.crc32(data[:cut]), zlib.crc32(data[cut:]), 5000 - cut)
        assert joined == zlib.crc32(data)


class MakesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_metadata_runs_no_code(tmp_path):
    data = pickle.dumps(Metadata({}, planner_data=MakesDirectory(tmp_path / "ran")))
    with pytest.raises(UntrustedPickleError, match="mkdir"):
        decode_metadata(data)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", ["../other", "/absolute", "a/../../b", ""])
def test_metadata_cannot_point_outside_the_checkpoint(path):
    metadata = Metadata({}, storage_data={MetadataIndex("key"): StorageInfo(path, 0, 1)})
    with pytest.raises(CorruptCheckpointError, match="outside"):
        decode_metadata(pickle.dumps(metadata))


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        frozenset("a"),
        (b"", b"\xff", bytearray(b"x"), 1j, range(3), 1 << 4000),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=5),
        collections.Counter({3: 1}),
        np.random.RandomState(0).get_state(),
        (np.float32(1.5), np.str_("é"), np.arange(3, dtype="i2"), np.datetime64("2020-01-01")),
        (torch.arange(3), torch.Size([2]), torch.bfloat16, torch.device("cpu")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_ordinary_values_load_without_trust(value):
    assert repr(load_value(io.BytesIO(torch_saved(value)))) == repr(value)


def test_values_that_could_run_code_are_refused(tmp_path):
    for value in (MakesDirectory(tmp_path / "ran"), np.array([None]), np.zeros(1, "i4,O")):
        with pytest.raises(UntrustedPickleError):
            load_value(io.BytesIO(torch_saved(value)))
    assert not (tmp_path / "ran").exists()


def test_a_class_as_a_value_is_itself_or_refused():
    assert load_value(io.BytesIO(torch_saved([bytes, b"", int]))) == [bytes, b"", int]
    for kind in (np.ndarray, np.dtype):
        with pytest.raises(UntrustedPickleError, match=f"numpy.{kind.__name__}"):
            load_value(io.BytesIO(torch_saved({"kind": kind})))
