"""All that we assume of Lightning's `Trainer`.

A `ModelCheckpoint` still decides when to save, but the save waits until the loop has finished
that batch or epoch. A new job then goes on from there as the loop would have, without Lightning's
handling of restarts, which skips and repeats parts of an epoch.
"""

import copy
import functools
import importlib
import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.utils.data import DistributedSampler

from dcp_ext.errors import CheckpointNotFoundError, StateMismatchError, logger, warn
from dcp_ext.fs.locations import PathLike
from dcp_ext.state import rng
from dcp_ext.state.train_state import TrainState
from dcp_ext.trainers.lightning_files import file_to_take_over
from dcp_ext.trainers.lightning_hooks import (
    Settings,
    acts_at_epoch_start,
    put_back,
    repeating_hooks,
    requires_grad,
    set_requires_grad,
    settings_of,
)
from dcp_ext.trainers.loaders import EpochRng, samplers_of, shield_workers
from dcp_ext.trainers.methods import check_methods, refuse, returning, wrap, wrapped
from dcp_ext.trainers.trainer_run import Keeping, RunOptions, Step, TrainerRun, on_rank_0

Method = Callable[..., Any]

_TESTED = "2.6"
_METHODS = {
    "trainer.trainer.Trainer": {
        "_run": "model ckpt_path weights_only",
        "_run_stage": "",
        "save_checkpoint": "filepath weights_only storage_options",
    },
    "trainer.connectors.checkpoint_connector._CheckpointConnector": {
        "_parse_ckpt_path": "state_fn ckpt_path model_provided model_connected",
        "resume_start": "checkpoint_path weights_only",
        "_restore_modules_and_callbacks": "checkpoint_path weights_only",
        "restore_optimizers_and_schedulers": "",
        "resume_end": "",
        "dump_checkpoint": "weights_only",
        "_get_loops_state_dict": "",
    },
    "trainer.connectors.signal_connector._SignalConnector": {"_sigterm_notifier_fn": "signum _"},
    "loops.fit_loop._FitLoop": {
        "setup_data": "",
        "_load_combined_loader_states": "",
        "on_advance_start": "",
        "on_advance_end": "",
        "on_run_end": "",
        "on_iteration_done": "",
    },
    "loops.training_epoch_loop._TrainingEpochLoop": {
        "reset": "",
        "on_run_start": "data_fetcher",
        "advance": "data_fetcher",
        "on_advance_end": "data_fetcher",
        "_should_accumulate": "",
        "_num_ready_batches_reached": "",
    },
    "loops.evaluation_loop._EvaluationLoop": {"reset": ""},
    "utilities.combined_loader.CombinedLoader": {"_state_dicts": "", "_load_state_dicts": "states"},
    "callbacks.model_checkpoint.ModelCheckpoint": {
        "format_checkpoint_name": "metrics filename ver prefix",
        "file_exists": "filepath trainer",
        "_remove_checkpoint": "trainer filepath",
    },
}
_COUNTERS = "step", "global_step", "epoch"  # To monitor one of these is to keep the newest steps.


def attach(trainer: Any, root: PathLike | None, options: RunOptions) -> TrainerRun:
    package = _package_of(trainer)
    for path, methods in _METHODS.items():
        module, _, name = path.rpartition(".")
        kind = getattr(importlib.import_module(f"{package}.{module}"), name)
        check_methods(kind, methods, _TESTED)
    strategy = trainer.strategy
    refuse(
        {
            "DeepSpeed, which keeps the optimizer's state itself. Use DDP or FSDP": (
                _is_a(strategy, "DeepSpeedStrategy")
            ),
            "XLA": _is_a(strategy, "XLAStrategy") or _is_a(strategy, "SingleDeviceXLAStrategy"),
            "strategies that spawn or fork their ranks. Use strategy='ddp'": (
                getattr(strategy, "_start_method", "popen") != "popen"
            ),
        }
    )
    if root is None:
        # Lightning's default has the logger's version in it, which changes with each restart.
        chosen = (each.dirpath for each in _savers(trainer) if each.dirpath)
        root = next(chosen, f"{trainer.default_root_dir}/checkpoints")
    keeping = _keeping(trainer)
    if len(_rankings(trainer)) > 1 and not options.keys() & {"keep_last", "keep_best"}:
        warn(
            "A run ranks its steps by one metric, and the ModelCheckpoints monitor several, so all "
            "steps are kept. To keep fewer, give attach keep_last=, keep_best= and best_by=."
        )
    run = TrainerRun(root, options, keeping)
    wrap(trainer, _run=functools.partial(_run, trainer, run, keeping))
    wrap(trainer._checkpoint_connector, _parse_ckpt_path=_parse_path)
    return run


def _package_of(trainer: Any) -> str:
    return type(trainer._checkpoint_connector).__module__.partition(".trainer.")[0]


def _is_a(value: object, class_name: str) -> bool:
    """By name, because Lightning comes as two packages."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def _savers(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if _is_a(each, "ModelCheckpoint")]


def _ranks_steps(saver: Any) -> bool:
    is_counter = saver.monitor in _COUNTERS and saver.mode == "max"
    return bool(saver.monitor and saver.save_top_k and not is_counter)


def _rankings(trainer: Any) -> list[tuple[str, str]]:
    savers = filter(_ranks_steps, _savers(trainer))
    return list(dict.fromkeys((each.monitor, each.mode) for each in savers))


def _keeping(trainer: Any) -> Keeping:
    savers, rankings = _savers(trainer), _rankings(trainer)
    last = max([1, *(each.save_top_k for each in savers if not _ranks_steps(each))])
    best = max([1, *(each.save_top_k for each in savers if _ranks_steps(each))])
    keeps_all = len(rankings) > 1 or any(each.save_top_k == -1 for each in savers)
    return Keeping(None if keeps_all else last, best, *(rankings[0] if rankings else ()))


def _parse_path(parse: Method, function: str, path: Any, **kwargs: Any) -> Any:
    """Lightning would look for the last checkpoint among its own files alone."""
    is_last = path == "last" or (path is None and function == "fit")
    return path if is_last else parse(function, path, **kwargs)


def _run(
    trainer: Any, run: TrainerRun, keeping: Keeping, own_run: Method, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the work of `fit`, `validate`, `test` and `predict`."""
    if trainer.fast_dev_run:
        return own_run(*args, **kwargs)
    connector = trainer._checkpoint_connector
    if trainer.state.fn != "fit":
        with wrapped(connector, resume_start=functools.partial(_load_weights, trainer, run)):
            return own_run(*args, **kwargs)
    fit = _Fit(trainer, run, keeping)
    with (
        run.checkpoints,
        wrapped(connector, resume_start=fit.resume),
        wrapped(trainer, _run_stage=fit.train),
        # `estimated_stepping_batches` sets the data up before training begins.
        wrapped(trainer.fit_loop, _load_combined_loader_states=fit.before_first_iterator),
        ExitStack() as stack,
    ):
        if run.stops_on_sigterm:  # Lightning's handler starts a collective, and exits unsaved.
            stack.enter_context(
                wrapped(trainer._signal_connector, _sigterm_notifier_fn=returning())
            )
        return own_run(*args, **kwargs)


def _is_sharded(trainer: Any) -> bool:
    """Whether tensors are loaded in place. If not, Lightning loads them from a dict."""
    return bool(trainer.strategy.restore_checkpoint_after_setup)


class _Whole(dict[str, Any]):
    """Takes all that was saved under its key, with whole tensors even if ranks shared the work."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.update(saved)


def _targets(trainer: Any, optimizers: Any = None) -> dict[str, Any]:
    net = TrainState(trainer.strategy.model, optimizers) if _is_sharded(trainer) else _Whole()
    return {"net": net, "lightning": _Whole(), "rank_state": None}


def _hand_over(trainer: Any, state: dict[str, Any], path: str, resume_start: Method) -> None:
    """Lets Lightning go on with a step as with a checkpoint that it has read itself."""
    checkpoint = state["lightning"] | {"loops": state["rank_state"][0]["loops"]}
    if not _is_sharded(trainer):
        checkpoint["state_dict"] = state["net"]["model"]
    with wrapped(trainer.strategy, load_checkpoint=returning(checkpoint)):
        resume_start(path)


def _load_weights(
    trainer: Any, run: TrainerRun, resume_start: Method, path: Any = None, weights_only: Any = None
) -> None:
    step = None if path is None else run.step_at(path)
    if path != "last" and not step:
        resume_start(path, weights_only)
        return
    state = _targets(trainer)
    with run.reader(step.root if step else None) as reader:
        number = reader.restore(state, step.number if step else None, rng=False)
    if number is None:
        raise CheckpointNotFoundError("ckpt_path='last', but the run has no step.")
    _hand_over(trainer, state, str(path), resume_start)


class _Fit:
    """One call of `fit`."""

    def __init__(self, trainer: Any, run: TrainerRun, keeping: Keeping) -> None:
        self._trainer, self._run, self._keeping = trainer, run, keeping
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._has_started = self._resumes_from_file = False
        self._start = Step(None, -1)  # from which it has resumed
        self._saved: dict[str, Any] | None = None  # its "rank_state", until the loop has its place
        self._restored_rng = ""
        self._first_flags: dict[str, bool] = {}  # each parameter's `requires_grad`
        self._epoch_settings: Settings = {}  # that hooks have made at this epoch's start
        self._epoch_rng = EpochRng()
        self._states_before_fetch: list[Any] = []  # of stateful loaders that are read ahead
        self._place_when_cut_short: dict[str, Any] | None = None
        self._is_save_due = False
        self._stored_step, self._has_validated = -1, False
        # A score that the `ModelCheckpoint` has passed over must not push its best steps out.
        saver_ranks = (run.best_by, run.options.get("keep_best")) == (keeping.metric, keeping.best)
        self._own_metric = None if saver_ranks else run.best_by
        self._score_before_batch: object = None  # Each new score is another tensor.
        self._step_before_batch = 0

    @property
    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    @property
    def _hidden_samplers(self) -> list[Any]:
        """Those that Lightning has wrapped for DDP, and so has hidden from a loader's state."""
        samplers = (each for loader in self._loaders for each in samplers_of(loader))
        wrappers = (each for each in samplers if _is_a(each, "DistributedSamplerWrapper"))
        return [each.dataset._sampler for each in wrappers]

    @property
    def _shufflers(self) -> list[Any]:
        return self._loaders + self._hidden_samplers

    # Resuming, in the order of Lightning's calls

    def resume(self, resume_start: Method, path: Any = None, weights_only: Any = None) -> None:
        trainer, run = self._trainer, self._run
        # The tuner's own restores, and a second `fit`, which goes on from what is in memory
        is_going_on = self._has_started or (path is None and trainer.global_step > 0)
        self._has_started = True
        if is_going_on:
            resume_start(path, weights_only)
            return
        if path in (None, "last"):
            path = on_rank_0(self._later_file)
        step = None if path is None else run.step_at(path)
        if path is not None and not step:
            resume_start(path, weights_only)
            run.refuse_steps_after(trainer._checkpoint_connector._loaded_checkpoint["global_step"])
            self._resumes_from_file = True
            return
        state = _targets(trainer, trainer.optimizers)
        if (number := run.restore(state, step)) is None:
            resume_start(None)
            return
        self._start = Step(step.root if step else None, number)
        self._saved, self._restored_rng = state["rank_state"][0], rng.capture()
        if not _is_sharded(trainer) and "optimizer_states" not in state["lightning"]:
            raise StateMismatchError(
                f"Step {number} was saved by a strategy that shards, so resume it with one."
            )
        self._stored_step = -1 if self._start.root else number
        self._go_on_from(
            state, str(path) if self._start.root else run.path_of(number), resume_start
        )

    def _go_on_from(self, state: dict[str, Any], path: str, resume_start: Method) -> None:
        for saver in _savers(self._trainer):
            if remembered := state["lightning"]["callbacks"].get(saver.state_key):
                self._relocate(remembered, state["rank_state"][0]["run"])
                if not self._start.root:
                    # It forgets its best steps if its folder has changed, as the default one does.
                    remembered["dirpath"] = saver.dirpath
        _hand_over(self._trainer, state, path, resume_start)

    def _relocate(self, saver_state: dict[str, Any], old_name: str) -> None:
        """The run may have been moved or copied since a `ModelCheckpoint` named its steps."""
        relocated = functools.partial(self._run.relocated, old_name=old_name, start=self._start)
        for key in ("best_model_path", "kth_best_model_path", "last_model_path"):
            saver_state[key] = relocated(saver_state[key])
        scores = saver_state["best_k_models"]
        saver_state["best_k_models"] = {relocated(path): scores[path] for path in scores}

    def _later_file(self) -> str | None:
        root = str(self._run.root) if isinstance(self._run.root, Path) else None
        savers, default_root = _savers(self._trainer), self._trainer.default_root_dir
        return file_to_take_over(savers, root, default_root, self._run.newest_step())

    def before_first_iterator(self, load_states: Method) -> None:
        load_states()
        for loader in self._loaders:
            shield_workers(loader)
        self._epoch_rng = EpochRng.starting(self._shufflers)

    def train(self, run_stage: Method) -> Any:
        trainer, epoch_loop = self._trainer, self._epoch_loop
        refuse(
            {
                "a ModelCheckpoint that came after it. Pass that to the Trainer": (
                    _keeping(trainer) != self._keeping
                ),
                "ZeroRedundancyOptimizer. Use FSDP": any(
                    hasattr(each, "consolidate_state_dict") for each in trainer.optimizers
                ),
            }
        )
        self._first_flags = requires_grad(trainer.lightning_module)
        if self._saved:
            self._take_up(self._saved)
        for_savers: dict[str, Method] = {
            "format_checkpoint_name": lambda *_, **__: self._run.path_of(trainer.global_step),
            "file_exists": returning(False),
            "_link_checkpoint": returning(),
            "_remove_checkpoint": returning(),  # Retention does that.
        }
        wrappers: list[tuple[Any, dict[str, Method]]] = [
            (trainer, {"save_checkpoint": self._ask_for_save}),
            (self._loop, {"on_advance_start": self._before_epoch}),
            (self._loop, {"on_advance_end": self._after_epoch, "on_run_end": self._at_end}),
            (epoch_loop, {"reset": self._reset, "on_run_start": self._make_iterator}),
            (epoch_loop, {"advance": self._train_on_batch, "on_advance_end": self._after_batch}),
            (epoch_loop.val_loop, {"reset": self._before_validation}),
            *((saver, for_savers) for saver in _savers(trainer)),
        ]
        with ExitStack() as stack:
            for owner, methods in wrappers:
                stack.enter_context(wrapped(owner, **methods))
            return run_stage()

    def _take_up(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        for saver in _savers(trainer):
            saver._last_global_step_saved = trainer.global_step
        set_requires_grad(trainer.lightning_module, saved.get("requires_grad", {}))
        if any(getattr(each, "stopping_reason_message", None) for each in trainer.callbacks):
            trainer.should_stop = True  # EarlyStopping has ended the run.
        if not saved["is_mid_epoch"]:
            self._end_restart()
        if saved["lost_batches"]:
            warn(
                f"Step {trainer.global_step} was saved after a validation between two optimizer "
                f"steps, so the gradients of {saved['lost_batches']} batches are lost. Make "
                "val_check_interval a multiple of accumulate_grad_batches."
            )

    def _end_restart(self) -> None:
        for loop in (self._loop, self._epoch_loop, self._epoch_loop.val_loop):
            loop.on_iteration_done()

    def _before_epoch(self, on_advance_start: Method) -> None:
        if saved := self._saved:
            self._trainer.callback_metrics.update(saved["metrics"])
            if not saved["is_mid_epoch"]:
                self._loop._last_train_dl_reload_epoch = saved["reloaded_in_epoch"]
                if self._load_loader_states(saved):
                    iter(self._loop._combined_loader)  # This one only ends the saved epoch.
                EpochRng(**saved["epoch_rng"]).rewind(self._shufflers)
                rng.restore(self._restored_rng)
                self._saved = None
        if not acts_at_epoch_start(self._trainer):
            on_advance_start()
        elif self._saved:
            on_advance_start()  # In the middle of an epoch, it calls no hooks.
            self._start_epoch_again(self._saved.get("epoch_settings", {}))
        else:
            self._loop.setup_data()  # A dataset that is made anew is not a hook's work.
            before = self._settings()
            on_advance_start()
            self._epoch_settings = dict(self._settings().items() - before.items())

    def _settings(self) -> Settings:
        return settings_of(self._trainer.lightning_module, self._loaders)

    def _start_epoch_again(self, settings: Settings) -> None:
        """Calls `on_train_epoch_start` for an epoch that is resumed in the middle.

        What the hooks set up, such as the gradient accumulation, is in no state dict. They now see
        a later state, so the `settings` that they made at first go back, and so does the step.
        """
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        calls = importlib.import_module(f"{_package_of(trainer)}.trainer.call")
        with repeating_hooks(trainer):
            calls._call_callback_hooks(trainer, "on_train_epoch_start")
            calls._call_lightning_module_hook(trainer, "on_train_epoch_start")
        put_back(settings, trainer.lightning_module, self._loaders)
        self._epoch_settings = settings
        state = _targets(trainer, trainer.optimizers)
        with self._run.reader(self._start.root) as reader:
            reader.restore(state, self._start.number, rng=False)
        self._go_on_from(state, str(trainer.ckpt_path), connector._restore_modules_and_callbacks)
        connector.restore_optimizers_and_schedulers()
        connector.resume_end()

    def _reset(self, reset: Method) -> None:
        if not self._saved:
            reset()

    def _make_iterator(self, on_run_start: Method, fetcher: Any) -> None:
        if self._trainer.current_epoch > 0:  # The first epoch's is made with the loaders.
            self._epoch_rng = EpochRng.starting(self._shufflers)
        on_run_start(fetcher)
        if self._saved:
            self._find_place(self._saved, fetcher)
        elif self._resumes_from_file and not self._are_loaders_stateful():
            batches = self._epoch_loop.batch_progress.current.ready
            if batches < self._loop.max_batches:
                self._epoch_rng = EpochRng.starting(self._shufflers)
                self._replay(fetcher, batches)
        self._saved, self._resumes_from_file = None, False

    def _find_place(self, saved: dict[str, Any], fetcher: Any) -> None:
        """Brings the loaders to the batch after the saved one."""
        progress = self._epoch_loop.batch_progress.current
        batches = self._batches_done(saved["batching"], progress.ready)
        progress.ready = progress.started = progress.processed = progress.completed = batches
        self._loop._last_train_dl_reload_epoch = saved["reloaded_in_epoch"]
        self._epoch_rng = EpochRng(**saved["epoch_rng"])
        self._epoch_rng.rewind(self._shufflers)
        if self._load_loader_states(saved):
            with wrapped(fetcher, reset=self._before_reading_ahead):
                iter(fetcher)
            fetcher.fetched += batches
        else:
            self._replay(fetcher, batches)
        rng.restore(self._restored_rng)
        self._end_restart()

    def _before_reading_ahead(self, reset: Method) -> None:
        reset()
        rng.restore(self._epoch_rng.at_last_fetch)

    def _batches_done(self, then: dict[str, Any], batches: int) -> int:
        """How many of this job's batches hold the samples of the saving job's `batches`."""
        if (now := self._batching()) == then:
            return batches
        global_batch, before = (each["batch"] * each["accumulation"] for each in (now, then))
        if global_batch != before:
            warn(
                f"The step was saved with a global batch of {before}, and now it is "
                f"{global_batch}, so samples of this epoch may be skipped or repeated. To avoid "
                "that, make up for it with accumulate_grad_batches."
            )
        elif not (now["has_common_order"] and then["has_common_order"]):
            warn(
                "The step was saved with other ranks or batch sizes, so samples of this epoch may "
                "be skipped or repeated. To avoid that, give every job a DistributedSampler."
            )
        return int(batches * then["batch"] // global_batch * now["accumulation"])

    def _load_loader_states(self, saved: dict[str, Any]) -> bool:
        """Returns whether the loaders could take their own states back."""
        if not (saved["loaders"] and self._are_loaders_stateful()):
            return False
        then, now = saved["batching"], self._batching()
        if (then["batch"], then["ranks"]) != (now["batch"], now["ranks"]):
            return False
        self._loop._combined_loader._load_state_dicts(saved["loaders"])
        return True

    def _replay(self, fetcher: Any, batches: int) -> None:
        if batches and not hasattr(fetcher, "batches"):
            warn(
                "A training_step that takes dataloader_iter starts its epoch's data again. Use "
                "torchdata's StatefulDataLoader, which keeps its place."
            )
            return
        if batches:
            logger.warning(
                "Reading %d batches to get back to the saved place. torchdata's StatefulDataLoader "
                "gets there at once, if the ranks are the same and it has a DistributedSampler.",
                batches,
            )
        for loader in self._loaders if self._trainer.current_epoch == 0 else ():
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None  # The first iterator draws a seed, and later ones do not.
        iter(fetcher)
        self._epoch_rng.replay(fetcher, batches)

    def _are_loaders_stateful(self) -> bool:
        have_states = all(hasattr(each, "load_state_dict") for each in self._loaders)
        return have_states and not self._hidden_samplers

    # Training and saving

    def _train_on_batch(self, advance: Method, fetcher: Any) -> None:
        self._step_before_batch = self._trainer.global_step
        if self._own_metric:
            self._score_before_batch = self._trainer.callback_metrics.get(self._own_metric)
        if getattr(fetcher, "batches", None):  # Lightning reads ahead if there is no length.
            self._states_before_fetch = copy.deepcopy(self._loop._combined_loader._state_dicts())
        self._epoch_rng.note_fetch()
        advance(fetcher)

    def _before_validation(self, reset: Method) -> None:
        for loader in self._epoch_loop.val_loop._combined_loader.flattened:
            shield_workers(loader)
        self._has_validated |= not self._trainer.sanity_checking
        reset()

    def _ask_for_save(self, save: Method, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if filepath != self._run.path_of(self._trainer.global_step):
            save(filepath, *args, **kwargs)  # The user's own export
        elif self._scores() or not self._run.has_own_schedule:
            self._is_save_due = True

    def _after_batch(self, on_advance_end: Method, fetcher: Any) -> None:
        on_advance_end(fetcher)
        loop, has_stepped = self._epoch_loop, self._trainer.global_step != self._step_before_batch
        self._place_when_cut_short = None
        if loop._num_ready_batches_reached():
            return  # The save comes after the epoch's end.
        if loop.done:  # Lightning will count the epoch as done, but a longer job goes on in it.
            self._place_when_cut_short = self._place(is_mid_epoch=True)
        elif has_stepped or (self._is_save_due and self._scores()):
            self._save_if_due(is_mid_epoch=True)

    def _after_epoch(self, on_advance_end: Method) -> None:
        on_advance_end()
        self._save_if_due(is_mid_epoch=False)

    def _at_end(self, on_run_end: Method) -> None:
        if self._stored_step != self._trainer.global_step and self._run.wants_last_step():
            self._save(is_mid_epoch=False)
        self._run.checkpoints.wait()
        on_run_end()
        if self._is_save_due:  # `save_last` has asked.
            self._save(is_mid_epoch=False)
            self._run.checkpoints.wait()

    def _save_if_due(self, *, is_mid_epoch: bool) -> None:
        step = self._trainer.global_step
        if self._run.checkpoints.should_save(step) or self._is_save_due:
            self._save(is_mid_epoch=is_mid_epoch)
        self._run.exit_if_stopped(step)

    def _save(self, *, is_mid_epoch: bool) -> None:
        trainer, step = self._trainer, self._trainer.global_step
        for saver in _savers(trainer):  # Retention may remove the steps that these have named.
            saver._last_global_step_saved = step
            if saver.save_last:
                saver.last_model_path = self._run.path_of(step)
            if saver.save_top_k and not _ranks_steps(saver):
                saver.best_model_path = self._run.path_of(step)
        net, checkpoint = self._dump()
        place = self._place_when_cut_short or self._place(is_mid_epoch=is_mid_epoch)
        metrics = dict(trainer.callback_metrics)
        info: dict[str, float] = {"epoch": trainer.current_epoch}
        name = self._own_metric
        if name and name in metrics and metrics[name] is not self._score_before_batch:
            info[name] = float(metrics[name])
        flags = requires_grad(trainer.lightning_module)
        toggled = dict(flags.items() - self._first_flags.items())  # Lightning forgets those.
        own = place | {"metrics": metrics, "run": self._run.name, "requires_grad": toggled}
        # A tuple is stored as one value, whatever it holds.
        state = {"net": net, "lightning": checkpoint, "rank_state": (own,)}
        self._run.checkpoints.save(step, state, info=info | self._scores(), background=True)
        self._is_save_due, self._stored_step = False, step
        if self._has_validated or not trainer.enable_validation:
            self._run.check_best_by(metrics)

    def _scores(self) -> dict[str, float]:
        """The metrics by which a `ModelCheckpoint` counts the current step among its best."""
        path = self._run.path_of(self._trainer.global_step)
        savers = filter(_ranks_steps, _savers(self._trainer))
        return {s.monitor: float(s.best_k_models[path]) for s in savers if path in s.best_k_models}

    def _dump(self) -> tuple[Any, dict[str, Any]]:
        """Runs the save hooks. Returns the model, and the rest of Lightning's checkpoint."""
        trainer, strategy = self._trainer, self._trainer.strategy
        dump = trainer._checkpoint_connector.dump_checkpoint
        net: Any
        if _is_sharded(trainer):
            net = TrainState(strategy.model, trainer.optimizers)
            shards = returning(TrainState(strategy.model).state_dict()["model"])
            with wrapped(strategy, lightning_module_state_dict=shards, optimizer_state=returning()):
                checkpoint = dump(False)
            del checkpoint["state_dict"], checkpoint["optimizer_states"]
        else:
            checkpoint = dump(False)
            net = {"model": checkpoint.pop("state_dict")}
        del checkpoint["loops"]
        # Objects among the hyperparameters would keep the step from loading.
        for owner in ("", "datamodule_"):
            checkpoint.pop(f"{owner}hparams_type", None)
            if (key := f"{owner}hyper_parameters") in checkpoint:
                as_json = json.dumps(dict(checkpoint[key]), default=repr, skipkeys=True)
                checkpoint[key] = json.loads(as_json)
        return net, checkpoint

    def _place(self, *, is_mid_epoch: bool) -> dict[str, Any]:
        """Where this rank's loops and loaders stand."""
        loops = self._trainer._checkpoint_connector._get_loops_state_dict()
        states = loops["fit_loop"]["state_dict"].pop("combined_loader", [])
        if is_mid_epoch and getattr(self._loop._data_fetcher, "batches", None):
            states = self._states_before_fetch
        batches = self._epoch_loop.batch_progress.current.ready if is_mid_epoch else 0
        epoch_rng = self._epoch_rng if is_mid_epoch else EpochRng.starting(self._shufflers)
        return {
            "loops": loops,
            "loaders": states,
            "epoch_rng": dict(vars(epoch_rng)),
            "epoch_settings": self._epoch_settings,
            "batching": self._batching(),
            "is_mid_epoch": is_mid_epoch,
            "lost_batches": batches % self._trainer.accumulate_grad_batches,
            "reloaded_in_epoch": self._loop._last_train_dl_reload_epoch,
        }

    def _batching(self) -> dict[str, Any]:
        """`batch` counts the samples of all ranks."""
        trainer, first = self._trainer, self._loaders[0]
        sizes = (getattr(each, "batch_size", None) for each in (first, *samplers_of(first)))
        replicas = (getattr(each, "num_replicas", None) for each in samplers_of(first))
        ranks = next(filter(None, replicas), trainer.world_size)
        return {
            "batch": next(filter(None, sizes), 1) * ranks,
            "ranks": ranks,
            "accumulation": trainer.accumulate_grad_batches,
            "has_common_order": all(
                any(isinstance(each, DistributedSampler) for each in samplers_of(loader))
                for loader in self._loaders
            ),
        }
