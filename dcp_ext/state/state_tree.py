"""Between a user's dict of Statefuls and values, and the plain state dict that DCP takes."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful

Path = tuple[str, ...]


def statefuls(state: Mapping[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """In an order that all ranks share, since their methods may communicate."""
    for key in sorted(state, key=str):
        if isinstance(state[key], Stateful):
            yield (*path, key), state[key]
        elif isinstance(state[key], Mapping):
            yield from statefuls(state[key], (*path, key))
        elif _hides_stateful(state[key]):
            raise TypeError(
                f"{'.'.join(map(str, (*path, key)))!r} has a Stateful in a list or tuple, where "
                "it would be pickled and never restored in place. Put it in a dict."
            )


def _hides_stateful(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return any(map(_hides_stateful, value.values() if isinstance(value, Mapping) else value))
    return hasattr(value, "load_state_dict") and isinstance(value, Stateful)


def expanded(
    state: Mapping[Any, Any], state_of: Callable[[Path, Any], Any] | None = None
) -> dict[Any, Any]:
    """With each Stateful's state dict in its place. Only the dicts that lead to one are copies."""
    plain = dict(state)
    for path, each in statefuls(state):
        holder = plain
        for key in path[:-1]:
            holder[key] = dict(holder[key])
            holder = holder[key]
        holder[path[-1]] = state_of(path, each) if state_of else each.state_dict()
    return plain


def put_back(state: MutableMapping[Any, Any], loaded: Mapping[Any, Any]) -> None:
    for key in sorted(state, key=str):
        value = state[key]
        if isinstance(value, Stateful):
            value.load_state_dict(loaded[key])
        elif isinstance(value, MutableMapping) and any(statefuls(value)):
            put_back(value, loaded[key])
        else:
            state[key] = loaded[key]


@contextmanager
def containers_kept_on_failure(state: Any) -> Iterator[None]:
    """A load that fails may have filled lists and dicts that are shorter in an earlier step."""
    before = [(container, container.copy()) for container in _containers(state)]
    try:
        yield
    except BaseException:
        for container, content in before:
            container.clear()
            if isinstance(container, list):
                container.extend(content)
            else:
                for key, value in content.items():
                    container[key] = value
        raise


def _containers(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        yield value
        for member in value.values() if isinstance(value, dict) else value:
            if isinstance(member, dict | list):
                yield from _containers(member)
