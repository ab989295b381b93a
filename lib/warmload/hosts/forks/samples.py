"""Noticing that a host has changed values that it was given."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...system.raw import flat_bytes

_VALUES_PER_TENSOR = 47


class Samples:
    """A few values of each tensor."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._taken = {key: _sample(tensor) for key, tensor in tensors.items()}

    def dtype_of(self, key: str) -> torch.dtype:
        return self._taken[key].dtype

    def first_changed(self, tensors: Mapping[str, Tensor]) -> str | None:
        """The key of a tensor that is no plain cast of the earlier one."""
        pairs = {}
        for key, before in self._taken.items():
            now = _sample(tensors[key])
            pairs[key] = flat_bytes(before.to(now.device, now.dtype)), flat_bytes(now)
        if not pairs:
            return None
        if len({now.device for _, now in pairs.values()}) == 1:  # A GPU is then waited for only once.
            earlier, later = map(torch.cat, zip(*pairs.values(), strict=True))
            if torch.equal(earlier, later):
                return None
        return next((key for key, pair in pairs.items() if not torch.equal(*pair)), None)


def _sample(tensor: Tensor) -> Tensor:
    step = tensor.numel() // _VALUES_PER_TENSOR + 1
    return tensor.detach().reshape(-1)[::step].clone(memory_format=torch.contiguous_format)


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(flat_bytes(tensor.detach().cpu().contiguous()) for tensor in (first, second)))
