"""One load, from top to bottom: header, cache, supply, transfer."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from ..common.errors import CheckpointError, changed_while_reading
from ..common.units import format_bytes
from ..store.entry import Entry, Wanted, as_stored, layout_for
from ..store.eviction import Claim
from ..store.ram import WarmCache
from ..system.identity import FileIdentity
from ..system.memory import measure_memory
from ..timing.recorder import Recorder
from ..timing.report import COPY
from ..transfer.devices import known_upload_methods, make_writer
from ..transfer.pinning import pinning_meanwhile
from ..transfer.stream import Stream
from ..transfer.transfer import Destinations, Transfer
from .reading import run_stream
from .staging import Staging
from .supply import Reader, Supply
from .witness import surplus_bytes

_PINNED_SHARE_OF_RAM = 1 / 4  # Pinned pages cannot be swapped, and the web UI may pin some too.
_NEARLY_ALL = 0.99  # Files of one architecture differ in small tensors, such as the noise schedule.


class Load:
    """Creating one checks the header and touches nothing. `fill` then writes the weights."""

    def __init__(
        self,
        file: FileIdentity,
        recorder: Recorder,
        cache: WarmCache | None = None,
        reader: Reader | None = None,
        staging: Staging | None = None,
    ) -> None:
        self.file = file
        self.supply = Supply(file, recorder, cache.header_of(file) if cache else None, reader, staging)
        self.header = self.supply.header
        self._recorder = recorder
        self._cache = cache
        self._may_evict = True
        self._has_peeked = False
        recorder.mark("Check the header")

    def fill(self, destinations: Destinations, keep: Collection[str] = ()) -> None:
        """Overwrites the destinations. After an error, some hold old values and some new.

        The cache also gets the tensors named in `keep`, as they are stored, for loads that need others.
        """
        transfer = self._start_transfer(destinations)
        if self._cache is None:
            self.supply.fill(destinations, self._wanted(destinations), transfer, None)
        else:
            self._fill_through(self._cache, destinations, transfer, keep)
            self._cache.note_use(self.file)
        if transfer.was_moved:
            raise CheckpointError(
                f"The model was moved while {self.file.path.name} was being written into it. Load it again."
            )
        if self._has_peeked and self._recorder.source != "ram":
            self._require_very_same_file()
        if self._recorder.evidence.read_bytes and not self._recorder.staged_bytes:
            self._recorder.evidence.surplus_bytes += surplus_bytes(self.header, destinations)

    def is_warm(self, names: Collection[str]) -> bool:
        """Whether the cache has these tensors as they are stored. If so, they now count as recently used."""
        if self._cache is None:
            return False
        with self._cache.borrowing(self.file, as_stored(self.header, names)) as entry:
            return entry is not None

    def warm_up(self, names: Collection[str], claim: Claim = Claim.ORDINARY, *, usual: Wanted | None = None) -> None:
        """Reads tensors into our cache, and those that it has no room for into the system's, if they would stay.

        They are kept as stored. With the `usual` dtypes of other loads, they are kept as the next will likely want.
        """
        if self._cache is None or self.is_warm(names):
            return
        wanted = as_stored(self.header, names) if usual is None else self._likely_wanted(names, usual)
        with self._filling(self._cache, wanted, claim) as entry:
            kept, inherited = (entry.layout, entry.inherited) if entry else ({}, frozenset())
            missing = [name for name in wanted if name not in inherited]
            room = measure_memory(entry.untouched_bytes if entry else 0).available
            if sum(self.header.tensors[name].nbytes for name in missing) > room:
                missing = [name for name in missing if name in kept]
            nowhere = Transfer({}, make_writer)
            self.supply.fill(missing, wanted, nowhere, entry, allow_direct=len(kept) == len(wanted))

    def take_only_free_room(self) -> None:
        self._may_evict = False

    def peek(self, name: str) -> Tensor:
        """A private copy of one tensor, which is no part of the load's record and changes no cache."""
        stored, self._has_peeked = self.header.tensors[name], True
        tensor = stored.empty()
        transfer = Transfer({name: tensor}, make_writer)
        if self._cache is not None:
            with self._cache.borrowing(self.file, {name: stored.dtype}) as entry:
                if entry is not None:
                    _from_entry(entry, [name], transfer).run()
                    return tensor
        self.supply.peek(name, transfer)
        return tensor

    def _fill_through(
        self, cache: WarmCache, destinations: Destinations, transfer: Transfer, keep: Collection[str]
    ) -> None:
        wanted = self._wanted(destinations)
        with cache.borrowing(self.file, wanted) as entry:
            if entry is not None:
                self._recorder.source = "ram"
                with _pinning(cache, entry, transfer):
                    run_stream(
                        self._recorder, "Copy weights from RAM", COPY, _from_entry(entry, destinations, transfer)
                    )
                return
        wanted = {**wanted, **as_stored(self.header, keep)}
        with self._filling(cache, wanted, Claim.ORDINARY) as entry, _pinning(cache, entry, transfer):
            if entry is None:
                self.supply.fill(destinations, wanted, transfer, None)
                return
            if in_ram := destinations.keys() & entry.inherited:
                part = Transfer({name: destinations[name] for name in in_ram}, make_writer)
                run_stream(self._recorder, "Copy the part that is in RAM", COPY, _from_entry(entry, in_ram, part))
            rest = (destinations.keys() | entry.layout.keys()) - entry.inherited
            self.supply.fill(rest, wanted, transfer, entry)

    @contextmanager
    def _filling(self, cache: WarmCache, wanted: Wanted, claim: Claim) -> Iterator[Entry | None]:
        was_lost, evidence = cache.has_lost(self.file), self._recorder.evidence
        with cache.filling(self.file, self.header, wanted, claim if self._may_evict else Claim.FREE_ROOM) as entry:
            if was_lost or entry is None or not entry.is_whole:
                layout = layout_for(self.header, wanted)
                held = (entry.inherited if was_lost else entry.layout) if entry else ()
                evidence.lacking_bytes = sum(tensor.nbytes for name, tensor in layout.items() if name not in held)
                evidence.budget_bytes = cache.budget_bytes
            if cache.is_suspended:
                self._recorder.note("Memory ran out, so the cache was emptied and the load was tried again.")
            elif entry is None or not entry.is_whole:
                share = f"Only {entry.nbytes / entry.whole_bytes:.0%} is" if entry else "Not"
                self._recorder.note(
                    f"{share} kept in RAM: {self.file.path.name} does not fit the cache's budget of "
                    f"{format_bytes(cache.budget_bytes)}, beside any models that are pinned or due sooner."
                )
            yield entry
            if entry is not None and entry.inherited:
                self._require_very_same_file()

    def _require_very_same_file(self) -> None:
        """Where some values came from an earlier read, which this one's samples do not vouch for."""
        if any(FileIdentity.of(file.path) != file for file in self.file.files):
            raise changed_while_reading(self.file.path)

    def _wanted(self, destinations: Destinations) -> Wanted:
        return {
            name: destination.dtype if isinstance(destination, Tensor) else self.header.tensors[name].dtype
            for name, destination in destinations.items()
        }

    def _likely_wanted(self, names: Collection[str], usual: Wanted) -> Wanted:
        def is_of_this_model(dtypes: Wanted) -> bool:
            sizes = {name: self.header.tensors[name].nbytes for name in names}
            return sum(sizes[name] for name in sizes.keys() & dtypes) >= _NEARLY_ALL * sum(sizes.values())

        if (copy := self.supply.copy) is not None and is_of_this_model(copy.dtypes):
            return copy.dtypes
        known = usual if is_of_this_model(usual) else {}
        return {name: known.get(name, dtype) for name, dtype in as_stored(self.header, names).items()}

    def _start_transfer(self, destinations: Destinations) -> Transfer:
        recorder, transfer = self._recorder, Transfer(destinations, make_writer)
        for device, method in known_upload_methods().items():
            if method.failed_check and device in transfer.devices:
                recorder.note(f"{device}: {method.explanation}.")
        recorder.describe(transfer.tensors)
        recorder.mark("Prepare the model's tensors")
        return transfer


def _from_entry(entry: Entry, names: Collection[str], transfer: Transfer) -> Stream:
    if transfer.only_uploads and entry.is_pinned:  # The GPU reads it. More threads would contend for Python.
        return Stream(entry, entry.plan(names, must_fit_buffers=False), transfer, max_readers=1)
    return Stream(entry, entry.plan(names, must_fit_buffers=transfer.gpu is not None), transfer)


def _pinning(cache: WarmCache, entry: Entry | None, transfer: Transfer) -> AbstractContextManager[None]:
    if entry is None or transfer.gpu is None or not cache.may_pin or entry.is_pinned:
        return nullcontext()
    return pinning_meanwhile(entry.blocks, transfer.gpu, int(measure_memory().total * _PINNED_SHARE_OF_RAM))
