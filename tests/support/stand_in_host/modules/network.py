"""The model, with the hijack and with LoRAs that are merged into its weights."""

import torch
from torch import nn


class Linear(nn.Linear):
    lora = network_weights_backup = None

    def _load_from_state_dict(self, *args):
        self.lora = self.network_weights_backup = None  # Nothing else makes the host forget a merged LoRA.
        super()._load_from_state_dict(*args)


class Hijacked(nn.Module):
    def __init__(self, wrapped):
        super().__init__()
        self.wrapped = wrapped


class Model(nn.Module):
    is_sdxl = is_ssd = is_sd3 = lowvram = False

    def __init__(self, config):
        super().__init__()
        self.used_config = config
        self.register_buffer("alphas_cumprod", torch.linspace(0.999, 0.004, 50))
        unet = {
            "conv": nn.Conv2d(8, 8, 3, device="meta"),
            "attn2": nn.ModuleDict({"to_k": Linear(768 if config == "v1" else 1024, 500, device="meta")}),
            "norm": nn.LayerNorm(8),
        }
        self.model = nn.ModuleDict({"diffusion_model": nn.ModuleDict(unet)})
        decoder = nn.ModuleDict({"conv_in": nn.Conv2d(160, 160, 3, device="meta")})
        self.first_stage_model = nn.ModuleDict({"decoder": decoder})
        self.cond_stage_model = nn.ModuleDict({"text_model": Linear(16, 16, device="meta")})


def network_restore_weights_from_backup(layer):
    if getattr(layer, "network_weights_backup", None) is not None:
        layer.weight.data.copy_(layer.network_weights_backup)


def apply_lora(model, strength):
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.lora != strength:
            network_restore_weights_from_backup(layer)
            layer.lora, layer.network_weights_backup = strength, layer.weight.detach().to("cpu", copy=True)
            if strength:
                layer.weight.data.copy_(layer.network_weights_backup.float() + strength)
