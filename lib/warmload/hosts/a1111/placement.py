"""Giving each weight its final device and precision before its bytes arrive."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from modules import devices, sd_models, shared

from ...transfer.slots import Slot


def loading_dtype(slot: Slot) -> torch.dtype:
    """The precision that the host is about to apply, which makes its own conversion a no-op.

    fp8 storage and a VAE that was widened after NaNs both start from this, as on a fresh start.
    """
    if not slot.is_parameter or not slot.tensor.is_floating_point():
        return slot.tensor.dtype
    options = shared.cmd_opts
    keeps_full = options.no_half or (options.no_half_vae and slot.names[0].startswith("first_stage_model."))
    return torch.float32 if keeps_full else torch.float16


def place_new(model: Any, slots: list[Slot]) -> None:
    device = sd_models.model_target_device(model)  # The CPU under medvram and lowvram.
    for slot in slots:
        if slot.is_parameter:
            slot.assign(slot.empty(device, loading_dtype(slot)))


def place_used(model: Any, overwritten: list[Slot], kept: list[Slot]) -> None:
    """Storage stays where it is unless its precision must change.

    Then it moves to RAM, so that widening fp8 cannot overflow VRAM, and the host uploads it
    again afterwards. It never does so for a low-VRAM model, whose large parts are in RAM anyway.
    """
    for slots, keep_values in ((overwritten, False), (kept, True)):
        for slot in slots:
            dtype = loading_dtype(slot)
            if slot.tensor.dtype != dtype:
                device = slot.tensor.device if model.lowvram else devices.cpu
                slot.assign(slot.tensor.detach().to(device, dtype) if keep_values else slot.empty(device, dtype))


@contextmanager
def freeing_vram(model: Any) -> Iterator[None]:
    """Around the host's discarding of a model, which only swaps in new Parameters.

    Whoever still held an old one would hold its VRAM, since we skip the copy to RAM that comes first.
    """
    resident = [parameter for parameter in model.parameters() if not (parameter.is_cpu or parameter.is_meta)]
    yield
    for parameter in resident:
        parameter.data = parameter.new_empty(0)
    devices.torch_gc()
