"""A sample of transformers' architectures. `tests.campaigns.architectures` tries all of them."""

import pytest

pytestmark = pytest.mark.slow  # transformers takes seconds to import

SAMPLE = ["t5", "mixtral", "whisper", "gemma3", "resnet", "wav2vec2", "blip-2", "data2vec-text"]
SAMPLE += ["sam2", "chinese_clip"]


@pytest.mark.parametrize("kind", SAMPLE)
def test_an_architecture_loads_and_exports_as_under_transformers(kind):
    from tests.campaigns.architectures import outcomes

    assert {(verdict, reason) for _, verdict, reason in outcomes(kind)} == {("equal", "")}
