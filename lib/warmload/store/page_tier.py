"""The page cache as a second tier: which files we have read through it, and how much of each is still there."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ..system.identity import FileIdentity
from ..system.memory import measure_memory
from ..system.page_cache import bytes_in_page_cache, release_from_page_cache
from ..system.stalls import if_responsive

_REMEMBERED_FILES = 16
_SECONDS_BETWEEN_LOOKS = 3


class Presence(NamedTuple):
    """How much of a file the page cache has."""

    nbytes: int
    is_measured: bool  # Otherwise it follows from what was read, and from the RAM that was free for it.


class PageCacheTier:
    """The files that were read lately. Readers need no lock, since its dicts are replaced whole."""

    def __init__(self) -> None:
        self._read: dict[FileIdentity, int] = {}  # The bytes that went through the page cache, the newest file last.
        self._looked: tuple[float, dict[FileIdentity, Presence]] = (0, {})

    def note_read(self, file: FileIdentity, nbytes: int) -> None:
        others = [(other, each) for other, each in self._read.items() if other.path != file.path]
        nbytes = min(file.size, nbytes + self._read.get(file, 0))
        self._read, self._looked = dict([*others, (file, nbytes)][-_REMEMBERED_FILES:]), (0, {})

    def release_if_short(self, file: FileIdentity, end: int) -> None:
        """The RAM cache has the file up to `end`. A second copy would push out what only the page cache has."""
        if not file.shards and measure_memory().available < 2 * file.size:
            threading.Thread(target=_release, args=(file, end), name="warmload-free", daemon=True).start()
            self._read = self._read | {file: min(self._read.get(file, 0), file.size - end)}
            self._looked = (0, {})

    def presence(self) -> dict[FileIdentity, Presence]:
        looked_at, found = self._looked
        if not looked_at or time.monotonic() - looked_at >= _SECONDS_BETWEEN_LOOKS:
            found, room = {}, measure_memory().available
            measured = if_responsive(lambda: {file: _measure(file) for file in self._read}) or {}
            for file, nbytes in reversed(self._read.items()):
                known = measured.get(file)
                found[file] = Presence(min(nbytes, room), False) if known is None else Presence(known, True)
                room = max(0, room - found[file].nbytes)
            self._looked = time.monotonic(), found
        return found


def _release(file: FileIdentity, end: int) -> None:
    with suppress(OSError):
        release_from_page_cache(file.path, end, file.size)


def _measure(file: FileIdentity) -> int | None:
    try:
        counts = [bytes_in_page_cache(each.path) for each in file.files]
    except OSError:
        return 0
    return None if None in counts else sum(filter(None, counts))
