"""Getting past the page cache, so that a measurement sees the drive."""

import os
import sys
from pathlib import Path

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


def supports_direct_reads(path: Path) -> bool:
    try:
        with open_for_reading(path, direct=True) as file:
            read_at(file, path, 0, as_memoryview(allocate(PAGE_BYTES)), at_least=1)
    except OSError:
        return False
    return True
