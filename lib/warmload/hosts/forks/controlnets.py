"""A fork's new ControlNet takes over the tensors that were read for it, and so is spared a copy into fresh RAM."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from ...formats.header import Header
from ...system.arena import ALIGNMENT, ARENA
from ...transfer.slots import swap_storage
from ..patches import Function, Wrapper, wrapped
from ..webui import settings
from ..webui.add_ons.requests import FORKS_CONTROLNETS
from .layers import CustomLayer, Place, partition

_FIRST_KEYS = ("zero_convs.0.0.weight", "control_model.zero_convs.0.0.weight", "controlnet_down_blocks.0.weight")
_OF_CONTROL_LORAS = "lora_controlnet"  # The host keeps their state dict as it is.


def wrappers(private: Mapping[int, Tensor], *, copies_all: bool) -> Iterator[Wrapper]:
    """Where the host `copies_all`, only the `private` tensors, by id, are taken over, so that no file stays mapped.

    Forge's own linear layers keep it mapped anyway. A T2I adapter has none.
    """
    if (patcher := _patcher()) is not None:
        yield patcher, "try_build_from_state_dict", partial(_build, private, copies_all)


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


def _build(private: Mapping[int, Tensor], copies_all: bool, original: Function, *args: Any, **kwargs: Any) -> Any:
    def load(load_state_dict: Function, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        places = dict(partition(module))
        weights = {key: place.tensor for key, place in places.items() if _gets(place, state_dict.get(key))}
        stays_mapped = not copies_all and any(isinstance(place, CustomLayer) for place in places.values())
        keys = [key for key in weights if stays_mapped or id(state_dict[key]) in private]
        copied = _adopt(weights, {key: state_dict[key] for key in keys})
        if not copied and len(weights) == len(places) == len(state_dict):
            return _IncompatibleKeys([], [])  # torch would go through every name for each layer.
        if copies_all and ARENA.is_in_use:  # On a CPU, Forge never frees one.
            _move_to_arena(copied)
        return load_state_dict(module, state_dict, *args, **kwargs)  # It skips the copy of a weight onto itself.

    with wrapped(nn.Module, "load_state_dict", load) if settings.is_enabled() else nullcontext():
        return original(*args, **kwargs)


def _gets(place: object, given: object) -> TypeGuard[Place]:
    """Whether torch would simply copy all of it into a weight in RAM."""
    if not isinstance(place, Place) or type(given) is not Tensor or type(weight := place.tensor) is not nn.Parameter:
        return False
    return weight.is_cpu and weight.is_contiguous() and weight.shape == given.shape


def _adopt(weights: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the weights that have not taken their tensor. The host drops its state dict afterwards."""
    left, taken = dict(weights), set[int]()
    for key, given in tensors.items():
        is_alone = given.data_ptr() not in taken and given.untyped_storage().nbytes() == given.nbytes
        # MKL's sums depend on the alignment, and a file does not keep it.
        is_aligned = given.data_ptr() % (ALIGNMENT if given.dtype == torch.float32 else given.element_size()) == 0
        if is_alone and is_aligned and _are_alike(weights[key], given) and swap_storage(weights[key], given):
            taken.add(given.data_ptr())
            del left[key]
    return left


def _move_to_arena(weights: Mapping[str, Tensor]) -> None:
    """On a CPU, stock builds in the gaps that its model has left in the heap. Ours lies elsewhere, and leaves none."""
    for key, room in ARENA.empty_all({key: (each.shape, each.dtype) for key, each in weights.items()}).items():
        if _are_alike(weights[key], room):
            swap_storage(weights[key], room)


def _are_alike(weight: Tensor, given: Tensor) -> bool:
    first, second = ((t.device, t.dtype, t.stride(), t.is_inference()) for t in (weight, given))
    return first == second
