"""Sparing a fork's new ControlNet the copy into fresh RAM, which takes longer than its read from the cache."""

import sys
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...system.arena import ARENA
from ...transfer.slots import swap_storage
from ..patches import Function, Wrapper, wrapped
from ..webui import settings
from ..webui.add_ons.requests import FORKS_CONTROLNETS
from .layers import Place, partition


def wrappers(switch_lock: threading.RLock) -> Iterator[Wrapper]:
    patcher = getattr(sys.modules.get(FORKS_CONTROLNETS), "ControlNetPatcher", None)
    if hasattr(patcher, "try_build_from_state_dict"):
        yield patcher, "try_build_from_state_dict", partial(_build, switch_lock)


def _build(switch_lock: threading.RLock, original: Function, *args: Any, **kwargs: Any) -> Any:
    if not settings.is_enabled():
        return original(*args, **kwargs)
    with switch_lock, ARENA.recycling(), wrapped(nn.Module, "load_state_dict", partial(_load, threading.get_ident())):
        return original(*args, **kwargs)


def _load(builder: int, original: Function, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """torch skips the copy into a weight that already lies where its values do."""
    if threading.get_ident() == builder:
        _place_weights(module, state_dict)
    return original(module, state_dict, *args, **kwargs)


def _place_weights(module: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """The host drops the state dict afterwards. A mapped file must not outlive that, so its tensors are copied."""
    adopted: set[int] = set()
    for key, place in partition(module):
        given = state_dict.get(key)
        if not isinstance(place, Place) or type(given) is not Tensor or not _are_alike(weight := place.tensor, given):
            continue
        storage = given.untyped_storage()
        is_private = storage.resizable() and storage.nbytes() == given.nbytes and given.data_ptr() not in adopted
        if is_private and given.dtype == weight.dtype:
            adopted.add(given.data_ptr())
            swap_storage(weight, given)
        elif ARENA.is_open:
            swap_storage(weight, ARENA.empty(weight.shape, weight.dtype, weight.device, weight.stride()))


def _are_alike(weight: Tensor, given: Tensor) -> bool:
    first, second = ((each.is_cpu, each.shape, each.stride(), each.is_inference()) for each in (weight, given))
    return type(weight) is nn.Parameter and weight.is_cpu and first == second
