"""Putting the host's bookkeeping in order after a failed load."""

from typing import Any

from modules import sd_models, shared

from ...loader.retry import release_frames
from ..patches import Function
from ..webui import settings
from .placement import freeing_vram
from .state import MODEL_STATES
from .switch import A1111Switch


def is_running(info: Any, previous: Any) -> bool:
    """Whether the new model was whole and in service before something later failed."""
    data = sd_models.model_data
    model = data.sd_model
    if model is None or model not in data.loaded_sd_models or (previous and info.filename == previous.filename):
        return False
    return model.sd_checkpoint_info is info and model in MODEL_STATES and not is_mixture(model)


def is_mixture(model: Any) -> bool:
    state = MODEL_STATES.get(model) if model is not None else None
    return state is not None and state.damaged


def discard_failed_load(switch: A1111Switch, error: BaseException) -> None:
    if is_running(switch.info, switch.call.previous):
        return
    release_frames(error)  # The next load needs the VRAM that they and a half-built model hold.
    if switch.half_built is not None:
        with freeing_vram(switch.half_built):
            sd_models.send_model_to_trash(switch.half_built)
    _keep_only_reusable(switch.call.previous)


def unlist_trashed() -> None:
    listed = sd_models.model_data.loaded_sd_models
    listed[:] = [model for model in listed if not _is_trashed(model)]


def _keep_only_reusable(previous: Any) -> None:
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
        if model in MODEL_STATES and settings.is_enabled():
            MODEL_STATES[model].damaged = True  # The host leaves it without its hijack, and perhaps with half a VAE.
        raise


def _is_trashed(model: Any) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())
