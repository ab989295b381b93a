"""A new memory cgroup below this process's own, without swap. The page cache that it fills counts against its limit."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL, SIGTERM, signal
from typing import Any

_ROOT = Path("/sys/fs/cgroup")
_SAMPLE_SECONDS = 0.02
_STOP_SECONDS = 15


@dataclass
class Peaks:
    anonymous: int = 0
    total: int = 0


class MemoryGroup:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        v1 = next((names for names in own if "memory" in names.split(",")), None)
        self._is_v1 = v1 is not None
        parent = _ROOT / (v1 or "") / own[v1 or ""].lstrip("/")
        self._folder = parent / f"warmload-benchmark-{os.getpid()}"
        self._children: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "MemoryGroup":
        signal(SIGTERM, lambda *_: sys.exit(128 + SIGTERM))  # So that the group is still removed.
        try:
            self._folder.mkdir()
        except OSError as error:
            sys.exit(f"Cannot make a cgroup: {error}")
        try:
            self._set_limits()
        except BaseException:
            self._folder.rmdir()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_all()
        self._folder.rmdir()

    def start(self, command: list[str], **arguments: Any) -> "subprocess.Popen[bytes]":
        """The child joins before it runs the command, since memory stays charged to where it was taken."""
        joining = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self._folder / "cgroup.procs")]
        self._children.append(subprocess.Popen([*joining, *command], start_new_session=True, **arguments))
        return self._children[-1]

    def stop_all(self) -> None:
        """Only what `start` began, and its descendants, can be in the group."""
        for number in SIGTERM, SIGKILL:
            for child in self._children:  # It may not have joined yet.
                child.send_signal(number)
            for pid in self.pids():
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
            deadline = time.monotonic() + _STOP_SECONDS
            while self.pids() and time.monotonic() < deadline:
                time.sleep(0.1)
        while self._children:
            self._children.pop().wait()

    def pids(self) -> list[int]:
        return [int(pid) for pid in (self._folder / "cgroup.procs").read_text().split()]

    def anonymous(self) -> int:
        """What the system cannot take back."""
        counts = self._counts("memory.stat")
        return counts["rss" if self._is_v1 else "anon"] + counts["shmem"]

    def total(self) -> int:
        return int((self._folder / ("memory.usage_in_bytes" if self._is_v1 else "memory.current")).read_text())

    def kills(self) -> int:
        return self._counts("memory.oom_control" if self._is_v1 else "memory.events")["oom_kill"]

    @contextmanager
    def watching(self) -> Iterator[Peaks]:
        peaks, done = Peaks(self.anonymous(), self.total()), threading.Event()

        def watch() -> None:
            while not done.wait(_SAMPLE_SECONDS):
                peaks.anonymous = max(peaks.anonymous, self.anonymous())
                peaks.total = max(peaks.total, self.total())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield peaks
        finally:
            done.set()
            watcher.join()

    def _set_limits(self) -> None:
        limit = self.limit or (-1 if self._is_v1 else "max")
        name = "memory.limit_in_bytes" if self._is_v1 else "memory.max"
        if not (self._folder / name).exists():
            sys.exit(f"{self._folder.parent} gives its children no memory controller. In cgroup v2, run from the root.")
        swap = {"memory.memsw.limit_in_bytes": limit, "memory.swappiness": 0} if self._is_v1 else {"memory.swap.max": 0}
        for setting, value in {name: limit, **swap}.items():
            if (self._folder / setting).exists():  # Swap may not be accounted.
                (self._folder / setting).write_text(str(value))

    def _counts(self, name: str) -> dict[str, int]:
        return {key: int(value) for key, value in map(str.split, (self._folder / name).read_text().splitlines())}
