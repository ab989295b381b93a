"""Noticing that an extension has cast a part's weights."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..webui.structure import all_modules
from .part import Part

_UNQUANTISED = (torch.float16, torch.bfloat16, torch.float32)


class _BuiltTensor(NamedTuple):
    """Where a layer keeps one tensor, and how that was built."""

    table: Mapping[str, Tensor | None]
    attribute: str
    dtype: torch.dtype
    is_stored: bool  # In a file, so that an overwrite writes it.
    is_embedding: bool


class BuiltDtypes:
    """The dtype that each parameter and buffer was built with. Quantised layers cast their own, and are left out."""

    def __init__(self, part: Part) -> None:
        stored, refilled = set(map(id, part.tensors_at())), set(part.refilled_layers)
        tensors = [
            (layer, table, attribute, tensor)
            for layer in all_modules(part.module)
            if layer not in refilled
            for table in (layer._parameters, layer._buffers)
            for attribute, tensor in table.items()
            if tensor is not None
        ]
        embeddings = {id(tensor) for layer, _, _, tensor in tensors if isinstance(layer, nn.Embedding)}
        self._places = [
            _BuiltTensor(table, attribute, tensor.dtype, id(tensor) in stored, id(tensor) in embeddings)
            for _, table, attribute, tensor in tensors
        ]

    def are_intact(self) -> bool:
        """Whether the part may stay as it is. The hosts widen embeddings before each use, in a new model too."""
        return all(place.is_embedding and dtype == torch.float32 for place, dtype in self._casts())

    def can_be_restored(self) -> bool:
        """Whether an overwrite undoes every cast. Whoever quantises a layer changes more than its weight."""
        return all(place.is_stored and dtype in _UNQUANTISED for place, dtype in self._casts())

    def _casts(self) -> Iterator[tuple[_BuiltTensor, torch.dtype]]:
        for place in self._places:
            tensor = place.table.get(place.attribute)
            if tensor is not None and tensor.dtype != place.dtype:
                yield place, tensor.dtype
