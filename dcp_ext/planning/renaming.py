"""`rename`: which saved key each key of the state dict gets its value from."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from dcp_ext.errors import StateMismatchError

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]

_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_MOST_SUGGESTED = 4


def check_rename(rename: object) -> None:
    is_mapping = isinstance(rename, Mapping) and all(
        isinstance(text, str) for pair in rename.items() for text in pair
    )
    if not (rename is None or is_mapping or callable(rename)):
        raise ValueError(
            "rename must map prefixes of saved keys to their replacements, or be a function from "
            f"a saved key to a key of the state dict, not {rename!r}"
        )


def renamed(key: str, rename: Rename) -> str:
    if not isinstance(rename, Mapping):
        if not isinstance(result := rename(key), str):
            raise StateMismatchError(f"rename gave {result!r} for {key!r}, which is not a key.")
        return result
    prefix = max(filter(key.startswith, rename), key=len, default=None)
    return key if prefix is None else rename[prefix] + key[len(prefix) :]


def saved_keys_by_name(saved: Iterable[str], rename: Rename | None) -> dict[str, str]:
    """Each saved key, under the name that it has in the state dict."""
    if not rename:
        return {key: key for key in saved}
    by_name: dict[str, str] = {}
    for key in saved:
        name = renamed(key, rename)
        if by_name.setdefault(name, key) != key:
            raise StateMismatchError(
                f"rename turns both {by_name[name]!r} and {key!r} into {name!r}."
            )
    return by_name


def suggest_rename(wanted: Collection[str], saved: Collection[str]) -> str | None:
    """The text of a `rename` under which every wanted key is found, if a simple one exists."""
    for wrapper in _WRAPPERS:
        unwrapped = {key.replace(wrapper, "") for key in saved}
        places = {key.partition(wrapper)[0] for key in saved if wrapper in key}
        if len(places) > _MOST_SUGGESTED and unwrapped.issuperset(wanted):
            return f"lambda key: key.replace({wrapper!r}, '')"
    rename: dict[str, str] = {}
    for _ in range(_MOST_SUGGESTED + 1):
        names = {renamed(key, rename): key for key in saved}
        missing = [key for key in wanted if key not in names]
        if not missing:
            return repr(rename) if len(names) == len(saved) else None
        spare = [key for name, key in names.items() if name not in wanted]
        if (prefixes := _likeliest_prefixes(missing, spare)) is None:
            break
        rename[prefixes[0]] = prefixes[1]
    return None


def _likeliest_prefixes(missing: list[str], spare: list[str]) -> tuple[str, str] | None:
    """The change of prefix that turns a spare key into the first missing one, unless ambiguous."""
    by_ending = defaultdict(list)
    for key in spare:
        for ending in _endings(key):
            by_ending[ending].append(key)
    common = next(filter(by_ending.__contains__, _endings(missing[0])), None)
    if common is None:
        return None
    new = missing[0].removesuffix(common)
    olds = [key.removesuffix(common) for key in by_ending[common]]
    olds = [old for old in olds if old.startswith(new) or new.startswith(old)] or olds
    return (olds[0], new) if len(olds) == 1 else None


def _endings(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
