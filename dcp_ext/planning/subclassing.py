"""Shortcuts that a user's subclass would notice are taken only when there is none to notice."""


def overrides(instance: object, base: type, *methods: str) -> bool:
    """Also if the class that defines one is mixed in behind `base`."""
    if type(instance) is base:
        return False
    if not isinstance(instance, base):
        return True
    others = [kind for kind in type(instance).__mro__ if kind not in base.__mro__]
    return any(name in vars(kind) for kind in others for name in methods)
