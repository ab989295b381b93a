"""Carrying out a `LoadPlan`.

Each step is one stream of spans, which are reads of a few megabytes, from its origin into the model. Taps see the
same bytes on the way: the RAM cache, a new staged copy and the hash.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from ..common.errors import ReadStoppedError
from ..common.units import MIB
from ..formats.header import StoredTensor
from ..formats.weight_file import WeightFile
from ..store.entry import Entry, Excerpt
from ..store.staged.checksums import Checker
from ..store.staged.copy import Copy
from ..system.drives import Storage
from ..timing.activity import Activity
from ..transfer.pacing import MANY
from ..transfer.sources import FileSource, TensorSource
from ..transfer.spans import Span, plan_raw_spans, plan_spans
from ..transfer.stream import Stream, Tap
from ..transfer.transfer import Transfer
from .hashing import HashJob
from .plan import LoadPlan, Origin, Step
from .stage_job import StageJob

_BRIDGE_BYTES = 1 * MIB  # Less than a hard disk could read during one seek.


@dataclass(frozen=True)
class Resources:
    """The live things that a plan speaks of. Those that it does not use may be missing."""

    file: WeightFile
    transfer: Transfer  # Into the model.
    excerpt: Excerpt | None = None
    entry: Entry | None = None  # To fill.
    copy: Copy | None = None
    unpacked: Mapping[str, Tensor] = field(default_factory=dict)
    hash_job: HashJob | None = None
    stage_job: StageJob | None = None
    max_readers: int = MANY
    on_progress: Callable[[int, int], None] = lambda done, total: None
    before_each_read: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class StepResult:
    """The counts and times of one step."""

    origin: Origin
    reading: Activity
    overlapping: Sequence[Activity] = ()  # All that ran beside a read from a drive.
    storage: Storage | None = None  # As the read found it to behave.
    was_in_page_cache: bool = False
    was_direct: bool = False


def run(plan: LoadPlan, resources: Resources) -> Iterator[StepResult]:
    """Yields each step's result as it ends. After an error, some of the model's tensors are old and some new."""
    for step in plan.steps:
        yield _STEPS[step.origin](plan, step, resources)


def _copy_from_ram(plan: LoadPlan, step: Step, resources: Resources) -> StepResult:
    excerpt, transfer = resources.excerpt, resources.transfer
    assert excerpt is not None
    is_read_by_gpu = transfer.only_uploads and excerpt.is_page_locked  # More threads would contend for Python.
    has_gpu = transfer.gpu is not None  # It may still be reading a block that has been handed to it.
    spans = excerpt.spans(is_read_by_gpu=is_read_by_gpu, lets_go=not has_gpu)
    with closing(excerpt):
        stream = Stream(excerpt, spans, transfer, max_readers=1 if is_read_by_gpu else MANY)
        stream.run(resources.on_progress, resources.before_each_read)
    return StepResult(step.origin, stream.reading)


def _copy_unpacked(plan: LoadPlan, step: Step, resources: Resources) -> StepResult:
    source = TensorSource({name: resources.unpacked[name] for name in step.names})
    spans = plan_spans(resources.file.header.tensors[name] for name in step.names)
    stream = Stream(source, spans, resources.transfer, _keeping(plan, resources))
    stream.run(resources.on_progress, resources.before_each_read)
    if resources.stage_job is not None:
        resources.stage_job.take_tensors(TensorSource({name: resources.unpacked[name] for name in plan.stages}))
    return StepResult(step.origin, stream.reading)


def _read_staged(plan: LoadPlan, step: Step, resources: Resources) -> StepResult:
    copy = resources.copy
    assert copy is not None
    stored = [copy.tensors[name] for name in step.names]
    spans = plan_spans(stored, bridge_bytes=_BRIDGE_BYTES)
    # The check comes first, so that the cache never has the whole of a damaged tensor.
    taps: dict[str, Tap] = {"Check the copy": Checker(stored, copy.sums), **_keeping(plan, resources)}
    with _reading(FileSource(copy.file, _end_of(spans))) as source:
        stream = Stream(source, spans, resources.transfer, taps, resources.max_readers)
        stream.run(resources.on_progress, resources.before_each_read)
    source.require_no_holes()  # An earlier version copied them from the original.
    return _result_of_read(step, stream, source, stream.taps)


def _read_original(plan: LoadPlan, step: Step, resources: Resources) -> StepResult:
    file, hash_job, stage_job = resources.file, resources.hash_job, resources.stage_job
    stored = [file.header.tensors[name] for name in step.names]
    spans, taps = _spans_of_original(plan, file, stored), _keeping(plan, resources)
    if stage_job is not None:
        taps["Stage"] = stage_job.offer
    if hash_job is not None:
        taps["Hash"] = hash_job.offer
        hash_job.expect(spans)
    with _reading(FileSource(file.identity, _end_of(spans), allow_direct=not plan.fills_page_cache)) as source:
        stream = Stream(source, spans, resources.transfer, taps, resources.max_readers)
        if stage_job is not None:
            stage_job.expect(spans, stream.reading)
        stream.run(resources.on_progress, resources.before_each_read)
    source.require_one_version([tensor for tensor in stored if tensor.nbytes])
    activities = list(stream.taps)
    if hash_job is not None:
        activities[-1] = hash_job.hashing  # Its tap only hands bytes over. The job's thread does the work.
    return _result_of_read(step, stream, source, activities)


_STEPS = {
    Origin.RAM: _copy_from_ram,
    Origin.UNPACKED: _copy_unpacked,
    Origin.STAGED: _read_staged,
    Origin.FILE: _read_original,
}


def _keeping(plan: LoadPlan, resources: Resources) -> dict[str, Tap]:
    return {"Keep in RAM": resources.entry.store} if plan.keeps and resources.entry else {}


def _spans_of_original(plan: LoadPlan, file: WeightFile, stored: list[StoredTensor]) -> list[Span]:
    size = file.identity.size
    if plan.reads_whole_file:
        return plan_raw_spans(0, size)
    spans = plan_spans(stored, bridge_bytes=_BRIDGE_BYTES)
    if not (plan.hashes or plan.stages) or not spans or file.identity.shards:
        return spans
    # A hash also needs the header, and any small unwanted tensors at either end.
    first, last = spans[0].start, spans[-1].end
    head = plan_raw_spans(0, first) if first - file.header.data_start <= _BRIDGE_BYTES else []
    tail = plan_raw_spans(last, size) if size - last <= _BRIDGE_BYTES else []
    return head + spans + tail


def _end_of(spans: list[Span]) -> int:
    return spans[-1].end if spans else 0


@contextmanager
def _reading(source: FileSource) -> Iterator[FileSource]:
    with closing(source):
        try:
            yield source
        except ReadStoppedError:
            source.require_no_holes()  # The cache keeps what has arrived, and no later read sees it.
            raise


def _result_of_read(step: Step, stream: Stream, source: FileSource, taps: Iterable[Activity]) -> StepResult:
    reading, writing = stream.reading, [] if stream.transfer.is_empty else [stream.writing]
    speed = reading.bytes / reading.seconds if reading.seconds else 0
    storage = source.storage.as_measured(speed, gains_from_overlap=source.gains_from_overlap)
    return StepResult(step.origin, reading, [reading, *writing, *taps], storage, source.is_in_ram, source.is_direct)
