"""A tiny model of each architecture of transformers, made by shrinking its default config."""

import re

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

MOST_ELEMENTS = 12_000_000

# Models with a head come first, since they have the ties.
_TASKS = [
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CTC",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
    "SEQUENCE_CLASSIFICATION",
]

_DEPTH = re.compile(r"layers?$|^depths?$|^num_blocks$")
# The first pattern that fits a number's name gives its largest value.
_SIZES = {
    r"(_id|_ids|_index|_idx|_token)$": 3,
    r"vocab|codebook_size|position|n_ctx|max_.*len|num_labels|buckets": 64,
    r"experts_per|top_?k|n_group|num_groups|shared_experts": 1,
    r"experts": 3,
    r"(key_value|kv)_heads": 2,
    r"heads?$": 4,
    r"head_dim|d_kv|d_head|head_size|kv_channels|rank$": 8,
    r"inter|ffn|d_ff|inner|mlp|feed_?forward": 48,
    r"hidden|dim|embd|embed|d_model|width|channels|features|(proj|output|input)\w*_size": 32,
}


def model_class(kind):
    """The architecture's most common class. None if transformers has no automatic one."""
    mappings = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    config_class = CONFIG_MAPPING[kind]
    for mapping in (*mappings, modeling_auto.MODEL_MAPPING):
        found = mapping.get(config_class, ())
        for each in found if isinstance(found, tuple | list) else [found]:
            if each.config_class is config_class:
                return each
    return None


def tiny_model(kind):
    """Has random values everywhere, so that no two tensors can be mistaken for each other."""
    cls = model_class(kind)
    torch.manual_seed(0)
    model = cls._from_config(_tiny_config(cls), dtype=torch.float32).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return model


def _tiny_config(cls):
    """Sizes depend on each other in unknown ways, so it tries gentler cuts until one builds."""
    for depth, scale in ((4, 1), (None, 1), (2, 4), (2, None)):
        try:
            config = _shrunk(cls.config_class(), depth, scale)
            config.validate()
            config = cls.config_class.from_dict(config.to_dict())
            with torch.device("meta"):
                model = cls._from_config(config)
            if sum(t.numel() for t in (*model.parameters(), *model.buffers())) <= MOST_ELEMENTS:
                return config
            failure = ValueError("it stays too large")
        except Exception as error:
            failure = error
    raise failure


def _shrunk(config, depth, scale):
    values = vars(config)
    depths = {v for k, v in values.items() if _DEPTH.search(k) and type(v) is int}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            _shrunk(value, depth, scale)
        elif isinstance(value, list | tuple) and len(value) in depths and _is_per_layer(name):
            values[name] = value[:depth]
        elif isinstance(value, list | tuple):
            values[name] = type(value)(_smaller(name, each, depth, scale) for each in value)
        else:
            values[name] = _smaller(name, value, depth, scale)
    return config


def _is_per_layer(name):
    return re.search(r"layer|block_type|pattern", name)


def _smaller(name, value, depth, scale):
    if type(value) is not int:
        return value
    if _DEPTH.search(name):
        return min(value, depth or value)
    most = next((most for pattern, most in _SIZES.items() if re.search(pattern, name)), value)
    if most < 8 and (scale or most == 3):
        return min(value, most)
    return min(value, most * scale) if scale else min(value, most) if most == 64 else value
