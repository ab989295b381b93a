"""A switch in a fork leaves what a fresh start would have, whatever was done to the previous model."""

from types import SimpleNamespace

import pytest
import torch
from support.files import noise, write
from support.forks import checkpoint, part, start
from torch import nn

from warmload import CheckpointError
from warmload.hosts.forks.design import describe_config
from warmload.hosts.webui.structure import Structure
from warmload.loader.load import Load

A, B, SAFE, ALSO_SAFE, UNSAFE = (f"{name}.safetensors" for name in ("a", "b", "safe", "also-safe", "unsafe"))

each_fork = pytest.mark.parametrize("kind", ["forge", "neo", "reforge"])
each_forge = pytest.mark.parametrize("kind", ["forge", "neo"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write(folder / A, checkpoint(1))
    write(folder / B, checkpoint(2))
    for name, value in ((SAFE, 1.0), (ALSO_SAFE, 2.0), (UNSAFE, -1.0)):
        write(folder / name, checkpoint(3) | {"tested": torch.tensor([value])})
    return folder


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    parts = {"t5": part(12, "cond_stage_model."), "vae": part(13, "first_stage_model.")}
    return {"forge_additional_modules": [str(write(folder / f"{n}.safetensors", part)) for n, part in parts.items()]}


def fresh_image(kind, models, name, **options):
    with start(kind, models, warmload=False) as host:
        return host.switch(name, **options)


def unet_of(host):
    return host.model.forge_objects_original.unet.model.diffusion_model


def replace_layer(host):
    unet_of(host).to_k = layer = host.layers.Layer()
    layer.adopt(noise(500, 768), torch.float16)


def quantise(host):
    unet_of(host).to_k.adopt(unet_of(host).to_k.weight, torch.float8_e4m3fn)


class Packed(nn.Parameter):
    def __tensor_flatten__(self):
        return [], None


ALTERATIONS = {
    "a patch widens a weight": lambda host: host.draw(lora=host.layers.WIDENING),
    "a weight is transposed": lambda host: unet_of(host).to_k.adopt(noise(768, 500), torch.float16),
    "a layer is replaced": replace_layer,
    "a layer changes its type": lambda host: setattr(unet_of(host).to_k, "__class__", nn.Linear),
    "a layer without weights is added": lambda host: unet_of(host).add_module("dropout", nn.Dropout()),
    "a weight is removed": lambda host: delattr(unet_of(host).to_k, "weight"),
    "a layer is quantised": quantise,
    "a weight is packed": lambda host: setattr(unet_of(host).to_k, "weight", Packed(noise(500, 768), False)),
}


@each_fork
@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_a_model_whose_layers_have_changed_is_built_anew(kind, models, alteration):
    expected = fresh_image(kind, models, B)
    with start(kind, models) as host:
        host.switch(A)
        ALTERATIONS[alteration](host)
        assert host.builds_to(B)
        assert "has changed the previous one" in " ".join(host.last_load.notes)
        assert host.draw() == expected
        assert not host.builds_to(A)


USES = {
    "a LoRA": lambda host: host.draw(lora=1),
    "a widening patch that has been removed": lambda host: [host.draw(lora=host.layers.WIDENING), host.draw()],
    "a VAE in fp32": lambda host: host.model.first_stage_model.float(),
    "a VAE in bf16": lambda host: host.model.first_stage_model.bfloat16(),
}


@each_fork
@pytest.mark.parametrize("use", USES)
def test_ordinary_use_keeps_the_overwrite(kind, models, use):
    expected = fresh_image(kind, models, B)
    with start(kind, models) as host:
        host.switch(A)
        with torch.inference_mode():
            USES[use](host)
        assert not host.builds_to(B)
        assert host.draw() == expected


@each_forge
def test_a_module_that_stays_chosen_is_written_again_only_if_it_was_cast(kind, models, chosen):
    expected = fresh_image(kind, models, B, **chosen)
    with start(kind, models) as host:
        host.switch(A, **chosen)
        with torch.inference_mode():
            host.model.first_stage_model.bfloat16().half().bfloat16()
        assert not host.builds_to(B)
        assert host.draw() == expected
        assert host.last_load.bytes_loaded == (500 * 768 + 64 * 64 * 9) * 2  # Not the text encoder.


@each_fork
def test_a_cast_of_what_no_file_holds_gets_a_new_model(kind, models, monkeypatch):
    def build(*arguments):
        module = usual(*arguments)
        module.register_buffer("frequencies", torch.rand(8), persistent=False)
        return module

    with start(kind, models) as host:
        usual = host.layers.build
        monkeypatch.setattr(host.layers, "build", build)
        host.switch(A)
        assert not host.builds_to(B)
        unet_of(host).frequencies = unet_of(host).frequencies.half()
        assert host.builds_to(A)


def test_a_lora_that_forge_merged_half_way_leaves_a_module_that_stays_chosen(models, chosen):
    expected = fresh_image("forge", models, B, **chosen)
    with start("forge", models) as host:
        host.switch(A, **chosen)
        patcher = host.model.forge_objects_original.clip.patcher
        patcher.lora_loader.backup["q.weight"] = host.layers.merge(patcher.model, "q.weight", 1)
        assert not host.builds_to(B)
        assert host.draw() == expected


@each_fork
def test_an_unknown_field_of_the_config_counts(kind, models):
    with start(kind, models) as host:
        host.switch(SAFE)
        assert not host.builds_to(ALSO_SAFE)
        assert host.builds_to(UNSAFE)
        assert "allows_fp16 differs" in " ".join(host.last_load.notes)
        assert host.builds_to(A)  # Its config has no such field.
        assert host.builds_to(UNSAFE)


@each_forge
def test_a_failed_read_that_the_host_swallows_decides_nothing(kind, models, monkeypatch):
    def peek(load, names):
        if "tested" in names:
            raise CheckpointError("The drive is gone.")
        return usual(load, names)

    with start(kind, models) as host:
        host.switch(A)
        usual = Load.peek
        monkeypatch.setattr(Load, "peek", peek)
        with pytest.raises(CheckpointError, match="drive is gone"):
            host.switch(SAFE)


def config(**fields):
    return SimpleNamespace(**{"unet_config": {}, "latent_format": None, "sampling_settings": {}} | fields)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: config(dtypes=[torch.bfloat16, torch.float16][:n]),
        lambda n: config(latent_format=SimpleNamespace(mean=torch.full((2, 2), n))),
        lambda n: config(latent_format=SimpleNamespace(reshape=lambda latent: latent * n)),
        lambda n: config(options={"nested": {n}}),
        lambda n: config(**{f"field{n}": None}),
    ],
)
def test_configs_compare_by_value(make):
    assert describe_config(make(1), None) == describe_config(make(1), None) != describe_config(make(2), None)


def test_a_field_that_cannot_be_compared_is_a_difference():
    looped = config()
    looped.itself = looped
    assert describe_config(looped, None) != describe_config(looped, None)
    assert describe_config(config(opaque=object()), None) != describe_config(config(opaque=object()), None)


def test_a1111s_hijack_and_token_merging_alter_nothing():
    model = nn.ModuleDict({"block": nn.Sequential(nn.Linear(2, 2), nn.SiLU()), "encoder": nn.Embedding(2, 2)})
    structure = Structure(model)
    model.encoder = type("Hijack", (nn.Sequential,), {"__module__": "modules.sd_hijack"})(model.encoder)
    model.wrapped = nn.Module()
    model.block.__class__ = type("ToMeBlock", (nn.Sequential,), {"__module__": "tomesd.patch"})
    assert not structure.is_altered(model.half())
    model.block[1] = nn.ReLU()
    assert structure.is_altered(model)
