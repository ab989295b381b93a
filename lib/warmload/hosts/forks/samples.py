"""A few values of each stored tensor, to check a rehearsal against the model that the host then builds."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...system.raw import flat_bytes
from .design import Weight
from .files import ModelFile

_VALUES_PER_TENSOR = 47


class Samples:
    def __init__(self) -> None:
        self._taken: dict[tuple[ModelFile, str], tuple[int, Tensor]] = {}

    def take(self, file: ModelFile, tensors: Mapping[str, Tensor]) -> None:
        for name in file.names:
            if name in tensors:
                step = tensors[name].numel() // _VALUES_PER_TENSOR + 1
                self._taken[file, name] = (step, tensors[name].reshape(-1)[::step].to("cpu", copy=True))

    def agree(self, weight: Weight, built: Tensor) -> bool:
        """Whether a plain cast of the weight gives the host's bits."""
        if isinstance(weight.source, Tensor):
            return _same_bits(weight.source, built)
        file, name, first = weight.source
        if (file, name) not in self._taken:
            return False
        step, values = self._taken[file, name]
        found = built.detach().reshape(-1)[-first % step :: step]
        return _same_bits(values[-(-first // step) :][: len(found)], found)


def _same_bits(expected: Tensor, found: Tensor) -> bool:
    pair = (expected.to(found.dtype), found.detach().cpu())
    return torch.equal(*(flat_bytes(tensor.contiguous()) for tensor in pair))
