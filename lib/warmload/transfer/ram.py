"""Writing a span into ordinary tensors in RAM with few calls: each copy leaves the CPU's cache cold for them."""

import ctypes

import torch
from torch import Tensor

from ..formats.header import StoredTensor
from ..system.raw import as_values
from .spans import Span


class RamTargets:
    """Contiguous tensors that each receive the whole of a stored one."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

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
        dtype, targets, counts = span.pieces[0].tensor.dtype, [], []
        for piece in span.pieces:
            if (tensor := self._target_of(piece.tensor)) is None or not piece.tensor.dtype == dtype != tensor.dtype:
                return False
            counts.append((piece.end - piece.start) // dtype.itemsize)
            targets.append(_elements(tensor, piece.first_element, counts[-1]))
        if sum(counts) * dtype.itemsize != span.nbytes:
            return False
        torch._foreach_copy_(targets, as_values(raw, dtype).split_with_sizes(counts))
        return True

    def _target_of(self, stored: StoredTensor) -> Tensor | None:
        tensor = self._tensors.get(stored.name)
        return tensor if tensor is not None and tensor.numel() * stored.dtype.itemsize == stored.nbytes else None


def _elements(tensor: Tensor, first: int, count: int) -> Tensor:
    return tensor if tensor.shape == (count,) else tensor.as_strided((count,), (1,), tensor.storage_offset() + first)
