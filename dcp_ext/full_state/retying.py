"""Ties weights again that `to_empty` has parted."""

from collections.abc import Mapping

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from dcp_ext.compat.internals import layout_key
from dcp_ext.errors import StateMismatchError
from dcp_ext.state.parameters import flat_slices, plain_names

# They keep the parameters that the model had when they wrapped it.
_HOLDERS = (FSDPModule, FullyShardedDataParallel, nn.parallel.DistributedDataParallel)


class Retying:
    """Finds the `ties` that `model` has lost, and refuses those that it is too late to mend."""

    def __init__(self, model: nn.Module, ties: Mapping[str, str]) -> None:
        self._parted: list[tuple[nn.Module, str, nn.Module, str]] = []
        if not ties:
            return
        plain, modules = plain_names(model), dict(model.named_modules(remove_duplicate=False))
        held = tuple(f"{at}.".lstrip(".") for at, m in modules.items() if isinstance(m, _HOLDERS))
        flat = {name: each for each in flat_slices(model) for name in each.names}
        places = {
            plain(key := f"{path}.{name}".lstrip(".")): (module, name, key.startswith(held))
            for path, module in modules.items()
            for name in (*module._parameters, *module._buffers)
        }
        for key, kept in ties.items():
            if key in flat and kept in flat:
                if flat[key] is not flat[kept]:
                    _refuse_if_trained(key, kept, flat[key].handle, flat[kept].handle)
            elif key in places and kept in places:
                (module, name, is_held), (owner, own_name, is_kept_held) = places[key], places[kept]
                first, second = getattr(module, name), getattr(owner, own_name)
                if first is second:
                    continue
                if is_held or is_kept_held or _form(first) != _form(second):
                    _refuse_if_trained(key, kept, first, second)
                else:
                    self._parted.append((module, name, owner, own_name))

    def apply(self) -> None:
        for module, name, owner, own_name in self._parted:
            setattr(module, name, getattr(owner, own_name))


def _form(tensor: nn.Parameter) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, layout_key(tensor)


def _refuse_if_trained(key: str, kept: str, *tensors: nn.Parameter) -> None:
    """Frozen copies stay equal, so they are as good as tied."""
    if any(each.requires_grad for each in tensors):
        raise StateMismatchError(
            f"The config ties {key!r} to {kept!r}, but here they are separate, and training would "
            "move them apart. They cannot be tied now, because they are wrapped or differ in "
            "form. Call model.tie_weights() after to_empty() and tensor parallelism, and before "
            "DDP or FSDP, which must get both in one unit. To keep them separate, call "
            "requires_grad_(False) on both before the load."
        )
