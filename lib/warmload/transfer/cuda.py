"""The asynchronous path to a CUDA or ROCm GPU."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..system.raw import as_values, flat_bytes
from .spans import BUFFER_BYTES
from .whole import Runs
from .writers import Fence, TensorWrite, write_elements

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


@dataclass(frozen=True)
class Gpu:
    """One card, with `torch.cuda` as its `runtime`. Unlike a writer, it holds no VRAM."""

    device: torch.device
    runtime: Any

    def pin(self, address: int, nbytes: int) -> bool:
        """False if the system refuses. Otherwise `unpin` must run before the memory is freed."""
        with self.runtime.device(self.device):
            return not int(self.runtime.cudart().cudaHostRegister(address, nbytes, _FOR_EVERY_GPU))

    def unpin(self, address: int) -> None:
        with self.runtime.device(self.device):
            self.runtime.cudart().cudaHostUnregister(address)

    def free_bytes(self) -> int:
        return int(self.runtime.mem_get_info(self.device)[0])


class CudaWriter:
    """Uploads from pinned buffers on a side stream, and casts on the GPU.

    `runtime` is `torch.cuda`. Three waits keep this correct: the side stream for earlier work,
    each buffer for its fence, and the caller for the side stream.
    """

    def __init__(self, device: torch.device, runtime: Any, casts_to_fp8: bool = True) -> None:
        self.card = Gpu(device, runtime)
        self._casts_to_fp8 = casts_to_fp8
        self._device = device
        self._runtime = runtime
        self._lock = threading.Lock()
        # One is enough, because the stream runs each upload and its cast in order.
        with torch.inference_mode(False):  # The writing threads may not be in the caller's mode.
            self._scratch = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)
        self._stream = runtime.Stream(device)
        # Queued kernels may still use the old weights, or the memory of freshly allocated ones.
        self._stream.wait_stream(runtime.current_stream(device))

    def allocate_pinned(self, nbytes: int) -> Tensor:
        with self._runtime.device(self._device):  # A new thread would otherwise wake the first GPU.
            return pinned_bytes(nbytes)

    def write(self, writes: Sequence[TensorWrite]) -> Fence:
        with self._lock, self._runtime.device(self._device), self._runtime.stream(self._stream):
            for write in writes:
                self._upload(write)
            fence: Fence = self._stream.record_event()
        return fence

    def upload(self, runs: Runs, raw: Tensor) -> Fence:
        """A whole span that needs no cast, with one call."""
        values = raw.view(runs.dtype).split_with_sizes(runs.counts)
        with self._lock, self._runtime.device(self._device), self._runtime.stream(self._stream):
            torch._foreach_copy_(runs.targets, values, non_blocking=True)
            fence: Fence = self._stream.record_event()
        return fence

    def finish(self) -> None:
        self._stream.synchronize()

    def _upload(self, write: TensorWrite) -> None:
        nbytes = write.raw.numel()
        if write.is_verbatim:
            target = flat_bytes(write.destination)[write.first_byte : write.first_byte + nbytes]
            target.copy_(write.raw, non_blocking=True)
            return
        dtype = write.destination.dtype
        if not self._casts_to_fp8 and dtype.is_floating_point and dtype.itemsize == 1:
            write_elements(write.destination, write.first_element, as_values(write.raw, write.dtype).to(dtype))
            return
        for start in range(0, nbytes, BUFFER_BYTES):
            raw = write.raw[start : start + BUFFER_BYTES]
            # Bytes go up unchanged: given two dtypes, torch 2.1 would cast on the CPU.
            values = self._scratch[: raw.numel()].copy_(raw, non_blocking=True).view(write.dtype)
            write_elements(write.destination, write.first_element + start // write.dtype.itemsize, values)


def pinned_bytes(nbytes: int) -> Tensor:
    """torch keeps freed pinned blocks for reuse, so only the first load pays for pinning."""
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
