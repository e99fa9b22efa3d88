"""Shortcuts that a user's subclass would notice are taken only when there is none to notice."""


def overrides(instance: object, base: type, *methods: str) -> bool:
    """Also if one is set on the instance, or in a class that is mixed in behind `base`."""
    if not isinstance(instance, base) or not vars(instance).keys().isdisjoint(methods):
        return True
    if type(instance) is base:
        return False
    others = [kind for kind in type(instance).__mro__ if kind not in base.__mro__]
    return any(name in vars(kind) for kind in others for name in methods)
