"""Things that go wrong in mid-load, and the stages at which they can."""

import errno
import gc
import os
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from support.waiting import wait_until
from warmload.formats import header, integrity
from warmload.store.entry import Entry
from warmload.system import stalls
from warmload.system.drives import NETWORK, Storage
from warmload.transfer import buffers, sources, transfer

STAGES = {  # The function, and which of its calls.
    "header": (header, "_read_text", 1),
    "last tensor": (integrity, "_read_range", 1),
    "prepare": (transfer.Transfer, "__init__", 1),
    "buffer": (transfer.Transfer, "new_buffer", 1),
    "first read": (sources, "read_at", 1),
    "later read": (sources, "read_at", 2),
    "write": (transfer.Transfer, "write", 2),
    "keep": (Entry, "store", 2),
    "finish": (transfer.Transfer, "finish", 1),
}
STAGES_THAT_READ = ("header", "last tensor", "first read", "later read")


def paging_file_error():
    error = OSError(errno.EINVAL, "The paging file is too small for this operation to complete")
    error.winerror = 1455
    return error


MEMORY_ERRORS = {
    "RAM": MemoryError,
    "torch's RAM": lambda: RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
    "VRAM": lambda: torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB."),
    "error 1455": paging_file_error,
}


def raising(make_error):
    def fault():
        raise make_error()

    return fault


read_error = raising(lambda: OSError(errno.EIO, "Input/output error"))


@contextmanager
def injecting(monkeypatch, stage, fault, times=1):
    """Runs `fault` before that call, and before the following ones up to `times`. Gives the list of its runs."""
    (owner, name, first), calls, runs, lock = STAGES.get(stage, stage), [], [], threading.Lock()
    original = getattr(owner, name)

    def faulty(*args, **kwargs):
        with lock:
            calls.append(None)
            is_due = len(calls) >= first and len(runs) < times
            runs.extend([None] * is_due)
        if is_due:
            fault()
        return original(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, faulty)
        yield runs


def replace_unnoticeably(path, content):
    """With the same size and date, and on Windows too while it is being read."""
    status = path.stat()
    assert len(content) == status.st_size
    (new := path.with_suffix(".new")).write_bytes(content)
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
    path.rename(old := path.with_suffix(f".old-{new.stat().st_ino}"))
    new.rename(path)
    with suppress(PermissionError):
        old.unlink()


@contextmanager
def stalling(monkeypatch, seconds=0.5):
    """Gives a fault that hangs until the block ends. Every file counts as lying on a mount."""
    is_over = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(sources, "storage_of", lambda path: Storage(NETWORK, "", sends_events=False))
        patch.setattr(stalls, "STALL_SECONDS", seconds)
        try:
            yield is_over.wait
        finally:
            is_over.set()


def require_nothing_left(cache, folder):
    """No thread, handle, lock or buffer."""
    of_a_load = ("warmload-stream", "warmload-read", "warmload-job", "warmload-lock", "warmload-trial")
    wait_until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith(of_a_load)])
    if os.name == "posix":
        assert [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))] == []
    assert not cache._lock.locked()
    assert [entry.file for entry in cache._entries if entry.users or entry.is_filling] == []
    assert cache.held_bytes <= cache.budget_bytes


def live_buffers():
    """Those of rings, besides the few that are kept for the next load."""
    gc.collect()
    return sum(type(each) is buffers.Buffer for each in gc.get_objects())


def hold_exclusively(monkeypatch, *paths):
    """As a copy in progress does on Windows. Returns the set of held paths, which the test may change."""
    held, open_path = set(paths), Path.open

    def refusing(path, *arguments, **options):
        if path in held:
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refusing)
    return held
