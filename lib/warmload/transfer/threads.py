"""Keeping torch from starting a pool of threads inside each of ours."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cast_on_this_thread_only() -> None:
    """`torch.set_num_threads` would also change the host's threads, and with them its images."""
    if (set_openmp_threads := _openmp_setter()) is not None:
        torch.get_num_threads()  # torch sets a thread's count on first use, which would undo ours.
        set_openmp_threads(1)


@cache
def _openmp_setter() -> Callable[[int], object] | None:
    on_windows = Path(torch.__file__).parent / "lib" / "libiomp5md.dll"
    try:  # Elsewhere a library's handle also finds the symbols of what it links to.
        return ctypes.CDLL(str(on_windows if sys.platform == "win32" else torch._C.__file__)).omp_set_num_threads
    except (OSError, AttributeError):  # Casts are then slower, and give the same values.
        return None
