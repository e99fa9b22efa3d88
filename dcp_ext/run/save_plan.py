"""What each rank will write of a step. The ranks settle that before they copy or store it."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from torch.distributed.checkpoint import Metadata, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import StorageMeta

from dcp_ext.audit.operation import RunCall
from dcp_ext.compat.workarounds import attach
from dcp_ext.distributed.collective import as_our_errors
from dcp_ext.engine.endpoint import new_operation
from dcp_ext.errors import CheckpointError, located
from dcp_ext.planning.contexts import SaveContext
from dcp_ext.planning.results import Locator
from dcp_ext.planning.save_planner import LocalitySavePlanner
from dcp_ext.run.job import Job
from dcp_ext.run.retention import Retention
from dcp_ext.run.run_files import MAX_INFO_SIZE, folder_name
from dcp_ext.save.rank_files import RankItems
from dcp_ext.state import rng, state_tree
from dcp_ext.state.finite import non_finite_weights

T = TypeVar("T")

_MOST_KEYS_RECORDED = 3  # of weights that are not finite


class StepPlan(NamedTuple):
    """One rank's plan of a step. Only the coordinator has the last two."""

    items: RankItems
    info: Any
    non_finite: tuple[str, ...]  # some keys of the weights that are not finite on any rank
    metadata: Metadata
    locator: Locator | None


def plan_step(
    job: Job, call: RunCall, state: Mapping[str, Any], info: Any, retention: Retention
) -> StepPlan:
    """Takes the state dicts of `state`, and has the coordinator share their items out."""
    group = job.group
    caches = job.options.given.get("enable_plan_caching", True)
    planner = job.options.make(LocalitySavePlanner, enable_plan_caching=caches)
    log_failure = functools.partial(_log_failure, job, call)
    context = SaveContext(group, job.plan_cache, log_failure, not_overridden=True)
    attach(carrier := StorageMeta(), context)
    metadata = Metadata({})

    def plan_locally() -> tuple[SavePlan, list[str]]:
        nonlocal info
        plain = state_tree.expanded(state)
        non_finite = non_finite_weights(state, plain)
        plain[rng.key_of(group.rank)] = rng.capture()
        retention.check_info(info := _as_json(info))
        with as_our_errors():
            planner.set_up_planner(plain, carrier, is_coordinator=group.rank == 0)
            return planner.create_local_plan(), non_finite[:_MOST_KEYS_RECORDED]

    @as_our_errors()
    def plan_globally(
        by_rank: list[tuple[SavePlan, list[str]]],
    ) -> list[tuple[SavePlan, tuple[str, ...]]]:
        nonlocal metadata
        plans, metadata = planner.create_global_plan([plan for plan, _ in by_rank])
        keys = sorted({key for _, of_rank in by_rank for key in of_rank})
        return [(plan, tuple(keys[:_MOST_KEYS_RECORDED])) for plan in plans]

    plan, non_finite = group.scatter(plan_locally, plan_globally)
    items = RankItems.of(planner.finish_plan(plan), planner)
    reads = zip(items.items, items.reads, strict=True)
    items = replace(items, reads=[functools.partial(_read_by_name, *each) for each in reads])
    return StepPlan(items, info, non_finite, metadata, context.locator)


def _read_by_name(item: WriteItem, read: Callable[[], T]) -> T:
    """Reads an item's data. Pickle's own errors would not say which value it has refused."""
    try:
        return read()
    except CheckpointError:
        raise
    except Exception as error:
        named = CheckpointError(f"Cannot save {item.index.fqn!r}: {type(error).__name__}: {error}")
        raise located(named, key=item.index.fqn) from error


def _log_failure(job: Job, call: RunCall, error: BaseException) -> None:
    """Audits a save that has failed before it had a folder."""
    path, locations = job.tiers.root.path_of(folder_name(call.step)), job.options.locations(None)
    new_operation(job, "save", path, locations, job.group.rank, run_call=call).fail(error)


def _as_json(info: Any) -> Any:
    """A copy, as `info` will come back."""
    try:
        text = json.dumps(info)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"info must be JSON: {error}. For a tensor, use .item().") from None
    if len(text) > MAX_INFO_SIZE:
        raise ValueError(f"info has over {MAX_INFO_SIZE} bytes. Put large values in the state.")
    return json.loads(text)
