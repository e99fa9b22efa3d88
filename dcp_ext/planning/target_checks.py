"""Loads a read into a temporary tensor where the values must be looked at before they count."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.errors import warn
from dcp_ext.tensors.casts import check_cast, may_lose
from dcp_ext.tensors.fingerprints import fingerprint_tensors
from dcp_ext.tensors.ties import find_ties


def risky_casts(
    state_dict: Mapping[str, Any], items: Sequence[ReadItem], metadata: Metadata, skip: Set[str]
) -> dict[str, torch.dtype]:
    """The saved dtype of each key whose values may not fit its target's."""
    return {
        item.dest_index.fqn: entry.properties.dtype
        for item in items
        if item.storage_index.fqn not in skip
        and isinstance(
            entry := metadata.state_dict_metadata[item.storage_index.fqn], TensorStorageMetadata
        )
        and isinstance(target := state_dict[item.dest_index.fqn], torch.Tensor)
        and may_lose(entry.properties.dtype, target.dtype)
    }


class TiedTargets:
    """Of keys that share a target, the last is loaded, and the others are only compared with it."""

    def __init__(self, state_dict: Mapping[str, Any], items: Sequence[ReadItem]) -> None:
        keys = (item.dest_index.fqn for item in reversed(items) if item.type == LoadItemType.TENSOR)
        self.winners = find_ties({key: state_dict[key] for key in keys})
        self._reads_left: Counter[str] = Counter()
        self._seen: dict[str, list[tuple[str, torch.Tensor, int]]] = defaultdict(list)

    def without_repeats(self, items: list[ReadItem], metadata: Metadata) -> list[ReadItem]:
        """Drops the reads of a key that was stored as the very bytes of its winner."""
        if not self.winners:
            return items
        reads: dict[str, set[Hashable]] = defaultdict(set)
        involved = {*self.winners, *self.winners.values()}
        for item in items:
            if item.dest_index.fqn in involved:
                at = metadata.storage_data.get(item.storage_index)
                address = (at.relative_path, at.offset) if isinstance(at, StorageInfo) else object()
                reads[item.dest_index.fqn].add((address, item.storage_offsets, item.dest_offsets))
        repeats = {key for key, winner in self.winners.items() if reads[key] == reads[winner]}
        self.winners = {key: winner for key, winner in self.winners.items() if key not in repeats}
        items = [item for item in items if item.dest_index.fqn not in repeats]
        self._reads_left.update(filter(None, map(self._group_of, items)))
        return items

    def commit(self, read: ReadItem, target: torch.Tensor, temporary: torch.Tensor | None) -> None:
        if (winner := self._group_of(read)) is None:
            return
        if temporary is not None:
            self._seen[winner].append((read.dest_index.fqn, target, _fingerprint(temporary)))
        self._reads_left[winner] -= 1
        if not self._reads_left[winner]:
            seen = self._seen.pop(winner, [])
            for key in {key for key, part, saved in seen if _fingerprint(part) != saved}:
                warn(
                    f"{key!r} and {winner!r} are one tensor in the state dict, but were saved "
                    f"with different values. It gets those of {winner!r}."
                )

    def _group_of(self, read: ReadItem) -> str | None:
        key = read.dest_index.fqn
        return self.winners.get(key, key if key in self.winners.values() else None)


def _fingerprint(tensor: torch.Tensor) -> int:
    return fingerprint_tensors({"": tensor.detach().cpu()})[""]


class TemporaryTargets:
    """Sits between a planner's `resolve_tensor` and its `commit_tensor`."""

    def __init__(self, ties: TiedTargets, casts: Mapping[str, torch.dtype]) -> None:
        self._ties, self._casts = ties, casts
        self._targets: dict[int, torch.Tensor] = {}  # by the id of their read

    def involves(self, key: str) -> bool:
        return key in self._casts or key in self._ties.winners

    def resolve(self, read: ReadItem, target: torch.Tensor) -> torch.Tensor:
        key = read.dest_index.fqn
        if target.is_quantized:
            temporary = target.clone()  # Stock's reader would give the saved scale to a view alone.
        elif self.involves(key):
            dtype = self._casts.get(key, target.dtype)
            temporary = torch.empty(target.shape, dtype=dtype, device="cpu")
        else:
            return target
        self._targets[id(read)] = target
        return temporary

    def commit(self, read: ReadItem, tensor: torch.Tensor) -> None:
        key, target = read.dest_index.fqn, self._targets.pop(id(read), None)
        if target is None:
            self._ties.commit(read, tensor, None)
            return
        if key in self._casts:
            check_cast(key, target.dtype, tensor)
        if key in self._ties.winners:
            self._ties.commit(read, target, tensor.to(target.dtype))
            return
        with torch.no_grad():
            target.copy_(tensor)
        self._ties.commit(read, target, None)
