"""A fork's new ControlNet takes over the tensors that were read for it, and so is spared a copy into fresh RAM."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from ...formats.header import Header
from ...transfer.slots import swap_storage
from ..patches import Function, Wrapper, wrapped
from ..webui.add_ons.requests import FORKS_CONTROLNETS
from .layers import Place, partition

_FIRST_KEYS = ("zero_convs.0.0.weight", "control_model.zero_convs.0.0.weight", "controlnet_down_blocks.0.weight")
_OF_CONTROL_LORAS = "lora_controlnet"  # The host keeps their state dict as it is.


def wrappers(private: Mapping[int, Tensor]) -> Iterator[Wrapper]:
    """Only the `private` tensors, by id, are taken over. A mapped file must not stay so for the model's life."""
    if (patcher := _patcher()) is not None:
        yield patcher, "try_build_from_state_dict", partial(_build, private)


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


def _build(private: Mapping[int, Tensor], original: Function, *args: Any, **kwargs: Any) -> Any:
    def load(load_state_dict: Function, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == builder:
            tensors = {key: tensor for key, tensor in state_dict.items() if id(tensor) in private}
            if _adopt(module, tensors) == len(state_dict):  # torch would go through every name for each layer.
                return _IncompatibleKeys([], [])
        return load_state_dict(module, state_dict, *args, **kwargs)  # It skips the copy of a weight onto itself.

    builder = threading.get_ident()
    with wrapped(nn.Module, "load_state_dict", load) if private else nullcontext():
        return original(*args, **kwargs)


def _adopt(module: nn.Module, tensors: Mapping[str, Tensor]) -> int | None:
    """Returns the count of weights if each has taken its tensor. The host drops its state dict afterwards."""
    places, taken = dict(partition(module)), set[int]()
    for key, place in places.items():
        if isinstance(place, Place) and (given := tensors.get(key)) is not None and _are_alike(place.tensor, given):
            is_alone = given.data_ptr() not in taken and given.untyped_storage().nbytes() == given.nbytes
            if is_alone and swap_storage(place.tensor, given):  # In a pickle, tensors may share their storage.
                taken.add(given.data_ptr())
    return len(places) if len(taken) == len(places) else None


def _are_alike(weight: Tensor, given: Tensor) -> bool:
    first, second = ((t.device, t.dtype, t.shape, t.stride(), t.is_inference()) for t in (weight, given))
    return type(weight) is nn.Parameter and weight.is_cpu and first == second
