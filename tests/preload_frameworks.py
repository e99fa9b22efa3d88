"""What the second fork server imports as well. Most tests need not wait for these."""

import os

from tests.preload import preload

# They read these when they are imported. A test downloads what its ranks need.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

preload(
    "bitsandbytes",
    "lightning",
    "peft",
    "pytorch_optimizer",
    "schedulefree",
    "torchao.optim",
    "torchdata.stateful_dataloader",
    "torchdata.stateful_dataloader",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "trl.trainer.sft_trainer",
    "trl.trainer.sft_trainer",
)
