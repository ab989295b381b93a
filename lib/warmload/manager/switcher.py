"""Switch in the tab: having the host select a checkpoint, one request after another."""

import threading
from collections.abc import Callable

from ..timing.log import LoadLog, explain
from ..timing.recorder import Recorder
from .errors import RefusedError


class Switcher:
    """The switch under way, and the one that follows it. A failure is logged as a failed load."""

    def __init__(self, select: Callable[[str], None], log: LoadLog) -> None:
        self.current: str | None = None
        self.waiting: str | None = None
        self._select = select
        self._log = log
        self._lock = threading.Lock()

    def request(self, name: str) -> str | None:
        """Returns at once, with the name of a waiting checkpoint whose place this one has taken."""
        with self._lock:
            if self.current is None:
                self.current = name
                threading.Thread(target=self._run, args=(name,), name="warmload-switch", daemon=True).start()
                return None
            displaced, self.waiting = self.waiting, None if name == self.current else name
            return None if displaced == name else displaced

    def _run(self, name: str | None) -> None:
        while name is not None:
            before = self._log.reports
            try:
                self._select(name)
            except Exception as error:
                if self._log.reports is before or not self._log.reports[0].error:
                    cause = str(error) if isinstance(error, RefusedError) else explain(error)
                    self._log.add(Recorder(name).finish(cause))
            with self._lock:
                name = self.current = self.waiting
                self.waiting = None
