"""Small trial reads that tell the pacer what a file's storage can do."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from ..system.files import CAN_READ_DIRECT, open_for_reading, read_at
from ..system.identity import SHARD_STRIDE, FileIdentity
from ..system.raw import PAGE_BYTES, as_memoryview
from .buffers import borrow_buffer, return_buffer
from .spans import SPAN_BYTES

_OVERLAPPED_READS = 5


class FileProbes:
    """Reads between `position`, where the load is, and `end`, so that the load uses what they cache."""

    def __init__(self, model: FileIdentity, end: int) -> None:
        self.position = 0
        self._files = model.files
        self._end = end

    def overlap_gain(self) -> float:
        # Two spans ahead is beyond what the system has read ahead.
        ahead = (self._ahead(SPAN_BYTES * (2 + index), 1) for index in range(1 + _OVERLAPPED_READS))
        places = list(filter(None, ahead))
        if len(places) <= _OVERLAPPED_READS:
            return 1.0
        alone = _time_one_byte(places[0])
        with ThreadPoolExecutor(_OVERLAPPED_READS, thread_name_prefix="warmload-trial") as pool:
            together = max(pool.map(_time_one_byte, places[1:]))
        return _OVERLAPPED_READS * alone / max(together, 1e-9)

    def direct_speed(self) -> float:
        place = self._ahead(SPAN_BYTES, SPAN_BYTES)
        if not CAN_READ_DIRECT or place is None:
            return 0.0
        path, start = place
        buffer = borrow_buffer()
        try:
            with open_for_reading(path, direct=True) as file:
                began = time.perf_counter()
                read_at(file, path, start - start % PAGE_BYTES, as_memoryview(buffer[:SPAN_BYTES]))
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

    def _ahead(self, distance: int, nbytes: int) -> tuple[Path, int] | None:
        """A file and an offset in it with `nbytes` to read, about that far ahead."""
        first_shard, offset = divmod(self.position + distance, SHARD_STRIDE)
        for shard, file in enumerate(self._files[first_shard:], first_shard):
            if offset + nbytes <= min(file.size, self._end - shard * SHARD_STRIDE):
                return file.path, offset
            offset = max(0, offset - file.size)
        return None


def _time_one_byte(place: tuple[Path, int]) -> float:
    path, offset = place
    with open_for_reading(path) as file:
        began = time.perf_counter()
        read_at(file, path, offset, memoryview(bytearray(1)))
        return time.perf_counter() - began
