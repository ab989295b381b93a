"""The places in a module that hold its weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..common.errors import CheckpointError
from ..system.arena import ARENA

Shape = tuple[int, ...]


@dataclass(eq=False)
class Slot:
    """One parameter or buffer. Tied weights are one slot with several names."""

    tensor: Tensor
    names: list[str] = field(default_factory=list)
    places: list[tuple[dict[str, Tensor | None], str]] = field(default_factory=list)

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    def name_in(self, available: Collection[str]) -> str | None:
        """The last of its names that is available, which is the one `load_state_dict` leaves in it."""
        return next((name for name in reversed(self.names) if name in available), None)

    def empty(self, device: torch.device | str, dtype: torch.dtype) -> Tensor:
        """New storage with this slot's shape and memory format."""
        if self.tensor.is_contiguous():  # The first empty_like of a meta tensor imports sympy, which takes a second.
            return ARENA.empty(self.tensor.shape, dtype, torch.device(device))
        return torch.empty_like(self.tensor, device=device, dtype=dtype, requires_grad=False)

    def assign(self, data: Tensor) -> None:
        """Swaps in other storage, keeping ties, and the Parameter object too where torch allows."""
        old = self.tensor
        if swap_storage(old, data):
            self.put(old)
        else:
            self.put(nn.Parameter(data, old.requires_grad) if self.is_parameter else data)

    def put(self, tensor: Tensor) -> None:
        self.tensor = tensor
        for table, attribute in self.places:
            table[attribute] = tensor


def swap_storage(tensor: Tensor, data: Tensor) -> bool:
    """False, with nothing changed, unless it is a Parameter that torch lets take such data."""
    if can_swap := isinstance(tensor, nn.Parameter) and torch._has_compatible_shallow_copy_type(tensor, data):
        tensor.data = data
    return can_swap


def slots_of(module: nn.Module, *, unsaved_buffers: bool = False) -> list[Slot]:
    """Everything that `module.state_dict()` would list, and on request the other buffers."""
    slots: dict[int, Slot] = {}
    table: dict[str, Tensor | None]
    # No recursive closure here: its cycle would hold a discarded model's VRAM until the next collection.
    for path, owner in module.named_modules(remove_duplicate=False):
        for table in (owner._parameters, owner._buffers):  # type: ignore[assignment]
            for attribute, tensor in table.items():
                if tensor is not None and (unsaved_buffers or attribute not in owner._non_persistent_buffers_set):
                    slot = slots.setdefault(id(tensor), Slot(tensor))
                    slot.names.append(f"{path}.{attribute}" if path else attribute)
                    slot.places.append((table, attribute))
    return list(slots.values())


def cut_ties(slots: list[Slot]) -> list[list[Slot]]:
    """Groups that were tied until accelerate's `init_empty_weights` gave each its own Parameter."""
    groups: dict[object, list[Slot]] = {}
    for slot in slots:
        if (tensor := slot.tensor).is_meta:
            view = (tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride())
            groups.setdefault(view, []).append(slot)
    return [group for group in groups.values() if len(group) > 1]


def retie(group: list[Slot]) -> None:
    """Ties them to the one that was loaded, unless the file gave them other values."""
    loaded = next((slot.tensor for slot in group if not slot.tensor.is_meta), None)
    if loaded is None:
        return
    for slot in group:
        if slot.tensor is not loaded and (slot.tensor.is_meta or torch.equal(slot.tensor, loaded)):
            slot.put(loaded)


def misfits(stored: Mapping[str, Shape], expected: Mapping[str, Shape]) -> list[str]:
    """The names that both have, with different shapes. Like torch, a scalar accepts a 1-vector."""
    return [
        name
        for name, shape in expected.items()
        if name in stored and stored[name] != shape and (stored[name], shape) != ((1,), ())
    ]


def require_fit(file_name: str, stored: Mapping[str, Shape], expected: Mapping[str, Shape]) -> None:
    if wrong := misfits(stored, expected):
        name = wrong[0]
        others = f" ({len(wrong) - 1} more differ)" if len(wrong) > 1 else ""
        raise CheckpointError(
            f"{file_name} does not fit the model: {name} has the shape {list(stored[name])} in the file and "
            f"{list(expected[name])} in the model{others}. It was made for another architecture or config."
        )
