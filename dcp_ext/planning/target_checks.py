"""The checks that need to see a read's values: that they survive a cast, and fit a tied target.

Such a read is loaded into a temporary tensor. The checks sit between the reader and the planner's
`resolve_tensor` and `commit_tensor`, so they hold whatever a subclass does in those.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.compat.workarounds import saved_key_of
from dcp_ext.errors import StateMismatchError, located
from dcp_ext.format.catalog import Catalog
from dcp_ext.tensors.casts import check_cast, may_lose
from dcp_ext.tensors.fingerprints import fingerprint_tensors
from dcp_ext.tensors.ties import find_ties, lies_in

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class TargetChecks:
    """Of keys that share a target, the last is the *winner*. The others are only compared with it.

    `items` are all of this rank's reads.
    """

    def __init__(
        self,
        state_dict: Mapping[str, Any],
        items: Sequence[ReadItem],
        catalog: Catalog,
        *,
        checks_casts: bool,
    ) -> None:
        self._state_dict, self._catalog, self._checks_casts = state_dict, catalog, checks_casts
        keys = (item.dest_index.fqn for item in reversed(items) if item.type == LoadItemType.TENSOR)
        self._winners = find_ties({key: state_dict.get(key) for key in keys})
        self._targets: dict[int, torch.Tensor] = {}  # of the temporary tensors, by their read's id
        self._seen: dict[str, list[_Seen]] = defaultdict(list)  # by winner
        self._count_reads(items)

    @property
    def are_needed(self) -> bool:
        plain = (each for each in self._state_dict.values() if type(each) in _PLAIN_TENSORS)
        return self._checks_casts or bool(self._winners) or any(each.is_quantized for each in plain)

    def without_repeats(self, items: list[ReadItem]) -> list[ReadItem]:
        """Drops the reads of a key that was stored as the very bytes of its winner."""
        if not self._winners:
            return items
        reads: dict[str, set[Hashable]] = defaultdict(set)
        for item in items:
            if item.dest_index.fqn in self._groups:
                at = self._catalog.metadata.storage_data.get(item.storage_index)
                address = (at.relative_path, at.offset) if isinstance(at, StorageInfo) else object()
                place = item.dest_index.offset, item.dest_offsets
                reads[item.dest_index.fqn].add((address, item.storage_offsets, place))
        repeats = {key for key, winner in self._winners.items() if reads[key] == reads[winner]}
        self._winners = {key: winner for key, winner in self._winners.items() if key not in repeats}
        items = [item for item in items if item.dest_index.fqn not in repeats]
        self._count_reads(items)
        return items

    def resolve(self, read: ReadItem, target: torch.Tensor) -> torch.Tensor:
        """What the reader is to fill, given what the planner has resolved."""
        saved = self._risky_dtype(read, target)
        if target.is_quantized:
            temporary = target.clone()  # Stock's reader would give the saved scale to a view alone.
        elif saved or self._is_winners(read, target):
            temporary = torch.empty(target.shape, dtype=saved or target.dtype, device="cpu")
        else:
            return target
        self._targets[id(read)] = target
        return temporary

    def commit(self, read: ReadItem, filled: torch.Tensor) -> torch.Tensor:
        """What the planner is to commit, given what the reader has filled."""
        target = self._targets.pop(id(read), filled)
        if target is not filled:
            check_cast(read.dest_index.fqn, filled, target.dtype)
            if self._is_winners(read, target):
                filled = filled.to(target.dtype)
            else:
                with torch.no_grad():
                    filled = target.copy_(filled)
        if winner := self._groups.get(read.dest_index.fqn):
            self._compare(winner, read, filled, target)
        return filled

    def _count_reads(self, items: Sequence[ReadItem]) -> None:
        self._groups = self._winners | {winner: winner for winner in self._winners.values()}
        keys = (item.dest_index.fqn for item in items) if self._groups else ()
        self._reads_left = Counter(self._groups[key] for key in keys if key in self._groups)

    def _risky_dtype(self, read: ReadItem, target: torch.Tensor) -> torch.dtype | None:
        """The saved one, if it is known and its values may not fit the target's."""
        if not self._checks_casts:
            return None
        entry = self._catalog.tensor_entry(key := saved_key_of(read.storage_index))
        if entry is None or key in self._catalog.per_rank_keys:
            return None
        return entry.properties.dtype if may_lose(entry.properties.dtype, target.dtype) else None

    def _is_winners(self, read: ReadItem, target: torch.Tensor) -> bool:
        """A subclass may resolve a tied key to other memory."""
        key = read.dest_index.fqn
        return key in self._winners and lies_in(target, self._state_dict[self._winners[key]])

    def _compare(
        self, winner: str, read: ReadItem, values: torch.Tensor, target: torch.Tensor
    ) -> None:
        box = read.dest_index.offset, tuple(read.dest_offsets), tuple(read.lengths)
        part = target if self._is_winners(read, target) else None
        self._seen[winner].append(_Seen(read.dest_index.fqn, box, _fingerprint(values), part))
        self._reads_left[winner] -= 1
        if self._reads_left[winner]:
            return
        seen = self._seen.pop(winner)
        of_winner = {each.box: each.fingerprint for each in seen if each.key == winner}
        if key := next((each.key for each in seen if each.differs(of_winner)), None):
            error = StateMismatchError(
                f"{key!r} and {winner!r} are one tensor in the state dict, but were saved with "
                "different values. The state dict is now partly loaded. Give each a tensor of its "
                "own, or leave one of them out."
            )
            raise located(error, key=key)


class _Seen(NamedTuple):
    """One read of a tied key."""

    key: str
    box: Hashable
    fingerprint: int
    part: torch.Tensor | None  # of the winner's memory, if the read was not written there

    def differs(self, of_winner: Mapping[Hashable, int]) -> bool:
        if self.box in of_winner:
            return self.fingerprint != of_winner[self.box]
        return self.part is not None and self.fingerprint != _fingerprint(self.part)


def _fingerprint(tensor: torch.Tensor) -> int:
    return fingerprint_tensors({"": tensor.detach().cpu()})[""]
