"""The states that are saved and loaded."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

State = dict[str, Any]


def model_state(name: str, device: torch.device, *, shard: bool, optimizer: bool) -> State:
    """A pretrained model in its published dtype; with `optimizer`, after one AdamW step."""
    transformers_logging.disable_progress_bar()
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, copy=True)  # no longer a view of the file
    model.to(device)
    if shard:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in list(model.modules()):
            if type(module).__name__ in model._no_split_modules:
                fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)
    if not optimizer:
        state: State = {"model": get_model_state_dict(model)}
    else:
        adamw = torch.optim.AdamW(model.parameters(), lr=1e-5)
        tokens = torch.arange(100, 108, device=device).unsqueeze(0)
        model(input_ids=tokens, labels=tokens).loss.backward()
        adamw.step()
        adamw.zero_grad()
        state = dict(zip(("model", "optim"), get_state_dict(model, adamw), strict=True))
    # As in the published file, a tied weight appears once.
    once = {key for key, _ in model.named_parameters()} | {key for key, _ in model.named_buffers()}
    state["model"] = {key: value for key, value in state["model"].items() if key in once}
    return state


def repacked(state: State, count: int, mib: int, *, shard: bool) -> State:
    """The weights of `state`, repeated to fill `count` tensors of a larger model's size."""
    values = torch.cat([tensor.flatten() for tensor in local_tensors(state)])
    size = mib * (1 << 20) // values.itemsize
    stream = values.repeat(-(-count * size // len(values)))[: count * size]
    tensors = [part.view(-1, 4096).clone() for part in stream.split(size)]
    if shard:
        mesh = init_device_mesh(values.device.type, (dist.get_world_size(),))
        tensors = [distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for t in tensors]
    return {f"layer{number}.weight": tensor for number, tensor in enumerate(tensors)}


def leaves(state: Any) -> Iterator[Any]:
    if isinstance(state, dict | list):
        for value in state.values() if isinstance(state, dict) else state:
            yield from leaves(value)
    else:
        yield state


def local_tensors(state: State) -> Iterator[torch.Tensor]:
    for leaf in leaves(state):
        if isinstance(leaf, ShardedTensor):
            yield from (shard.tensor for shard in leaf.local_shards())
        elif isinstance(leaf, torch.Tensor):
            yield (leaf.to_local() if isinstance(leaf, DTensor) else leaf).detach()


def logical_size(state: State) -> int:
    """The bytes of one copy of each whole tensor."""
    tensors = (leaf for leaf in leaves(state) if isinstance(leaf, torch.Tensor))
    return sum(tensor.size().numel() * tensor.dtype.itemsize for tensor in tensors)


def spoil(state: State) -> None:
    """Overwrites every tensor, so that only a complete load restores the state."""
    for tensor in local_tensors(state):
        tensor.fill_(3)


def snapshot(state: State) -> list[object]:
    """This rank's values, for comparing bit for bit."""
    tensors = [
        tensor.reshape(-1).view(torch.uint8).cpu().clone() for tensor in local_tensors(state)
    ]
    return [*tensors, *(leaf for leaf in leaves(state) if not isinstance(leaf, torch.Tensor))]


def matches(state: State, expected: list[object]) -> bool:
    return all(
        torch.equal(now, then) if torch.is_tensor(now) and torch.is_tensor(then) else now == then
        for now, then in zip(snapshot(state), expected, strict=True)
    )
