"""`convert --format hf`: finds the model in a step, and makes it a model directory's files."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch

from dcp_ext.errors import CheckpointError, StateMismatchError, some_of
from dcp_ext.format import names
from dcp_ext.fs.directory import Directory
from dcp_ext.full_state.export_plan import Distributed
from dcp_ext.full_state.model_directory import ModelFiles, adapted_config
from dcp_ext.full_state.save_pretrained import SaveRules
from dcp_ext.state.export_casts import first_float_dtype
from dcp_ext.state.notes import NOTES, Notes
from dcp_ext.state.pretrained import CONFIG, GENERATION_CONFIG, Description
from dcp_ext.tools.contents import Contents, LazyObject
from dcp_ext.tools.lazy_export import LazyShards


class IncompleteModelError(StateMismatchError):
    """The chosen keys are only a part of a model."""


class SavedModel(NamedTuple):
    """The model that an export has found in its source."""

    description: Description
    keys: list[str]  # of the source, among which the model's are
    prefix: str  # of a `TrainState`'s
    is_own: bool  # The step has the description, which therefore fits its tensors.


def find_model(
    contents: Contents, chosen: Collection[str], assets: Mapping[str, bytes]
) -> SavedModel | None:
    """Returns the one model among the `chosen` keys. None if no config is known."""
    models = {}
    for prefix, described in train_states(contents):
        if keys := [key for key in chosen if key.startswith(prefix)]:
            models[prefix[:-1]] = described, keys
    if CONFIG not in assets and not any(described for described, _ in models.values()):
        return None
    if len(models) > 1:
        raise _several(models)
    name, (described, keys) = next(iter(models.items()), ("", (None, list(chosen))))
    if described:
        return SavedModel(described, keys, f"{name}.", True)
    described = Description.of_files(assets)
    return SavedModel(described, keys, f"{name}.", False) if described else None


def model_dtypes(
    contents: Contents, model_directory: Directory | None, dtype: torch.dtype
) -> dict[str, torch.dtype]:
    """Returns what `from_pretrained(dtype=)` gives those of the source's keys that a model has."""
    models = dict(train_states(contents))
    if model_directory and model_directory.size(CONFIG):
        models[""] = Description.of_files({CONFIG: model_directory.read(CONFIG)})
    dtypes: dict[str, torch.dtype] = {}
    for prefix, described in models.items():
        if described and (rules := rules_of(described)):
            dtypes |= SaveRules.dtypes_in(rules.model, dtype, prefix)
    return dtypes


def train_states(contents: Contents) -> Iterator[tuple[str, Description | None]]:
    """Yields the prefix of each `TrainState`'s model, and what the step says of that."""
    for key, value in contents.values.items():
        if key.rpartition(".")[2] == NOTES and isinstance(value, LazyObject):
            yield f"{key.removesuffix(NOTES)}model.", Notes.of({NOTES: value.read()}).model


def model_files(
    saved: SavedModel,
    shards: LazyShards,
    dtype: torch.dtype | None,
    assets: Mapping[str, bytes] | None,
) -> ModelFiles:
    """Returns what `save_full` would write for the model, whose keys may have a prefix.

    `assets` is None if no directory is to be written, which the model's code would have to be in.
    """
    tensors = shards.tensors
    if (rules := rules_of(saved.description)) is None:
        return _without_rules(saved, tensors, dtype, assets)
    expected = rules.model.state_dict()
    own = _under_own_keys(tensors, expected)
    needed = rules.adapter_keys(expected) if rules.adapter_config else expected
    present = {*own, *(key for key, kept in rules.ties.items() if kept in own)}
    if missing := [key for key in needed if key not in present]:
        raise IncompleteModelError(
            f"The source lacks {some_of(missing)} of a {rules.class_name}. It has "
            f"{some_of(tensors)}. Use --rename for other names. A step that was saved with "
            "trainable_only must be restored onto its base, and exported with save_full."
        )
    unfit = [k for k, v in own.items() if k not in expected or expected[k].shape != v.shape]
    if unfit and not saved.is_own:
        raise StateMismatchError(
            f"The config among the assets is not this model's: its {rules.class_name} has no "
            f"place for {some_of(unfit)}, or needs another shape. Give --assets-from a folder that "
            "has the model's own config."
        )
    if rules.adapter_config:
        return rules.adapter_files(own, needed, dtype)
    return rules.files(own, dtype, lambda key, other: shards.are_equal(own[key], own[other]))


def rules_of(description: Description) -> SaveRules | None:
    """Builds the model on the meta device. None if its class is not one of transformers' own."""
    try:
        model = description.on_meta()
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"The installed libraries cannot build a {description.classes[0]} from its config: "
            f"{error!r}. Install the transformers, and the peft, that the job had."
        ) from error
    if model is None:
        return None
    rules = SaveRules(model)
    rules.class_name = description.classes[0]
    if not rules.adapter_config:
        rules.bare = model  # It is whole and unwrapped, so the rules need not build it again.
    return rules


def _under_own_keys(
    tensors: Mapping[str, Distributed], expected: Collection[str]
) -> dict[str, Distributed]:
    """Returns the tensors under the prefix that has the most `expected` keys, without it."""
    counts = Counter(
        key[:at]
        for key in tensors
        for at in (0, *(place + 1 for place, letter in enumerate(key) if letter == "."))
        if key[at:] in expected
    )
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())] or [""]
    if len(best) > 1:
        raise _several([prefix[:-1] for prefix in best])
    return {k.removeprefix(best[0]): v for k, v in tensors.items() if k.startswith(best[0])}


def _without_rules(
    saved: SavedModel,
    tensors: Mapping[str, Distributed],
    dtype: torch.dtype | None,
    assets: Mapping[str, bytes] | None,
) -> ModelFiles:
    """Returns the files of a model with code of its own, which is never run. Its keys stay."""
    described = saved.description
    config = json.loads(described.config) | {"architectures": described.classes[:1]}
    if dtype or described.adapter_config:
        raise StateMismatchError(
            f"{described.classes[0]} is no class of the installed transformers, so only its own "
            "code knows what to cast, and how to name an adapter's weights. Restore the step, and "
            "export it with save_full."
        )
    entries = (each for each in config.get("auto_map", {}).values() if isinstance(each, str))
    code = {f"{each.rpartition('.')[0]}.py" for each in entries if "--" not in each}
    if assets is not None and (lacking := sorted(code - assets.keys())):
        raise StateMismatchError(
            f"{described.classes[0]} needs its code, {some_of(lacking)}, which a step does not "
            "hold. Pass --assets-from the directory that the model came from."
        )
    text = json.dumps({"dtype": None} | config, indent=2).encode()
    configs = {CONFIG: adapted_config(text, first_float_dtype(tensors))}
    if described.generation_config:
        configs[GENERATION_CONFIG] = described.generation_config.encode()
    own = {key.removeprefix(saved.prefix): each for key, each in tensors.items()}
    return ModelFiles(names.MODEL, own, configs)


def _several(prefixes: Collection[str]) -> ValueError:
    listed = ", ".join(map(repr, sorted(prefixes)))
    return ValueError(f"The source has several models: {listed}. Choose one with --include.")
