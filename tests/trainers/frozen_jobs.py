"""The jobs whose runs are in `tests/fixtures/trainers-v1.tar.xz`. Never change what they train.

Each was stopped by SIGTERM after step 3 of 6, in the middle of an epoch. Its best step is the
second, and its root was a `memory://` URL.
"""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import dcp_ext
from tests.trainers.hugging_face_jobs import AfterStep

ROWS = torch.arange(32.0).view(8, 4) / 32


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))

    def forward(self, rows, labels=None):
        return {"loss": (self.layers(rows) - 1).square().mean()}


def hugging_face(folder, root, after_step):
    """Returns the best weights. `after_step` gets each step's number and weights."""

    class Scored(Trainer):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_score"] = -abs(self.state.global_step - 2)
            return output

    torch.manual_seed(0)
    model, data = Regression(), [{"rows": row, "labels": 1} for row in ROWS]
    arguments = TrainingArguments(
        str(folder),
        max_steps=6,
        per_device_train_batch_size=2,
        learning_rate=0.1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        metric_for_best_model="score",
        load_best_model_at_end=True,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    watcher = AfterStep(lambda step: after_step(step, weights_of(model)))
    trainer = Scored(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[watcher])
    if root:
        dcp_ext.attach(trainer, root)
    trainer.train()
    return weights_of(model)


def lightning_job(folder, root, after_step):
    """As `hugging_face`."""

    class Module(Regression, lightning.LightningModule):
        def training_step(self, batch):
            return self(batch)

        def validation_step(self, _):
            self.log("score", -abs(self.global_step - 2.0))

        def on_train_batch_end(self, *_):
            after_step(self.global_step, weights_of(self))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    torch.manual_seed(0)
    model, loader = Module(), DataLoader(ROWS, 2, shuffle=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=6,
        val_check_interval=2,
        callbacks=[ModelCheckpoint(root or folder, monitor="score", mode="max")],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if root:
        dcp_ext.attach(trainer)
    trainer.fit(model, loader, DataLoader(ROWS))
    trainer.validate(model, DataLoader(ROWS), ckpt_path="best", verbose=False)
    return weights_of(model)


JOBS = {"hugging-face": hugging_face, "lightning": lightning_job}


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def weights_by_step(name, folder, root):
    """Of each step that the job trains, and of the best. Without `root`, it is not attached."""
    weights = {}
    weights["best"] = JOBS[name](folder, root, weights.__setitem__)
    return weights
