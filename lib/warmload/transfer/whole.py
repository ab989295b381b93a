"""The fast path into contiguous tensors that each receive the whole of a stored one.

It writes a span with few calls. Each call into torch hands the interpreter to another thread, and each copy leaves the
CPU's cache cold for it.
"""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.header import StoredTensor
from ..system.raw import as_values
from .spans import Span


class Runs(NamedTuple):
    """The flat views that receive a span's elements, one after another."""

    dtype: torch.dtype  # As stored.
    targets: list[Tensor]
    counts: list[int]


class WholeTensors:
    """Such tensors on one device, by their names in the file."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def runs(self, span: Span, *, are_cast: bool) -> Runs | None:
        """None unless the span holds one dtype, and all of it goes here, either cast or unchanged."""
        dtype = span.pieces[0].tensor.dtype
        tensors, counts = [], []
        for stored, start, end in span.pieces:
            tensor = self._target_of(stored)
            if tensor is None or stored.dtype != dtype or (tensor.dtype != dtype) != are_cast:
                return None
            tensors.append(tensor)
            counts.append((end - start) // dtype.itemsize)
        if sum(counts) * dtype.itemsize != span.nbytes:
            return None
        firsts = (piece.first_element for piece in span.pieces)
        return Runs(dtype, list(map(_elements, tensors, firsts, counts)), counts)

    def _target_of(self, stored: StoredTensor) -> Tensor | None:
        tensor = self._tensors.get(stored.name)
        return tensor if tensor is not None and tensor.numel() * stored.dtype.itemsize == stored.nbytes else None


class WholeTensorsInRam(WholeTensors):
    """Those in RAM, which the calling thread writes."""

    def addresses(self, span: Span) -> list[int] | None:
        """Where each piece ends up, if all of them go here unchanged."""
        addresses = []
        for stored, start, _ in span.pieces:
            if (tensor := self._target_of(stored)) is None or tensor.dtype != stored.dtype:
                return None
            addresses.append(tensor.data_ptr() + start - stored.start)
        return addresses

    def copy(self, span: Span, raw: Tensor) -> bool:
        """False, with nothing written, if a piece goes elsewhere or needs a cast."""
        if (addresses := self.addresses(span)) is None:
            return False
        origin = raw.data_ptr() - span.start
        for (_, start, end), address in zip(span.pieces, addresses, strict=True):
            ctypes.memmove(address, origin + start, end - start)
        return True

    def cast(self, span: Span, raw: Tensor) -> bool:
        """False, with nothing written, unless the span holds one dtype and all of it is cast to here."""
        if (runs := self.runs(span, are_cast=True)) is None:
            return False
        torch._foreach_copy_(runs.targets, as_values(raw, runs.dtype).split_with_sizes(runs.counts))
        return True


def _elements(tensor: Tensor, first: int, count: int) -> Tensor:
    return tensor if tensor.shape == (count,) else tensor.as_strided((count,), (1,), tensor.storage_offset() + first)
