"""Shortcuts that a user's subclass would notice are taken only when there is none to notice."""


class Overrides:
    """Records which hooks a user has overridden in one writer, reader or planner, at set-up.

    An override may cost speed, and must never cost a check. It may be in a subclass, in a class
    that is mixed in behind `base`, or on the instance.
    """

    def __init__(self, instance: object, base: type) -> None:
        self._is_unrelated = not isinstance(instance, base)
        others = [kind for kind in type(instance).__mro__ if kind not in base.__mro__]
        self._names = frozenset(name for owner in (instance, *others) for name in vars(owner))

    def any_of(self, *hooks: str) -> bool:
        return self._is_unrelated or not self._names.isdisjoint(hooks)
