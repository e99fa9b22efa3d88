"""Which of a run's steps expire. It asks for no more of the run than it needs to decide."""

import sys
from collections.abc import Collection
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from typing import Any

from dcp_ext.errors import warn
from dcp_ext.run.chains import bases_needed
from dcp_ext.run.run_files import Policy, StepRecord
from dcp_ext.run.scan import Run

_MOST_LISTED = 100_000  # keeps a record within its size; any others are examined


@dataclass(frozen=True)
class Retention(Policy):
    """`newest` is the step that is being saved, and `info` is that step's."""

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
        """That of the job which saved the newest step."""
        latest = run.latest()
        return cls(**asdict(latest.policy)) if latest and latest.policy else cls()

    def to_examine(self, run: Run, newest: int, info: Any) -> list[int]:
        """Those that may be best, that may count among the last, and then that may expire."""
        if not self._expires_any:
            return []
        if self.keep_best and self._known_best(run, newest) is None:
            return list(run.unexamined)
        if sum(step < newest for step in run.all_numbers()) <= self._room:
            return []
        kept = self._older(run, newest)[: self._room]
        unknown = sorted(run.unexamined.difference(kept), reverse=True)
        oldest_kept = min(kept, default=newest) if len(kept) == self._room else -1
        may_count = [step for step in unknown if step > oldest_kept]
        if may_count[: self._room]:
            return may_count[: self._room]
        unprotected = self._unprotected(unknown, run, newest, info)
        staying = {*run.unexamined - unprotected, *run.steps()} - self.outdated(run, newest, info)
        return list(unprotected - bases_needed(run, staying))

    def kept_by_count(self, run: Run, newest: int) -> tuple[int, ...]:
        return tuple(self._older(run, newest)[: min(self._room, _MOST_LISTED)])

    def kept_as_best(self, run: Run, newest: int, info: Any) -> list[tuple[int, float]]:
        if not self.keep_best:
            return []
        known = {
            step: value
            for step, value in self._known_best(run, newest) or ()
            if step in run.unexamined
        }
        metrics = {**known, **self._metrics(run), newest: self.metric(info)}
        return self._ranked(metrics)[: self.keep_best]

    def best_steps(self, run: Run) -> list[int]:
        """Of the examined steps, the best first."""
        return [step for step, _ in self._ranked(self._metrics(run))]

    def expired(self, run: Run, newest: StepRecord, held: Collection[int] = ()) -> set[int]:
        """The outdated steps, but for those that are `held` or that a remaining delta needs."""
        outdated = self.outdated(run, newest.step, newest.info) - {*held}
        staying = {*run.unexamined, *run.steps(), newest.step} - outdated
        return outdated - bases_needed(run, staying, newest.chains)

    def outdated(self, run: Run, newest: int, info: Any) -> set[int]:
        """The steps that no rule keeps."""
        if not self._expires_any:
            return set()
        return self._unprotected(self._older(run, newest)[self._room :], run, newest, info)

    def metric(self, info: Any) -> float | None:
        value: Any = info.get(self.best_by) if isinstance(info, dict) else None
        is_finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
        return float(value) if is_finite else None

    def check_info(self, info: Any) -> None:
        """A missing metric is usual between evaluations, so only a likely slip gets a warning."""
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
        return (self.keep_last or 1) - 1

    def _unprotected(self, steps: list[int], run: Run, newest: int, info: Any) -> set[int]:
        held = {step for step, *_ in (*self.kept_as_best(run, newest, info), *run.pins)}
        return {step for step in steps if not self.keep_every or step % self.keep_every} - held

    def _metrics(self, run: Run) -> dict[int, float | None]:
        records = (folder.record for folder in run.having("committed") if folder.record)
        return {
            each.step: self.metric(each.info)
            for each in sorted(records, key=lambda each: each.created)
        }

    def _ranked(self, metrics: dict[int, float | None]) -> list[tuple[int, float]]:
        """Of equals, the earlier step is the better."""
        sign = 1 if self.best_mode == "min" else -1
        known = ((step, value) for step, value in metrics.items() if value is not None)
        return sorted(known, key=lambda each: (sign * each[1], each[0]))

    def _known_best(self, run: Run, newest: int) -> tuple[tuple[int, float], ...] | None:
        """The latest record's ranking, if it is by the same rule and none of it has changed."""
        latest = _latest(run, newest)
        if not (latest and (policy := latest.policy)):
            return None
        is_same_rule = (policy.best_by, policy.best_mode, policy.keep_best) == (
            self.best_by,
            self.best_mode,
            self.keep_best,
        )
        unchanged = {*run.unexamined, *run.steps()} - {newest}
        is_whole = all(step in unchanged for step, _ in latest.best_steps)
        return latest.best_steps if is_same_rule and is_whole else None

    def _older(self, run: Run, newest: int) -> list[int]:
        """The committed steps, newest first. The latest record vouches for unexamined ones."""
        latest = _latest(run, newest)
        vouched = run.unexamined.intersection(latest.earlier_steps if latest else ())
        return sorted(
            {*(step for step in run.steps() if step < newest), *vouched} - {newest}, reverse=True
        )


def _latest(run: Run, newest: int) -> StepRecord | None:
    return run.committed(max((step for step in run.steps() if step <= newest), default=-1))


def check_count(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{name} must be None or an integer from 1 up, not {value!r}")
