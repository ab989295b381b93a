"""Real files from the Hugging Face hub, 2 GB in all: `python -m pytest -m hub`."""

import pytest
import safetensors.torch
import torch
from support.files import differences

from warmload import load_file, load_into

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    ("name", "task"),
    [("openai-community/gpt2", "AutoModelForCausalLM"), ("google/flan-t5-base", "AutoModelForSeq2SeqLM")],
)
def test_a_public_model_loads_bit_for_bit_and_fills_its_model_from_meta(name, task):
    transformers = pytest.importorskip("transformers")
    from accelerate import init_empty_weights
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(name, "model.safetensors")
    assert differences(load_file(path), safetensors.torch.load_file(path)) == []

    auto_model = getattr(transformers, task)
    with init_empty_weights():
        model = auto_model.from_config(transformers.AutoConfig.from_pretrained(name))
    assert load_into(model, path).missing == ()
    reference = auto_model.from_pretrained(name)
    assert differences(model, reference.state_dict()) == []
    tokens = torch.tensor([[10, 200, 3000]])
    assert torch.allclose(
        model.eval()(tokens, labels=tokens).logits, reference(tokens, labels=tokens).logits, atol=1e-4
    )


def test_a_public_model_loads_by_its_hub_name(tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_hub_download

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "ours"))
    reference = hf_hub_download("google-t5/t5-small", "model.safetensors", cache_dir=tmp_path / "theirs")
    for name in ("hf://google-t5/t5-small/model.safetensors", "hf://google-t5/t5-small"):
        assert differences(load_file(name), safetensors.torch.load_file(reference)) == []
