"""Each example resumes exactly, and exchanges files with code that has no dcp_ext."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

from dcp_ext import Checkpointer
from examples import common
from tests.end_to_end.example_runs import (
    bits_of,
    example,
    full,
    plain_state,
    resumed,
    run,
    whole_and_stopped,
)
from tests.ranks import run_ranks
from tests.support import bits, our_warnings


def check_resuming(name, root, ranks, other_ranks, *build_arguments):
    def job(ranks, function, *args):
        return run_ranks(ranks, function, name, *args, frameworks=name == "lora")[0]

    losses, after_5, after_10 = job(ranks, whole_and_stopped, root, *build_arguments)
    assert len({line.partition("loss")[2] for line in losses}) == 10
    stopped = root / "stopped"
    assert job(other_ranks, resumed, stopped, 5, build_arguments) == ([], after_5)
    assert job(ranks, resumed, stopped, 10, build_arguments) == (losses[5:], after_10)


@pytest.mark.parametrize(
    ("name", "ranks", "other_ranks"),
    [
        ("fsdp_full_state", 2, 3),
        ("fsdp_sharded_state", 4, 2),
        ("tensor_parallel_epochs", 2, 4),
        ("gan", 3, 2),
    ],
)
def test_a_resumed_run_has_the_same_losses_and_any_world_size_the_same_state(
    tmp_path, name, ranks, other_ranks
):
    check_resuming(name, tmp_path, ranks, other_ranks)


def test_lora_resumes_and_saves_only_adapters(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    check_resuming("lora", tmp_path, 2, 1, str(tmp_path / "base"))
    keys = (
        dcp.FileSystemReader(tmp_path / "whole/checkpoint-10").read_metadata().state_dict_metadata
    )
    weights = [key for key in keys if key.startswith("net.model.")]
    assert len(weights) == 2 * 7 * 2
    assert all("lora_" in key for key in weights)


def test_torchrun_trains_a_pretrained_model_and_peft_opens_the_adapter(tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = "distilbert/distilgpt2"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    subprocess.run(
        [*torchrun, "-m", "examples.lora", tmp_path, "--steps", "5", "--base", base],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter"
    )
    opened = {key: value for key, value in model.state_dict().items() if "lora_" in key}
    trained = {key: torch.empty_like(value) for key, value in opened.items()}
    dcp.load({"net": {"model": trained}}, checkpoint_id=tmp_path / "checkpoint-5")
    assert bits(opened) == bits(trained)
    assert all(value.any() for value in opened.values())  # Half of them start as zeros.


def write_fsdp_full_state(rank, built, root):
    state = plain_state(*built)
    if rank == 0:
        (root / "step-5").mkdir()
        for part, value in state.items():
            torch.save(value, root / "step-5" / f"{part}.pt")


def write_fsdp_sharded_state(rank, built, root):
    with FSDP.state_dict_type(built[0], StateDictType.SHARDED_STATE_DICT):
        state = {"model": built[0].state_dict(), "optim": FSDP.optim_state_dict(*built)}
    dcp.save_state_dict(state, dcp.FileSystemWriter(root / "step-5"))


def write_tensor_parallel_epochs(rank, built, root):
    state = plain_state(*built[:2])  # The optimizer's is keyed by index.
    if rank == 0:
        torch.save({"epoch": 5, "model": state["model"]}, root / "epoch_5_model.pth")
        torch.save({"epoch": 5, "optim": state["optimizer"]}, root / "epoch_5_optim.pth")


def write_with_plain_torch(rank, name, root):
    (root / "plain").mkdir(exist_ok=True)
    globals()[f"write_{name}"](rank, run(name, root / "stopped", 5)[0], root / "plain")
    return run(name, root / "whole", 10)[1]


@pytest.mark.parametrize(
    "name", ["fsdp_full_state", "fsdp_sharded_state", "tensor_parallel_epochs"]
)
def test_a_run_resumes_from_what_plain_torch_wrote(tmp_path, name):
    losses = run_ranks(2, write_with_plain_torch, name, tmp_path)[0]
    assert run_ranks(2, resumed, name, tmp_path / "plain", 10)[0][0] == losses[5:]


def write_as_fastvideo(rank, folder, sharded):
    """FastVideo trains with FSDP1. Returns each network's weights and moments."""
    nets = []
    for outputs in (common.WIDTH, 1):
        model = FSDP(common.network(outputs), device_id=torch.device("cpu"))
        nets.append((model, torch.optim.AdamW(model.parameters(), lr=0.02)))
        common.descend(nets[-1][1], model(common.batch(1, rank)).mean())
    generator, discriminator = (plain_state(*net) for net in nets)
    if sharded:
        with FSDP.state_dict_type(nets[0][0], StateDictType.SHARDED_STATE_DICT):
            weights, moments = nets[0][0].state_dict(), FSDP.optim_state_dict(*nets[0])
        dcp.save({"model": weights}, checkpoint_id=folder / "model_weights_state")
        dcp.save({"optimizer": moments}, checkpoint_id=folder / "model_optimizer_state")
    if rank == 0 and sharded:
        (folder / "discriminator_fsdp_state").mkdir()
        torch.save(discriminator, folder / "discriminator_fsdp_state/discriminator_state.pt")
    elif rank == 0:
        folder.mkdir()
        safetensors.torch.save_file(generator["model"], folder / example("gan").WEIGHTS)
        torch.save(generator["optimizer"], folder / "optimizer.pt")
    return [
        bits([net["model"], net["optimizer"]["state"], net["optimizer"]["param_groups"][0]["lr"]])
        for net in (generator, discriminator)
    ]


def started_from(rank, root, folder):
    built, losses = run("gan", root, 7, train_arguments=[folder])
    assert not losses
    return [
        bits(
            [
                full(net.model.state_dict()),
                full({key: net.optimizer.state[p] for key, p in net.model.named_parameters()}),
                net.optimizer.param_groups[0]["lr"],
            ]
        )
        for net in built
    ]


@pytest.mark.parametrize("sharded", [True, False])
def test_the_gan_starts_from_fastvideos_layouts(tmp_path, sharded):
    folder, nets = tmp_path / "checkpoint-7", 2 if sharded else 1
    saved = run_ranks(2, write_as_fastvideo, folder, sharded)[0]
    assert run_ranks(3, started_from, tmp_path / "run", folder)[0][:nets] == saved[:nets]


def run_three(rank, root):
    names = ("fsdp_full_state", "tensor_parallel_epochs", "gan")
    return [bits_of(run(name, root / name, 15)[0])[0]["model"] for name in names]


def test_plain_torch_and_safetensors_open_what_the_examples_wrote(tmp_path):
    trained = run_ranks(2, run_three, tmp_path)[0]
    by_epoch = torch.load(tmp_path / "tensor_parallel_epochs/epoch_15_model.pth")
    exported = tmp_path / "gan/checkpoint-15/hf_weights"
    opened = [
        torch.load(tmp_path / "fsdp_full_state/step-15/model.pt"),
        by_epoch["model"],
        safetensors.torch.load_file(exported / example("gan").WEIGHTS),
    ]
    assert bits(opened) == trained
    assert by_epoch["epoch"] == 15
    assert list(torch.load(tmp_path / "tensor_parallel_epochs/epoch_15_optim.pth")) == [
        "epoch",
        "optim",
    ]
    assert json.loads((exported / "config.json").read_text()) == {"width": common.WIDTH}
    assert not (tmp_path / "gan/checkpoint-5").exists()  # An export expires with its step.


def by_name(built):
    """This rank's weights, moments and learning rates, by layer or by expert."""
    models, optimizers = (each if isinstance(each, list) else [each] for each in built[:2])
    found = {}
    for model, optimizer in zip(models, optimizers, strict=True):
        for key, parameter in model.named_parameters():
            values = {"weight": parameter, **optimizer.state[parameter]}
            values["lr"] = optimizer.param_groups[0]["lr"]
            if key not in ("up", "down"):
                found[key] = bits(values)
            for at, expert in enumerate(model.own) if key in ("up", "down") else ():
                own = {k: v[at] if k not in ("step", "lr") else v for k, v in values.items()}
                found[key, expert] = bits(own)
    return found


def run_by_name(rank, name, root, steps):
    built = example(name).build()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example(name).train(*built, root, steps)
    return output.getvalue().splitlines(), by_name(built)


@pytest.mark.filterwarnings("ignore:Step 5 has RNG state")
@pytest.mark.parametrize("name", ["pipeline", "experts"])
def test_stages_and_experts_go_to_other_ranks_with_their_optimizer_state(tmp_path, name):
    def job(ranks, root, steps):
        results = run_ranks(ranks, run_by_name, name, tmp_path / root, steps)
        return results[0][0], {key: each for _, own in results for key, each in own.items()}

    (losses, after_10), (_, after_5) = job(2, "whole", 10), job(2, "stopped", 5)
    assert len({line.partition("loss")[2] for line in losses}) == 10
    assert job(4, "stopped", 5) == job(1, "stopped", 5) == ([], after_5)
    assert job(2, "stopped", 10) == (losses[5:], after_10)


def publish_across_restarts(rank, root):
    for steps in (3, 7, 8):
        with contextlib.redirect_stdout(io.StringIO()), our_warnings():
            example("deltas").train(root, steps)
        assert Checkpointer(root / "policy").steps()[-1] == steps


def test_the_trainer_of_deltas_restarts_before_and_after_its_first_checkpoint(tmp_path):
    run_ranks(2, publish_across_restarts, tmp_path)
