"""The RAM cache: recently used files, kept under a byte budget."""

import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..common.errors import ReadStoppedError
from ..formats.weight_file import WeightFile
from ..system.identity import FileIdentity
from ..system.memory import measure_memory
from ..system.raw import allocate
from ..transfer.cuda import CudaWriter
from ..transfer.page_locks import locking_meanwhile
from .budget import cache_budget, explain_budget
from .entry import BLOCK_BYTES, Entry
from .eviction import Claim, Uses
from .layout import Dtypes, dtypes_of

_LOCKED_SHARE_OF_RAM = 1 / 4  # Locked pages cannot be swapped, and the web UI may lock some too.


@dataclass(frozen=True)
class Lease:
    """A load's hold on an entry, which no eviction touches meanwhile. The empty lease stands for no cache."""

    entry: Entry | None = None
    is_hit: bool = False  # It has all that the load needs.
    cached: frozenset[str] = frozenset()
    room: frozenset[str] = frozenset()  # The tensors that the load is to fill in.
    lacking_bytes: int = 0  # What the budget lacked to keep the file, now or earlier.
    may_lock_pages: bool = False

    def locking_pages(self, gpu: CudaWriter | None) -> AbstractContextManager[None]:
        """Around a load, so that the GPU reads the blocks where they lie."""
        if self.entry is None or gpu is None or not self.may_lock_pages or self.entry.is_page_locked:
            return nullcontext()
        return locking_meanwhile(self.entry.blocks, gpu, int(measure_memory().total * _LOCKED_SHARE_OF_RAM))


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

    The least recently used checkpoint gives way first, and only as far as it must. One that a load
    is using stays until that load ends.
    """

    def __init__(self, budget_bytes: int = 0) -> None:
        self._lock = threading.Lock()  # Also for each entry's users, flags and size.
        self._entries: list[Entry] = []
        self._uses = Uses()
        self._suspensions = 0
        self._companions: dict[Path, frozenset[Path]] = {}  # What each file may not push out.
        self.pinned: frozenset[Path] = frozenset()  # These give way to a lower budget alone, and last.
        self.expected: frozenset[Path] = frozenset()  # A running job will ask for these.
        self.budget_bytes = budget_bytes
        self.may_pin = True  # Pages, for a GPU. It has nothing to do with pinned models.
        self.is_enabled = True
        self.chosen_budget_bytes: int | None = None
        self.budget_reason = ""
        self._cpu_weight_bytes = self._incoming_bytes = 0

    def rebudget(self, weights: Iterable[Tensor] = (), incoming_bytes: int = 0) -> None:
        """Called before each load and each generation with the model's tensors, or the size of the next."""
        self._cpu_weight_bytes = sum(tensor.numel() * tensor.dtype.itemsize for tensor in weights if tensor.is_cpu)
        self.refresh_budget(incoming_bytes)

    def refresh_budget(self, incoming_bytes: int | None = None) -> None:
        """Measures the memory again, for the model that was last described, or the size of the next."""
        if incoming_bytes is not None:
            self._incoming_bytes = incoming_bytes
        if not self.is_enabled:
            self.budget_bytes, self.budget_reason = 0, "Warmload is switched off in Settings."
            return
        filled = self.filled_bytes
        memory = measure_memory(untouched_bytes=max(0, self.held_bytes - filled))
        terms = memory, filled, max(self._cpu_weight_bytes, self._incoming_bytes), self.chosen_budget_bytes
        self.budget_bytes, self.budget_reason = cache_budget(*terms), explain_budget(*terms)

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
            return [
                Holding(e.identity, e.nbytes, e.whole_bytes, e.is_filling, e.is_encoder_only)
                for e in entries
                if not e.is_outdated
            ]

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
                if entry.identity.path in paths:
                    entry.is_outdated = True
                    self._uses.forget(entry.identity)
            self._tidy()

    def find(self, identity: FileIdentity) -> WeightFile | None:
        """A file that is in RAM, with its header. Older versions of it are dropped."""
        self.drop_other_versions(identity)
        with self._lock:
            return next((entry.file for entry in self._usable(identity)), None)

    def drop_other_versions(self, file: FileIdentity) -> None:
        with self._lock:
            for entry in self._entries:
                entry.is_outdated |= entry.identity.path == file.path and entry.identity != file
            self._tidy()

    def keep_together(self, paths: Collection[Path], needed: frozenset[Path]) -> None:
        """None of a model's files may push out the `needed` ones among them, which now count as recently used."""
        with self._lock:
            self._companions |= dict.fromkeys(paths, needed)
            for entry in self._entries:
                if entry.identity.path in needed:
                    entry.last_used = self._uses.tick()

    def note_use(self, file: FileIdentity) -> None:
        """Called once for each load, whether or not the cache took part."""
        with self._lock:
            self._uses.record(file)

    @contextmanager
    def lease(
        self, file: WeightFile, needed: Dtypes, wanted: Dtypes | None = None, claim: Claim = Claim.ORDINARY
    ) -> Iterator[Lease]:
        """An entry that has all that is `needed`. Failing that, one with room for `wanted` or a part of it, if given.

        A new entry begins with what an earlier load kept of the file, and stays only if the load succeeds.
        """
        lease = self._borrow(file, needed)
        if not lease.is_hit and wanted is not None:
            lease = self._make_entry(Entry(file, wanted), claim)
        if (entry := lease.entry) is None:
            yield lease
            return
        try:
            yield lease
        except BaseException as error:
            with self._lock:
                if isinstance(error, ReadStoppedError):
                    entry.keep_what_is_filled()
                elif not lease.is_hit:
                    entry.is_outdated = True
            raise
        finally:
            with self._lock:
                entry.users -= 1
                if not lease.is_hit:
                    entry.end_filling()
                    if not entry.is_outdated:
                        self._supersede(entry)  # Another thread may have loaded the same file meanwhile.
                self._tidy()

    def _borrow(self, file: WeightFile, needed: Dtypes) -> Lease:
        with self._lock:
            entry = next((entry for entry in self._usable(file.identity) if entry.serves(needed)), None)
            if entry is None:
                return Lease()
            entry.users, entry.last_used = entry.users + 1, self._uses.tick()
            return Lease(entry, is_hit=True, cached=frozenset(needed), may_lock_pages=self.may_pin)

    def _make_entry(self, entry: Entry, claim: Claim) -> Lease:
        whole_layout = entry.layout
        with self._lock:
            earlier = self._usable(entry.identity)
            was_lost = entry.identity in self._uses and not any(other.is_whole for other in earlier)
            if self._suspensions or not self._admit(entry, claim):
                return Lease(lacking_bytes=entry.whole_bytes)
        held = entry.inherited if was_lost else entry.layout
        return Lease(
            entry,
            cached=entry.inherited,
            room=frozenset(entry.layout) - entry.inherited,
            lacking_bytes=sum(tensor.nbytes for name, tensor in whole_layout.items() if name not in held),
            may_lock_pages=self.may_pin,
        )

    def _usable(self, file: FileIdentity) -> list[Entry]:
        return [e for e in self._entries if e.identity == file and not e.is_filling and not e.is_outdated]

    def _admit(self, entry: Entry, claim: Claim) -> bool:
        for part in self._usable(entry.identity):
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
        insists = claim is Claim.INSISTENT or entry.identity.path in self.pinned
        spared = self.pinned | self._companions.get(entry.identity.path, frozenset())

        def gives_way(other: Entry) -> bool:
            if other.identity.path == entry.identity.path:
                return True
            if other.identity.path in spared:
                return False
            is_due = other.is_whole and self._uses.comes_round_sooner(other.last_used, than=entry.identity)
            return insists or not (is_due or other.identity.path in self.expected)

        return [other for other in self._entries if not other.users and gives_way(other)]

    def _supersede(self, entry: Entry) -> None:
        for other in self._usable(entry.identity):
            if other is not entry and entry.serves(dtypes_of(other.layout)):
                other.is_outdated = True

    def _tidy(self) -> None:
        self._make_room(0, [entry for entry in self._entries if not entry.users])

    def _make_room(self, nbytes: int, victims: list[Entry]) -> list[Tensor]:
        """Drops what is outdated, then what does not fit. The system gets back any block the caller ignores."""

        def worth(entry: Entry) -> tuple[int, ...]:
            path = entry.identity.path
            return not entry.is_outdated, path in self.pinned, path in self.expected, entry.is_whole, entry.last_used

        freed: list[Tensor] = []
        for entry in sorted(victims, key=worth):
            # A model that is in use gives way once it is released, so a pinned one need not do that for it.
            rivals = (
                e for e in self._entries if entry.identity.path not in self.pinned or e.identity.path in self.pinned
            )
            excess = _total(rivals) + nbytes - self._budget_bytes
            if entry.is_outdated or excess > 0:
                freed += entry.shrink(0 if entry.is_outdated else entry.nbytes - excess)
                if not entry.nbytes:
                    self._entries.remove(entry)
        return freed


def _total(entries: Iterable[Entry]) -> int:
    return sum(entry.nbytes for entry in entries)
