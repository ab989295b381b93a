"""What a host would build from a selection, learnt by rehearsing its load on placeholders."""

import inspect
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from ...system.identity import FileIdentity
from .placeholders import PartWeights, files_of, plan_weights

# Some files have these and some do not. No image depends on them.
_UNUSED_ENDINGS = ("position_ids", "logit_scale")
_UNUSED_BEGINNINGS = ("loss.", "model_ema.")
# Every other field of a config counts. A host may keep any decision there, as Neo does its test of Z-Image for fp16.
_IDLE_FIELDS = ("unet_key_prefix",)  # Where the weights lie in the file.
_MAX_DEPTH = 8


class NotReusableError(Exception):
    """A model cannot be overwritten. The text follows "because"."""


class Design:
    """The weights of each part of a model, and its `traits`.

    Those are all else that construction depends on, each under the words that a user is told.
    """

    def __init__(self, parts: Mapping[str, Mapping[str, Any]], traits: dict[str, object]) -> None:
        self.parts = {name: plan_used_weights(state_dict) for name, state_dict in parts.items() if state_dict}
        shapes = {name: {key: weight.shape for key, weight in part.items()} for name, part in self.parts.items()}
        self.traits = traits | {"set of layers": shapes}

    def parts_from(self, file: FileIdentity) -> int:
        return sum(file in files_of(weights) for weights in self.parts.values())


def main_dtypes(weights: PartWeights) -> tuple[torch.dtype, torch.dtype]:
    """A part's commonest dtype. Hosts count either tensors or elements."""
    elements: Counter[torch.dtype] = Counter()
    for weight in weights.values():
        elements[weight.dtype] += weight.shape.numel()
    tensors = Counter(weight.dtype for weight in weights.values())
    return tensors.most_common(1)[0][0], elements.most_common(1)[0][0]


def plan_used_weights(state_dict: Mapping[str, Any]) -> PartWeights:
    return plan_weights({key: value for key, value in state_dict.items() if not is_unused(key)})


def is_unused(key: str) -> bool:
    return key.endswith(_UNUSED_ENDINGS) or key.startswith(_UNUSED_BEGINNINGS)


def describe_config(config: Any, prediction: object) -> dict[str, object]:
    """The config object that a fork guesses from a checkpoint, as traits that can be compared.

    Those that users know by name come first, since the first that differs is the one they are told.
    """
    values = {name: getattr(config, name) for name in dir(config) if not name.startswith("__")}
    fields = {
        name: frozen(value)
        for name, value in values.items()
        if name not in _IDLE_FIELDS and not inspect.ismethod(value)
    }
    return {
        "architecture": (type(config), fields.pop("unet_config"), fields.pop("latent_format")),
        "prediction type": prediction,
        "noise schedule": fields.pop("sampling_settings"),
        **{f"config's {name}": (value,) for name, value in fields.items()},  # A field of None is not a missing one.
    }


def frozen(value: Any, depth: int = 0) -> object:
    """A copy that compares by value. What cannot be looked into equals only itself."""
    if isinstance(value, str | int | float | Enum | type):
        return value
    if depth > _MAX_DEPTH:
        return object()
    if inspect.isfunction(value):  # Flux 2's latent format makes a new lambda for each config.
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, frozen([captured, value.__defaults__, value.__kwdefaults__], depth + 1)
    if isinstance(value, Mapping):
        return {key: frozen(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [frozen(item, depth + 1) for item in value]
    if isinstance(value, set):
        return frozenset(value)
    if hasattr(value, "tolist"):  # A tensor or an array.
        return value.dtype, value.tolist()
    if hasattr(value, "__dict__") and not callable(value):
        return type(value), frozen(vars(value), depth + 1)
    return value
