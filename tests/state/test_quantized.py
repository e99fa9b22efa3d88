"""Models whose state dict is not their live state: each comes back, or its save is refused."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.utils import parametrizations

from dcp_ext import Checkpointer, StateMismatchError, TrainState, load_full, save_full
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.support import weights

WIDTH = 64
ROUTES = ["TrainState", "bare module", "save_full"]


def layer(name, **options):
    return getattr(pytest.importorskip("bitsandbytes").nn, name)(WIDTH, WIDTH, **options).to("cpu")


def four_bits():
    return layer("Linear4bit", quant_type="nf4")


def four_bits_without_nested_scales():
    return layer("Linear4bit", compress_statistics=False)


def four_bit_parametrization():
    linear = nn.Linear(WIDTH, WIDTH)
    pytest.importorskip("bitsandbytes.nn.parametrize").replace_parameter_4bit(linear, "weight")
    return linear


def eight_bits():
    return layer("Linear8bitLt", has_fp16_weights=False)


def eight_bits_of_float_weights():
    return layer("Linear8bitLt", has_fp16_weights=True).requires_grad_(False)


def dynamically_quantized():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        quantization = pytest.importorskip("torch.ao.quantization")
        return quantization.quantize_dynamic(nn.Sequential(nn.Linear(WIDTH, WIDTH)))


def normalised():
    return parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))


def spectrally_normalised():
    return nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))


def hooked(change, undo=None, key="weight"):
    def on_save(module, state, prefix, metadata):
        state[prefix + key] = change(state.pop(prefix + "weight"))

    def on_load(module, state, prefix, *_):
        state[prefix + "weight"] = undo(state.pop(prefix + key))

    linear = nn.Linear(WIDTH, WIDTH)
    linear.register_state_dict_post_hook(on_save)
    if undo:
        linear.register_load_state_dict_pre_hook(on_load)
    return linear


def copied():
    return hooked(torch.clone)


def doubled_and_halved():
    return hooked(lambda weight: 2 * weight, lambda weight: weight / 2, "doubled")


def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        return torch.jit.script(nn.Linear(WIDTH, WIDTH))


def quantized_by_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), copied())
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), lambda _, name: name == "0")
    return model


def transposed():
    return hooked(torch.t)


def copied_under_another_name():
    return hooked(torch.clone, key="kernel")


def partitioned():
    """As ZeRO-3 leaves a layer between its passes."""
    linear = nn.Linear(WIDTH, WIDTH)
    for number, parameter in enumerate(linear.parameters()):
        parameter.ds_id, parameter.ds_shape = number, parameter.shape
        parameter.data = torch.empty(0)
    return linear


def offloaded():
    return pytest.importorskip("accelerate").cpu_offload(nn.Linear(WIDTH, WIDTH), "cpu")


def build(make, seed):
    torch.manual_seed(seed)
    return nn.Sequential(make(), nn.Linear(WIDTH, 3)).eval()


def output(model):
    # With a gradient, bitsandbytes does not repack its weights for the CPU, which rounds them.
    return model(weights(4, WIDTH).mul(50).requires_grad_()).detach()


def save(route, model, root):
    if route == "save_full":
        save_full(root / "model.pt", model)
    else:
        with Checkpointer(root) as run:
            run.save(1, {"model": TrainState(model) if route == "TrainState" else model})


def restore(route, model, root):
    if route == "save_full":
        load_full(root / "model.pt", model)
    else:
        with Checkpointer(root) as run:
            run.restore({"model": TrainState(model) if route == "TrainState" else model})


RESTORED = [
    eight_bits,
    eight_bits_of_float_weights,
    dynamically_quantized,
    normalised,
    spectrally_normalised,
    copied,
    scripted,
    quantized_by_torchao,
    doubled_and_halved,
]
REFUSED = {
    four_bits: "'0.weight'.* 4 bits by bitsandbytes.*trainable_only",
    four_bits_without_nested_scales: "'0.weight'.* 4 bits by bitsandbytes",
    four_bit_parametrization: "'0.*weight.* (4 bits by bitsandbytes|state dict hook)",
    transposed: "'0.weight'.* state dict hook",
    copied_under_another_name: "'0.kernel'.* state dict hook",
    partitioned: "'0.weight'.* ZeRO-3",
    offloaded: "'0.weight'.*accelerate has offloaded",
}


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", RESTORED)
def test_a_model_of_other_weights_gets_the_saved_ones_outputs(tmp_path, make, route, has_run):
    saved, other = build(make, 0), build(make, 1)
    if has_run:
        assert not torch.equal(output(saved), output(other))
    save(route, saved, tmp_path)
    restore(route, other, tmp_path)
    assert torch.equal(output(other), output(saved))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", REFUSED)
def test_what_would_not_come_back_is_refused_when_saving(tmp_path, make, route):
    model = build(make, 0)
    model[0] = checkpoint_wrapper(model[0])
    with pytest.raises(StateMismatchError, match=REFUSED[make]):
        save(route, model, tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("make", [four_bits, eight_bits, dynamically_quantized, offloaded])
def test_a_head_on_a_frozen_base_comes_back(tmp_path, make):
    saved, other = build(make, 0), build(make, 0)
    for model in (saved, other):
        model[0].requires_grad_(False)
    nn.init.normal_(saved[1].weight)
    assert not torch.equal(output(saved), output(other))
    with Checkpointer(tmp_path) as run:
        run.save(1, {"model": TrainState(saved, trainable_only=True)})
        run.restore({"model": TrainState(other, trainable_only=True)})
    assert torch.equal(output(other), output(saved))


@pytest.mark.parametrize("route", ROUTES[:2])
def test_eight_bit_weights_are_not_cast_into_a_float_layer(tmp_path, route):
    save(route, build(eight_bits, 0), tmp_path)
    with pytest.raises(StateMismatchError, match=r"'0\.weight' was saved quantized"):
        restore(route, build(lambda: nn.Linear(WIDTH, WIDTH), 1), tmp_path)


@pytest.mark.parametrize("route", ROUTES)
def test_gathered_zero3_parameters_are_saved_but_not_loaded_into(tmp_path, route):
    gathered, plain = (build(lambda: nn.Linear(WIDTH, WIDTH), seed) for seed in (0, 1))
    for number, parameter in enumerate(gathered.parameters()):
        parameter.ds_id, parameter.ds_shape = number, parameter.shape
    save(route, gathered, tmp_path)
    restore(route, plain, tmp_path)
    assert torch.equal(output(plain), output(gathered))
    with pytest.raises(StateMismatchError, match="gathered copies"):
        restore(route, gathered, tmp_path)


def test_a_parameter_that_a_hook_only_renames_takes_a_state_dict_of_copies():
    saved, other = (build(lambda: hooked(lambda w: w, key="kernel"), seed) for seed in (0, 1))
    TrainState(other).load_state_dict({"model": TrainState(saved).state_dict()["model"]})
    assert torch.equal(output(other), output(saved))


class Scaled(nn.Linear):
    """It saves a plain attribute and a label, and has no code that loads them."""

    def __init__(self, scale, version):
        super().__init__(2, 2)
        self.scale, self.version = torch.tensor(scale), version

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({f"{prefix}scale": self.scale, f"{prefix}version": self.version})


@pytest.mark.parametrize("route", ["TrainState", "save_full"])
def test_an_added_attribute_comes_back_and_an_added_label_must_agree(tmp_path, route):
    save(route, Scaled(2.0, "v1"), tmp_path)
    restore(route, other := Scaled(3.0, "v1"), tmp_path)
    assert other.scale == 2
    with pytest.raises(StateMismatchError, match="'version' was saved as 'v1'"):
        restore(route, Scaled(3.0, "v2"), tmp_path)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", [four_bits, partitioned, offloaded, transposed])
def test_such_a_model_is_not_loaded_into(tmp_path, make, route):
    save(route, build(copied, 0), tmp_path)
    with pytest.raises(StateMismatchError, match=REFUSED[make]):
        restore(route, build(make, 1), tmp_path)


def four_bit_base():
    model = build(four_bits, 0)
    model.is_loaded_in_4bit = True  # as transformers marks it for PEFT
    return model


def qlora(seed):
    peft, base = pytest.importorskip("peft"), four_bit_base()
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["1"], init_lora_weights=False)
    return peft.get_peft_model(base, config).eval()


@pytest.mark.slow
def test_qlora_resumes_with_its_optimizer(tmp_path):
    def step(state):
        state.model(weights(4, WIDTH).requires_grad_()).square().sum().backward()
        state.optimizer.step()
        state.optimizer.zero_grad()

    saved, other = (
        TrainState(model, torch.optim.AdamW(model.parameters()), trainable_only=True)
        for model in (qlora(1), qlora(2))
    )
    step(saved)
    with Checkpointer(tmp_path) as run:
        run.save(1, {"train": saved})
        run.restore({"train": other})
    step(saved), step(other)
    assert torch.equal(output(other.model), output(saved.model))


@pytest.mark.slow
def test_qloras_adapter_is_exported_but_not_its_base(tmp_path):
    save_full(tmp_path, saved := qlora(1))
    opened = pytest.importorskip("peft").PeftModel.from_pretrained(four_bit_base(), tmp_path)
    assert torch.equal(output(opened), output(saved))
    with pytest.raises(StateMismatchError, match="4 bits"):
        save_full(tmp_path / "whole.safetensors", saved)


def test_a_file_without_the_four_bit_layers_loads_beside_them(tmp_path):
    saved, other = build(four_bits, 0), build(four_bits, 0)
    nn.init.normal_(saved[1].weight)
    save_full(tmp_path / "head.pt", saved[1].state_dict(prefix="1."))
    load_full(tmp_path / "head.pt", other, strict=False)
    assert torch.equal(output(other), output(saved))


class Holder:
    def __init__(self, model, prefix=""):
        self.model, self.prefix = model, prefix

    def state_dict(self):
        state = self.model.state_dict()
        return {"net": {key: value for key, value in state.items() if key.startswith(self.prefix)}}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["net"], strict=False)


@pytest.mark.parametrize("route", ROUTES[1:])
@pytest.mark.parametrize("make", [partitioned, four_bits])
def test_an_object_that_holds_such_a_model_is_refused_if_it_stores_them(tmp_path, make, route):
    saved, other = build(make, 0), build(make, 1)
    with pytest.raises(StateMismatchError, match=REFUSED[make]):
        save(route, Holder(saved), tmp_path)
    save(route, Holder(saved, "1."), tmp_path)
    restore(route, Holder(other, "1."), tmp_path)
    assert torch.equal(other[1].weight, saved[1].weight)


@pytest.mark.parametrize("route", ROUTES[1:])
def test_an_object_that_holds_eight_bit_layers_comes_back(tmp_path, route):
    saved, other = build(eight_bits, 0), build(eight_bits, 1)
    assert not torch.equal(output(other), output(saved))
    save(route, Holder(saved), tmp_path)
    restore(route, Holder(other), tmp_path)
    assert torch.equal(output(other), output(saved))


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_on_the_meta_device_is_not_saved(tmp_path, route):
    with pytest.raises((ValueError, StateMismatchError), match="meta device"):
        save(route, nn.Linear(2, 2, device="meta"), tmp_path)


def on_ranks(rank, root):
    for route in ROUTES:
        with pytest.raises(StateMismatchError, match="ZeRO-3"):
            save(route, build(partitioned if rank else copied, 0), root / route)
        saved, other, doubled = (
            fully_shard(build(make, seed), mesh=cpu_mesh(2))
            for seed, make in enumerate([copied, copied, lambda: hooked(lambda w: 2 * w)])
        )
        with pytest.raises(StateMismatchError, match="state dict hook"):
            save(route, doubled, root / route)
        save(route, saved, root / route)
        restore(route, other, root / route)
        assert torch.equal(output(other), output(saved))
        saved, other = (
            FullyShardedDataParallel(
                build(copied, seed), device_id=torch.device("cpu"), use_orig_params=True
            )
            for seed in (0, 1)
        )
        save(route, saved, root / f"{route} FSDP1")
        restore(route, other, root / f"{route} FSDP1")
        assert torch.equal(output(other), output(saved))


def test_all_ranks_raise_one_ranks_refusal_and_copies_of_shards_come_back(tmp_path):
    run_ranks(2, on_ranks, tmp_path)
