"""transformers' models in and out of model directories, against `from_pretrained`."""

import json
import os

import fsspec
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from dcp_ext import StateMismatchError, load_full, save_full
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.support import bits

pytestmark = pytest.mark.slow  # transformers takes seconds to import

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.arange(10, 26).view(1, -1)
SMALL = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 36, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4}
TINY = {
    "qwen3_moe": SMALL | {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "mixtral": SMALL | {"num_local_experts": 4},
    "llama": SMALL | {"tie_word_embeddings": True},
}


def tiny(kind, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **TINY.get(kind, SMALL) | options)
    return AutoModelForCausalLM.from_config(config).eval()


def pretrained(path):
    from transformers import AutoModelForCausalLM

    model, notes = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(notes.values())
    return model


def on_meta(path):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path)).eval()


def emptied(model):
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.fill_(7)
    return model


def tensors_in(path):
    return bits({k: v for file in path.glob("*.safetensors") for k, v in load_file(file).items()})


def fsdp2(model):
    mesh = cpu_mesh(dist.get_world_size())
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def tensor_parallel(model):
    mesh = cpu_mesh(dist.get_world_size())
    plan = {"model.embed_tokens": ColwiseParallel(output_layouts=Replicate())}
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")):
            plan[name] = ColwiseParallel()
        elif name.endswith(("o_proj", "down_proj")):
            plan[name] = RowwiseParallel()
        elif name.endswith("experts"):  # Each rank has a third of the gate and a third of the rest.
            for key, cut in (
                ("gate_up_proj", _StridedShard(1, split_factor=2)),
                ("down_proj", Shard(2)),
            ):
                spread = distribute_tensor(getattr(module, key), mesh, [cut], src_data_rank=None)
                setattr(module, key, nn.Parameter(spread))
    parallelize_module(model, mesh, plan, src_data_rank=None)


def compute_on_local_experts(model):
    for name, module in model.named_modules():
        if name.endswith("experts"):
            for key, parameter in list(module.named_parameters()):
                setattr(module, key, nn.Parameter(parameter.to_local()))
            module.register_forward_hook(lambda _, __, partial: dist.all_reduce(partial))


def in_and_out(rank, source, folder, assets):
    logits = {}
    for layout in (fsdp2, tensor_parallel):
        layout(model := on_meta(source))
        model.requires_grad_(False)  # The plan parts tied weights.
        load_full(source, emptied(model))
        assert any(isinstance(each, DTensor) for each in model.parameters())
        save_full(folder / layout.__name__, model, assets_from=assets, max_shard_size=10**8)
        if layout is tensor_parallel:
            compute_on_local_experts(model.float())
        with torch.no_grad():
            logits[layout.__name__] = model(TOKENS).logits.float().tolist()
    return logits


@pytest.fixture
def one_thread():
    """As ranks have. On some processors, a product's last bits depend on the threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", ["SmolLM2", "qwen3_moe", "mixtral"])
def test_a_model_goes_from_the_meta_device_into_shards_and_out_again(tmp_path, kind, one_thread):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    (real := tmp_path / "real").mkdir()
    for name in ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"):
        (real / name).symlink_to(hf_hub_download(REAL_MODEL, name))  # as the Hub's cache has them
    source = real
    if kind != "SmolLM2":
        tiny(kind).save_pretrained(source := tmp_path / "source", max_shard_size="40KB")
    logits = run_ranks(3, in_and_out, source, tmp_path, real, frameworks=True)[0]
    expected, in_float32 = (
        (model := pretrained(source))(TOKENS).logits,
        model.float()(TOKENS).logits,
    )
    assert torch.equal(torch.tensor(logits["fsdp2"]), expected.float())
    # Partial sums are added in another order.
    torch.testing.assert_close(
        torch.tensor(logits["tensor_parallel"]), in_float32, atol=1e-3, rtol=0
    )
    for layout in logits:
        assert tensors_in(tmp_path / layout) == tensors_in(source)
        assert torch.equal(pretrained(tmp_path / layout)(TOKENS).logits, expected)
        ours, theirs = (AutoTokenizer.from_pretrained(path) for path in (tmp_path / layout, real))
        assert ours("Hello, world") == theirs("Hello, world")


def wrapped(rank, source, folder):
    def parted():
        return emptied(on_meta(source))

    cpu = torch.device("cpu")
    wrappers = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=cpu),
        "compiled": torch.compile,
    }
    for name, wrap in wrappers.items():
        with pytest.raises(StateMismatchError, match=r"model\.tie_weights\(\) after to_empty"):
            load_full(source, (wrappers["ddp"] if name == "compiled" else wrap)(parted()))
        (model := parted()).tie_weights()
        load_full(source, model := wrap(model))
        save_full(folder / name, model)
        assert tensors_in(folder / name) == tensors_in(source), name
    stage = emptied(on_meta(source))
    stage.model.layers[1 - rank] = None
    setattr(*((stage.model, "embed_tokens") if rank else (stage, "lm_head")), None)
    load_full(source, stage)
    save_full(folder / "stages", stage)
    assert tensors_in(folder / "stages") == tensors_in(source)


def test_wrappers_and_pipeline_stages_get_the_same_files(tmp_path):
    tiny("mixtral", tie_word_embeddings=True).save_pretrained(tmp_path / "source")
    run_ranks(2, wrapped, tmp_path / "source", tmp_path, frameworks=True)


def test_a_file_keeps_the_models_own_keys_and_nothing_is_written_beside_it(tmp_path):
    save_full(tmp_path / "model.safetensors", model := tiny("mixtral"))
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert tensors_in(tmp_path) == bits(model.state_dict())
    other = tiny("mixtral")
    for parameter in other.parameters():
        nn.init.zeros_(parameter)
    load_full(tmp_path, other)
    assert bits(other.state_dict()) == bits(model.state_dict())


def test_a_cast_keeps_ties_and_is_in_the_config(tmp_path):
    save_full(tmp_path / "Qwen2.5-7B", model := tiny("llama"), dtype=torch.bfloat16)
    assert model.config.dtype != torch.bfloat16
    config = json.loads((tmp_path / "Qwen2.5-7B/config.json").read_text())
    assert (config["dtype"], config["architectures"]) == ("bfloat16", ["LlamaForCausalLM"])
    assert "lm_head.weight" not in tensors_in(tmp_path / "Qwen2.5-7B")
    assert (tmp_path / "Qwen2.5-7B/generation_config.json").exists()
    exported = pretrained(tmp_path / "Qwen2.5-7B")
    assert bits(exported.state_dict()) == bits(model.bfloat16().state_dict())


def test_weights_that_were_trained_apart_are_not_tied_again(tmp_path):
    model = tiny("llama")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().flip(0))
    save_full(tmp_path, model)
    assert bits(pretrained(tmp_path).state_dict()) == bits(model.state_dict())


def test_files_of_the_base_model_load_as_they_do_in_transformers(tmp_path):
    model = tiny("llama")
    model.model.save_pretrained(tmp_path)  # without the prefix "model."
    load_full(tmp_path, target := emptied(on_meta(tmp_path)))
    assert torch.equal(target(TOKENS).logits, model(TOKENS).logits)


def test_a_missing_expert_is_an_error_before_anything_is_loaded(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    del saved["model.layers.1.block_sparse_moe.experts.2.w2.weight"]
    save_file(saved, tmp_path / "model.safetensors")
    with pytest.raises(StateMismatchError, match=r"Size mismatch for 'model\.layers\.1\.mlp"):
        load_full(tmp_path, tiny("mixtral"), strict=False)


def with_rule(monkeypatch, sources, targets, *operations):
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightConverter

    real = conversion_mapping.get_checkpoint_conversion_mapping

    def mapping(kind):
        return [WeightConverter(sources, targets, [*operations])] if kind == "llama" else real(kind)

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", mapping)


@pytest.mark.parametrize("rule", ["fused", "transposed"])
def test_fused_and_transposed_projections_agree_with_transformers(tmp_path, monkeypatch, rule):
    from transformers.core_model_loading import Chunk, Transpose

    if rule == "fused":
        with_rule(
            monkeypatch, "mlp.both.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], Chunk(0)
        )
    else:  # It is square and keeps its name, so only the rule says that it differs.
        with_rule(monkeypatch, "o_proj.weight", "o_proj.weight", Transpose())
    (model := tiny("llama")).save_pretrained(tmp_path / "theirs")
    save_full(tmp_path / "ours", model)
    assert tensors_in(tmp_path / "ours") == tensors_in(tmp_path / "theirs")
    load_full(tmp_path / "theirs", target := emptied(on_meta(tmp_path / "theirs")))
    assert bits(target.state_dict()) == bits(model.state_dict())


def test_a_rule_that_boxes_cannot_express_is_refused_by_name(tmp_path, monkeypatch):
    from transformers.core_model_loading import Interleave

    with_rule(monkeypatch, "mlp.woven.weight", "mlp.up_proj.weight", Interleave(0))
    (model := tiny("llama")).save_pretrained(tmp_path / "theirs")
    for call, path in ((load_full, "theirs"), (save_full, "ours")):
        with pytest.raises(StateMismatchError, match="rule Interleave"):
            call(tmp_path / path, model)
    assert not (tmp_path / "ours").exists()
    save_full(tmp_path / "model.safetensors", model)
    load_full(tmp_path / "model.safetensors", model)


@pytest.mark.parametrize("kind", ["clip_vision_model", "siglip_vision_model"])
def test_buffers_that_are_initialised_together_with_submodules_are_computed(tmp_path, kind):
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(kind, image_size=28, patch_size=14, **SMALL)
    (model := AutoModel.from_config(config)).save_pretrained(tmp_path)
    with torch.device("meta"):
        target = AutoModel.from_config(config)
    load_full(tmp_path, emptied(target))
    assert bits(dict(target.named_buffers())) == bits(dict(model.named_buffers())) != {}
    assert bits(target.state_dict()) == bits(model.state_dict())


def test_the_generation_config_comes_along_unless_the_user_has_changed_it(tmp_path):
    (model := tiny("llama")).generation_config.eos_token_id = [2, 9]
    model.save_pretrained(source := tmp_path / "source")
    load_full(source, target := emptied(on_meta(source)))
    save_full(tmp_path / "export", target)
    assert pretrained(tmp_path / "export").generation_config.eos_token_id == [2, 9]
    target.generation_config.eos_token_id = 5
    load_full(source, target)
    assert target.generation_config.eos_token_id == 5


@pytest.mark.parametrize("prefix", ["", "memory://"])
def test_a_cast_that_fails_leaves_the_old_config(tmp_path, prefix):
    (model := tiny("llama")).model.norm.weight.data[0] = 1e6
    save_full(path := f"{prefix}{tmp_path}", model)
    with pytest.raises(ValueError, match="does not survive"):
        save_full(path, model, dtype=torch.float16)
    with fsspec.open(f"{path}/config.json") as config:
        assert json.load(config)["dtype"] == "float32"
