"""Prompt encodings that the host keeps, and that a model overwritten in place would leave stale."""

from typing import Any

import torch
from modules import devices, processing, sd_models, shared

from .blueprint import Blueprint

_CLIP_SKIP = "CLIP_stop_at_last_layers"


def forget_cached_prompts() -> None:
    """They are keyed on the checkpoint's list entry, which outlives a change of its file."""
    for name in ("cached_c", "cached_uc", "cached_hr_c", "cached_hr_uc"):
        getattr(processing.StableDiffusionProcessingTxt2Img, name)[0] = None


def outdate_empty_prompt(blueprint: Blueprint) -> None:
    blueprint.empty_prompt_is_stale = True
    blueprint.clip_skip_at_load = getattr(shared.opts, _CLIP_SKIP)


def refresh_empty_prompt(model: Any, blueprint: Blueprint) -> None:
    """Encodes it as a fresh start would have. Only prompt padding uses it, so other users pay nothing.

    Call it between images only: encoding it switches LoRAs off.
    """
    if not blueprint.empty_prompt_is_stale or not shared.opts.pad_cond_uncond:
        return
    clip_skip = getattr(shared.opts, _CLIP_SKIP)
    shared.opts.data[_CLIP_SKIP] = blueprint.clip_skip_at_load
    try:
        with devices.autocast(), torch.no_grad():
            model.cond_stage_model_empty_prompt = sd_models.get_empty_cond(model)
    finally:
        shared.opts.data[_CLIP_SKIP] = clip_skip
    blueprint.empty_prompt_is_stale = False
