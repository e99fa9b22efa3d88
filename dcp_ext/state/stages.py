"""Matches saved optimizers and schedulers with live ones by their parameters' names.

A *stage* is what one rank's `TrainState` saved. After a pipeline has been split in another way, a
live optimizer takes its settings from all the stages that had its parameters.
"""

import pickle
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dcp_ext.errors import StateMismatchError, some_of, warn
from dcp_ext.state.notes import Notes, OptimizerNotes
from dcp_ext.tensors.tree import children, leaves

STAGES = "dcp_ext_stages"  # in a loaded state dict: the stages beside the first
RESPLIT = "dcp_ext_resplit"  # likewise: set if no one stage had just these layers
OTHERS = "dcp_ext_others"  # of each of several optimizers: all but its groups and named state
OPAQUE = "state_dict"  # in those: the whole of one that does not have torch's form

# The lists in which torch's schedulers have a value for each parameter group.
_BY_GROUP = {
    *("base_lrs", "_last_lr", "lr_lambdas"),
    *("min_lrs", "max_lrs", "base_momentums", "max_momentums"),
}


@dataclass(frozen=True, eq=False)
class SavedOptimizer:
    """One optimizer of a stage, without its parameters' state."""

    groups: list[Mapping[str, Any]]
    rest: Mapping[str, Any]
    notes: OptimizerNotes
    schedulers: list[Any]

    @property
    def names(self) -> list[Any]:
        return parameters_in(self.groups)


class SavedGroup(NamedTuple):
    """One saved parameter group."""

    optimizer: SavedOptimizer
    number: int

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.optimizer.groups[self.number])


class Match(NamedTuple):
    """Where one live optimizer gets its settings from."""

    main: SavedOptimizer  # gives all that belongs to no group
    sources: list[SavedGroup | None]  # for each live group; None if it is new


def parameters_in(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    """Returns the parameters of an optimizer's groups, or their keys in its state dict."""
    return [each for group in groups for each in group["params"]]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def schedulers_of(stage: Mapping[str, Any]) -> tuple[Any, ...]:
    saved = stage.get("scheduler", ())
    return saved if isinstance(saved, tuple) else (saved,)


def optimizers_of(stage: Mapping[str, Any]) -> list[SavedOptimizer]:
    """Splits a stage's one optimizer state dict into those of the optimizers that saved it."""
    if "optimizer" not in stage:
        return []
    saved, schedulers = stage["optimizer"], schedulers_of(stage)
    groups = list(saved["param_groups"])
    notes = Notes.of(stage).optimizers
    if len(notes) < 2 or sum(each.groups for each in notes) != len(groups):
        notes = notes if len(notes) == 1 else [OptimizerNotes(0, schedulers=[0])]
        notes[0].groups = len(groups)
    inline = {key: value for key, value in saved.items() if key not in ("param_groups", OTHERS)}
    rests = saved.get(OTHERS) or [inline if len(notes) == 1 else {}] * len(notes)
    optimizers = []
    for each, rest in zip(notes, rests, strict=True):
        own = [schedulers[number] for number in each.schedulers if number < len(schedulers)]
        optimizers.append(SavedOptimizer(groups[: each.groups], rest, each, own))
        del groups[: each.groups]
    return optimizers


def match(groups: Sequence[Sequence[str]], saved: Sequence[SavedOptimizer], position: int) -> Match:
    """Finds the saved groups for the optimizer at `position`, given the names in its own groups."""
    names = [name for group in groups for name in group]
    own = set(names)
    related = [each for each in saved if not own.isdisjoint(each.names)]
    same = next((each for each in related if own == set(each.names)), None)
    if not (related or position < len(saved)):
        raise StateMismatchError(f"No saved optimizer has the parameters {some_of(names)}.")
    main = same or (related[0] if related else saved[position])
    for each in [same] if same else related:
        if each.notes.form != "named" and each.names != names:
            raise StateMismatchError(
                f"{each.notes.kind} saved state that knows parameters only by their position, so "
                "it loads only into an optimizer with the same parameters in the same order."
            )
    if same or not related:
        _check_places(groups, main)
        return Match(main, [SavedGroup(main, number) for number in range(len(groups))])
    homes = {
        name: SavedGroup(each, number)
        for each in reversed(related)
        for number, group in enumerate(each.groups)
        for name in group["params"]
    }
    has_same_groups = len(groups) == len(main.groups)
    sources = [
        _common_source(group, homes) or (SavedGroup(main, number) if has_same_groups else None)
        for number, group in enumerate(groups)
    ]
    return Match(main, sources)


def _check_places(groups: Sequence[Sequence[str]], saved: SavedOptimizer) -> None:
    """Raises unless each parameter is in the group in which it was saved."""
    if len(saved.groups) != len(groups):
        raise StateMismatchError(
            f"The optimizer has {len(groups)} parameter groups, and {len(saved.groups)} were saved."
        )
    homes = {name: number for number, group in enumerate(groups) for name in group}
    moved = [
        name
        for number, group in enumerate(saved.groups)
        for name in group["params"]
        if homes.get(name, number) != number
    ]
    if moved:
        raise StateMismatchError(
            f"{some_of(moved)} were saved in other parameter groups than the optimizer has "
            "them in, so they would get other parameters' settings."
        )


def _common_source(names: Sequence[str], homes: Mapping[str, SavedGroup]) -> SavedGroup | None:
    """Returns a saved group that had some of `names`. Raises if they had different settings."""
    examples = {homes[name]: name for name in names if name in homes}
    if (first := next(iter(examples), None)) is None:
        return None
    for other, name in examples.items():
        ours, theirs = first.settings, other.settings
        differing = [key for key in ours | theirs if not _equal(ours.get(key), theirs.get(key))]
        if differing:
            raise StateMismatchError(
                f"{examples[first]!r} and {name!r} are in one parameter group, but were saved in "
                f"other parameter groups, whose {some_of(differing)} differ. Keep them apart."
            )
    return first


def _equal(first: Any, second: Any) -> bool:
    def plain(value: Any) -> bytes:
        values = (each for _, each in leaves(value))
        return b"".join(pickle.dumps(v.tolist() if torch.is_tensor(v) else v) for v in values)

    return first is second or plain(first) == plain(second)


def scheduler_state(match: Match, ordinal: int, live: Any) -> Any:
    """Returns the saved state for an optimizer's scheduler number `ordinal`, now at `live`."""

    def of(optimizer: SavedOptimizer) -> Any:
        return optimizer.schedulers[ordinal] if ordinal < len(optimizer.schedulers) else None

    by_group = [
        (of(source.optimizer), source.number) if source else (live, number)
        for number, source in enumerate(match.sources)
    ]
    return _regrouped(of(match.main), by_group)


def _regrouped(saved: Any, by_group: list[tuple[Any, int]]) -> Any:
    """Rebuilds the lists in a scheduler's state that have a value for each parameter group.

    `by_group` has, for each live group, the same part of its source's state, and its number there.
    """
    if type(saved) is not dict and type(saved) is not list:
        return saved
    result, members = saved.copy(), [(dict(children(state)), at) for state, at in by_group]
    for key, value in children(saved):
        inner: list[tuple[Any, int]] = [(of_state.get(key), at) for of_state, at in members]
        is_by_group = key in _BY_GROUP and isinstance(value, list)
        if is_by_group and all(isinstance(each, list) and at < len(each) for each, at in inner):
            result[key] = [each[at] for each, at in inner]
        else:
            result[key] = _regrouped(value, inner)
    return result


def warn_of_other_scheduler(scheduler: object, saved: Any, live: Any) -> None:
    """Warns if keys are both missing and spare, which means another class, not another version."""
    if isinstance(saved, Mapping) and isinstance(live, Mapping):
        lacking, spare = live.keys() - saved.keys(), saved.keys() - live.keys()
        if lacking and spare:
            warn(
                f"{type(scheduler).__name__} gets the state of another kind of scheduler, which "
                f"has {some_of(sorted(spare))} and no {some_of(sorted(lacking))}. For a new "
                "schedule, restore without the scheduler."
            )


def with_counters(saved: Any, live: Any) -> Any:
    """Gives `MultiStepLR` its Counter back, which DCP's snapshots turn into a dict."""
    if isinstance(live, Counter) and isinstance(saved, Mapping):
        return Counter(saved)
    if type(saved) is dict and isinstance(live, dict):
        return {key: with_counters(value, live.get(key)) for key, value in saved.items()}
    if type(saved) is list and isinstance(live, list) and len(saved) == len(live):
        return list(map(with_counters, saved, live))
    return saved
