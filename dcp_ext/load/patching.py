"""Brings tensors that hold one checkpoint up to a later delta, by the differences alone.

Two checks stand in for the checksums of whole blocks, which a rank with another sharding does not
hold. A tensor's fingerprint proves that it is as the last load left it. And the digests of the
words that the ranks have changed must add up to those that the saver stored.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.planner import ReadItem

from dcp_ext.engine.data_file import NamingDamage
from dcp_ext.engine.pipeline import Pipeline, Worker
from dcp_ext.engine.read_loop import BlockFile, BlockRead, ReadQueue
from dcp_ext.engine.resources import Budget
from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.format.catalog import ItemAddress, address_of
from dcp_ext.format.differences import Difference, decode_difference, frames_of, starts_whole
from dcp_ext.load.requests import LoadJob
from dcp_ext.load.sinks import Destination, ItemSink, StreamSink, Target
from dcp_ext.pauses import autograd_paused
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import Bytes
from dcp_ext.tensors.fingerprints import digest_of_words, fingerprint_of
from dcp_ext.tensors.views import INTEGER_OF_SIZE, Layout, address_range


class _Place(NamedTuple):
    """A box of a stored item, under a key of the state."""

    address: ItemAddress
    box: Box
    key: str


@dataclass
class HeldSave:
    """What a follower's tensors hold, unless someone has changed them."""

    save_id: str | None = None
    fingerprints: dict[_Place, int] = field(default_factory=dict)


class _PartialDigest(NamedTuple):
    """Of a block whose changes lie on several ranks. Replicas report equal ones."""

    place: _Place
    block: int
    own: int
    whole: int


@dataclass
class Outcome:
    """Of one rank's patching. The sets hold keys of the state."""

    stale: set[str] = field(default_factory=set)  # are not up to date
    unpatched: set[str] = field(default_factory=set)  # were stored whole
    digests: list[_PartialDigest] = field(default_factory=list)


def keys_to_load_whole(outcomes: Sequence[Outcome]) -> set[str]:
    """None at all if every rank is up to date."""
    missing: dict[tuple[ItemAddress, int, str], int] = {}
    for place, block, own, whole in {each for outcome in outcomes for each in outcome.digests}:
        where = place.address, block, place.key
        missing[where] = (missing.get(where, whole) - own) % (1 << 64)
    stale = {key for (_, _, key), rest in missing.items() if rest}
    stale = stale.union(*(outcome.stale for outcome in outcomes))
    return stale and stale.union(*(outcome.unpatched for outcome in outcomes))


class _Fetched(ItemSink):
    """Keeps an item's blocks as they are stored, for `sink` to get later."""

    def __init__(self, sink: ItemSink) -> None:
        super().__init__(sink.item, sink.url, Destination())
        self.sink, self.raw_size, self.stored_share = sink, sink.raw_size, sink.stored_share
        self.blocks: dict[Block, Bytes] = {}

    def wanted_blocks(self) -> list[Block]:
        return self.sink.wanted_blocks()

    def reads_of(self, blocks: Iterable[Block], file: BlockFile) -> list[BlockRead]:
        return [(self, block, block.size) for block in blocks]

    def take(self, block: Block, stored: Bytes, worker: Worker, in_place: bool = False) -> None:
        self.blocks[block] = stored.copy()


class Patching:
    """One rank's part in one step. A first load only fetches, if the held save is a base.

    `apply` then changes the tensors. Those that it cannot vouch for take a second, ordinary load.
    """

    def __init__(self, held: HeldSave) -> None:
        self._held, self._outcome = held, Outcome()
        self._save_id: str | None = None
        self._is_second_load = False
        self._fetched: list[_Fetched] = []
        self._patched: set[str] = set()
        self._filled: dict[_Place, torch.Tensor] = {}

    def still_wanted(self, items: list[ReadItem]) -> list[ReadItem]:
        return [item for item in items if item.dest_index.fqn not in self._patched]

    def watching(self, job: LoadJob) -> LoadJob:
        """`job`, with its sinks noted or held back."""
        manifest, held = job.catalog.manifest, self._held.save_id
        self._save_id = manifest.save_id if manifest else None
        only_fetches = not self._is_second_load and held in {b.save_id for b in job.catalog.bases}

        def sink_for(item: StoredItem, url: str, reads: Sequence[ReadItem]) -> ItemSink:
            sink = job.sink_for(item, url, reads)
            if not only_fetches:
                self._note_filled(sink)
                return sink
            self._fetched.append(fetched := _Fetched(sink))
            return fetched

        return replace(job, sink_for=sink_for, held=held if only_fetches else None)

    @autograd_paused
    def apply(self, budget: Budget) -> Outcome:
        fetched, self._fetched = self._fetched, []
        with Pipeline(budget) as pipeline:
            queue = ReadQueue(pipeline)
            for each in fetched:
                each.sink.claim_targets(queue)
                pipeline.submit(functools.partial(self._apply, each), 0)
                pipeline.then(functools.partial(self._commit, each.sink))
        return self._outcome

    def load_again(self, keys: set[str]) -> None:
        self._is_second_load = True
        self._patched -= keys
        self._filled = {at: each for at, each in self._filled.items() if at.key in self._patched}

    def finish(self, budget: Budget) -> None:
        """Notes what the tensors hold now."""
        fingerprints: dict[_Place, int] = {}

        def note(place: _Place, _: Worker) -> None:
            fingerprints[place] = fingerprint_of(self._filled[place])

        with Pipeline(budget) as pipeline:
            for place, tensor in self._filled.items():
                if tensor.is_cpu:
                    pipeline.submit(functools.partial(note, place), 0)
                else:  # on the stream that waits for the load
                    note(place, pipeline.caller_worker)
        self._held.save_id, self._held.fingerprints = self._save_id, fingerprints

    def _note_filled(self, sink: ItemSink) -> None:
        for target in sink.targets:
            if (tensor := _patchable(target, sink.item.layout)) is not None:
                self._filled[_Place(address_of(sink.item.location), target.box, target.key)] = (
                    tensor
                )

    def _commit(self, sink: ItemSink) -> None:
        if not any(target.key in self._outcome.stale for target in sink.targets):
            sink.commit()
            self._note_filled(sink)

    def _apply(self, fetched: _Fetched, worker: Worker) -> None:
        sink, blocks, fetched.blocks = fetched.sink, fetched.blocks, {}
        keys, held_at = {target.key for target in sink.targets}, sink.item.held_at
        if held_at and not all(self._holds(each, sink, held_at, worker) for each in sink.targets):
            self._outcome.stale.update(keys)
            return
        (self._patched if held_at else self._outcome.unpatched).update(keys)
        if isinstance(sink, StreamSink):
            sink.take_stream(
                map(blocks.__getitem__, sorted(blocks, key=lambda b: b.number)), worker
            )
            return
        for block, stack in blocks.items():
            if held_at and block.start >= 0 and not starts_whole(stack):
                with NamingDamage(sink.key, sink.url):
                    self._patch(sink, block, stack, worker)
            else:
                sink.take(block, stack, worker)
            worker.reset()

    def _holds(self, target: Target, sink: ItemSink, base: ItemAddress, worker: Worker) -> bool:
        known = self._held.fingerprints.get(_Place(base, target.box, target.key))
        if known is None or (tensor := _patchable(target, sink.item.layout)) is None:
            return False
        with worker.copying(target.ready):
            return fingerprint_of(tensor) == known

    def _patch(self, sink: ItemSink, block: Block, stack: Bytes, worker: Worker) -> None:
        layout, whole = sink.item.layout, 0
        assert layout
        own: dict[Target, int] = defaultdict(int)
        for frame in frames_of(stack):
            difference = decode_difference(frame, block.raw_size, worker.codec)
            whole += difference.digest
            for target in sink.targets:
                with worker.copying(target.ready):
                    own[target] += _add(difference, block.start, layout, target)
        for target, digest in own.items():
            if (digest - whole) % (1 << 64) and digest:
                place = _Place(address_of(sink.item.location), target.box, target.key)
                self._outcome.digests.append(_PartialDigest(place, block.number, digest, whole))


def _patchable(target: Target, layout: Layout | None) -> torch.Tensor | None:
    """The target's own tensor, if its elements are the stored words."""
    tensor = target.own_tensor
    if tensor is None or layout is None or tensor.dtype != layout.dtype or tensor.is_complex():
        return None
    return None if tensor.is_neg() else tensor


def _add(difference: Difference, start: int, layout: Layout, target: Target) -> int:
    """Applies what lies in the target's box, and returns the digest of those words."""
    tensor, width = target.tensor, layout.dtype.itemsize
    assert tensor is not None
    if difference.steps.itemsize != width:
        raise CorruptCheckpointError("a difference has words of another width")
    chosen, offsets = target.box.locate(
        difference.positions + start // width, layout.shape, tensor.stride()
    )
    if not len(offsets):
        return 0
    low, high = address_range(tensor)
    words = tensor.view(INTEGER_OF_SIZE[width]).as_strided([(high - low) // width], [1])
    index = torch.from_numpy(offsets).to(tensor.device)
    old = words.index_select(0, index).cpu()
    new = old.numpy().view(difference.steps.dtype)
    np.add(new, difference.steps[chosen], out=new)
    words.index_copy_(0, index, old.to(tensor.device))
    return digest_of_words(difference.positions[chosen], new)
