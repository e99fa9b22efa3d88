"""Tensors that several meshes hold under one key, as expert-parallel groups do.

Equal ones are stored once. Otherwise the lowest mesh keeps the key, and each other's tensor is
stored under a key of its own, which names its lowest rank.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dcp_ext.distributed.collective import RankGroup
from dcp_ext.errors import StateMismatchError, some_of, warn
from dcp_ext.format.catalog import Catalog, mesh_key
from dcp_ext.planning.replicas import RankStateInfo, differing_keys
from dcp_ext.tensors.shards import HOW_TO_DECLARE, Meshes


def keys_by_mesh(infos: Sequence[RankStateInfo]) -> list[dict[str, str]]:
    """For each rank, the keys that its mesh stores under another."""
    held: dict[str, dict[int, set[object]]] = defaultdict(lambda: defaultdict(set))
    declared: dict[tuple[str, object], int] = {}
    for of_rank in infos:
        for key, shards in of_rank.shard_fingerprints.items():
            if key in of_rank.meshes:
                held[key][of_rank.meshes[key]].update(shards.items())
            elif any(declared.setdefault((key, at), each) != each for at, each in shards.items()):
                raise StateMismatchError(
                    f"Cannot save {key!r}: two ranks declare a shard at the same global_offsets, "
                    "but its size or its values differ between them."
                )
    # A plain tensor beside other ranks' sharded ones is on a mesh of one.
    mesh_of = [of_rank.meshes for of_rank in infos]
    for rank, of_rank in enumerate(infos):
        for key in held.keys() & of_rank.fingerprints.keys():
            mesh_of[rank] = mesh_of[rank] | {key: of_rank.rank}
            held[key][of_rank.rank].add(of_rank.fingerprints[key])
    lowest = {
        key: min(meshes)
        for key, meshes in held.items()
        if any(each != meshes[min(meshes)] for each in meshes.values())
    }
    return [
        {key: mesh_key(key, own[key]) for key in own.keys() & lowest if own[key] != lowest[key]}
        for own in mesh_of
    ]


def warn_of_own_parameters(infos: Sequence[RankStateInfo]) -> None:
    parameters = frozenset[str]().union(*(of_rank.parameters for of_rank in infos))
    if keys := parameters and parameters & differing_keys(infos).union(*keys_by_mesh(infos)):
        warn(
            f"The parameters {some_of(sorted(keys))} have different values on different ranks "
            f"under one name, so only the same ranks will get them back. {HOW_TO_DECLARE}"
        )


class MeshRead(NamedTuple):
    key: str
    mesh: int
    saved_key: str


class MeshChoice:
    """Gives each target the tensor of the mesh that had the same lowest rank, or else the first."""

    def __init__(self, catalog: Catalog, group: RankGroup) -> None:
        self.reads: list[MeshRead] = []
        self._keys, self._meshes = catalog.mesh_keys, Meshes(group.job_ranks)
        self._rank = group.rank

    def saved_key(self, key: str, target: object) -> str:
        if key not in self._keys:
            return key
        mesh, _ = self._meshes.of(target) or (self._rank, 1)
        own = mesh_key(key, mesh)
        self.reads.append(read := MeshRead(key, mesh, own if own in self._keys[key] else key))
        return read.saved_key


def check_meshes(reads: Iterable[MeshRead], saved: Mapping[str, set[str]]) -> None:
    """Raises unless each saved mesh's tensor goes to exactly one mesh."""
    chosen: dict[str, dict[int, str]] = defaultdict(dict)
    for key, mesh, saved_key in reads:
        chosen[key][mesh] = saved_key
    keys = [
        key
        for key, by_mesh in chosen.items()
        if sorted(by_mesh.values()) != sorted([key, *saved.get(key, ())])
    ]
    if keys:
        raise StateMismatchError(
            f"Each mesh saved a tensor of its own under {some_of(keys)}, and other meshes are "
            "loading them, so some would be lost or repeated. Load them on the meshes that saved "
            f"them, or leave them out. {HOW_TO_DECLARE}"
        )
