"""Giving back the RAM of a model that has been taken apart."""

import ctypes
import sys


def trim() -> None:
    """glibc keeps freed tensors of up to 32 MiB, and those of another architecture fit the gaps badly."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        malloc_trim(ctypes.c_size_t(0))
