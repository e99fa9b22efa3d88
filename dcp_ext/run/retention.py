"""Decides which of a run's steps expire. It does no I/O, and asks for as few steps as it can."""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from difflib import get_close_matches
from typing import Any

from dcp_ext.errors import some_of, warn
from dcp_ext.run.run_files import OmittedRule, Policy, StepRecord
from dcp_ext.run.scan import Run

_MOST_LISTED = 100_000  # keeps a record within its size; any others are examined


@dataclass(frozen=True)
class Retention(Policy):
    """Applies a policy. `newest` is the record of the step that is being saved, or was last."""

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            check_count(name, getattr(self, name))
        if self.best_mode not in ("min", "max"):
            raise ValueError(f"best_mode must be 'min' or 'max', not {self.best_mode!r}")
        if not isinstance(self.best_by, str) and (self.keep_best or self.best_by is not None):
            raise ValueError(
                f"best_by must name the key of info that ranks the steps, not {self.best_by!r}"
            )

    @classmethod
    def recorded(cls, run: Run) -> "Retention":
        """Returns the policy of the job that saved the newest step."""
        latest = run.latest()
        return cls(**asdict(latest.policy)) if latest and latest.policy else cls()

    def omitted_rules(self, previous: StepRecord | None, step: int) -> tuple[OmittedRule, ...]:
        """Returns earlier jobs' rules that this one lacks. What they kept up to `step` stays."""
        if not previous:
            return ()
        policy, rules = previous.policy or Policy(), list(previous.omitted_rules)
        if policy.keep_every:
            rules.append(OmittedRule(Policy(keep_every=policy.keep_every), previous.step))
        if policy.keep_best:
            ranking = Policy(None, None, policy.keep_best, policy.best_by, policy.best_mode)
            best = tuple(number for number, _ in previous.best_steps)
            rules.append(OmittedRule(ranking, previous.step, best))
        return tuple(
            replace(each, last_step=min(each.last_step, step))
            for each in rules
            if not self._has_rule(each.rule)
        )

    def to_examine(self, run: Run, newest: StepRecord) -> list[int]:
        """Returns steps that must be examined to decide. Call it again until there are none.

        First come those that may be best, then those that may be among the last, and then those
        that may expire.
        """
        if not self._expires_any:
            return []
        if self.keep_best and self._known_best(run, newest.step) is None:
            return list(run.unexamined)
        if sum(step < newest.step for step in run.all_numbers()) <= self._room:
            return []
        kept = self._older(run, newest.step)[: self._room]
        unknown = sorted(run.unexamined.difference(kept), reverse=True)
        oldest_kept = min(kept, default=newest.step) if len(kept) == self._room else -1
        may_count = [step for step in unknown if step > oldest_kept]
        if may_count[: self._room]:
            return may_count[: self._room]
        unprotected = self._unprotected(unknown, run, newest)
        staying = {*run.unexamined - unprotected, *run.steps()} - self.outdated(run, newest)
        return list(unprotected - bases_needed(run, staying))

    def kept_by_count(self, run: Run, newest: int) -> tuple[int, ...]:
        """Returns the earlier steps that `keep_last` keeps, for the record of `newest`."""
        return tuple(self._older(run, newest)[: min(self._room, _MOST_LISTED)])

    def kept_as_best(self, run: Run, newest: StepRecord) -> list[tuple[int, float]]:
        """Returns the steps that `keep_best` keeps, each with its metric."""
        if not self.keep_best:
            return []
        recorded = self._known_best(run, newest.step) or ()
        known = {step: value for step, value in recorded if step in run.unexamined}
        metrics = {**known, **self._metrics(run), newest.step: self._metric_of(newest)}
        return self._ranked(metrics)[: self.keep_best]

    def best_steps(self, run: Run) -> list[int]:
        """Ranks the examined steps, the best first."""
        return [step for step, _ in self._ranked(self._metrics(run))]

    def expired(self, run: Run, newest: StepRecord, held: Collection[int] = ()) -> set[int]:
        """Returns the outdated steps that are not `held`, and that no remaining delta needs."""
        outdated = self.outdated(run, newest) - {*held}
        staying = {*run.unexamined, *run.steps(), newest.step} - outdated
        return outdated - bases_needed(run, staying, newest.chains)

    def outdated(self, run: Run, newest: StepRecord) -> set[int]:
        """Returns the steps that no rule keeps."""
        if not self._expires_any:
            return set()
        return self._unprotected(self._older(run, newest.step)[self._room :], run, newest)

    def metric(self, info: Any) -> float | None:
        value: Any = info.get(self.best_by) if isinstance(info, dict) else None
        is_finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
        return float(value) if is_finite else None

    def check_info(self, info: Any) -> None:
        """Warns of a likely slip in `info`. A missing metric is usual between evaluations."""
        if not (self.best_by and isinstance(info, dict)):
            return
        if not isinstance(info.get(self.best_by), int | float | None):
            warn(f"info[{self.best_by!r}] is no number, so the step cannot be best.")
        elif self.best_by not in info and (alike := get_close_matches(self.best_by, info, 1, 0.85)):
            warn(
                f"info has {alike[0]!r}, but best_by is {self.best_by!r}. The step cannot be best."
            )

    @property
    def _expires_any(self) -> bool:
        return bool(self.keep_last or self.keep_every or self.keep_best)

    @property
    def _room(self) -> int:
        """How many steps `keep_last` keeps beside the newest."""
        return (self.keep_last or 1) - 1

    def _has_rule(self, rule: Policy) -> bool:
        """Whether it has `rule`. A ranking is the same rule whatever number of steps it keeps."""
        if rule.keep_every:
            return rule.keep_every == self.keep_every
        return bool(self.keep_best) and self._has_ranking_of(rule)

    def _has_ranking_of(self, other: Policy) -> bool:
        return (other.best_by, other.best_mode) == (self.best_by, self.best_mode)

    def _unprotected(self, steps: list[int], run: Run, newest: StepRecord) -> set[int]:
        """Returns those of `steps` that only `keep_last` could keep."""
        held = {step for step, _ in self.kept_as_best(run, newest)}
        held |= {pin.step for pin in run.pins}
        held |= {step for step in steps if self.keep_every and step % self.keep_every == 0}
        for omitted in newest.omitted_rules:
            held |= _kept_by(omitted, steps)
        if (finite := last_finite_step(run, newest)) is not None:
            held.add(finite)
        elif newest.non_finite:  # Any step that was never checked may be the last finite one.
            held |= {step for step in steps if (r := run.committed(step)) and not r.non_finite}
        return set(steps) - held

    def _metric_of(self, record: StepRecord) -> float | None:
        return None if record.non_finite else self.metric(record.info)

    def _metrics(self, run: Run) -> dict[int, float | None]:
        records = sorted(run.records("committed"), key=lambda each: each.created)
        return {each.step: self._metric_of(each) for each in records}

    def _ranked(self, metrics: dict[int, float | None]) -> list[tuple[int, float]]:
        """Sorts the steps that have a metric, the best first. Of equals, the earlier is better."""
        sign = 1 if self.best_mode == "min" else -1
        known = ((step, value) for step, value in metrics.items() if value is not None)
        return sorted(known, key=lambda each: (sign * each[1], each[0]))

    def _known_best(self, run: Run, newest: int) -> tuple[tuple[int, float], ...] | None:
        """Returns the latest record's ranking, if it has this rule and its steps are unchanged."""
        latest = _latest(run, newest)
        if not (latest and (policy := latest.policy)):
            return None
        is_same_rule = self._has_ranking_of(policy) and policy.keep_best == self.keep_best
        unchanged = {*run.unexamined, *run.steps()} - {newest}
        is_whole = all(step in unchanged for step, _ in latest.best_steps)
        return latest.best_steps if is_same_rule and is_whole else None

    def _older(self, run: Run, newest: int) -> list[int]:
        """Returns the earlier committed steps, newest first, with those that the record lists."""
        latest = _latest(run, newest)
        vouched = run.unexamined.intersection(latest.earlier_steps if latest else ())
        examined = (step for step in run.steps() if step < newest)
        return sorted(vouched.union(examined) - {newest}, reverse=True)


def _latest(run: Run, newest: int) -> StepRecord | None:
    return run.committed(max((step for step in run.steps() if step <= newest), default=-1))


def _kept_by(omitted: OmittedRule, steps: list[int]) -> set[int]:
    every = omitted.rule.keep_every
    kept = (step for step in steps if step % every == 0) if every else omitted.best_steps
    return {step for step in kept if step <= omitted.last_step}


def last_finite_step(run: Run, record: StepRecord) -> int | None:
    """If `record`'s weights are not finite, returns the newest earlier step whose weights are."""
    if not record.non_finite:
        return None
    earlier = (run.committed(step) for step in run.steps() if step < record.step)
    finite = [each.step for each in earlier if each and each.is_known_finite]
    # The record vouches for a step that has not been examined. A late mirror may not have it.
    if record.last_finite_step in run.unexamined:
        finite.append(record.last_finite_step)
    return max(finite, default=None)


def non_finite_notice(run: Run, record: StepRecord) -> str:
    """Tells the user that `record`'s weights are not finite, and where to go back to."""
    finite = last_finite_step(run, record)
    advice = (
        "No earlier step is known to be finite."
        if finite is None
        else f"The newest finite step is {finite}, which retention keeps. To go back to it, call "
        f"restore(state, {finite})."
    )
    keys = some_of(record.non_finite)
    return f"Step {record.step} has NaN or infinity in weights such as {keys}. {advice}"


def check_count(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{name} must be None or an integer from 1 up, not {value!r}")


def chains_with(run: Run, step: int, bases: Collection[int]) -> tuple[tuple[int, int], ...]:
    """Returns the first and the last step of each chain that is left, for the record of `step`.

    A delta's base is the step before it, so a chain is a range of steps: a full one and its deltas.
    Each record carries the ranges on, so that a save need not look for them in old folders.
    """
    numbers, known = run.all_numbers(), _known_chains(run)
    earlier = {
        first: min(last, step - 1)
        for first, last in known.items()
        if first in numbers and first < step
    }
    return tuple(sorted((earlier | ({min(bases): step} if bases else {})).items()))


def bases_needed(
    run: Run, kept: Collection[int], chains: Iterable[tuple[int, int]] = ()
) -> set[int]:
    """Returns the bases of the `kept` and the set-aside steps. `chains` adds to the records'."""
    held = {base for rollback in run.rollbacks for base in rollback.bases}
    for record in run.records("set aside"):
        # A rollback lists only the bases of what it saw, which may be less than a mirror has.
        if (last := run.last_step_of(record.timeline.id)) < record.step:
            held.update(base for base in record.bases if base <= last)
    ends = sorted({*kept, *held})
    numbers = sorted(run.all_numbers())
    for first, last in (*_known_chains(run).items(), *chains):
        in_chain = ends[bisect_right(ends, first) : bisect_right(ends, last)]
        if in_chain:
            held.update(numbers[bisect_left(numbers, first) : bisect_left(numbers, in_chain[-1])])
    return held


def _known_chains(run: Run) -> Mapping[int, int]:
    """Returns the last step of each chain that the records list, by its first."""
    records = run.records("committed", "damaged")
    return dict(sorted(chain for record in records for chain in record.chains))
