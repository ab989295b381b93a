"""Asking Windows about a drive or a file. No question needs an administrator."""

import ctypes
import os
import sys
from ctypes import wintypes

assert sys.platform == "win32"

_DRIVE_REMOTE = 4
_SHARE_READ_WRITE = 0x3
_SHARE_READ_WRITE_DELETE = 0x7
_OPEN_EXISTING = 3
_READ_ATTRIBUTES = 0x80
_ADD_FILE = 0x2
_OPEN_A_FOLDER = 0x02000000
_REFUSALS = (5, 19)  # Access is denied, and the medium is write-protected.
_FILE_BASIC_INFO = 0
_TICKS_BEFORE_1970 = 116_444_736_000_000_000  # Of 100 ns, since 1601.
_QUERY_PROPERTY = 0x2D1400
_SEEK_PENALTY_PROPERTY = 7

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = wintypes.HANDLE


def is_remote(path: str) -> bool:
    is_share = path.startswith("\\\\") and not path.startswith(("\\\\?\\", "\\\\.\\"))
    return is_share or _kernel.GetDriveTypeW(_mount_point_of(path)) == _DRIVE_REMOTE


def has_seek_penalty(path: str) -> bool | None:
    """None where Windows cannot say, as for many USB enclosures and for volumes that span disks."""
    handle = wintypes.HANDLE(_kernel.CreateFileW(_volume_of(path), 0, _SHARE_READ_WRITE, None, _OPEN_EXISTING, 0, None))
    if handle.value == wintypes.HANDLE(-1).value:
        return None
    question = (wintypes.DWORD * 3)(_SEEK_PENALTY_PROPERTY)
    answer, length = (wintypes.DWORD * 3)(), wintypes.DWORD()  # A version, a size, and the flag in one byte.
    try:
        size = ctypes.sizeof(question)
        ok = _kernel.DeviceIoControl(handle, _QUERY_PROPERTY, question, size, answer, size, ctypes.byref(length), None)
    finally:
        _kernel.CloseHandle(handle)
    return bool(answer[2] & 0xFF) if ok else None


def change_time_ns(path: str) -> int:
    """NTFS's ChangeTime, which `os.stat` leaves out. It is 0 where there is none, as on FAT."""
    opened = _kernel.CreateFileW(path, _READ_ATTRIBUTES, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None)
    if (handle := wintypes.HANDLE(opened)).value == wintypes.HANDLE(-1).value:
        return 0
    answer = (ctypes.c_int64 * 5)()  # The times of creation, access, writing and change, and the attributes.
    try:
        ok = _kernel.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, answer, ctypes.sizeof(answer))
    finally:
        _kernel.CloseHandle(handle)
    return max(0, int(answer[3]) - _TICKS_BEFORE_1970) * 100 if ok else 0


def may_add_file(folder: str) -> bool:
    """`os.access` says yes for every folder."""
    opened = _kernel.CreateFileW(
        folder, _ADD_FILE, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, _OPEN_A_FOLDER, None
    )
    if (handle := wintypes.HANDLE(opened)).value == wintypes.HANDLE(-1).value:
        return ctypes.get_last_error() not in _REFUSALS
    _kernel.CloseHandle(handle)
    return True


def _mount_point_of(path: str) -> str:
    """A drive's root, or the folder in which a volume is mounted."""
    folder = ctypes.create_unicode_buffer(len(path) + wintypes.MAX_PATH)
    return folder.value if _kernel.GetVolumePathNameW(path, folder, len(folder)) else f"{os.path.splitdrive(path)[0]}\\"


def _volume_of(path: str) -> str:
    """The name that opens the volume itself, and not its root folder. It is empty if there is none."""
    name = ctypes.create_unicode_buffer(wintypes.MAX_PATH)
    _kernel.GetVolumeNameForVolumeMountPointW(_mount_point_of(path), name, len(name))
    return name.value.removesuffix("\\")
