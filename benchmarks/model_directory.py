"""Exports a model on one device and loads it again, beside transformers and the GPU loaders.

The model is a Llama of random bf16 weights, 7.3 GB on a GPU. `benchmarks.hugging_face` has a
model that is sharded over ranks.
"""

import functools
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import states
from benchmarks.hugging_face import torchs_load
from benchmarks.loaders import Loader, installed_loaders, read_safetensors
from benchmarks.measure import after_warm_up, chosen, device_parser, measure, use_device
from benchmarks.results import RunningTable, machine, timing_cells
from dcp_ext import load_full, save_full

_OURS = ("save_full", "load_full")


class Bench:
    """Each row's function does one round and returns its seconds. Every load checks its bits."""

    def __init__(self, model: Any, root: Path, device: torch.device) -> None:
        self._model, self._device = model, device
        self._state = model.state_dict()
        self._expected = states.copies_of(self._state)
        self._theirs, self._ours = root / "theirs", root / "ours"
        self.size = states.logical_size(self._state)

    def rows(self) -> dict[str, Callable[[], float]]:
        """Loads read `save_pretrained`'s files, except that checksums need `save_full`'s."""
        loaders = installed_loaders(self._device)
        return {
            "save_full": functools.partial(self._export, self._ours),
            "save_pretrained": functools.partial(self._export, self._theirs),
            "load_full": functools.partial(self._load, self._load_full, self._theirs),
            "load_full, checksums": functools.partial(self._load, self._load_full, self._ours),
            "torch's reader": functools.partial(self._load, self._torchs_load, self._theirs),
            "from_pretrained": functools.partial(self._load, self._from_pretrained, self._theirs),
            # Last, because native code that crashes takes the later rows with it.
            **{
                name: functools.partial(
                    self._load, functools.partial(self._fill, loader), self._theirs
                )
                for name, loader in loaders.items()
            },
        }

    def check_our_export(self) -> None:
        """With a reader that is not ours."""
        self._load(functools.partial(self._fill, read_safetensors), self._ours)

    def _write(self, path: Path) -> None:
        if path == self._ours:
            save_full(path, self._model)
        else:  # In four files, as published models have several.
            self._model.save_pretrained(path, max_shard_size=self.size * 2 // 7)

    def _export(self, path: Path) -> float:
        shutil.rmtree(path, ignore_errors=True)
        cost, _ = measure(functools.partial(self._write, path))
        return cost.seconds

    def _load(self, load: Callable[[Path], states.State], path: Path) -> float:
        if not path.exists():
            self._write(path)
        states.spoil(self._state)
        try:
            cost, loaded = measure(functools.partial(load, path))
            if not states.has_bits({key: loaded[key] for key in self._state}, self._expected):
                raise ValueError("it loaded wrong values")
        finally:  # A later row may export the model.
            for tensor, expected in zip(self._state.values(), self._expected, strict=True):
                tensor.copy_(expected)
        return cost.seconds

    def _load_full(self, path: Path) -> states.State:
        load_full(path, self._model)
        return dict(self._state)

    def _torchs_load(self, path: Path) -> states.State:
        torchs_load(self._state, path)
        return dict(self._state)

    def _from_pretrained(self, path: Path) -> states.State:
        """It builds a new model. On the CPU that only maps the files, and reads nothing yet."""
        model = type(self._model).from_pretrained(path, device_map=str(self._device))
        return dict(model.state_dict())

    def _fill(self, loader: Loader, path: Path) -> states.State:
        files = sorted(map(str, path.glob("*.safetensors")))
        for key, tensor in loader(files, self._device):
            self._state[key].copy_(tensor)
        return dict(self._state)


def main() -> None:
    parser = device_parser("model_directory", __doc__)
    parser.add_argument("--layers", type=int, help="by default 14 on a GPU and 4 on the CPU")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only the rows with these names")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    device = use_device(arguments.device)
    layers, width = (4, 768) if device.type == "cpu" else (14, 4096)
    model = states.random_llama(arguments.layers or layers, width, torch.bfloat16, device)
    with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
        bench = Bench(model, Path(root), device)
        rows = bench.rows()
        names = chosen(list(rows), arguments.only)
        print(f"A model directory of {bench.size / 1e9:.2f} GB; {machine(device)}")
        table = RunningTable(names, {"first s": 7, "later s": 22, "GB/s": 6})
        for name in names:
            try:
                seconds = [rows[name]() for _ in range(arguments.repeats + 1)]
            except BaseException as error:  # DCP's errors and Rust's panics are no `Exception`.
                if name.startswith(_OURS) or isinstance(error, KeyboardInterrupt):
                    raise
                table.add(name, f"failed: {error!r:.200}")
                continue
            if name == "save_full":
                bench.check_our_export()
            table.add(name, f"{seconds[0]:.3f}", *timing_cells(after_warm_up(seconds), bench.size))


if __name__ == "__main__":
    main()
