"""The check of the machine inside a host: on a thread of its own, and only while the host needs nothing."""

import math
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..check.machine import MachineCheck
from ..common.units import MIB
from ..loader.prefetch import PrefetchJob
from ..loader.scheduler import Priority
from ..system.memory import measure_memory
from ..system.stalls import StalledError, unless_stalled
from .catalog.catalog import Catalog
from .catalog.folder import largest_first
from .errors import RefusedError
from .host import Host
from .service import Service

_LEFT_BYTES = 512 * MIB  # Of available RAM. The check stops if half of that goes too.
_SECONDS_TO_STOP = 2  # After that, it is left in a read that its drive does not answer.


class Checkup:
    """The running or latest check.

    It takes its RAM from the cache's reserve, which only a job needs. So the budget stands still meanwhile, and the
    check gives way before any warm model does.
    """

    def __init__(self, service: Service, host: Host, catalog: Catalog) -> None:
        self.latest: MachineCheck | None = None
        self.step = ""  # The name of the running one.
        self._service = service
        self._host = host
        self._catalog = catalog
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        with self._lock:
            if self.is_running:
                raise RefusedError("The check is running already.")
            if self._is_host_busy():
                raise RefusedError("A job or a load is running. Check the machine when that has ended.")
            ram_bytes = max(0, measure_memory().available - _LEFT_BYTES)
            check = MachineCheck(self._host.compute_device(), self._models(), ram_bytes, is_in_web_ui=True)
            self.latest, self.step = check, ""
            self._thread = threading.Thread(target=self._run, args=(check,), name="warmload-check", daemon=True)
            self._thread.start()

    def cancel(self) -> None:
        self._stop("The check was cancelled.")

    def give_way(self) -> None:
        """Before a job or a load. It returns once the check's VRAM and RAM are free."""
        self._stop("The check gave way to a job or a load.")

    def _stop(self, reason: str) -> None:
        with self._lock:
            check, thread = self.latest, self._thread
        if check is not None and thread is not None and thread.is_alive():
            check.stop(reason)
            thread.join()

    def _is_host_busy(self) -> bool:
        is_awaited = any(job.priority <= Priority.PRELOAD for job in self._service.scheduler.jobs(PrefetchJob))
        return is_awaited or self._service.is_loading() or self._host.is_working()

    def _models(self) -> list[Path]:
        """Those in use come last, since a cold load drops its file from the system's cache."""
        in_use = {self._host.active_path(), self._host.selected_path(), *self._service.loaded}
        in_use |= {file.path for file in self._service.afterwards.page_tier.presence()}
        files = largest_first(model.found for model in self._catalog.models.values() if not model.problem)
        return sorted(files, key=in_use.__contains__)

    def _run(self, check: MachineCheck) -> None:
        store, give_up_at = self._service.store, math.inf

        def watch(seconds: float) -> bool:
            nonlocal give_up_at
            if self._is_host_busy():
                check.stop("The check gave way to a job or a load.")
            elif measure_memory().available < _LEFT_BYTES // 2:
                check.stop("The check stopped, since RAM ran short.")
            if check.findings.stopped_because:
                give_up_at = min(give_up_at, time.monotonic() + _SECONDS_TO_STOP)
            return time.monotonic() > give_up_at

        def note_step(name: str) -> None:
            if self.latest is check:
                self.step = name

        followed, store.follows_memory = store.follows_memory, False
        try:
            with self._service.scheduler.foreground(), suppress(StalledError):
                unless_stalled(Path(), lambda: check.run(note_step), watch)
        finally:
            store.follows_memory = followed
