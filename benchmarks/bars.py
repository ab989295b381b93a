"""What the benchmarks share: ratios with their bars, and peak memory."""

import re
import statistics
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from warmload.common.units import KIB, MIB

_EXTRA_MEMORY_BAR_MIB = 512


@dataclass(frozen=True)
class Bar:
    case: str
    seconds: list[float]
    baseline: str
    baseline_seconds: list[float]
    limit: float | None  # None for a figure that is only reported.

    @property
    def ratio(self) -> float:
        return statistics.median(self.seconds) / statistics.median(self.baseline_seconds)

    @property
    def missed(self) -> bool:
        return self.limit is not None and self.ratio > self.limit


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def report(bars: Iterable[Bar]) -> int:
    """Prints a table row as each bar is measured. Returns the exit status."""
    missed = False
    for bar in bars:
        verdict = "" if bar.limit is None else f"{bar.limit:.3g} {'MISSED' if bar.missed else 'met'}"
        against = f"{bar.baseline} | {spread(bar.baseline_seconds)}"
        ratio = f"{bar.ratio:.{3 if bar.ratio < 0.1 else 2}f}"
        print(f"| {bar.case} | {spread(bar.seconds)} | {against} | {ratio} | {verdict} |", flush=True)
        missed |= bar.missed
    return int(missed)


def check_extra_memory(nbytes: int) -> None:
    print(f"RAM beyond the model and the cache: {nbytes / MIB:.0f} MiB (bar: {_EXTRA_MEMORY_BAR_MIB})")
    if nbytes > _EXTRA_MEMORY_BAR_MIB * MIB:
        sys.exit("The memory bar is missed.")


@contextmanager
def noting_own_growth(growths: list[int]) -> Iterator[None]:
    """Linux keeps this process's peak itself, so unlike PeakMemory this takes no time from what is measured."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * KIB

    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak to the present level.
    before = peak()
    yield
    growths.append(max(0, peak() - before))


class PeakMemory:
    """How far a process's resident memory rose above its level on entry."""

    def __init__(self, pid: int | None = None) -> None:
        self.growth = 0
        self._process = psutil.Process(pid)
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch)

    def __enter__(self) -> "PeakMemory":
        self._start = self._process.memory_info().rss
        self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._watcher.join()

    @property
    def peak(self) -> int:
        return int(self._start + self.growth)

    def _watch(self) -> None:
        finished = False
        with suppress(psutil.NoSuchProcess):
            while not finished:
                finished = self._done.wait(0.002)
                self.growth = max(self.growth, self._process.memory_info().rss - self._start)
