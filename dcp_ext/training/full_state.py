"""Between a state that is sharded over ranks and one ordinary file."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful

from dcp_ext.errors import StateMismatchError, some_of, warn
from dcp_ext.planning.renaming import Rename, check_rename
from dcp_ext.single_file.files import DEFAULT_SHARD_SIZE, SingleFile
from dcp_ext.storage.locations import PathLike, shown
from dcp_ext.training.full.couriers import TensorChannel
from dcp_ext.training.full.gathering import Gathering
from dcp_ext.training.full.matching import Matching
from dcp_ext.training.full.scattering import Scattering, Wants
from dcp_ext.training.full.statefuls import StateDicts, without_notes
from dcp_ext.training.team import FirstFailure


def save_full(
    path: PathLike,
    state: dict[Any, Any] | Stateful,
    *,
    max_shard_size: int = DEFAULT_SHARD_SIZE,
    storage_options: Mapping[str, Any] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Writes `state`, with whole tensors, to a file that plain torch or safetensors opens.

    Call it on every rank. Rank 0 writes, atomically, and a failure is raised on all ranks.

    Args:
        path: A local path or an fsspec URL. A `.safetensors` file has dotted keys and only
            tensors. A `.pt`, `.pth` or `.bin` file is nested, and rank 0 holds all of it in memory.
        state: A dict, or an object with `state_dict`, such as a model or a `TrainState`. It may
            hold more of both.
        max_shard_size: Past this many bytes, safetensors are split into Hugging Face's shards
            and index.
        storage_options: Passed to fsspec.
        process_group: The ranks that take part; by default, all.
    """
    channel = TensorChannel(process_group)
    gathering = Gathering(channel)
    parts = channel.collect(lambda: gathering.describe(StateDicts(state).expanded))
    with channel.together():
        if channel.rank:
            gathering.serve()
            return
        with gathering.served():
            if not isinstance(max_shard_size, int) or max_shard_size < 1:
                raise ValueError(f"max_shard_size is a number of bytes, not {max_shard_size!r}")
            tree = gathering.merge(dict(enumerate(parts)))
            if gathering.differing:
                warn(
                    f"The values of {some_of(gathering.differing)} differ between ranks, and one "
                    "file keeps only the lowest rank's."
                )
            file = SingleFile(path, storage_options)
            file.write(tree if file.kind == "pt" else without_notes(tree), max_shard_size)


def load_full(
    path: PathLike,
    state: dict[Any, Any] | Stateful,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    allow_lossy_cast: bool = False,
    trust_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Loads a file of whole tensors into `state`, in place, however that is sharded.

    Call it on every rank. Only rank 0 reads, and a failure is raised on all ranks. Keys and
    shapes are checked before anything is changed.

    Args:
        path: A local path or an fsspec URL, as for `save_full`.
        state: As for `save_full`. An optimizer may be fresh. An empty dict gets all that the file
            has in its place.
        strict: Whether it is an error that the file lacks a key, and worth a warning that it has
            tensors which `state` does not.
        rename: Maps prefixes of the file's dotted keys to the state's, or is a function from the
            one key to the other.
        allow_lossy_cast: Load values that do not fit the target's dtype.
        trust_pickle: Unpickle a `.pt` file without restriction, which may run its code.
        storage_options: Passed to fsspec.
        process_group: The ranks that take part; by default, all.
    """
    channel = TensorChannel(process_group)
    scattering = Scattering(channel, allow_lossy_cast=allow_lossy_cast)
    tree, saved = channel.share(
        lambda: scattering.describe(
            SingleFile(path, storage_options).read(trust_pickle=trust_pickle)
        )
    )
    with channel.together():
        check_rename(rename)
        matching = Matching(state, tree, rename)
        if strict and (missing := matching.missing_keys()):
            raise StateMismatchError(
                f"{str(shown(path))!r} lacks {some_of(missing)}. {matching.advice()}"
            )
    wants = channel.collect(lambda: Wants.of(matching.targets))
    with channel.together():
        scattering.run(saved, matching.targets, wants)
    with channel.together():
        failure = FirstFailure()
        for step in matching.steps:
            with failure.deferring():  # The next may be a collective.
                step()
        failure.raise_if_any()
        if strict and (unread := scattering.unread_keys()):
            warn(f"{str(shown(path))!r} has tensors that were not loaded: {some_of(unread)}.")
        for keys in scattering.conflicts():
            warn(f"{keys} were saved with different values, but are tied here. The last one won.")
