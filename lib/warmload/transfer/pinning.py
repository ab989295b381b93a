"""Pinning the cache's blocks where they lie, so that a GPU reads them without a copy through the ring."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .cuda import CudaWriter

_pinned: dict[int, int] = {}  # Each block's address and length.
_one_thread_pins = threading.Lock()


def is_pinned(raw: Tensor) -> bool:
    """Whether it lies in a block that was pinned here."""
    return raw.untyped_storage().data_ptr() in _pinned


@contextmanager
def pinning_meanwhile(blocks: Sequence[Tensor], gpu: CudaWriter, limit_bytes: int) -> Iterator[None]:
    """Pins only while a load runs, since the driver would hold up an image. A later load does the rest."""
    load_has_ended = threading.Event()

    def pin_in_turn() -> None:
        with _one_thread_pins:
            for block in blocks:
                if not is_pinned(block) and (load_has_ended.is_set() or not _pin(block, gpu, limit_bytes)):
                    return

    # A refusal stays on record in the thread that met it, and would fail that thread's next kernel.
    thread = threading.Thread(target=pin_in_turn, name="warmload-pin", daemon=True)
    thread.start()
    try:
        yield
    finally:
        load_has_ended.set()
        thread.join()


def _pin(block: Tensor, gpu: CudaWriter, limit_bytes: int) -> bool:
    address, nbytes = block.data_ptr(), block.numel()
    if sum(_pinned.copy().values()) + nbytes > limit_bytes or (unpin := gpu.pin_in_place(address, nbytes)) is None:
        return False

    def release(kept_until_unpinned: torch.UntypedStorage) -> None:
        del _pinned[address]
        unpin()

    _pinned[address] = nbytes
    weakref.finalize(block, release, block.untyped_storage()).atexit = False
    return True
