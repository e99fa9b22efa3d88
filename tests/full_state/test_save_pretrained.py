"""Exports, by `save_full` and by `convert`, against what `save_pretrained` writes."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from dcp_ext import (
    Checkpointer,
    CheckpointExistsError,
    StateMismatchError,
    TrainState,
    load_full,
    open_checkpoint,
    save_full,
)
from tests.cli.support import cannot_run, run
from tests.full_state.test_transformers import SMALL, TOKENS, pretrained, tensors_in, tiny
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.support import bits, save, warns

pytestmark = pytest.mark.slow  # transformers takes seconds to import


def configs_in(path):
    def as_set(config):  # PEFT writes its sets in any order.
        return {k: set(v) if k == "target_modules" and v else v for k, v in config.items()}

    return {f.name: json.loads(f.read_text(), object_hook=as_set) for f in path.glob("*.json")}


def assert_same_files(ours, theirs):
    assert tensors_in(ours) == tensors_in(theirs)
    assert configs_in(ours) == configs_in(theirs)


def save_step(root, state, step=1, **options):
    with Checkpointer(root) as checkpoints:
        checkpoints.save(step, state, **options)


def export(source, destination, *options):
    return run("convert", source, destination, "--format=hf", *options)


def with_lora(how):
    from peft import LoraConfig, get_peft_model

    model, targets = tiny("llama", tie_word_embeddings=False), ["q_proj", "v_proj"]
    lora = LoraConfig(target_modules=targets, modules_to_save=["lm_head"], init_lora_weights=False)
    if how == "PeftModel":
        return get_peft_model(model, lora)
    model.add_adapter(lora)
    return model


def sharded_adapters(rank, folder):
    for how in ("PeftModel", "add_adapter"):
        model = fully_shard(with_lora(how), mesh=cpu_mesh(2))
        save_full(folder / how / "ranks", model, max_shard_size=100)
        save_step(folder / how / "run", {"net": TrainState(model, trainable_only=True)})


def test_adapters_are_exported_as_by_save_pretrained(tmp_path):
    from peft import PeftModel

    run_ranks(2, sharded_adapters, tmp_path, frameworks=True)
    for how in ("PeftModel", "add_adapter"):
        (model := with_lora(how)).save_pretrained(theirs := tmp_path / how / "theirs")
        export(tmp_path / how / "run", tmp_path / how / "offline")
        for ours in (tmp_path / how / "ranks", tmp_path / how / "offline"):
            assert_same_files(ours, theirs)
            opened = PeftModel.from_pretrained(tiny("llama", tie_word_embeddings=False), ours)
            assert torch.equal(opened(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("how", ["PeftModel", "add_adapter"])
def test_an_adapter_in_compiled_layers_is_exported_and_loaded(tmp_path, how):
    (model := with_lora(how)).save_pretrained(theirs := tmp_path / "theirs")
    [layers] = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    for at, layer in enumerate(layers):
        layers[at] = torch.compile(checkpoint_wrapper(layer), backend="eager")
    for weight in model.parameters():
        weight.data.zero_()
    assert load_full(theirs, model) == ([], [])
    save_full(tmp_path / "ours", model)
    assert_same_files(tmp_path / "ours", theirs)


def test_a_merged_adapter_is_not_loaded_over(tmp_path):
    (model := with_lora("PeftModel")).save_pretrained(tmp_path)
    model.merge_adapter()
    with pytest.raises(StateMismatchError, match="unmerge_adapter"):
        load_full(tmp_path, model)


def test_a_step_that_lacks_an_adapters_resized_embeddings_is_refused(tmp_path):
    from peft import LoraConfig, get_peft_model

    tiny("llama").save_pretrained(tmp_path / "base")
    (base := pretrained(tmp_path / "base")).resize_token_embeddings(60, mean_resizing=False)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
    save_step(tmp_path / "run", {"net": TrainState(model, trainable_only=True)})
    with warns("has been resized"):  # PEFT's
        result = run("convert", tmp_path / "run", tmp_path / "out", "--format=hf", code=2)
    assert "embed_tokens.weight" in result.stderr


def test_tensors_that_the_directorys_config_has_no_place_for_are_refused(tmp_path):
    (model := tiny("llama")).save_pretrained(base := tmp_path / "base")
    with pytest.raises(StateMismatchError, match="random weights"):
        save_full(tmp_path / "out", {"net": model}, assets_from=base)
    torch.save({"net": model.state_dict()}, tmp_path / "net.pt")
    command = "convert", tmp_path / "net.pt", base, "--format=hf", "--overwrite"
    assert "random weights" in cannot_run(*command)
    save_full(tmp_path / "out", model.state_dict(), assets_from=base)
    for folder in (base, tmp_path / "out"):
        assert torch.equal(pretrained(folder)(TOKENS).logits, model(TOKENS).logits)


def test_adapters_that_a_directory_cannot_hold_are_refused(tmp_path):
    from peft import LoraConfig, PromptTuningConfig, get_peft_model

    with pytest.raises(StateMismatchError, match="merge_and_unload"):
        save_full(tmp_path / "never", with_lora("PeftModel").get_base_model())
    (model := with_lora("PeftModel")).add_adapter("second", LoraConfig(target_modules=["k_proj"]))
    with pytest.raises(StateMismatchError, match="one adapter"):
        save_full(tmp_path / "never", model)
    prompts = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(StateMismatchError, match="PromptTuningConfig"):
        save_full(tmp_path / "never", get_peft_model(tiny("llama"), prompts))
    assert not os.listdir(tmp_path)
    save_full(tmp_path, tiny("llama"))
    with pytest.raises(CheckpointExistsError, match=r"config\.json"):
        save_full(tmp_path, with_lora("PeftModel"))


def test_a_diffusers_model_is_exported_as_by_save_pretrained(tmp_path):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, layers_per_block=1, **blocks)
    model.save_pretrained(tmp_path / "theirs")
    save_full(tmp_path / "ours", model)
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")
    save_full(tmp_path / "ours", model, max_shard_size=10_000, dtype=torch.float16)
    opened = UNet2DModel.from_pretrained(tmp_path / "ours", torch_dtype=torch.float16)
    assert bits(opened.state_dict()) == bits(model.half().state_dict())
    save_step(tmp_path / "run", {"net": TrainState(model)})
    command = "convert", tmp_path / "run", tmp_path / "never", "--format=hf", "--assets-from"
    assert "only save_full" in cannot_run(*command, tmp_path / "theirs")


def test_a_resumed_job_exports_the_stop_tokens_of_an_unbroken_one(tmp_path):
    (model := tiny("llama")).generation_config.eos_token_id = [2, 11]
    model.save_pretrained(tmp_path / "base")
    save_full(tmp_path / "assets", tiny("llama"), assets_from=tmp_path / "base")
    with Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(1, {"net": TrainState(model)})
        checkpoints.restore({"net": TrainState(resumed := tiny("llama"))})
    save_full(tmp_path / "resumed", resumed)
    export(tmp_path / "run", tmp_path / "offline")
    for name in ("assets", "resumed", "offline"):
        assert pretrained(tmp_path / name).generation_config.eos_token_id == [2, 11]


def test_a_cast_spares_what_from_pretrained_spares_under_any_name(tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    (model := T5ForConditionalGeneration(config)).save_pretrained(source := tmp_path / "source")
    theirs = T5ForConditionalGeneration.from_pretrained(source, dtype=torch.float16)
    theirs.save_pretrained(tmp_path / "theirs")
    expected = {key: each.dtype for key, each in theirs.state_dict().items()}
    assert {*expected.values()} == {torch.float16, torch.float32}
    save_full(tmp_path / "ranks", model, dtype=torch.float16)
    save_step(tmp_path / "run", {"net": TrainState(model)})
    export(tmp_path / "run", tmp_path / "of a run", "--dtype=float16")
    export(source, tmp_path / "of a directory", "--dtype=float16")
    for name in ("ranks", "of a run", "of a directory"):
        assert tensors_in(tmp_path / name) == tensors_in(tmp_path / "theirs")
    state = {"net": TrainState(nn.ModuleDict({"inner": model}))}
    save_full(tmp_path / "nested.pt", state, dtype=torch.float16)
    saved = open_checkpoint(tmp_path / "nested.pt")
    assert {key: saved.lazy(f"net.model.inner.{key}").dtype for key in expected} == expected


def test_counters_scales_and_a_quantizers_dtype_are_not_cast(tmp_path):
    (base := tmp_path / "base").mkdir()
    parts = {"text": {"model_type": "llama", "dtype": "float32"}, "quantizer": {"dtype": "int4"}}
    (base / "config.json").write_text(json.dumps({"dtype": "float32", **parts}))
    kept = {"step": torch.tensor(1001.0), "a.weight_scale_inv": torch.rand(1, 1)}
    kept["a.weight"] = torch.ones(2, 2).to(torch.float8_e4m3fn)
    cast = {"a.bias": torch.rand(2), "b.layer_scale": torch.rand(2)}
    save_full(tmp_path / "ranks", kept | cast, dtype=torch.bfloat16, assets_from=base)
    save(kept | cast, tmp_path / "checkpoint")
    export(tmp_path / "checkpoint", tmp_path / "offline", "--dtype=bfloat16", "--assets-from", base)
    parts["text"]["dtype"] = "bfloat16"
    for out in (tmp_path / "ranks", tmp_path / "offline"):
        assert tensors_in(out) == bits(kept | {k: v.bfloat16() for k, v in cast.items()})
        assert configs_in(out) == {"config.json": {"dtype": "bfloat16", **parts}}


def test_weights_that_only_the_user_has_tied_are_stored_under_each_key(tmp_path):
    first, second = (model := tiny("llama")).model.layers
    second.mlp.up_proj.weight = first.mlp.up_proj.weight
    save_full(tmp_path, model)
    assert torch.equal(pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_a_config_does_not_point_to_the_old_weights(tmp_path):
    (model := tiny("llama")).config.transformers_weights = "old.safetensors"
    save_full(tmp_path / "old.safetensors", tiny("llama", initializer_range=1.0))
    save_full(tmp_path, model)
    assert torch.equal(pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_a_tokenizer_that_the_user_has_saved_stays_and_another_models_goes(tmp_path):
    def write(folder, **files):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / f"{name}.json").write_text(text)

    def after_export(folder, base):
        save_full(tmp_path / folder, {"w": torch.ones(1)}, assets_from=tmp_path / base)
        return {file.stem: file.read_text() for file in (tmp_path / folder).glob("*.json")}

    write("a", tokenizer="a", added_tokens="a", processor_config="a")
    write("b", tokenizer="b")
    write("before", tokenizer="mine")
    for _ in range(2):
        assert after_export("before", "a") == {"tokenizer": "mine", "processor_config": "a"}
    assert after_export("after", "a")["tokenizer"] == "a"
    write("after", tokenizer="mine")
    assert after_export("after", "a")["tokenizer"] == "mine"
    assert after_export("after", "b") == {"tokenizer": "b", "processor_config": "a"}
    write("processor", preprocessor_config="mine")
    kept = after_export("processor", "a")
    assert kept == {"tokenizer": "a", "added_tokens": "a", "preprocessor_config": "mine"}
    save_full(tmp_path / "b", {"w": torch.ones(1)})
    with pytest.raises(CheckpointExistsError, match="tokenizer that differs"):
        after_export("b", "a")


REMOTE_CODE = """
from pathlib import Path
import torch
from transformers import PreTrainedConfig, PreTrainedModel

class OwnConfig(PreTrainedConfig):
    model_type = "own"

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        Path(config.witness).touch()
        self.layer = torch.nn.Linear(2, 2)
        self.post_init()
"""


def test_remote_code_is_exported_and_a_step_never_runs_it(tmp_path, monkeypatch):
    from transformers import AutoConfig, AutoModel, dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (base := tmp_path / "base").mkdir()
    (base / "own.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    config = {"model_type": "own", "auto_map": classes, "witness": str(tmp_path / "ran")}
    (base / "config.json").write_text(json.dumps(config))
    trust = {"trust_remote_code": True}
    model = AutoModel.from_config(AutoConfig.from_pretrained(base, **trust), **trust)
    save_full(tmp_path / "ranks", model)
    save_step(tmp_path / "run", {"net": TrainState(model)})
    (tmp_path / "ran").unlink()
    assert "own.py" in cannot_run("convert", tmp_path / "run", tmp_path / "never", "--format=hf")
    export(tmp_path / "run", tmp_path / "offline", "--assets-from", base)
    assert not (tmp_path / "ran").exists()
    for name in ("ranks", "offline"):
        opened = AutoModel.from_pretrained(tmp_path / name, **trust)
        assert bits(opened.state_dict()) == bits(model.state_dict())


def train(rank, root):
    model = fully_shard(tiny("mixtral", tie_word_embeddings=True), mesh=cpu_mesh(2))
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(root / "run", best_by="loss", max_deltas=2) as checkpoints:
        for step, loss in enumerate((3, 1, 2)):
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            checkpoints.save(step, {"net": TrainState(model, optimizer)}, info={"loss": loss})
            save_full(root / str(step), model)


def test_a_step_of_a_run_is_exported_without_ranks(tmp_path):
    run_ranks(2, train, tmp_path, frameworks=True)
    for options, step in (([], 2), (["--step=latest"], 2), (["--step=best"], 1), (["--step=0"], 0)):
        export(tmp_path / "run", tmp_path / "out", "--overwrite", *options)
        assert_same_files(tmp_path / "out", tmp_path / str(step))
    export(tmp_path / "run/checkpoint-1", tmp_path / "out", "--overwrite", "--dtype=bfloat16")
    expected = pretrained(tmp_path / "1").bfloat16()
    assert bits(pretrained(tmp_path / "out").state_dict()) == bits(expected.state_dict())
    for step, cause in (("7", "no sound step 7"), ("last", "latest, best or a number")):
        assert cause in cannot_run("convert", tmp_path / "run", tmp_path / "x", "--step", step)
    assert "is for a run" in cannot_run("convert", tmp_path / "1", tmp_path / "x", "--step=1")


def test_of_several_models_one_must_be_chosen(tmp_path):
    policy, critic = tiny("llama"), tiny("mixtral")
    save_step(tmp_path / "run", {"policy": TrainState(policy), "critic": TrainState(critic)})
    error = cannot_run("convert", tmp_path / "run", tmp_path / "out", "--format=hf")
    assert "'critic.model', 'policy.model'" in error
    export(tmp_path / "run", tmp_path / "out", "--include=critic")
    critic.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "out", tmp_path / "theirs")
    export(tmp_path / "run", tmp_path / "part", "--include=critic.model.lm_head")
    assert list(tensors_in(tmp_path / "part")) == ["critic.model.lm_head.weight"]


def test_a_step_without_a_config_takes_that_of_the_assets(tmp_path):
    from transformers import AutoConfig

    (model := tiny("mixtral")).save_pretrained(theirs := tmp_path / "theirs")
    own = {"net": {"trunk": model.model, "lm_head": model.lm_head}, "ema": torch.ones(1)}
    save_step(root := tmp_path / "run", own)
    command = "convert", root, tmp_path / "out", "--format=hf", "--assets-from"
    assert "--rename" in cannot_run(*command, theirs)
    run(*command, theirs, "--rename", "net.trunk=net.model")
    assert_same_files(tmp_path / "out", theirs)
    wider = AutoConfig.for_model("mixtral", architectures=["MixtralForCausalLM"], **SMALL)
    wider.save_pretrained(tmp_path / "wider")
    error = cannot_run(*command, tmp_path / "wider", "--rename=net.trunk=net.model", "--overwrite")
    assert "not this model's" in error


def test_a_step_that_lacks_its_frozen_weights_is_refused(tmp_path):
    (model := tiny("llama")).model.layers[0].requires_grad_(False)
    save_step(tmp_path / "run", {"net": TrainState(model, trainable_only=True)})
    error = cannot_run("convert", tmp_path / "run", tmp_path / "out", "--format=hf")
    assert "trainable_only" in error


def test_a_step_imports_nothing_that_its_configs_name(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit(9)")
    monkeypatch.syspath_prepend(tmp_path)
    config = (model := with_lora("PeftModel")).peft_config["default"]
    config.megatron_config, config.megatron_core = {"on": True}, "planted"
    vars(model.config)["attn_implementation"] = "nobody/kernel"
    save_step(tmp_path / "run", {"net": TrainState(model)})
    export(tmp_path / "run", tmp_path / "out")
    assert len(load_file(tmp_path / "out/adapter_model.safetensors")) == 9


def test_an_export_asks_for_no_kernel_that_a_config_names(tmp_path, monkeypatch):
    from transformers import PreTrainedModel

    vars((model := tiny("llama")).config)["attn_implementation"] = "nobody/kernel"
    save_step(tmp_path / "run", {"net": TrainState(model)})
    asked = set()

    def note(self, name, *_, **__):
        asked.add(name)
        return "eager"

    monkeypatch.setattr(PreTrainedModel, "_check_and_adjust_attn_implementation", note)
    export(tmp_path / "run", tmp_path / "out", "--dtype=bfloat16")
    assert asked == {"eager"}


def test_a_config_that_is_not_json_does_not_fail_a_save(tmp_path):
    (model := tiny("llama")).config.callback = object()
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"net": TrainState(model)})
        assert checkpoints.steps() == [1]
