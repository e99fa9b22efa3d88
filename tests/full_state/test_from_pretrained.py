"""`load_full` into models that people fine-tune, against `from_pretrained`."""

import copy
import json
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

from dcp_ext import CheckpointNotFoundError, StateMismatchError, load_full, save_full
from tests.full_state.support import spoiled, tensors_of, ties_of
from tests.full_state.test_transformers import SMALL, TOKENS, on_meta, pretrained, tiny
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.support import bits, warns

pytestmark = pytest.mark.slow  # transformers takes seconds to import

BERT = {key: value for key, value in SMALL.items() if "key_value" not in key and key != "head_dim"}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def built(auto_class, path, **changes):
    from transformers import AutoConfig

    with torch.device("meta"):
        return auto_class.from_config(AutoConfig.from_pretrained(path, **changes))


def everything(model):
    """Its state, its other buffers, and which keys are one parameter."""
    tensors = tensors_of(model)
    whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in tensors.items()}
    return bits(whole), ties_of(model)


def change_weights(path, change):
    tensors = {key: each.clone() for key, each in load_file(path / "model.safetensors").items()}
    save_file(change(tensors), path / "model.safetensors", {"format": "pt"})


def change_config(path, **changes):
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | changes))


def sharded(model, *mesh_shape):
    mesh = cpu_mesh(*mesh_shape or [dist.get_world_size()])
    for module in model.modules():
        if type(module).__name__.endswith(("DecoderLayer", "BertLayer")):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("in_files", ["embedding", "head", "both", "another head"])
def test_weights_are_tied_as_the_files_allow(tmp_path, in_files):
    def change(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        if in_files == "head":
            del tensors["model.embed_tokens.weight"]
        head = embedding.flip(0) if in_files == "another head" else embedding.clone()
        return tensors if in_files == "embedding" else tensors | {"lm_head.weight": head}

    tiny("llama").save_pretrained(tmp_path)
    change_weights(tmp_path, change)
    model = spoiled(on_meta(tmp_path))
    assert load_full(tmp_path, model) == ([], [])
    expected = pretrained(tmp_path)
    assert everything(model) == everything(expected)
    assert model.all_tied_weights_keys == expected.all_tied_weights_keys


def own_head(rank, path):
    from transformers import AutoModelForSeq2SeqLM

    model = spoiled(sharded(built(AutoModelForSeq2SeqLM, path)))
    with pytest.raises(StateMismatchError, match=r"'lm_head\.weight'.* are one tensor here"):
        load_full(path, model)
    assert model.shared.weight.to_local().isnan().all()
    model = built(AutoModelForSeq2SeqLM, path)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    load_full(path, spoiled(sharded(model)))
    assert everything(model) == everything(AutoModelForSeq2SeqLM.from_pretrained(path))


def test_a_head_of_its_own_is_refused_until_it_is_parted_from_the_embedding(tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    T5ForConditionalGeneration(T5Config(**T5)).save_pretrained(tmp_path)
    change_weights(tmp_path, lambda tensors: tensors | {"lm_head.weight": torch.randn(50, 16)})
    run_ranks(2, own_head, tmp_path, frameworks=True)


def save_bert(path, auto_class="AutoModelForMaskedLM", **options):
    import transformers

    config = transformers.BertConfig(**BERT | options)
    getattr(transformers, auto_class).from_config(config).save_pretrained(path)


def new_head(rank, path):
    from transformers import AutoModelForSequenceClassification as Classifier

    torch.manual_seed(0)
    expected, notes = Classifier.from_pretrained(path, num_labels=5, output_loading_info=True)
    next_number = torch.rand(1)
    for mesh_shape, seed in (((2, 2), rank), ((4,), 0)):
        model = spoiled(sharded(built(Classifier, path, num_labels=5), *mesh_shape))
        with pytest.raises(StateMismatchError, match="pass strict=False"):
            load_full(path, model)
        torch.manual_seed(seed)
        missing, unexpected = load_full(path, model, strict=False)
        assert ({*missing}, {*unexpected}) == (notes["missing_keys"], notes["unexpected_keys"])
        assert (torch.rand(1) == next_number) == (seed == 0)
        assert everything(model) == everything(expected)
    model = spoiled(built(Classifier, path, num_labels=5))
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    torch.manual_seed(rank)
    load_full(path, model, strict=False)
    assert bits(dict(model.state_dict())) == bits(expected.state_dict())


def test_a_new_head_gets_rank_0s_initial_values_in_shards_and_on_replicas(tmp_path):
    save_bert(tmp_path)
    run_ranks(4, new_head, tmp_path, frameworks=True)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("AutoModelForSequenceClassification", {"num_labels": 7}),
        ("AutoModelForMaskedLM", {"vocab_size": 60}),
    ],
)
def test_weights_of_another_size_are_initialised_on_request(tmp_path, name, change):
    import transformers

    save_bert(tmp_path, name)
    auto_class = getattr(transformers, name)
    model = spoiled(built(auto_class, tmp_path, **change))
    with pytest.raises(StateMismatchError, match="ignore_mismatched_sizes=True"):
        load_full(tmp_path, model, strict=False)
    torch.manual_seed(0)
    missing, unexpected = load_full(tmp_path, model, ignore_mismatched_sizes=True)
    torch.manual_seed(0)
    expected, notes = auto_class.from_pretrained(
        tmp_path, ignore_mismatched_sizes=True, output_loading_info=True, **change
    )
    assert everything(model) == everything(expected)
    assert {*missing} >= {key for key, *_ in notes["mismatched_keys"]} != set()
    assert not unexpected


def test_a_lone_file_leaves_the_other_weights_as_they_are(tmp_path):
    expected = (model := tiny("mixtral")).state_dict() | {"lm_head.weight": torch.ones(50, 24)}
    expected = bits(expected)
    save_file({"lm_head.weight": torch.ones(50, 24)}, tmp_path / "head.safetensors")
    assert load_full(tmp_path / "head.safetensors", model, strict=False).missing_keys
    assert bits(model.state_dict()) == expected


def test_a_lone_file_of_other_weights_ties_nothing(tmp_path):
    (model := tiny("llama")).lm_head.weight = head = nn.Parameter(torch.ones(50, 24))
    save_file({"model.norm.weight": torch.ones(24)}, tmp_path / "norm.safetensors")
    load_full(tmp_path / "norm.safetensors", model, strict=False)
    assert model.lm_head.weight is head


def test_an_old_transformers_is_refused_by_its_version(tmp_path, monkeypatch):
    (model := tiny("llama")).save_pretrained(tmp_path)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.0.0")
    with pytest.raises(StateMismatchError, match=r"5\.1 or later, and this is 5\.0\.0"):
        load_full(tmp_path, model)


def test_a_weight_that_the_model_cannot_initialise_is_named(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    model.gain = nn.Parameter(torch.ones(2))
    with warns("'gain', which cannot be initialised"):
        assert load_full(tmp_path, model, strict=False) == (["gain"], [])
    assert model.gain.tolist() == [1, 1]


def save_fp8(path, kind, block=(4, 4), scale_dtype=torch.float32):
    def quantized(tensors):
        for key in [key for key in tensors if ".layers." in key and tensors[key].ndim == 2]:
            if not key.endswith("gate.weight"):
                grid = [-(-size // n) for size, n in zip(tensors[key].shape, block, strict=True)]
                tensors[key] = (tensors[key] * 3000).to(torch.float8_e4m3fn)
                scales = torch.rand(grid) / 3000
                if scale_dtype == torch.uint8:
                    scales = torch.randint(110, 120, grid)
                tensors[f"{key}_scale_inv"] = scales.to(scale_dtype)
        return tensors

    tiny(kind).bfloat16().save_pretrained(path)
    change_weights(path, quantized)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    change_config(path, quantization_config=settings)


def dequantized(rank, path):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    expected = AutoModelForCausalLM.from_pretrained(
        path, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    model = spoiled(sharded(on_meta(path)))
    # Rank 1 sees no files, so that they pass through rank 0 the second time.
    for own_path in (path, path / "absent" if rank else path):
        assert load_full(own_path, model) == ([], [])
        assert everything(model) == everything(expected)
    save_full(path / "export", model)
    assert everything(pretrained(path / "export")) == everything(expected)


@pytest.mark.parametrize(
    ("kind", "scale_dtype"), [("llama", torch.uint8), ("qwen3_moe", torch.float32)]
)
def test_fp8_is_dequantized_in_shards_that_cut_through_blocks(tmp_path, kind, scale_dtype):
    save_fp8(tmp_path, kind, scale_dtype=scale_dtype)
    run_ranks(2, dequantized, tmp_path, frameworks=True)


def test_a_last_fp8_block_may_be_short_and_codes_may_stay_codes(tmp_path):
    codes, scales = torch.randn(7, 5).to(torch.float8_e4m3fn), torch.rand(2, 2)
    save_file({"weight": codes, "weight_scale_inv": scales}, tmp_path / "model.safetensors")
    with pytest.raises(StateMismatchError, match="which elements each scale is for"):
        load_full(tmp_path, {"weight": torch.zeros(7, 5)})
    settings = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    load_full(tmp_path, state := {"weight": torch.zeros(7, 5)})
    assert torch.equal(state["weight"], codes.float() * scales.kron(torch.ones(4, 4))[:7, :5])
    load_full(tmp_path, state := {})
    assert bits(state) == bits({"weight": codes, "weight_scale_inv": scales})


def test_another_quantization_is_refused_by_name(tmp_path):
    save_fp8(tmp_path, "llama")
    model = spoiled(on_meta(tmp_path))
    change_config(tmp_path, quantization_config={"quant_method": "compressed-tensors"})
    for state in (model, model.state_dict()):
        with pytest.raises(StateMismatchError, match="quantized with compressed-tensors"):
            load_full(tmp_path, state, strict=False)


def test_a_quantized_model_refuses_files_of_floats(tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.quantizers import AutoHfQuantizer

    (model := tiny("llama")).save_pretrained(tmp_path)
    model.hf_quantizer = AutoHfQuantizer.from_config(FineGrainedFP8Config())
    with pytest.raises(StateMismatchError, match="The model is quantized with fp8"):
        load_full(tmp_path, model, strict=False)


def lora(base, **options):
    from peft import LoraConfig, get_peft_model

    options = {"target_modules": ["q_proj", "v_proj"], "r": 4} | options
    return get_peft_model(base, LoraConfig(**options))


def base_and_adapter(rank, base, adapter):
    from peft import PeftConfig, PeftModel, get_peft_model

    def config():
        (saved := PeftConfig.from_pretrained(adapter)).inference_mode = False
        return saved

    model = spoiled(sharded(get_peft_model(on_meta(base), config())))
    torch.manual_seed(rank)
    assert load_full(base, model) == ([], [])
    expected = pretrained(base)
    torch.manual_seed(0)
    assert everything(model) == everything(get_peft_model(expected, config()))
    assert load_full(adapter, model) == ([], [])
    assert everything(model) == everything(PeftModel.from_pretrained(pretrained(base), adapter))


def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_peft_model_takes_a_base_with_fresh_adapters_and_then_an_adapter(tmp_path, kind):
    tiny(kind).save_pretrained(tmp_path / "base")
    trained(lora(tiny(kind), modules_to_save=["norm"])).save_pretrained(tmp_path / "adapter")
    run_ranks(2, base_and_adapter, tmp_path / "base", tmp_path / "adapter", frameworks=True)


def test_a_new_head_under_peft_starts_as_its_original(tmp_path):
    from transformers import AutoModelForSequenceClassification as Classifier

    tiny("llama").save_pretrained(tmp_path)
    model = spoiled(lora(built(Classifier, tmp_path), task_type="SEQ_CLS"))
    torch.manual_seed(0)
    assert len(load_full(tmp_path, model, strict=False).missing_keys) == 2
    torch.manual_seed(0)
    expected = lora(Classifier.from_pretrained(tmp_path), task_type="SEQ_CLS")
    assert everything(model) == everything(expected)


def test_a_model_with_add_adapter_takes_both_directories(tmp_path):
    from peft import LoraConfig

    def adapted(model):
        model.add_adapter(LoraConfig(target_modules=["q_proj", "embed_tokens"]))
        return model

    (original := tiny("mixtral")).save_pretrained(tmp_path / "base")
    load_full(tmp_path / "base", model := spoiled(adapted(on_meta(tmp_path / "base"))))
    assert torch.equal(model(TOKENS).logits, original(TOKENS).logits)
    trained(adapted(original)).save_pretrained(tmp_path / "adapter")
    load_full(tmp_path / "adapter", model)
    assert everything(model) == everything(original)


def test_adapters_that_would_compute_something_else_are_refused(tmp_path):
    tiny("llama").save_pretrained(base := tmp_path / "base")
    lora(tiny("llama")).save_pretrained(adapter := tmp_path / "adapter")
    for path, model, message in (
        (adapter, tiny("llama"), "holds an adapter, and the model has none"),
        (adapter, lora(tiny("llama"), lora_alpha=3), "has lora_alpha=8, and the model's has 3"),
        (adapter, lora(tiny("llama"), target_modules=["q_proj"]), "which the model's lacks"),
        (adapter, lora(tiny("llama"), modules_to_save=["norm"]), "lacks .*norm"),
        (base, lora(tiny("llama"), use_dora=True), "cannot be initialised"),
        (base, lora(tiny("llama"), init_lora_weights="pissa"), "cannot be initialised"),
    ):
        with pytest.raises(StateMismatchError, match=message):
            load_full(path, model)


def test_an_old_adapter_whose_values_peft_would_change_is_refused(tmp_path):
    from peft import LoraConfig, get_peft_model

    attention = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2)})
    model = get_peft_model(attention, LoraConfig(target_modules=["attention"]))
    model.save_pretrained(tmp_path)
    assert load_full(tmp_path, model) == ([], [])
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_version": "0.19.1"}))
    with pytest.raises(StateMismatchError, match=r"before PEFT 0\.22"):
        load_full(tmp_path, model)


def test_a_file_of_a_peft_models_own_keys_keeps_its_adapters(tmp_path):
    save_full(tmp_path / "all.safetensors", saved := trained(lora(tiny("llama"))))
    assert load_full(tmp_path / "all.safetensors", model := lora(tiny("llama"))) == ([], [])
    assert everything(model) == everything(saved)


@pytest.mark.parametrize("options", [{}, {"safe_serialization": False}, {"max_shard_size": "20KB"}])
def test_a_diffusers_model_gets_its_weights_and_computes_its_buffers(tmp_path, options):
    from diffusers import DiTTransformer2DModel as Model

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 8}
    Model(**sizes, num_embeds_ada_norm=4).save_pretrained(tmp_path, **options)
    with torch.device("meta"):
        model = Model.from_config(Model.load_config(tmp_path))
    assert load_full(tmp_path, spoiled(model)) == ([], [])
    assert dict(model.named_buffers()).keys() - model.state_dict().keys()
    assert everything(model) == everything(Model.from_pretrained(tmp_path))


@pytest.mark.parametrize("count", [1, 3])
def test_a_directory_of_bin_files_goes_by_the_same_rules(tmp_path, count):
    tiny("mixtral").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    names = [f"pytorch_model-{n}.bin" for n in range(count)] if count > 1 else ["pytorch_model.bin"]
    index = {key: names[at % count] for at, key in enumerate(tensors)}
    for name in names:
        torch.save({k: v.clone() for k, v in tensors.items() if index[k] == name}, tmp_path / name)
    if count > 1:
        content = json.dumps({"metadata": {}, "weight_map": index})
        (tmp_path / "pytorch_model.bin.index.json").write_text(content)
    load_full(tmp_path, model := spoiled(on_meta(tmp_path)))
    assert everything(model) == everything(pretrained(tmp_path))
    torch.save({"net": tensors}, tmp_path / "other.bin")
    load_full(tmp_path / "other.bin", other := spoiled(copy.deepcopy(model)), rename={"net.": ""})
    assert bits(other.state_dict()) == bits(model.state_dict())


@pytest.mark.parametrize(
    ("size", "name"),
    [("1GB", "model.fp16.safetensors"), ("20KB", "model.safetensors.index.fp16.json")],
)
def test_a_variant_loads_by_its_own_path(tmp_path, size, name):
    from transformers import AutoModelForCausalLM

    tiny("mixtral").half().save_pretrained(tmp_path, variant="fp16", max_shard_size=size)
    with pytest.raises(CheckpointNotFoundError, match="pass its own path"):
        load_full(tmp_path, model := spoiled(on_meta(tmp_path)))
    load_full(tmp_path / name, model)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, variant="fp16")
    assert everything(model) == everything(expected)


def test_keys_that_from_pretrained_ignores_are_silent(tmp_path):
    from transformers import AutoModel

    save_bert(tmp_path, "AutoModel")
    positions = {"embeddings.position_ids": torch.zeros(1, 512, dtype=torch.int64)}
    change_weights(tmp_path, lambda tensors: tensors | positions)
    assert load_full(tmp_path, model := spoiled(built(AutoModel, tmp_path))) == ([], [])
    assert everything(model) == everything(AutoModel.from_pretrained(tmp_path))


def test_the_experts_of_an_ignored_layer_are_silent(tmp_path, monkeypatch):
    (model := tiny("mixtral")).save_pretrained(tmp_path)
    change_config(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_unexpected", [r"layers\.1\."])
    model = spoiled(on_meta(tmp_path))
    assert load_full(tmp_path, model) == ([], [])
    assert everything(model) == everything(pretrained(tmp_path))


def test_marians_positions_are_computed(tmp_path):
    from transformers import AutoModelForSeq2SeqLM, MarianConfig

    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "ffn_dim")
    }
    tokens = {"pad_token_id": 1, "decoder_start_token_id": 1}
    config = MarianConfig(vocab_size=50, d_model=16, **sizes, **tokens)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    model = spoiled(built(AutoModelForSeq2SeqLM, tmp_path))
    assert load_full(tmp_path, model) == ([], [])
    assert everything(model) == everything(AutoModelForSeq2SeqLM.from_pretrained(tmp_path))
