import pytest
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from tests.support import bits, loaded, save, stored_size


@pytest.mark.parametrize(
    ("model", "largest_ratio"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", 0.675), ("distilbert/distilgpt2", 0.842)],
)
def test_pretrained_weights_shrink_and_come_back(tmp_path, model, largest_ratio):
    tensors = load_file(hf_hub_download(model, "model.safetensors"))
    # GPT-2's file also holds causal masks, which would flatter the ratio.
    state = {key: value for key, value in tensors.items() if not key.endswith(".attn.bias")}
    save(state, tmp_path, compression="zstd")
    ratio = stored_size(tmp_path) / sum(tensor.nbytes for tensor in state.values())
    print(f"{model}: {ratio:.4f}")
    assert ratio <= largest_ratio
    assert loaded(state, tmp_path) == bits(state)
