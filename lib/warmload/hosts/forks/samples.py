"""Noticing that a host has changed values that it was given."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...system.raw import flat_bytes

_VALUES_PER_TENSOR = 47


class Samples:
    """A few values of each tensor."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        groups: dict[object, list[str]] = {}  # One copy for each, since a model has thousands of tensors.
        for key, tensor in tensors.items():
            groups.setdefault((tensor.dtype, tensor.device), []).append(key)
        self._taken = [(keys, _sample([tensors[key] for key in keys])) for keys in groups.values()]

    def first_changed(self, tensors: Mapping[str, Tensor]) -> str | None:
        """The key of a tensor that is no plain cast of the earlier one."""
        for keys, before in self._taken:
            now = [tensors[key] for key in keys]
            if len({(tensor.dtype, tensor.device) for tensor in now}) == 1 and _is_cast_of(before, _sample(now)):
                continue
            for key, tensor, earlier in zip(keys, now, before, strict=True):
                if not _is_cast_of(earlier, _sample([tensor])):
                    return key
        return None


def _sample(tensors: list[Tensor]) -> Tensor:
    """A row for each. They have one dtype and device."""
    dtype = tensors[0].dtype
    with torch.no_grad():
        rows = list(map(_spread_over, tensors))
        if dtype.itemsize == 1:  # Older versions of torch cannot stack fp8 on a GPU.
            rows = [row.view(torch.uint8) for row in rows]
        return torch.stack(rows).view(dtype)


def _spread_over(tensor: Tensor) -> Tensor:
    if (count := tensor.numel()) < _VALUES_PER_TENSOR:
        row = tensor.new_zeros(_VALUES_PER_TENSOR)
        row[:count] = tensor.reshape(-1)
        return row
    step = (count - 1) // (_VALUES_PER_TENSOR - 1)
    return tensor.contiguous().as_strided((_VALUES_PER_TENSOR,), (step,))


def _is_cast_of(before: Tensor, now: Tensor) -> bool:
    return torch.equal(flat_bytes(before.to(now.device, now.dtype)), flat_bytes(now))


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(flat_bytes(tensor.detach().cpu().contiguous()) for tensor in (first, second)))
