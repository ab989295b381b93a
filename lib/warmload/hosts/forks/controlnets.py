"""A fork's new ControlNet takes over the tensors that were read for it, and so is spared a copy into fresh RAM."""

import sys
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...formats.header import Header
from ...system.arena import ARENA
from ...transfer.slots import swap_storage
from ..patches import Function, Wrapper, wrapped
from ..webui import settings
from ..webui.add_ons.requests import FORKS_CONTROLNETS
from .layers import Place, partition

_FIRST_KEYS = ("zero_convs.0.0.weight", "control_model.zero_convs.0.0.weight", "controlnet_down_blocks.0.weight")
_OF_CONTROL_LORAS = "lora_controlnet"  # The host keeps their state dict as it is.


def wrappers() -> Iterator[Wrapper]:
    if (patcher := _patcher()) is not None:
        yield patcher, "try_build_from_state_dict", _build


def will_adopt(memory_manager: str, header: Header) -> bool:
    """Whether it is a whole ControlNet, in the dtype that the host builds one in."""
    first = next((header.tensors[key] for key in _FIRST_KEYS if key in header.tensors), None)
    if first is None or _OF_CONTROL_LORAS in header.tensors or _patcher() is None:
        return False
    unet_dtype = getattr(sys.modules.get(memory_manager), "unet_dtype", None)
    return unet_dtype is not None and first.dtype == unet_dtype()


def _patcher() -> Any:
    patcher = getattr(sys.modules.get(FORKS_CONTROLNETS), "ControlNetPatcher", None)
    return patcher if hasattr(patcher, "try_build_from_state_dict") else None


def _build(original: Function, *args: Any, **kwargs: Any) -> Any:
    if not settings.is_enabled():
        return original(*args, **kwargs)
    with wrapped(nn.Module, "load_state_dict", partial(_load, threading.get_ident())):
        return original(*args, **kwargs)


def _load(builder: int, original: Function, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """torch skips the copy into a weight that already lies where its values do."""
    if threading.get_ident() == builder:
        _adopt(module, state_dict)
    return original(module, state_dict, *args, **kwargs)


def _adopt(module: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """The host drops the state dict afterwards."""
    taken: set[int] = set()
    for key, place in partition(module):
        given = state_dict.get(key)
        if isinstance(place, Place) and type(given) is Tensor and _are_alike(place.tensor, given):
            if given.data_ptr() not in taken and _is_private(given):
                swap_storage(place.tensor, given)
            taken.add(given.data_ptr())


def _are_alike(weight: Tensor, given: Tensor) -> bool:
    first, second = ((t.device, t.dtype, t.shape, t.stride(), t.is_inference()) for t in (weight, given))
    return type(weight) is nn.Parameter and weight.is_cpu and first == second


def _is_private(tensor: Tensor) -> bool:
    """A mapped file must not stay so for the model's life."""
    storage = tensor.untyped_storage()
    return storage.nbytes() == tensor.nbytes and (storage.resizable() or ARENA.holds(tensor))
