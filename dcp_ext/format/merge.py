"""Joins the per-rank metadata of a `use_collectives=False` save into one `Metadata`."""

import dataclasses

import msgspec
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)

from dcp_ext.format.catalog import Catalog, own_alias, replica_alias
from dcp_ext.format.manifest import with_manifest
from dcp_ext.format.tree_spec import attach_tree_specs, encoded_tree_spec


def merge_rank_metadata(by_rank: dict[int, Catalog]) -> Metadata:
    """Returns one `Metadata` for all ranks, in which the lowest rank's item is the original.

    The ranks never compared values, so a whole value that several stored counts as each one's own.
    """
    parts = [(rank, by_rank[rank].metadata) for rank in sorted(by_rank)]
    merged = dataclasses.replace(parts[0][1], state_dict_metadata={}, storage_data={})
    if all(isinstance(part.planner_data, dict) for _, part in parts):
        merged.planner_data = {
            key: path for _, part in parts for key, path in part.planner_data.items()
        }
    for rank, part in parts:
        for key, entry in part.state_dict_metadata.items():
            _add(merged, rank, part, key, entry)

    tree_specs = {rank: encoded_tree_spec(part, 0) for rank, part in parts}
    ranks = range(min(max(tree_specs) + 1, 1 << 20))  # A file's name may claim any rank.
    attach_tree_specs(merged, [tree_specs.get(rank) for rank in ranks])

    manifests = [manifest for rank, _ in parts if (manifest := by_rank[rank].manifest)]
    if not manifests:
        return merged
    files = [file for manifest in manifests for file in manifest.files]
    return with_manifest(merged, msgspec.structs.replace(manifests[0], files=files))


def _is_whole(entry: STORAGE_TYPES) -> bool:
    if not isinstance(entry, TensorStorageMetadata):
        return True
    return [chunk.sizes for chunk in entry.chunks] == [entry.size]


def _add(merged: Metadata, rank: int, part: Metadata, key: str, entry: STORAGE_TYPES) -> None:
    """Adds one rank's entry: as new chunks, as replicas of known ones, or as its own value."""
    known = merged.state_dict_metadata.get(key)
    is_own_value = known is not None and _is_whole(known) and _is_whole(entry)
    if not isinstance(entry, TensorStorageMetadata):
        merged.state_dict_metadata.setdefault(key, entry)
        index = own_alias(key, rank, None) if known else MetadataIndex(key)
        merged.storage_data[index] = part.storage_data[MetadataIndex(key)]
        return
    if known is None:
        known = merged.state_dict_metadata[key] = dataclasses.replace(entry, chunks=[])
    for chunk in entry.chunks:
        index = MetadataIndex(key, chunk.offsets)
        location = part.storage_data[index]
        if is_own_value:
            merged.storage_data[own_alias(key, rank, entry.size)] = location
        elif not isinstance(known, TensorStorageMetadata) or known.size != entry.size:
            raise ValueError(f"the ranks' shards of {key!r} belong to different tensors")
        elif entry.size.numel() and not chunk.sizes.numel():
            continue  # An empty shard may share its offset with one that holds data.
        elif index not in merged.storage_data:
            merged.storage_data[index] = location
            known.chunks.append(chunk)
        elif chunk in known.chunks:
            merged.storage_data[replica_alias(index, rank)] = location
        else:
            raise ValueError(f"the ranks' shards of {key!r} overlap")
