"""Steps that all ranks take together: a failure on one is an error on all, and never a hang."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from dcp_ext.errors import failures_reported
from dcp_ext.planning.job import job_rank, job_size
from dcp_ext.training.unwrap import main_failure

_Own = TypeVar("_Own")
_Shared = TypeVar("_Shared")


class Team:
    """All of the job's ranks, on a gloo group that training does not use."""

    def __init__(self) -> None:
        self.rank, self.size = job_rank(), job_size()
        self.group: dist.ProcessGroup | None = None
        if dist.is_available() and dist.is_initialized():
            self.group = dist.new_group(backend="gloo")
            self._world = dist.group.WORLD

    def gather(self, step: Callable[[], _Own], combine: Callable[[list[_Own]], _Shared]) -> _Shared:
        """Runs `step` on every rank, and `combine` on rank 0 for all of them."""
        own = _attempt(step)
        outcomes = [own] * self.size
        if self.size > 1:
            dist.gather_object(own, None if self.rank else outcomes, 0, self.group)
        verdict: list[Any] = [None]
        if self.rank == 0:
            if failed := [rank for rank, (error, _) in enumerate(outcomes) if error]:
                error = main_failure(outcomes[rank][0] for rank in failed)
                verdict[0] = error, [rank for rank in failed if outcomes[rank][0] is error]
            else:
                error, shared = _attempt(lambda: combine([result for _, result in outcomes]))
                verdict[0] = error, [] if error else shared
        if self.size > 1:
            dist.broadcast_object_list(verdict, 0, self.group)
        error, result = verdict[0]
        if error:
            raise own[0] if self.rank in result else error  # Our own has its traceback.
        return result  # type: ignore[no-any-return]

    def run(self, step: Callable[[], _Own]) -> _Own:
        """This rank's result of `step`, once it has succeeded on all."""
        kept: list[_Own] = []
        self.gather(lambda: kept.append(step()), len)
        return kept[0]

    def decide(self, step: Callable[[], _Shared]) -> _Shared:
        """Rank 0's result of `step`."""
        return self.gather(lambda: None, lambda _: step())

    def close(self) -> None:
        # The user may have destroyed every group already.
        if self.group is not None and dist.group.WORLD is self._world:
            dist.destroy_process_group(self.group)


def _attempt(step: Callable[[], Any]) -> tuple[Any, Any]:
    try:
        with failures_reported():
            return None, step()
    except Exception as error:
        return error, None
