"""The states that are saved and loaded."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

LAYOUTS = ["fsdp", "hsdp", "tp", "ddp"]

State = dict[str, Any]
Tensors = Iterator[tuple[str, torch.Tensor]]


def model_state(name: str, device: torch.device, *, shard: bool, optimizer: bool) -> State:
    """A pretrained model in its published dtype; with `optimizer`, after one AdamW step."""
    import transformers  # slow to import

    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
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


def repacked(state: State, count: int, mib: int) -> Tensors:
    """The weights of `state`, repeated to fill `count` tensors of a larger model's size."""
    values = torch.cat([tensor.flatten() for tensor in local_tensors(state)])
    size = mib * (1 << 20) // values.itemsize
    for number in range(count):
        yield f"layer{number}.weight", _cycled(values, number * size, (size // 4096, 4096))


def llama_shaped(gib: float, device: torch.device) -> Tensors:
    """Normal values whose scale varies by row, which compress about as trained weights do."""
    size = gib * (1 << 30) / 2
    width = next(
        each for each in (8192, 4096, 2048, 1024, 256) if each == 256 or size > 200 * each**2
    )
    shapes = {"embed_tokens": (8 * width, width), "norm": (width,), "lm_head": (8 * width, width)}
    layer = {
        "q_proj": (width, width),
        "k_proj": (width // 4, width),
        "v_proj": (width // 4, width),
        "o_proj": (width, width),
        "gate_proj": (7 * width // 2, width),
        "up_proj": (7 * width // 2, width),
        "down_proj": (width, 7 * width // 2),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    for number in range(max(1, round((size - 16 * width**2) / (13 * width**2)))):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(0)
    scales = 0.02 * (0.3 * torch.randn(4099, 1, generator=generator)).exp()
    values = (scales * torch.randn(4099, 4096, generator=generator)).bfloat16().flatten().to(device)
    for number, (name, shape) in enumerate(shapes.items()):
        yield f"{name}.weight", _cycled(values, number * 1_000_003, shape)


def random_llama(layers: int, width: int, dtype: torch.dtype, device: torch.device) -> Any:
    """A transformers model with fresh weights, made on the device itself."""
    import transformers  # slow to import

    transformers.logging.disable_progress_bar()
    sizes: dict[str, Any] = {
        "vocab_size": min(32_000, 16 * width),
        "hidden_size": width,
        "intermediate_size": 7 * width // 2,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
    }
    torch.manual_seed(0)
    with device:
        config = transformers.LlamaConfig(**sizes, use_cache=False)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def large_tensors(count: int, mib: int, device: torch.device) -> Tensors:
    """Normal fp32 values, which take `mib` MiB for each tensor once they are cast to bf16."""
    generator = torch.Generator(device).manual_seed(0)
    for number in range(count):
        values = torch.empty(128 * mib, 4096, device=device)
        yield f"layer{number}.weight", values.normal_(std=0.02, generator=generator)


def tiny(count: int, device: torch.device) -> Tensors:
    for number in range(count):
        yield f"layers.{number}.weight", torch.arange(16.0, device=device) + number


def _cycled(values: torch.Tensor, start: int, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = values.new_empty(shape)
    rest, start = tensor.view(-1), start % len(values)
    while count := min(len(rest), len(values) - start):
        rest[:count] = values[start : start + count]
        rest, start = rest[count:], 0
    return tensor


def distributed(tensors: Tensors, layout: str) -> State:
    """Each rank makes each whole tensor in turn, and keeps its own part."""
    if layout == "ddp":
        return dict(tensors)
    world, meshes, state = dist.get_world_size(), {}, {}
    shape = (2, world // 2) if layout == "hsdp" else (world,)
    for key, tensor in tensors:
        if tensor.device.type not in meshes:
            meshes[tensor.device.type] = init_device_mesh(tensor.device.type, shape)
        by_column = Shard(1) if tensor.dim() > 1 else Replicate()
        placements: Any = {"fsdp": [Shard(0)], "hsdp": [Replicate(), Shard(0)], "tp": [by_column]}[
            layout
        ]
        sharded = distribute_tensor(
            tensor, meshes[tensor.device.type], placements, src_data_rank=None
        )
        state[key] = sharded.clone()  # no longer a view of the whole
    return state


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


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def copies_of(state: State) -> list[torch.Tensor]:
    """For `has_bits`. Copies on a device are compared far faster than a `snapshot` is taken."""
    return [tensor.clone() for tensor in local_tensors(state)]


def has_bits(state: State, expected: Iterable[torch.Tensor]) -> bool:
    pairs = zip(local_tensors(state), expected, strict=True)
    return all(torch.equal(bytes_of(found), bytes_of(wanted)) for found, wanted in pairs)


def snapshot(state: State) -> list[object]:
    """Digests of this rank's tensors, and its other values."""
    arrays = (bytes_of(tensor).cpu().numpy() for tensor in local_tensors(state))
    digests = [xxhash.xxh3_128_digest(array.data) for array in arrays]
    return [*digests, *(leaf for leaf in leaves(state) if not isinstance(leaf, torch.Tensor))]


def matches(state: State, expected: list[object]) -> bool:
    return snapshot(state) == expected
