"""Deltas of a model that is really fine-tuned: their size, and the time to save and to follow one.

Run it under torchrun. Rank 0 first trains the model, which takes a few minutes on a CPU.
"""

import argparse
import functools
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import zstandard

from benchmarks import states, throttled
from benchmarks.measure import from_all_ranks, job, measure, size_of, with_spread
from dcp_ext import Checkpointer

Weights = dict[str, torch.Tensor]

_FIRST_STEP, _TOKENS = 10, 128
_XOR_BLOCK = 1 << 20


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun -m benchmarks.deltas", description=__doc__)
    parser.add_argument("--model", default=states.DEFAULT_MODEL)
    parser.add_argument("--rate", type=float, default=50, help="of the follower's link, in MB/s")
    parser.add_argument("--dir", type=Path, default="/dev/shm")
    parser.add_argument("--snapshots", type=Path, help="keeps the trained weights for another run")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--times-only", action="store_true", help="leave out the sizes")
    arguments = parser.parse_args()
    with job() as (rank, _):
        root = from_all_ranks(arguments.dir / f"dcp-ext-benchmark-{uuid.uuid4().hex}")[0]
        root.mkdir(exist_ok=True)
        throttled.register(root / "link", arguments.rate * 1e6)
        snapshots = functools.partial(
            _snapshots, arguments.model, arguments.snapshots or root, rank
        )
        try:
            fast = snapshots(2e-5, arguments.repeats + 2)
            pairs = {} if arguments.times_only else _pairs(fast, snapshots(1e-6, 2))
            lines = [_sizes(name, pair, root / name) for name, pair in pairs.items()]
            lines += _times(fast, root)
        finally:
            from_all_ranks(None)
            shutil.rmtree(root, ignore_errors=True)
        if rank == 0:
            print(*lines, sep="\n")


def _snapshots(model: str, folder: Path, rank: int, rate: float, count: int) -> list[Weights]:
    files = [folder / f"{rate}-{_FIRST_STEP + number}.pt" for number in range(count)]
    if rank == 0 and not files[-1].exists():
        folder.mkdir(exist_ok=True)
        for file, weights in zip(files, _fine_tuned(model, rate), strict=False):
            torch.save(weights, file)
    from_all_ranks(None)
    return [torch.load(file, mmap=True) for file in files]


def _fine_tuned(name: str, rate: float) -> Iterator[Weights]:
    """AdamW on fp32 master weights, whose bits below bf16's are random, as in mid-training."""
    import transformers  # slow to import

    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for parameter in model.parameters():
        words = parameter.data.view(torch.int32)
        words += torch.randint_like(words, 1 - (1 << 15), 1 << 15) * (words << 1 != 0)
    text = "".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text[:20_000]).input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    for step, batch in enumerate(torch.tensor([tokens]).split(_TOKENS, dim=1), 1):
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= _FIRST_STEP:
            yield {key: value.detach().bfloat16() for key, value in model.named_parameters()}


def _pairs(fast: list[Weights], slow: list[Weights]) -> dict[str, list[Weights]]:
    flipped = {key: value.flatten().flip(0).view_as(value) for key, value in fast[0].items()}
    return {
        "2e-5": fast[:2],
        "1e-6": slow,
        "unchanged": [fast[0]] * 2,
        "unrelated": [fast[0], flipped],
    }


def _sharded(weights: Weights, layout: str) -> states.State:
    return states.distributed(iter(weights.items()), layout)


def _sizes(name: str, pair: list[Weights], root: Path) -> str:
    """Whole folders, metadata included, over the tensors' size."""
    with Checkpointer(root / "deltas", max_deltas=1) as deltas:
        for step, weights in enumerate(pair):
            deltas.save(step, state := _sharded(weights, "fsdp"))
    with Checkpointer(root / "whole", compression="zstd") as whole:
        whole.save(1, state)
    raw, changed, xor = states.logical_size(state), 0, 0
    for old, new in zip(*(weights.values() for weights in pair), strict=True):
        flipped = (states.bytes_of(old) ^ states.bytes_of(new)).numpy()
        changed += int((flipped.view("u2") != 0).sum())
        starts = range(0, len(flipped), _XOR_BLOCK)
        xor += sum(len(zstandard.compress(flipped[at:][:_XOR_BLOCK].data, 1)) for at in starts)
    delta, compressed = (size_of(root / kind / "checkpoint-1") for kind in ("deltas", "whole"))
    return (
        f"{name:10} {2 * changed / raw:7.2%} changed: delta {delta / raw:.4f}, XOR and zstd "
        f"{xor / raw:.4f} ({delta / xor:.2f}x), compressed {compressed / raw:.4f} "
        f"({delta / compressed:.3f}x)"
    )


def _times(snapshots: list[Weights], root: Path) -> list[str]:
    """An FSDP trainer's saves, and a tensor-parallel follower's way to each of them."""
    options: dict[str, dict[str, Any]] = {
        "compressed": {},
        "delta": {"max_deltas": 99},
        "delta, base from files": {"max_deltas": 99, "cache_staged_state_dict": False},
    }
    trainers = {
        name: Checkpointer(root / name, compression="zstd", keep_last=2, **own)
        for name, own in options.items()
    }
    followed = {name: _sharded(snapshots[0], "tp") for name in ("compressed", "delta")}
    runs = {name: Checkpointer(f"{throttled.PROTOCOL}://{root}/{name}") for name in followed}
    followers: dict[str, Iterator[Any]] = {
        "compressed": runs["compressed"].follow(followed["compressed"]),
        "delta": runs["delta"].updates(followed["delta"]),
    }
    figures = defaultdict[str, list[float]](list)
    for step, weights in enumerate(snapshots):
        state, expected = _sharded(weights, "fsdp"), states.snapshot(_sharded(weights, "tp"))
        for name, trainer in trainers.items():
            cost, _ = measure(functools.partial(trainer.save, step, state))
            figures[f"save, {name}, s"].append(cost.seconds)
        for name, follower in followers.items():
            before = throttled.bytes_passed(root / "link")
            cost, update = measure(functools.partial(next, follower))
            pause = measure(update.apply)[0].seconds if name == "delta" else cost.seconds
            figures[f"pause, {name}, s"].append(pause)
            fetched = throttled.bytes_passed(root / "link") - before
            assert states.matches(followed[name], expected)
            figures[f"follow, {name}, s"].append(cost.seconds + pause * (name == "delta"))
            figures[f"follow, {name}, fetched over stored"].append(
                fetched / size_of(root / name / f"checkpoint-{step}")
            )
            from_all_ranks(None)
    return [f"{name:40} {with_spread(values[2:], 3)}" for name, values in figures.items()]


if __name__ == "__main__":
    main()
