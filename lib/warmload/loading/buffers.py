"""The buffers that spans pass through."""

import os
import sys

from torch import Tensor

from .memory import PAGE_BYTES, allocate, as_memoryview, copy_bytes
from .pacing import FEW
from .plan import BUFFER_BYTES
from .writers import Fence

_KEPT_BUFFERS = FEW + 2

# Kept between loads, because touching fresh memory costs more than reading into it.
_idle: list[Tensor] = []
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)  # A forked child does not inherit their pages.


def borrow_buffer() -> Tensor:
    try:
        return _idle.pop()
    except IndexError:
        memory = allocate(BUFFER_BYTES, for_direct_reads=True)
    # Page faults inside the first read would be taken for a slow drive.
    as_memoryview(memory)[::PAGE_BYTES] = bytes(BUFFER_BYTES // PAGE_BYTES)
    return memory


def return_buffer(memory: Tensor) -> None:
    if len(_idle) < _KEPT_BUFFERS:
        _idle.append(memory)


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
