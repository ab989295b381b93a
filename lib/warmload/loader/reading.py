"""One pass over a file or its staged copy, timed and recorded."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing

from ..common.errors import ReadStoppedError
from ..common.units import MIB
from ..formats.header import Header, StoredTensor
from ..store.staged.checksums import Checker
from ..store.staged.copy import Copy
from ..system.identity import FileIdentity
from ..timing.activity import Activity
from ..timing.recorder import Recorder
from ..timing.report import READ, READ_ORIGINAL, READ_STAGED
from ..transfer.devices import make_writer
from ..transfer.sources import FileSource
from ..transfer.spans import Span, plan_raw_spans, plan_spans
from ..transfer.stream import Stream, Tap
from ..transfer.transfer import Transfer
from .hashing import HashJob
from .stage_job import StageJob
from .witness import witness_read

_BRIDGE_BYTES = 1 * MIB  # Less than a hard disk could read during one seek.


def plan_reads(file: FileIdentity, header: Header, stored: list[StoredTensor], *, for_hash: bool) -> list[Span]:
    spans = plan_spans(stored, bridge_bytes=_BRIDGE_BYTES)
    if not for_hash or not spans or file.shards:
        return spans
    # The hash also needs the header, and any small unwanted tensors at either end.
    first, last = spans[0].start, spans[-1].end
    head = plan_raw_spans(0, first) if first - header.data_start <= _BRIDGE_BYTES else []
    tail = plan_raw_spans(last, file.size) if file.size - last <= _BRIDGE_BYTES else []
    return head + spans + tail


def read_original(
    file: FileIdentity,
    recorder: Recorder,
    spans: list[Span],
    transfer: Transfer,
    taps: Mapping[str, Tap],
    hash_job: HashJob | None = None,
    stage_job: StageJob | None = None,
    allow_direct: bool = True,
) -> Activity:
    taps = {
        **taps,
        **({"Stage": stage_job.offer} if stage_job else {}),
        **({"Hash": hash_job.offer} if hash_job else {}),
    }
    with closing(FileSource(file, spans[-1].end if spans else 0, allow_direct)) as source:
        stream = Stream(source, spans, transfer, taps)
        overlapping = _activities(stream)
        if hash_job is not None:
            hash_job.expect(spans)
            overlapping[-1] = hash_job.hashing  # The tap only hands bytes over; the job's thread does the work.
        if stage_job is not None:
            stage_job.start(stream.reading, spans)
        try:
            run_stream(recorder, READ_ORIGINAL, READ, stream, overlapping)
        except ReadStoppedError:
            source.require_no_holes()  # The cache keeps what has arrived, and no later read sees it.
            raise
        finally:
            recorder.bytes_read += stream.reading.bytes
    source.require_one_version([piece.tensor for span in spans for piece in span.pieces])
    witness_read(recorder.evidence, stream.reading, source)
    return stream.reading


def read_staged(
    copy: Copy, names: Collection[str], recorder: Recorder, transfer: Transfer, taps: Mapping[str, Tap]
) -> None:
    stored = [copy.tensors[name] for name in names]
    spans = plan_spans(stored, bridge_bytes=_BRIDGE_BYTES)
    with closing(FileSource(copy.file, spans[-1].end if spans else 0)) as source:
        # The check comes first, so that the cache never has the whole of a damaged tensor.
        stream = Stream(source, spans, transfer, {"Check the copy": Checker(stored, copy.sums), **taps})
        try:
            run_stream(recorder, READ_STAGED, READ, stream, _activities(stream))
        except ReadStoppedError:
            source.require_no_holes()
            raise
    source.require_no_holes()  # An earlier version copied them from the original.
    recorder.bytes_read += stream.reading.bytes
    recorder.staged_bytes += stream.reading.bytes
    witness_read(recorder.evidence, stream.reading, source)


def read_ahead(file: FileIdentity, recorder: Recorder, job: HashJob | None = None) -> None:
    """Reads a whole file of any format in order, so that another reader finds it in the page cache."""
    spans = plan_raw_spans(0, file.size)
    read_original(file, recorder, spans, Transfer({}, make_writer), {}, hash_job=job, allow_direct=False)


def run_stream(recorder: Recorder, phase: str, kind: str, stream: Stream, overlapping: Sequence[Activity] = ()) -> None:
    try:
        stream.run(recorder.advance, recorder.before_each_read)
    finally:
        recorder.mark(phase, stream.reading.bytes, overlapping, kind=kind)
    if stream.transfer.pinning_failed:
        recorder.note("The system refused pinned memory, so the upload was slower than it could be.")


def _activities(stream: Stream) -> list[Activity]:
    return [stream.reading, *([] if stream.transfer.is_empty else [stream.writing]), *stream.taps]
