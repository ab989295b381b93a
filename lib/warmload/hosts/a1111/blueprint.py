"""What a model was like when it was built, so that a used one can be made as good as new."""

import sys
from collections.abc import Collection, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...checkpoint.contents import part_of
from ...checkpoint.identity import FileIdentity
from ...loading.slots import Slot, slots_of

_SMALL_ELEMENTS = 1 << 16  # Schedules, norms and position ids. Larger tensors are built uninitialised.
_HARMLESS_HOOK_PACKAGES = ("modules", "tomesd")


class Blueprint:
    def __init__(self, model: nn.Module) -> None:
        """Call it on a model that has had no weights yet."""
        slots = slots_of(model)
        self.shapes = {name: tuple(slot.tensor.shape) for slot in slots for name in slot.names}
        self.file: FileIdentity | None = None  # None unless the weights are whole and known to be this file's.
        self.damaged = False
        self.part_owners: dict[str, str] = {}
        self.empty_prompt_is_stale = False
        self.clip_skip_at_load: object = None
        self._zeroed = {slot.names[0] for slot in slots if slot.tensor.is_meta}
        self._initial: dict[str, Tensor] = {
            slot.names[0]: slot.tensor.detach().to("cpu", copy=True)
            for slot in slots
            if not slot.tensor.is_meta and slot.tensor.numel() <= _SMALL_ELEMENTS
        }
        self._places, self._hooks = _structure(model)

    def is_altered(self, model: nn.Module) -> bool:
        """Whether an extension has replaced layers or left hooks, which a new model would not have."""
        places, hooks = _structure(model)
        return places != self._places or not hooks <= self._hooks

    def reset(self, slots: list[Slot], covered: Collection[str], inherited_parts: Collection[str]) -> None:
        """Undoes the earlier checkpoints wherever the next one would not overwrite them."""
        for slot in slots:
            name = slot.names[0]
            if (slot.is_parameter and slot.name_in(covered)) or (inherited_parts and part_of(name) in inherited_parts):
                continue
            if name in self._zeroed:
                slot.assign(torch.zeros_like(slot.tensor, dtype=_usable(slot.tensor.dtype)))
            elif name in self._initial:
                # Covered buffers too: the host has halved them, or replaced the noise schedule.
                slot.assign(self._initial[name].to(slot.tensor.device, copy=True))


BLUEPRINTS: "WeakKeyDictionary[Any, Blueprint]" = WeakKeyDictionary()


def remove_loras(model: nn.Module, parts: Collection[str]) -> None:
    """The host merges LoRAs into the weights, and a load makes it forget their backups."""
    restore = getattr(sys.modules.get("networks"), "network_restore_weights_from_backup", None)
    if parts and restore is not None:
        with torch.no_grad():
            for name, module in model.named_modules():
                if part_of(f"{name}.") in parts:
                    restore(module)


def _usable(dtype: torch.dtype) -> torch.dtype:
    return torch.float16 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def _structure(model: nn.Module) -> tuple[set[tuple[int, str]], set[int]]:
    """Where the parameters live, and the foreign hooks. Neither changes when the host hijacks the model."""
    places: set[tuple[int, str]] = set()
    hooks: set[int] = set()
    for module in _all_modules(model):
        places.update((id(module), name) for name, tensor in module._parameters.items() if tensor is not None)
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in table.items():
                if str(getattr(hook, "__module__", "")).partition(".")[0] not in _HARMLESS_HOOK_PACKAGES:
                    hooks.add(key)
    return places, hooks


def _all_modules(model: nn.Module) -> Iterator[nn.Module]:
    """`model.modules()` at a fraction of the cost, which matters in a switch of a tenth of a second."""
    waiting = [model]
    while waiting:
        module = waiting.pop()
        yield module
        waiting += [child for child in module._modules.values() if child is not None]
