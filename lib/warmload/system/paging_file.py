"""How far Windows' paging files can still grow, and with them what it can promise to programs."""

import re
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import psutil

from ..common.units import GIB, MIB

_SETTING = re.compile(r"(?P<drive>.):.*?(?:\s+\d+\s+(?P<most>\d+))?\s*")
_ANY_DRIVE = "?"
_LEFT_ON_DRIVE = 2 * GIB


class Volume(NamedTuple):
    """A drive's size and free space, in bytes."""

    total: int
    free: int


def room_to_grow(
    settings: Iterable[str], ram_bytes: int, present_bytes: int, volume_of: Callable[[str], Volume | None]
) -> int:
    r"""Each of the `settings` is as in the registry: `c:\pagefile.sys 1024 4096`, with its least and most MiB.

    Without a size, Windows lets a file grow to three times RAM, but to no more than an eighth of its drive.
    """
    most = free = 0
    for setting in filter(None, map(_SETTING.fullmatch, settings)):
        if (volume := volume_of(setting["drive"])) is not None:
            most += int(setting["most"] or 0) * MIB or min(max(3 * ram_bytes, 4 * GIB), volume.total // 8)
            free += max(0, volume.free - _LEFT_ON_DRIVE)
    return max(0, min(most - present_bytes, free))


if sys.platform == "win32":
    import os
    import time
    import winreg
    from functools import lru_cache

    _KEY = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"
    _SECONDS_BETWEEN_LOOKS = 30

    def measure_room_to_grow(ram_bytes: int, present_bytes: int) -> int:
        return _look(ram_bytes, present_bytes, time.monotonic() // _SECONDS_BETWEEN_LOOKS)

    @lru_cache(maxsize=1)
    def _look(ram_bytes: int, present_bytes: int, period: float) -> int:
        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _KEY) as key:
                settings = winreg.QueryValueEx(key, "PagingFiles")[0]
        except OSError:
            return 0
        return room_to_grow(settings or (), ram_bytes, present_bytes, _volume_of)

    def _volume_of(letter: str) -> Volume | None:
        drive = os.environ.get("SYSTEMDRIVE", "C:") if letter == _ANY_DRIVE else f"{letter}:"
        try:
            usage = psutil.disk_usage(f"{drive}\\")
        except OSError:
            return None
        return Volume(usage.total, usage.free)
