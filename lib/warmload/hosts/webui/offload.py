"""Giving way before a web UI moves weights from the GPU into RAM."""

from torch import nn

from ...store.ram import RamStore
from .structure import bytes_by_device


def make_room(store: RamStore, module: nn.Module, at_most_bytes: float | None = None) -> None:
    by_device = bytes_by_device(module) if store.held_bytes else {}
    if nbytes := sum(each for device, each in by_device.items() if device not in ("cpu", "meta")):
        store.refresh_budget(int(min(nbytes, at_most_bytes or nbytes)))
