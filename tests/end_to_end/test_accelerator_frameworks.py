"""Frameworks' own FSDP checkpoints under `install`, on two NCCL ranks, for `make test-gpu`.

Each of them refuses FSDP without a GPU. On the host these tests get round that check, and so
rehearse the same calls on gloo. `test_frameworks.py` tests the frameworks' parts as they are.
"""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from dcp_ext import install
from tests.drop_in.test_install import is_compressed
from tests.end_to_end.accelerator import (
    DEVICE,
    needs,
    run_job,
    small_llama,
    small_model,
    train,
    weights_of,
)
from tests.ranks import ranks_share_gpus

RANKS = 2
IS_HOST = DEVICE.type == "cpu"


def node_count():
    """Frameworks give each rank of a node its own GPU, so ranks that share one pose as nodes."""
    return RANKS if not IS_HOST and ranks_share_gpus(RANKS) else 1


def launched(rank, job, *args):
    """With the variables that torchrun sets, and with dcp_ext installed."""
    node, local_rank = divmod(rank, RANKS // node_count())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), GROUP_RANK=str(node))
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS // node_count()))
    with install(compression="zstd"):
        job(*args)


def let_accelerate_shard_on_the_host():
    from accelerate import DistributedType, PartialState

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.wait_for_everyone = lambda _: dist.barrier()


def accelerate_resumes(path, version):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        state_dict_type="SHARDED_STATE_DICT",
        use_orig_params=True if version == 1 else None,
    )
    if IS_HOST:
        let_accelerate_shard_on_the_host()
        plugin.state_dict_config.offload_to_cpu = False  # FSDP1 cannot offload from the host.
        plugin.optim_state_dict_config.offload_to_cpu = False
    accelerator, model = Accelerator(fsdp_plugin=plugin), small_model(0)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    train(model, optimizer, accelerator.backward)
    accelerator.save_state(path)
    assert is_compressed(path / "pytorch_model_fsdp_0")
    assert is_compressed(path / "optimizer_0")
    train(model, optimizer, accelerator.backward)
    unbroken = weights_of(model)
    accelerator.load_state(path)
    train(model, optimizer, accelerator.backward)
    assert weights_of(model) == unbroken


@needs("accelerate")
@pytest.mark.parametrize("version", [1, 2], ids=["fsdp1", "fsdp2"])
def test_accelerate_resumes_from_save_state(tmp_path, version):
    run_job(RANKS, launched, accelerate_resumes, tmp_path, version, frameworks=True)


def fabric_resumes(path):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.fabric.strategies import FSDPStrategy

    class HostStrategy(FSDPStrategy):
        """Fabric lets a subclass run without a GPU."""

        def setup_module(self, module):
            wrapped = FullyShardedDataParallel(module, device_id=DEVICE, use_orig_params=True)
            return super().setup_module(wrapped)

    strategy = (HostStrategy if IS_HOST else FSDPStrategy)(
        state_dict_type="sharded", cluster_environment=TorchElasticEnvironment()
    )
    nodes = node_count()
    fabric = Fabric(
        accelerator=DEVICE.type, devices=RANKS // nodes, num_nodes=nodes, strategy=strategy
    )
    fabric.launch()
    model = fabric.setup_module(small_model(0))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))

    def step():
        torch.manual_seed(1)  # Fabric saves no generators.
        train(model, optimizer, fabric.backward)
        return weights_of(model)

    step()
    fabric.save(path, {"model": model, "optimizer": optimizer})
    assert is_compressed(path)
    unbroken = step()
    fabric.load(path, {"model": model, "optimizer": optimizer})
    assert step() == unbroken


@needs("lightning")
def test_lightning_fabric_resumes_under_fsdp(tmp_path):
    run_job(RANKS, launched, fabric_resumes, tmp_path / "checkpoint", frameworks=True)


def trainer_resumes(root):
    from transformers import Trainer, TrainingArguments

    if IS_HOST:
        let_accelerate_shard_on_the_host()
    texts = [torch.arange(16) + start for start in range(64)]

    def fit(seed, checkpoint=None):
        arguments = TrainingArguments(
            str(root / str(seed)),
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            fsdp="full_shard auto_wrap",
            fsdp_config={"version": 2, "fsdp_version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
            report_to="none",
            disable_tqdm=True,
        )
        dataset = [{"input_ids": text, "labels": text} for text in texts]
        trainer = Trainer(small_llama(seed), arguments, train_dataset=dataset)
        trainer.train(resume_from_checkpoint=checkpoint)
        return weights_of(trainer.model)

    unbroken, halfway = fit(0), root / "0/checkpoint-2"
    assert is_compressed(halfway / "pytorch_model_fsdp_0")
    assert fit(1, str(halfway)) == unbroken


@needs("accelerate", "transformers")
def test_hugging_faces_trainer_resumes_under_fsdp2(tmp_path):
    run_job(RANKS, launched, trainer_resumes, tmp_path, frameworks=True)
