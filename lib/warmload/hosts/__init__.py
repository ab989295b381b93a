"""One adapter for each web UI, and the standalone host. Only this package imports a web UI's modules."""

import importlib
import sys
from types import ModuleType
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
    sd_models = importlib.import_module("modules.sd_models")
    adapter: Adapter = importlib.import_module(f".{_host_of(sd_models)}.adapter", __name__).ADAPTER
    return adapter


def _host_of(sd_models: ModuleType) -> str:
    # Forks keep A1111's names as dead stubs, so they are ruled out first.
    if hasattr(sd_models, "forge_model_reload"):
        # Only Neo's memory manager has this. An unknown fork's seams decide how far its adapter goes.
        return "neo" if hasattr(sys.modules.get("backend.memory_management"), "cleanup_models_gc") else "forge"
    if hasattr(getattr(sd_models, "forge_loader", None), "load_model_for_a1111"):
        return "reforge"
    if hasattr(sd_models, "load_diffuser"):
        raise UnsupportedHostError("it has no adapter for SD.Next")

    from .a1111.seams import SEAMS
    from .webui.seams import first_difference

    if difference := first_difference(SEAMS):
        raise UnsupportedHostError(f"this web UI differs from A1111 1.10 ({difference})")
    return "a1111"
