"""Writes one rank's items: deals them out over files, and keeps all of those moving."""

import heapq
import math
from collections import deque
from collections.abc import Sequence

from torch.distributed.checkpoint.planner import WriteItem

from dcp_ext.format.buffers import MiB
from dcp_ext.planning.replicas import planned_size
from dcp_ext.storage.file_writer import FileWriter, WriteJob

_BYTES_PER_EXTRA_FILE = 32 * MiB


def deal_out(items: Sequence[WriteItem], most_files: int) -> list[list[WriteItem]]:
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
        for file in files:
            file.discard()
        raise
