"""Sparing A1111's LoRAs and ControlNets the random weights that a new layer draws, and that the file then replaces."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ...patches import Function, Wrapper, wrapped


class _LacksWeightsError(Exception):
    """Some layers would keep their initial values."""


def wrappers(current_request: Callable[[], Any]) -> Iterator[Wrapper]:
    if (network := getattr(sys.modules.get("scripts.cldm"), "PlugableControlModel", None)) is not None:
        yield network, "__init__", partial(_construct_controlnet, current_request)
    if hasattr(lora := getattr(sys.modules.get("network_lora"), "NetworkModuleLora", None), "create_module"):
        yield sys.modules["modules.extra_networks"], "activate", partial(_activate_loras, lora)


def _seeds_before_drawing(p: Any) -> bool:
    """The VAE's encoder draws from torch's generator too, so numbers that are left undrawn can change an image."""
    if p is None or getattr(p, "firstpass_image", None) is not None:
        return False
    if (rng := getattr(p, "rng", None)) is None:  # img2img encodes its images before it has one.
        return not hasattr(p, "init_images")
    return bool(getattr(rng, "is_first", False))


@contextmanager
def _left_blank() -> Iterator[set[nn.Module]]:
    """Gives the layers that have drawn nothing."""

    def skip(reset_parameters: Function, layer: nn.Module) -> None:
        blank.add(layer)

    blank = set[nn.Module]()
    with wrapped(nn.Linear, "reset_parameters", skip), wrapped(nn.modules.conv._ConvNd, "reset_parameters", skip):
        yield blank


def _construct_controlnet(
    current_request: Callable[[], Any], original: Function, network: nn.Module, *args: Any, **kwargs: Any
) -> None:
    def load(load_state_dict: Function, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        for path, layer in module.named_modules():
            if all(key in state_dict for key, _ in layer.named_parameters(path, recurse=False)):
                blank.discard(layer)
        if blank:
            raise _LacksWeightsError  # Before any memory is touched.
        return load_state_dict(module, state_dict, *args, **kwargs)

    has_weights = (args[1] if args[1:] else kwargs.get("state_dict")) is not None
    if has_weights and _seeds_before_drawing(current_request()):
        with suppress(_LacksWeightsError), _left_blank() as blank, wrapped(nn.Module, "load_state_dict", load):
            original(network, *args, **kwargs)
            if not blank:
                return
    original(network, *args, **kwargs)


def _activate_loras(lora: Any, original: Function, p: Any, *args: Any, **kwargs: Any) -> Any:
    if not _seeds_before_drawing(p) or torch.is_inference_mode_enabled():  # That mode counts no writes.
        return original(p, *args, **kwargs)
    with wrapped(lora, "create_module", _create_lora_layer):
        return original(p, *args, **kwargs)


def _create_lora_layer(original: Function, *args: Any, **kwargs: Any) -> Any:
    with _left_blank() as blank:
        layer = original(*args, **kwargs)
    is_written = all(weight._version for each in blank for weight in each.parameters())
    return layer if is_written else original(*args, **kwargs)
