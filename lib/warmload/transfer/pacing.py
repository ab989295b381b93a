"""Choosing how many reads to keep in flight, and whether to bypass the page cache.

Drives misreport what they are, and a file may be cached in part, so both follow measurements:

- Reads start one at a time. Fast ones (cached, or an SSD) go to a few at once.
- Slow ones go to a few and then to many, for as long as each step pays. A small trial comes
  first, because on a hard disk even one such step would be spent seeking.
- Reads turn direct when their bytes come from a local drive that delivers 1 GB/s or more.
"""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import psutil

from ..system.files import CAN_READ_DIRECT, open_for_reading, read_at
from ..system.identity import SHARD_STRIDE, FileIdentity
from ..system.raw import PAGE_BYTES, allocate, as_memoryview
from .buffers import borrow_buffer, return_buffer
from .spans import SPAN_BYTES

FEW = 4
DIRECT = 8
MANY = 16

_FASTER_THAN_ANY_HARD_DISK = 600e6
# Below this, the next start of the web UI is better served by leaving the file in the page cache.
_WORTH_READING_DIRECT = 1e9
_DIRECT_TRIALS = 3
_STILL_CACHED = 0.4  # Of the best speed that reads have had without a drive.
_MOST_BYTES_UNCOUNTED = 250e6  # A drive may be nearly as fast as the cache.
_TRIAL_MUST_GAIN = 2.0
_STEP_MUST_GAIN = 1.1
_WINDOW_BYTES = {1: 3e6, FEW: 30e6, MANY: 60e6}

_OVERLAPPED_READS = 5
_SAMPLE_BYTES = SPAN_BYTES // 2

_chance = random.Random()  # The shared one may be seeded for an image.


class Probes(Protocol):
    """The measurements that a pacer can ask for."""

    def overlap_gain(self) -> float:
        """How many times sooner a few small reads finish together than in turn."""

    def direct_speed(self) -> float:
        """Bytes a second of one direct read, or 0 where those are refused."""

    def drive_bytes(self) -> int:
        """A running count of bytes from local drives. The cache and the network do not move it."""


class Pacer:
    """Chooses `depth`, the number of reads in flight, and `direct`, from the speed of each finished read."""

    def __init__(self, probes: Probes, *, allow_direct: bool = True) -> None:
        self.depth = 1
        self.direct = False
        self._probes = probes
        self._lock = threading.Lock()
        self._direct_trials_left = _DIRECT_TRIALS if allow_direct else 0
        self._drive_bytes = probes.drive_bytes() if allow_direct else 0
        self._bytes_since_count = 0
        self._speed_without_drive = 0.0
        self._slow_single_speeds: list[float] = []
        self._best: tuple[int, float] | None = None  # Depth and speed, once the climb has begun.
        self._settled = False
        self._bytes = 0
        self._seconds = 0.0

    @property
    def fast_and_buffered(self) -> bool:
        return self.depth > 1 and self._best is None and not self.direct

    def observe(self, nbytes: int, seconds: float, depth: int) -> None:
        """`depth` is what it was when the read began."""
        with self._lock:
            if self.direct or depth != self.depth:
                return
            self._bytes += nbytes
            self._seconds += seconds
            speed = depth * self._bytes / max(self._seconds, 1e-9)
            # A cached part has ended, and what follows may be a hard disk: do not wait for a whole window.
            stalled = self._best is None and nbytes >= _WINDOW_BYTES[1] and speed < _FASTER_THAN_ANY_HARD_DISK / 2
            if self._bytes < _WINDOW_BYTES[depth] and not stalled:
                return
            if self._drive_is_fast():
                self.depth, self.direct = DIRECT, True
            elif not self._settled:
                self._choose_depth(speed)
            self._bytes, self._seconds = 0, 0.0

    def refuse_direct(self) -> None:
        with self._lock:
            self.depth, self.direct, self._direct_trials_left = FEW, False, 0

    def _drive_is_fast(self) -> bool:
        if not self._direct_trials_left or not self._came_from_drive():
            return False
        speed = self._probes.direct_speed()
        near_miss = speed >= _WORTH_READING_DIRECT / 4
        self._direct_trials_left = self._direct_trials_left - 1 if near_miss else 0
        return speed >= _WORTH_READING_DIRECT

    def _came_from_drive(self) -> bool:
        """Counting the drives' bytes takes a third as long as a window from the cache, so that is done sparingly."""
        self._bytes_since_count += self._bytes
        speed = self._bytes / max(self._seconds, 1e-9)
        is_still_cached = self._speed_without_drive > 0 and speed > self._speed_without_drive * _STILL_CACHED
        if is_still_cached and self._bytes_since_count < _MOST_BYTES_UNCOUNTED:
            return False
        before, self._drive_bytes = self._drive_bytes, self._probes.drive_bytes()
        came_from_drive = self._drive_bytes - before >= self._bytes_since_count / 2
        self._bytes_since_count = 0
        if not came_from_drive:
            self._speed_without_drive = max(self._speed_without_drive, speed)
        return came_from_drive

    def _choose_depth(self, speed: float) -> None:
        if self._best is not None:
            best_depth, best_speed = self._best
            gained = speed > best_speed * _STEP_MUST_GAIN
            self._best = (self.depth, speed)
            self._settled = not gained or self.depth == MANY
            self.depth = MANY if gained else best_depth
        elif speed >= _FASTER_THAN_ANY_HARD_DISK:
            self.depth = FEW
            self._slow_single_speeds.clear()
        elif self.depth > 1:
            self.depth = 1
        else:
            self._slow_single_speeds.append(speed)
            if len(self._slow_single_speeds) > 1:  # The first read may have waited for the disk to spin up.
                self._best = (1, max(self._slow_single_speeds))
                self._settled = self._probes.overlap_gain() < _TRIAL_MUST_GAIN
                self.depth = 1 if self._settled else FEW


class FileProbes:
    """Small trial reads for the pacer, between `position` and `end`, so that the load uses what they cache."""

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


def is_fast_to_read(model: FileIdentity) -> bool:
    """Whether each quarter comes faster than from a hard disk, a network or a SATA drive, given two tries.

    The places are random, since each sample leaves its own in the page cache.
    """
    file, buffer = max(model.files, key=lambda file: file.size), allocate(_SAMPLE_BYTES).zero_()

    def is_fast(quarter: int) -> bool:
        start, began = int(max(0, file.size - _SAMPLE_BYTES) * (quarter + _chance.random()) / 4), time.perf_counter()
        read_at(stream, file.path, start, as_memoryview(buffer[: file.size]))
        return time.perf_counter() - began < _SAMPLE_BYTES / _FASTER_THAN_ANY_HARD_DISK

    with open_for_reading(file.path) as stream:
        return all(is_fast(quarter) or is_fast(quarter) for quarter in reversed(range(4)))


def _time_one_byte(place: tuple[Path, int]) -> float:
    path, offset = place
    with open_for_reading(path) as file:
        began = time.perf_counter()
        read_at(file, path, offset, memoryview(bytearray(1)))
        return time.perf_counter() - began
