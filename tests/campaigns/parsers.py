"""Each parser as a function of bytes, with sound inputs to start from.

Checksums would stop nearly every mutation, so these set them right, as an attacker would.
"""

import io
import pickle
import struct
from pathlib import Path

import torch
import zstandard
from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext import CorruptCheckpointError
from dcp_ext.compat.internals import StorageInfo
from dcp_ext.format import archive, metadata
from dcp_ext.format.archive import envelope
from dcp_ext.format.blocks import (
    Block,
    decode_delta_table,
    decode_footer,
    from_record,
    stock_tensor,
)
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.codec import FRAME_HEADER, Codec, frame_sizes
from dcp_ext.format.differences import decode_block, encode_smallest
from dcp_ext.format.folding import column_count
from dcp_ext.format.manifest import manifest_of
from dcp_ext.format.transform import FRAMED, BlockTransform
from dcp_ext.format.tree_spec import attach_tree_specs, encoded_tree_spec, tree_spec_of
from dcp_ext.tensors.buffers import Arena, as_bytes, checksum, empty_bytes
from tests.support import weights

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("v[12]/*/.metadata"))


def parse_envelope(data):
    if found := archive.find_tensor(data[: archive.HEAD_SIZE]):
        stock_tensor("key", StorageInfo("file", 0, len(data)), *found)


def envelopes():
    for tensor in (weights(2, 3), weights(2, 3, 2, dtype=torch.float8_e5m2).permute(2, 0, 1)):
        stream = io.BytesIO()
        torch.save(tensor, stream)
        yield stream.getvalue()
        yield bytes(tensor.nbytes).join(envelope(tensor.dtype, tuple(tensor.shape)))


def parse_footer(data):
    table = decode_delta_table(as_bytes(data))
    for record in decode_footer(as_bytes(data)).values():
        is_framed = any(block.stored_size != block.raw_size for block in record.blocks)
        location = StorageInfo("file", record.offset, record.stored_size, [FRAMED] * is_framed)
        item = from_record("key", location, record)
        item.blocks_holding(range(1))
        if any(known is not None for known in table.rebuilt_checksums(item)):
            table.base_of(item)


def footers():
    for fixture in FIXTURES:
        manifest = manifest_of(metadata.decode_metadata(fixture.read_bytes()))
        for file in manifest.files if manifest else ():
            yield (fixture.parent / file.name).read_bytes()[file.footer_offset :]


def parse_blocks(data):
    stream = BlockTransform().transform_from(io.BytesIO(data))
    while stream.read(1 << 20):
        pass


def frames():
    for planes in (1, 2, 4, 8):
        for block in (weights(512).numpy().tobytes(), bytes(2048), bytes(8)):
            yield b"".join(map(bytes, Codec().encode(as_bytes(block), planes, Arena(1))))
    for planes in (2, 4, 8):  # Folded, which the writer does only for larger blocks.
        columns = column_count(1024, planes)
        outliers = struct.pack("<BIIB", 56, 1, 3, 0)
        body = bytes(1024 - columns) + outliers + zstandard.compress(bytes(columns // 2))
        yield FRAME_HEADER.pack(2, planes, 1024, len(body)) + body


def parse_stack(data):
    """The checksum comes last, when all frames have been applied."""
    out = empty_bytes(frame_sizes(data)[0])
    try:
        decode_block(Block(1, 0, len(data), 0, len(out), None, 0), as_bytes(data), out, Codec())
    except CorruptCheckpointError as error:
        if "not the one that was saved" not in str(error):
            raise


def stacks():
    for width in (1, 2, 4, 8):
        old = as_bytes(weights(400).numpy().tobytes())
        parts = Codec().encode(old, width, Arena(1))
        for every in (700, 9):
            new = old.copy()
            new[::every] += 1
            [delta] = encode_smallest(new, old, 1600, width, [1600], Codec(), Arena(1), None)
            parts += delta.parts
            old = new
            yield b"".join(map(bytes, parts))


PICKLE, INDEX, MANIFEST, OUTLINE = range(4)


def parse_metadata(data):
    """The first byte picks the layer that the rest stands for."""
    layer, data = (data[0] % 4, data[1:]) if data else (PICKLE, data)
    if layer == PICKLE:
        parsed = metadata.decode_metadata(sealed(data))
    elif layer == INDEX:
        index = zstandard.compress(data)
        trailer = struct.pack("<QQ8s", len(index), checksum([as_bytes(index)]), b"\0index1\n")
        parsed = metadata.decode_metadata(sealed(index + trailer))
    else:
        parsed = Metadata({}, storage_data={})
        if layer == MANIFEST:
            parsed.dcp_ext = {"version": 1, "manifest": zstandard.compress(data)}
        else:
            attach_tree_specs(parsed, [data])
    catalog = Catalog(parsed)
    for key in catalog.per_rank_keys:
        catalog.own_values(key)
    for location in parsed.storage_data.values():
        catalog.copies_of(location)
    catalog.copies_in_rank(1)
    tree_spec_of(parsed, 0)


def sealed(body):
    return body + struct.pack("<Q8s", checksum([as_bytes(body)]), b"dcp_ext\n")


def metadata_files():
    for fixture in FIXTURES:
        data = fixture.read_bytes()
        parsed = pickle.loads(data)
        yield bytes([PICKLE]) + pickle.dumps(parsed, 4)
        if size := metadata.indexed_size(data[-metadata.TAIL_SIZE :]):
            yield bytes([PICKLE]) + data[:-size]
            yield bytes([INDEX]) + zstandard.decompress(data[-size : -metadata.TAIL_SIZE])
            yield bytes([MANIFEST]) + zstandard.decompress(parsed.dcp_ext["manifest"])
            yield bytes([OUTLINE]) + encoded_tree_spec(parsed, 0)


PARSERS = {
    "envelope": (parse_envelope, envelopes),
    "footer": (parse_footer, footers),
    "blocks": (parse_blocks, frames),
    "differences": (parse_stack, stacks),
    "metadata": (parse_metadata, metadata_files),
}
