"""Telling whether a path still holds the same file."""

import ctypes
import hashlib
import json
import os
import stat
import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..common.errors import CheckpointError, changed_while_reading, explaining_os_errors
from .drives import keeps_inodes, real_path
from .links import usual_path
from .stalls import unless_stalled

_SAMPLES = 4
_SAMPLE_BYTES = 4096

PathLike = str | os.PathLike[str]

SHARD_STRIDE = 1 << 44  # Offsets into a sharded model count as if shard n began at n times this.


class Marks(NamedTuple):
    """What tells a file from another of the same size and date.

    Each field is zero or empty where the platform does not give it, or where it changes by itself.
    """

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


def created_ns(status: os.stat_result) -> int:
    """On Windows. Since Python 3.12, `st_ctime` is deprecated for that, and up to 3.12.2 a listing leaves it out."""
    return int(getattr(status, "st_birthtime_ns", status.st_ctime_ns))


def listed_marks(real: str, status: os.stat_result, *, has_inodes: bool) -> tuple[str | int, ...]:
    """For a scan, which has a status from the folder's listing. A mount or a share is asked nothing more."""
    if not has_inodes:
        return real, created_ns(status) if sys.platform == "win32" else status.st_ctime_ns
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
        return created_ns(status), change_time_ns(str(path))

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


@dataclass(frozen=True)
class FileIdentity:
    """One version of one file, under one path. Dates are compared for equality: a replacement may be older.

    Compare identities within a process, and stamps across restarts.
    """

    path: Path
    size: int
    modified_ns: int
    marks: Marks
    shards: tuple["FileIdentity", ...] = ()  # If the path is an index. The size and the date then cover them all.

    @classmethod
    def of(cls, path: PathLike) -> "FileIdentity":
        # Links stay unresolved so that messages use the name the user knows.
        path = Path(path).absolute()
        with explaining_os_errors(path):
            return unless_stalled(path, lambda: cls._look_up(path))

    @classmethod
    def _look_up(cls, path: Path) -> "FileIdentity":
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise CheckpointError(f"{path.name} is {what}. Choose a checkpoint file.")
        return cls(path, status.st_size, status.st_mtime_ns, marks_of(path, status))

    def with_shards(self, shards: Sequence["FileIdentity"]) -> "FileIdentity":
        size = sum(shard.size for shard in shards)
        modified_ns = max(file.modified_ns for file in (self, *shards))
        return FileIdentity(self.path, size, modified_ns, Marks(digest=self.stamp), tuple(shards))

    @property
    def files(self) -> tuple["FileIdentity", ...]:
        """Those that hold the weights."""
        return self.shards or (self,)

    @property
    def stamp(self) -> str:
        """This version of this file, shards included, as text to store. What goes into it is a stored format."""
        return stamp_of(self.size, self.modified_ns, *self.marks.lasting(), *(shard.stamp for shard in self.shards))

    @property
    def version(self) -> tuple[int, int]:
        """The size and the date, which a folder's listing has too. Two files may share them."""
        return self.size, self.modified_ns

    def is_same_file(self, other: "FileIdentity") -> bool:
        """Equality without the change time, which a chmod or a virus scan moves. For files, not for sets of shards."""
        has_same_marks = self.marks._replace(changed_ns=0) == other.marks._replace(changed_ns=0)
        return self.version == other.version and has_same_marks

    def is_same_content(self, other: "FileIdentity") -> bool:
        """Like `is_same_file`, also after a rename or through a link that leaves its format as it is."""
        mine, theirs = (file.marks._replace(target="", changed_ns=0) for file in (self, other))
        has_same_suffix = self.path.suffix.lower() == other.path.suffix.lower()
        has_same_shards = [shard.stamp for shard in self.shards] == [shard.stamp for shard in other.shards]
        return self.version == other.version and mine == theirs and has_same_suffix and has_same_shards

    def is_link_to(self, other: "FileIdentity") -> bool:
        """Whether both paths lead to one version of one file."""
        mine, theirs = ((file.marks.target or str(file.path), file.marks.changed_ns) for file in (self, other))
        return mine == theirs and self.is_same_content(other)

    def require_unchanged(self) -> None:
        """After a read. It lets a chmod pass, and so an overwrite in place that keeps both size and date."""
        for file in self.files:
            if not file.is_same_file(FileIdentity.of(file.path)):
                raise changed_while_reading(file.path)


def verified_usual_path(path: PathLike) -> Path:
    """The path under which the file is listed. A link may have been pointed elsewhere since."""
    own = Path(path).absolute()
    if (usual := usual_path(own)) != own and unless_stalled(own, lambda: real_path(usual) == real_path(own)):
        return usual
    return own


def stamp_of(*values: int | str) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
