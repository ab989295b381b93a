"""Recently used checkpoints, kept in RAM under a byte budget."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..common.errors import ReadStoppedError
from ..formats.header import Header
from ..system.identity import FileIdentity
from ..system.raw import allocate
from .entry import BLOCK_BYTES, Entry, Wanted, layout_for
from .eviction import Claim, Uses


class Holding(NamedTuple):
    file: FileIdentity
    nbytes: int
    whole_bytes: int
    is_filling: bool

    @property
    def is_warm(self) -> bool:
        return self.nbytes == self.whole_bytes and not self.is_filling


class WarmCache:
    """Pass one to `load_into`. It is safe to share between threads.

    The least recently used checkpoint gives way first, and only as far as it must. One that a load
    is using stays until that load ends.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._lock = threading.Lock()  # Also for each entry's users, flags and size.
        self._entries: list[Entry] = []
        self._uses = Uses()
        self._suspensions = 0
        self.pinned: frozenset[Path] = frozenset()  # These give way to a lower budget alone, and last.
        self.expected: frozenset[Path] = frozenset()  # A running job will ask for these.
        self.budget_bytes = budget_bytes
        self.may_pin = True  # Pages, for a GPU. It has nothing to do with pinned models.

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
            self._tidy()

    @property
    def is_suspended(self) -> bool:
        return self._suspensions > 0

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return _total(self._entries)

    @property
    def filled_bytes(self) -> int:
        """Without the room that a running read has yet to touch, which the system still counts as available."""
        with self._lock:
            return sum(entry.nbytes - entry.untouched_bytes for entry in self._entries)

    def contents(self) -> list[tuple[FileIdentity, int]]:
        """Each warm file with its bytes in RAM, most recently used first."""
        return [(holding.file, holding.nbytes) for holding in self.holdings() if holding.is_warm]

    def holdings(self) -> list[Holding]:
        """Like `contents`, with the files that are kept in part or still being read."""
        with self._lock:
            entries = sorted(self._entries, key=lambda entry: -entry.last_used)
            return [Holding(e.file, e.nbytes, e.whole_bytes, e.is_filling) for e in entries if not e.is_outdated]

    def clear(self) -> None:
        self.evict(*(holding.file.path for holding in self.holdings()))

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Empties it, and admits nothing meanwhile, for a load that needs all the memory there is."""
        with self._lock:
            self._suspensions += 1
        try:
            self.clear()
            yield
        finally:
            with self._lock:
                self._suspensions -= 1

    def evict(self, *paths: Path) -> None:
        with self._lock:
            for entry in self._entries:
                if entry.file.path in paths:
                    entry.is_outdated = True
                    self._uses.forget(entry.file)
            self._tidy()

    def header_of(self, file: FileIdentity) -> Header | None:
        """The header of a file that is in RAM. Older versions of that file are dropped."""
        self.drop_other_versions(file)
        with self._lock:
            return next((entry.header for entry in self._usable(file)), None)

    def drop_other_versions(self, file: FileIdentity) -> None:
        with self._lock:
            for entry in self._entries:
                entry.is_outdated |= entry.file.path == file.path and entry.file != file
            self._tidy()

    def note_use(self, file: FileIdentity) -> None:
        """Called once for each load, whether or not the cache took part."""
        with self._lock:
            self._uses.record(file)

    def has_lost(self, file: FileIdentity) -> bool:
        """Whether the file was loaded before, and is not warm for lack of room."""
        with self._lock:
            return file in self._uses and not any(entry.is_whole for entry in self._usable(file))

    @contextmanager
    def borrowing(self, file: FileIdentity, wanted: Wanted) -> Iterator[Entry | None]:
        """The entry that can serve a load, or None."""
        with self._lock:
            found = next((entry for entry in self._usable(file) if entry.serves(wanted)), None)
            if found is not None:
                found.users += 1
                found.last_used = self._uses.tick()
        try:
            yield found
        finally:
            self._release(found)

    @contextmanager
    def filling(
        self, file: FileIdentity, header: Header, wanted: Wanted, claim: Claim = Claim.ORDINARY
    ) -> Iterator[Entry | None]:
        """An entry for a load to fill, or None if there is no room. It is kept if the load succeeds.

        It may have room for only some of the tensors, and may have inherited some from an earlier load.
        """
        entry = Entry(file, header, layout_for(header, wanted))
        with self._lock:
            admitted = entry if not self._suspensions and self._admit(entry, claim) else None
        try:
            yield admitted
        except ReadStoppedError:
            with self._lock:
                entry.keep_what_is_filled()
            raise
        except BaseException:
            with self._lock:
                entry.is_outdated = True
            raise
        finally:
            with self._lock:
                entry.end_filling()
                if admitted is not None and not entry.is_outdated:
                    self._supersede(entry)  # Another thread may have loaded the same file meanwhile.
            self._release(admitted)

    def _usable(self, file: FileIdentity) -> list[Entry]:
        return [e for e in self._entries if e.file == file and not e.is_filling and not e.is_outdated]

    def _admit(self, entry: Entry, claim: Claim) -> bool:
        for part in self._usable(entry.file):
            if not part.is_whole and not part.users:
                self._entries.remove(part)
                entry.inherit(part)
        victims = self._victims_of(entry, claim)
        if entry.nbytes + _total(self._entries) - _total(victims) <= self._budget_bytes:
            self._supersede(entry)
        else:
            victims = []
            entry.shrink(self._budget_bytes - _total(self._entries))
            if not entry.nbytes:
                return False
        # Touching fresh memory costs more than copying into it, so evicted blocks are reused.
        spare = [block for block in self._make_room(entry.nbytes, victims) if block.numel() == BLOCK_BYTES]
        try:
            for start in range(len(entry.blocks) * BLOCK_BYTES, entry.nbytes, BLOCK_BYTES):
                nbytes = min(BLOCK_BYTES, entry.nbytes - start)
                is_recycled = bool(spare) and nbytes == BLOCK_BYTES
                entry.blocks.append(spare.pop() if is_recycled else allocate(nbytes))
                entry.fresh_bytes += 0 if is_recycled else nbytes
        except MemoryError:
            entry.blocks.clear()
            return False
        entry.begin_filling()
        entry.users, entry.last_used = 1, self._uses.tick()
        self._entries.append(entry)
        return True

    def _victims_of(self, entry: Entry, claim: Claim) -> list[Entry]:
        insists = claim is Claim.INSISTENT or entry.file.path in self.pinned

        def gives_way(other: Entry) -> bool:
            if other.file.path == entry.file.path:
                return True
            if claim is Claim.FREE_ROOM or other.file.path in self.pinned:
                return False
            is_due = other.is_whole and self._uses.comes_round_sooner(other.last_used, than=entry.file)
            return insists or not (is_due or other.file.path in self.expected)

        return [other for other in self._entries if not other.users and gives_way(other)]

    def _supersede(self, entry: Entry) -> None:
        for other in self._usable(entry.file):
            if other is not entry and entry.serves({name: tensor.dtype for name, tensor in other.layout.items()}):
                other.is_outdated = True

    def _release(self, entry: Entry | None) -> None:
        if entry is not None:
            with self._lock:
                entry.users -= 1
                self._tidy()

    def _tidy(self) -> None:
        self._make_room(0, [entry for entry in self._entries if not entry.users])

    def _make_room(self, nbytes: int, victims: list[Entry]) -> list[Tensor]:
        """Drops what is outdated, then what does not fit. The system gets back any block the caller ignores."""

        def worth(entry: Entry) -> tuple[int, ...]:
            path = entry.file.path
            return not entry.is_outdated, path in self.pinned, path in self.expected, entry.is_whole, entry.last_used

        freed: list[Tensor] = []
        for entry in sorted(victims, key=worth):
            # A model that is in use gives way once it is released, so a pinned one need not do that for it.
            rivals = (e for e in self._entries if entry.file.path not in self.pinned or e.file.path in self.pinned)
            excess = _total(rivals) + nbytes - self._budget_bytes
            if entry.is_outdated or excess > 0:
                freed += entry.shrink(0 if entry.is_outdated else entry.nbytes - excess)
                if not entry.nbytes:
                    self._entries.remove(entry)
        return freed


def _total(entries: Iterable[Entry]) -> int:
    return sum(entry.nbytes for entry in entries)
