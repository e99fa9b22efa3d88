"""All that we assume of Hugging Face's `Trainer`, and of accelerate beneath it.

The trainer still writes and reads its small files, and so do its subclasses, but in a scratch
folder. A step holds them as bytes, beside a `TrainState` for the model and the optimizer.
"""

import functools
import json
import os
import re
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from dcp_ext.errors import CheckpointError, CheckpointNotFoundError, StateMismatchError, warn
from dcp_ext.fs.locations import PathLike
from dcp_ext.fs.secrets import redact_url
from dcp_ext.state import rng
from dcp_ext.state.train_state import TrainState
from dcp_ext.trainers.loaders import EpochRng, samplers_of, shield_workers
from dcp_ext.trainers.methods import check_methods, refuse, returning, wrap, wrapped
from dcp_ext.trainers.trainer_run import (
    Keeping,
    RunOptions,
    Step,
    TrainerRun,
    from_all_ranks,
    on_rank_0,
)

Method = Callable[..., Any]

_TESTED = "5.27"
_METHODS = {
    "train": "resume_from_checkpoint trial ignore_keys_for_eval",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs "
    "resume_from_checkpoint trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
    "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
    "steps_trained_in_current_epoch",
    "get_resumed_dataloader": "dataloader num_batches",
    "get_batch_samples": "epoch_iterator num_batches device",
    "get_total_train_batch_size": "args",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval "
    "start_time learning_rate",
    "_determine_best_metric": "metrics trial",
    "_finalize_training": "trial num_train_samples start_time",
    "_get_output_dir": "trial",
    "_save_checkpoint": "model trial",
    "save_model": "output_dir _internal_call",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_rng_state": "output_dir",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_best_model": "",
}
_STATE_FILE = "trainer_state.json"  # The trainer writes it last.
_TRAINERS_FILE = re.compile(
    r".*(config\.json|\.safetensors|\.bin|\.pth?|\.md|incomplete\.txt)|pytorch_model_fsdp.*"
)


def attach(trainer: Any, root: PathLike | None, options: RunOptions) -> TrainerRun:
    from transformers.utils import is_sagemaker_mp_enabled

    check_methods(_stock_trainer(), _METHODS, _TESTED)
    args = trainer.args
    refuse(
        {
            "DeepSpeed, which keeps the optimizer's state itself. Use DDP or FSDP": (
                trainer.is_deepspeed_enabled
            ),
            "XLA or SageMaker's model parallelism": (
                args.device.type == "xla" or is_sagemaker_mp_enabled()
            ),
            "save_only_model, from which no job can resume": args.save_only_model,
            "enable_jit_checkpoint. It saves on SIGTERM itself": args.enable_jit_checkpoint,
            "pushing each checkpoint to the Hub. Set hub_strategy='end'": (
                args.push_to_hub and args.hub_strategy != "end"
            ),
        }
    )
    metric = args.metric_for_best_model
    keeping = Keeping(
        last=max(args.save_total_limit or 0, 0) or None,
        metric=metric and f"eval_{metric.removeprefix('eval_')}",
        mode="max" if args.greater_is_better else "min",
    )
    run = TrainerRun(args.output_dir if root is None else root, options, keeping)
    args.restore_callback_states_from_checkpoint = True
    if run.has_own_schedule:
        args.save_strategy = type(args.save_strategy)("best" if metric else "no")
    wrap(trainer, train=functools.partial(_train, trainer, run))
    wrap(trainer.accelerator, prepare_data_loader=_prepare_loader)
    return run


def _prepare_loader(prepare: Method, loader: Any, *args: Any, **kwargs: Any) -> Any:
    shield_workers(loader)
    return prepare(loader, *args, **kwargs)


def _stock_trainer() -> type:
    from transformers import Trainer

    return Trainer


def _train(
    trainer: Any,
    run: TrainerRun,
    train: Method,
    resume_from_checkpoint: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    trial = args[0] if args else kwargs.get("trial")
    refuse({"hyperparameter_search, whose trials would share one run": trial is not None})
    with run.checkpoints:
        start, saved = _find_start(trainer, run, resume_from_checkpoint)
        while True:
            with tempfile.TemporaryDirectory() as scratch:
                training = _Training(trainer, run, Path(scratch), start, saved)
                try:
                    return training.run(train, *args, **kwargs)
                except _OtherStepError as restored:
                    saved = restored.saved


class _OtherStepError(Exception):
    """The trainer was set up for a step whose tensors are damaged, so it must begin again."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.saved = saved


class _Training:
    """One call of `train`. `saved` is what `_save` has stored under "trainer", if it resumes."""

    def __init__(
        self,
        trainer: Any,
        run: TrainerRun,
        scratch: Path,
        start: Step | str | None,
        saved: dict[str, Any] | None,
    ) -> None:
        self._trainer, self._run, self._scratch = trainer, run, scratch
        self._start, self._saved = start, saved
        self._named_step = start if isinstance(start, Step) else None
        self._net: TrainState | None = None
        self._loader: Any = None
        self._epoch, self._epoch_rng = 0, EpochRng()
        self._first_step = self._last_step = self._steps_per_epoch = 0
        self._stored_step = saved["step"] if saved else -1
        self._has_epoch_ended = False
        self._restored_rng: str | None = None  # until the loader is back in its place
        self._unlogged_loss = 0.0
        self._evaluation: dict[str, Any] = {}  # the last one's metrics, and its step

    def run(self, train: Method, *args: Any, **kwargs: Any) -> Any:
        wrappers: dict[str, Method] = {
            "_prepare_for_training": self._prepare,
            "_run_epoch": self._run_epoch,
            "get_batch_samples": self._fetch,
            "_maybe_log_save_evaluate": self._after_step,
            "_determine_best_metric": self._note_metrics,
            "_save_checkpoint": self._save,
            "_finalize_training": self._finalize,
            "_load_best_model": self._load_best,
        }
        folder, settings = self._start, self._trainer.args
        evaluates_on_start = settings.eval_on_start
        if self._saved:
            folder = str(self._unpack(self._saved))
            settings.eval_on_start = False  # The first job has done that.
            wrappers["_load_from_checkpoint"] = returning()
            wrappers["_init_training_state"] = self._find_place
            wrappers["get_resumed_dataloader"] = self._resume_loader
        try:
            with wrapped(self._trainer, **wrappers):
                return train(folder, *args, **kwargs)
        finally:
            settings.eval_on_start = evaluates_on_start

    # Resuming, in the order of the trainer's calls

    def _unpack(self, saved: dict[str, Any]) -> Path:
        folder = self._scratch / f"checkpoint-{saved['step']}"
        # The trainer would warn that the best step is no local folder.
        state = json.loads(saved["files"][_STATE_FILE]) | {"best_model_checkpoint": None}
        for name, content in (saved["files"] | {_STATE_FILE: json.dumps(state).encode()}).items():
            if not (file := (folder / name).resolve()).is_relative_to(folder.resolve()):
                raise CheckpointError(f"Step {saved['step']} has a file outside it: {name!r}.")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return folder

    def _find_place(
        self, init: Method, max_steps: int, steps_per_epoch: int, epochs: int, *args: Any
    ) -> tuple[int, int]:
        """Returns the epoch in which training goes on, and how many of its batches to skip."""
        trainer, saved = self._trainer, self._saved
        assert saved
        estimate: tuple[int, int] = init(max_steps, steps_per_epoch, epochs, *args)
        trainer.control = type(trainer.control)()  # Its flags were for the step that was saved.
        if (best := saved["best"]) and _step_at(trainer, self._run, best):
            best = self._run.relocated(best, saved["run"], self._named_step)
        trainer.state.best_model_checkpoint = best
        trainer.state.compute_steps(trainer.args, max_steps)
        if saved["has_epoch_ended"] and self._is_finished(max_steps):
            return epochs, 0
        now, then = self._batching(), saved["batching"]
        if now["global_batch"] != then["global_batch"]:
            warn(
                f"Step {saved['step']} was saved with a global batch of {then['global_batch']}, "
                f"and now it is {now['global_batch']}, so samples will be skipped or repeated. To "
                "avoid that, make up for it with gradient_accumulation_steps."
            )
            return estimate
        if now != then and isinstance(trainer.train_dataset, IterableDataset):
            warn(
                f"Step {saved['step']} was saved on {then['ranks']} ranks with batches of "
                f"{then['batch']}. If the order of your IterableDataset depends on those, samples "
                "will be skipped or repeated. A dataset with a length has no such problem."
            )
        steps = 0 if trainer.args.ignore_data_skip else saved["steps_in_epoch"]
        return saved["epoch"], steps * trainer.args.gradient_accumulation_steps

    def _prepare(self, prepare: Method, *args: Any) -> Any:
        prepared, trainer = prepare(*args), self._trainer
        optimizer = trainer.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        self._net = self._train_state(optimizer, trainer.lr_scheduler)
        if self._saved:
            state: dict[str, Any] = {"net": self._net, "trainer": None, "rank_state": None}
            step = self._run.restore(state, self._named_step)
            if step != self._saved["step"]:
                raise _OtherStepError(state["trainer"][0])
            self._restored_rng = rng.capture()
            self._epoch_rng = EpochRng(**state["rank_state"][0]["epoch_rng"])
            self._unlogged_loss = state["rank_state"][0]["unlogged_loss"]
        return prepared

    def _run_epoch(self, run_epoch: Method, **arguments: Any) -> None:
        trainer, loader = self._trainer, arguments["train_dataloader"]
        self._loader, self._epoch, self._has_epoch_ended = loader, arguments["epoch"], False
        self._steps_per_epoch = arguments["num_update_steps_per_epoch"]
        is_first = self._epoch == arguments["epochs_trained"]
        batches = arguments["steps_trained_in_current_epoch"] if is_first else 0
        steps_done = batches // trainer.args.gradient_accumulation_steps
        self._last_step = trainer.state.global_step
        self._first_step = self._last_step - steps_done
        if self._saved and is_first:
            trainer._tr_loss += self._unlogged_loss
            trainer._total_loss_scalar -= self._unlogged_loss  # train_loss is of this call alone.
            trainer._globalstep_last_logged = self._saved["last_logged_step"]
            if self._is_finished(trainer.state.max_steps):
                # Only the epoch's end is left. The trainer would take one more step.
                arguments["num_update_steps_per_epoch"] = steps_done
                trainer.control.should_training_stop = True
            self._epoch_rng.rewind([loader])
        if not (self._saved and batches):
            self._put_back_rng()
            self._epoch_rng = EpochRng.starting([loader])
        run_epoch(**arguments)

    def _resume_loader(self, skip: Method, loader: Any, batches: int) -> Iterator[Any]:
        trainer = self._trainer
        if trainer.control.should_training_stop:
            self._put_back_rng()
            return iter(())
        # Skipped batches are not read. The last two are, because accelerate reads one ahead.
        replayed = 0 if self._is_overridden("get_resumed_dataloader") else min(batches, 2)
        loader = skip(loader, batches - replayed)
        for each in (loader, *samplers_of(loader)):
            if hasattr(each, "set_epoch"):
                each.set_epoch(self._epoch)
        iterator: Iterator[Any] = iter(loader)
        self._epoch_rng.replay(iterator, replayed)
        self._put_back_rng()
        return iterator

    def _put_back_rng(self) -> None:
        if self._restored_rng:
            rng.restore(self._restored_rng)
            self._restored_rng = None

    def _is_finished(self, max_steps: int) -> bool:
        from transformers import EarlyStoppingCallback

        return self._trainer.state.global_step >= max_steps or any(
            isinstance(each, EarlyStoppingCallback)
            and each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in self._trainer.callback_handler.callbacks
        )

    # Training and saving

    def _fetch(self, fetch: Method, iterator: Iterator[Any], *args: Any) -> Any:
        def noting_each_fetch() -> Iterator[Any]:
            with suppress(StopIteration):
                while True:
                    self._epoch_rng.note_fetch()
                    yield next(iterator)

        return fetch(noting_each_fetch(), *args)

    def _after_step(self, log_save_evaluate: Method, *args: Any, **kwargs: Any) -> None:
        """The trainer calls this after each step, and once more at the end of each epoch."""
        trainer, run = self._trainer, self._run
        step = trainer.state.global_step
        self._has_epoch_ended, self._last_step = step == self._last_step, step
        log_save_evaluate(*args, **kwargs)
        is_last = trainer.control.should_training_stop and self._has_epoch_ended
        is_owed = is_last and step != self._stored_step and run.wants_last_step()
        if run.checkpoints.should_save(step) or is_owed:
            trainer._save_checkpoint(trainer.model_wrapped, None)
            handler = trainer.callback_handler
            trainer.control = handler.on_save(trainer.args, trainer.state, trainer.control)
        run.exit_if_stopped(step)

    def _note_metrics(self, determine: Method, metrics: dict[str, Any], trial: None) -> Any:
        """A callback or a subclass may have added some since they were logged."""
        self._evaluation = metrics | {"step": self._trainer.state.global_step}
        return determine(metrics=metrics, trial=trial)

    def _save(self, save: Method, model: Any, trial: None) -> None:
        trainer, state, step = self._trainer, self._trainer.state, self._trainer.state.global_step
        refuse({"a Trainer that has its own training loop": self._loader is None})
        is_best = state.best_global_step == step
        best = self._run.path_of(step) if is_best else state.best_model_checkpoint
        files = self._small_files(save, model)
        state.best_model_checkpoint = best

        epoch, steps, epoch_rng = self._epoch, step - self._first_step, self._epoch_rng
        is_cut_short = trainer.control.should_training_stop and steps < self._steps_per_epoch
        if self._has_epoch_ended and not is_cut_short:
            epoch, steps, epoch_rng = epoch + 1, 0, EpochRng.starting([self._loader])
        shared = {
            "step": step,
            "files": files,
            "run": self._run.name,
            "best": best,
            "epoch": epoch,
            "steps_in_epoch": steps,
            "has_epoch_ended": self._has_epoch_ended,
            "batching": self._batching(),
            "last_logged_step": trainer._globalstep_last_logged,
        }
        own = {"epoch_rng": vars(epoch_rng), "unlogged_loss": trainer._tr_loss.item()}
        history = [*state.log_history, self._evaluation]
        info = _numbers_in(each for each in history if each.get("step") == step)
        # A tuple is stored as one value, whatever it holds.
        everything = {"net": self._net, "trainer": (shared,), "rank_state": (own,)}
        self._run.checkpoints.save(step, everything, info=info, background=True)
        self._stored_step = step
        if self._evaluation or not trainer.args.do_eval:
            self._run.check_best_by(name for each in history for name in each)
        if any(map(_uses_saved_folder, trainer.callback_handler.callbacks)):
            self._run.checkpoints.wait()
            Path(trainer.args.output_dir, f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)

    def _small_files(self, save: Method, model: Any) -> dict[str, bytes]:
        """Lets the trainer save all but the model, the optimizer and the RNG state, on any rank."""
        trainer = self._trainer
        # The trainer appends to these lists, and restores from their fronts.
        stateful = (*trainer.callback_handler.callbacks, trainer.control)
        names = (type(each).__name__ for each in stateful if _is_exportable(each))
        trainer.state.stateful_callbacks = {name: [] for name in names}
        with tempfile.TemporaryDirectory(dir=self._scratch) as parent:
            (folder := Path(parent, f"checkpoint-{trainer.state.global_step}")).mkdir()
            wrappers = {
                "_get_output_dir": returning(parent),
                "save_model": returning(),
                "_save_rng_state": returning(),
                "_push_from_checkpoint": returning(),
            }
            # A subclass's may save a second optimizer, of which we know nothing.
            if not self._is_overridden("_save_optimizer_and_scheduler"):
                wrappers["_save_optimizer_and_scheduler"] = returning()
            with wrapped(trainer, **wrappers):
                save(model, None)
            files = filter(Path.is_file, sorted(folder.rglob("*")))
            own = {str(each.relative_to(folder)): each.read_bytes() for each in files}
        return {name: data for each in from_all_ranks(own)[::-1] for name, data in each.items()}

    # The end of training

    def _finalize(self, finalize: Method, *args: Any) -> Any:
        run, state = self._run, self._trainer.state
        run.checkpoints.wait()
        best = state.best_model_checkpoint
        # Retention goes by the best of the saved steps, and the trainer by the best evaluation.
        if run.best_by and (best is None or self._is_own_step(best)):
            step = on_rank_0(run.checkpoints.best_step)
            state.best_model_checkpoint = None if step is None else run.path_of(step)
        # Under save_total_limit=1, the trainer would now delete folders of the run.
        with (
            tempfile.TemporaryDirectory(dir=self._scratch) as empty,
            wrapped(self._trainer, _get_output_dir=returning(empty)),
        ):
            return finalize(*args)

    def _load_best(self, load: Method) -> None:
        path = self._trainer.state.best_model_checkpoint
        if step := _step_at(self._trainer, self._run, path):
            state = {"net": self._train_state(), "trainer": None, "rank_state": None}
            with self._run.reader(step.root) as reader:
                reader.restore(state, step.number, rng=False)
        else:
            load()

    def _is_own_step(self, path: str) -> bool:
        step = _step_at(self._trainer, self._run, path)
        return step is not None and step.root is None

    def _train_state(self, *others: Any) -> TrainState:
        model = self._trainer.model
        return TrainState(model, *others, trainable_only=hasattr(model, "peft_config"))

    def _batching(self) -> dict[str, int]:
        trainer, args = self._trainer, self._trainer.args
        sharers = args.world_size if trainer.accelerator.split_batches else 1
        return {
            "global_batch": trainer.get_total_train_batch_size(args) // sharers,
            "batch": trainer._train_batch_size,
            "ranks": args.world_size,
        }

    def _is_overridden(self, name: str) -> bool:
        return getattr(type(self._trainer), name) is not getattr(_stock_trainer(), name)


def _numbers_in(entries: Iterable[dict[str, Any]]) -> dict[str, float]:
    """As Python's numbers, also those of numpy and torch."""
    pairs = (pair for each in entries for pair in each.items())
    plain = {name: v.item() if getattr(v, "ndim", None) == 0 else v for name, v in pairs}
    return {name: value for name, value in plain.items() if isinstance(value, int | float)}


def _is_exportable(callback: object) -> bool:
    from transformers.trainer_callback import ExportableState

    return isinstance(callback, ExportableState)


def _uses_saved_folder(callback: Any) -> bool:
    """Whether its `on_save` may open `output_dir/checkpoint-N`, and so must wait for the commit."""
    if not getattr(callback.on_save, "__module__", "").startswith("transformers."):
        return True
    # The reporting integrations do so only if they are to upload checkpoints.
    switches = "_log_artifacts", "_log_checkpoints", "sync_checkpoints"
    uploads_model = getattr(callback, "_log_model", None) in (True, "checkpoint", "all")
    return uploads_model or any(getattr(callback, name, False) for name in switches)


# Where to start, and the checkpoints that the trainer wrote before it was attached


def _find_start(
    trainer: Any, run: TrainerRun, asked: Any
) -> tuple[Step | str | None, dict[str, Any] | None]:
    """Returns where training starts, and what a step there has under "trainer".

    The first is a step, a folder in the trainer's format, or None for the run's newest step if any.
    """
    local = (each for each in (Path(trainer.args.output_dir), run.root) if isinstance(each, Path))
    directories = {each.resolve() for each in local}
    folders = on_rank_0(lambda: _trainers_folders(directories))
    is_named = not isinstance(asked, bool | None)
    newest = on_rank_0(run.newest_step) if folders or is_named else -1
    whole = {step: str(folder) for folder, step, is_whole in folders if is_whole}
    latest = max([newest, *whole])

    named = run.step_at(asked, trainer.args.output_dir) if is_named else None
    is_highest = named and not named.root and named.number >= latest
    if named and is_highest and on_rank_0(lambda: Path(str(asked)).is_dir()):
        # Scripts often pass the highest folder, which may be one that a crash has cut off.
        if named.number > latest:
            warn(f"{str(asked)!r} is unfinished, so training resumes from the last whole step.")
        is_named = False

    start: Step | str | None = None
    if is_named and isinstance(asked, int):
        start, latest = whole.get(asked, named), asked
    elif is_named:
        start = _step_at(trainer, run, asked) or os.fspath(asked)
        latest = start.number if isinstance(start, Step) else _step_in_named(start)
    elif asked is False:
        latest = 0
    elif latest > newest:
        start = whole[latest]
    if asked is False or isinstance(start, str):
        run.refuse_steps_after(latest)

    # A step that is named wrongly must raise before any folder is renamed.
    saved = _read_small_files(run, start) if isinstance(start, Step) else None
    later = [folder for folder, step, _ in folders if step > latest]
    if later:
        _set_aside(later, moves=trainer.is_local_process_zero())
    if asked is False or isinstance(start, str):
        return start, None
    saved = saved or _read_small_files(run, start)
    if asked is True and not saved:
        raise CheckpointNotFoundError(
            "resume_from_checkpoint=True, but the run has no step. Without that argument, an "
            "attached trainer resumes if there is one."
        )
    return start, saved


def _read_small_files(run: TrainerRun, step: Step | None) -> dict[str, Any] | None:
    state: dict[str, Any] = {"trainer": None}
    try:
        if step:
            with run.reader(step.root) as reader:
                state["trainer"] = reader.states_by_rank(step.number, "trainer")[0]
        elif next(run.checkpoints.follow(state, timeout=0), None) is None:
            run.checkpoints.restore({})  # It raises if the run only seems empty.
            return None
    except StateMismatchError as error:
        raise StateMismatchError(f"The step is not one of an attached Trainer. {error}") from None
    saved: dict[str, Any] = state["trainer"][0]
    return saved


def _step_at(trainer: Any, run: TrainerRun, path: Any) -> Step | None:
    """None for a folder in the trainer's own format."""
    is_trainers = on_rank_0(lambda: _is_trainers(Path(path)))
    return None if is_trainers else run.step_at(path, trainer.args.output_dir)


def _trainers_folders(directories: set[Path]) -> list[tuple[Path, int, bool]]:
    """Each folder in the trainer's format, with its step and whether it is whole."""
    return [
        (folder, int(found[1]), _is_whole(folder))
        for directory in sorted(directories)
        for folder in directory.glob("checkpoint-*")
        if (found := re.fullmatch(r"checkpoint-([0-9]+)", folder.name)) and _is_trainers(folder)
    ]


def _is_trainers(folder: Path) -> bool:
    names = os.listdir(folder) if folder.is_dir() else []
    return "checkpoint.json" not in names and any(map(_TRAINERS_FILE.fullmatch, names))


def _is_whole(folder: Path) -> bool:
    """Rank 0 may have written the last file while other ranks were still writing theirs."""
    archives = (each for each in folder.iterdir() if each.suffix in (".pt", ".pth"))
    is_marked = (folder / "checkpoint-is-incomplete.txt").exists()
    return _step_in(folder) >= 0 and not is_marked and all(map(zipfile.is_zipfile, archives))


def _step_in(folder: Path) -> int:
    """-1 if the trainer's state is missing or cut off."""
    try:
        return int(json.loads((folder / _STATE_FILE).read_bytes())["global_step"])
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return -1


def _step_in_named(folder: str) -> int:
    if (step := on_rank_0(lambda: _step_in(Path(folder)))) < 0:
        raise CheckpointNotFoundError(
            f"resume_from_checkpoint={redact_url(folder)!r} is neither a step nor a folder with a "
            f"whole {_STATE_FILE}. Without that argument, an attached trainer resumes from the "
            "newest checkpoint."
        )
    return step


def _set_aside(folders: list[Path], *, moves: bool) -> None:
    """Renames folders that the trainer would overwrite, and whose numbers the run will need."""
    suffix = on_rank_0(lambda: f"-unused-{uuid.uuid4().hex[:8]}")
    for folder in folders if moves else ():
        with suppress(FileNotFoundError):  # Another node has done it.
            folder.rename(f"{folder}{suffix}")
    from_all_ranks(None)
    warn(
        f"The trainer's own {', '.join(each.name for each in folders)} will not be resumed from, "
        f"being unfinished or past the start of this job. Their names now end in {suffix!r}."
    )
