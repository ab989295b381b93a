"""Recently used checkpoints, kept in RAM under a byte budget."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from ..checkpoint.header import Header
from ..checkpoint.identity import FileIdentity
from ..loading.memory import allocate
from .entry import BLOCK_BYTES, Entry, Wanted, layout_for


class WarmCache:
    """Pass one to `load_into`. It is safe to share between threads.

    The least recently used checkpoint is evicted first. One that a load is using stays until
    that load ends.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._lock = threading.Lock()
        self._entries: list[Entry] = []  # Least recently used first.
        self.budget_bytes = budget_bytes
        self.may_pin = True

    @property
    def budget_bytes(self) -> int:
        """Lowering it evicts at once."""
        return self._budget_bytes

    @budget_bytes.setter
    def budget_bytes(self, budget_bytes: int) -> None:
        if budget_bytes < 0:
            raise ValueError(f"The cache's budget cannot be negative, but is {budget_bytes} bytes.")
        with self._lock:
            self._budget_bytes = int(budget_bytes)
            self._make_room(0)

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return self._held_bytes()

    def contents(self) -> list[tuple[FileIdentity, int]]:
        """Each warm file with its bytes in RAM, most recently used first."""
        with self._lock:
            return [(entry.file, entry.nbytes) for entry in reversed(self._entries) if entry.usable]

    def clear(self) -> None:
        with self._lock:
            for entry in self._entries:
                entry.usable = False
            self._make_room(0)

    def header_of(self, file: FileIdentity) -> Header | None:
        """The header of a warm file. Older versions of that file are dropped."""
        with self._lock:
            for entry in self._entries:
                if entry.file.path == file.path and entry.file != file:
                    entry.usable = False
            self._make_room(0)
            return next((entry.header for entry in self._entries if entry.usable and entry.file == file), None)

    @contextmanager
    def borrowing(self, file: FileIdentity, wanted: Wanted) -> Iterator[Entry | None]:
        """The entry that can serve a load, or None."""
        with self._lock:
            found = next((e for e in self._entries if e.usable and e.file == file and e.serves(wanted)), None)
            if found is not None:
                found.users += 1
                self._entries.remove(found)
                self._entries.append(found)
        try:
            yield found
        finally:
            self._release(found)

    @contextmanager
    def filling(self, file: FileIdentity, header: Header, wanted: Wanted) -> Iterator[Entry | None]:
        """An empty entry for a load to fill, or None if there is no room. It is kept if the load succeeds."""
        entry = Entry(file, header, layout_for(header, wanted))
        admitted = entry if self._admit(entry) else None
        try:
            yield admitted
            with self._lock:
                self._supersede(entry)  # Another thread may have loaded the same file meanwhile.
                entry.usable = True
        finally:
            self._release(admitted)

    def _admit(self, entry: Entry) -> bool:
        with self._lock:
            if entry.nbytes + sum(other.nbytes for other in self._entries if other.users) > self._budget_bytes:
                return False
            self._supersede(entry)
            # Touching fresh memory costs more than copying into it, so evicted blocks are reused.
            spare = [block for block in self._make_room(entry.nbytes) if block.numel() == BLOCK_BYTES]
            try:
                for start in range(0, entry.nbytes, BLOCK_BYTES):
                    nbytes = min(BLOCK_BYTES, entry.nbytes - start)
                    entry.blocks.append(spare.pop() if spare and nbytes == BLOCK_BYTES else allocate(nbytes))
            except MemoryError:
                entry.blocks.clear()
                return False
            entry.users = 1
            self._entries.append(entry)
            return True

    def _supersede(self, entry: Entry) -> None:
        for other in self._entries:
            if other.file == entry.file and entry.serves({name: t.dtype for name, t in other.layout.items()}):
                other.usable = False

    def _release(self, entry: Entry | None) -> None:
        if entry is not None:
            with self._lock:
                entry.users -= 1
                self._make_room(0)

    def _held_bytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def _make_room(self, nbytes: int) -> list[Tensor]:
        """Drops what is outdated, then what does not fit. The system gets back any block the caller ignores."""
        freed: list[Tensor] = []
        for entry in sorted(self._entries, key=lambda entry: entry.usable):
            if not entry.users and (not entry.usable or self._held_bytes() + nbytes > self._budget_bytes):
                self._entries.remove(entry)
                freed += entry.blocks
                entry.blocks = []
        return freed
