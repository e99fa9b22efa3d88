"""An FSDP trainer publishes bf16 weights to an S3 server, and another process serves them.

The trainer rolls back once. The server's logits must be the trainer's at each step that it takes.
Of steps that are deltas of the one that it holds, it may fetch 1.2 times their data files.
"""

import argparse
import itertools
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.states import DEFAULT_MODEL
from dcp_ext import Checkpointer, TrainState
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.remote.servers import s3

MODELS = ["experts", "SmolLM2"]

_TOKENS = torch.arange(10, 14).view(1, -1)
_EXPERTS = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512}
_EXPERTS |= {"num_hidden_layers": 2, "num_local_experts": 8, "num_attention_heads": 8}
_CHANGED = 0.03  # of the weights, by a step
_DEADLINE = 1200


class Published(NamedTuple):
    step: int
    base_step: int | None
    stored_bytes: int
    logits: bytes


class Served(NamedTuple):
    save: int  # counts on through the rollback
    logits: bytes
    of_files: int  # the bytes that came from the steps' data and metadata
    of_all: int  # with the listings and the records, by which it waits for a step


def model_of(kind, dtype):
    from transformers import AutoConfig, AutoModelForCausalLM

    if kind == "SmolLM2":
        return AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype)
    torch.manual_seed(0)
    config = AutoConfig.for_model("mixtral", **_EXPERTS)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def logits_of(model):
    return model(_TOKENS).logits.float().numpy().tobytes()


def train(rank, place, kind, saves):
    model, mesh = model_of(kind, torch.float32), cpu_mesh(2)
    in_bf16 = MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=in_bf16, reshard_after_forward=True)
    state, reports, logits = {"model": TrainState(model, dtype=torch.bfloat16)}, [], []
    options = {"max_deltas": 25, "keep_last": 3, "on_commit": reports.append, **place.keywords}
    warnings.filterwarnings("ignore", ".*were set aside")
    with Checkpointer(place.url, **options) as published:
        step = 0
        for save in range(saves):
            if save == saves * 2 // 3:
                step = published.restore(state, step - 2, rng=False)
            for parameter in model.parameters():
                own = parameter.detach().to_local().view(-1)
                own[torch.randint(len(own), [int(len(own) * _CHANGED)])] *= 1 + 0.006 * (-1) ** save
            published.save(step := step + 1, state | {"save": save}, background=True)
            logits.append(logits_of(model))
    return [
        Published(report.step, report.base_step, report.stored_bytes, each)
        for report, each in zip(reports, logits, strict=True)
    ]


def serve(rank, place, kind, saves):
    model, served = model_of(kind, torch.bfloat16), []
    state = {"model": TrainState(model), "save": None}
    with place.behind_proxy() as (place, proxy), Checkpointer(place.url, **place.keywords) as run:
        for update in run.updates(state, timeout=_DEADLINE / 10):
            update.apply()
            requests = proxy.take()
            of_files = [each for each in requests if each.path.endswith((".distcp", ".metadata"))]
            sizes = (sum(each.received for each in some) for some in (of_files, requests))
            served.append(Served(state["save"], logits_of(model), *sizes))
            if state["save"] == saves - 1:
                break
    return served


def run(place, kind, saves):
    """Returns counts and ratios, once it has checked each step that the server took."""
    options = {"frameworks": True, "deadline": _DEADLINE}
    with ThreadPoolExecutor() as pool:
        serving = pool.submit(run_ranks, 1, serve, place, kind, saves, **options)
        published, _ = run_ranks(2, train, place, kind, saves, **options)
        [served] = serving.result()
    assert len({each.logits for each in published}) == saves
    assert served[-1].save == saves - 1
    patches, of_deltas = [], 0
    for held, taken in zip([None, *served], served, strict=False):
        assert taken.logits == published[taken.save].logits, f"save {taken.save}"
        chain = published[held.save : taken.save + 1] if held else []
        if chain and all(b.base_step == a.step for a, b in itertools.pairwise(chain)):
            patches.append(taken)
            of_deltas += sum(each.stored_bytes for each in chain[1:])
    figures = {
        "steps taken": len(served),
        "as deltas": len(patches),
        "files fetched over deltas": sum(each.of_files for each in patches) / of_deltas,
        "with listings": sum(each.of_all for each in patches) / of_deltas,
        "all fetched over all stored": sum(each.of_all for each in served)
        / sum(each.stored_bytes for each in published),
    }
    assert figures["files fetched over deltas"] <= 1.2, figures
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=50)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, s3(Path(home)) as place:
        for kind in arguments.models:
            print(kind, run(place / kind, kind, arguments.saves), flush=True)


if __name__ == "__main__":
    main()
