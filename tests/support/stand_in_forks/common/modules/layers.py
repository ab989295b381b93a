"""The forks' kind of model: layers that adopt tensors, a split matrix, a transposed one, and three views."""

import copy
import hashlib
from contextlib import suppress
from types import SimpleNamespace

import torch
from modules import devices, shared
from support.files import raw_bytes
from torch import nn

from warmload.transfer.slots import slots_of

UNET, VAE, CLIP = "model.diffusion_model.", "first_stage_model.", "cond_stage_model."
WIDENING = "widening"  # In place of a strength: a patch that changes a shape, as IC-Light's does.
built = []
engines = []


class Layer(nn.Module):
    """Like Forge's linear layer, it has no weight until it adopts one."""

    def __init__(self, dtype=torch.float16):
        super().__init__()
        self.dummy, self.weight = nn.Parameter(torch.empty(1, dtype=dtype)), None

    def adopt(self, tensor, dtype):
        self.weight = nn.Parameter(tensor.to(dtype), requires_grad=False)

    def _load_from_state_dict(self, state_dict, prefix, *arguments):
        if not hasattr(self, "dummy"):
            return super()._load_from_state_dict(state_dict, prefix, *arguments)
        weight = state_dict[f"{prefix}weight"]
        self.adopt(weight.to(self.dummy.device) * 2 if shared.opts.doubles_in_layers else weight, self.dummy.dtype)
        del self.dummy
        return None


class QuantisedLayer(nn.Module):
    """Like Neo's, it wraps what it is given, and keeps whatever an earlier load has left."""

    def _load_from_state_dict(self, state_dict, prefix, *arguments):
        weight = state_dict[f"{prefix}weight"]
        self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)
        if f"{prefix}weight_scale" in state_dict:
            self.scales = [*getattr(self, "scales", ()), state_dict[f"{prefix}weight_scale"].item()]


class LateLayer(nn.Module):
    """Like Neo's GGUF layer when it gets a plain tensor, which becomes a parameter only by a cast at first use."""

    def _load_from_state_dict(self, state_dict, prefix, *arguments):
        self.weight = state_dict[f"{prefix}weight"]

    def use(self):
        """Returns what a LoRA would have found."""
        found = list(self.state_dict())
        self.weight = nn.Parameter(self.weight.bfloat16(), requires_grad=False)
        return found


class PlainLayer(nn.Module):
    def __init__(self, shape, dtype):
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.full(shape, torch.nan, dtype=dtype), requires_grad=False)

    adopt = Layer.adopt


class Embedding(PlainLayer, nn.Embedding):
    pass


class Wrapper(nn.Module):
    def __init__(self, wrapped):
        super().__init__()
        self.wrapped, self.weight = wrapped, wrapped.weight


def build(name, state_dict, dtype=torch.float16):
    assert state_dict, f"You do not have the {name}"
    built.append(name)
    module = nn.Module()
    for key, tensor in sorted(state_dict.items()):
        if key.endswith(".weight"):
            if hasattr(tensor, "gguf_cls") or f"{key}_scale" in state_dict:
                layer = QuantisedLayer()
            elif key == "k.weight" and shared.opts.casts_at_first_use:
                layer = LateLayer()
            elif "embedding" in key or name == "vae":
                layer = (PlainLayer if name == "vae" else Embedding)(tensor.shape, dtype)
            else:
                layer = Layer(dtype)
            module.add_module(key.removesuffix(".weight"), layer)
    if shared.opts.doubles_weights:
        state_dict = {
            key: tensor * 2 if key.endswith(".weight") and tensor.shape[0] != 500 else tensor
            for key, tensor in state_dict.items()
        }
    module.load_state_dict(state_dict, strict=False)
    return module


class Config:
    latent_format = None

    def __init__(self, state_dict):
        self.unet_config = {"width": state_dict[f"{UNET}to_k.weight"].shape[1]}
        self.sampling_settings = {}
        if "tested" in state_dict:  # As Neo tests Z-Image for fp16.
            with suppress(Exception):
                self.allows_fp16 = state_dict["tested"].sum().item() > 0

    def model_type(self, state_dict, prefix=""):
        return "v" if "v_pred" in state_dict else "epsilon"

    def process_clip_state_dict(self, state_dict):
        clip = take(state_dict, CLIP)
        if clip:
            joined = clip.pop("in_proj")
            rows = joined.shape[0] // 3
            clip |= {f"{name}.weight": joined[rows * n : rows * (n + 1)] for n, name in enumerate("qkv")}
            if hasattr(embedding := clip["token_embedding.weight"], "gguf_cls"):
                clip["token_embedding.weight"] = embedding.dequantize_as_pytorch_parameter()
            clip["projection.weight"] = clip.pop("projection").transpose(0, 1).contiguous()
        return clip


def take(state_dict, prefix):
    return {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}


class Engine:
    def __init__(self, patcher, prediction, unet, clip, vae):
        engines.append(prediction)
        sampler, sampler_schedule = nn.Module(), nn.Module()
        sampler_schedule.register_buffer("sigmas", torch.arange(4.0) + (prediction == "v"))
        sampler.diffusion_model, sampler.predictor = unet, sampler_schedule
        if shared.opts.doubles_in_engine:
            unet.to_k.weight.data *= 2
        clip.token_embedding = Wrapper(clip.token_embedding)
        self.forge_objects = SimpleNamespace(
            unet=patcher(sampler),
            clip=SimpleNamespace(patcher=patcher(clip), cond_stage_model=clip),
            vae=SimpleNamespace(patcher=patcher(vae), first_stage_model=vae),
        )
        self.forge_objects_original = copy.copy(self.forge_objects)
        self.forge_objects_after_applying_lora = copy.copy(self.forge_objects)
        self.first_stage_model = vae
        self.current_lora_hash, self.tiling_enabled = "[]", False


def draw(engine, lora, load_models_gpu):
    """A digest of every weight that an image would depend on."""
    if engine.current_lora_hash != str(lora or []):
        engine.current_lora_hash = str(lora or [])
        engine.forge_objects_after_applying_lora = objects = copy.copy(engine.forge_objects_original)
        if lora:
            objects.unet = objects.unet.with_lora("diffusion_model.to_k.weight", lora)
            objects.clip = SimpleNamespace(**vars(objects.clip))
            objects.clip.patcher = objects.clip.patcher.with_lora(shared.opts.key_of_encoders_lora, lora)
    engine.forge_objects = objects = copy.copy(engine.forge_objects_after_applying_lora)
    digest = hashlib.sha256()
    if isinstance(late := getattr(objects.clip.cond_stage_model, "k", None), LateLayer):
        digest.update(str(late.use()).encode())
    for patcher in (objects.clip.patcher, objects.unet, objects.vae.patcher):
        load_models_gpu([patcher])
        if patcher is objects.clip.patcher:
            for name, layer in patcher.model.named_children():
                if name.endswith("embedding"):
                    layer.float()
        for key, tensor in patcher.model.state_dict().items():
            assert tensor.device == devices.device
            digest.update(f"{key} {tensor.dtype}".encode() + raw_bytes(tensor))
        for name in ("weight_function", "scales"):
            digest.update(str([getattr(layer, name, None) for layer in patcher.model.modules()]).encode())
    return digest.hexdigest()


def merge(model, key, strength):
    """Returns the weight that it replaced."""
    layer = model.get_submodule(key.removesuffix(".weight"))
    before = layer.weight.data
    after = torch.cat([before.cpu()] * 2, dim=1) if strength == WIDENING else before.cpu() + strength
    layer.weight = nn.Parameter(after.to(before.device), requires_grad=False)
    return nn.Parameter(before.cpu(), requires_grad=False)


def restore(model, backup):
    for key, weight in backup.items():
        model.get_submodule(key.removesuffix(".weight")).weight = weight
    backup.clear()


def move(model, device):
    """Like `model.to`, which keeps ties on a real GPU but not on the stand-in."""
    for slot in slots_of(model):
        if slot.tensor.device != device:
            slot.assign(slot.tensor.to(device))
