"""Writes one rank's items: deals them out over files, and keeps all of those moving."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed.checkpoint.planner import WriteItem

from dcp_ext.format.buffers import MiB
from dcp_ext.planning.replicas import planned_size
from dcp_ext.storage.directory import Directory
from dcp_ext.storage.file_writer import FileWriter, WriteJob
from dcp_ext.storage.remote import RemoteDirectory
from dcp_ext.storage.remote.upload import Senders
from dcp_ext.storage.resources import REMOTE_THREADS, Budget, most_open_files

_BYTES_PER_EXTRA_FILE = 32 * MiB


class WriteResources(NamedTuple):
    budget: Budget
    most_open: int
    most_files: int


def plan_resources(
    directories: Sequence[Directory],
    size: int,
    memory_limit: int,
    thread_count: int | None,
    ranks_on_host: int,
) -> WriteResources:
    """Shares out a rank's memory and threads. Remote directories get half, for their parts."""
    remotes = [each for each in directories if isinstance(each, RemoteDirectory)]
    if not remotes:
        budget = Budget.of(memory_limit, thread_count, ranks_on_host, remote=False)
        # With one to spare, a thread that is ahead does not wait for another's file.
        files = min(budget.threads + (budget.threads > 1), most_open_files())
        return WriteResources(budget, files, files)
    threads = thread_count or REMOTE_THREADS
    for remote in remotes:
        remote.senders = Senders(memory_limit // 2 // len(remotes), threads)
    senders = remotes[0].senders
    # Where parts go side by side, one file keeps all connections busy and is cheapest to load.
    needs_files = any(remote.service.sends_in_order for remote in remotes)
    files = max(senders.most_files if needs_files else 1, math.ceil(size / senders.largest_file))
    return WriteResources(Budget.for_uploads(memory_limit // 2, threads), senders.most_files, files)


def partition(items: Sequence[WriteItem], most_files: int) -> list[list[WriteItem]]:
    """Files of even size. Threads need several, as a file takes only one write at a time."""
    sizes = list(map(planned_size, items))
    count = max(1, min(most_files, math.ceil(sum(sizes) / _BYTES_PER_EXTRA_FILE)))
    lightest = [(0, file) for file in range(count)]
    files: list[list[int]] = [[] for _ in range(count)]
    for number in sorted(range(len(items)), key=lambda number: -sizes[number]):
        size, file = lightest[0]
        heapq.heapreplace(lightest, (size + sizes[number], file))
        files[file].append(number)
    # Objects go last, because their odd lengths would put the tensors out of alignment.
    return [
        sorted((items[number] for number in sorted(numbers)), key=lambda item: not item.tensor_data)
        for numbers in files
        if numbers
    ]


def write_files(files: Sequence[FileWriter], job: WriteJob, most_open: int) -> None:
    """Writes all of `files`, or removes them all."""
    waiting = deque(file.submit(job) for file in files)
    active = deque(waiting.popleft() for _ in range(min(most_open, len(files))))
    try:
        with job.pipeline:
            while active:
                steps = active.popleft()
                if next(steps, StopIteration) is not StopIteration:
                    active.append(steps)
                elif waiting:
                    active.append(waiting.popleft())
    except BaseException:
        job.pipeline.stop()
        for file in files:
            file.discard()
        raise
