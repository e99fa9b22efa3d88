"""Damage gives an error that names it."""

import os
import pickle
import random
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from dcp_ext import (
    CheckpointNotFoundError,
    CheckpointReader,
    CorruptCheckpointError,
    UnfinishedCheckpointError,
    UnsupportedFormatError,
)
from tests.format.encoding import encode_metadata
from tests.support import (
    MiB,
    bits,
    blank,
    bytes_read,
    fails_with,
    flip_bit,
    load,
    loaded,
    sample_state,
    save,
    warns,
    weights,
)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_flipped_bit_anywhere_is_caught(tmp_path, compression):
    state = {"w": weights(500), "empty": torch.zeros(0), "step": 3}
    save(state, tmp_path, compression=compression)
    rng = random.Random(0)
    # No load reads the envelope of an empty tensor.
    empty = (
        CheckpointReader(tmp_path)
        .read_metadata()
        .storage_data[dcp.metadata.MetadataIndex("empty", [0])]
    )
    for file in tmp_path.iterdir():
        for offset in range(0, file.stat().st_size, 13):
            if file.name == empty.relative_path and 0 <= offset - empty.offset < empty.length:
                continue
            bit = rng.randrange(8)
            flip_bit(file, offset, bit)
            with fails_with(CorruptCheckpointError, file.name):
                loaded(state, tmp_path)
            flip_bit(file, offset, bit)


def test_the_error_names_file_key_and_block(tmp_path):
    save({"w": weights(3 * MiB // 4)}, tmp_path)
    flip_bit(tmp_path / "__0_0.distcp", 2 * MiB + 5000)
    with fails_with(CorruptCheckpointError, r"Block 3 of 'w' in .*__0_0.distcp.* partly loaded"):
        load({"w": torch.zeros(3 * MiB // 4)}, tmp_path)


@pytest.mark.parametrize("value", [weights(500), weights(2 * MiB), "x" * 3000], ids=range(3))
def test_a_stock_checkpoint_is_checked_by_its_crcs(tmp_path, value):
    dcp.save({"w": value}, checkpoint_id=tmp_path)
    flip_bit(tmp_path / "__0_0.distcp", 1500)
    with fails_with(CorruptCheckpointError, "'w'.*CRC"):
        loaded({"w": value}, tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file, older: file.unlink(), ""),
        (lambda file, older: os.truncate(file, 100), "cut short"),
        (lambda file, older: shutil.copy(older, file), "another rank or save"),
    ],
    ids=["missing", "truncated", "stale"],
)
def test_a_wrong_file_is_named_before_the_target_is_touched(tmp_path, damage, cause):
    for seed in (0, 1):
        state = {key: weights(9, seed=seed) for key in "ab"}
        save(state, tmp_path / str(seed), single_file_per_rank=False)
    damage(tmp_path / "1" / "__0_1.distcp", tmp_path / "0" / "__0_1.distcp")
    target = blank(state)
    with fails_with(CorruptCheckpointError, f"__0_1.distcp.*{cause}"):
        load(target, tmp_path / "1")
    assert bits(target) == bits(blank(state))


def test_absent_metadata_says_why(tmp_path):
    save(sample_state(), tmp_path / "step-5")
    with pytest.raises(CheckpointNotFoundError, match="does not exist"):
        CheckpointReader(tmp_path / "typo").read_metadata()
    with fails_with(CheckpointNotFoundError, "'step-5'"):
        load(sample_state(), tmp_path)
    (tmp_path / "step-5" / ".metadata").unlink()
    with fails_with(UnfinishedCheckpointError, "not finished"):
        load(sample_state(), tmp_path / "step-5")


def test_metadata_that_lost_its_checksum_does_not_pass_for_stocks(tmp_path):
    save(sample_state(), tmp_path)
    os.truncate(tmp_path / ".metadata", (tmp_path / ".metadata").stat().st_size - 16)
    with pytest.raises(CorruptCheckpointError, match="lost its checksum"):
        CheckpointReader(tmp_path).read_metadata()


def test_a_newer_format_is_refused_by_name(tmp_path):
    save(sample_state(), tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.dcp_ext["version"] = 3
    (tmp_path / ".metadata").write_bytes(encode_metadata(metadata))
    with pytest.raises(UnsupportedFormatError, match="version 3"):
        CheckpointReader(tmp_path).read_metadata()


def test_only_the_blocks_needed_are_read(tmp_path):
    save({"big": weights(4 * MiB), "small": weights(10)}, tmp_path)
    with bytes_read() as counts, warns("not loaded: 'big'"):
        report = load({"small": torch.zeros(10)}, tmp_path)
    assert sum(counts) == report.own_bytes < 2000
