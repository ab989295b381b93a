"""Making a used model as good as new: its tensors, its LoRA backups, and the prompt encodings that the host keeps."""

import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from modules import devices, sd_models, shared
from torch import Tensor, nn

from ...formats.contents import part_of
from ...system.identity import FileIdentity
from ...transfer.slots import Slot, slots_of
from ..webui.structure import Structure

_CLIP_SKIP = "CLIP_stop_at_last_layers"
_SMALL_ELEMENTS = 1 << 16  # Schedules, norms and position ids. Larger tensors are built uninitialised.


class ModelState:
    """What a model was like when it was built, and what has been loaded into it since."""

    def __init__(self, model: nn.Module) -> None:
        """Call it on a model that has had no weights yet."""
        slots = slots_of(model)
        self.shapes = {name: tuple(slot.tensor.shape) for slot in slots for name in slot.names}
        self.file: FileIdentity | None = None  # None unless the weights are whole and known to be this file's.
        self.damaged = False
        self.parameters = {tuple(slot.names): tuple(slot.tensor.shape) for slot in slots if slot.is_parameter}
        self.lacks: dict[str, str] = {}  # The parts that its file left empty.
        # What a refiner or hires pass took over from the pass before it, and no other job may get.
        self.has_inherited_values = False
        self.has_inherited_precision = False
        self._empty_prompt_is_stale = False
        self._clip_skip_at_load: object = None
        self._zeroed = {slot.names[0] for slot in slots if slot.tensor.is_meta or slot.is_parameter}
        self._initial: dict[str, Tensor] = {
            slot.names[0]: slot.tensor.detach().to("cpu", copy=True)
            for slot in slots
            if not slot.tensor.is_meta and slot.tensor.numel() <= _SMALL_ELEMENTS
        }
        self.structure = Structure(model)

    def reset(self, slots: list[Slot], covered: Collection[str]) -> None:
        """Undoes the earlier checkpoints wherever the next one would not overwrite them."""
        for slot in slots:
            if slot.is_parameter and slot.name_in(covered):
                continue
            if (initial := self._initial.get(slot.names[0])) is not None:
                # Covered buffers too: the host has halved them, or replaced the noise schedule.
                slot.assign(initial.to(slot.tensor.device, copy=True))
            elif slot.names[0] in self._zeroed:
                slot.assign(torch.zeros_like(slot.tensor, dtype=_usable(slot.tensor.dtype)))

    def is_as_built(self, slot: Slot) -> bool:
        """Whether it has the values that `reset` would give it."""
        if (initial := self._initial.get(slot.names[0])) is not None:
            return torch.equal(slot.tensor.cpu(), initial.to(slot.tensor.dtype))
        return slot.names[0] not in self._zeroed or not slot.tensor.count_nonzero()

    def outdate_empty_prompt(self) -> None:
        self._empty_prompt_is_stale = True
        self._clip_skip_at_load = getattr(shared.opts, _CLIP_SKIP)

    def refresh_empty_prompt(self, model: Any) -> None:
        """Encodes it as a fresh start would have. Only prompt padding uses it, so other users pay nothing.

        Call it between images only: encoding it switches LoRAs off.
        """
        if not self._empty_prompt_is_stale or not shared.opts.pad_cond_uncond:
            return
        clip_skip = getattr(shared.opts, _CLIP_SKIP)
        shared.opts.data[_CLIP_SKIP] = self._clip_skip_at_load
        try:
            with devices.autocast(), torch.no_grad():
                model.cond_stage_model_empty_prompt = sd_models.get_empty_cond(model)
        finally:
            shared.opts.data[_CLIP_SKIP] = clip_skip
        self._empty_prompt_is_stale = False


MODEL_STATES: "WeakKeyDictionary[Any, ModelState]" = WeakKeyDictionary()


def remove_loras(model: nn.Module, parts: Collection[str]) -> None:
    """The host merges LoRAs into the weights, and a load makes it forget their backups."""
    restore = getattr(sys.modules.get("networks"), "network_restore_weights_from_backup", None)
    if parts and restore is not None:
        with torch.no_grad():
            for name, module in model.named_modules():
                if part_of(f"{name}.") in parts:
                    restore(module)


@contextmanager
def freeing_backups_afterwards(model: nn.Module) -> Iterator[None]:
    """LoRA backups are nearly as large as the model, and handing that much RAM back takes longer than a warm load."""
    backups = [vars(module).get("network_weights_backup") for module in model.modules()]
    try:
        yield
    finally:
        if any(backup is not None for backup in backups):
            threading.Thread(target=backups.clear, name="warmload-free", daemon=False).start()


def _usable(dtype: torch.dtype) -> torch.dtype:
    return torch.float16 if dtype.is_floating_point and dtype.itemsize == 1 else dtype
