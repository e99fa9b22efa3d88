"""Small jobs of Hugging Face's `Trainer` and TRL's `SFTTrainer`, as they run on each rank."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import (
    EarlyStoppingCallback,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
)
from transformers.trainer_callback import PrinterCallback
from trl import SFTConfig, SFTTrainer

import dcp_ext
from dcp_ext import CheckpointError, CheckpointExistsError, CheckpointNotFoundError
from tests.support import bits, data_files, warns
from tests.trainers.stops import Sigterm, is_stopped

WORDS = 64


def llama(seed=0):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.2,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def texts(count):
    """Each begins with its own number."""
    tokens = torch.randint(WORDS, (count, 8), generator=torch.Generator().manual_seed(count))
    tokens[:, 0] = torch.arange(count) % WORDS
    return [{"input_ids": row, "labels": row} for row in tokens.tolist()]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(texts(10))


def masking_collator(rows):
    """It draws on the global generator, as the collator for masked language models does."""
    batch = default_data_collator(rows)
    batch["input_ids"][:, 1:] *= torch.rand(len(rows), 7) > 0.3
    return batch


class AfterStep(TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_step_end(self, args, state, control, **_):
        self.function(state.global_step)


def make(folder, *, seed=0, stop=None, kind=Trainer, data=None, callbacks=(), **changes):
    """In one process, an epoch has three steps, of which the last has only one batch."""
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "logging_steps": 2,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
    } | changes
    data = data or texts(10)
    callbacks = [*callbacks, *([AfterStep(stop)] if stop else [])]
    if kind is SFTTrainer:
        vocabulary = models.WordLevel({str(word): word for word in range(WORDS)}, "0")
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(vocabulary), eos_token="1", pad_token="0"
        )
        trainer = SFTTrainer(
            llama(),  # the base, which a step does not hold
            SFTConfig(str(folder), loss_type="nll", **settings),
            train_dataset=Dataset.from_list(data),
            processing_class=tokenizer,
            peft_config=LoraConfig(lora_dropout=0.2, target_modules=["q_proj", "v_proj"]),
            callbacks=callbacks,
        )
    else:
        arguments = TrainingArguments(str(folder), **settings)
        trainer = kind(
            llama(seed), arguments, masking_collator, data, texts(4), callbacks=callbacks
        )
    trainer.remove_callback(PrinterCallback)
    return trainer


def outcome(trainer, *, logs=("step", "epoch", "loss", "eval_loss", "learning_rate")):
    history = [{key: entry.get(key) for key in logs} for entry in trainer.state.log_history[:-1]]
    optimizer = list(trainer.optimizer.state_dict()["state"].values())
    return bits(list(trainer.model.parameters())), bits(optimizer), history


def unbroken(folder, **settings):
    trainer = make(folder / "unbroken", **settings)
    trainer.train()
    return outcome(trainer)


def attached(folder, root=None, options=(), **settings):
    trainer = make(folder, **settings)
    return trainer, dcp_ext.attach(trainer, root, **dict(options))


def stop_at(step, folder, root=None, options=(), **settings):
    trainer, checkpoints = attached(folder, root, options, stop=Sigterm(step), **settings)
    assert is_stopped(trainer.train)
    assert checkpoints.steps()[-1] == step


def campaign_job(folder, kind, epochs, is_attached, stop):
    settings = {"kind": {"Trainer": Trainer, "SFTTrainer": SFTTrainer}[kind], "stop": stop}
    if is_attached:
        settings |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    trainer = make(folder, data=texts(44), num_train_epochs=epochs, **settings)
    if is_attached:
        dcp_ext.attach(trainer)
    return "stopped" if is_stopped(trainer.train) else outcome(trainer)


VARIANTS = {
    "evaluation at each epoch's end": lambda: {
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "eval_on_start": True,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        "metric_for_best_model": "loss",
    },
    "a stream that is read twice": lambda: {"data": Stream(), "max_steps": 5},
    "an order from the global generator": lambda: {
        "train_sampling_strategy": "group_by_length",
        "gradient_accumulation_steps": 1,
        "max_steps": 7,
    },
    "a sampler that keeps the epoch": lambda: {
        "train_sampling_strategy": "batch_rebalance",
        "max_steps": 5,
    },
}


def resumes_from_every_step(folder, variant):
    settings = VARIANTS[variant]()
    reference = make(folder / "unbroken", **settings)
    reference.train()
    last = reference.state.global_step
    for step in range(1, last + 1):
        stop_at(step, folder / "run", seed=step - 1, **settings)
    for _ in range(2):  # The second finds the run finished.
        trainer, _ = attached(folder / "run", seed=9, **settings)
        trainer.train()
        assert trainer.state.global_step == last
        assert outcome(trainer) == outcome(reference)


def overlaps_its_snapshots(folder):
    settings = BEST | {"kind": Scored, "options": {"snapshot": "overlapped", "max_deltas": 2}}
    stop_at(3, folder / "run", **settings)
    trainer, _ = attached(folder / "run", **settings)
    trainer.train()
    assert outcome(trainer) == unbroken(folder, kind=Scored, **BEST)


def goes_on_when_max_steps_is_raised(folder):
    settings = {"save_strategy": "epoch", "lr_scheduler_type": "constant", "logging_steps": 1}
    for steps in (2, 3, 5):
        trainer, _ = attached(folder / "run", max_steps=steps, **settings)
        trainer.train()
    assert outcome(trainer) == unbroken(folder, max_steps=5, **settings)


def restores_the_gradient_scaler(folder):
    def with_scaler(trainer):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return trainer

    assert is_stopped(with_scaler(attached(folder, stop=Sigterm(3))[0]).train)
    (trainer := with_scaler(attached(folder)[0])).train()
    assert trainer.accelerator.scaler.get_scale() == 2.0**16 * 2**3


BEST = {
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_strategy": "steps",
    "save_steps": 1,
    "metric_for_best_model": "score",
    "load_best_model_at_end": True,
}


class Scored(Trainer):
    """Its second step is the best."""

    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_score"] = -abs(self.state.global_step - 2)
        return output


def keeps_and_loads_the_best_step(folder):
    settings = BEST | {"kind": Scored, "save_total_limit": 1}
    stop_at(4, folder / "run", **settings)
    trainer, checkpoints = attached(folder / "run", **settings)
    trainer.train()
    assert outcome(trainer) == unbroken(folder, **settings)
    assert checkpoints.steps() == [2, 6]
    assert trainer.state.best_model_checkpoint == checkpoints.path(2)
    trainer.save_model(folder / "export")
    exported = LlamaForCausalLM.from_pretrained(folder / "export")
    assert bits(list(exported.parameters())) == outcome(trainer)[0]


def loads_the_best_step_of_a_run_that_was_moved(folder):
    settings = BEST | {"kind": Scored, "save_total_limit": 1}
    stop_at(4, folder / "run", **settings)
    trainer, _ = attached((folder / "run").rename(folder / "moved"), **settings)
    trainer.train()
    assert outcome(trainer) == unbroken(folder, **settings)


def saves_its_last_step_unless_it_never_saves(folder):
    settings, seen = BEST | {"kind": Scored, "save_strategy": "best"}, []
    for _ in range(2):
        attached(folder / "run", stop=seen.append, **settings)[0].train()
    assert seen == [1, 2, 3, 4, 5, 6]
    trainer, checkpoints = attached(folder / "unsaved")
    trainer.train()
    assert checkpoints.steps() == []


def renames_nothing_for_a_mistyped_checkpoint(folder):
    make(folder, save_strategy="steps", save_steps=3).train()
    for named, cause in [
        (folder / "checkpont-3", "checkpont-3' is neither a step nor a folder"),
        (folder, "is neither a step nor a folder"),
        (folder / "checkpoint-2", "Step 2 "),
        (2, "Step 2 "),
    ]:
        with pytest.raises(CheckpointNotFoundError, match=cause):
            attached(folder)[0].train(named)
        assert sorted(os.listdir(folder)) == ["checkpoint-3", "checkpoint-6"]


def stops_early_as_an_unbroken_job(folder):
    def settings():
        return BEST | {"kind": Scored, "callbacks": [EarlyStoppingCallback(3)]}

    stop_at(4, folder / "run", **settings())
    for _ in range(2):
        trainer, _ = attached(folder / "run", **settings())
        trainer.train()
        assert trainer.state.global_step == 5


def options_win(folder):
    options = {"save_every": 5, "keep_last": 3}
    settings = BEST | {"kind": Scored, "save_total_limit": 1}
    trainer, checkpoints = attached(folder, None, options, **settings)
    trainer.train()
    assert checkpoints.steps() == [2, 5, 6]  # the best, the multiple and the last


def warns_of_a_metric_that_is_never_logged(folder):
    trainer, _ = attached(folder, None, {"best_by": "score"}, **BEST, kind=Scored)
    with warns(r"best_by is 'score'.* has logged .*eval_score"):
        trainer.train()


def keeps_the_best_step_by_a_metric_that_a_callback_adds(folder):
    class Scoring(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_score"] = -abs(state.global_step - 2)

    trainer, checkpoints = attached(folder / "run", **BEST, save_total_limit=1)
    trainer.add_callback(Scoring())
    trainer.train()
    assert checkpoints.steps() == [2, 6]
    assert outcome(trainer) == unbroken(folder, **BEST, kind=Scored)


def resumes_from_a_named_step(folder):
    settings = {"save_strategy": "steps", "save_steps": 2}
    expected = unbroken(folder)
    attached(folder / "run", **settings)[0].train()
    for root, named in [("run", 2), ("run", "run/checkpoint-4/"), ("other", "run/checkpoint-2")]:
        seen = []
        trainer, checkpoints = attached(folder / root, seed=1, stop=seen.append, **settings)
        with warns(*["aside"] * (root == "run")):
            trainer.train(named if isinstance(named, int) else f"{folder}/{named}")
        assert seen == list(range(5 if "4" in str(named) else 3, 7))
        assert outcome(trainer) == expected
    assert checkpoints.steps() == [4, 6]

    with pytest.raises(CheckpointNotFoundError, match="Step 3 "):
        attached(folder / "run")[0].train(f"{folder}/run/checkpoint-3")
    with pytest.raises(CheckpointExistsError, match="already has step 6"):
        attached(folder / "run")[0].train(resume_from_checkpoint=False)
    with pytest.raises(CheckpointNotFoundError, match="the run has no step"):
        attached(folder / "empty")[0].train(resume_from_checkpoint=True)


def goes_back_past_a_damaged_step(folder, settings=()):
    settings = {"save_strategy": "steps", "save_steps": 2, **dict(settings)}
    stop_at(4, folder / "run", **settings)
    if not dist.is_initialized() or dist.get_rank() == 0:
        weights = dcp_ext.open_checkpoint(folder / "run/checkpoint-4")
        needle = weights["net.model.model.norm.weight"][:4].numpy().tobytes()
        for file in data_files(folder / "run/checkpoint-4"):
            file.write_bytes(file.read_bytes().replace(needle, bytes(len(needle))))
    trainer, _ = attached(folder / "run", seed=1, **settings)
    with warns("Step 4 is damaged", "aside"):
        trainer.train()
    assert outcome(trainer) == unbroken(folder, **settings)


def takes_over_the_trainers_folders(folder, root):
    def files():
        own = (each for each in folder.glob("run/*/*") if not (each.parent / ".metadata").exists())
        return sorted((each.name, each.read_bytes()) for each in own)

    def plain(trainer):
        trainer.data_collator = default_data_collator  # The trainer's own resume reads ahead anew.
        return trainer

    settings = {"save_strategy": "steps", "save_steps": 2, "logging_steps": 1}
    (reference := plain(make(folder / "run", **settings))).train()
    (folder / "run/checkpoint-6/trainer_state.json").write_text('{"global_st')
    (folder / "run/checkpoint-4/rng_state.pth").write_bytes(b"PK")
    before, seen = files(), []

    settings |= {"seed": 1, "save_total_limit": 1, "root": root and folder / root}
    trainer = plain(attached(folder / "run", stop=Sigterm(4), **settings)[0])
    with warns("is unfinished", "checkpoint-[46], checkpoint-[46] will not be resumed from"):
        assert is_stopped(lambda: trainer.train(str(folder / "run/checkpoint-6")))
    trainer, checkpoints = attached(folder / "run", stop=seen.append, **settings)
    plain(trainer).train()
    assert (seen, checkpoints.steps()) == ([5, 6], [6])
    assert outcome(trainer) == outcome(reference)
    assert files() == before


class WithFile(Trainer):
    """It keeps state in a file of its own, as TRL's `GRPOTrainer` does."""

    note = None

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        step = self.state.global_step
        Path(self._get_output_dir(trial), f"checkpoint-{step}", "note").write_text(f"of {step}")

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.note = Path(checkpoint, "note").read_text()


class Annotates(TrainerCallback):
    def on_save(self, args, state, control, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        (folder / "seen").write_text(json.dumps((folder / ".metadata").exists()))


def runs_hooks_of_subclasses_and_callbacks(folder):
    stop_at(2, folder, kind=WithFile, callbacks=[Annotates()])
    assert (folder / "checkpoint-2/seen").read_text() == "true"
    trainer, _ = attached(folder, kind=WithFile)
    trainer.train()
    assert trainer.note == "of 2"
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def outlasts_a_signal_to_its_workers(folder):
    os.setpgid(0, 0)
    trainer, checkpoints = attached(
        folder, stop=lambda _: os.killpg(0, signal.SIGTERM), dataloader_num_workers=1
    )
    assert is_stopped(trainer.train)
    assert checkpoints.steps() == [1]


def refuses(folder):
    for settings, cause in [
        ({"save_only_model": True}, "save_only_model"),
        ({"enable_jit_checkpoint": True}, "enable_jit_checkpoint"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            attached(folder, **settings)
    trainer = make(folder)
    trainer.args.push_to_hub = True
    with pytest.raises(CheckpointError, match="hub_strategy='end'"):
        dcp_ext.attach(trainer)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(CheckpointError, match="DeepSpeed"):
        dcp_ext.attach(trainer)
    with pytest.raises(TypeError, match="unknown options 'compresion'"):
        attached(folder, None, {"compresion": "zstd"})
    trainer, _ = attached(folder)
    with pytest.raises(CheckpointError, match="attached already"):
        dcp_ext.attach(trainer)
    with pytest.raises(CheckpointError, match="hyperparameter_search"):
        trainer.train(trial={})
    Trainer._save_checkpoint = lambda self, model, trial, metrics=None: None
    with pytest.raises(CheckpointError, match=r"no Trainer._save_checkpoint\(model, trial\)"):
        attached(folder)


def train_on_storage(folder, place, accumulation, last_step):
    """Returns this rank's samples, its state when it began and ended, and the best weights."""
    samples, states, weights = [], [], {}

    class Watched(Scored):
        def training_step(self, model, inputs, *args):
            if not samples:
                states.append(outcome(self)[:2])
            samples.extend(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *args)

    def after_step(step):
        weights[step] = outcome(trainer)[0]
        Sigterm(last_step)(step)

    settings = BEST | {"gradient_accumulation_steps": accumulation, "save_total_limit": 1}
    options = place.keywords | {"compression": "zstd"}
    trainer, _ = attached(
        folder, place.url, options, kind=Watched, data=texts(48), stop=after_step, **settings
    )
    assert is_stopped(trainer.train)
    return samples, states[0], outcome(trainer)[:2], weights.get(2)


def weights_in(folder):
    return bits(list(LlamaForCausalLM.from_pretrained(folder).parameters()))


def warns_of_another_global_batch(folder):
    stop_at(1, folder)
    with warns("global batch of 4, and now it is 2"):
        attached(folder, gradient_accumulation_steps=1)[0].train()
