"""Keeping the pins, the cache and the host's list in step with the folders."""

import threading
import time
from collections.abc import Collection
from functools import partial

from ..common.console import logger
from ..timing.log import explain
from .add_ons.library import Library
from .add_ons.usage import Usage
from .catalog.catalog import Catalog
from .following import Follower
from .guessing import Guessing
from .host import Host
from .pressure import watch_memory
from .service import Service
from .warming import Warming

_TICK_SECONDS = 0.3
_PIN_RETRY_SECONDS = 20
_STAGING_SECONDS = 3  # Another process may have added or removed a copy, or freed RAM.


class Upkeep:
    """The thread that passes changes on to the host, the pins and the cache, and the one that watches the memory."""

    def __init__(
        self,
        service: Service,
        host: Host,
        catalog: Catalog,
        warming: Warming,
        guessing: Guessing,
        libraries: Collection[Library],
        usage: Usage,
    ) -> None:
        self._libraries = libraries
        self._usage = usage
        self._service = service
        self._host = host
        self._catalog = catalog
        self._warming = warming
        self._guessing = guessing
        self._follower = Follower(service, host, catalog, warming.pins)
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        if not self._threads:
            self._stopped = threading.Event()
            self._catalog.start()
            self._threads = [
                threading.Thread(target=partial(self._run, self._stopped), name="warmload-upkeep", daemon=True),
                threading.Thread(
                    target=partial(watch_memory, self._service, self._stopped), name="warmload-memory", daemon=True
                ),
            ]
            for thread in self._threads:
                thread.start()

    def stop(self) -> None:
        threads, self._threads = self._threads, []
        if threads:
            self._stopped.set()
            self._catalog.stop()
        for thread in threads:
            thread.join(2)
        for library in self._libraries:
            library.stop()
        self._usage.save()

    def _run(self, stopped: threading.Event) -> None:
        modules_seen = None
        followed, pins_due_at, staging_due_at = None, 0.0, 0.0
        while not stopped.wait(_TICK_SECONDS):
            try:
                seen, renamed = self._follower.seen, self._follower.step()
                if (models := self._follower.seen) is not seen:
                    for old_name, name in renamed.items():
                        self._warming.modules.rename(old_name, name)
                    self._warming.apply_pins()
                    if any(seen.get(name) != models.get(name) for name in self._warming.pins.names):
                        pins_due_at = 0.0
                for library in self._libraries:
                    library.follow()
                now = models, self._host.active_path(), self._host.selected_path()
                if now != followed and self._service.store.is_enabled and self._host.follow(models):
                    followed = now
                add_ons = [library.pinned_models for library in self._libraries]
                if (modules := (self._warming.modules.changes, self._service.held_files, add_ons)) != modules_seen:
                    modules_seen, pins_due_at = modules, 0.0
                if time.monotonic() >= pins_due_at and self._warming.warm_pins():
                    for library in self._libraries:
                        library.warm_pins()
                    pins_due_at = time.monotonic() + _PIN_RETRY_SECONDS
                self._guessing.tick()
                if time.monotonic() >= staging_due_at:
                    self._look_around()
                    staging_due_at = time.monotonic() + _STAGING_SECONDS
                self._service.locking.lock_until(lambda: self._is_busy() or stopped.is_set())
            except Exception as error:
                logger.warning("The list of models could not be brought up to date. %s", explain(error))
                stopped.wait(_PIN_RETRY_SECONDS)

    def _is_busy(self) -> bool:
        return self._service.is_loading() or self._host.is_working()

    def _look_around(self) -> None:
        if not self._is_busy():
            self._service.store.refresh_budget()
            self._usage.save()
        if (staging := self._service.staging) is not None:
            staging.refresh()
