"""What Neo has changed since 2.26, imitated in its stand-in."""

import json
import struct

import pytest
import torch
from support.files import gguf_text, noise, raw_bytes, write, write_gguf
from support.forks import checkpoint, part, start
from support.gpu import DEVICE, needs_gpu_in_inference_mode
from torch import nn

from warmload.formats.gguf import MAX_VALUE_BYTES

UNET, CLIP, VAE = "model.diffusion_model.", "cond_stage_model.", "first_stage_model."
F16, TEXT, LIST = 1, 8, 9


class Norm(nn.Module):
    """It loads itself, since Flux has another name for its weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(8, dtype=torch.float16, device="meta"))

    def _load_from_state_dict(self, state_dict, prefix, *arguments):
        if f"{prefix}scale" in state_dict:
            state_dict[f"{prefix}weight"] = state_dict.pop(f"{prefix}scale")
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def build_on_meta(host):
    """The layers adopt the file's tensors, after a cast of those that they know by name. The rest become zeros."""

    def build(name, state_dict, dtype=torch.float16):
        if name == "vae":
            return usual(name, state_dict)
        host.layers.built.append(name)
        module = nn.Module()
        with torch.device("meta"):
            module.unstored = host.layers.PlainLayer((4,), dtype)
            module.unstored_norm = Norm()
            for key, tensor in sorted(state_dict.items()):
                layer = host.layers.PlainLayer(tensor.shape, dtype)
                if "embedding" in key:
                    layer = host.layers.Embedding(tensor.shape, torch.float32)
                module.add_module(key.partition(".")[0], Norm() if "norm" in key else layer)
        if name == "text_encoder":
            module.v.weight = module.k.weight
        wanted = {key: weight.dtype for key, weight in module.named_parameters(remove_duplicate=False)}
        cast = {
            key: each.to(wanted[key]) for key, each in state_dict.items() if wanted.get(key, each.dtype) != each.dtype
        }
        module.load_state_dict(state_dict | cast, strict=False, assign=True)
        for layer in module.children():
            if layer.weight.is_meta:
                layer.weight = nn.Parameter(torch.zeros_like(layer.weight, device="cpu"))
        return module

    usual, host.layers.build = host.layers.build, build


def with_norms(seed, scale_dtype=torch.float32, **options):
    norms = {"norm.weight": noise(8, dtype=torch.float32, seed=seed), "flux_norm.scale": noise(8, dtype=scale_dtype)}
    return checkpoint(seed, **options) | {UNET + key: tensor for key, tensor in norms.items()}


def described_model(seed):
    description = torch.tensor(list(json.dumps({"format": seed}).encode()), dtype=torch.uint8)
    return checkpoint(seed) | {
        f"{UNET}first.weight": noise(64, 960, dtype=torch.int8, seed=seed),
        f"{UNET}first.weight_scale": torch.tensor(float(seed)),
        f"{UNET}first.comfy_quant": description,
    }


def as_gguf(tensors):
    return {name: (F16, tuple(tensor.shape), raw_bytes(tensor)) for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, seed in (("a", 1), ("b", 2)):
        write(folder / f"{name}.safetensors", with_norms(seed))
        write(folder / f"described-{name}.safetensors", described_model(seed))
        write_gguf(folder / f"{name}.gguf", as_gguf(checkpoint(seed, without=(CLIP, VAE))))
    write(folder / "wide.safetensors", with_norms(3, width=1024))
    write(folder / "other-scale.safetensors", with_norms(4, torch.bfloat16))
    write(folder / "plain.safetensors", checkpoint(5))
    return folder


def stock_images(models, steps, prepare, **options):
    with start("neo", models, warmload=False, prepare=prepare) as host:
        return [host.switch(name, lora, **options) for name, lora in steps]


def test_layers_on_the_meta_device_are_streamed_into_and_reused(models):
    names = ["a", "b", "wide", "a", "other-scale", "b"]
    steps = [(f"{name}.safetensors", lora) for name, lora in zip(names, [1, None, 1, None, None, 1], strict=True)]
    expected = stock_images(models, steps, build_on_meta)
    with start("neo", models, prepare=build_on_meta) as host:
        assert [host.switch(name, lora) for name, lora in steps] == expected
        assert host.layers.built == ["unet", "text_encoder", "vae", "unet", "unet"]
        assert (len(host.layers.engines), host.readers.files_read) == (5, [])


@needs_gpu_in_inference_mode
def test_layers_on_the_meta_device_get_their_weights_on_the_gpu(models, gpu):
    steps = [("a.safetensors", None), ("b.safetensors", None)]
    expected = stock_images(models, steps, build_on_meta)
    with start("neo", models, device=DEVICE, prepare=build_on_meta) as host:
        host.module("modules.vram").free_bytes = 10**9
        host.select("a.safetensors")
        host.sd_models.forge_model_reload()
        assert host.model.forge_objects.unet.model.diffusion_model.to_k.weight.device == DEVICE
        assert [host.switch(name, lora) for name, lora in steps] == expected


def test_a_cast_is_not_skipped_for_layers_that_copy(models):
    def prepare(host):
        def build(name, state_dict, *arguments):
            return usual(name, {key: each.to(torch.bfloat16) for key, each in state_dict.items()}, *arguments)

        usual, host.layers.build = host.layers.build, build

    expected = stock_images(models, [("plain.safetensors", None)], prepare)
    with start("neo", models, prepare=prepare) as host:
        assert [host.switch("plain.safetensors")] == expected


@pytest.mark.parametrize(("changes_it", "engines"), [(False, 1), (True, 2)])
def test_a_look_at_a_layers_description_does_not_prevent_a_refill(models, changes_it, engines):
    def prepare(host):
        def build(name, state_dict, *arguments):
            if (description := state_dict.get("first.comfy_quant")) is not None:
                assert "format" in json.loads(description.numpy().tobytes())
                description.add_(int(changes_it))
            return usual(name, state_dict, *arguments)

        usual, host.layers.build = host.layers.build, build

    steps = [("described-a.safetensors", None), ("described-b.safetensors", None)]
    expected = stock_images(models, steps, prepare)
    with start("neo", models, prepare=prepare) as host:
        assert [host.switch(name, lora) for name, lora in steps] == expected
        assert len(host.layers.engines) == engines


@pytest.mark.parametrize("skips_vocabulary", [True, False])
def test_a_gguf_files_metadata_reaches_the_loader(models, tmp_path, skips_vocabulary):
    def prepare(host):
        def read(path, return_metadata=False):
            tensors = usual(path, return_metadata)
            if not (return_metadata and path.endswith(".gguf")):
                return tensors
            fields = host.module("modules.gguf").GGUFReader(path).fields
            wanted = [key for key in fields if not (skips_vocabulary and key.startswith("tokenizer"))]
            return tensors[0], {key: fields[key].contents() for key in wanted}

        usual, host.readers.read = host.readers.read, read

    vocabulary = struct.pack("<IQ", 0, MAX_VALUE_BYTES) + bytes(MAX_VALUE_BYTES)
    keys = [(b"general.architecture", TEXT, gguf_text(b"qwen35")), (b"tokenizer.tokens", LIST, vocabulary)]
    write_gguf(tmp_path / "a.gguf", as_gguf(checkpoint(1, without=(CLIP, VAE))), keys)
    modules = [write(models.parent / f"{n}.safetensors", part(9, prefix)) for n, prefix in enumerate((CLIP, VAE))]
    with start("neo", tmp_path, prepare=prepare) as host:
        host.switch("a.gguf", forge_additional_modules=list(map(str, modules)))
        assert host.module("backend.args").dynamic_args.metadata["general.architecture"] == "qwen35"
        assert ("a.gguf" in host.readers.files_read) != skips_vocabulary


def test_the_type_of_a_gguf_tensor_is_told_without_its_values(models):
    def prepare(host):
        def build(name, state_dict, *arguments):
            types.extend(getattr(each, "tensor_type", None) for each in state_dict.values())
            return usual(name, state_dict, *arguments)

        host.module("modules.gguf").ParameterGGUF.tensor_type = F16
        usual, host.layers.build = host.layers.build, build

    types = []
    modules = [write(models.parent / f"{n}.safetensors", part(9, prefix)) for n, prefix in enumerate((CLIP, VAE))]
    with start("neo", models, prepare=prepare) as host:
        host.switch("a.gguf", forge_additional_modules=list(map(str, modules)))
        assert (types[0], host.builds_to("b.gguf")) == (F16, False)


@needs_gpu_in_inference_mode
def test_a_layer_that_notes_its_device_in_an_attribute_keeps_weights_on_the_gpu(models, gpu):
    def prepare(host):
        class Layer(nn.Module):
            def __init__(self, dtype):
                super().__init__()
                self._initial_device = torch.device("cpu")

            def _load_from_state_dict(self, state_dict, prefix, *arguments):
                self.weight = nn.Parameter(state_dict[f"{prefix}weight"].to(self._initial_device), requires_grad=False)
                self._initial_device = None

        host.layers.Layer = Layer

    with start("neo", models, device=DEVICE, prepare=prepare) as host:
        host.module("modules.vram").free_bytes = 10**9
        host.select("plain.safetensors")
        host.sd_models.forge_model_reload()
        assert host.model.forge_objects.unet.model.diffusion_model.to_k.weight.device == DEVICE


def test_a_large_weight_that_no_file_fills_is_zero_again_after_its_layer_was_emptied(models):
    with start("neo", models):
        from warmload.hosts.forks.filling import Filling
        from warmload.hosts.forks.layers import CustomLayer

        layer = CustomLayer(module := nn.Linear(1024, 1024))
        layer.adopted["bias"] = torch.float32
        layer.empty()
        layer.load({}, torch.device("cpu"), Filling())
        assert torch.equal(module.weight, torch.zeros(1024, 1024))
