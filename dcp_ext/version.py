"""The package's version, which the build reads too, and how other libraries' are compared."""

__version__ = "0.1.0"


def release_of(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers of a library's version."""
    return tuple(map(int, version.split(".")[:2]))
