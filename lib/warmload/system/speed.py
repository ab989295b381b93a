"""Measuring a drive by reading a model that lies on it. Nothing is written."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import explaining_os_errors
from ..common.units import MIB, format_bytes, format_seconds
from .drives import storage_of
from .files import open_for_reading, read_at
from .identity import FileIdentity
from .page_cache import CAN_DROP_FROM_PAGE_CACHE, drop_from_page_cache, supports_direct_reads
from .raw import PAGE_BYTES, allocate, as_memoryview

_READ_BYTES = 8 * MIB
_STREAMS = 4
_SECONDS_EACH = 1.5
_SEEKS = 15
_OVERLAP_MUST_GAIN = 1.2
_TELLING_BYTES = 200 * MIB
_SDXL_BYTES = 6.94e9


@dataclass(frozen=True)
class DiskSpeed:
    """The result of the disk test."""

    storage: str
    one_stream: float  # Bytes a second.
    several_streams: float
    access_seconds: float
    file_bytes: int

    def __str__(self) -> str:
        best = max(self.one_stream, self.several_streams)
        text = (
            f"This is {self.storage}. It reads {format_bytes(self.one_stream)}/s in one stream and "
            f"{format_bytes(self.several_streams)}/s in {_STREAMS}, and a small read takes "
            f"{self.access_seconds * 1000:.1f} ms. A cold SDXL checkpoint needs {format_seconds(_SDXL_BYTES / best)}."
        )
        if self.file_bytes < _TELLING_BYTES:
            text += f" The largest model has only {format_bytes(self.file_bytes)}, so these figures are rough."
        return text


def measure_disk(path: Path, before_each_read: Callable[[], None] = lambda: None) -> DiskSpeed:
    """Takes a few seconds, however slow the drive is."""
    with explaining_os_errors(path):
        reader = _TimedReader(FileIdentity.of(path), before_each_read)
        reader.read([reader.file.size - 1], PAGE_BYTES)  # A sleeping disk spins up here.
        # Different halves, since a server or a drive has a cache of its own.
        middle = reader.file.size // 2 // _READ_BYTES * _READ_BYTES
        one = reader.stream(range(0, middle or reader.file.size, _READ_BYTES), 1)
        several = reader.stream(range(middle, reader.file.size, _READ_BYTES), _STREAMS)
        offsets = random.Random().choices(range(reader.file.size), k=_SEEKS)
        access = statistics.median(reader.read([offset], PAGE_BYTES)[1] for offset in offsets)
    gains = several > one * _OVERLAP_MUST_GAIN
    storage = storage_of(path).as_measured(max(one, several), gains_from_overlap=gains)
    return DiskSpeed(storage.words, one, several, access, reader.file.size)


class _TimedReader:
    """Times reads of one file that bypass the page cache."""

    def __init__(self, file: FileIdentity, before_each_read: Callable[[], None]) -> None:
        self.file = file
        self._before_each_read = before_each_read
        self._direct = supports_direct_reads(file.path)

    def stream(self, offsets: range, threads: int) -> float:
        if not self._direct and CAN_DROP_FROM_PAGE_CACHE:
            drop_from_page_cache(self.file.path)
        shared = iter(offsets)
        with ThreadPoolExecutor(threads, thread_name_prefix="warmload-trial") as pool:
            results = list(pool.map(lambda _: self.read(shared, _READ_BYTES), range(threads)))
        return sum(nbytes for nbytes, _ in results) / max(1e-9, *(seconds for _, seconds in results))

    def read(self, offsets: Iterator[int] | list[int], nbytes: int) -> tuple[int, float]:
        """The bytes read, and the seconds that took."""
        buffer = as_memoryview(allocate(nbytes, for_direct_reads=True).zero_())
        done = 0
        with open_for_reading(self.file.path, direct=self._direct) as stream:
            began = time.perf_counter()
            for offset in offsets:
                self._before_each_read()
                start = offset - offset % PAGE_BYTES
                count = min(nbytes, self.file.size - start)
                read_at(stream, self.file.path, start, buffer, at_least=count)
                done += count
                if time.perf_counter() - began >= _SECONDS_EACH:
                    break
            return done, time.perf_counter() - began
