"""What `save_full` and `load_full` have on each rank: a channel, a file and an audit trail."""

import functools
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

from dcp_ext.audit.operation import Operation
from dcp_ext.distributed.point_to_point import TensorChannel, tensor_channel
from dcp_ext.engine.resources import check_limits
from dcp_ext.errors import CheckpointError
from dcp_ext.fs.locations import Locations, PathLike, shown
from dcp_ext.full_state.single_file import SingleFile


@dataclass(frozen=True)
class FullCall:
    channel: TensorChannel
    operation: Operation
    file: SingleFile | None  # None on a rank other than 0 whose path is of no use
    memory_limit: int | None
    progress: bool

    @property
    def own_file(self) -> SingleFile:
        assert self.file
        return self.file


@contextmanager
def full_call(
    kind: Literal["save", "load"],
    path: PathLike,
    group: dist.ProcessGroup | None,
    storage_options: Mapping[str, Any] | None,
    audit: PathLike | None,
    memory_limit: int | None,
    progress: bool,
) -> Iterator[FullCall]:
    with tensor_channel(group, f"{kind}_full") as channel:
        made: list[tuple[Locations, SingleFile | None]] = []

        def prepare() -> None:
            channel.allocate()
            check_limits(memory_limit, None)
            locations, file = Locations(storage_options, None, audit), None
            # Only rank 0 needs to have a path, or the package for its URL.
            with suppress(*(CheckpointError, TypeError, ValueError) if channel.rank else ()):
                file = SingleFile(path, locations)
            made.append((locations, file))

        call_id, url = channel.gather(prepare, lambda _: (uuid.uuid4().hex, str(shown(path))))
        [(locations, file)] = made
        write_log = functools.partial(
            locations.write_log, path if file else url, loading=kind == "load"
        )
        operation = Operation(
            channel,
            kind,
            url,
            write_log if audit else None,
            str(torch.__version__),
            take_retries=locations.retries.take,
        )
        operation.announce(call_id, channel.rank, channel.size)
        try:
            yield FullCall(channel, operation, file, memory_limit, progress)
        except BaseException as error:
            operation.fail(error)
            raise
        operation.finish("loaded" if kind == "load" else "written" if channel.rank else "committed")
