"""What tells two replicas apart."""

import pytest
import torch

from dcp_ext.tensors.fingerprints import device_digest, fingerprint_tensors
from tests.support import weights


@pytest.mark.parametrize(
    "digest",
    [lambda tensor: int(device_digest(tensor)), lambda t: fingerprint_tensors({"": t})[""]],
    ids=["device kernels", "host"],
)
def test_fingerprints_see_bits_and_positions_but_not_strides(digest):
    tensor = weights(33, 7, dtype=torch.bfloat16)
    different = [tensor, tensor.flip(0), tensor.roll(4), -tensor, tensor * 0, tensor.abs() * -0.0]
    assert len(set(map(digest, different))) == len(different)
    assert digest(tensor.t().contiguous().t()) == digest(tensor)
