"""Brings tensors that hold one checkpoint up to a later delta, by the differences alone.

Two checks stand in for the checksums of whole blocks, which a rank with another sharding does not
hold. A tensor's fingerprint proves that it is as the last load left it. And the digests of the
words that the ranks have changed must add up to those that the saver stored.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch.distributed.checkpoint.planner import ReadItem

from dcp_ext.engine.data_file import NamingDamage
from dcp_ext.engine.pipeline import Pipeline, Task, Worker
from dcp_ext.engine.read_loop import BlockRead, ReadQueue, Sink
from dcp_ext.engine.resources import Budget
from dcp_ext.errors import CorruptCheckpointError, some_of, warn
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.format.catalog import Catalog, ItemAddress, address_of
from dcp_ext.format.codec import Codec
from dcp_ext.format.differences import (
    DifferenceFrame,
    Words,
    decode_differences,
    frames_of,
    parse_difference,
    starts_whole,
)
from dcp_ext.load.requests import LoadJob
from dcp_ext.load.sinks import Destination, ItemSink, StreamSink, Target
from dcp_ext.pauses import autograd_paused
from dcp_ext.tensors.boxes import Box, Positions
from dcp_ext.tensors.buffers import Bytes
from dcp_ext.tensors.devices import download, uploaded
from dcp_ext.tensors.fingerprints import digests_of_words, fingerprint_tensors
from dcp_ext.tensors.views import (
    INTEGER_OF_SIZE,
    Layout,
    address_range,
    memory_of,
)

_BYTES_PER_CHANGE = 16  # of a task's size. With them, a worker holds about twice that size.
_DECODED_PER_CHANGE = 16  # bytes for its two positions, besides its step
_PATCHED_PER_TASK = 4  # A patch touches few of its blocks' bytes, so its tasks span that many.

_Blocks: TypeAlias = dict[Block, Bytes]
Memory: TypeAlias = dict[str, list[tuple[int, int]]]  # the address ranges of each key's tensor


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
    stale: set[str] = field(default_factory=set)  # the keys that the last patch could not update
    has_warned: bool = False

    def is_base_of(self, catalog: Catalog) -> bool:
        return any(base.save_id == self.save_id for base in catalog.bases)


class _PartialDigest(NamedTuple):
    """Of a block whose changes lie on several ranks. Replicas report equal ones."""

    place: _Place
    block: int  # its start
    own: int
    whole: int


@dataclass
class Outcome:
    """Of one rank's patching. The sets hold keys of the state."""

    stale: set[str] = field(default_factory=set)  # are not up to date
    unpatched: set[str] = field(default_factory=set)  # were stored whole
    digests: list[_PartialDigest] = field(default_factory=list)


def keys_to_load_whole(outcomes: Sequence[Outcome]) -> set[str]:
    """Returns the keys that patching could not update."""
    missing: dict[tuple[ItemAddress, int, str], int] = {}
    for place, block, own, whole in {each for outcome in outcomes for each in outcome.digests}:
        where = place.address, block, place.key
        missing[where] = (missing.get(where, whole) - own) % (1 << 64)
    stale = {key for (_, _, key), rest in missing.items() if rest}
    stale = stale.union(*(outcome.stale for outcome in outcomes))
    return stale and stale.union(*(outcome.unpatched for outcome in outcomes))


class _ChangedWords(NamedTuple):
    """Those of some blocks that lie in one target's box."""

    target: Target
    offsets: Positions  # in the target's memory
    steps: Words
    in_block: Positions
    starts: list[int]  # of the blocks
    edges: list[int]  # between the blocks' changes


@dataclass
class _Part:
    """One task's blocks of an item: those that replace the old bytes, and the differences."""

    whole: _Blocks = field(default_factory=dict)
    batches: list[list[DifferenceFrame]] = field(default_factory=list)
    decoded: list[_ChangedWords] | None = None


class _Fetched(ItemSink):
    """Keeps an item's blocks as they are stored, for `sink` to get later."""

    def __init__(self, sink: ItemSink) -> None:
        super().__init__(sink.item, sink.url, Destination())
        self.sink, self.raw_size, self.stored_share = sink, sink.raw_size, sink.stored_share
        self.blocks: _Blocks = {}
        self._parts: list[_Part] = []

    def wanted_blocks(self) -> list[Block]:
        return self.sink.wanted_blocks()

    def reads_of(self, blocks: Iterable[Block]) -> list[BlockRead]:
        return Sink.reads_of(self, blocks)

    def take(self, run: list[Block], stored: list[Bytes], worker: Worker) -> None:
        self.blocks.update(zip(run, (each.copy() for each in stored), strict=True))

    @property
    def changes_anything(self) -> bool:
        has_differences = any(block.size for block in self.blocks if block.start >= 0)
        return has_differences or not self.item.held_at

    def parts(self, task_size: int) -> list[_Part]:
        """Returns its blocks in order, a task's worth at a time, or all those of a stream."""
        if not self._parts:
            size = _PATCHED_PER_TASK * task_size
            in_order = sorted(self.blocks, key=lambda block: block.number)
            groups = itertools.groupby(in_order, lambda block: max(block.start, 0) // size)
            self._parts = [self._part(blocks, task_size) for _, blocks in groups] or [_Part()]
        return self._parts

    def _part(self, blocks: Iterable[Block], task_size: int) -> _Part:
        whole, stacks = _Blocks(), _Blocks()
        has_base = self.item.held_at and not isinstance(self.sink, StreamSink)
        with NamingDamage(self.key, self.url):
            for block in blocks:
                is_patch = has_base and block.start >= 0 and not starts_whole(self.blocks[block])
                (stacks if is_patch else whole)[block] = self.blocks[block]
            return _Part(whole, list(_batches(stacks, task_size // _BYTES_PER_CHANGE)))


class Patching:
    """One rank's part in one step. A first load only fetches, if the held save is a base.

    `apply` then changes the tensors. Those that it cannot vouch for take a second, ordinary load.
    """

    def __init__(self, held: HeldSave) -> None:
        self.held, self._outcome = held, Outcome()
        self.only_fetches = False  # also if the held save is no base. All ranks set it alike.
        self._unpatchable: set[str] = set()
        self._save_id: str | None = None
        self._is_second_load = False
        self._fetched: list[_Fetched] = []
        self._patched: set[str] = set()
        self._filled: dict[_Place, torch.Tensor] = {}

    def still_wanted(self, items: list[ReadItem]) -> list[ReadItem]:
        return [item for item in items if item.dest_index.fqn not in self._patched]

    def watching(self, job: LoadJob) -> LoadJob:
        """`job`, with its sinks noted or held back."""
        manifest, held = job.catalog.manifest, self.held
        self._save_id = manifest.save_id if manifest else None
        may_fetch = self.only_fetches or held.is_base_of(job.catalog)
        only_fetches = may_fetch and not self._is_second_load

        def sink_for(item: StoredItem, url: str, reads: Sequence[ReadItem]) -> ItemSink:
            sink = job.sink_for(item, url, reads)
            if not only_fetches:
                self._note_filled(sink)
                return sink
            self._fetched.append(fetched := _Fetched(sink))
            return fetched

        return replace(job, sink_for=sink_for, held=held.save_id if only_fetches else None)

    def changed_keys(self) -> set[str]:
        """Returns those of the tensors that `apply` will change, by what has been fetched."""
        changing = (each.sink for each in self._fetched if each.changes_anything)
        return {target.key for sink in changing for target in sink.targets}

    def decode_ahead(self, budget: Budget, room: int) -> None:
        """Does about half of the work of `apply`, for as many changes as `room` bytes hold."""

        def decode(sink: ItemSink, part: _Part, worker: Worker) -> None:
            with NamingDamage(sink.key, sink.url):
                part.decoded = list(_decoded(sink, part, budget.task_size, worker.codec))

        with Pipeline(budget) as pipeline:
            for each in self._fetched:
                if any(tensor is None for tensor in _held_places(each.sink).values()):
                    continue
                for part in each.parts(budget.task_size):
                    frames = itertools.chain(*part.batches)
                    size = sum(f.changes * (_DECODED_PER_CHANGE + f.width) for f in frames)
                    if 0 < (size := size * len(each.sink.targets)) <= room:
                        room -= size
                        pipeline.submit(functools.partial(decode, each.sink, part), 0)

    @autograd_paused
    def apply(self, budget: Budget, at_fetch: Memory, now: Memory) -> Outcome:
        """A sink keeps the addresses that it was made with, so a tensor that has moved is stale."""
        fetched, self._fetched = self._fetched, []
        self._outcome.stale |= {key for key, ranges in at_fetch.items() if ranges != now[key]}
        patched = (each.sink for each in fetched if each.sink.item.held_at)
        self._outcome.stale |= {t.key for sink in patched for t in sink.targets if _is_copy(t, now)}
        places = (pair for each in fetched for pair in _held_places(each.sink).items())
        # A device is waited for once. A host tensor is checked and patched while in the cache.
        found = fingerprint_tensors({at: t for at, t in places if t is not None and not t.is_cpu})
        with Pipeline(budget) as pipeline:

            def work(sink: ItemSink, part: _Part, first: Task | None, worker: Worker) -> None:
                if first:
                    pipeline.wait_for(first)
                else:
                    self._check(sink, found)
                if not self._is_stale(sink):
                    self._apply(sink, part, budget.task_size, worker)

            queue = ReadQueue(pipeline)
            for each in fetched:
                each.sink.claim_targets(queue)
                first = None
                for part in each.parts(budget.task_size):
                    task = pipeline.submit(functools.partial(work, each.sink, part, first), 0)
                    first = first or task
                pipeline.then(functools.partial(self._commit, each.sink))
        self._warn_of_whole_loads()
        return self._outcome

    def load_again(self, keys: set[str]) -> None:
        self._is_second_load = True
        self._patched -= keys
        self._filled = {at: each for at, each in self._filled.items() if at.key in self._patched}

    def finish(self, budget: Budget) -> None:
        """Notes what the tensors hold now."""
        fingerprints = _fingerprints(self._filled, budget)
        self.held.save_id, self.held.fingerprints = self._save_id, fingerprints

    def _warn_of_whole_loads(self) -> None:
        """Tells a follower once of targets that cost it a whole load at every step."""
        held, stale = self.held, self._outcome.stale
        keys, held.stale = self._unpatchable | (stale & held.stale), stale
        if keys and not held.has_warned:
            held.has_warned = True
            warn(
                f"{some_of(sorted(keys))} cannot take a delta's differences, so they are loaded "
                "whole at every step. A target needs the saved dtype and the saved ties, must be a "
                "plain real tensor or a DTensor, and must not change between steps."
            )

    def _note_filled(self, sink: ItemSink) -> None:
        for target in sink.targets:
            if (tensor := _patchable(target, sink.item.layout)) is not None:
                self._filled[_Place(address_of(sink.item.location), target.box, target.key)] = (
                    tensor
                )

    def _commit(self, sink: ItemSink) -> None:
        if not self._is_stale(sink):
            sink.commit()
            self._note_filled(sink)

    def _is_stale(self, sink: ItemSink) -> bool:
        return any(target.key in self._outcome.stale for target in sink.targets)

    def _check(self, sink: ItemSink, found: Mapping[_Place, int]) -> None:
        """Notes its keys as stale unless each target to be patched is as the last load left it."""
        keys, known = {target.key for target in sink.targets}, self.held.fingerprints
        for at, tensor in _held_places(sink).items():
            on_host = {at: tensor} if tensor is not None and tensor.is_cpu else None
            now = (fingerprint_tensors(on_host) if on_host else found).get(at)
            if now is None or now != known.get(at):
                self._outcome.stale.update(keys)
                self._unpatchable.update(keys if tensor is None else ())
                return
        (self._patched if sink.item.held_at else self._outcome.unpatched).update(keys)

    def _apply(self, sink: ItemSink, part: _Part, task_size: int, worker: Worker) -> None:
        if isinstance(sink, StreamSink):
            sink.take_stream(iter(part.whole.values()), worker)
            return
        for block, stack in part.whole.items():
            sink.take([block], [stack], worker)
            worker.reset()
        with NamingDamage(sink.key, sink.url):
            self._patch(sink, part, task_size, worker)

    def _patch(self, sink: ItemSink, part: _Part, task_size: int, worker: Worker) -> None:
        whole = Counter[int]()  # the stored digests, by the block's start
        for frame in itertools.chain(*part.batches):
            whole[frame.start] += frame.digest
        own = {target: Counter[int]() for target in sink.targets}
        for changes in part.decoded or _decoded(sink, part, task_size, worker.codec):
            values = _add(changes.target, changes.offsets, changes.steps, worker)
            found = digests_of_words(changes.in_block, values, changes.edges)
            own[changes.target].update(dict(zip(changes.starts, found, strict=True)))
            worker.reset()
        for target, digests in own.items():
            place = _Place(address_of(sink.item.location), target.box, target.key)
            self._outcome.digests += [
                _PartialDigest(place, start, digest, whole[start])
                for start, digest in digests.items()
                if digest and (digest - whole[start]) % (1 << 64)
            ]


def _is_copy(target: Target, memory: Memory) -> bool:
    """Whether the planner has put new memory in place of the state's, as it does to compare ties.

    That may by chance be the last step's copy, and so pass for up to date.
    """
    start, stop = (0, 0) if target.tensor is None else address_range(target.tensor)
    return start < stop and not any(low <= start < high for low, high in memory.get(target.key, ()))


def _held_places(sink: ItemSink) -> dict[_Place, torch.Tensor | None]:
    """What the targets must hold for their patches, each with its tensor if that can take one."""
    if not (base := sink.item.held_at):
        return {}
    return {_Place(base, t.box, t.key): _patchable(t, sink.item.layout) for t in sink.targets}


def _fingerprints(tensors: Mapping[_Place, torch.Tensor], budget: Budget) -> dict[_Place, int]:
    """The workers hash the host's tensors, while this thread has the devices do theirs."""
    found: dict[_Place, int] = {}

    def note(place: _Place, _: Worker) -> None:
        found.update(fingerprint_tensors({place: tensors[place]}))

    with Pipeline(budget) as pipeline:
        for place in (place for place, tensor in tensors.items() if tensor.is_cpu):
            pipeline.submit(functools.partial(note, place), 0)
        found.update(fingerprint_tensors({at: t for at, t in tensors.items() if not t.is_cpu}))
    return found


def _batches(stacks: _Blocks, most_changes: int) -> Iterator[list[DifferenceFrame]]:
    """Differences that can be applied together: each is of another block, and of the same depth."""
    parsed = (
        [parse_difference(frame, block.start, block.raw_size) for frame in frames_of(stack)]
        for block, stack in stacks.items()
    )
    for layer in itertools.zip_longest(*parsed):
        batch: list[DifferenceFrame] = []
        changes = 0
        for difference in filter(None, layer):
            if batch and changes + difference.changes > most_changes:
                yield batch
                batch, changes = [], 0
            batch.append(difference)
            changes += difference.changes
        yield batch


def _patchable(target: Target, layout: Layout | None) -> torch.Tensor | None:
    """The target's own tensor, if its elements are the stored words."""
    tensor = target.own_tensor
    if tensor is None or layout is None or tensor.dtype != layout.dtype or tensor.is_complex():
        return None
    return None if tensor.is_neg() else tensor


def _decoded(sink: ItemSink, part: _Part, task_size: int, codec: Codec) -> Iterator[_ChangedWords]:
    """Yields the changes in each target's box. It reads no tensor."""
    for batch in part.batches:
        layout, starts = sink.item.layout, [each.start for each in batch]
        assert layout
        if any(each.width != layout.dtype.itemsize for each in batch):
            raise CorruptCheckpointError("a difference has words of another width")
        firsts = [start // layout.dtype.itemsize for start in starts]
        for positions, steps in decode_differences(batch, codec, task_size // _BYTES_PER_CHANGE):
            for target in sink.targets:
                assert target.tensor is not None
                chosen, offsets = target.box.locate(positions, layout.shape, target.tensor.stride())
                if len(own := positions[chosen]):
                    edges = [*own.searchsorted(firsts).tolist(), len(own)]
                    in_block = np.repeat(firsts, np.diff(edges))
                    np.subtract(own, in_block, out=in_block)
                    yield _ChangedWords(target, offsets, steps[chosen], in_block, starts, edges)


def _add(target: Target, offsets: Positions, steps: Words, worker: Worker) -> Words:
    """Adds `steps` to the words at `offsets` of the target's memory, and returns the sums."""
    tensor, width = target.tensor, steps.itemsize
    assert tensor is not None
    low, high = address_range(tensor)
    words = tensor.as_strided([(high - low) // width], [1]).view(INTEGER_OF_SIZE[width])
    # On the host, torch would start a team of threads for each worker.
    if (memory := memory_of(words)) is not None:
        sums: Words = memory.view(steps.dtype).take(offsets) + steps
        memory.view(steps.dtype)[offsets] = sums
        return sums
    staging = worker.staging(offsets.nbytes + steps.nbytes, target.stream)
    places, data = staging[: offsets.nbytes], staging[offsets.nbytes :]
    places[:], data[:] = offsets.view(np.uint8), steps.view(np.uint8)
    with worker.on(target.stream):
        index = uploaded(places, torch.int64, words.device)
        new = uploaded(data, words.dtype, words.device).add_(words[index])
        words.index_copy_(0, index, new)
        download(new.untyped_storage(), data)
    worker.await_device()
    return data.view(steps.dtype)
