"""Delivering spans to their tensors, on however many devices those are."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..system.raw import is_aligned
from .buffers import Buffer, borrow_buffer, return_buffer
from .cuda import CudaWriter
from .page_locks import is_page_locked
from .spans import BUFFER_BYTES, Piece, Span
from .whole import WholeTensors, WholeTensorsInRam
from .writers import CpuWriter, PlainWriter, TensorWrite, Writer


class Portion(NamedTuple):
    """A tensor that receives a stored tensor's elements, from `first_element` on until it is full."""

    tensor: Tensor
    first_element: int = 0


# By name in the file: the tensor that receives it, or several, such as q, k and v of one matrix.
Destinations = Mapping[str, Tensor | Sequence[Portion]]
_Target = tuple[Tensor, int, Writer]  # A portion, and what writes to it.


class Transfer:
    """Writes spans into their destination tensors, and passes over the pieces that have none."""

    def __init__(self, destinations: Destinations, make_writer: Callable[[torch.device], Writer]) -> None:
        self.pinning_failed = False
        self.is_empty = not destinations
        self.tensors: list[Tensor] = []
        self._parameters: list[tuple[Tensor, Tensor]] = []  # Each with the view of it that is written.
        self._pinned: list[Tensor] = []
        self._borrowed: list[Tensor] = []
        self._make_writer = make_writer
        self._writers: dict[torch.device | None, Writer] = {}
        self._targets: dict[str, Sequence[_Target]] = {}
        whole: dict[Writer, dict[str, Tensor]] = defaultdict(dict)
        for name, destination in destinations.items():
            if isinstance(destination, Tensor):
                target = self._add_target(destination, 0)
                tensor, _, writer = target
                self._targets[name] = (target,)
                if tensor.is_contiguous():
                    whole[writer][name] = tensor
            else:
                self._targets[name] = [self._add_target(*portion) for portion in destination]
        self.in_ram = WholeTensorsInRam(next((whole[writer] for writer in whole if isinstance(writer, CpuWriter)), {}))
        self.devices = [device for device in self._writers if device is not None]
        self.gpu = next((writer for writer in self._writers.values() if isinstance(writer, CudaWriter)), None)
        self._on_gpu = WholeTensors(whole[self.gpu] if self.gpu else {})
        self.only_uploads = self.gpu is not None and len(self._writers) == 1
        self._inference = any(map(Tensor.is_inference, self.tensors))

    @property
    def was_moved(self) -> bool:
        """Whether a parameter has got other storage since, as from `Module.to`, which our writes do not reach."""
        return not all(_share_storage(parameter, view) for parameter, view in self._parameters)

    def _add_target(self, given: Tensor, first_element: int) -> _Target:
        tensor = given.detach()
        self.tensors.append(tensor)
        if type(given) is nn.Parameter:
            self._parameters.append((given, tensor))
        # A tensor subclass on the CPU may not keep its values at its address.
        device = None if type(tensor) is not Tensor and tensor.is_cpu else tensor.device
        if (writer := self._writers.get(device)) is None:
            writer = self._writers[device] = PlainWriter() if device is None else self._make_writer(device)
        return tensor, first_element, writer

    def new_buffer(self) -> Buffer:
        """It stays this transfer's until `finish`."""
        if self.gpu is not None and not self.pinning_failed:
            try:
                memory = self.gpu.allocate_pinned(BUFFER_BYTES)
                self._pinned.append(memory)
                return Buffer(memory)
            except RuntimeError:  # Uploads from ordinary memory are slower but still correct.
                self.pinning_failed = True
        memory = borrow_buffer()
        self._borrowed.append(memory)
        return Buffer(memory)

    def disown_buffers(self) -> None:
        """A read that was given up may yet write into one, so no later load gets them."""
        self._borrowed.clear()

    def write(self, span: Span, raw: Tensor, buffer: Buffer) -> None:
        if not self.in_ram.copy(span, raw):
            with torch.inference_mode(self._inference):  # Modes do not carry over from the caller's thread.
                if not self.in_ram.cast(span, raw):
                    self._write_through_writers(span, raw, buffer)

    def _write_through_writers(self, span: Span, raw: Tensor, buffer: Buffer) -> None:
        if self.gpu is not None:
            raw = raw if is_page_locked(raw) else buffer.holding(raw)
            runs = self._on_gpu.runs(span, are_cast=False)
            if runs is not None and is_aligned(raw, runs.dtype):
                buffer.fences.append(self.gpu.upload(runs, raw))
                return
        batches: dict[Writer, list[TensorWrite]] = {}
        for piece in span.pieces:
            for destination, first_element, writer in self._targets.get(piece.tensor.name, ()):
                if (write := _write_for(destination, first_element, piece, raw, span.start)) is not None:
                    batches.setdefault(writer, []).append(write)
        for writer, writes in batches.items():
            fence = writer.write(writes)
            if fence is not None:
                buffer.fences.append(fence)

    def finish(self) -> None:
        for writer in self._writers.values():
            writer.finish()
        self._pinned.clear()
        while self._borrowed:
            return_buffer(self._borrowed.pop())


def _share_storage(first: Tensor, second: Tensor) -> bool:
    has_address = first.is_cpu or first.is_cuda
    return first.device == second.device and (not has_address or first.data_ptr() == second.data_ptr())


def _write_for(
    destination: Tensor, first_element: int, piece: Piece, raw: Tensor, raw_start: int
) -> TensorWrite | None:
    dtype = piece.tensor.dtype
    origin = piece.tensor.start + first_element * dtype.itemsize
    start = max(piece.start, origin)
    end = min(piece.end, origin + destination.numel() * dtype.itemsize)
    if start >= end:
        return None
    return TensorWrite(destination, (start - origin) // dtype.itemsize, raw[start - raw_start : end - raw_start], dtype)
