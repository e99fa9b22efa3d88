"""Files that were made to do harm, with checksums that fit."""

import dataclasses
import os
import pickle
import resource

import msgspec
import pytest
import torch
import zstandard
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from dcp_ext import CheckpointReader, CorruptCheckpointError, StateMismatchError
from dcp_ext.format.codec import FRAME_HEADER, Codec
from dcp_ext.format.manifest import manifest_of, with_manifest
from dcp_ext.format.metadata import MAX_METADATA_SIZE, decode_metadata
from dcp_ext.tensors.buffers import as_bytes, empty_bytes
from tests.format.encoding import encode_metadata
from tests.ranks import run_ranks
from tests.support import MiB, bits, bytes_read, fails_with, load, loaded, save, weights

CLASS = b"ctorch.distributed.checkpoint.metadata\nMetadata\n"
PICKLES = {
    "memo": b"\x80\x04Nr\xff\xff\xff\x7f.",
    "nests deeper": b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.",
    "expands": b"\x80\x04})q\x00" + b"h\x00\x86q\x00" * 100 + b"Ns.",
    "changes a class": b"\x80\x02" + CLASS + b"N}X\x07\x00\x00\x00versionK\x07s\x86b.",
    "cycle": b"\x80\x04]q\x00h\x00a.",
    "broken frame": b"\x80\x04\x95\x02" + bytes(7) + b"\x8c\x03abc.",
    "cut short": b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b".",
}


def refusals(rank, root):
    in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 200 * MiB, -1))
    for cause in os.listdir(root):
        with pytest.raises(CorruptCheckpointError, match=f"metadata': .*{cause}"):
            CheckpointReader(root / cause).read_metadata()
    assert Metadata.version is None


def test_metadata_past_a_limit_is_refused_under_a_cap_on_memory(tmp_path):
    bomb = Metadata({}, storage_data={})
    bomb.dcp_ext = {"version": 1, "manifest": zstandard.compress(bytes(1025 * MiB), 1)}
    files = PICKLES | {"unpacks to more": encode_metadata(bomb), "larger than the limit": b""}
    for cause, data in files.items():
        (tmp_path / cause).mkdir()
        (tmp_path / cause / ".metadata").write_bytes(data)
    os.truncate(tmp_path / "larger than the limit" / ".metadata", MAX_METADATA_SIZE + 1)
    run_ranks(1, refusals, tmp_path)


def test_a_block_may_not_declare_a_vast_size():
    with pytest.raises(CorruptCheckpointError, match="declares"):
        Codec().decode(as_bytes(FRAME_HEADER.pack(1, 2, 1 << 31, 0)), empty_bytes(8))


def rewrite(path, change):
    metadata = pickle.loads((path / ".metadata").read_bytes())
    (path / ".metadata").write_bytes(encode_metadata(change(metadata) or metadata))


def pointing_by_location(metadata):
    metadata.storage_data[MetadataIndex("w", [0])].relative_path = "../other/__0_0.distcp"


def pointing_by_manifest(metadata):
    manifest = manifest_of(metadata)
    outside = msgspec.structs.replace(manifest.files[0], name="../other/__0_0.distcp")
    return with_manifest(metadata, msgspec.structs.replace(manifest, files=[outside]))


@pytest.mark.parametrize("change", [pointing_by_location, pointing_by_manifest])
def test_nothing_outside_the_checkpoint_is_read_or_removed(tmp_path, change):
    state = {"w": weights(9)}
    for name in ("hostile", "other"):
        save(state, tmp_path / name)
    rewrite(tmp_path / "hostile", change)
    with fails_with(CorruptCheckpointError, "outside"):
        load(state, tmp_path / "hostile")
    save(state, tmp_path / "hostile")
    assert loaded(state, tmp_path / "other") == bits(state)


def test_chunks_that_overlap_do_not_pass_for_full_coverage(tmp_path):
    def halves_at_one_place(metadata):
        entry = metadata.state_dict_metadata["w"]
        entry.chunks = [dataclasses.replace(entry.chunks[0], sizes=torch.Size([4]))] * 2

    save({"w": weights(8)}, tmp_path)
    rewrite(tmp_path, halves_at_one_place)
    with fails_with(StateMismatchError, "only part"):
        load({"w": torch.zeros(8)}, tmp_path)


def test_the_index_says_what_the_pickle_says_and_a_load_reads_only_it(tmp_path):
    state = {f"{n} {'long' * 500} \ud800": weights(n % 3, 2) for n in range(1200)} | {"n": 1}
    save(state, tmp_path, compression="zstd")
    data = (tmp_path / ".metadata").read_bytes()
    by_stock, by_index = pickle.loads(data), decode_metadata(data)
    assert vars(by_stock) == vars(by_index) | {"storage_data": dict(by_index.storage_data)}
    with bytes_read() as counts:
        assert type(CheckpointReader(tmp_path).read_metadata().storage_data) is dict
    assert 0 < sum(counts) < len(data) / 20
