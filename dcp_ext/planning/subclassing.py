"""Shortcuts that a user's subclass would notice are taken only when there is none to notice."""


def overrides(instance: object, base: type, *methods: str) -> bool:
    return any(getattr(type(instance), name, None) is not getattr(base, name) for name in methods)
