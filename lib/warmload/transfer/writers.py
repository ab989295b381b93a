"""Writing runs of a file's bytes into tensors, in the tensors' own precision."""

import ctypes
import threading
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..formats.header import StoredTensor
from ..system.raw import as_values, copy_bytes
from .spans import Span


class TensorWrite(NamedTuple):
    """`raw` holds elements of `dtype`, which belong in `destination` from `first_element` on."""

    destination: Tensor
    first_element: int
    raw: Tensor
    dtype: torch.dtype

    @property
    def is_verbatim(self) -> bool:
        return self.dtype == self.destination.dtype and self.destination.is_contiguous()

    @property
    def first_byte(self) -> int:
        return self.first_element * self.dtype.itemsize


class Fence(Protocol):
    def synchronize(self) -> None: ...


class Writer(Protocol):
    """Serves one device for one load. Several threads call `write` at once."""

    def write(self, parts: Sequence[TensorWrite]) -> Fence | None:
        """Returns what to wait for before the parts' bytes may change, if anything."""

    def finish(self) -> None:
        """Returns once every write has arrived."""


def write_elements(destination: Tensor, first: int, values: Tensor) -> None:
    """Copies `values` to row-major positions of `destination`, whatever its strides, with no temporary."""
    if destination.is_contiguous():
        destination.view(-1)[first : first + values.numel()].copy_(values)
        return
    row_size = destination[0].numel()
    row, column = divmod(first, row_size)
    if column:
        write_elements(destination[row], column, values[: row_size - column])
        row, values = row + 1, values[row_size - column :]
    whole_rows = values.numel() // row_size
    if whole_rows:
        rows = destination[row : row + whole_rows]
        rows.copy_(values[: whole_rows * row_size].view(rows.shape))
    if values.numel() % row_size:
        write_elements(destination[row + whole_rows], 0, values[whole_rows * row_size :])


def write_on_cpu(part: TensorWrite) -> None:
    if part.is_verbatim:
        copy_bytes(part.destination.data_ptr() + part.first_byte, part.raw)
    else:
        write_elements(part.destination, part.first_element, as_values(part.raw, part.dtype))


class CpuWriter:
    def write(self, parts: Sequence[TensorWrite]) -> None:
        for part in parts:
            write_on_cpu(part)

    def finish(self) -> None:
        """Each write arrived before it returned."""


class PlainWriter:
    """One blocking copy of each whole tensor, cast beforehand: all that every torch backend supports."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Not every backend is safe to call from two threads.
        self._assembling: dict[int, tuple[Tensor, int]] = {}

    def write(self, parts: Sequence[TensorWrite]) -> None:
        with self._lock:
            for part in parts:
                self._add(part)

    def finish(self) -> None:
        self._assembling.clear()

    def _add(self, part: TensorWrite) -> None:
        destination = part.destination
        if id(destination) in self._assembling:
            whole, filled = self._assembling.pop(id(destination))
        else:
            whole, filled = torch.empty(destination.shape, dtype=destination.dtype, device="cpu"), 0
        write_on_cpu(part._replace(destination=whole))
        filled += part.raw.numel() // part.dtype.itemsize
        if filled == whole.numel():
            destination.copy_(whole)
        else:
            self._assembling[id(destination)] = (whole, filled)


class CpuDestinations:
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
