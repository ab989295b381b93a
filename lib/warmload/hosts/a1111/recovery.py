"""Putting the host's bookkeeping in order after a failed load."""

from typing import Any

from modules import sd_models, shared

from ...loader.retry import release_frames
from ..patches import Function
from ..webui import settings
from .blueprint import BLUEPRINTS
from .placement import freeing_vram


def is_running(info: Any, previous: Any) -> bool:
    """Whether the new model was whole and in service before something later failed."""
    data = sd_models.model_data
    model = data.sd_model
    if model is None or model not in data.loaded_sd_models or (previous and info.filename == previous.filename):
        return False
    return model.sd_checkpoint_info is info and model in BLUEPRINTS and not is_mixture(model)


def is_mixture(model: Any) -> bool:
    blueprint = BLUEPRINTS.get(model) if model is not None else None
    return blueprint is not None and blueprint.damaged


def free_failed_load(error: BaseException, half_built: Any) -> None:
    """The next load needs their VRAM."""
    release_frames(error)
    if half_built is not None:
        with freeing_vram(half_built):
            sd_models.send_model_to_trash(half_built)


def unlist_trashed() -> None:
    listed = sd_models.model_data.loaded_sd_models
    listed[:] = [model for model in listed if not _is_trashed(model)]


def keep_only_reusable(previous: Any) -> None:
    """Leaves the running model in place only if the previous checkpoint can be loaded back into it."""
    data = sd_models.model_data
    unlist_trashed()
    model = data.sd_model
    if model is None:
        return
    if _is_trashed(model) or previous is None or model.sd_checkpoint_info.filename != previous.filename:
        discard_running_model()
    else:
        data.set_sd_model(model)  # The host takes it off its list during a switch.


def discard_running_model() -> None:
    data = sd_models.model_data
    model, data.sd_model = data.sd_model, None
    if model is not None:
        data.loaded_sd_models[:] = [other for other in data.loaded_sd_models if other is not model]
        sd_models.send_model_to_trash(model)


def reload_vae(original: Function, sd_model: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A damaged VAE leaves no model. The host would then fail to choose another, and put the setting back."""
    if (model := sd_model or shared.sd_model) is None:
        return None
    try:
        return original(sd_model, *args, **kwargs)
    except Exception:
        if model in BLUEPRINTS and settings.is_enabled():
            BLUEPRINTS[model].damaged = True  # The host leaves it without its hijack, and perhaps with half a VAE.
        raise


def _is_trashed(model: Any) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())
