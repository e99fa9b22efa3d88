"""Helpers for comparing a loaded model with the one that `from_pretrained` gives."""

import torch

GARBAGE = 77  # stands for what `to_empty` leaves in memory


def spoiled(model, float_garbage=torch.nan):
    """As after `to_empty`, with memory that no test can mistake for values."""
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().fill_(float_garbage if tensor.is_floating_point() else GARBAGE)
    return model


def tensors_of(model):
    """Its state, and its other buffers."""
    return dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()


def ties_of(model):
    """For each parameter's key, the first key of that parameter."""
    first = {}
    named = model.named_parameters(remove_duplicate=False)
    return {key: first.setdefault(id(each), key) for key, each in named}
