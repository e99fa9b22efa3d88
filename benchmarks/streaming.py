"""Fills an engine's weights from a model directory with `stream_weights`, beside its peers.

On a local disk the peer is safetensors, one tensor at a time. On an S3 server it is `load_full`.
"""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks import states
from benchmarks.measure import Cost, after_warm_up, device_parser, measure, use_device
from benchmarks.results import RunningTable, machine, timing_cells, timing_columns
from benchmarks.servers import BUCKET, s3_options, seaweedfs
from dcp_ext import load_full, save_full, stream_weights

Weights = dict[str, torch.Tensor]
Pairs = Iterable[tuple[str, torch.Tensor]]


def with_safetensors(folder: Path, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt", str(device)) as opened:
            yield from ((name, opened.get_tensor(name)) for name in opened.offset_keys())


def load_weights(engine: Weights, pairs: Callable[[], Pairs]) -> None:
    """Does what an engine's method of that name does."""
    for name, tensor in pairs():
        engine[name].copy_(tensor)


def compare(weights: Weights, home: Path, port: int, device: torch.device, repeats: int) -> None:
    """The contenders take turns, and each must leave the engine with the right bits."""
    engine = {name: torch.empty_like(each, device=device) for name, each in weights.items()}
    folder, url, options = home / "model", f"s3://{BUCKET}/model", s3_options(port)
    save_full(folder, weights)
    save_full(url, weights, storage_options=options)
    fill = functools.partial(load_weights, engine)
    contenders: dict[str, Callable[[], object]] = {
        "local, safetensors": lambda: fill(lambda: with_safetensors(folder, device)),
        "local, stream_weights": lambda: fill(lambda: stream_weights(folder, device=device)),
        "S3, load_full": lambda: load_full(url, engine, storage_options=options),
        "S3, stream_weights": lambda: fill(
            lambda: stream_weights(url, device=device, storage_options=options)
        ),
    }
    costs = defaultdict[str, list[Cost]](list)
    for _ in range(1 + repeats):
        for name, contender in contenders.items():
            for tensor in engine.values():
                tensor.zero_()
            costs[name].append(measure(contender)[0])
            if not states.has_bits(engine, weights.values()):
                raise SystemExit(f"{name}: the engine has wrong values")
    size = states.logical_size(weights)
    print(f"{size / 1e9:.2f} GB in {len(weights)} tensors; {machine(device)}")
    table = RunningTable(list(costs), timing_columns("load") | {"extra MiB": 9})
    for name, rounds in costs.items():
        cells = timing_cells([cost.seconds for cost in after_warm_up(rounds)], size)
        table.add(name, *cells, str(max(cost.extra_memory for cost in after_warm_up(rounds)) >> 20))


def main() -> None:
    parser = device_parser("streaming", __doc__)
    parser.add_argument("--synthetic", type=float, metavar="GIB", help="in place of the real model")
    arguments = parser.parse_args()
    device, cpu = use_device(arguments.device), torch.device("cpu")
    if arguments.synthetic:
        weights = dict(states.llama_shaped(arguments.synthetic, cpu))
    else:
        state = states.model_state(states.DEFAULT_MODEL, cpu, shard=False, optimizer=False)
        weights = state["model"]
    with tempfile.TemporaryDirectory(dir=arguments.dir) as home, seaweedfs(Path(home)) as server:
        compare(weights, Path(home), server.port, device, arguments.repeats)


if __name__ == "__main__":
    main()
