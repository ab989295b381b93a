"""Telling whether a path still holds the same file."""

import hashlib
import json
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import CheckpointError, changed_while_reading, explaining_os_errors
from .marks import Marks, marks_of
from .stalls import unless_stalled

PathLike = str | os.PathLike[str]

SHARD_STRIDE = 1 << 44  # Offsets into a sharded model count as if shard n began at n times this.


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
        size, modified_ns = sum(shard.size for shard in shards), max(file.modified_ns for file in (self, *shards))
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
        return (self.version, self.marks._replace(changed_ns=0)) == (other.version, other.marks._replace(changed_ns=0))

    def require_unchanged(self) -> None:
        """After a read. It lets a chmod pass, and so an overwrite in place that keeps both size and date."""
        for file in self.files:
            if not file.is_same_file(FileIdentity.of(file.path)):
                raise changed_while_reading(file.path)


def stamp_of(*values: int | str) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
