"""Asking reForge what it would build from a checkpoint, by the steps of `load_state_dict_guess_config`."""

import importlib
from pathlib import Path
from typing import Any

from ldm_patched.modules import model_detection, model_management, utils
from modules import sd_models, shared
from torch import nn

from ...checkpoint.contents import CHECKPOINT, UNKNOWN
from ...checkpoint.errors import CheckpointError
from ..forks.blueprint import NotReusableError
from ..forks.design import Design, describe_config
from ..forks.placeholders import Placeholders
from ..forks.switch import Switch


def require_whole_checkpoint(switch: Switch) -> None:
    """The host would tear the running model down first, and then fail without saying why."""
    name, contents = switch.info.name, switch.contents
    if contents.kind not in (CHECKPOINT, UNKNOWN):
        raise CheckpointError(
            f"{name} is {contents}, with no text encoder and no VAE. reForge needs a whole checkpoint."
        )
    if contents.architecture in ("Flux", "SD 3"):
        raise CheckpointError(f"{name} is {contents}, which this reForge cannot run. Use Forge for it.")
    if "VAE" in contents.missing_parts:
        raise CheckpointError(f"{name} has no VAE, and reForge cannot build a model without. Use the whole checkpoint.")
    if "text encoder" in contents.missing_parts and not _has_separate_encoder(switch.info, or_any=True):
        raise CheckpointError(
            f"{name} has no text encoder, and none is chosen. Choose one under Settings, or use the whole checkpoint."
        )


def rehearse(switch: Switch, placeholders: Placeholders) -> Design:
    if _has_separate_encoder(switch.info):
        raise NotReusableError("a separate text encoder is in use")
    tensors = placeholders.of(switch.checkpoint)
    yaml = Path(sd_models.forge_loader.find_checkpoint_config(tensors, switch.info)).read_bytes()
    prefix = model_detection.unet_prefix_from_state_dict(tensors)
    config = model_detection.model_config_from_unet(tensors, prefix)
    if config.clip_vision_prefix is not None:
        raise NotReusableError("it has an image encoder")
    precision = model_management.unet_dtype(
        model_params=utils.calculate_parameters(tensors, prefix),
        supported_dtypes=list(config.supported_inference_dtypes),
        weight_dtype=utils.weight_dtype(tensors, prefix),
    )
    prediction = (config.model_type(tensors, prefix), "ztsnr" in tensors)
    traits = describe_config(config) | {"prediction type": prediction, "config": yaml, "storage precision": precision}

    def take(*prefixes: str) -> Any:
        return utils.state_dict_prefix_replace(tensors, dict.fromkeys(prefixes, ""), filter_keys=True)

    parts = {
        "unet": config.process_unet_state_dict(take(prefix)),
        "vae": config.process_vae_state_dict(take(*config.vae_key_prefix)),
        "clip": config.process_clip_state_dict(tensors),
    }
    return Design(parts, traits)


def modules_of(model: Any) -> dict[str, nn.Module]:
    objects = model.forge_objects
    return {
        "unet": objects.unet.model.diffusion_model,
        "vae": objects.vae.first_stage_model,
        "clip": objects.clip.cond_stage_model,
    }


def _has_separate_encoder(info: Any, *, or_any: bool = False) -> bool:
    """For a checkpoint without one, the host falls back on any that it has."""
    try:
        encoders = importlib.import_module("modules.sd_text_encoder")
    except ImportError:
        return False
    chosen, options = getattr(shared.opts, "sd_text_encoder", "Automatic"), encoders.text_encoder_options
    if chosen == "Automatic":
        return any(or_any or option.model_name == info.model_name for option in options)
    return any(option.label == chosen for option in options)
