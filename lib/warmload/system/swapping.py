"""How much the system has swapped."""

import sys
import warnings
from typing import NamedTuple

import psutil

from .raw import PAGE_BYTES


class Swapped(NamedTuple):
    """Running totals for the whole machine, in bytes."""

    read: int  # Zero except on Linux. Other systems count the pages of ordinary files in too.
    written: int

    def since(self, earlier: "Swapped") -> int:
        return max(0, self.read - earlier.read) + max(0, self.written - earlier.written)


if sys.platform == "win32":
    import ctypes

    _PERFORMANCE_INFORMATION = 2
    _DIRTY_PAGES_WRITTEN = 24  # Its place in that structure, in 32-bit words.

    def measure_swapping() -> Swapped:
        """psutil has no such counters on Windows."""
        words = (ctypes.c_uint32 * 256)()
        query = ctypes.WinDLL("ntdll").NtQuerySystemInformation
        if query(_PERFORMANCE_INFORMATION, words, ctypes.sizeof(words), None):
            return Swapped(0, 0)
        return Swapped(0, words[_DIRTY_PAGES_WRITTEN] * PAGE_BYTES)

else:

    def measure_swapping() -> Swapped:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Containers may hide the counters, which then read as zero.
            swap = psutil.swap_memory()
        return Swapped(swap.sin if sys.platform == "linux" else 0, swap.sout)
