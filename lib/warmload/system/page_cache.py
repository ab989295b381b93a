"""The system's own cache of files: what it holds, and getting a file out of it."""

import ctypes
import mmap
import os
import sys
from pathlib import Path

import numpy as np

from .files import open_for_reading, read_at
from .raw import PAGE_BYTES, allocate, as_memoryview

CAN_DROP_FROM_PAGE_CACHE = sys.platform in ("linux", "win32")


def drop_from_page_cache(*paths: Path) -> None:
    for path in paths:
        if sys.platform == "linux":
            with open_for_reading(path) as file:
                os.fdatasync(file.fileno())  # Only clean pages can be dropped.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        else:  # Windows purges a file's cached pages when it is opened unbuffered.
            open_for_reading(path, direct=True).close()


def release_from_page_cache(path: Path, end: int, size: int) -> None:
    """Lets the system reuse its copy of a file's first bytes. Windows can do that only for the whole file."""
    if sys.platform == "linux":
        with open_for_reading(path) as file:
            os.posix_fadvise(file.fileno(), 0, end, os.POSIX_FADV_DONTNEED)
    elif sys.platform == "win32" and end >= size:
        drop_from_page_cache(path)


def bytes_in_page_cache(path: Path) -> int | None:
    """It reads nothing. None where the system does not tell: Linux does, for a file that we own or may write."""
    if sys.platform != "linux":
        return None
    with open_for_reading(path) as file:
        status = os.fstat(file.fileno())
        if not status.st_size or not (status.st_uid == os.geteuid() or os.access(path, os.W_OK)):
            return None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            flags = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
            address = np.frombuffer(mapped, np.uint8).ctypes.data
            if ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(mapped)), flags.ctypes):
                return None
    return min(status.st_size, int(np.count_nonzero(flags & 1)) * mmap.PAGESIZE)


def supports_direct_reads(path: Path) -> bool:
    try:
        with open_for_reading(path, direct=True) as file:
            read_at(file, path, 0, as_memoryview(allocate(PAGE_BYTES)), at_least=1)
    except OSError:
        return False
    return True
