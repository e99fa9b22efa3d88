"""LoRA with peft on a sharded base. Only the adapters and their optimizer state are saved.

At the end, `ROOT/adapter` is a folder for `PeftModel.from_pretrained`.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import typer
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from dcp_ext import Checkpointer, TrainState, save_full
from examples.common import SAVE_EVERY, descend, device, job, say


def build(base: str) -> tuple[PeftModel, torch.optim.AdamW]:
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")
    pretrained: Any = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model: Any = get_peft_model(pretrained, config).train()
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    layers = [each for each in model.modules() if type(each).__name__ in model._no_split_modules]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(dist.get_rank())
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)


def train(model: PeftModel, optimizer: torch.optim.AdamW, root: Path, steps: int) -> None:
    state = {"net": TrainState(model, optimizer, trainable_only=True)}
    with Checkpointer(root, keep_last=2) as checkpoints:
        for step in range((checkpoints.restore(state) or 0) + 1, steps + 1):
            tokens = torch.arange(16, device=device()).unsqueeze(0) + step + dist.get_rank()
            loss = descend(optimizer, model(input_ids=tokens, labels=tokens).loss)
            say(f"step {step}: loss {loss}")
            if step % SAVE_EVERY == 0:
                checkpoints.save(step, state, background=True)
    save_full(root / "adapter", model)


def main(root: Path, steps: int = 20, base: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with job():
        train(*build(base), root, steps)


if __name__ == "__main__":
    typer.run(main)
