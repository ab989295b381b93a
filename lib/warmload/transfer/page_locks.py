"""Locking the pages of the cache's blocks where they lie, so that a GPU reads them without a copy through the ring."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .cuda import CudaWriter

_locked: dict[int, int] = {}  # Each block's address and length.
_one_thread_locks = threading.Lock()


def is_page_locked(raw: Tensor) -> bool:
    """Whether it lies in a block that was locked here."""
    return raw.untyped_storage().data_ptr() in _locked


@contextmanager
def locking_meanwhile(blocks: Sequence[Tensor], gpu: CudaWriter, limit_bytes: int) -> Iterator[None]:
    """Locks only while a load runs, since the driver would hold up an image. A later load does the rest."""
    load_has_ended = threading.Event()

    def lock_in_turn() -> None:
        with _one_thread_locks:
            for block in blocks:
                if not is_page_locked(block) and (load_has_ended.is_set() or not _lock(block, gpu, limit_bytes)):
                    return

    # A refusal stays on record in the thread that met it, and would fail that thread's next kernel.
    thread = threading.Thread(target=lock_in_turn, name="warmload-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        load_has_ended.set()
        thread.join()


def _lock(block: Tensor, gpu: CudaWriter, limit_bytes: int) -> bool:
    address, nbytes = block.data_ptr(), block.numel()
    if sum(_locked.copy().values()) + nbytes > limit_bytes or (unlock := gpu.pin_in_place(address, nbytes)) is None:
        return False

    def release(kept_until_unlocked: torch.UntypedStorage) -> None:
        del _locked[address]
        unlock()

    _locked[address] = nbytes
    weakref.finalize(block, release, block.untyped_storage()).atexit = False
    return True
