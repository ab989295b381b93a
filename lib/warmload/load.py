"""One load, from top to bottom: header, plan, cache, read, transfer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from torch import Tensor

from .cache.entry import Entry
from .cache.warm import WarmCache
from .checkpoint.dtypes import describe_precision
from .checkpoint.header import Header, StoredTensor, read_header
from .checkpoint.identity import FileIdentity
from .loading.devices import make_writer, route_to
from .loading.hashing import HashJob
from .loading.plan import Span, header_for, plan_raw_spans, plan_spans
from .loading.sources import FileSource, TensorSource
from .loading.stream import Stream, Tap
from .loading.transfer import Transfer
from .timing.activity import Activity
from .timing.recorder import Recorder
from .units import MIB, format_bytes

_BRIDGE_BYTES = 1 * MIB  # Less than a hard disk could read during one seek.

Destinations = Mapping[str, Tensor]  # Names in the file, and the tensors that receive them.


class Load:
    """Creating one checks the header and touches nothing. `fill` then writes the weights.

    A format that we do not parse comes with a `reader`, which returns all its tensors. It is
    called only if the cache cannot serve the load.
    """

    def __init__(
        self,
        file: FileIdentity,
        recorder: Recorder,
        cache: WarmCache | None = None,
        reader: Callable[[], dict[str, Tensor]] | None = None,
    ) -> None:
        self.file = file
        self.hash_job: HashJob | None = None
        self._recorder = recorder
        self._cache = cache
        self._reader = reader
        self._tensors: dict[str, Tensor] | None = None
        self.header = (cache and cache.header_of(file)) or self._read_header()
        if self.header.trailing_bytes:
            recorder.note(f"{format_bytes(self.header.trailing_bytes)} after the last tensor were ignored.")
        recorder.mark("Check the header")

    def fill(self, destinations: Destinations) -> None:
        """Overwrites the destinations. After an error, some hold old values and some new."""
        transfer = self._start_transfer(destinations)
        if self._cache is None:
            self._fill_from_file(destinations, transfer, None)
            return
        wanted = {name: tensor.dtype for name, tensor in destinations.items()}
        with self._cache.borrowing(self.file, wanted) as entry:
            if entry is not None:
                self._recorder.source = "ram"
                spans = plan_spans(entry.layout[name] for name in destinations)
                self._run("Copy weights from RAM", Stream(entry, spans, transfer))
                return
        with self._cache.filling(self.file, self.header, wanted) as entry:
            if entry is None:
                budget = format_bytes(self._cache.budget_bytes)
                self._recorder.note(f"Not kept in RAM: it does not fit the cache's budget of {budget}.")
            self._fill_from_file(destinations, transfer, entry)

    def tensors_in_ram(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Real tensors as stored, for a host that must see values first. `fill` reuses them."""
        if self._tensors is None and self._reader is not None:
            self._tensors = self._run_reader(self._reader)
        if self._tensors is None:
            tensors = {name: self.header.tensors[name].empty() for name in names}
            self._fill_from_file(tensors, Transfer(tensors, make_writer), None)
            self._tensors = tensors
        return {name: self._tensors[name] for name in names}

    def forget_tensors(self) -> None:
        """Frees what was read into RAM, when `fill` will not follow."""
        self._tensors = None

    def read_ahead(self) -> None:
        """Reads the whole file in order, so that another reader finds it in the system's cache."""
        self._read(plan_raw_spans(0, self.file.size), Transfer({}, make_writer), {}, allow_direct=False)

    def _read_header(self) -> Header:
        if self._reader is None:
            return read_header(self.file)
        self._tensors = self._run_reader(self._reader)
        return header_for(self._tensors)

    def _run_reader(self, reader: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        tensors = reader()
        self.file.require_unchanged()
        self._recorder.bytes_read += self.file.size
        self._recorder.mark("Read the file with the web UI's own reader", self.file.size)
        return tensors

    def _start_transfer(self, destinations: Destinations) -> Transfer:
        recorder, tensors = self._recorder, destinations.values()
        devices = {tensor.device for tensor in tensors}
        for device in devices:
            if device.type != "cpu" and (route := route_to(device)).failed_check:
                recorder.note(f"{device}: {route.explanation}.")
        recorder.device = " + ".join(sorted(map(str, devices)))
        sizes = [(tensor.dtype, tensor.numel() * tensor.dtype.itemsize) for tensor in tensors]
        recorder.precision = describe_precision(sizes)
        recorder.bytes_loaded = sum(nbytes for _, nbytes in sizes)
        transfer = Transfer(destinations, make_writer)
        recorder.mark("Prepare the model's tensors")
        return transfer

    def _fill_from_file(self, destinations: Destinations, transfer: Transfer, entry: Entry | None) -> None:
        self._recorder.source = "disk"
        stored = [self.header.tensors[name] for name in destinations]
        taps: dict[str, Tap] = {"Keep in RAM": entry.store} if entry else {}
        if self._reader is not None or (self._tensors is not None and destinations.keys() <= self._tensors.keys()):
            source = TensorSource(self.tensors_in_ram(list(destinations)))
            self._tensors = None
            self._run("Copy weights into the model", Stream(source, plan_spans(stored), transfer, taps))
        else:
            self._tensors = None
            self._read(self._plan_reads(stored), transfer, taps)

    def _plan_reads(self, stored: list[StoredTensor]) -> list[Span]:
        spans = plan_spans(stored, bridge_bytes=_BRIDGE_BYTES)
        if self.hash_job is None or not spans:
            return spans
        # The hash also needs the header, and any small unwanted tensors at either end.
        first, last = spans[0].start, spans[-1].end
        head = plan_raw_spans(0, first) if first - self.header.data_start <= _BRIDGE_BYTES else []
        tail = plan_raw_spans(last, self.file.size) if self.file.size - last <= _BRIDGE_BYTES else []
        return head + spans + tail

    def _read(self, spans: list[Span], transfer: Transfer, taps: dict[str, Tap], allow_direct: bool = True) -> None:
        job, self.hash_job = self.hash_job, None  # A second pass over the file has nothing new for it.
        with closing(FileSource(self.file.path, spans[-1].end if spans else 0, allow_direct)) as source:
            stream = Stream(source, spans, transfer, (taps | {"Hash": job.offer}) if job else taps)
            overlapping = [stream.reading, stream.writing, *stream.taps]
            if job is not None:
                job.expect(spans)
                overlapping[-1] = job.hashing  # The tap only hands bytes over; the job's thread does the work.
            try:
                self._run("Read weights from disk", stream, overlapping)
            finally:
                self._recorder.bytes_read += stream.reading.bytes
        self.file.require_unchanged()

    def _run(self, phase: str, stream: Stream, overlapping: Sequence[Activity] = ()) -> None:
        try:
            stream.run(self._recorder.advance)
        finally:
            self._recorder.mark(phase, stream.reading.bytes, overlapping)
        if stream.transfer.pinning_failed:
            self._recorder.note("The system refused pinned memory, so the upload was slower than it could be.")
