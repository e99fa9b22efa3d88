"""What tells two replicas apart."""

import pytest
import torch

from dcp_ext.tensors.fingerprints import device_digests, fingerprint_tensors
from tests.support import MiB, weights


@pytest.mark.parametrize(
    "digest",
    [lambda tensor: device_digests([tensor])[0], lambda t: fingerprint_tensors({"": t})[""]],
    ids=["device kernels", "host"],
)
def test_fingerprints_see_bits_and_positions_but_not_strides(digest):
    tensor = weights(33, 7, dtype=torch.bfloat16)
    different = [tensor, tensor.flip(0), tensor.roll(4), -tensor, tensor * 0, tensor.abs() * -0.0]
    assert len(set(map(digest, different))) == len(different)
    assert digest(tensor.t().contiguous().t()) == digest(tensor)


@pytest.mark.parametrize("size", [1, 65_537, 131_072, 17 * MiB + 2])
def test_a_device_sees_each_bit_of_a_tensor_among_others_at_any_offset(size):
    memory = weights(size // 4 + 1).view(torch.uint8)
    tensor, others = memory[1 : size + 1], [weights(0), weights(9)]
    [_, _, digest] = device_digests([*others, tensor])
    assert device_digests([tensor.clone()]) == [digest]
    for at, bit in ((0, 1), (size // 2, 16), (size - 1, 128)):
        (changed := tensor.clone())[at] ^= bit
        assert device_digests([changed]) != [digest]
