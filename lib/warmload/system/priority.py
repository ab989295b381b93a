"""Letting a thread have the processor only when nothing else wants it."""

import contextlib
import ctypes
import os
import sys
import threading

_NICEST = 19
_THREAD_PRIORITY_LOWEST = -2
_THIS_THREAD = -2  # Windows' pseudo handle.


def lower_thread_priority() -> None:
    """For good. On macOS it would lower the whole process, so nothing changes there."""
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").SetThreadPriority(ctypes.c_ssize_t(_THIS_THREAD), _THREAD_PRIORITY_LOWEST)
    elif sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICEST)
