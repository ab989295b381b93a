"""The staging folder, which several processes may share: names, locks, the limit and removal."""

import hashlib
import io
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ...common.units import GIB, format_bytes
from ...formats.weight_file import format_for
from .copy import FORMAT_VERSION, version_of

FREE_BYTES_LEFT = 5 * GIB

_COPY = re.compile(r"warmload-[0-9a-f]{32}\.safetensors")
# An unfinished copy's name has the size that it will reach, which reserves the room.
_UNFINISHED = re.compile(r"(warmload-[0-9a-f]{32})\.(?:lock|(\d+)\.part)")
_LOCK = "warmload.lock"
_LOCK_SECONDS = 30


class NotStagedError(Exception):
    """The text says why a copy is not made."""


class BeingWrittenError(Exception):
    """Another job or process is making this copy."""


class Kept(NamedTuple):
    """A finished copy in the folder."""

    path: Path
    size: int
    used_ns: int
    version: int


class StagingFolder:
    """The folder of copies, within its limit."""

    def __init__(self, path: Path, limit_bytes: int, reader_name: str) -> None:
        self.path = path
        self.limit_bytes = limit_bytes
        self._reader_name = reader_name
        self._versions: dict[tuple[Path, int, int], int | None] = {}  # So that an idle look reads no file.

    def path_for(self, source: Path) -> Path:
        """Each web UI has its own copy of a pickle, since some rename the tensors as they unpack it."""
        key = os.fsencode(source) + (b"" if format_for(source.name).is_streamed else self._reader_name.encode())
        return self.path / f"warmload-{hashlib.sha256(key).hexdigest()[:32]}.safetensors"

    def copies(self) -> list[Kept]:
        """The files that bear our mark, least recently used first."""
        known, versions = self._versions, {}
        for path in (self.path / name for name in os.listdir(self.path) if _COPY.fullmatch(name)):
            with suppress(OSError):  # It is gone, or another user's.
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    key = path, status.st_size, status.st_mtime_ns
                    versions[key] = known[key] if key in known else version_of(path)
        self._versions = versions
        return sorted((Kept(*key, version) for key, version in versions.items() if version), key=lambda k: k.used_ns)

    def trim(self) -> None:
        """Removes what a killed process left, and what a lower limit has no room for."""
        with self._locked():
            self._remove_leftovers()
            _remove_some(self._removable(), sum(copy.size for copy in self.copies()) - self.limit_bytes)

    def empty(self) -> None:
        """Removes our copies, and the lock if that is all that is left."""
        with self._locked():
            self._remove_leftovers()
            _remove_some(copies := self._removable(), sum(copy.size for copy in copies))
        if os.listdir(self.path) == [_LOCK]:
            (self.path / _LOCK).unlink()

    @contextmanager
    def writing(self, source: Path, nbytes: int) -> Iterator[io.FileIO]:
        """A file that gets the copy's name only if the block ends well."""
        final = self.path_for(source)
        unfinished = final.with_suffix(f".{nbytes}.part")
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with self._locked():
                self._remove_leftovers()
                try:
                    claim = stack.enter_context(FileLock(final.with_suffix(".lock"), timeout=0))
                except Timeout:
                    raise BeingWrittenError from None
                stack.callback(self._tidy_after, claim)
                self._make_room(nbytes, final)
                file = io.FileIO(unfinished, "x")
            with file:
                yield file
                os.fsync(file.fileno())
            with self._locked():
                os.replace(unfinished, final)

    def _locked(self) -> FileLock:
        """Each copy's own lock is taken and removed only under this one."""
        return FileLock(self.path / _LOCK, timeout=_LOCK_SECONDS)

    def _tidy_after(self, claim: FileLock) -> None:
        claim.release()
        with suppress(OSError), self._locked():
            self._remove_leftovers()

    def _unfinished(self) -> list[re.Match[str]]:
        return list(filter(None, map(_UNFINISHED.fullmatch, os.listdir(self.path))))

    def _remove_leftovers(self) -> None:
        for match in self._unfinished():
            lock = self.path / f"{match[1]}.lock"
            with suppress(Timeout, PermissionError):  # Its writer is alive, or it is another user's.
                FileLock(lock, timeout=0).acquire().lock.release()
                (self.path / match[0]).unlink(missing_ok=True)
                lock.unlink(missing_ok=True)

    def _removable(self) -> list[Kept]:
        return [copy for copy in self.copies() if copy.version <= FORMAT_VERSION]

    def _make_room(self, nbytes: int, final: Path) -> None:
        """Removes nothing unless that is enough."""
        removable = sorted(self._removable(), key=lambda copy: copy.path != final)
        if os.path.lexists(final) and final not in (copy.path for copy in removable):
            raise NotStagedError(f"{final.name} is in the way, and this version of Warmload did not write it")
        reserved = {self.path / match[0]: int(match[2]) for match in self._unfinished() if match[2]}
        unwritten = sum(size - path.stat().st_size for path, size in reserved.items())
        free = shutil.disk_usage(self.path).free - unwritten
        over_limit = sum(copy.size for copy in self.copies()) + sum(reserved.values()) + nbytes - self.limit_bytes
        excess, within_reach = max(over_limit, FREE_BYTES_LEFT + nbytes - free), sum(copy.size for copy in removable)
        if over_limit > within_reach:
            limit = format_bytes(self.limit_bytes)
            raise NotStagedError(f"its {format_bytes(nbytes)} do not fit the staging limit of {limit}")
        if excess > within_reach:
            raise NotStagedError(
                f"it needs {format_bytes(nbytes)}, and the staging drive has {format_bytes(max(0, free))} free, "
                f"of which {format_bytes(FREE_BYTES_LEFT)} are left alone"
            )
        if _remove_some(removable, max(excess, int(os.path.lexists(final)))) > 0:
            raise NotStagedError("the copies that would make room for it are in use, or another user's")


def _remove_some(copies: list[Kept], nbytes: int) -> int:
    """Returns the bytes that are still to be freed."""
    for copy in copies:
        if nbytes > 0:
            with suppress(PermissionError):
                copy.path.unlink(missing_ok=True)
                nbytes -= copy.size
    return nbytes
