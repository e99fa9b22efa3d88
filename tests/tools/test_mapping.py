"""`open_checkpoint`, on every kind of source."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import CorruptCheckpointError, open_checkpoint, save_full
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.support import MiB, bits, bytes_read, data_files, flip_bit, save, weights

TENSORS = {"net.big": weights(2048, 1024), "net.step": torch.tensor(3), "net.none": weights(0, 2)}
NESTED = {"net": {key[4:]: value for key, value in TENSORS.items()}, "epoch": (1, 2)}
WRITERS = {
    "ours": lambda path: save(NESTED, path, compression="zstd"),
    "stock": lambda path: dcp.save(NESTED, checkpoint_id=path),
    "model": lambda path: save_full(path, TENSORS, max_shard_size=MiB),
    "a.safetensors": lambda path: save_file(TENSORS, path),
    "a.pt": lambda path: torch.save(NESTED, path),
}
INDEXES = [
    0,
    -1,
    slice(5, 9),
    (..., 3),
    (slice(None, None, 500), slice(-4, None)),
    slice(9, 2),
    (1, 2),
]


@pytest.mark.parametrize("kind", WRITERS)
def test_values_and_slices_are_read_only_when_asked_for(tmp_path, kind):
    WRITERS[kind](tmp_path / kind)
    opened = open_checkpoint(tmp_path / kind)
    with bytes_read() as counts:
        big = opened.lazy("net.big")
        assert (big.shape, big.dtype, "net.big" in opened) == ((2048, 1024), torch.float32, True)
        assert not counts
        assert bits(big[1000:1010]) == bits(TENSORS["net.big"][1000:1010])
        one_block = 4 * MiB if kind == "ours" else MiB  # of the tensor's 8 MiB
        assert sum(counts) < 1.1 * one_block
    assert bits({key: opened[key] for key in opened if opened.is_tensor(key)}) == bits(TENSORS)
    assert opened.get("epoch", (1, 2)) == (1, 2)
    for index in INDEXES:
        assert bits(big[index]) == bits(TENSORS["net.big"][index])
    opened["net.big"].zero_()
    assert opened["net.big"].any()
    for index, error in (
        (2048, IndexError),
        ([1, 2], TypeError),
        (slice(None, None, -1), ValueError),
    ):
        with pytest.raises(error):
            big[index]
    with pytest.raises(KeyError):
        opened["absent"]


def on_own_disks(rank, root):
    sharded = distribute_tensor(TENSORS["net.big"], cpu_mesh(2), [Shard(1)])
    save({"w": sharded}, root / str(rank))


def test_nodes_directories_open_together_and_damage_is_an_error(tmp_path):
    run_ranks(2, on_own_disks, tmp_path)
    opened = open_checkpoint([tmp_path / "0", tmp_path / "1"])
    assert bits(opened.lazy("w")[7, 500:520]) == bits(TENSORS["net.big"][7, 500:520])
    flip_bit(data_files(tmp_path / "1")[0], MiB)
    with pytest.raises(CorruptCheckpointError, match="checksum"):
        opened["w"]
