"""Drop-in planners and storage for `torch.distributed.checkpoint`.

The names in `__all__` are the public interface. Submodules are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dcp_ext.audit.records import LoadReport, SaveReport, StepReport
from dcp_ext.errors import (
    AccessDeniedError,
    BucketNotFoundError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    LocalityError,
    MissingExtraError,
    StateMismatchError,
    StorageError,
    UnfinishedCheckpointError,
    UnsupportedFormatError,
    UntrustedPickleError,
)
from dcp_ext.version import __version__

if TYPE_CHECKING:
    from dcp_ext.drop_in.install import install
    from dcp_ext.format.transform import extension_registry
    from dcp_ext.full_state.loading import load_full
    from dcp_ext.full_state.saving import save_full
    from dcp_ext.load.reader import CheckpointReader
    from dcp_ext.planning.load_planner import LocalityLoadPlanner
    from dcp_ext.planning.save_planner import LocalitySavePlanner
    from dcp_ext.run.checkpointer import Checkpointer
    from dcp_ext.save.writer import CheckpointWriter
    from dcp_ext.state.train_state import TrainState
    from dcp_ext.tools.contents import open_checkpoint
    from dcp_ext.tools.streaming import stream_weights
    from dcp_ext.trainers.attach import attach

__all__ = [
    "AccessDeniedError",
    "BucketNotFoundError",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointNotFoundError",
    "CheckpointReader",
    "CheckpointWarning",
    "CheckpointWriter",
    "Checkpointer",
    "CorruptCheckpointError",
    "LoadReport",
    "LocalityError",
    "LocalityLoadPlanner",
    "LocalitySavePlanner",
    "MissingExtraError",
    "SaveReport",
    "StateMismatchError",
    "StepReport",
    "StorageError",
    "TrainState",
    "UnfinishedCheckpointError",
    "UnsupportedFormatError",
    "UntrustedPickleError",
    "__version__",
    "attach",
    "extension_registry",
    "install",
    "load_full",
    "open_checkpoint",
    "save_full",
    "stream_weights",
]

# Imported on first use, so that tools which only read audit logs need not wait for torch.
_NEEDING_TORCH = {
    "CheckpointReader": "dcp_ext.load.reader",
    "CheckpointWriter": "dcp_ext.save.writer",
    "Checkpointer": "dcp_ext.run.checkpointer",
    "LocalityLoadPlanner": "dcp_ext.planning.load_planner",
    "LocalitySavePlanner": "dcp_ext.planning.save_planner",
    "TrainState": "dcp_ext.state.train_state",
    "attach": "dcp_ext.trainers.attach",
    "extension_registry": "dcp_ext.format.transform",
    "install": "dcp_ext.drop_in.install",
    "load_full": "dcp_ext.full_state.loading",
    "open_checkpoint": "dcp_ext.tools.contents",
    "save_full": "dcp_ext.full_state.saving",
    "stream_weights": "dcp_ext.tools.streaming",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _NEEDING_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_NEEDING_TORCH[name]), name)


def __dir__() -> list[str]:
    return __all__
