"""Undoing what a host's patchers have done to a model that is about to be overwritten.

They keep the weights that a LoRA replaced, and put them back at the next change of LoRA, which
would bring the previous checkpoint back. Backups of weights that we overwrite are dropped rather
than restored, so that nothing crosses the bus.
"""

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import nn

from ..webui.structure import all_parameters

_MEMORY_MANAGERS = ("backend.memory_management", "ldm_patched.modules.model_management")  # Extensions may bring either.


@dataclass(frozen=True)
class Patcher:
    """One kind of `ModelPatcher`, the class with which a fork applies LoRAs and moves a part of a model."""

    fields: tuple[str, ...]  # Those that we use.
    undo: Callable[[Any, Collection[int]], None]  # Gets the model's own patcher, and the ids of overwritten tensors.
    release: Callable[[Any, Collection[int]], None]  # Also takes it off the memory manager's list, and moves nothing.
    count_as_loaded: Callable[[Any], None]  # Keeps the memory manager from making room for what is on the GPU already.
    patched_keys: Callable[[Any], Iterable[str]]  # Those of the weights that its LoRAs change.
    changes_loras_in_ram: bool = False

    def require_fields(self, patcher: Any) -> None:
        """Raises AttributeError now, rather than half way through an overwrite."""
        attrgetter(*self.fields)(patcher)


def complete_unload(patcher: Any) -> None:
    """reForge's "unload" moves some weights without telling the memory manager, and only a new model cures that."""
    model = patcher.model
    counts_as_loaded = bool(getattr(model, "model_loaded_weight_memory", 0)) and not model.model_lowvram
    if counts_as_loaded and any(weight.device.type != patcher.load_device.type for weight in all_parameters(model)):
        patcher.unpatch_model(patcher.offload_device)


def _undo_forge_patches(patcher: Any, overwritten: Collection[int]) -> None:
    for loaded in _entries_for(patcher.model):
        loaded.model.forge_unpatch_model()  # Replaced objects, of which each clone has its own backup.
        # Forge forgets a clone that nothing else holds, and could then never move its weights out of VRAM.
        patcher.current_device, loaded.model = loaded.model.current_device, patcher
    _undo_forge_loras(patcher, overwritten)


def _release_forge_model(patcher: Any, overwritten: Collection[int]) -> None:
    for loaded in _take_entries_for(patcher.model):
        loaded.model_unload(avoid_model_moving=True)
    _undo_forge_loras(patcher, overwritten)


def _undo_forge_loras(patcher: Any, overwritten: Collection[int]) -> None:
    loader = patcher.lora_loader
    _drop(loader.backup, patcher.model, overwritten)
    # After a LoRA that failed half way, Forge believes that none is merged.
    loader.refresh({}, force_refresh=bool(loader.backup or loader.online_backup))


def _undo_comfy_patches(patcher: Any, overwritten: Collection[int]) -> None:
    """Clones share their backups here."""
    model = patcher.model
    patcher.unpatch_model(unpatch_weights=False)
    _drop(patcher.backup, model, overwritten)
    # While the id differs, the host undoes the rest itself before the next use.
    may_bring_loras_back = any(loaded.model.patches for loaded in _entries_for(model))  # On a partial unload.
    is_clean = not (patcher.backup or model.model_lowvram or may_bring_loras_back or _has_online_loras(model, patcher))
    if is_clean and model.current_weight_patches_uuid is not None:
        model.current_weight_patches_uuid = patcher.patches_uuid


def _release_comfy_model(patcher: Any, overwritten: Collection[int]) -> None:
    for loaded in _take_entries_for(patcher.model):
        if loaded.model_finalizer is not None:
            loaded.model_finalizer.detach()
    patcher.unpatch_model(unpatch_weights=False)
    _drop(patcher.backup, patcher.model, overwritten)
    patcher.unpatch_model()


def _managers() -> list[Any]:
    return [sys.modules[name] for name in _MEMORY_MANAGERS if name in sys.modules]


def _entries_for(model: nn.Module) -> list[Any]:
    """In the memory manager's list. Each names the patcher, perhaps a clone, that the model was last loaded with."""
    entries = [loaded for manager in _managers() for loaded in manager.current_loaded_models]
    return [loaded for loaded in entries if getattr(loaded.model, "model", None) is model]


def _take_entries_for(model: nn.Module) -> list[Any]:
    entries = _entries_for(model)
    taken = set(map(id, entries))
    for manager in _managers():
        manager.current_loaded_models[:] = [each for each in manager.current_loaded_models if id(each) not in taken]
    return entries


def _has_online_loras(model: nn.Module, patcher: Any) -> bool:
    if model.current_weight_patches_uuid == patcher.patches_uuid:
        return False
    return any(vars(module).get(name) for module in model.modules() for name in ("weight_function", "bias_function"))


def _drop(backup: dict[str, Any], model: nn.Module, overwritten: Collection[int]) -> None:
    for key in [key for key in backup if id(attrgetter(key)(model)) in overwritten]:
        del backup[key]


FORGE_PATCHER = Patcher(
    ("lora_loader.backup", "lora_loader.online_backup", "lora_patches", "current_device"),
    _undo_forge_patches,
    _release_forge_model,
    lambda patcher: None,
    lambda patcher: (key for patches in patcher.lora_patches.values() for key in patches),
)
COMFY_PATCHER = Patcher(
    (
        "backup",
        "patches",
        "patches_uuid",
        "load_device",
        "offload_device",
        "model.model_lowvram",
        "model.current_weight_patches_uuid",
        "model.model_loaded_weight_memory",
    ),
    _undo_comfy_patches,
    _release_comfy_model,
    lambda patcher: patcher.patch_model(patcher.load_device),
    lambda patcher: patcher.patches,
    changes_loras_in_ram=True,
)
