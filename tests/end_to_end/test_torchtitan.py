"""torchtitan's `CheckpointManager`, unmodified, with its own optimizers and schedulers."""

import sys
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.checkpoint import HuggingFaceStorageReader
from torch.distributed.device_mesh import init_device_mesh

from dcp_ext import CorruptCheckpointError, install
from tests.drop_in.test_install import is_compressed
from tests.end_to_end.test_frameworks import BATCH, damage, shard
from tests.ranks import run_ranks
from tests.support import bits, fails_with
from tests.training import Loader, plain_model, whole

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="torchtitan needs Python 3.11")


class Job:
    def __init__(self, root, seed, **options):
        from torchtitan.components import optim
        from torchtitan.components.checkpointer import CheckpointManager

        self.model = shard(plain_model(seed), init_device_mesh("cpu", (dist.get_world_size(),)))
        adam = optim.AdamW.Config(pattern=".*")
        self.optimizers = optim.OptimizersContainer(
            optim.OptimizersContainer.Config(optimizers=[adam]), model_parts=[self.model]
        )
        self.schedulers = optim.LRSchedulersContainer.Config(warmup_steps=8).build(
            optimizers=self.optimizers, training_steps=10
        )
        self.loader = Loader(seed)
        same_names = SimpleNamespace(
            to_hf=lambda state, **_: state,
            from_hf=lambda state, **_: state,
            fqn_to_index_mapping=dict.fromkeys(self.model.state_dict(), 1),
            get_hf_storage_reader=lambda path, _: HuggingFaceStorageReader(path),
        )
        self.manager = CheckpointManager(
            CheckpointManager.Config(folder=root.name, interval=1, **options),
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=None,
            extra_states={"dataloader": self.loader},
            sd_adapter=same_names,
            base_folder=str(root.parent),
        )

    def train(self, *steps, save=True):
        for step in steps:
            self.loader.position += 1
            self.model(BATCH + self.loader.position).square().mean().backward()
            self.optimizers.step()
            self.optimizers.zero_grad()
            self.schedulers.step()
            if save:
                self.manager.save(step)
        self.manager.maybe_wait_for_saving()
        self.manager.close()
        dist.barrier()
        return bits(whole(self.model.state_dict()))


def resume_twice(rank, root, async_mode):
    unbroken = Job(root, 0).train(*range(1, 7), save=False)
    Job(root, 0).train(1, 2)  # by stock
    with install(compression="zstd"):
        for seed, steps in ((1, (3, 4)), (2, (5, 6))):
            job = Job(root, seed, async_mode=async_mode, keep_latest_k=2)
            assert job.manager.load()
            resumed = job.train(*steps)
        assert resumed == unbroken
        assert is_compressed(root / "step-6")
        assert not (root / "step-3").exists()
        damage(rank, root / "step-6")
        with fails_with(CorruptCheckpointError):
            Job(root, 3).manager.load()


@pytest.mark.parametrize("async_mode", ["disabled", "async"])
def test_a_run_of_stocks_goes_on_bit_for_bit(tmp_path, async_mode):
    run_ranks(2, resume_twice, tmp_path / "run", async_mode)


def export_and_import(rank, root):
    with install():
        job = Job(root / "run", 0, last_save_in_hf=True, last_save_model_only=True)
        job.manager.save(1, last_step=True)
        expected, exported = job.train(), root / "run/step-1"
        assert bits(whole(load_file(*exported.glob("*.safetensors")))) == expected
        job = Job(root / "next", 1, initial_load_path=str(exported), initial_load_in_hf=True)
        assert job.manager.load()
        assert job.train() == expected


def test_hugging_face_files_still_go_out_and_in(tmp_path):
    run_ranks(2, export_and_import, tmp_path)
