"""When a web UI's cache has its pages locked for the GPU, and when it gives them back."""

import sys
from collections.abc import Callable

from ..common.units import MIB
from ..transfer.cuda import Gpu
from ..transfer.page_locks import lock, locked_bytes
from .ram import RamStore

# Windows takes locked pages out of the shared GPU memory that a job overflows into.
LOCKS_ARE_SCARCE = sys.platform == "win32"

NEARLY_FULL_BYTES = 768 * MIB  # Of free VRAM.


class Locking:
    """Locks pages while the web UI is idle. Where they are scarce, a job that might need them gets them."""

    def __init__(self, store: RamStore) -> None:
        self._store = store
        self._gpu: Gpu | None = None
        self._tried: object = None
        self._largest_job = 0.0

    @property
    def is_in_the_way(self) -> bool:
        return LOCKS_ARE_SCARCE and locked_bytes() > 0

    def note_gpu(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def lock_until(self, is_busy: Callable[[], bool]) -> None:
        store, holdings = self._store, set(self._store.holdings())
        if self._gpu is not None and store.may_pin and holdings != self._tried and not is_busy():
            lock(store.blocks(), self._gpu, lambda: is_busy() or not store.may_pin)
            self._tried = None if is_busy() else holdings

    def before_job(self, pixels: float) -> None:
        """A job that is larger than all before it may overflow in one step."""
        if pixels > self._largest_job and self.is_in_the_way:
            self._store.unlock_pages()
            self._tried = None
        self._largest_job = max(pixels, self._largest_job)

    def watch_vram(self) -> None:
        """Once it has run full it will again, so nothing more is locked."""
        if self._gpu is None or not self.is_in_the_way:
            return
        if not self._store.may_pin or self._gpu.free_bytes() < NEARLY_FULL_BYTES:
            self.give_up()

    def give_up(self) -> None:
        self._store.may_pin = False
        self._store.unlock_pages()
