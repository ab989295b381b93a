"""Giving back RAM that the web UI has freed."""

import ctypes
import sys


def trim() -> None:
    """glibc keeps freed tensors of up to 32 MiB, and later ones fit the gaps badly."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        malloc_trim(ctypes.c_size_t(0))
