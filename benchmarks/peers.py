"""Other checkpoint libraries, where installed. Each gets plain shards, its best case."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.contenders import Contender
from benchmarks.states import State, local_tensors

Tensors = dict[str, torch.Tensor]


def installed_peers(rank: int) -> Iterator[Contender]:
    yield _safetensors(rank)
    if importlib.util.find_spec("torchsnapshot"):
        yield _torchsnapshot()
    if importlib.util.find_spec("torch_checkpointing"):
        yield _torch_checkpointing(direct=False)
        yield _torch_checkpointing(direct=True)


def _peer(
    name: str, save: Callable[[Tensors, str], object], load: Callable[[Tensors, str], object]
) -> Contender:
    def shards(state: State) -> Tensors:
        return {str(number): tensor for number, tensor in enumerate(local_tensors(state))}

    def save_and_sync(state: State, path: str) -> None:
        save(shards(state), path)
        for file in filter(Path.is_file, Path(path).rglob("*")):
            # Another rank may be about to rename it.
            with suppress(FileNotFoundError), open(file, "rb") as stream:
                os.fsync(stream.fileno())

    def load_in_place(state: State, path: str) -> int:
        load(shards(state), path)
        return 0

    return Contender(name, False, False, save_and_sync, load_in_place)


def _safetensors(rank: int) -> Contender:
    def save(tensors: Tensors, path: str) -> None:
        os.makedirs(f"{path}/{rank}", exist_ok=True)
        save_file(tensors, f"{path}/{rank}/shards.safetensors")

    def load(tensors: Tensors, path: str) -> None:
        with safe_open(f"{path}/{rank}/shards.safetensors", "pt") as file:
            for key, tensor in tensors.items():
                tensor.copy_(file.get_tensor(key))

    return _peer("safetensors", save, load)


def _torchsnapshot() -> Contender:
    from torchsnapshot import Snapshot, StateDict

    return _peer(
        "torchsnapshot",
        lambda tensors, path: Snapshot.take(path, {"state": StateDict(tensors)}),
        lambda tensors, path: Snapshot(path).restore({"state": StateDict(tensors)}),
    )


def _torch_checkpointing(*, direct: bool) -> Contender:
    from torch_checkpointing import CheckpointManager
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    config = CheckpointManager.Config.with_sync_save()
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=direct)
    config.save.writer_config.barrier_config = None  # The benchmark has its own.
    manager = config.build()
    return _peer(
        f"torch-checkpointing{', direct I/O' if direct else ''}",
        lambda tensors, path: manager.save(path, {"state": tensors}),
        lambda tensors, path: manager.load(path, into={"state": tensors}),
    )
