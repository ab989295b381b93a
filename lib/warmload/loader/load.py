"""One file's load: it takes stock of the RAM cache and the staged copy, makes a plan, runs it and records it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from ..common.errors import CheckpointError, changed_while_reading
from ..formats.contents import EMA_PREFIX
from ..formats.integrity import require_no_known_damage
from ..formats.weight_file import PICKLE, SAFETENSORS, Format, WeightFile
from ..store.layout import Dtypes, as_stored
from ..store.ram import Lease, RamStore
from ..store.staged.copy import Copy
from ..system.arena import ARENA
from ..system.identity import FileIdentity
from ..system.memory import measure_memory
from ..system.stalls import StalledError
from ..timing.recorder import Recorder
from ..transfer.devices import known_upload_methods, make_writer
from ..transfer.pacing import MANY
from ..transfer.spans import header_for
from ..transfer.transfer import Destinations, Transfer
from .hashing import HashJob
from .keeping import NO_LEASE, Afterwards, Keeping
from .plan import Inventory, LoadPlan, Origin, plan_load, plan_page_cache_read
from .recording import record_failure, record_step, surplus_bytes
from .run import Resources, StepResult, run
from .stage_job import StageJob
from .staging import Staging
from .unpacked import Unpacked, Unpacker, unpickle

_NEARLY_ALL = 0.99  # Files of one architecture differ in small tensors, such as the noise schedule.


class Load:
    """A file on its way into a model. Creating one checks the header, and `fill` then writes the weights.

    A pickle, such as a .ckpt, comes with an `unpacker`. It reads the whole file, already for the header, and is called
    only if neither the RAM cache nor a staged copy serves.

    Throughout, `needed` are the tensors that go into the model, and `wanted` those and all others worth keeping.
    """

    def __init__(
        self,
        identity: FileIdentity,
        recorder: Recorder,
        store: RamStore | None = None,
        unpacker: Unpacker | None = None,
        staging: Staging | None = None,
        file_format: Format = SAFETENSORS,
        afterwards: Afterwards | None = None,
        known: WeightFile | None = None,
    ) -> None:
        self.hash_job: HashJob | None = None  # It gets the bytes of the first pass over the original.
        self.is_gentle = False  # For a read beside the sampler.
        self.may_fill_page_cache = True
        self.is_read_again = False  # From the page cache, since nothing else will keep it.
        self._identity = identity
        self._recorder = recorder
        self._unpacker = unpacker
        self._staging = staging
        self._unpacked = Unpacked()
        self._has_fed_hash = False
        self._has_peeked = False
        self._has_staged = False
        self._takes_passes = False
        cached = store.find(identity) if store else None
        self.file = cached or known or self._open(PICKLE if unpacker else file_format)
        self.header = self.file.header
        self._keeping = Keeping(self.file, store, afterwards)
        recorder.mark("Check the header")

    @property
    def can_fill(self) -> bool:
        return self.file.format.is_streamed or self._unpacker is not None

    @property
    def is_original_fast(self) -> bool:
        """A file that has a staged copy is taken to be slow, and its drive is left asleep."""
        return self._copy is None and self._keeping.is_fast(self._identity)

    def is_warm(self, names: Collection[str]) -> bool:
        """Whether the RAM cache has these tensors as they are stored."""
        return self._keeping.has(as_stored(self.header, names))

    def fill(self, destinations: Destinations, keep: Collection[str] = (), *, are_new: bool = False) -> None:
        """Overwrites the destinations. After an error, some hold old values and some new.

        The RAM cache also gets the tensors named in `keep`, as they are stored, for loads that need others.
        It makes room for destinations in RAM that `are_new`, and so have yet to take it.
        """
        recorder, transfer = self._recorder, self._prepare(destinations)
        needed = {
            name: destination.dtype if isinstance(destination, Tensor) else self.header.tensors[name].dtype
            for name, destination in destinations.items()
        }
        wanted = {**needed, **as_stored(self.header, keep)} if keep else needed
        new_bytes = sum(ARENA.untouched_bytes(tensor) for tensor in transfer.tensors if are_new and tensor.is_cpu)
        keeps_now = not (self._keeping.has(needed) or self._keeps_later)
        with self._keeping.filling(needed, wanted if keeps_now else None, new_bytes, transfer.gpu) as lease:
            self._serve(needed, wanted, transfer, lease)
        if transfer.was_moved:
            raise CheckpointError(
                f"The model was moved while {self.file.name} was being written into it. Load it again."
            )
        if transfer.pinning_failed:
            recorder.note("The system refused pinned memory, so the upload was slower than it could be.")
        if self._has_peeked and recorder.source != "ram":
            self._require_very_same_file()
        if recorder.evidence.read_bytes and not recorder.staged_bytes:
            recorder.evidence.surplus_bytes += surplus_bytes(self.header, destinations)

    def prepare_passes(self, names: Collection[str]) -> None:
        """Before fills that each take a part. A hash needs the bytes in order, so they are read ahead for it."""
        is_first, self._takes_passes = not self._takes_passes, True
        if is_first and self._needs_hash:
            self.gather(names)

    def gather(self, names: Collection[str]) -> None:
        """Reads tensors in order before they are taken out of it, where the drive would have to seek."""
        if self.header.is_in_file and not self.is_warm(names) and not self._keeps_later:
            self._keeping.refresh_budget()
            self.prefetch(names)

    def prefetch(self, names: Collection[str], usual: Dtypes | None = None) -> None:
        """Reads tensors into the RAM cache, and those that it has no room for into the page cache, if they would stay.

        They are kept as stored. With the `usual` dtypes of other loads, they are kept as the next will likely want.
        """
        if self.is_warm(names):
            return
        if not self.can_fill:
            if self._copy is None:
                self.read_into_page_cache()
            return
        wanted = as_stored(self.header, names) if usual is None else self._likely_wanted(names, usual)
        with self._keeping.lease({}, wanted) as lease:
            if not lease.is_hit and (lease.room or self.may_fill_page_cache):
                self._recorder.reads_fast_storage = self._keeping.is_on_fast_storage(self._nearest_file)
                untouched = lease.entry.untouched_bytes if lease.entry else 0
                room = measure_memory(untouched).available - untouched if self.may_fill_page_cache else 0
                self._serve({}, wanted, Transfer({}, make_writer), lease, page_cache_bytes=room)

    def read_into_page_cache(self, *, even_if_too_large: bool = False) -> bool:
        """Reads the whole file in order, for a reader that maps it. False if it would not stay there."""
        if not even_if_too_large and self._identity.size > measure_memory().available:
            return False
        self._run_and_record(plan_page_cache_read(needs_hash=self._needs_hash), Transfer({}, make_writer))
        return True

    def peek(self, names: Collection[str]) -> dict[str, Tensor]:
        """Private copies of some tensors, which are no part of the load's record and change no cache."""
        self._has_peeked, tensors = True, {name: self.header.tensors[name].empty() for name in names}
        needed = as_stored(self.header, names)
        with self._keeping.lease(needed) as lease:
            inventory, transfer = Inventory(cached=lease.cached), Transfer(tensors, make_writer)
            self._run_with_fallback(needed, needed, inventory, transfer, lease, Recorder(""))
        return tensors

    def unpack(self, names: Collection[str]) -> dict[str, Tensor]:
        """Real tensors as stored, for a host that must see values first. `fill` then takes them from here."""
        self._require_unpickled()
        if not self._unpacked.tensors:
            tensors, needed = {name: self.header.tensors[name].empty() for name in names}, as_stored(self.header, names)
            inventory = Inventory(needs_hash=self._needs_hash)
            (result,) = self._run_with_fallback(needed, needed, inventory, Transfer(tensors, make_writer))
            self._unpacked = Unpacked(tensors, result.reading, is_from_staged_copy=result.origin is Origin.STAGED)
        return {name: self._unpacked.tensors[name] for name in names}

    def forget_unpacked(self) -> None:
        self._unpacked = Unpacked()

    # Taking stock

    @cached_property
    def _copy(self) -> Copy | None:
        return self._staging.find(self._identity) if self._staging else None

    @property
    def _needs_hash(self) -> bool:
        return self.hash_job is not None and not self._has_fed_hash

    @property
    def _nearest_file(self) -> FileIdentity:
        return self._copy.file if self._copy else self._identity

    @property
    def _keeps_later(self) -> bool:
        return not self._unpacked.tensors and self._keeping.is_for_later(self._nearest_file)

    def _open(self, file_format: Format) -> WeightFile:
        require_no_known_damage(self._identity)
        if self._copy is not None and not self._copy.source_header.trailing_bytes:  # Those need a look at the original.
            return WeightFile(self._identity, file_format, self._copy.source_header)
        if self._unpacker is None:
            return WeightFile.read(self._identity, file_format)
        self._unpacked = unpickle(self._identity, self._unpacker, self._recorder)
        return WeightFile(self._identity, file_format, header_for(self._unpacked.tensors))

    def _require_unpickled(self) -> None:
        """A pickle's header may have come from the RAM cache or a copy, so that it is unpacked only now."""
        if not self._unpacked.tensors and self._unpacker is not None:
            unpacked = unpickle(self._identity, self._unpacker, self._recorder)
            if header_for(unpacked.tensors).shapes != self.header.shapes:
                self._discard_copy()
                raise CheckpointError(f"The web UI now unpacks {self.file.name} differently. Load it again.")
            self._unpacked = unpacked

    def _likely_wanted(self, names: Collection[str], usual: Dtypes) -> Dtypes:
        def is_of_this_model(dtypes: Dtypes) -> bool:
            sizes = {name: self.header.tensors[name].nbytes for name in names}
            return sum(sizes[name] for name in sizes.keys() & dtypes) >= _NEARLY_ALL * sum(sizes.values())

        if self._copy is not None and is_of_this_model(self._copy.dtypes):
            return self._copy.dtypes
        known = usual if is_of_this_model(usual) else {}
        return {name: known.get(name, dtype) for name, dtype in as_stored(self.header, names).items()}

    def _prepare(self, destinations: Destinations) -> Transfer:
        recorder, transfer = self._recorder, Transfer(destinations, make_writer)
        for device, method in known_upload_methods().items():
            if method.failed_check and device in transfer.devices:
                recorder.note(f"{device}: {method.explanation}.")
        recorder.describe(transfer.tensors)
        recorder.mark("Prepare the model's tensors")
        return transfer

    # Planning and running

    def _serve(
        self, needed: Dtypes, wanted: Dtypes, transfer: Transfer, lease: Lease, page_cache_bytes: int = 0
    ) -> None:
        recorder = self._recorder
        if lease.is_hit:
            recorder.source = "ram"
            if needed:
                self._run_and_record(plan_load(self.header, needed, wanted, Inventory(lease.cached)), transfer, lease)
            return
        keeps_later = bool(needed) and self._keeps_later
        if not keeps_later:
            self._keeping.note_shortfall(lease, recorder)
        recorder.source, recorder.evidence.staging_is_on = "disk", self._staging is not None
        came_from_copy = self._unpacked.is_from_staged_copy
        inventory = Inventory(
            cached=lease.cached,
            to_cache=lease.room,
            page_cache_bytes=page_cache_bytes,
            may_stage=self._staging is not None and not (self._takes_passes and self._has_staged),
            unpacked_is_staged=came_from_copy,
            needs_hash=self._needs_hash and not keeps_later,
            is_read_again=(self._needs_hash or self.is_read_again) and keeps_later,
        )
        if self.hash_job is not None and self._needs_hash and keeps_later and self._copy is None:
            self.hash_job.reads_beside_host = True
            if all(device.type == "cpu" for device in transfer.devices):  # The sampler will leave it no core.
                self.hash_job.finish()
                self.hash_job.hurry()
        origin = self._run_with_fallback(needed, wanted, inventory, transfer, lease)[-1].origin
        is_read_again = self._has_staged or (self.hash_job is not None and not self.hash_job.was_given_everything)
        if origin is Origin.FILE and lease.entry is not None and not is_read_again:
            self._keeping.leave_page_cache(lease.entry)
        if not self._takes_passes:
            self.forget_unpacked()
        if origin is Origin.STAGED or (origin is Origin.UNPACKED and came_from_copy):
            recorder.source = "staged"
        if lease.cached:
            self._require_very_same_file()

    def _run_with_fallback(
        self,
        needed: Dtypes,
        wanted: Dtypes,
        inventory: Inventory,
        transfer: Transfer,
        lease: Lease = NO_LEASE,
        recorder: Recorder | None = None,
    ) -> list[StepResult]:
        """If the staged copy fails, a second plan does without it, and overwrites what it has left."""
        is_cached = needed and needed.keys() <= set(inventory.cached) and not inventory.to_cache
        copy = None if is_cached else self._copy
        inventory = replace(inventory, unpacked=set(self._unpacked.tensors), staged=copy.dtypes if copy else {})
        plan = plan_load(self.header, needed, wanted, inventory)
        if plan.origin is not Origin.STAGED:
            return self._run_and_record(plan, transfer, lease, recorder)
        assert self._staging is not None
        assert copy is not None
        try:
            results = self._run_and_record(plan, transfer, lease, recorder)
        except StalledError:
            self._copy = None
            self._recorder.note("The staging folder did not answer, so the original was used.")
        except CheckpointError:
            self._discard_copy()
        else:
            self._staging.note_use(copy)
            return results
        if lease.entry is not None:
            lease.entry.begin_filling()
        rest = {name: dtype for name, dtype in needed.items() if name not in lease.cached}
        return self._run_with_fallback(rest, wanted, inventory, transfer, lease, recorder)

    def _run_and_record(
        self, plan: LoadPlan, transfer: Transfer, lease: Lease = NO_LEASE, recorder: Recorder | None = None
    ) -> list[StepResult]:
        recorder = recorder or self._recorder
        if plan.origin is Origin.UNPACKED:
            self._require_unpickled()
        elif plan.origin is Origin.FILE:
            self.forget_unpacked()
        self._has_staged |= bool(plan.stages)
        if plan.hashes:
            self._has_fed_hash = True
            skipped = () if plan.reads_whole_file else self.header.tensors.keys() - plan.steps[-1].names
            ema = (self.header.tensors[name].nbytes for name in skipped if name.startswith(EMA_PREFIX))
            recorder.evidence.ema_bytes = sum(ema)
        reads_drive = plan.origin in (Origin.FILE, Origin.STAGED)
        with self._staging_meanwhile(plan) as stage_job, recorder.reading() if reads_drive else nullcontext():
            resources = Resources(
                file=self.file,
                transfer=transfer,
                excerpt=lease.excerpt,
                entry=lease.entry,
                copy=self._copy if plan.origin is Origin.STAGED else None,
                unpacked=self._unpacked.tensors,
                hash_job=self.hash_job if plan.hashes else None,
                stage_job=stage_job,
                max_readers=1 if self.is_gentle and recorder.reads_fast_storage else MANY,
                on_progress=recorder.advance,
                before_each_read=recorder.before_each_read,
            )
            results: list[StepResult] = []
            try:
                for result in run(plan, resources):
                    record_step(recorder, plan, result)
                    results.append(result)
            except BaseException:
                record_failure(recorder, plan, plan.steps[min(len(results), len(plan.steps) - 1)].origin)
                raise
        if plan.origin is Origin.FILE and not results[-1].was_direct:
            self._keeping.note_buffered_read(results[-1].reading.bytes)
        return results

    @contextmanager
    def _staging_meanwhile(self, plan: LoadPlan) -> Iterator[StageJob | None]:
        staging = self._staging if plan.stages else None
        job = staging.begin(self.file, plan.stages, self.hash_job, self._unpacked.reading) if staging else None
        try:
            yield job
        except BaseException:
            if job is not None:
                job.cancel()
            raise
        if job is not None:
            job.finish()

    def _discard_copy(self) -> None:
        if self._staging is not None and self._copy is not None:
            self._recorder.note(self._staging.discard(self._copy.file, self._identity))
            self._copy = None

    def _require_very_same_file(self) -> None:
        """Where some values came from an earlier read, which this one's samples do not vouch for."""
        if any(FileIdentity.of(file.path) != file for file in self._identity.files):
            raise changed_while_reading(self._identity.path)
