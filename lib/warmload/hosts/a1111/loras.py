"""The backups that the host keeps of weights into which it has merged LoRAs."""

import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ...formats.contents import part_of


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
    """They are nearly as large as the model, and handing that much RAM back takes longer than a warm load."""
    backups = [vars(module).get("network_weights_backup") for module in model.modules()]
    try:
        yield
    finally:
        if any(backup is not None for backup in backups):
            threading.Thread(target=backups.clear, name="warmload-free", daemon=False).start()
