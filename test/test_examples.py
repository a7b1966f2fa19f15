"""The examples, as a user starts them."""

import pytest

from harness.features import FEATURES
from harness.processes import TORCHRUN, run

pytestmark = [pytest.mark.standalone, pytest.mark.slowest]


def test_demo():
    output = run("examples/demo.py").stdout
    assert "`_is_root` should not have been set yet" in output or FEATURES["first_patch"]
    assert output.endswith("reloaded pretrained_model: the weights equal the saved ones\n")


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("name", "ending"),
    [("manual_wrap", "the ranks agree"), ("save_submodule", "unsharded model's")],
)
def test_fabric(name, ending):
    assert ending in run(*TORCHRUN, f"examples/fabric_{name}.py").stdout


@pytest.mark.libraries
def test_lora_on_a_tiny_local_model(tmp_path):
    import tokenizers
    import transformers
    from safetensors.torch import load_file

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"?": 0, "A": 1, "model": 2}, unk_token="?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?").save_pretrained(
        tmp_path
    )
    config = transformers.GPT2Config(
        vocab_size=3, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    options = ["--model", tmp_path, "--steps", 2, "--output", tmp_path / "adapter"]
    assert "step 2:" in run(*TORCHRUN, "examples/lora_generate.py", *options).stdout
    trained = [
        value
        for key, value in load_file(tmp_path / "adapter/adapter_model.safetensors").items()
        if "lora_B" in key
    ]
    assert [tuple(value.shape) for value in trained] == [(24, 8)] * 2 and all(
        value.any() for value in trained
    )
