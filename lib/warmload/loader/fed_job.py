"""The base of the jobs that get a load's bytes as they pass."""

import threading
from pathlib import Path

from .scheduler import DiskScheduler, Job, Priority


class FedJob(Job):
    """A job with a backlog that a load feeds. Once the load is over, it reads what it still lacks."""

    def __init__(self, scheduler: DiskScheduler, priority: Priority, path: Path) -> None:
        super().__init__(scheduler, priority, path)
        self._backlog_changed = threading.Condition()
        self._load_is_over = False

    def finish(self) -> None:
        """No more bytes will be offered."""
        with self._backlog_changed:
            self._load_is_over = True
            self._backlog_changed.notify()

    def cancel(self) -> None:
        super().cancel()
        self.finish()
