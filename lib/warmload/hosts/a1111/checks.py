"""Refusing a file, by its cause, while the running model is still untouched."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from modules import sd_models_config, sd_vae, shared

from ...common.errors import CheckpointError
from ...formats.contents import CHECKPOINT, TEXT_ENCODER, UNET_PREFIX, UNKNOWN, Contents, part_of, refuse_add_ons

VAE = "VAE"

_NETWORK = re.compile(r"first_stage_model\.(en|de)coder\.|conditioner\.embedders\.\d+\.|cond_stage_model\.")
_TOLERATED_SHARE = 0.1  # Real files leave out an encoder's unused last layer, or misname a few weights.


def require_checkpoint(info: Any, contents: Contents) -> None:
    refuse_add_ons(info.name, contents)
    has_own_config = sd_models_config.find_checkpoint_config_near_filename(info) is not None
    if contents.kind != CHECKPOINT and not (contents.kind == UNKNOWN and has_own_config):
        raise CheckpointError(f"{info.name} is {contents}. This web UI needs a whole checkpoint in a single file.")
    if contents.architecture not in (None, "SD 1.x", "SD 2.x", "SDXL", "SDXL refiner", "SD 3"):
        raise CheckpointError(f"{info.name} is {contents}, which A1111 cannot run. Use Forge or Neo for it.")
    guessed_by_encoder = contents.architecture in ("SD 2.x", "SDXL", "SDXL refiner") and not has_own_config
    if guessed_by_encoder and TEXT_ENCODER in contents.missing_parts:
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


def lacking_parts(parameters: Mapping[tuple[str, ...], tuple[int, ...]], stored: Collection[str]) -> dict[str, str]:
    """The parts that a file does not fill, each with words for what it has. A parameter may have several names."""
    sizes: dict[str, list[int]] = defaultdict(list)
    absent: dict[str, list[int]] = defaultdict(list)
    for names, shape in parameters.items():
        if network := _NETWORK.match(names[0]):
            sizes[network[0]].append(math.prod(shape))
            if not any(name in stored for name in names):
                absent[network[0]].append(math.prod(shape))
    parts = {}
    for prefix, missing in absent.items():
        share = max(len(missing) / len(sizes[prefix]), sum(missing) / max(sum(sizes[prefix]), 1))
        if share > _TOLERATED_SHARE and (part := part_of(prefix)):
            has_some = any(part_of(name) == part for name in stored)
            parts[part] = f"only part of its {part}" if has_some else f"no {part}"
    return parts


def require_parts(info: Any, lacks: Mapping[str, str], coming_options: Mapping[str, Any]) -> None:
    """The host would take a VAE or text encoder that a checkpoint lacks from the model before it."""
    if TEXT_ENCODER in lacks:
        raise CheckpointError(
            f"{info.name} has {lacks[TEXT_ENCODER]}, and A1111 cannot take one from another file. "
            "Use the whole checkpoint."
        )
    if VAE in lacks and not chosen_vae(info, coming_options):
        raise no_vae(info, lacks)


def no_vae(info: Any, lacks: Mapping[str, str]) -> CheckpointError:
    return CheckpointError(
        f"{info.name} has {lacks[VAE]}, and none is chosen. Choose one under Settings, VAE, "
        "or put one of the same name, ending in .vae.safetensors, beside it and refresh the list of VAEs."
    )


def chosen_vae(info: Any, coming_options: Mapping[str, Any]) -> str | None:
    """The host sets a request's options one at a time, so its VAE may come after its checkpoint."""
    options, now = shared.opts.data, shared.opts.sd_vae
    if (coming := coming_options.get("sd_vae", now)) == now:
        return sd_vae.resolve_vae(info.filename).vae or None
    options["sd_vae"] = coming
    try:
        return sd_vae.resolve_vae(info.filename).vae or None
    finally:
        options["sd_vae"] = now
