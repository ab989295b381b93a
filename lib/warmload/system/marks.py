"""What tells a file from another of the same size and date."""

import ctypes
import hashlib
import os
import struct
import sys
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..common.paths import real_path
from .drives import keeps_inodes

_SAMPLES = 4
_SAMPLE_BYTES = 4096


class Marks(NamedTuple):
    """Each is zero or empty where the platform does not give it, or where it changes by itself."""

    target: str = ""  # Where links lead, if there are any.
    device: int = 0
    inode: int = 0
    born_ns: int = 0
    changed_ns: int = 0  # No program can set it back. A chmod moves it too.
    digest: str = ""  # Of samples, where the rest says too little.

    def lasting(self) -> "Marks":
        """Those that outlive a reboot. Windows has a volume's serial number, and other systems count their devices."""
        return self if sys.platform == "win32" else self._replace(device=0)


def marks_of(path: Path, status: os.stat_result) -> Marks:
    real = real_path(path)
    born_ns, changed_ns = _birth_and_change(path, status)
    marks = Marks("" if real == str(path) else real, born_ns=born_ns, changed_ns=changed_ns)
    if keeps_inodes(real) and os.path.samestat(status, path.stat()):  # Some mounts pass for local drives.
        # Python 3.12 widened a volume's serial number, and web UIs with different Pythons share staged copies.
        marks = marks._replace(device=status.st_dev & 0xFFFFFFFF, inode=status.st_ino)
    # A mount that lacks a birth time may report the date in its place.
    if changed_ns and (marks.inode or born_ns not in (0, status.st_mtime_ns)):
        return marks
    seen_as = marks, status.st_mtime_ns, status.st_dev, status.st_ino
    return marks._replace(digest=_digest_of_samples(path, status.st_size, seen_as))


def listed_marks(real: str, status: os.stat_result, *, has_inodes: bool) -> tuple[str | int, ...]:
    """For a scan, which has a status from the folder's listing. A mount or a share is asked nothing more."""
    if not has_inodes:
        return real, status.st_ctime_ns
    if sys.platform == "win32":  # Its listings have no file id.
        return real, *_birth_and_change(Path(real), status)
    return real, status.st_ctime_ns, status.st_ino


@lru_cache(maxsize=4096)
def _digest_of_samples(path: Path, size: int, seen_as: object) -> str:
    """Read again only when `seen_as` changes. A new inode number may mean another file, or just a new lookup."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=_SAMPLE_BYTES) as file:
        for offset in sorted({max(0, size - _SAMPLE_BYTES) * n // (_SAMPLES - 1) for n in range(_SAMPLES)}):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


if sys.platform == "win32":
    from .windows import change_time_ns

    def _birth_and_change(path: Path, status: os.stat_result) -> tuple[int, int]:
        return status.st_ctime_ns, change_time_ns(str(path))  # Here `st_ctime` is the time of creation.

elif sys.platform == "linux":
    _AT_FDCWD = -100
    _STATX_BTIME = 0x800
    _STATX = struct.Struct("=I76xqI164x")  # The mask of what was filled in, and the birth time.
    _statx = getattr(ctypes.CDLL(None), "statx", None)  # Since glibc 2.28. Python has no call for it.

    def _birth_and_change(path: Path, status: os.stat_result) -> tuple[int, int]:
        answer = ctypes.create_string_buffer(_STATX.size)
        if _statx is not None:
            _statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, answer)  # A refusal leaves the mask empty.
        mask, seconds, nanoseconds = _STATX.unpack(answer.raw)
        return seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else 0, status.st_ctime_ns

else:

    def _birth_and_change(path: Path, status: os.stat_result) -> tuple[int, int]:
        return int(getattr(status, "st_birthtime", 0) * 10**9), status.st_ctime_ns
