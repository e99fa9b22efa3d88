"""Our names for dtypes, against the safetensors library's."""

import json

import pytest
import safetensors.torch
import torch

from dcp_ext.format.safetensors_header import LENGTH, can_hold, decode_header, encode_header
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.tensors.views import DTYPES


# Creating a tensor of the others warns.
@pytest.mark.parametrize("name", [n for n in DTYPES if n[0] != "q" and n != "complex32"])
def test_a_dtype_is_written_and_read_as_the_library_does(name):
    stub = TensorStub(DTYPES[name], (2, 3))
    tensor = torch.zeros(stub.size, dtype=torch.uint8).view(stub.dtype).view(stub.shape)
    try:
        theirs = safetensors.torch.save({"w": tensor})[LENGTH.size : -stub.size]
    except (KeyError, ValueError, safetensors.SafetensorError):
        assert not can_hold("w", stub)
        return
    ours = encode_header({"w": stub}, {}, [0])[LENGTH.size :]
    assert json.loads(ours)["w"] == json.loads(theirs)["w"]
    read, _ = decode_header(theirs, stub.size).tensors["w"]
    assert can_hold("w", stub)
    assert (read.dtype, read.shape) == (stub.dtype, stub.shape)
