"""Noticing that a part's tensors have been cast since the host built it, and whether an overwrite undoes that."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..webui.structure import all_modules

_UNQUANTISED = (torch.float16, torch.bfloat16, torch.float32)


class _Place(NamedTuple):
    table: dict[str, Tensor | None]
    attribute: str
    dtype: torch.dtype
    is_stored: bool  # In a file, so that an overwrite writes it.
    is_embedding: bool


class BuiltDtypes:
    """The dtype that each parameter and buffer of a part was built with."""

    def __init__(self, part: nn.Module, stored: Collection[int]) -> None:
        """`stored` holds the ids of the tensors whose values came from a file."""
        tensors = [
            (layer, table, attribute, tensor)
            for layer in all_modules(part)
            for table in (layer._parameters, layer._buffers)
            for attribute, tensor in table.items()
            if tensor is not None
        ]
        embeddings = {id(tensor) for layer, _, _, tensor in tensors if isinstance(layer, nn.Embedding)}
        self._places = [
            _Place(table, attribute, tensor.dtype, id(tensor) in stored, id(tensor) in embeddings)  # type: ignore[arg-type]
            for _, table, attribute, tensor in tensors
        ]

    def are_intact(self) -> bool:
        """Whether the part may stay as it is. The hosts widen embeddings before each use, in a new model too."""
        return all(place.is_embedding and dtype == torch.float32 for place, dtype in self._casts())

    def can_be_restored(self) -> bool:
        """Whether an overwrite undoes every cast. Whoever quantises a layer changes more than its weight."""
        return all(place.is_stored and dtype in _UNQUANTISED for place, dtype in self._casts())

    def _casts(self) -> Iterator[tuple[_Place, torch.dtype]]:
        for place in self._places:
            tensor = place.table.get(place.attribute)
            if tensor is not None and tensor.dtype != place.dtype:
                yield place, tensor.dtype
