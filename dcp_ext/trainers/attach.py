"""The one call that moves a framework's trainer over to a `Checkpointer`."""

from typing import Any

from typing_extensions import Unpack

from dcp_ext.errors import CheckpointError
from dcp_ext.fs.locations import PathLike
from dcp_ext.run.checkpointer import Checkpointer
from dcp_ext.trainers import hugging_face, lightning
from dcp_ext.trainers.trainer_run import RunOptions

_ADAPTERS = {
    "transformers.trainer": hugging_face,
    "lightning.pytorch.trainer.trainer": lightning,
    "pytorch_lightning.trainer.trainer": lightning,
}


def attach(
    trainer: Any, root: PathLike | None = None, **options: Unpack[RunOptions]
) -> Checkpointer:
    """Makes a Hugging Face or Lightning `Trainer` save and resume through a `Checkpointer`.

    Call it on every rank, before `train` or `fit`. Training then resumes from the run's newest
    step, and saves in the background. On SIGTERM it saves, and exits with status 143.

    Args:
        root: The run's directory or URL. By default, the trainer's own directory.
        options: Those of `Checkpointer`. They win over the trainer's settings.

    Returns:
        The `Checkpointer`. It is open only during training, so you need not close it.
    """
    for kind in type(trainer).__mro__:
        if kind.__name__ == "Trainer" and kind.__module__ in _ADAPTERS:
            break
    else:
        raise TypeError(
            "attach takes a Trainer of transformers or Lightning, or of a subclass, not "
            f"{type(trainer).__name__}. In a loop of your own, use Checkpointer."
        )
    if hasattr(trainer, "_dcp_ext_run"):
        raise CheckpointError("This trainer is attached already.")
    run = trainer._dcp_ext_run = _ADAPTERS[kind.__module__].attach(trainer, root, options)  # noqa: SLF001
    checkpoints: Checkpointer = run.checkpoints
    return checkpoints
