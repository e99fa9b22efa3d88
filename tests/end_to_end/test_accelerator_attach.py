"""Attached trainers under DDP and FSDP, on two NCCL ranks, for `make test-gpu`.

The frameworks refuse FSDP without a GPU. On the host these tests get round that check.
"""

import functools
import os

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from dcp_ext import attach
from tests.end_to_end.accelerator import (
    DEVICE,
    needs,
    run_job,
    small_llama,
    small_model,
    weights_of,
)
from tests.end_to_end.test_accelerator_frameworks import (
    IS_HOST,
    RANKS,
    let_accelerate_shard_on_the_host,
    node_count,
)
from tests.trainers.stops import Sigterm, is_stopped


def launched(rank, job, *args):
    """With the variables that torchrun sets."""
    node, local_rank = divmod(rank, RANKS // node_count())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), GROUP_RANK=str(node))
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS // node_count()))
    job(*args)


def attached_trainer_resumes(root, layouts):
    from peft import LoraConfig, get_peft_model
    from transformers import Trainer, TrainerCallback, TrainingArguments

    if IS_HOST:
        let_accelerate_shard_on_the_host()
    texts = [torch.arange(16) + start for start in range(64)]

    class Stops(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            Sigterm(2)(state.global_step)

    def make(layout, seed=0, callbacks=None):
        version = 1 if "fsdp1" in layout else 2
        config = {"version": version, "fsdp_version": version, "use_orig_params": True}
        config["sync_module_states"] = not IS_HOST
        arguments = TrainingArguments(
            str(root / layout),
            max_steps=4,
            save_strategy="no",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            report_to="none",
            disable_tqdm=True,
            **{"fsdp": "full_shard auto_wrap", "fsdp_config": config} if "fsdp" in layout else {},
        )
        model = small_llama(0 if "lora" in layout else seed)
        if "lora" in layout:
            torch.manual_seed(seed)
            model = get_peft_model(model, LoraConfig(lora_dropout=0.1, target_modules=["v_proj"]))
        dataset = [{"input_ids": text, "labels": text} for text in texts]
        return Trainer(model, arguments, train_dataset=dataset, callbacks=callbacks)

    for layout in layouts:
        (unbroken := make(layout)).train()
        attach(stopped := make(layout, callbacks=[Stops()]))
        assert is_stopped(stopped.train)
        checkpoints = attach(resumed := make(layout, seed=1))
        resumed.train()
        assert checkpoints.steps() == [2, 4]
        assert weights_of(resumed.model) == weights_of(unbroken.model), layout


@needs("accelerate", "peft", "transformers")
def test_hugging_faces_attached_trainer_resumes_after_sigterm(tmp_path):
    layouts = (
        ["fsdp1", "fsdp2", "fsdp2-lora"] if IS_HOST else ["ddp", "fsdp1", "fsdp2", "fsdp2-lora"]
    )
    run_job(RANKS, launched, attached_trainer_resumes, tmp_path, layouts, frameworks=True)


def attached_lightning_resumes(root):
    import lightning
    from lightning.pytorch import strategies
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    class Net(lightning.LightningModule):
        def __init__(self, seed, stop):
            super().__init__()
            self.layers, self.stop = small_model(seed), stop

        def configure_model(self):
            if mesh := self.device_mesh:
                fully_shard(self.layers, mesh=mesh["data_parallel"])

        def training_step(self, batch):
            return self.layers(batch).square().mean()

        def on_train_batch_end(self, *_):
            self.stop(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_end(self):
            self.last_weights = weights_of(self)

    class HostStrategy(strategies.FSDPStrategy):
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=DEVICE, use_orig_params=True)

    def fit(strategy, seed=0, stop=int, run=None):
        trainer = lightning.Trainer(
            accelerator=DEVICE.type,
            devices=RANKS // node_count(),
            num_nodes=node_count(),
            strategy=strategy(),
            plugins=[TorchElasticEnvironment()],
            max_steps=4,
            accumulate_grad_batches=2,
            barebones=True,
        )
        if run:
            attach(trainer, run)
        rows = torch.arange(64 * 512.0).reshape(64, 512).sin()
        trainer.fit(net := Net(seed, stop), torch.utils.data.DataLoader(rows, 2))
        return net.last_weights

    def fsdp2():
        return strategies.ModelParallelStrategy(data_parallel_size=RANKS, tensor_parallel_size=1)

    for strategy in (
        strategies.DDPStrategy,
        HostStrategy if IS_HOST else strategies.FSDPStrategy,
        fsdp2,
    ):
        run = root / strategy.__name__
        assert is_stopped(functools.partial(fit, strategy, stop=Sigterm(2), run=run))
        assert fit(strategy, seed=1, run=run) == fit(strategy), strategy


@needs("lightning")
def test_lightnings_attached_trainer_resumes_after_sigterm(tmp_path):
    run_job(RANKS, launched, attached_lightning_resumes, tmp_path, frameworks=True)
