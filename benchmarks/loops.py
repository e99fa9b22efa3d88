"""Training loops for a save to run beside."""

import time
from abc import ABC, abstractmethod

import torch
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks import states
from dcp_ext import TrainState


class Loop(ABC):
    steps_to_time: int

    @abstractmethod
    def step(self) -> None:
        """Returns when the step has ended, also on a device."""

    @abstractmethod
    def tensors(self) -> states.State:
        """All that a load must bring back, always in the same order."""

    def for_dcp(self) -> states.State:
        return self.tensors()

    def for_checkpointer(self) -> states.State:
        return self.tensors()

    def seconds_per_step(self) -> float:
        started = time.perf_counter()
        for _ in range(self.steps_to_time):
            self.step()
        return (time.perf_counter() - started) / self.steps_to_time


class PythonLoop(Loop):
    """Many small operators, as in a model whose speed the interpreter bounds."""

    steps_to_time = 200

    def __init__(self, gib: float, device: torch.device) -> None:
        self._state = dict(states.llama_shaped(gib, device))

    def step(self) -> None:
        value = torch.ones(16)
        for _ in range(200):
            value = value * 1.0001 + 0.1

    def tensors(self) -> states.State:
        return self._state


class LlamaLoop(Loop):
    """A Llama under FSDP2 on one rank. It computes in bf16, and AdamW works in fp32."""

    steps_to_time = 2

    def __init__(self, layers: int | None, device: torch.device) -> None:
        is_host = device.type == "cpu"
        layers, width = (layers or 2, 256) if is_host else (layers or 16, 2048)
        self._model = states.random_llama(layers, width, torch.float32, device)
        mesh = init_device_mesh(device.type, (1,))
        for module in (*self._model.model.layers, self._model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=2e-5, fused=True)
        shape = (1, 32) if is_host else (4, 2048)
        self._batches = torch.randint(self._model.config.vocab_size, (3, *shape), device=device)
        for _ in range(2):  # The first makes the optimizer's state, and the second its peak memory.
            self.step()

    def step(self) -> None:
        for tokens in self._batches:
            loss = self._model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        loss.item()  # As a loop that logs does. This copy shares the bus with a save's.

    def tensors(self) -> states.State:
        return {
            name: [parameter, *(of for _, of in sorted(self._optimizer.state[parameter].items()))]
            for name, parameter in self._model.named_parameters()
        }

    def for_dcp(self) -> states.State:
        model, optimizer = get_state_dict(self._model, self._optimizer)
        return {"model": model, "optimizer": optimizer}

    def for_checkpointer(self) -> states.State:
        return {"net": TrainState(self._model, self._optimizer)}
