"""Opening a file for large reads, and writes, on each operating system."""

import contextlib
import io
import os
import sys
from pathlib import Path

from ..common.errors import changed_while_reading

CAN_READ_DIRECT = sys.platform in ("win32", "linux", "darwin")

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _GENERIC_READ = 0x80000000
    _SHARE_READ_WRITE_DELETE = 0x7  # Python's own open() would block renaming and deleting the model.
    _OPEN_EXISTING = 3
    _NO_BUFFERING = 0x20000000

    _END_OF_FILE = 38
    _LONGEST_READ = 1 << 30

    class _Overlapped(ctypes.Structure):
        """Windows' OVERLAPPED structure, which gives a read its offset."""

        _fields_ = (("internal", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", wintypes.HANDLE))

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _read_file = _kernel.ReadFile
    _read_file.argtypes = (wintypes.HANDLE, wintypes.LPVOID, wintypes.DWORD, wintypes.LPDWORD, wintypes.LPVOID)
    _create_file = _kernel.CreateFileW
    _create_file.restype = wintypes.HANDLE
    _create_file.argtypes = (
        wintypes.LPCWSTR,
        wintypes.DWORD,
        wintypes.DWORD,
        wintypes.LPVOID,
        wintypes.DWORD,
        wintypes.DWORD,
        wintypes.HANDLE,
    )

    def _open_descriptor(path: Path, direct: bool) -> int:
        # No FILE_FLAG_SEQUENTIAL_SCAN: it makes Windows forget the pages that a repeat load wants.
        flags = _NO_BUFFERING if direct else 0
        handle = _create_file(str(path), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, flags, None)
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def _read_once(file: io.FileIO, offset: int, into: memoryview) -> int:
        """`readinto` would report a lost share, or a lack of memory, as "Invalid argument"."""
        handle, start = msvcrt.get_osfhandle(file.fileno()), ctypes.byref(ctypes.c_char.from_buffer(into))
        count, place = wintypes.DWORD(), _Overlapped(offset=offset)
        succeeded = _read_file(handle, start, min(len(into), _LONGEST_READ), ctypes.byref(count), ctypes.byref(place))
        if not succeeded and (code := ctypes.get_last_error()) != _END_OF_FILE:
            raise ctypes.WinError(code)
        return count.value

elif sys.platform == "linux":

    def _open_descriptor(path: Path, direct: bool) -> int:
        descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        return descriptor

    def _read_once(file: io.FileIO, offset: int, into: memoryview) -> int:
        return os.preadv(file.fileno(), [into], offset)  # One call fewer is one wait fewer for the interpreter's lock.

else:
    import fcntl

    def _open_descriptor(path: Path, direct: bool) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        if direct and sys.platform == "darwin":
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        return descriptor

    def _read_once(file: io.FileIO, offset: int, into: memoryview) -> int:
        file.seek(offset)
        return file.readinto(into) or 0


def open_for_reading(path: Path, *, direct: bool = False) -> io.FileIO:
    """A handle for one thread: Windows runs one read at a time on a handle.

    Direct reads bypass the page cache. Their offset, length and address must be whole pages.
    """
    return io.FileIO(_open_descriptor(path, direct), "r")


def read_at(file: io.FileIO, path: Path, offset: int, into: memoryview, at_least: int | None = None) -> None:
    """Fills `into`, or only its first `at_least` bytes where the file ends sooner."""
    wanted = len(into) if at_least is None else at_least
    done = 0
    while done < wanted:
        count = _read_once(file, offset + done, into[done:])
        if not count:
            raise changed_while_reading(path)
        done += count


def write_all(file: io.FileIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]
