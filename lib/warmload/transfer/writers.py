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
    """One write into a tensor: `raw` holds elements of `dtype`, for `destination` from `first_element` on."""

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
    """An upload in progress, such as a CUDA event, that can be waited for."""

    def synchronize(self) -> None: ...


class Writer(Protocol):
    """Writes into the tensors of one device, for one load. Several threads call `write` at once."""

    def write(self, writes: Sequence[TensorWrite]) -> Fence | None:
        """Returns what to wait for before the writes' bytes may change, if anything."""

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


def write_on_cpu(write: TensorWrite) -> None:
    if write.is_verbatim:
        copy_bytes(write.destination.data_ptr() + write.first_byte, write.raw)
    else:
        write_elements(write.destination, write.first_element, as_values(write.raw, write.dtype))


class CpuWriter:
    """Copies and casts into tensors in RAM, on the calling thread."""

    def write(self, writes: Sequence[TensorWrite]) -> None:
        for write in writes:
            write_on_cpu(write)

    def finish(self) -> None:
        """Each write arrived before it returned."""


class PlainWriter:
    """Makes one blocking copy of each whole tensor, cast beforehand: all that every torch backend supports."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Not every backend is safe to call from two threads.
        self._assembling: dict[int, tuple[Tensor, int]] = {}

    def write(self, writes: Sequence[TensorWrite]) -> None:
        with self._lock:
            for write in writes:
                self._add(write)

    def finish(self) -> None:
        self._assembling.clear()

    def _add(self, write: TensorWrite) -> None:
        destination = write.destination
        if id(destination) in self._assembling:
            whole, filled = self._assembling.pop(id(destination))
        else:
            whole, filled = torch.empty(destination.shape, dtype=destination.dtype, device="cpu"), 0
        write_on_cpu(write._replace(destination=whole))
        filled += write.raw.numel() // write.dtype.itemsize
        if filled == whole.numel():
            destination.copy_(whole)
        else:
            self._assembling[id(destination)] = (whole, filled)


class CpuDestinations:
    """The fast path into contiguous tensors in RAM that each receive the whole of a stored one.

    It writes a span with few calls, since each copy leaves the CPU's cache cold for the interpreter.
    """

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
        dtype = span.pieces[0].tensor.dtype
        targets, counts = [], []
        for piece in span.pieces:
            tensor = self._target_of(piece.tensor)
            if tensor is None or piece.tensor.dtype != dtype or tensor.dtype == dtype:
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
