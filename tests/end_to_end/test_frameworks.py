"""Lightning and accelerate, unmodified, through their own DCP code after `install`."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from dcp_ext import CorruptCheckpointError, install
from tests.drop_in.test_install import is_compressed
from tests.ranks import run_ranks
from tests.support import bits, data_files, fails_with, flip_bit
from tests.training import fsdp1, plain_model, whole

BATCH = torch.arange(12).view(3, 4)


def as_if_launched(rank):
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0", MASTER_PORT="1")


def shard(model, mesh):
    for module in (*model[1:], model):
        fully_shard(module, mesh=mesh)
    return model


def stepped(model, optimizer):
    model(BATCH).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def contents(model, optimizer):
    weights, state = get_state_dict(model, optimizer)
    return bits(whole({"model": weights, "optimizer": state["state"]}))


def damage(rank, path):
    dist.barrier()
    if rank == 0:
        for file in data_files(path):
            flip_bit(file, file.stat().st_size - 1)
    dist.barrier()


def fabric_model_parallel(rank, path):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import ModelParallelStrategy
    from lightning.fabric.utilities.load import _load_distributed_checkpoint

    strategy = ModelParallelStrategy(
        lambda model, mesh: shard(model, mesh["data_parallel"]),
        data_parallel_size=2,
        tensor_parallel_size=1,
    )
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()

    def state_of(seed):
        model = fabric.setup_module(plain_model(seed))
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
        return {"model": model, "optimizer": optimizer}

    saved, fresh = state_of(0), state_of(1)
    stepped(*saved.values())
    fabric.save(path, saved)
    assert is_compressed(path)
    fabric.load(path, fresh)
    found, expected = (
        contents(each["model"].module, each["optimizer"].optimizer) for each in (fresh, saved)
    )
    assert found == expected
    assert bits(_load_distributed_checkpoint(path)["model"]) == expected["model"]
    damage(rank, path)
    with fails_with(CorruptCheckpointError):
        fabric.load(path, fresh)


def fabric_fsdp1(rank, path):
    """`Fabric` refuses FSDP without a GPU, so this calls what its `save` and `load` call."""
    from lightning.fabric.accelerators import CPUAccelerator
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.fabric.strategies import FSDPStrategy

    strategy = FSDPStrategy(CPUAccelerator(), [torch.device("cpu")] * 2, TorchElasticEnvironment())

    def state_of(seed):
        model = fsdp1(plain_model(seed), use_orig_params=True)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    saved, fresh = state_of(0), state_of(1)
    stepped(*saved.values())
    strategy.save_checkpoint(path, saved)
    assert is_compressed(path)
    strategy.load_checkpoint(path, fresh)
    assert contents(*fresh.values()) == contents(*saved.values())


def trainer_model_parallel(rank, path):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Task(lightning.LightningModule):
        def configure_model(self):
            self.net = shard(plain_model(0), self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def training_step(self, batch):
            return self.net(batch).square().mean()

    def fit(epochs, **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
            max_epochs=epochs,
            default_root_dir=path.parent,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Task(), DataLoader(torch.arange(48).view(12, 4), 3), **options)
        return trainer

    fit(1).save_checkpoint(path)
    assert is_compressed(path)
    resumed, unbroken = fit(2, ckpt_path=path), fit(2)
    assert resumed.global_step == 4
    assert contents(resumed.model, *resumed.optimizers) == contents(
        unbroken.model, *unbroken.optimizers
    )


def accelerate_fsdp(rank, path, version):
    """`Accelerator` turns FSDP on only with a GPU, so this calls what its `save_state` calls."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin, utils

    accelerator = Accelerator(cpu=True)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version, state_dict_type="SHARDED_STATE_DICT", sync_module_states=False
    )
    plugin.state_dict_config.offload_to_cpu = plugin.optim_state_dict_config.offload_to_cpu = False

    def trained(seed):
        model = plain_model(seed)
        model = fsdp1(model) if version == 1 else shard(model, init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.AdamW(model.parameters())
        stepped(model, optimizer)
        return model, optimizer

    (model, optimizer), (other, other_optimizer) = trained(0), trained(1)
    utils.save_fsdp_model(plugin, accelerator, model, path)
    utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, path)
    folders = [path / "pytorch_model_fsdp_0", path / "optimizer_0"]
    assert all(map(is_compressed, folders))
    utils.load_fsdp_model(plugin, accelerator, other, path)
    utils.load_fsdp_optimizer(plugin, accelerator, other_optimizer, other, path)
    expected = contents(model, optimizer)
    assert contents(other, other_optimizer) == expected
    utils.merge_fsdp_weights(folders[0], path / "merged", safe_serialization=False)
    dist.barrier()
    assert bits(torch.load(path / "merged/pytorch_model.bin")) == expected["model"]
    damage(rank, folders[0])
    with fails_with(CorruptCheckpointError):
        utils.load_fsdp_model(plugin, accelerator, other, path)


def lightning_all(rank, path):
    for job in (fabric_model_parallel, fabric_fsdp1, trainer_model_parallel):
        job(rank, path / job.__name__)


def accelerate_both(rank, path):
    for version in (1, 2):
        accelerate_fsdp(rank, path / str(version), version)


def installed(rank, job, path):
    as_if_launched(rank)
    with install(compression="zstd"):
        job(rank, path)


@pytest.mark.parametrize("job", [lightning_all, accelerate_both])
def test_a_framework_writes_and_reads_our_checkpoints(tmp_path, job):
    run_ranks(2, installed, job, tmp_path / "checkpoint", frameworks=True)
