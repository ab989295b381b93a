"""Small trial reads that tell the pacer what a file's storage can do."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from .buffers import borrow_buffer, return_buffer
from .files import CAN_READ_DIRECT, open_for_reading, read_at
from .memory import PAGE_BYTES, as_memoryview
from .plan import SPAN_BYTES

_OVERLAPPED_READS = 5


class FileProbes:
    """Reads between `position`, where the load is, and `end`, so that the load uses what they cache."""

    def __init__(self, path: Path, end: int) -> None:
        self.position = 0
        self._path = path
        self._end = end

    def overlap_gain(self) -> float:
        # Two spans ahead is beyond what the system has read ahead.
        offsets = [self.position + SPAN_BYTES * (2 + index) for index in range(1 + _OVERLAPPED_READS)]
        if offsets[-1] >= self._end:
            return 1.0
        alone = self._time_one_byte(offsets[0])
        with ThreadPoolExecutor(_OVERLAPPED_READS, thread_name_prefix="warmload-trial") as pool:
            together = max(pool.map(self._time_one_byte, offsets[1:]))
        return _OVERLAPPED_READS * alone / max(together, 1e-9)

    def direct_speed(self) -> float:
        start = self.position + SPAN_BYTES - self.position % PAGE_BYTES
        if not CAN_READ_DIRECT or start + SPAN_BYTES > self._end:
            return 0.0
        buffer = borrow_buffer()
        try:
            with open_for_reading(self._path, direct=True) as file:
                began = time.perf_counter()
                read_at(file, self._path, start, as_memoryview(buffer[:SPAN_BYTES]))
                return SPAN_BYTES / max(time.perf_counter() - began, 1e-9)
        except OSError:
            return 0.0
        finally:
            return_buffer(buffer)

    def drive_bytes(self) -> int:
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # Containers may hide the counters.
            counters = psutil.disk_io_counters(nowrap=False)
            if counters is not None:
                return counters.read_bytes
        return 0

    def _time_one_byte(self, offset: int) -> float:
        with open_for_reading(self._path) as file:
            began = time.perf_counter()
            read_at(file, self._path, offset, memoryview(bytearray(1)))
            return time.perf_counter() - began
