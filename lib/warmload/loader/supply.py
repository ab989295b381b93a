"""Getting a model's bytes when RAM lacks them: from its staged copy, or from the original, which is then staged."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property

from torch import Tensor

from ..common.errors import CheckpointError
from ..formats.contents import EMA_PREFIX
from ..formats.header import Header
from ..formats.integrity import require_no_holes_in_tensors, require_no_known_damage
from ..formats.shards import header_of
from ..store.entry import Entry, Wanted, as_stored
from ..store.staged.copy import Copy
from ..system.identity import FileIdentity
from ..system.stalls import StalledError
from ..timing.activity import Activity
from ..timing.recorder import Recorder
from ..timing.report import COPY, READ
from ..transfer.devices import make_writer
from ..transfer.sources import FileSource, TensorSource
from ..transfer.spans import header_for, plan_spans
from ..transfer.stream import Stream, Tap
from ..transfer.transfer import Transfer
from .hashing import HashJob
from .reading import plan_reads, read_ahead, read_original, read_staged, run_stream
from .stage_job import StageJob
from .staging import Staging

Reader = Callable[[], dict[str, Tensor]]


class Supply:
    """A format that we do not parse comes with a `reader`, which is called only if no copy serves."""

    def __init__(
        self,
        file: FileIdentity,
        recorder: Recorder,
        known_header: Header | None,
        reader: Reader | None,
        staging: Staging | None,
    ) -> None:
        self.hash_job: HashJob | None = None
        self._has_fed_hash = False
        self._file = file
        self._recorder = recorder
        self._reader = reader
        self._staging = staging
        self._tensors: dict[str, Tensor] = {}
        self._first_read = Activity("Read")  # Of the original, if that is where `_tensors` came from.
        self.header = known_header or self._read_header()

    @cached_property
    def copy(self) -> Copy | None:
        return self._staging.find(self._file) if self._staging else None

    def fill(
        self, names: Collection[str], wanted: Wanted, transfer: Transfer, entry: Entry | None, allow_direct: bool = True
    ) -> None:
        """Delivers `names`. A copy that is staged on the way gets all of `wanted`."""
        recorder = self._recorder
        taps: dict[str, Tap] = {"Keep in RAM": entry.store} if entry else {}
        is_in_ram = bool(self._tensors) and self._tensors.keys() >= set(names)
        recorder.evidence.staging_is_on = self._staging is not None
        if not is_in_ram and self._fill_from_copy({name: wanted[name] for name in names}, transfer, taps, recorder):
            recorder.source = "staged"
            return
        recorder.source = "staged" if is_in_ram and recorder.staged_bytes else "disk"
        if entry is not None:
            entry.begin_filling()  # A damaged copy may have filled some of it.
        if is_in_ram or self._reader is not None:
            self._fill_from_tensors(names, wanted, transfer, taps)
        else:
            self.forget_tensors()
            with self._staging_meanwhile(wanted) as job:
                self._fill_from_original(names, transfer, taps, job, allow_direct)

    def peek(self, name: str, transfer: Transfer) -> None:
        """One tensor as it is stored, which is no part of the load's record."""
        stored = self.header.tensors[name]
        if self._fill_from_copy({name: stored.dtype}, transfer, {}, Recorder("")):
            return
        if self._reader is not None:
            Stream(TensorSource(self.tensors_in_ram([name])), plan_spans([stored]), transfer).run()
            return
        with closing(FileSource(self._file, stored.end, allow_direct=False)) as source:
            Stream(source, plan_spans([stored]), transfer).run()
        source.require_no_holes()

    def tensors_in_ram(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Real tensors as stored, for a host that must see values first. `fill` reuses them."""
        if not self._tensors and self._reader is not None:
            tensors = self._run_reader(self._reader)
            if header_for(tensors).shapes != self.header.shapes:
                self._discard_copy()
                raise CheckpointError(f"The web UI now unpacks {self._file.path.name} differently. Load it again.")
            self._tensors = tensors
        elif not self._tensors:
            tensors = {name: self.header.tensors[name].empty() for name in names}
            transfer = Transfer(tensors, make_writer)
            if not self._fill_from_copy(as_stored(self.header, names), transfer, {}, self._recorder):
                self._first_read = self._fill_from_original(names, transfer, {}, None)
            self._tensors = tensors
        return {name: self._tensors[name] for name in names}

    def forget_tensors(self) -> None:
        self._tensors = {}

    def read_ahead(self) -> None:
        read_ahead(self._file, self._recorder, self._unfed_hash_job())

    def _read_header(self) -> Header:
        require_no_known_damage(self._file)
        if self.copy is not None and not self.copy.source_header.trailing_bytes:  # Those need a look at the original.
            return self.copy.source_header
        if self._reader is None:
            return header_of(self._file)
        self._tensors = self._run_reader(self._reader)
        return header_for(self._tensors)

    def _run_reader(self, reader: Reader) -> dict[str, Tensor]:
        size = self._file.size
        with self._first_read.working(size):
            tensors = reader()
        self._file.require_unchanged()
        require_no_holes_in_tensors(self._file, tensors)
        self._recorder.bytes_read += size
        self._recorder.mark("Read the file with the web UI's own reader", size, kind=READ)
        return tensors

    def _fill_from_copy(self, wanted: Wanted, transfer: Transfer, taps: Mapping[str, Tap], recorder: Recorder) -> bool:
        """False if no copy serves. One that proves to be damaged has left values that must be overwritten."""
        staging, copy = self._staging, self.copy
        if staging is None or copy is None or not copy.serves(wanted):
            return False
        try:
            read_staged(copy, wanted, recorder, transfer, taps)
        except StalledError:
            self.copy = None
            self._recorder.note("The staging folder did not answer, so the original was used.")
            return False
        except CheckpointError:
            self._discard_copy()
            return False
        staging.note_use(copy)
        return True

    def _discard_copy(self) -> None:
        if self._staging is not None and self.copy is not None:
            self._recorder.note(self._staging.discard(self.copy.file, self._file))
            self.copy = None

    def _fill_from_tensors(
        self, names: Collection[str], wanted: Wanted, transfer: Transfer, taps: Mapping[str, Tap]
    ) -> None:
        source = TensorSource(self.tensors_in_ram(list(names)))
        to_stage = {name: self._tensors.get(name) for name in self._to_stage(wanted)} if self._staging else {}
        self.forget_tensors()
        stream = Stream(source, plan_spans(self.header.tensors[name] for name in names), transfer, taps)
        run_stream(self._recorder, "Copy weights into the model", COPY, stream)
        tensors = {name: tensor for name, tensor in to_stage.items() if tensor is not None}
        if self._first_read.bytes and len(tensors) == len(to_stage):
            with self._staging_meanwhile(wanted) as job:
                if job is not None:
                    job.start(self._first_read, tensors=TensorSource(tensors))

    def _fill_from_original(
        self,
        names: Collection[str],
        transfer: Transfer,
        taps: Mapping[str, Tap],
        stage_job: StageJob | None,
        allow_direct: bool = True,
    ) -> Activity:
        stored, hash_job = [self.header.tensors[name] for name in names], self._unfed_hash_job()
        if hash_job is not None:
            skipped = self.header.tensors.keys() - set(names)
            ema = (self.header.tensors[name].nbytes for name in skipped if name.startswith(EMA_PREFIX))
            self._recorder.evidence.ema_bytes = sum(ema)
        spans = plan_reads(self._file, self.header, stored, for_hash=bool(hash_job or stage_job))
        return read_original(self._file, self._recorder, spans, transfer, taps, hash_job, stage_job, allow_direct)

    def _unfed_hash_job(self) -> HashJob | None:
        """A second pass over the file has nothing new for it."""
        was_fed, self._has_fed_hash = self._has_fed_hash, self.hash_job is not None
        return None if was_fed else self.hash_job

    def _to_stage(self, wanted: Wanted) -> Wanted:
        return self.copy.widened_for(wanted) if self.copy else wanted

    @contextmanager
    def _staging_meanwhile(self, wanted: Wanted) -> Iterator[StageJob | None]:
        staging = self._staging
        job = staging.begin(self._file, self.header, self._to_stage(wanted), self.hash_job) if staging else None
        try:
            yield job
        except BaseException:
            if job is not None:
                job.cancel()
            raise
        if job is not None:
            job.finish()
