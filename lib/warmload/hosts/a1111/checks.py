"""Refusing a file, by its cause, while the running model is still untouched."""

import os
from collections.abc import Iterable
from typing import Any

from modules import sd_models_config, sd_vae

from ...common.errors import CheckpointError
from ...formats.contents import CHECKPOINT, UNET_PREFIX, UNKNOWN, Contents, refuse_add_ons


def require_checkpoint(info: Any, contents: Contents) -> None:
    refuse_add_ons(info.name, contents)
    has_own_config = sd_models_config.find_checkpoint_config_near_filename(info) is not None
    if contents.kind != CHECKPOINT and not (contents.kind == UNKNOWN and has_own_config):
        raise CheckpointError(f"{info.name} is {contents}. This web UI needs a whole checkpoint in a single file.")
    if contents.architecture == "Flux":
        raise CheckpointError(f"{info.name} is a Flux checkpoint, which A1111 cannot run. Use Forge for it.")
    guessed_by_encoder = contents.architecture in ("SD 2.x", "SDXL", "SDXL refiner") and not has_own_config
    if guessed_by_encoder and "text encoder" in contents.missing_parts:
        raise CheckpointError(
            f"{info.name} has no text encoder, and without one A1111 does not recognise it as "
            f"{contents.architecture}. Use the whole checkpoint, or put its .yaml config beside it."
        )


def require_vae(info: Any, already_loaded: str | None = None) -> None:
    """The host's list keeps a VAE that was moved, and no checkpoint could then be loaded, nor the last one restored."""
    vae = sd_vae.resolve_vae(info.filename).vae
    if vae and vae != already_loaded and vae not in sd_vae.checkpoints_loaded and not os.path.isfile(vae):
        raise CheckpointError(
            f"The VAE {os.path.basename(vae)} is no longer there, so {info.name} was not loaded. "
            "Refresh the list under Settings, VAE, or choose another."
        )


def require_diffusion_model(info: Any, contents: Contents, matching_names: Iterable[str]) -> None:
    """The host would report success and go on drawing with the previous weights."""
    if contents.kind == CHECKPOINT and not any(name.startswith(UNET_PREFIX) for name in matching_names):
        raise CheckpointError(f"{info.name} holds a diffusion model of an architecture that A1111 does not know.")
