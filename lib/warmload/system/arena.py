"""RAM for the weights of a model that runs on the CPU, which the next model takes over page by page.

The first touch of fresh memory costs several times the copy into it. On a GPU, torch's own allocator does this job.
"""

import math
import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from operator import mul

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..common.units import KIB

_LEAST_BYTES = 64 * KIB
ALIGNMENT = 64  # As torch's own, since a kernel's result can depend on it.
_TIMES_RAM = 4  # Only addresses are reserved.
_MAP_NORESERVE = 0x4000
_MADV_FREE = 8  # A Python that was built for old systems, as conda's is, does not name it.


class Arena:
    """One range of addresses. The system may take a tensor's pages back once it has died and no switch is running."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._base = 0
        self._free: list[tuple[int, int]] = []  # In order, and none next to another.
        self._returned: deque[tuple[int, int]] = deque()  # A tensor may die in any thread, so it takes no lock.
        self._touched_end = 0
        self._lock = threading.RLock()
        self._switching_thread: int | None = None

    @property
    def is_open(self) -> bool:
        return self._switching_thread == threading.get_ident()

    @property
    def is_in_use(self) -> bool:
        return self._memory is not None and not torch.cuda.is_initialized()

    @contextmanager
    def recycling(self) -> Iterator[None]:
        """Around a switch. Pages that a GPU's driver may have locked must not move."""
        with self._lock:
            if self._memory is None and sys.platform == "linux" and not torch.cuda.is_initialized():
                with suppress(OSError):
                    self._reserve()
            if self._memory is None or self.is_open or not self.is_in_use:
                yield
                return
            self._collect()
            self._touched_end = self._free[-1][0] if self._free else len(self._memory)
            self._switching_thread = threading.get_ident()
            try:
                yield
            finally:
                self._switching_thread = None
                self._collect()
                for start, end in self._free:
                    self._give_back(start, end)

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
    ) -> Tensor:
        """Like `torch.empty`, which it is outside a switch or on another device."""
        strides = torch.empty(shape, device="meta").stride() if strides is None else strides
        if math.prod(shape) * dtype.itemsize >= _LEAST_BYTES and self.is_open and device.type == "cpu":
            reach = 1 + sum(map(mul, shape, strides)) - sum(strides)
            if (owner := self._bytes(reach * dtype.itemsize)) is not None:
                return torch.frombuffer(owner, dtype=dtype).as_strided(shape, strides)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def empty_all(self, kinds: Mapping[str, tuple[Sequence[int], torch.dtype]]) -> dict[str, Tensor]:
        """Tensors in RAM that will die together, outside a switch. One range for all is far cheaper to give back."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds.values()]
        starts = [0, *accumulate(nbytes + -nbytes % ALIGNMENT for nbytes in sizes)]
        with self.recycling():
            whole = self._bytes(starts[-1]) if self.is_open and all(sizes) else None
        if whole is None:
            return {name: torch.empty(shape, dtype=dtype, device="cpu") for name, (shape, dtype) in kinds.items()}
        return {
            name: torch.frombuffer(whole[start : start + nbytes], dtype=dtype).view(shape)
            for (name, (shape, dtype)), start, nbytes in zip(kinds.items(), starts, sizes, strict=False)
        }

    def untouched_bytes(self, new: Tensor) -> int:
        """The RAM that writing a new tensor will take. In a switch, small ones take the heap that the last left."""
        nbytes = new.numel() * new.dtype.itemsize
        if not self.is_open:
            return nbytes
        if nbytes < _LEAST_BYTES:
            return 0
        start = new.data_ptr() - self._base
        return min(nbytes, max(0, start + nbytes - self._touched_end)) if start >= 0 else nbytes

    def _reserve(self) -> None:
        if sys.platform == "linux":
            nbytes = _TIMES_RAM * psutil.virtual_memory().total // mmap.PAGESIZE * mmap.PAGESIZE
            self._memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_NORESERVE)
            self._base, self._free = np.frombuffer(self._memory, np.uint8, 1).ctypes.data, [(0, nbytes)]
            self._memory.madvise(mmap.MADV_HUGEPAGE)  # They are cheaper to touch, and far cheaper to give back.

    def _bytes(self, nbytes: int) -> NDArray[np.uint8] | None:
        """They are given back when the array dies, which a tensor's storage keeps alive."""
        if nbytes < _LEAST_BYTES or self._memory is None or (place := self._take(nbytes)) is None:
            return None
        owner = np.frombuffer(self._memory, np.uint8, nbytes, place[0])
        weakref.finalize(owner, self._return, *place).atexit = False
        return owner

    def _take(self, nbytes: int) -> tuple[int, int] | None:
        self._collect()
        nbytes += -nbytes % mmap.PAGESIZE
        for index, (start, end) in enumerate(self._free):
            if end - start >= nbytes:
                self._free[index : index + 1] = [(start + nbytes, end)] if end - start > nbytes else []
                return start, start + nbytes
        return None

    def _return(self, start: int, end: int) -> None:
        if self._switching_thread is None:
            self._give_back(start, end)
        self._returned.append((start, end))

    def _collect(self) -> None:
        if not self._returned:
            return
        returned = [self._returned.popleft() for _ in range(len(self._returned))]
        merged: list[tuple[int, int]] = []
        for start, end in sorted(self._free + returned):
            merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, end))
        self._free = merged

    def _give_back(self, start: int, end: int) -> None:
        if sys.platform == "linux" and self._memory is not None:
            try:
                self._memory.madvise(_MADV_FREE, start, end - start)  # Available, but kept until needed.
            except OSError:  # Before Linux 4.5, and in some sandboxes.
                self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)


ARENA = Arena()
