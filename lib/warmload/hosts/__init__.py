"""One adapter for each web UI, and the standalone host. Only this package imports a web UI's modules."""

import importlib
from typing import Protocol


class UnsupportedHostError(Exception):
    """The web UI is not one whose loader we know."""


class Adapter(Protocol):
    def install(self) -> None:
        """Takes over the checkpoint loader and registers the callbacks. Safe to repeat."""

    def uninstall(self) -> None:
        """Gives the loader back."""


def find_adapter() -> Adapter:
    """The adapter for the running web UI. It is the same object after Reload UI, so the cache stays warm."""
    # Forks keep A1111's names as dead stubs, so they are ruled out first.
    sd_models = importlib.import_module("modules.sd_models")
    for fork, sign in (("Forge", "forge_model_reload"), ("reForge", "forge_loader"), ("SD.Next", "load_diffuser")):
        if hasattr(sd_models, sign):
            raise UnsupportedHostError(f"it has no adapter for {fork}")

    from .a1111.seams import first_difference

    if difference := first_difference():
        raise UnsupportedHostError(f"this web UI differs from A1111 1.10 ({difference})")

    from .a1111.adapter import ADAPTER

    return ADAPTER
