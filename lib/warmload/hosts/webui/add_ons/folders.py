"""Where a web UI looks for each role's files."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modules import paths, shared

from ....manager.roles import CONTROLNET, LORA, TEXT_ENCODER, UPSCALER, VAE

_FLAGS = {
    LORA: ("lora_dir", "lora_dirs", "lyco_dir_backcompat"),
    CONTROLNET: ("controlnet_dir", "controlnet_dirs"),
    UPSCALER: ("esrgan_models_path", "realesrgan_models_path", "dat_models_path", "swinir_models_path"),
    VAE: ("vae_dir", "vae_dirs"),
    TEXT_ENCODER: ("text_encoder_dir", "text_encoder_dirs"),
}
_IN_MODELS_FOLDER = {CONTROLNET: "ControlNet", VAE: "VAE", TEXT_ENCODER: "text_encoder"}
_ROLES_OF_READS = (LORA, CONTROLNET, UPSCALER, VAE)  # A text encoder is only ever read as part of a switch.


def folders_of(role: str) -> list[Path]:
    """It asks no drive, so some may not be there."""
    return list(map(Path, _named_folders(role)))


def role_of(path: Path) -> str | None:
    name = os.path.normcase(path)
    found = (role for role in _ROLES_OF_READS for folder in _named_folders(role) if _is_in(name, folder))
    return next(found, None)


def _is_in(name: str, folder: str) -> bool:
    return name.startswith(os.path.join(os.path.normcase(folder), ""))


def _named_folders(role: str) -> list[str]:
    return list(dict.fromkeys(os.path.abspath(place) for place in _places(role) if place))


def _places(role: str) -> Iterator[Any]:
    for flag in _FLAGS[role]:
        value = getattr(shared.cmd_opts, flag, None)
        yield from value if isinstance(value, list | tuple) else [value]
    has_encoders = "forge_additional_modules" in shared.opts.data_labels or "sd_text_encoder" in shared.opts.data_labels
    if role in _IN_MODELS_FOLDER and (role != TEXT_ENCODER or has_encoders):
        yield os.path.join(paths.models_path, _IN_MODELS_FOLDER[role])
    if role == CONTROLNET:
        yield shared.opts.data.get("control_net_models_path")
        yield getattr(sys.modules.get("scripts.global_state"), "cn_models_dir_old", None)  # sd-webui-controlnet's own.
    if role == UPSCALER:
        upscalers = getattr(shared, "sd_upscalers", ())
        yield from (getattr(each.scaler, "model_path", None) for each in upscalers if each.data_path)
