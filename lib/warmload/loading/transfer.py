"""Delivering spans to their tensors, on however many devices those are."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .cuda import CudaWriter
from .memory import PAGE_BYTES, allocate, copy_bytes
from .plan import BUFFER_BYTES, Span
from .writers import Fence, Part, PlainWriter, Writer


class Buffer:
    """One slot of the ring, with the uploads that are still reading it."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory[-memory.data_ptr() % PAGE_BYTES :]
        self.fences: list[Fence] = []

    def wait_until_free(self) -> None:
        while self.fences:
            self.fences.pop().synchronize()

    def holding(self, raw: Tensor) -> Tensor:
        """The same bytes inside this buffer, copied only if they are elsewhere."""
        if 0 <= raw.data_ptr() - self.memory.data_ptr() < self.memory.numel():
            return raw
        copy_bytes(self.memory.data_ptr(), raw)
        return self.memory[: raw.numel()]


class Transfer:
    """`destinations` maps stored tensors' names to the tensors that receive them."""

    def __init__(self, destinations: Mapping[str, Tensor], make_writer: Callable[[torch.device], Writer]) -> None:
        self.pinning_failed = False
        self._inference = any(tensor.is_inference() for tensor in destinations.values())
        self._routes: dict[str, tuple[Tensor, Writer]] = {}
        self._writers: dict[torch.device | None, Writer] = {}
        for name, tensor in destinations.items():
            tensor = tensor.detach()
            # A tensor subclass on the CPU may not keep its values at its address.
            device = None if tensor.is_cpu and type(tensor) is not Tensor else tensor.device
            if device not in self._writers:
                self._writers[device] = PlainWriter() if device is None else make_writer(device)
            self._routes[name] = (tensor, self._writers[device])
        self._card = next((writer for writer in self._writers.values() if isinstance(writer, CudaWriter)), None)

    def new_buffer(self) -> Buffer:
        if self._card is not None and not self.pinning_failed:
            try:
                return Buffer(self._card.allocate_pinned(BUFFER_BYTES))
            except RuntimeError:  # Uploads from ordinary memory are slower but still correct.
                self.pinning_failed = True
        return Buffer(allocate(BUFFER_BYTES, for_direct_reads=True))

    def write(self, span: Span, raw: Tensor, buffer: Buffer) -> None:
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
