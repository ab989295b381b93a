"""The package at a tenth of its sizes and waits. A model of a megabyte then still crosses reads and blocks."""

import importlib
import sys

from warmload.common.units import KIB
from warmload.transfer import spans

SPAN_BYTES = 400 * KIB
BUFFER_BYTES = 2 * SPAN_BYTES + 16 * KIB
_SIZES = {
    "SPAN_BYTES": SPAN_BYTES,
    "BUFFER_BYTES": BUFFER_BYTES,
    "BLOCK_BYTES": 16 * SPAN_BYTES,
    "_BRIDGE_BYTES": 100 * KIB,
    "_SHAPE": (10, 2048, 3, 3),  # Of the self-check.
}
_WAITS = {
    "_TICK_SECONDS": 0.03,
    "_QUIET_SECONDS": 0.02,
    "POLL_SECONDS": 0.3,
    "SETTLE_SECONDS": 0.15,
    "_STAGING_SECONDS": 0.3,
}


def set_everywhere(monkeypatch, name, value):
    """Each module of the package that imports a constant has its own copy."""
    modules = [module for path, module in sys.modules.copy().items() if path.startswith("warmload.")]
    owners = [module for module in modules if name in vars(module)]
    assert owners, f"The package no longer has {name}."
    for module in owners:
        monkeypatch.setattr(module, name, value)


def hasten(monkeypatch):
    importlib.import_module("warmload.manager.manager")
    for name, value in _WAITS.items():
        set_everywhere(monkeypatch, name, value)


def shrink(monkeypatch):
    for name, value in _SIZES.items():
        set_everywhere(monkeypatch, name, value)
    monkeypatch.setitem(spans.plan_spans.__kwdefaults__, "span_bytes", SPAN_BYTES)
    monkeypatch.setattr("warmload.transfer.buffers._idle", [])
