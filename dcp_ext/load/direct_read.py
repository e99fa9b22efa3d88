"""The usual load, without the general machinery: a whole local item into a like host tensor.

With tensors of a megabyte, windows and stand-ins would cost as much as the bytes do.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import msgspec
import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from dcp_ext.compat.overrides import overrides
from dcp_ext.engine.pipeline import Pipeline, Worker
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.load.data_file import DataFile, NamingDamage
from dcp_ext.load.read_loop import CACHE_SIZED, MOST_BLOCKS_PER_TASK, continues
from dcp_ext.load.requests import ReadRequest, ReadRequests
from dcp_ext.pauses import collector_paused
from dcp_ext.planning.load_planner import TENSOR_HOOKS, LocalityLoadPlanner
from dcp_ext.tensors.buffers import Bytes
from dcp_ext.tensors.views import is_dense, memory_of


class _Straight(msgspec.Struct, frozen=True):
    request: ReadRequest
    item: StoredItem
    tensor: torch.Tensor
    memory: Bytes


_Run: TypeAlias = list[tuple[_Straight, Block]]  # one request


@collector_paused
def read_straight(
    requests: ReadRequests, wanted: list[ReadRequest], pipeline: Pipeline
) -> list[ReadRequest]:
    """Loads what it can of `wanted`, and returns the rest."""
    found = list(_straight_ones(requests, wanted))
    spans = sorted((each.tensor.data_ptr(), len(each.memory)) for each in found)
    if any(start + size > after for (start, size), (after, _) in itertools.pairwise(spans)):
        return wanted  # Blocks are checked in place, so two workers must never meet in one target.
    # Autograd will see no write.
    torch.autograd.graph.increment_version([each.tensor for each in found])
    found.sort(key=lambda each: each.request.location.offset)
    by_file = defaultdict(list)
    for each in found:
        by_file[each.request.location.relative_path].append(each)
    for name, in_file in by_file.items():
        file = requests.files[name]
        # Tasks can be larger than usual, since they hold one request's scratch memory at most.
        for runs, size in _tasks(in_file, 2 * pipeline.budget.task_size):
            pipeline.submit(functools.partial(_read, file, runs), size)
            pipeline.then(functools.partial(_commit, requests, runs))
        pipeline.then(file.close)
    pipeline.drain()
    done = {id(each.request) for each in found}
    return [request for request in wanted if id(request) not in done]


def _straight_ones(requests: ReadRequests, wanted: list[ReadRequest]) -> Iterator[_Straight]:
    planner = requests.job.planner
    ours = planner if isinstance(planner, LocalityLoadPlanner) else None
    base = LocalityLoadPlanner if ours else DefaultLoadPlanner
    if not isinstance(planner, DefaultLoadPlanner) or overrides(planner, base, *TENSOR_HOOKS):
        return
    local_files = {name for name, file in requests.files.items() if file.is_local}
    for request in wanted:
        item = request.item
        if not (item and item.has_checksums and item.layout and len(request.reads) == 1):
            continue
        read, layout = request.reads[0], item.layout
        if read.lengths != layout.shape or request.location.relative_path not in local_files:
            continue
        if read.dest_index.offset is None or (ours and ours._inspects(read.dest_index.fqn)):
            continue
        tensor = planner.transform_tensor(read, planner.lookup_tensor(read.dest_index))
        is_alike = tensor.dtype == layout.dtype and tensor.shape == layout.shape
        if is_alike and is_dense(tensor) and (memory := memory_of(tensor)) is not None:
            yield _Straight(request, item, tensor, memory)


def _tasks(in_file: Iterable[_Straight], task_size: int) -> Iterator[tuple[list[_Run], int]]:
    runs: list[_Run] = []
    size = run_size = count = 0
    for each in in_file:
        for block in each.item.blocks:
            if size + block.raw_size > task_size * 1.03 or count == MOST_BLOCKS_PER_TASK:
                if runs:
                    yield runs, size
                runs, size, count = [], 0, 0
            # An envelope is not worth a request of its own.
            is_full = run_size >= CACHE_SIZED and block.start >= 0
            if not runs or is_full or not continues(runs[-1][-1][1], block):
                runs.append([])
                run_size = 0
            runs[-1].append((each, block))
            size, run_size, count = size + block.raw_size, run_size + block.size, count + 1
    yield runs, size


def _read(file: DataFile, runs: list[_Run], worker: Worker) -> None:
    scratch = worker.arena.take
    for run in runs:
        request, frames = [], []
        for each, block in run:
            if block.start < 0:
                buffer = scratch(block.size)
            else:
                buffer = place = each.memory[block.start : block.start + block.raw_size]
                if each.item.is_framed:
                    buffer = scratch(block.size)
                    frames.append((each.item.key, buffer, place))
            request.append((each.item.key, block, buffer))
        file.read(request, scratch)
        for key, frame, place in frames:
            with NamingDamage(key, file.url):
                worker.codec.decode(frame, place)
        worker.arena.reset()  # The next request finds its scratch memory in the cache.


def _commit(requests: ReadRequests, runs: list[_Run]) -> None:
    for run in runs:
        requests.advance(run[-1][1].offset + run[-1][1].size - run[0][1].offset)
        for each, block in run:
            if block is each.item.blocks[-1]:
                at = each.request.location
                requests.job.planner.commit_tensor(each.request.reads[0], each.tensor)
                requests.note(each.item, len(each.memory), at.length, requests.reason_for(at))
