"""What `save_full` and `load_full` have on each rank: a group, a file and an audit trail."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch.distributed as dist

from dcp_ext.audit.operation import Operation
from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.distributed.job import default_group
from dcp_ext.distributed.private_group import PrivateRankGroup
from dcp_ext.engine.endpoint import new_operation
from dcp_ext.engine.resources import check_limits
from dcp_ext.errors import CheckpointError
from dcp_ext.fs.locations import Locations, PathLike, shown
from dcp_ext.full_state.single_file import SingleFile


@dataclass(frozen=True)
class FullCall:
    """One rank's part in a call of `save_full` or `load_full`."""

    ranks: RankGroup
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
    """Has the ranks meet and check their arguments, and logs how the call ends."""
    with _ranks_of(group, f"{kind}_full") as ranks:
        made: list[tuple[Locations, SingleFile | None]] = []

        def prepare() -> None:
            check_limits(memory_limit, None)
            locations, file = Locations(storage_options, None, audit), None
            # Only rank 0 needs to have a path, or the package for its URL.
            with suppress(*(CheckpointError, TypeError, ValueError) if ranks.rank else ()):
                file = SingleFile(path, locations)
            made.append((locations, file))

        call_id, url = ranks.gather(prepare, lambda _: (uuid.uuid4().hex, str(shown(path))))
        [(locations, file)] = made
        operation = new_operation(ranks, kind, url if ranks.rank else path, locations, ranks.rank)
        operation.announce(call_id, ranks.rank, ranks.size)
        try:
            yield FullCall(ranks, operation, file, memory_limit, progress)
        except BaseException as error:
            operation.fail(error)
            raise
        operation.finish("loaded" if kind == "load" else "written" if ranks.rank else "committed")


@contextmanager
def _ranks_of(group: dist.ProcessGroup | None, call: str) -> Iterator[RankGroup]:
    """Yields `group`, or else all ranks, on a private group if the default one is for devices.

    The data is on the host at one end, and NCCL's watchdog ends a job that waits for slow storage.
    """
    members = default_group() if group is None else group
    if group is not None or members is None or members.size() == 1 or has_cpu_backend(members):
        yield RankGroup(members)
        return
    private = PrivateRankGroup(default_group)
    try:
        private.begin_call(private.count_call(), lambda: (call, None), len)
        yield private
        private.end_call()
    except BaseException as error:
        if (cause := private.give_up(error)) is not error:
            raise cause from error
        raise
    finally:
        private.close()
