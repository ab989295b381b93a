"""Giving memory back while another program, or the web UI itself, is taking it."""

import threading

from ..common.console import logger
from ..timing.log import explain
from .service import Service

_FASTEST_GROWTH = 10e9  # Bytes a second at which a program takes fresh memory.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 0.5
_SECONDS_AFTER_ERROR = 20


def watch_memory(service: Service, stopped: threading.Event) -> None:
    """It has a thread of its own, which never waits for a drive. It looks more often as less is left."""
    seconds = _SHORTEST_SECONDS
    while not stopped.wait(seconds):
        try:
            service.locking.watch_vram()
            available = service.store.give_way_if_short().available
            seconds = min(max(available / _FASTEST_GROWTH, _SHORTEST_SECONDS), _LONGEST_SECONDS)
            if service.locking.is_in_the_way:
                seconds = min(seconds, 2 * _SHORTEST_SECONDS)
            elif not service.store.held_bytes:
                seconds = _LONGEST_SECONDS
        except Exception as error:
            service.store.clear()
            logger.warning("The cache was emptied, since free memory could not be measured. %s", explain(error))
            seconds = _SECONDS_AFTER_ERROR
