"""Writing runs of a file's bytes into tensors, in the tensors' own precision."""

import threading
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..system.raw import as_values, copy_bytes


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
