"""What a model was like when it was built, so that a used one can be made as good as new."""

from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...system.identity import FileIdentity
from ...transfer.slots import Slot, slots_of
from ..webui.structure import Structure

_SMALL_ELEMENTS = 1 << 16  # Schedules, norms and position ids. Larger tensors are built uninitialised.


class Blueprint:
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
        self.empty_prompt_is_stale = False
        self.clip_skip_at_load: object = None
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


BLUEPRINTS: "WeakKeyDictionary[Any, Blueprint]" = WeakKeyDictionary()


def _usable(dtype: torch.dtype) -> torch.dtype:
    return torch.float16 if dtype.is_floating_point and dtype.itemsize == 1 else dtype
