"""Giving way before a web UI moves weights from the GPU into RAM."""

from torch import nn

from ...store.ram import RamStore


def make_room(store: RamStore, module: nn.Module, at_most_bytes: float | None = None) -> None:
    if store.held_bytes:
        on_gpu = (weight for weight in module.parameters() if not (weight.is_cpu or weight.is_meta))
        if nbytes := sum(weight.numel() * weight.element_size() for weight in on_gpu):
            store.refresh_budget(int(min(nbytes, at_most_bytes or nbytes)))
