"""Locking the pages of the cache's blocks where they lie, so that a GPU reads them without a copy through the ring."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..system.memory import measure_memory
from .cuda import Gpu

_LOCKED_SHARE_OF_RAM = 1 / 4  # Locked pages cannot be swapped, and the web UI may lock some too.

_locked: dict[int, tuple[int, Callable[[], Any]]] = {}  # By each block's address, its length and what unlocks it.
_one_thread_locks = threading.Lock()


def is_page_locked(raw: Tensor) -> bool:
    """Whether it lies in a block that was locked here."""
    return raw.untyped_storage().data_ptr() in _locked


def locked_bytes() -> int:
    return sum(nbytes for nbytes, _ in _locked.copy().values())


def lock(blocks: Iterable[Tensor], gpu: Gpu, must_stop: Callable[[], bool], extra_bytes: int = 0) -> None:
    """Stops at the limit, or at a refusal. That stays on record in this thread, and would fail its next kernel."""
    limit_bytes = int(measure_memory().total * _LOCKED_SHARE_OF_RAM) + extra_bytes
    with _one_thread_locks:
        for block in blocks:
            if not is_page_locked(block) and (must_stop() or not _lock(block, gpu, limit_bytes)):
                return


def unlock(blocks: Iterable[Tensor]) -> None:
    for block in blocks:
        if (found := _locked.get(block.data_ptr())) is not None:
            found[1]()


@contextmanager
def locking_meanwhile(blocks: Iterable[Tensor], gpu: Gpu) -> Iterator[None]:
    """Locks only while a load runs, since the driver would hold up an image."""
    has_ended = threading.Event()
    thread = threading.Thread(target=lock, args=(blocks, gpu, has_ended.is_set), name="warmload-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _lock(block: Tensor, gpu: Gpu, limit_bytes: int) -> bool:
    address, nbytes = block.data_ptr(), block.numel()
    if locked_bytes() + nbytes > limit_bytes or not gpu.pin(address, nbytes):
        return False

    def release(kept_until_unlocked: torch.UntypedStorage) -> None:
        del _locked[address]
        gpu.unpin(address)

    finalizer = weakref.finalize(block, release, block.untyped_storage())
    finalizer.atexit = False
    _locked[address] = nbytes, finalizer
    return True
