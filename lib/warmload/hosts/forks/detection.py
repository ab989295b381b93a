"""Shortening a fork's detection of an architecture, which goes through every name for each block of a model."""

import ast
import copy
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..patches import Function, Wrapper
from ..webui.seams import definitions, first_difference

_MODULES = (
    "huggingface_guess.detection",
    "modules_forge.packages.huggingface_guess.detection",  # Neo imports it a second time, for ControlNets.
    "ldm_patched.modules.model_detection",
)
_FIRST_KEY_OF_UNETS = "input_blocks.0.0.weight"  # Newer families are quick to detect, some by their values.
_REMEMBERED = 12


class _Detected(NamedTuple):
    """A UNet's config, and all that the host looked at to find it."""

    question: object  # The names of the tensors, and the other arguments.
    shapes: dict[str, Any]
    config: Any


class _Shapes(Mapping[str, Any]):
    """A state dict that shows nothing of a tensor but its shape."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.shown: dict[str, Any] = {}
        self._tensors = tensors

    def __getitem__(self, name: str) -> Any:
        return SimpleNamespace(shape=self.shown.setdefault(name, self._tensors[name].shape))

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def wrappers() -> Iterator[Wrapper]:
    for name in filter(sys.modules.get, _MODULES):
        if _counts_by_prefix(name):
            yield sys.modules[name], "count_blocks", _count_among_candidates
        if not first_difference({name: {"detect_unet_config": "state_dict, key_prefix, ..."}}):
            yield sys.modules[name], "detect_unet_config", partial(_detect_once, deque(maxlen=_REMEMBERED))


def _detect_once(
    known: deque[_Detected], original: Function, state_dict: Any, key_prefix: str, *args: Any, **kwargs: Any
) -> Any:
    if key_prefix + _FIRST_KEY_OF_UNETS not in state_dict:
        return original(state_dict, key_prefix, *args, **kwargs)
    question = (list(state_dict), key_prefix, args, kwargs)
    for each in list(known):
        if each.question == question and all(state_dict[name].shape == shape for name, shape in each.shapes.items()):
            return copy.deepcopy(each.config)
    try:
        config = original(shapes := _Shapes(state_dict), key_prefix, *args, **kwargs)
    except Exception:  # It needs more than shapes, or has an error of its own to raise.
        return original(state_dict, key_prefix, *args, **kwargs)
    known.appendleft(_Detected(copy.deepcopy(question), shapes.shown, copy.deepcopy(config)))
    return config


def _count_among_candidates(original: Function, state_dict_keys: Iterable[str], prefix_string: str) -> int:
    start = prefix_string.partition("{")[0].partition("}")[0]
    return int(original([key for key in state_dict_keys if key.startswith(start)], prefix_string))


def _counts_by_prefix(module_name: str) -> bool:
    if first_difference({module_name: {"count_blocks": "state_dict_keys, prefix_string"}}):
        return False
    source = ast.unparse(definitions(module_name)["count_blocks"])
    return ".startswith(prefix_string.format(count))" in source and source.count("state_dict_keys") == 2
