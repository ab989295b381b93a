"""Sparing sd-webui-controlnet the random weights that it draws for a new model, and overwrites at once."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from ...patches import Function, Wrapper, wrapped


class _LacksWeightsError(Exception):
    """Some layers would keep their initial values."""


def wrappers() -> Iterator[Wrapper]:
    if (network := getattr(sys.modules.get("scripts.cldm"), "PlugableControlModel", None)) is not None:
        yield network, "__init__", _construct


def _construct(original: Function, network: nn.Module, *args: Any, **kwargs: Any) -> None:
    if (args[1] if args[1:] else kwargs.get("state_dict")) is not None:
        with suppress(_LacksWeightsError):
            _construct_blank(partial(original, network, *args, **kwargs))
            return
    original(network, *args, **kwargs)


def _construct_blank(construct: Callable[[], None]) -> None:
    def skip(reset_parameters: Function, layer: nn.Module) -> None:
        if threading.get_ident() == builder:
            blank.add(layer)
        else:
            reset_parameters(layer)

    def load(load_state_dict: Function, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == builder:
            for path, layer in module.named_modules():
                if all(key in state_dict for key, _ in layer.named_parameters(path, recurse=False)):
                    blank.discard(layer)
            if blank:
                raise _LacksWeightsError  # Before any memory is touched.
        return load_state_dict(module, state_dict, *args, **kwargs)

    builder, blank = threading.get_ident(), set[nn.Module]()
    with (
        wrapped(nn.Linear, "reset_parameters", skip),
        wrapped(nn.modules.conv._ConvNd, "reset_parameters", skip),
        wrapped(nn.Module, "load_state_dict", load),
    ):
        construct()
    if blank:
        raise _LacksWeightsError
