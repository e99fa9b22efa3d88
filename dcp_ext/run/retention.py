"""Which of a run's steps expire. It asks for no more of the run than it needs to decide."""

from dataclasses import dataclass

from dcp_ext.run.scan import Run

_MOST_LISTED = 100_000  # keeps a record within its size; any others are examined


@dataclass(frozen=True)
class Retention:
    """`newest` is the step that is being saved."""

    keep_last: int | None
    keep_every: int | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be None or an integer from 1 up, not {value!r}")

    def to_examine(self, run: Run, newest: int) -> list[int]:
        """First the steps that may count among the last ones, and then those that may expire."""
        if not (self.keep_last or self.keep_every):
            return []
        if sum(step < newest for step in run.all_numbers()) <= self._room:
            return []
        kept = self._older(run, newest)[: self._room]
        unknown = sorted(run.unexamined.difference(kept), reverse=True)
        oldest_kept = min(kept, default=newest) if len(kept) == self._room else -1
        may_count = [step for step in unknown if step > oldest_kept]
        return may_count[: self._room] or list(filter(self._may_expire, unknown))

    def kept_by_count(self, run: Run, newest: int) -> tuple[int, ...]:
        return tuple(self._older(run, newest)[: min(self._room, _MOST_LISTED)])

    def expired(self, run: Run, newest: int) -> set[int]:
        if not (self.keep_last or self.keep_every):
            return set()
        return set(filter(self._may_expire, self._older(run, newest)[self._room :]))

    @property
    def _room(self) -> int:
        return (self.keep_last or 1) - 1

    def _may_expire(self, step: int) -> bool:
        return not self.keep_every or step % self.keep_every != 0

    def _older(self, run: Run, newest: int) -> list[int]:
        """The committed steps, newest first. The latest record vouches for unexamined ones."""
        steps = [step for step in run.steps() if step <= newest]
        latest = run.committed(steps[-1]) if steps else None
        vouched = run.unexamined.intersection(latest.earlier_steps if latest else ())
        return sorted({*steps, *vouched} - {newest}, reverse=True)
