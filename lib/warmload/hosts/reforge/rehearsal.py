"""Asking reForge what it would build from a checkpoint, by the steps of `load_state_dict_guess_config`."""

from pathlib import Path
from typing import Any

from modules import sd_models
from torch import nn

from ...common.errors import CheckpointError
from ...formats.contents import CHECKPOINT, TEXT_ENCODER, UNKNOWN
from ..forks.design import Design, NotReusableError, describe_config
from ..forks.placeholders import Placeholders
from ..forks.switch import ForkSwitch
from . import encoders


def require_whole_checkpoint(switch: ForkSwitch) -> None:
    """The host would tear the running model down first, and then fail without saying why."""
    name, contents = switch.info.name, switch.contents
    if contents.kind not in (CHECKPOINT, UNKNOWN):
        raise CheckpointError(
            f"{name} is {contents}, with no text encoder and no VAE. reForge needs a whole checkpoint."
        )
    if (contents.architecture or "").startswith(("Flux", "Chroma", "SD 3")):
        raise CheckpointError(f"{name} is {contents}, which this reForge cannot run. Use Forge or Neo for it.")
    if "VAE" in contents.missing_parts:
        raise CheckpointError(f"{name} has no VAE, and reForge cannot build a model without. Use the whole checkpoint.")
    needs_its_own = encoders.filename_for(switch.info) == switch.info.filename and not encoders.has_fallback(
        switch.info
    )
    if TEXT_ENCODER in contents.missing_parts and needs_its_own:
        raise CheckpointError(
            f"{name} has no text encoder, and none is chosen. Choose one under Settings, or use the whole checkpoint."
        )


def rehearse(switch: ForkSwitch, placeholders: Placeholders) -> Design:
    from ldm_patched.modules import model_detection, model_management, utils  # Once the seams are known to be there.

    encoder_file = switch.files.get(encoders.filename_for(switch.info) or "")
    if encoder_file is None or (encoder_file is switch.checkpoint and TEXT_ENCODER in switch.contents.missing_parts):
        raise NotReusableError("the web UI finds the text encoder by itself")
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

    def take(*prefixes: str) -> Any:
        return utils.state_dict_prefix_replace(tensors, dict.fromkeys(prefixes, ""), filter_keys=True)

    encoder_tensors, encoder_config = tensors, config
    if encoder_file is not switch.checkpoint:
        encoder_tensors = encoders.among_blanks(encoder_file, placeholders.of(encoder_file))
        encoder_prefix = model_detection.unet_prefix_from_state_dict(encoder_tensors)
        encoder_config = model_detection.model_config_from_unet(encoder_tensors, encoder_prefix)
    parts = {
        "unet": config.process_unet_state_dict(take(prefix)),
        "vae": config.process_vae_state_dict(take(*config.vae_key_prefix)),
        "clip": encoder_config.process_clip_state_dict(encoder_tensors),
    }
    traits = describe_config(config, prediction) | {"config": yaml, "storage precision": precision}
    traits["kind of text encoder"] = describe_config(encoder_config, None)
    return Design(parts, traits)


def modules_of(model: Any) -> dict[str, nn.Module]:
    objects = model.forge_objects
    return {
        "unet": objects.unet.model.diffusion_model,
        "vae": objects.vae.first_stage_model,
        "clip": objects.clip.cond_stage_model,
    }
