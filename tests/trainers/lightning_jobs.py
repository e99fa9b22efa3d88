"""Small jobs of Lightning's `Trainer`, as they run on each rank."""

import logging
import os
import signal

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import dcp_ext
from dcp_ext import CheckpointError, CheckpointExistsError, StateMismatchError
from tests.support import bits, warns
from tests.trainers.stops import Sigterm, is_stopped

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)


class Net(lightning.LightningModule):
    """Its `score` is best at step 2. Each sample begins with its own number."""

    def __init__(self, seed=0, activation=nn.Tanh):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(8, 16), activation(), nn.Dropout(), nn.Linear(16, 1))
        self.samples, self.stop, self.last_step = [], None, None

    def training_step(self, batch):
        self.samples += batch[:, 0].int().tolist()
        return (self.layers(batch) - 1).square().mean()

    def validation_step(self, batch):
        self.log("loss", (self.layers(batch) - 1).square().mean(), sync_dist=True)
        self.log("score", -abs(self.global_step - 2.0))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [
            {"scheduler": each_step, "interval": "step"},
            {"scheduler": plateau, "monitor": "loss", "strict": False},
        ]

    def on_train_batch_start(self, *_):
        self.last_step = self.global_step

    def on_train_batch_end(self, *_):
        if self.stop and self.global_step != self.last_step:
            self.stop(self.global_step)


class Rows(torch.utils.data.Dataset):
    """With random augmentation."""

    def __init__(self, count=10):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.cat([torch.tensor([index]), torch.rand(7)])


class Stream(IterableDataset):
    def __iter__(self):
        return (Rows()[index] for index in range(10))


class Counted(IterableDataset):
    """It keeps its own place."""

    start = 0

    def __iter__(self):
        while self.start < 10:
            self.start += 1
            yield Rows()[self.start]
        self.start = 0

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


def shuffled(count=10, kind=DataLoader, **options):
    return kind(Rows(count), 2, shuffle=True, **options)


class Job:
    """In one process, an epoch has three steps, of which the last has only one batch."""

    def __init__(self, folder, *, seed=0, stop=None, loader=shuffled, net=Net, **changes):
        settings = {
            "accelerator": "cpu",
            "default_root_dir": folder,
            "max_epochs": 2,
            "accumulate_grad_batches": 2,
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        if dist.is_initialized():
            settings |= {"strategy": "ddp", "devices": dist.get_world_size()}
            settings |= {"plugins": [TorchElasticEnvironment()]}
        self.trainer, self.net = lightning.Trainer(**settings | changes), net(seed)
        self.net.stop, self.loader = stop, loader()

    def attach(self, *args, **options):
        self.checkpoints = dcp_ext.attach(self.trainer, *args, **options)
        return self

    def fit(self, **arguments):
        self.trainer.fit(self.net, self.loader, DataLoader(torch.ones(4, 8), 2), **arguments)
        return self

    def outcome(self):
        optimizer = self.trainer.optimizers[0].state_dict()
        state = bits([*optimizer["state"].values(), optimizer["param_groups"][0]["lr"]])
        return bits(list(self.net.parameters())), state, self.trainer.global_step


def stop_at(step, folder, **settings):
    job = Job(folder, stop=Sigterm(step), **settings).attach()
    assert is_stopped(job.fit)
    assert job.checkpoints.steps()[-1] == step
    return job


def campaign_job(folder, _, epochs, is_attached, stop):
    saving = [ModelCheckpoint(folder, every_n_train_steps=2)] if is_attached else []
    job = Job(folder, stop=stop, loader=lambda: shuffled(44), max_epochs=epochs, callbacks=saving)
    if is_attached:
        job.attach()
    return "stopped" if is_stopped(job.fit) else job.outcome()


class Estimating(Net):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # This sets the loaders up early.
        return super().configure_optimizers()


class Manual(Net):
    """It accumulates gradients itself."""

    def __init__(self, seed):
        super().__init__(seed)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx in (1, 3, 4):
            self.optimizers().step()
            self.optimizers().zero_grad()


class Staged(Net):
    """At each epoch's start it sets what no step holds, and changes what a step does hold."""

    def on_train_epoch_start(self):
        self.layers[2].p = 0.1 * (1 + self.global_step)
        self.layers[3].bias.requires_grad_(not self.layers[3].bias.requires_grad)
        self.layers[0].bias.data *= 0.5
        self.optimizers().param_groups[0]["lr"] *= 0.5


class Unscheduled(Net):
    @property
    def backbone(self):
        return self.layers[0]

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01)


class Growing(Unscheduled):
    """Its optimizer gets the backbone in the second epoch."""

    groups = 1

    def on_load_checkpoint(self, checkpoint):
        self.groups = len(checkpoint["optimizer_states"][0]["param_groups"])

    def configure_optimizers(self):
        groups = [{"params": self.layers[at].parameters()} for at in (3, 0)]
        return torch.optim.AdamW(groups[: self.groups], 0.01)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.zero_grad()
            self.optimizers().add_param_group({"params": self.backbone.parameters()})


def with_scaler():
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    return MixedPrecision("16-mixed", "cpu", scaler)


VARIANTS = {
    "a shuffled loader": lambda: {"enable_progress_bar": True, "logger": True},
    "a loader with a generator": lambda: {
        "loader": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
        "net": Estimating,
        "max_steps": 5,
    },
    "workers": lambda: {
        "loader": lambda: shuffled(num_workers=1),
        "val_check_interval": 2,
        "callbacks": [ModelCheckpoint(every_n_train_steps=3)],
    },
    "a stateful loader": lambda: {"loader": lambda: shuffled(kind=StatefulDataLoader)},
    "a stateful loader for each rank": lambda: {
        "loader": lambda: StatefulDataLoader(Rows(), 2, sampler=DistributedSampler(Rows()))
    },
    "a stream": lambda: {"loader": lambda: DataLoader(Stream(), 2)},
    "a stateful stream": lambda: {"loader": lambda: StatefulDataLoader(Counted(), 2)},
    "manual optimization": lambda: {"net": Manual, "accumulate_grad_batches": 1},
    "a hook at each epoch's start": lambda: {"net": Staged, "enable_progress_bar": True},
    "a hook that adds a parameter group": lambda: {"net": Growing},
    "scheduled accumulation": lambda: {
        "callbacks": [GradientAccumulationScheduler({0: 2, 1: 3})],
        "accumulate_grad_batches": 1,
    },
    "stochastic weight averaging": lambda: {
        "callbacks": [StochasticWeightAveraging(0.05, 2, annealing_epochs=3)],
        "net": Unscheduled,
        "max_epochs": 4,
    },
    "a backbone that is unfrozen": lambda: {
        "callbacks": [BackboneFinetuning(1)],
        "net": Unscheduled,
        "max_epochs": 3,
    },
    "averaged weights and a gradient scaler": lambda: {
        "callbacks": [EMAWeightAveraging(decay=0.5)],
        "plugins": [with_scaler()],
    },
}


def resumes_from_every_step(folder, variant):
    settings = VARIANTS[variant]
    reference, samples = Job(folder / "unbroken", **settings()).fit(), []
    for step in range(1, reference.trainer.global_step):
        samples += stop_at(step, folder / "run", seed=step - 1, **settings()).net.samples
    job = Job(folder / "run", seed=9, **settings()).attach().fit()
    assert samples + job.net.samples == reference.net.samples
    assert job.outcome() == reference.outcome()
    plugins = [each.trainer.precision_plugin.state_dict() for each in (job, reference)]
    assert plugins[0] == plugins[1]
    assert Job(folder / "run", **settings()).attach().fit().net.samples == []


def goes_on_when_max_steps_is_raised(folder):
    for steps in (2, 3, 5):
        job = Job(folder / "run", max_steps=steps).attach().fit()
    assert job.outcome() == Job(folder / "unbroken", max_steps=5).fit().outcome()


def catches_sigterm_only_in_each_fit(folder):
    job = Job(folder, max_epochs=1).attach(folder / "run", mirror=folder / "far", mirror_every=9)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    job.fit()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    job.trainer.fit_loop.max_epochs, job.net.stop = 2, Sigterm(4)
    assert is_stopped(job.fit)
    assert dcp_ext.Checkpointer(folder / "far").steps() == [4]


def resumes_from_slurms_requeue(folder):
    stop_at(1, folder)
    Job(folder / "other", max_epochs=1).fit().trainer.save_checkpoint(folder / "hpc_ckpt_1.ckpt")
    assert len(Job(folder).attach().fit(weights_only=False).net.samples) == 10


class Sharded(Net):
    def configure_model(self):
        if not isinstance(self.layers, FSDPModule):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


class Wide(Net):
    """Its largest weight is such that the ranks each write a part of it."""

    def __init__(self, seed):
        super().__init__(seed)
        self.table = nn.Parameter(torch.randn(1024, 1024), requires_grad=False)


def resumes_with_a_weight_that_ranks_share(folder):
    settings = {"net": Wide, "max_steps": 2}
    step = stop_at(1, folder / "run", **settings).checkpoints.path(1)
    entries = dcp_ext.CheckpointReader(step).read_metadata().state_dict_metadata.values()
    assert any(len(getattr(each, "chunks", ())) > 1 for each in entries)
    resumed = Job(folder / "run", seed=1, **settings).attach().fit()
    assert resumed.outcome() == Job(folder / "unbroken", **settings).fit().outcome()


class ShardedAndStaged(Sharded, Staged):
    pass


def resumes_a_sharded_model_with_a_hook_at_each_epochs_start(folder):
    def settings():
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        return {"net": ShardedAndStaged, "strategy": strategy}

    stop_at(3, folder / "run", **settings())
    resumed = Job(folder / "run", seed=1, **settings()).attach().fit()
    assert resumed.outcome() == Job(folder / "unbroken", **settings()).fit().outcome()


def loads_weights_under_another_strategy(folder):
    def sharded(name):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        return Job(folder / name, net=Sharded, strategy=strategy, max_epochs=1).attach()

    def loss(job, **arguments):
        rows = DataLoader(torch.ones(4, 8), 2)
        return job.trainer.validate(job.net, rows, verbose=False, **arguments)[0]["loss"]

    trained = sharded("fsdp").fit()
    with warns("each rank gets them whole"):
        assert loss(Job(folder / "fsdp", seed=1).attach(), ckpt_path="last") == loss(trained)
        with pytest.raises(StateMismatchError, match="saved by a strategy that shards"):
            Job(folder / "fsdp").attach().fit()
    Job(folder / "ddp").attach().fit()
    with pytest.raises(StateMismatchError, match="nothing was loaded"):
        sharded("ddp").fit()


def best(**settings):
    saver = ModelCheckpoint(monitor="score", mode="max", save_top_k=2, save_last=True)
    return {"callbacks": [saver], "val_check_interval": 2, "max_epochs": 3} | settings


def keeps_and_loads_the_best_steps(folder):
    reference = Job(folder / "unbroken", **best()).fit()
    stop_at(4, folder / "run", **best(logger=True))  # Each job's logger has a new version.
    job = Job(folder / "run", **best(logger=True)).attach().fit()
    assert job.checkpoints.steps() == [1, 2, 9]
    assert job.trainer.checkpoint_callback.best_model_path == job.checkpoints.path(2)
    last = job.outcome()[0]

    load_best(job)
    job.trainer.save_checkpoint(folder / "best.ckpt")
    paths = folder / "best.ckpt", reference.trainer.checkpoint_callback.best_model_path
    ours, theirs = (Net.load_from_checkpoint(each, weights_only=False) for each in paths)
    assert bits(ours.state_dict()) == bits(theirs.state_dict())
    assert bits(list(ours.parameters())) != last


def load_best(job, **arguments):
    rows = DataLoader(torch.ones(4, 8))
    job.trainer.validate(job.net, rows, ckpt_path="best", verbose=False, **arguments)
    return job.outcome()[0]


def loads_the_best_step_of_a_run_that_was_moved(folder):
    stop_at(4, folder / "run", **best())
    job = Job((folder / "run").rename(folder / "moved"), **best()).attach().fit()
    assert load_best(job) == Job(folder / "unbroken", **best(max_steps=2)).fit().outcome()[0]
    assert [*job.trainer.checkpoint_callback.best_k_models] == [*map(job.checkpoints.path, (1, 2))]


def saves_its_last_step_unless_it_never_saves(folder):
    def job():
        saver = ModelCheckpoint(monitor="score", mode="max")
        return Job(folder / "run", callbacks=[saver]).attach().fit()

    assert job().checkpoints.steps() == [3, 6]
    assert job().net.samples == []
    unsaved = Job(folder / "unsaved", enable_checkpointing=False).attach().fit()
    assert unsaved.checkpoints.steps() == []


def keeps_its_best_step_beside_a_better_one_that_it_passed_over(folder):
    saver = ModelCheckpoint(monitor="score", mode="min", every_n_epochs=2)
    job = Job(folder, callbacks=[saver], max_epochs=3).attach().fit()
    assert job.checkpoints.steps() == [6, 9]
    assert saver.best_model_path == job.checkpoints.path(6)


def does_not_resume_from_an_export_of_the_best_step(folder):
    def crash(step):
        if step == 5:
            raise InterruptedError

    def job(**settings):
        saver = ModelCheckpoint(folder / "run", monitor="score", mode="max")
        return Job(folder, callbacks=[saver], **settings).attach()

    with pytest.raises(InterruptedError):
        (crashed := job(stop=crash)).fit()
    load_best(crashed)
    crashed.trainer.save_checkpoint(folder / "run/best.ckpt")
    assert job().fit().outcome() == Job(folder / "unbroken").fit().outcome()


def does_not_take_over_an_export(folder):
    def job():
        return Job(folder, callbacks=[ModelCheckpoint(folder / "run", monitor="score", mode="max")])

    load_best(unattached := job().fit(), weights_only=False)
    unattached.trainer.save_checkpoint(folder / "run/best.ckpt")
    with pytest.raises(CheckpointExistsError, match=r"best.ckpt' has the latest step, but may be"):
        job().attach().fit()
    (folder / "run/best.ckpt").rename(folder / "best.ckpt")
    assert len(job().attach().fit(weights_only=False).net.samples) == 10


def takes_over_files_in_folders_and_warns_of_useless_ones(folder):
    def job(name, epochs, **options):
        saver = ModelCheckpoint(folder / name, "{epoch}/net", **options)
        saver.FILE_EXTENSION = ".pt"
        return Job(folder, callbacks=[saver], max_epochs=epochs)

    job("whole", 1).fit()
    assert len(job("whole", 2).attach().fit(weights_only=False).net.samples) == 10
    job("weights", 1, save_weights_only=True).fit()
    with warns("starts at step 0, because .*net.pt"):
        assert len(job("weights", 2).attach().fit().net.samples) == 20


def warns_of_a_metric_that_is_never_logged(folder):
    with warns(r"best_by is 'val_loss'.* has logged \['loss', 'score'\]"):
        Job(folder).attach(best_by="val_loss", keep_last=1).fit()
    job = Job(folder / "right", max_epochs=3).attach(best_by="score", best_mode="max", keep_last=1)
    assert job.fit().checkpoints.steps() == [3, 9]


class Unvalidated(Net):
    def on_train_epoch_end(self):
        self.log("epoch_score", abs(self.current_epoch - 1.0))


def ranks_a_step_only_by_a_metric_that_is_its_own(folder):
    job = Job(folder, net=Unvalidated, max_epochs=3, limit_val_batches=0)
    with warns("has not logged so far"):
        job.attach(best_by="epoch_score", save_every=1, keep_last=1, keep_best=2).fit()
    assert (job.checkpoints.best_step(), job.checkpoints.steps()) == (6, [3, 6, 9])


def stops_early_as_an_unbroken_job(folder):
    def settings():
        stopper = EarlyStopping("score", mode="max", patience=2)
        return {"callbacks": [stopper], "max_epochs": 9}

    expected = Job(folder / "unbroken", **settings()).fit().outcome()
    stop_at(7, folder / "run", **settings())
    for _ in range(2):
        assert Job(folder / "run", **settings()).attach().fit().outcome() == expected


def options_win(folder):
    saver = ModelCheckpoint(every_n_train_steps=1)
    job = Job(folder, callbacks=[saver]).attach(folder / "run", save_every=4, keep_last=5).fit()
    assert job.checkpoints.steps() == [4, 6]
    assert saver.best_model_path == job.checkpoints.path(6)


def resumes_from_a_named_step(folder):
    def make(name):
        saver = ModelCheckpoint(every_n_train_steps=2, save_top_k=-1)
        return Job(folder / name, callbacks=[saver]).attach(folder / name)

    expected = make("run").fit().outcome()
    with warns("aside"):
        job = make("run").fit(ckpt_path=folder / "run/checkpoint-4")
    assert (len(job.net.samples), job.outcome()) == (6, expected)
    job = make("other").fit(ckpt_path=folder / "run/checkpoint-2")
    assert (job.checkpoints.steps(), job.outcome()) == ([4, 6], expected)
    assert make("other").fit(ckpt_path="last").net.samples == []


def takes_over_lightnings_files(folder):
    def settings(kept):
        saver = ModelCheckpoint(folder / "run", every_n_train_steps=1, save_top_k=kept)
        return {"callbacks": [saver], "loader": lambda: DataLoader(Rows(), 2)}

    samples = Job(folder, **settings(-1), max_steps=2).fit().net.samples
    whole, torn = sorted(folder.glob("run/*.ckpt"))
    torn.write_bytes(torn.read_bytes()[:-100])
    before = whole.read_bytes(), torn.read_bytes()
    job = Job(folder, stop=Sigterm(2), **settings(1)).attach()
    assert is_stopped(lambda: job.fit(weights_only=False))
    assert job.net.samples == samples[4:]
    job = Job(folder, **settings(1)).attach().fit()
    assert (job.net.samples, job.checkpoints.steps()) == ([8, 9, *range(10)], [6])
    assert (whole.read_bytes(), torn.read_bytes()) == before
    with pytest.raises(CheckpointExistsError, match="already has step 6"):
        Job(folder, **settings(1)).attach().fit(ckpt_path=whole, weights_only=False)


class Partly(Net):
    """It leaves its frozen layer out of checkpoints, as modules with adapters do."""

    note = None

    def __init__(self, seed):
        super().__init__(seed)
        self.layers[0].requires_grad_(False)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["layers.0.weight"]
        checkpoint["note"] = {3: [self.global_step]}

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"], "layers.0.weight" in checkpoint["state_dict"]


def runs_the_modules_hooks(folder):
    stop_at(2, folder / "run", net=Partly)
    job = Job(folder / "run", net=Partly).attach().fit()
    assert job.net.note == ({3: [2]}, False)
    assert job.outcome() == Job(folder / "unbroken", net=Partly).fit().outcome()


def warns_of_lost_gradients(folder):
    def crash(step):
        if step == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        Job(folder, stop=crash, **best(val_check_interval=3)).attach().fit()
    with warns("the gradients of 1 batches are lost"):
        job = Job(folder, **best(val_check_interval=3)).attach().fit()
    assert len(job.net.samples) == 24


def outlasts_a_signal_to_its_workers(folder):
    os.setpgid(0, 0)
    job = Job(
        folder, stop=lambda _: os.killpg(0, signal.SIGTERM), loader=lambda: shuffled(num_workers=1)
    )
    assert is_stopped(job.attach().fit)
    assert job.checkpoints.steps() == [1]


def refuses(folder):
    with pytest.raises(CheckpointError, match="strategy='ddp'"):
        Job(folder, strategy="ddp_spawn", devices=2).attach()
    job = Job(folder)
    job.trainer.strategy.__class__ = DeepSpeedStrategy
    with pytest.raises(CheckpointError, match="DeepSpeed"):
        job.attach()
    job = Job(folder).attach()
    job.net.configure_callbacks = lambda: best()["callbacks"]
    with pytest.raises(CheckpointError, match="a ModelCheckpoint that came after it"):
        job.fit()
    with warns("all steps are kept"):
        Job(folder, callbacks=[ModelCheckpoint(monitor=name) for name in "ab"]).attach()
    lightning.Trainer._run = lambda self, model: None
    with pytest.raises(CheckpointError, match=r"no Trainer._run\(model, ckpt_path, weights_only\)"):
        Job(folder).attach()


def train_until(folder, kind, accumulation, last_step):
    """Returns this rank's samples, and its state when it began and ended."""
    began = []
    job = stop_at(
        last_step,
        folder,
        loader=lambda: shuffled(48, {"plain": DataLoader, "stateful": StatefulDataLoader}[kind]),
        accumulate_grad_batches=accumulation,
        callbacks=[LambdaCallback(on_train_start=lambda t, net: began.append(state_of(t, net)))],
    )
    return job.net.samples, began[0], state_of(job.trainer, job.net)


def state_of(trainer, net):
    return bits([*net.parameters(), *trainer.optimizers[0].state_dict()["state"].values()])


def warns_of_another_global_batch(folder):
    stop_at(1, folder)
    with warns("global batch of 4, and now it is 2"):
        assert len(Job(folder, accumulate_grad_batches=1).attach().fit().net.samples) == 16
