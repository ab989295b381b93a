"""The config object that a fork guesses from a checkpoint, as traits that can be compared."""

import inspect
from collections.abc import Mapping
from enum import Enum
from typing import Any

# Every other field counts, since a host may keep any decision there, as Neo does its test of Z-Image for fp16.
_IDLE_FIELDS = ("unet_key_prefix",)  # Where the weights lie in the file.
_MAX_DEPTH = 8


def describe_config(config: Any, prediction: object) -> dict[str, object]:
    """The traits that users know by name come first, since the first that differs is the one they are told."""
    values = {name: getattr(config, name) for name in dir(config) if not name.startswith("__")}
    fields = {
        name: _frozen(value)
        for name, value in values.items()
        if name not in _IDLE_FIELDS and not inspect.ismethod(value)
    }
    return {
        "architecture": (type(config), fields.pop("unet_config"), fields.pop("latent_format")),
        "prediction type": prediction,
        "noise schedule": fields.pop("sampling_settings"),
        **{f"config's {name}": (value,) for name, value in fields.items()},  # A field of None is not a missing one.
    }


def _frozen(value: Any, depth: int = 0) -> object:
    """A copy that compares by value. What cannot be looked into equals only itself."""
    if isinstance(value, str | int | float | Enum | type):
        return value
    if depth > _MAX_DEPTH:
        return object()
    if inspect.isfunction(value):  # Flux 2's latent format makes a new lambda for each config.
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _frozen([captured, value.__defaults__, value.__kwdefaults__], depth + 1)
    if isinstance(value, Mapping):
        return {key: _frozen(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_frozen(item, depth + 1) for item in value]
    if isinstance(value, set):
        return frozenset(value)
    if hasattr(value, "tolist"):  # A tensor or an array.
        return value.dtype, value.tolist()
    if hasattr(value, "__dict__") and not callable(value):
        return type(value), _frozen(vars(value), depth + 1)
    return value
