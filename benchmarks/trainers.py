"""How long a save blocks Hugging Face's and Lightning's trainers, with and without `attach`.

It also runs under torchrun, with DDP.
"""

import gc
import shutil
import statistics
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from benchmarks import states
from benchmarks.measure import chosen, device_parser, from_all_ranks, job, with_spread
from dcp_ext import Checkpointer, attach

_TOKENS = torch.arange(100, 108)


class Stalls:
    """Times the gap between two steps, each of which is followed by a save."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.checkpoints: Checkpointer | None = None
        self._ended: float | None = None

    def step_begins(self, *_: Any, **__: Any) -> None:
        if self._ended:
            self.seconds.append(time.perf_counter() - self._ended)

    def step_ends(self, *_: Any, **__: Any) -> None:
        if self.checkpoints:  # Real saves are minutes apart, so one never waits for the last.
            self.checkpoints.wait()
        from_all_ranks(None)
        self._ended = time.perf_counter()


def hugging_face(model: Any, folder: Path, steps: int, stalls: Stalls, device: str) -> Any:
    callback = transformers.TrainerCallback()
    vars(callback).update(on_step_begin=stalls.step_begins, on_step_end=stalls.step_ends)
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,
        save_steps=1,
        save_total_limit=1,
        use_cpu=device == "cpu",
        report_to="none",
        disable_tqdm=True,
    )
    rows: Any = [{"input_ids": _TOKENS, "labels": _TOKENS}] * 1024
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, lambda: trainer.train()  # `attach` will replace that method.


class LanguageModel(lightning.LightningModule):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.train()

    def training_step(self, tokens: torch.Tensor) -> Any:
        return self.model(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)


def with_lightning(model: Any, folder: Path, steps: int, stalls: Stalls, device: str) -> Any:
    timer = LambdaCallback(
        on_train_batch_start=stalls.step_begins, on_train_batch_end=stalls.step_ends
    )
    trainer = lightning.Trainer(
        accelerator=device,
        devices=len(from_all_ranks(None)),
        max_steps=steps,
        callbacks=[timer, ModelCheckpoint(folder, every_n_train_steps=1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows: Any = [_TOKENS] * 1024
    return trainer, lambda: trainer.fit(LanguageModel(model), torch.utils.data.DataLoader(rows))


_TRAINERS: dict[str, Callable[..., Any]] = {"Trainer": hugging_face, "Lightning": with_lightning}


def main() -> None:
    parser = device_parser("trainers", __doc__)
    parser.add_argument("--only", nargs="+", metavar="TRAINER")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    rows: dict[tuple[str, bool], list[float]] = {}
    with job() as (rank, _):
        for name in chosen(list(_TRAINERS), arguments.only):
            for is_attached in (False, True):
                model = transformers.AutoModelForCausalLM.from_pretrained(
                    states.DEFAULT_MODEL, dtype=arguments.dtype
                )
                folder = from_all_ranks(Path(arguments.dir, f"dcp-ext-{uuid.uuid4().hex}"))[0]
                stalls, steps = Stalls(), arguments.repeats + 2
                trainer, train = _TRAINERS[name](
                    model, folder, steps, stalls, arguments.device.type
                )
                stalls.checkpoints = attach(trainer) if is_attached else None
                try:
                    train()
                    if stalls.checkpoints and stalls.checkpoints.steps() != [steps]:
                        raise SystemExit(f"{name}: the last step was not saved")
                    by_rank = from_all_ranks(stalls.seconds)
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
                rows[name, is_attached] = list(map(max, zip(*by_rank, strict=True)))
                del model, trainer, train, stalls
                gc.collect()
    if rank == 0:
        print(f"{'':20} {'first stall, s':>14} {'later stalls, s':>21} {'of its own':>10}")
        for (name, is_attached), (first, *later) in rows.items():
            share = statistics.median(later) / statistics.median(rows[name, False][1:])
            label = f"{name}, attached" if is_attached else name
            print(f"{label:20} {first:>14.2f} {with_spread(later, 3):>21} {share:>10.2f}")


if __name__ == "__main__":
    main()
