"""Telling when a new file is whole. Only Linux says that a writer has finished, and not on every mount."""

import time

from ...common.units import KIB
from ...formats.index import is_index
from .folder import Found

SETTLE_SECONDS = 1.5
_STALL_SECONDS = 120
_TAIL_BYTES = 64 * KIB


class Arrival:
    """A file that changed while its folder was watched."""

    def __init__(self, found: Found) -> None:
        self._found = found
        self._due_at = time.monotonic() + SETTLE_SECONDS
        self._trusted_at = self._due_at + _STALL_SECONDS

    def has_settled(self) -> bool:
        if time.monotonic() < self._due_at:
            return False
        self._due_at = time.monotonic() + SETTLE_SECONDS
        files = self._found.shards or [self._found]
        try:
            if any(map(_has_changed, files)):  # A polled folder's last scan may be seconds old.
                return False
            return time.monotonic() >= self._trusted_at or not any(map(_ends_in_zeros, files))
        except PermissionError:  # On Windows, while its writer holds it.
            return time.monotonic() >= self._trusted_at
        except OSError:  # Its row will say why it cannot be read.
            return True


def _has_changed(found: Found) -> bool:
    status = found.path.stat()
    is_bare_index = is_index(found.path.name)  # None of its shards is there yet, so its size counts as nothing.
    return not is_bare_index and (status.st_size, status.st_mtime_ns) != found.version


def _ends_in_zeros(found: Found) -> bool:
    """As a download does that sets its size first. It may pause for long."""
    with found.path.open("rb") as stream:
        stream.seek(max(0, found.size - _TAIL_BYTES))
        return not any(stream.read(_TAIL_BYTES))
