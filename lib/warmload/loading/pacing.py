"""Choosing how many reads to keep in flight, and whether to bypass the system's file cache.

Drives misreport what they are, and a file may be cached in part, so the choice follows the speed
of the load's own reads:

    one at a time ── fast ──▶ a few at once ── from the drive, 1 GB/s or more ──▶ direct
          │    ◀── slow ──────┘
          └── slow, and a trial shows that overlap pays ──▶ many at once

A hard disk never leaves the first state: interleaved reads would make it seek.
"""

import contextlib
import threading
import time
from collections.abc import Callable

import psutil

from .files import CAN_READ_DIRECT

FEW = 4
MANY = 16

_FASTER_THAN_ANY_HARD_DISK = 600e6
# Below this, the next start of the web UI is better served by leaving the file in the system's cache.
_WORTH_READING_DIRECT = 1e9
_OVERLAP_MUST_GAIN = 1.3
_TRIAL_MISLED_BELOW = 0.7
_SAMPLE_BYTES = 3_000_000
_WINDOW_BYTES = 30_000_000


def bytes_read_from_drives() -> int:
    """A system-wide count, which stands still while reads come from the cache or the network."""
    with contextlib.suppress(OSError, RuntimeError, ValueError, NotImplementedError):
        counters = psutil.disk_io_counters(nowrap=False)
        if counters is not None:
            return counters.read_bytes
    return 0


class Pacer:
    """Told of each finished read; readers follow its `depth` and `direct`."""

    def __init__(
        self,
        measure_overlap: Callable[[], float],
        clock: Callable[[], float] = time.perf_counter,
        drive_counter: Callable[[], int] = bytes_read_from_drives,
    ) -> None:
        """`measure_overlap` tries several small reads at once and returns their joint speed."""
        self.depth = 1
        self.direct = False
        self._measure_overlap = measure_overlap
        self._clock = clock
        self._drive_counter = drive_counter
        self._lock = threading.Lock()
        self._slow_depth: int | None = None
        self._slow_speeds: list[float] = []
        self._may_go_direct = CAN_READ_DIRECT
        self._buffered_speed = 0.0
        self._restart_window()

    def observe(self, nbytes: int, seconds: float) -> None:
        with self._lock:
            self._bytes += nbytes
            self._read_seconds += seconds
            if self.depth == 1:
                if self._bytes >= _SAMPLE_BYTES:
                    self._judge_single_reads()
            elif self.depth == FEW:
                crawling = nbytes >= _SAMPLE_BYTES and nbytes * FEW < seconds * _FASTER_THAN_ANY_HARD_DISK / 2
                if crawling and not self.direct:  # The cached part of the file has ended.
                    self.depth = 1
                    self._restart_window()
                elif self._bytes >= _WINDOW_BYTES:
                    self._judge_few()
            elif self._bytes >= 2 * MANY * _SAMPLE_BYTES:
                self._judge_many()

    def refuse_direct(self) -> None:
        with self._lock:
            self.direct = self._may_go_direct = False

    def _restart_window(self) -> None:
        self._bytes = 0
        self._read_seconds = 0.0
        self._window_start = self._clock()
        self._drive_bytes = self._drive_counter() if self.depth == FEW and self._may_go_direct else 0

    def _window_speed(self) -> float:
        return self._bytes / max(self._clock() - self._window_start, 1e-9)

    def _judge_single_reads(self) -> None:
        speed = self._bytes / max(self._read_seconds, 1e-9)
        if speed >= _FASTER_THAN_ANY_HARD_DISK:
            self.depth = FEW
        elif self._slow_depth is not None:
            self.depth = self._slow_depth
        else:
            self._slow_speeds.append(speed)
            if len(self._slow_speeds) > 1:  # The first read may have waited for the disk to spin up.
                pays = self._measure_overlap() > max(self._slow_speeds) * _OVERLAP_MUST_GAIN
                self.depth = self._slow_depth = MANY if pays else 1
        self._restart_window()

    def _judge_few(self) -> None:
        speed = self._window_speed()
        if self.direct:
            if speed < self._buffered_speed / 2:
                self.direct = self._may_go_direct = False
        elif self._may_go_direct and speed >= _WORTH_READING_DIRECT:
            self.direct = self._drive_counter() - self._drive_bytes >= self._bytes / 2
            self._buffered_speed = speed
        self._restart_window()

    def _judge_many(self) -> None:
        if self._window_speed() < max(self._slow_speeds) * _TRIAL_MISLED_BELOW:
            self.depth = self._slow_depth = 1
        self._restart_window()
