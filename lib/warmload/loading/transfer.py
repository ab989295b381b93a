"""Delivering spans to their tensors, on however many devices those are."""

import ctypes
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .buffers import Buffer, borrow_buffer, return_buffer
from .cuda import CudaWriter
from .plan import BUFFER_BYTES, Span
from .writers import CpuWriter, Part, PlainWriter, Writer


class Transfer:
    """`destinations` maps stored tensors' names to the tensors that receive them."""

    def __init__(self, destinations: Mapping[str, Tensor], make_writer: Callable[[torch.device], Writer]) -> None:
        self.pinning_failed = False
        self._inference = any(tensor.is_inference() for tensor in destinations.values())
        self._pinned: list[Tensor] = []
        self._borrowed: list[Tensor] = []
        self._routes: dict[str, tuple[Tensor, Writer]] = {}
        self._addresses: dict[tuple[str, torch.dtype], int] = {}  # In RAM, where bytes of that dtype go unchanged.
        self._writers: dict[torch.device | None, Writer] = {}
        for name, tensor in destinations.items():
            tensor = tensor.detach()
            # A tensor subclass on the CPU may not keep its values at its address.
            device = None if tensor.is_cpu and type(tensor) is not Tensor else tensor.device
            if device not in self._writers:
                self._writers[device] = PlainWriter() if device is None else make_writer(device)
            self._routes[name] = (tensor, self._writers[device])
            if isinstance(self._writers[device], CpuWriter) and tensor.is_contiguous():
                self._addresses[name, tensor.dtype] = tensor.data_ptr()
        self._card = next((writer for writer in self._writers.values() if isinstance(writer, CudaWriter)), None)

    def new_buffer(self) -> Buffer:
        """It stays this transfer's until `finish`."""
        if self._card is not None and not self.pinning_failed:
            try:
                self._pinned.append(memory := self._card.allocate_pinned(BUFFER_BYTES))
                return Buffer(memory)
            except RuntimeError:  # Uploads from ordinary memory are slower but still correct.
                self.pinning_failed = True
        self._borrowed.append(memory := borrow_buffer())
        return Buffer(memory)

    def addresses_in_ram(self, span: Span) -> list[int] | None:
        """Where each piece ends up, if all of them go into RAM unchanged."""
        addresses = []
        for tensor, start, _ in span.pieces:
            if (address := self._addresses.get((tensor.name, tensor.dtype))) is None:
                return None
            addresses.append(address + start - tensor.start)
        return addresses

    def write(self, span: Span, raw: Tensor, buffer: Buffer) -> None:
        if (addresses := self.addresses_in_ram(span)) is None:
            self._write_parts(span, raw, buffer)
            return
        for (_, start, end), address in zip(span.pieces, addresses, strict=True):
            ctypes.memmove(address, raw.data_ptr() + start - span.start, end - start)

    def _write_parts(self, span: Span, raw: Tensor, buffer: Buffer) -> None:
        with torch.inference_mode(self._inference):  # Modes do not carry over from the caller's thread.
            if self._card is not None:
                raw = buffer.holding(raw)
            batches: dict[Writer, list[Part]] = {}
            for piece in span.pieces:
                destination, writer = self._routes[piece.tensor.name]
                piece_bytes = raw[piece.start - span.start : piece.end - span.start]
                part = Part(destination, piece.first_element, piece_bytes, piece.tensor.dtype)
                batches.setdefault(writer, []).append(part)
            for writer, parts in batches.items():
                fence = writer.write(parts)
                if fence is not None:
                    buffer.fences.append(fence)

    def finish(self) -> None:
        for writer in self._writers.values():
            writer.finish()
        self._pinned.clear()
        while self._borrowed:
            return_buffer(self._borrowed.pop())
