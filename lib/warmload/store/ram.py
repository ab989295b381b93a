"""The RAM cache: the files that are likeliest to be needed, kept under a byte budget."""

import math
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..common.errors import ReadStoppedError
from ..formats.weight_file import WeightFile
from ..system.identity import FileIdentity
from ..system.memory import SystemMemory, measure_memory
from ..system.raw import allocate
from ..transfer.page_locks import unlock
from .budget import cache_budget, explain_budget, is_under_pressure
from .entry import BLOCK_BYTES, Entry, Excerpt
from .layout import Dtypes, dtypes_of


@dataclass(frozen=True)
class Lease:
    """What the cache has for a load, and the room that it gives it. The empty lease stands for no cache."""

    excerpt: Excerpt | None = None  # Of those cached tensors that the load needs.
    is_hit: bool = False  # It has all that the load needs.
    cached: frozenset[str] = frozenset()
    entry: Entry | None = None  # The one that the load fills.
    room: frozenset[str] = frozenset()  # The tensors that the load is to fill in.
    lacking_bytes: int = 0  # What the budget lacked to keep the file, now or earlier.


class Holding(NamedTuple):
    """How much of a file the cache has."""

    file: FileIdentity
    nbytes: int
    whole_bytes: int
    is_filling: bool
    is_encoder_only: bool  # Of a checkpoint that lends its text encoder to another.

    @property
    def is_warm(self) -> bool:
        return self.nbytes == self.whole_bytes and not self.is_filling


class RamStore:
    """The entries and their budget, under one lock. It is safe to share between threads.

    The file that will be needed last gives way first, and only as far as it must. Without a `budget_bytes`, the budget
    follows the machine's memory.
    """

    def __init__(self, budget_bytes: int | None = None) -> None:
        self._lock = threading.Lock()  # Also for each entry's users, flags and size.
        self._entries: list[Entry] = []
        self._clock = count(1)
        self._places: dict[Path, int] = {}
        self._offered: set[FileIdentity] = set()
        self._suspensions = 0
        self.pinned: frozenset[Path] = frozenset()  # These give way to a lower budget alone, and last.
        self.loading: frozenset[Path] = frozenset()  # The files of the load under way. Likewise, but before those.
        self.follows_memory = budget_bytes is None
        self.budget_bytes = budget_bytes or 0
        self.may_pin = True  # Pages, for a GPU. It has nothing to do with pinned models.
        self.is_enabled = True
        self.chosen_budget_bytes: int | None = None
        self.budget_reason = ""

    def refresh_budget(self, incoming_bytes: int = 0) -> None:
        """Measures the memory again, and makes room for what the web UI is about to put into RAM."""
        if not self.is_enabled:
            self.budget_bytes, self.budget_reason = 0, "Warmload is switched off in Settings."
        elif self.follows_memory:
            filled = self.filled_bytes
            memory = measure_memory(untouched_bytes=max(0, self.held_bytes - filled))
            terms = memory, filled, incoming_bytes, self.chosen_budget_bytes
            self.budget_bytes, self.budget_reason = cache_budget(*terms), explain_budget(*terms)

    def give_way_if_short(self) -> SystemMemory:
        memory = measure_memory()
        if is_under_pressure(memory, self.chosen_budget_bytes):
            self.refresh_budget()
        return memory

    def expect(self, models: Iterable[Collection[Path]]) -> None:
        """Tells it the files of each model, in the order in which they will be needed. All others come after those."""
        places: dict[Path, int] = {}
        for place, paths in enumerate(models):
            places = dict.fromkeys(paths, place) | places
        self._places = places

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
            return [Holding(e.identity, e.nbytes, e.whole_bytes, e.is_filling, e.is_encoder_only) for e in entries]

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
            self._offered = {file for file in self._offered if file.path not in paths}
            self._drop(entry for entry in self._entries if entry.identity.path in paths)

    def find(self, identity: FileIdentity) -> WeightFile | None:
        """A file that is in RAM, with its header. Older versions of it are dropped."""
        for file in (holding.file for holding in self.holdings()):
            if file.path != identity.path and file.is_link_to(identity):
                self.move(file.path, identity)
        self.drop_other_versions(identity)
        with self._lock:
            return next((entry.file for entry in self._usable(identity)), None)

    def move(self, path: Path, file: FileIdentity) -> FileIdentity | None:
        """What it has from `path` now stands for `file`, if that has the same content. Returns what it stood for."""
        with self._lock:
            entries = [e for e in self._entries if e.identity.path == path and e.identity.is_same_content(file)]
        # A rename moves the change time, which is all that would tell of an overwrite in place.
        entries = [e for e in entries if not e.is_filling and (e.identity.is_link_to(file) or e.agrees_with(file))]
        earlier = None
        with self._lock:
            for entry in [entry for entry in entries if not entry.users and entry in self._entries]:
                earlier, entry.file = entry.identity, replace(entry.file, identity=file)
                self._supersede(entry)
        return earlier

    def drop_other_versions(self, file: FileIdentity) -> None:
        with self._lock:
            self._drop(e for e in self._entries if e.identity.path == file.path and e.identity != file)

    def has(self, file: FileIdentity, needed: Dtypes) -> bool:
        with self._lock:
            return any(entry.serves(needed) for entry in self._usable(file))

    def blocks(self) -> Iterator[Tensor]:
        """Of the files that have been read, the likeliest first. It keeps none from being freed."""
        with self._lock:
            entries = sorted((entry for entry in self._entries if not entry.is_filling), key=self._worth, reverse=True)
        return (block for entry in entries for block in entry.each_block())

    def unlock_pages(self) -> None:
        """Except those that a GPU may be reading."""
        with self._lock:
            for entry in self._entries:
                if not entry.readers:
                    unlock(entry.blocks)

    @contextmanager
    def lease(self, file: WeightFile, needed: Dtypes, wanted: Dtypes | None = None) -> Iterator[Lease]:
        """What it has of all that is `needed`. If that is not all, also room for `wanted` or a part of it, if given.

        A new entry begins with what an earlier load kept of the file, and stays only if the load succeeds. With nothing
        `needed`, the lease is for reading ahead.
        """
        new = None if wanted is None or self.has(file.identity, needed or wanted) else Entry(file, wanted)
        with self._lock:
            lease = None if new is None else self._make_room_for(new, needed)
            if lease is not None and lease.entry is not None:
                entry: Entry | None = lease.entry
            else:
                entry, lease = self._borrow(file.identity, needed, wanted, lease.lacking_bytes if lease else 0)
            if entry is not None:
                entry.users, entry.last_used = entry.users + 1, next(self._clock)
                entry.readers += bool(needed)
        try:
            yield lease
        except BaseException as error:
            with self._lock:
                if lease.entry is not None and isinstance(error, ReadStoppedError):
                    lease.entry.keep_what_is_filled()
                elif lease.entry is not None:
                    lease.entry.shrink(0)
            raise
        finally:
            with self._lock:
                if entry is not None:
                    entry.users, entry.readers = entry.users - 1, entry.readers - bool(needed)
                if lease.entry is not None:
                    self._end_filling(lease.entry)

    def _borrow(
        self, file: FileIdentity, needed: Dtypes, wanted: Dtypes | None, lacking_bytes: int
    ) -> tuple[Entry | None, Lease]:
        asked = needed or wanted or {}
        offers = {entry: entry.names_that_serve(asked) for entry in self._usable(file)}
        if not offers:
            return None, Lease(lacking_bytes=lacking_bytes)
        entry = max(offers, key=lambda entry: len(offers[entry]))
        cached = offers[entry]
        excerpt = Excerpt(entry, cached.intersection(needed))
        return entry, Lease(excerpt, len(cached) == len(asked), cached, lacking_bytes=lacking_bytes)

    def _make_room_for(self, entry: Entry, needed: Dtypes) -> Lease:
        whole_layout, earlier = entry.layout, self._usable(entry.identity)
        was_lost = entry.identity in self._offered and not any(other.is_whole for other in earlier)
        if needed:
            self._offered.add(entry.identity)
        for part in (other for other in earlier if not other.is_whole and not entry.can_inherit(other)):
            if 2 * len(part.names_that_serve(needed)) > len(part.layout):  # A new entry would throw it away.
                return Lease()
        if self._suspensions or not self._admit(entry, is_read_ahead=not needed):
            return Lease(lacking_bytes=entry.whole_bytes)
        held = entry.inherited if was_lost else entry.layout
        return Lease(
            Excerpt(entry, entry.inherited.intersection(needed)),
            cached=entry.inherited,
            entry=entry,
            room=frozenset(entry.layout) - entry.inherited,
            lacking_bytes=sum(tensor.nbytes for name, tensor in whole_layout.items() if name not in held),
        )

    def _usable(self, file: FileIdentity) -> list[Entry]:
        return [entry for entry in self._entries if entry.identity == file and not entry.is_filling]

    def _admit(self, entry: Entry, *, is_read_ahead: bool) -> bool:
        for part in self._usable(entry.identity):
            if not part.is_whole and not part.users:
                self._entries.remove(part)
                entry.inherit(part)
        victims = self._victims_of(entry, is_due=is_read_ahead and entry.identity.path in self.loading)
        free = self._budget_bytes - _total(self._entries)
        if entry.nbytes <= free + _total(victims):
            self._supersede(entry)
        else:
            victims = victims if is_read_ahead else []  # A load gives up no whole model for a part of its own.
            entry.shrink(free + _total(victims))
            if not entry.nbytes:
                return False
        # Touching fresh memory costs more than copying into it, so evicted blocks are reused.
        spare = [block for block in self._cut(victims, entry.nbytes) if block.numel() == BLOCK_BYTES]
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
        self._entries.append(entry)
        return True

    def _victims_of(self, entry: Entry, *, is_due: bool) -> list[Entry]:
        path, spared = entry.identity.path, self.pinned | self.loading
        place = -1 if is_due or path in self.pinned else self._places.get(path, len(self._places))

        def gives_way(other: Path) -> bool:
            return other == path or (other not in spared and self._places.get(other, math.inf) > place)

        return [other for other in self._entries if not other.users and gives_way(other.identity.path)]

    def _worth(self, entry: Entry) -> tuple[float, ...]:
        path = entry.identity.path
        place = self._places.get(path, math.inf)
        return (
            path in self.pinned,
            path in self.loading and not entry.is_filling,
            -place,
            entry.is_whole,
            entry.last_used,
        )

    def _end_filling(self, entry: Entry) -> None:
        entry.end_filling()
        if not entry.nbytes:
            self._drop([entry])
        else:
            self._supersede(entry)  # Another thread may have loaded the same file meanwhile.

    def _supersede(self, entry: Entry) -> None:
        others = (other for other in self._usable(entry.identity) if other is not entry)
        self._drop(other for other in others if entry.serves(dtypes_of(other.layout)))

    def _drop(self, entries: Iterable[Entry]) -> None:
        for entry in list(entries):
            entry.shrink(0)
            if entry in self._entries:
                self._entries.remove(entry)

    def _tidy(self) -> None:
        """Even an entry that is in use gives way, since a load reads from an excerpt."""
        self._cut(self._entries, 0)

    def _cut(self, victims: list[Entry], room_bytes: int) -> list[Tensor]:
        """Leaves that much room in the budget. The system gets back any block that the caller ignores."""
        freed: list[Tensor] = []
        for entry in sorted(victims, key=self._worth):
            if (excess := _total(self._entries) + room_bytes - self._budget_bytes) > 0:
                freed += entry.shrink(entry.nbytes - excess)
                if not entry.nbytes:
                    self._drop([entry])
        return freed


def _total(entries: Iterable[Entry]) -> int:
    return sum(entry.nbytes for entry in entries)
