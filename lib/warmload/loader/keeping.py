"""A load's dealings with the RAM cache: whether its file is kept now or afterwards, and in which tier."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..common.errors import CheckpointError, explaining_os_errors
from ..common.units import MIB, format_bytes
from ..formats.weight_file import WeightFile
from ..store.entry import Entry
from ..store.layout import Dtypes
from ..store.locking import Locking
from ..store.page_tier import PageCacheTier
from ..store.ram import Lease, RamStore
from ..system.identity import FileIdentity
from ..system.stalls import if_responsive
from ..timing.recorder import Recorder
from ..transfer.cuda import CudaWriter
from ..transfer.pacing import is_fast_to_read
from ..transfer.page_locks import locking_meanwhile

NO_LEASE = Lease()

_SMALL_BYTES = 64 * MIB  # Keeping such a file at once takes no time to speak of.


@dataclass
class Afterwards:
    """What a web UI's loads leave to be done once the user has the model. The library does all at once."""

    locking: Locking
    page_tier: PageCacheTier = field(default_factory=PageCacheTier)
    may_read: bool = True
    unfilled: set[Path] = field(default_factory=set)  # Loaded from fast storage, and yet to be kept.


class Keeping:
    """Leases and locks the cache's blocks for the loads of one file. Without a store, nothing is kept."""

    def __init__(self, file: WeightFile, store: RamStore | None, afterwards: Afterwards | None) -> None:
        self._file = file
        self._store = store
        self._afterwards = afterwards
        self._is_fast: dict[FileIdentity, bool] = {}

    def has(self, needed: Dtypes) -> bool:
        return self._store is not None and self._store.has(self._file.identity, needed)

    def is_on_fast_storage(self, origin: FileIdentity) -> bool:
        """`origin` is the file, or its staged copy. A read will say what is wrong with one that cannot be sampled."""
        return self._file.header.is_in_file and self.is_fast(origin)

    def is_fast(self, origin: FileIdentity) -> bool:
        if origin not in self._is_fast:
            self._is_fast[origin] = False
            if self._afterwards is not None and origin.size >= _SMALL_BYTES:
                with suppress(CheckpointError), explaining_os_errors(origin.path):
                    self._is_fast[origin] = bool(if_responsive(lambda: is_fast_to_read(origin)))
        return self._is_fast[origin]

    def is_for_later(self, origin: FileIdentity) -> bool:
        """Fresh memory is slower than fast storage, so filling the cache would hold up the load. So would the hash."""
        return self._afterwards is not None and self._afterwards.may_read and self.is_on_fast_storage(origin)

    def refresh_budget(self, incoming_bytes: int = 0) -> None:
        if self._store is not None:
            self._store.refresh_budget(incoming_bytes)

    def lease(self, needed: Dtypes, wanted: Dtypes | None = None) -> AbstractContextManager[Lease]:
        return self._store.lease(self._file, needed, wanted) if self._store else nullcontext(NO_LEASE)

    @contextmanager
    def filling(self, needed: Dtypes, wanted: Dtypes | None, new_bytes: int, gpu: CudaWriter | None) -> Iterator[Lease]:
        """Around the writing of a model, which will take `new_bytes` of RAM. Without `wanted`, nothing is kept now."""
        if wanted is not None:
            self.refresh_budget()
        with self.lease(needed, wanted) as lease, self._locking_pages(lease, gpu):
            if new_bytes:
                self.refresh_budget(new_bytes)  # Only now, so that the load still gets all that was cached.
            yield replace(lease, room=lease.room.intersection(lease.entry.layout)) if lease.entry else lease
        if self._afterwards is not None and wanted is None and not lease.is_hit:
            self._afterwards.unfilled.add(self._file.identity.path)

    def note_buffered_read(self, nbytes: int) -> None:
        if self._afterwards is not None:
            self._afterwards.page_tier.note_read(self._file.identity, nbytes)

    def leave_page_cache(self, entry: Entry) -> None:
        if self._afterwards is not None and (kept := entry.layout):
            rest = (self._file.header.tensors[name] for name in self._file.used_names if name not in kept)
            end = min((tensor.start for tensor in rest if tensor.nbytes > MIB), default=self._file.identity.size)
            self._afterwards.page_tier.release_if_short(self._file.identity, end)

    def note_shortfall(self, lease: Lease, recorder: Recorder) -> None:
        if self._store is None:
            return
        entry, budget = lease.entry, self._store.budget_bytes
        if lease.lacking_bytes:
            recorder.evidence.lacking_bytes, recorder.evidence.budget_bytes = lease.lacking_bytes, budget
        if self._store.is_suspended:
            recorder.note("Memory ran out, so the cache was emptied and the load was tried again.")
        elif entry is None or not entry.is_whole:
            share = f"Only {entry.nbytes / entry.whole_bytes:.0%} is" if entry and entry.nbytes else "Not"
            recorder.note(
                f"{share} kept in RAM: {self._file.name} does not fit the cache's budget of "
                f"{format_bytes(budget)}, beside any models that are pinned or due sooner."
            )

    def _locking_pages(self, lease: Lease, gpu: CudaWriter | None) -> AbstractContextManager[None]:
        """So that the GPU reads the blocks where they lie. It costs nothing beside a slow read."""
        if gpu is None or self._store is None or not self._store.may_pin:
            return nullcontext()
        if self._afterwards is not None:
            self._afterwards.locking.note_gpu(gpu.card)
        if lease.entry is not None:
            return locking_meanwhile(lease.entry.each_block(), gpu.card)
        if self._afterwards is None and lease.excerpt is not None and not lease.excerpt.is_page_locked:
            return locking_meanwhile(lease.excerpt.blocks, gpu.card)
        return nullcontext()
