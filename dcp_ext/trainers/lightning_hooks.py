"""What a user's Lightning hooks change outside all state dicts, so that a resume can redo it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from dcp_ext.trainers.methods import returning, wrapped

Settings: TypeAlias = dict[tuple[str, str], object]  # by the names of their owner and attribute

_PLAIN = bool, int, float, str
# The classes whose `on_train_epoch_start` does nothing, or only reports.
_IDLE = "Callback", "ModelHooks", "LearningRateMonitor", "RichProgressBar", "TQDMProgressBar"


def acts_at_epoch_start(trainer: Any) -> bool:
    """Whether the module or a callback has an `on_train_epoch_start` that may affect training."""
    hooks = (each.on_train_epoch_start for each in (trainer.lightning_module, *trainer.callbacks))
    return any(getattr(hook, "__qualname__", "").partition(".")[0] not in _IDLE for hook in hooks)


def requires_grad(module: Any) -> dict[str, bool]:
    return {name: each.requires_grad for name, each in module.named_parameters()}


def set_requires_grad(module: Any, flags: dict[str, bool]) -> None:
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(flags.get(name, parameter.requires_grad))


def settings_of(module: Any, loaders: Iterable[Any]) -> Settings:
    """Returns the plain attributes of the module's layers and of the loaders' datasets."""
    return {
        (owner, name): value
        for owner, each in _owners(module, loaders)
        for name, value in getattr(each, "__dict__", {}).items()
        if type(value) in _PLAIN
    }


def put_back(settings: Settings, module: Any, loaders: Iterable[Any]) -> None:
    owners = dict(_owners(module, loaders))
    for (owner, name), value in settings.items():
        if owner in owners:
            setattr(owners[owner], name, value)


@contextmanager
def repeating_hooks(trainer: Any) -> Iterator[None]:
    """Within it, hooks that have run before neither add parameter groups nor freeze anything."""
    module = trainer.lightning_module
    flags = requires_grad(module)
    with ExitStack() as stack:
        for each in (*trainer.optimizers, *trainer.strategy._lightning_optimizers):
            stack.enter_context(wrapped(each, add_param_group=returning()))
        yield
    set_requires_grad(module, flags)


def _owners(module: Any, loaders: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    yield from module.named_modules()
    for number, loader in enumerate(loaders):
        yield f"dataset {number}", getattr(loader, "dataset", None)
