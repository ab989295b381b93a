"""A machine whose free memory a test decides."""

from support.scale import set_everywhere
from warmload.common.units import GIB
from warmload.system.memory import SystemMemory

RESERVE = 16 * GIB // 10


class Machine:
    """It has `room` bytes for the cache, beside the reserve. What the cache has filled is missing from them."""

    def __init__(self, monkeypatch, store, room):
        self.room = room
        self._store = store
        set_everywhere(monkeypatch, "measure_memory", self.measure)
        set_everywhere(monkeypatch, "_JITTER_BYTES", 0)
        store.chosen_budget_bytes = None

    def measure(self, untouched_bytes=0):
        return SystemMemory(16 * GIB, max(0, RESERVE + self.room - self._store.filled_bytes))
