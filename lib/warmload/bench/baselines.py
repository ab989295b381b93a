"""What a load is compared with, and control of the system's file cache."""

import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ..loading.files import open_for_reading, read_at
from ..loading.memory import PAGE_BYTES, allocate, as_memoryview
from ..units import MIB

CAN_DROP_FROM_SYSTEM_CACHE = sys.platform in ("linux", "win32")

_READ_BYTES = 8 * MIB


def drop_from_system_cache(path: Path) -> None:
    if sys.platform == "linux":
        with open_for_reading(path) as file:
            os.fdatasync(file.fileno())  # Only clean pages can be dropped.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    else:  # Windows purges a file's cached pages when it is opened unbuffered.
        open_for_reading(path, direct=True).close()


def supports_direct_reads(path: Path) -> bool:
    try:
        with open_for_reading(path, direct=True) as file:
            read_at(file, path, 0, as_memoryview(allocate(PAGE_BYTES)), at_least=1)
    except OSError:
        return False
    return True


class PlainRead:
    """Reads a whole file and does nothing with it: the limit that its storage sets."""

    def __init__(self, path: Path, threads: int, *, direct: bool) -> None:
        self._path = path
        self._direct = direct
        self._buffers = [allocate(_READ_BYTES, for_direct_reads=True).zero_() for _ in range(threads)]

    def __call__(self) -> None:
        size = self._path.stat().st_size
        offsets = iter(range(0, size, _READ_BYTES))

        def read(buffer: Tensor) -> None:
            view = as_memoryview(buffer)
            with open_for_reading(self._path, direct=self._direct) as file:
                for offset in offsets:
                    read_at(file, self._path, offset, view, at_least=min(_READ_BYTES, size - offset))

        with ThreadPoolExecutor(len(self._buffers)) as pool:
            list(pool.map(read, self._buffers))


def copy_tensors(sources: Mapping[str, Tensor], destinations: Mapping[str, Tensor]) -> None:
    for name, destination in destinations.items():
        destination.copy_(sources[name], non_blocking=destination.is_cuda and sources[name].is_pinned())


def safetensors_refusal(path: Path) -> str | None:
    try:
        safetensors.safe_open(path, "pt")  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        return str(error)
    return None


def load_with_safetensors(path: Path, destinations: Mapping[str, Tensor]) -> None:
    """What a stock web UI does: map the file, then copy each tensor into the model."""
    copy_tensors(safetensors.torch.load_file(path), destinations)
