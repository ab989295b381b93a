"""Hearing of changes in folders, through watchdog. An event is only a hint to look again."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...formats.index import is_index
from .folder import Accepts

_READS = {"opened", "closed_no_write"}  # Such as our own. Any other kind counts, also "events_lost".
_WRITES = {"modified", "attrib", "closed"}


class Events:
    """The watchdog observer of one models folder and the folders that it links to."""

    def __init__(self, accepts: Accepts, on_hint: Callable[[], None]) -> None:
        self._accepts = accepts
        self._on_hint = on_hint
        self._observer: Any = None
        self._folders: Mapping[str, bool] = {}
        self._has_new_folder = False  # On Linux, watchdog 6 does not watch one that was moved in.

    def listen_to(self, folders: Mapping[str, bool]) -> bool:
        """By real path, whether its subfolders count too. True if the watches are new. Raises OSError if refused."""
        if self._observer is not None and folders == self._folders and self._hears_all():
            return False
        self.stop()
        if not folders:
            return False
        try:
            from watchdog.observers import Observer  # With --skip-install, the host may lack it.
        except ImportError as error:
            raise OSError("watchdog is not installed") from error
        self._observer, self._folders, self._has_new_folder = Observer(), folders, False
        try:
            self._observer.start()
            for folder, recursive in folders.items():
                self._observer.schedule(self, folder, recursive=recursive)
            for emitter in self._observer.emitters:
                emitter.on_thread_stop = _only_once(emitter.on_thread_stop)
        except Exception as error:  # What macOS's backend raises is no OSError.
            self.stop()
            raise OSError(getattr(error, "strerror", None) or str(error)) from error
        return True

    def stop(self) -> None:
        observer, self._observer = self._observer, None
        if observer is not None:
            with suppress(OSError, RuntimeError):
                observer.stop()
                observer.join()

    def dispatch(self, event: Any) -> None:
        """watchdog calls this."""
        if event.event_type in _READS:
            return
        if event.is_directory and event.event_type == "created":
            self._has_new_folder = True
        # A link to a folder, or a download's control file, comes and goes like any other file.
        is_write = event.event_type in _WRITES and not event.is_directory
        name = os.path.basename(event.src_path)
        if not is_write or self._accepts(name) or is_index(name):
            self._on_hint()

    def _hears_all(self) -> bool:
        return not self._has_new_folder and all(emitter.is_alive() for emitter in self._observer.emitters)


def _only_once(close: Callable[[], None]) -> Callable[[], None]:
    """On Windows, watchdog 6 may close a folder's handle twice, when its number already stands for something else."""
    first = threading.Lock()

    def close_once() -> None:
        if first.acquire(blocking=False):
            close()

    return close_once
