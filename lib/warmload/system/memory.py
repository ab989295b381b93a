"""How much memory this process can really have, and how much the system has swapped."""

import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from ..common.units import format_bytes
from . import paging_file
from .raw import PAGE_BYTES


@dataclass(frozen=True)
class SystemMemory:
    """The RAM that this process may use and what is left of it, in bytes, under the tightest limit."""

    total: int
    available: int
    limited_by: str = field(default="", compare=False)

    @property
    def availability(self) -> str:
        limit = f" under {self.limited_by}" if self.limited_by else ""
        return f"{format_bytes(self.available)} available{limit}"


def measure_memory(untouched_bytes: int = 0) -> SystemMemory:
    """Physical RAM, cut down by Windows' commit limit and by a container's limits.

    `untouched_bytes` were allocated but not yet written, and count as available. Only Windows has charged for them.
    """
    ram = psutil.virtual_memory()
    limits = [SystemMemory(ram.total, ram.available), *cgroup_limits()]
    if sys.platform == "win32":
        limits.append(SystemMemory(ram.total, commit_headroom() + untouched_bytes, "Windows' commit limit"))
    tightest = min(limits, key=lambda limit: limit.available)
    return SystemMemory(min(limit.total for limit in limits), tightest.available, tightest.limited_by)


def cgroup_limits(root: Path = Path("/")) -> Iterator[SystemMemory]:
    """The limit of this process's cgroup and of each ancestor. psutil sees only the machine's RAM."""
    try:
        memberships = (root / "proc/self/cgroup").read_bytes().split(b"\n")  # A name may hold any other byte.
    except OSError:
        return
    files: tuple[tuple[str, ...], str, str]
    for membership in filter(None, memberships):
        _, controllers, group = os.fsdecode(membership).split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", (("memory.max", "memory.high"), "memory.current", "")
        elif "memory" in controllers.split(","):
            mount, files = "sys/fs/cgroup/memory", (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")
        else:
            continue
        below_mount = PurePosixPath(group.lstrip("/"))
        for ancestor in (below_mount, *below_mount.parents):
            yield from _read_limits(root / mount / ancestor, *files)


def _read_limits(folder: Path, limit_files: tuple[str, ...], usage_file: str, prefix: str) -> Iterator[SystemMemory]:
    limits = [limit for name in limit_files if (limit := _read_number(folder / name)) is not None]
    if not limits or (usage := _read_number(folder / usage_file)) is None:
        return
    counters = _read_counters(folder / "memory.stat")
    # In v1, this also tells of ancestors that a container cannot see.
    limit = min(*limits, counters.get("hierarchical_memory_limit", sys.maxsize))
    # Usage counts the file cache, which our own reads fill and the kernel gives up on demand.
    file_cache = sum(counters.get(f"{prefix}{name}", 0) for name in ("inactive_file", "active_file"))
    yield SystemMemory(limit, max(0, limit - usage + file_cache), "the container's limit")


def _read_number(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):  # No such group in this container, or the limit is "max".
        return None


def _read_counters(path: Path) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError):  # A sandbox may give a limit and no counters.
        return {}


if sys.platform == "win32":
    import ctypes

    class _MemoryStatus(ctypes.Structure):
        """Windows' MEMORYSTATUSEX structure."""

        _fields_ = (
            ("dwLength", ctypes.c_uint32),
            ("dwMemoryLoad", ctypes.c_uint32),
            ("ullTotalPhys", ctypes.c_uint64),
            ("ullAvailPhys", ctypes.c_uint64),
            ("ullTotalPageFile", ctypes.c_uint64),
            ("ullAvailPageFile", ctypes.c_uint64),
            ("ullTotalVirtual", ctypes.c_uint64),
            ("ullAvailVirtual", ctypes.c_uint64),
            ("ullAvailExtendedVirtual", ctypes.c_uint64),
        )

    class Commit(NamedTuple):
        """What Windows can promise to programs, in bytes."""

        limit: int
        available: int
        paging_files: int
        growth: int  # What those can still grow by.

    def commit_headroom() -> int:
        """What Windows will still promise, once its paging files have grown. Past it, allocations fail with 1455."""
        commit = measure_commit()
        return commit.available + commit.growth

    def measure_commit() -> Commit:
        status = _MemoryStatus(dwLength=ctypes.sizeof(_MemoryStatus))
        if not ctypes.WinDLL("kernel32", use_last_error=True).GlobalMemoryStatusEx(ctypes.byref(status)):
            raise ctypes.WinError(ctypes.get_last_error())
        present = max(0, status.ullTotalPageFile - status.ullTotalPhys)
        growth = paging_file.measure_room_to_grow(status.ullTotalPhys, present)
        return Commit(status.ullTotalPageFile, status.ullAvailPageFile, present, growth)


class SwapCounters(NamedTuple):
    """The bytes that the whole machine has swapped in and out so far."""

    read: int  # Zero except on Linux. Other systems count the pages of ordinary files in too.
    written: int

    def since(self, earlier: "SwapCounters") -> int:
        return max(0, self.read - earlier.read) + max(0, self.written - earlier.written)


if sys.platform == "win32":
    import ctypes

    _PERFORMANCE_INFORMATION = 2
    _DIRTY_PAGES_WRITTEN = 24  # Its place in that structure, in 32-bit words.

    def measure_swapping() -> SwapCounters:
        """psutil has no such counters on Windows."""
        words = (ctypes.c_uint32 * 256)()
        query = ctypes.WinDLL("ntdll").NtQuerySystemInformation
        if query(_PERFORMANCE_INFORMATION, words, ctypes.sizeof(words), None):
            return SwapCounters(0, 0)
        return SwapCounters(0, words[_DIRTY_PAGES_WRITTEN] * PAGE_BYTES)

else:

    def measure_swapping() -> SwapCounters:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Containers may hide the counters, which then read as zero.
            swap = psutil.swap_memory()
        return SwapCounters(swap.sin if sys.platform == "linux" else 0, swap.sout)
