"""The buffers that spans pass through."""

import os
import sys
import threading
from collections.abc import Callable

from torch import Tensor

from ..system.raw import PAGE_BYTES, allocate, as_memoryview, copy_bytes
from .spans import BUFFER_BYTES
from .writers import Fence

_KEPT_BUFFERS = 12  # As many as the ring of a load with direct reads has.

# Kept between loads, because touching fresh memory costs more than reading into it.
_idle: list[Tensor] = []
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)  # A forked child does not inherit their pages.


def borrow_buffer() -> Tensor:
    try:
        return _idle.pop()
    except IndexError:
        memory = allocate(BUFFER_BYTES, for_direct_reads=True)
    # Page faults inside the first read would be taken for a slow drive. Only fast reads use the second half.
    as_memoryview(memory)[: BUFFER_BYTES // 2 : PAGE_BYTES] = bytes(BUFFER_BYTES // 2 // PAGE_BYTES)
    return memory


def return_buffer(memory: Tensor) -> None:
    if len(_idle) < _KEPT_BUFFERS:
        _idle.append(memory)


def free_idle_buffers() -> None:
    _idle.clear()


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


class Ring:
    """The buffers of one stream. Readers take them in turn, and deliveries give them back."""

    def __init__(self, new_buffer: Callable[[], Buffer]) -> None:
        self._new_buffer = new_buffer
        self._resting: list[Buffer] = []
        self._given_back = threading.Condition()
        self._size = 0

    def take(self, size: int) -> Buffer:
        """Grows to at most `size` buffers, and then waits for one to be given back."""
        with self._given_back:
            if self._resting and not self._resting[-1].fences:
                return self._resting.pop()  # Still in the CPU's cache.
            self._given_back.wait_for(lambda: self._resting or self._size < size)
            if self._size >= size:
                return self._resting.pop(0)  # Its upload is the likeliest to be over.
            self._size += 1
        try:
            return self._new_buffer()
        except BaseException:
            self.write_off()
            raise

    def write_off(self) -> None:
        """For a buffer that will never be given back."""
        with self._given_back:
            self._size -= 1
            self._given_back.notify()

    def give_back(self, buffer: Buffer) -> None:
        with self._given_back:
            self._resting.append(buffer)
            self._given_back.notify()
