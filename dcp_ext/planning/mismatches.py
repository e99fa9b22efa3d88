"""All the ways in which a checkpoint fails to fit a state dict, told in one message."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dcp_ext.errors import StateMismatchError, some_of


@dataclass
class Mismatches:
    missing: list[str] = field(default_factory=list)
    holes: list[str] = field(default_factory=list)
    # These are keys with their details, ready to be shown.
    shapes: list[str] = field(default_factory=list)
    not_tensors: list[str] = field(default_factory=list)
    lossy_casts: list[str] = field(default_factory=list)
    impossible_casts: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def error(
        self, checkpoint: str | None, hint: str = "", file_problems: Sequence[str] = ()
    ) -> StateMismatchError:
        lines = list(self._lines(hint))
        if file_problems:
            lines.append(f"Besides, {some_of(file_problems, show=str)}.")
        name = "The checkpoint" if checkpoint is None else repr(checkpoint)
        heading = f"{name} does not fit the state dict, so nothing was loaded."
        return StateMismatchError(("\n- " if len(lines) > 1 else " ").join([heading, *lines]))

    def _lines(self, hint: str) -> Iterator[str]:
        if missing := self.missing:
            yield f"Missing key in checkpoint ({len(missing)} in all): {some_of(missing)}.{hint}"
        for heading, described in (
            ("Size mismatch for", self.shapes),
            ("What was saved as a tensor needs one as its target:", self.not_tensors),
            ("These casts need allow_lossy_cast=True:", self.lossy_casts),
            ("Torch cannot cast", self.impossible_casts),
        ):
            if described:
                yield f"{heading} {some_of(described, show=str)}."
        if self.holes:
            yield (
                f"The checkpoint holds only part of what this rank needs of {some_of(self.holes)}. "
                "Some ranks did not take part in the save, or their files are not here."
            )
