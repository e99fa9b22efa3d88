"""Pairs the parameters of a saved optimizer state with a target's, by name or by position."""

from collections.abc import Mapping
from typing import Any

from dcp_ext.errors import StateMismatchError, some_of


def is_optimizer_state(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("state"), Mapping)
        and isinstance(groups := value.get("param_groups"), list)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    )


def pair_parameters(
    key: str, target: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[Any, Any]:
    """For each of the target's parameters, its name or index in the saved state."""
    sizes, saved_sizes = ([len(g["params"]) for g in s["param_groups"]] for s in (target, saved))
    subject = f"the optimizer at {key!r}" if key else "the optimizer"
    if sizes != saved_sizes:
        raise StateMismatchError(
            f"The groups of {subject} have {sizes} parameters, and the saved ones {saved_sizes}."
        )
    pairs = {}
    for group, saved_group in zip(target["param_groups"], saved["param_groups"], strict=True):
        names, saved_names = _by_name(group), _by_name(saved_group)
        if names and names.keys() == saved_names.keys():
            pairs.update({each: saved_names[name] for name, each in names.items()})
        elif names and saved_names and not _differ_by_prefix(list(names), list(saved_names)):
            raise StateMismatchError(
                f"The saved group of {subject} has other parameters: it lacks "
                f"{some_of([name for name in names if name not in saved_names])}."
            )
        else:
            pairs.update(zip(group["params"], saved_group["params"], strict=True))
    return pairs


def _by_name(group: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if the group does not name its parameters."""
    parameters = group["params"]
    is_keyed_by_name = all(isinstance(each, str) for each in parameters)
    names = parameters if is_keyed_by_name else group.get("param_names", ())
    return dict(zip(names, parameters, strict=False))


def _differ_by_prefix(names: list[str], others: list[str]) -> bool:
    """As with a wrapper's `module.` on one side."""
    return all(
        f".{name}".endswith(f".{other}") or f".{other}".endswith(f".{name}")
        for name, other in zip(names, others, strict=False)
    )
