"""The web UIs, and the standalone host. Only this package imports a web UI's modules."""

import importlib
import sys
from typing import TYPE_CHECKING

from .specs import A1111, SPECS, HostSpec
from .webui.seams import first_difference

if TYPE_CHECKING:
    from .webui.adapter import Adapter


class UnsupportedHostError(Exception):
    """The web UI is not one whose loader we know."""


def find_adapter() -> "Adapter":
    """The adapter for the running web UI. It is the same object after Reload UI, so the cache stays warm."""
    spec = running_spec()
    if spec is A1111:  # Any web UI that is none of the forks is taken for it, so it must prove to be.
        if _exists("modules.sd_models:load_diffuser"):
            raise UnsupportedHostError("it has no adapter for SD.Next")
        if difference := first_difference(spec.seams):
            raise UnsupportedHostError(f"this web UI differs from A1111 1.10 ({difference})")

    from .webui.adapter import adapter_for

    return adapter_for(spec)


def running_spec() -> HostSpec:
    importlib.import_module("modules.sd_models")
    return next(spec for spec in SPECS if all(map(_exists, spec.detected_by)))


def _exists(name: str) -> bool:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            return False
        found = getattr(found, attribute)
    return True
