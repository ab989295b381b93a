"""Sparing reForge and Neo their detour through RAM when a model's LoRAs change, as they do at a switch.

To undo LoRAs they put the original weights back, move the whole model to RAM, and upload it again at once.
"""

from typing import Any

from ..patches import Function
from ..webui import settings

SEAMS = {
    "ModelPatcher.partially_load": "self, device_to, extra_memory, force_patch_weights",
    "ModelPatcher.unpatch_model": "self, device_to, unpatch_weights",
    "ModelPatcher.model_size": "self",
}


def partially_load(
    original: Function, patcher: Any, device_to: Any, extra_memory: float = 0, force_patch_weights: bool = False
) -> Any:
    """The web UI then merges and uploads as it would have, but finds the weights without a LoRA in place."""
    model = patcher.model
    used = model.model_loaded_weight_memory
    has_other_loras = model.current_weight_patches_uuid not in (None, patcher.patches_uuid)
    stays_whole = used > 0 and not model.model_lowvram and used + extra_memory > patcher.model_size()
    if has_other_loras and stays_whole and device_to == patcher.load_device and settings.is_enabled():
        patcher.unpatch_model(None, unpatch_weights=True)
        extra_memory += used - model.model_loaded_weight_memory
    return original(patcher, device_to, extra_memory, force_patch_weights=force_patch_weights)
