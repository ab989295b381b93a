"""The forks cast a text encoder's embeddings to fp32 when they first use it, which is after its LoRAs are merged."""

import pytest
import torch
from support.files import noise, write
from support.forks import checkpoint, start
from support.gpu import DEVICE, needs_gpu_in_inference_mode

CLIP, EMBEDDING = "cond_stage_model.", "position_embedding.weight"
STRENGTH = 0.3  # Its sums differ between fp16 and fp32.


def model(seed, dtype=torch.float16, **options):
    return checkpoint(seed, dtype=dtype, **options) | {CLIP + EMBEDDING: noise(77, 16, dtype=dtype, seed=seed)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write(folder / "a.safetensors", model(1))
    write(folder / "b.safetensors", model(2))
    write(folder / "wide.safetensors", model(3, width=1024))
    write(folder / "full.safetensors", model(4, dtype=torch.float32))
    return folder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    tensors = {key.removeprefix(CLIP): tensor for key, tensor in model(5).items() if key.startswith(CLIP)}
    return str(write(tmp_path_factory.mktemp("modules") / "t5.safetensors", tensors))


def embedding_of(host):
    return host.sd_models.model_data.sd_model.forge_objects.clip.patcher.model.get_parameter(EMBEDDING)


def images(kind, models, steps, *, warmload, device=None, **options):
    with start(kind, models, warmload=warmload, device=device) as host:
        host.set(key_of_encoders_lora=EMBEDDING, **options)
        return [host.switch(f"{name}.safetensors", lora) for name, lora in steps]


@pytest.mark.parametrize("kind", ["forge", "neo", "reforge"])
def test_they_are_overwritten_where_they_lie(kind, models):
    with start(kind, models) as host:
        host.switch("a.safetensors")
        before = embedding_of(host).detach()
        host.switch("b.safetensors", lora=1)
        assert embedding_of(host).data_ptr() == before.data_ptr()


@pytest.mark.parametrize("kind", ["forge", "neo", "reforge"])
def test_a_lora_for_them_and_a_file_in_fp32_give_the_image_of_a_fresh_start(kind, models):
    steps = [("a", None), ("b", STRENGTH), ("a", STRENGTH), ("full", None), ("b", None), ("wide", None)]
    steps += [("a", STRENGTH), ("wide", None), ("b", None)]
    assert images(kind, models, steps, warmload=True) == images(kind, models, steps, warmload=False)


@pytest.mark.parametrize("kind", ["forge", "neo"])
def test_so_does_a_lora_for_those_of_an_encoder_that_is_kept(kind, models, encoder):
    steps = [("a", None), ("b", STRENGTH), ("a", None), ("a", STRENGTH), ("b", 0.7), ("wide", STRENGTH), ("a", 0.7)]
    found = [images(kind, models, steps, warmload=each, forge_additional_modules=[encoder]) for each in (True, False)]
    assert found[0] == found[1]


@needs_gpu_in_inference_mode
@pytest.mark.parametrize("kind", ["forge", "neo"])
def test_and_on_a_gpu(kind, models, gpu):
    steps = [("a", None), ("b", STRENGTH), ("a", None), ("wide", None), ("a", STRENGTH)]
    assert images(kind, models, steps, warmload=True, device=DEVICE) == images(kind, models, steps, warmload=False)
