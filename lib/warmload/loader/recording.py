"""Putting what a run did into the load's record: its phases, and the measurements that the verdicts go by."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats.header import Header
from ..timing.recorder import Recorder
from ..timing.report import COPY, READ, READ_ORIGINAL, READ_STAGED, Evidence
from ..transfer.transfer import Destinations, Portion
from .plan import LoadPlan, Origin
from .run import StepResult

_PHASES = {
    Origin.RAM: ("Copy weights from RAM", COPY),
    Origin.UNPACKED: ("Copy weights into the model", COPY),
    Origin.STAGED: (READ_STAGED, READ),
    Origin.FILE: (READ_ORIGINAL, READ),
}


def record_step(recorder: Recorder, plan: LoadPlan, result: StepResult) -> None:
    name, kind = _phase_of(plan, result.origin)
    recorder.mark(name, result.reading.bytes, result.overlapping, kind=kind)
    if kind == READ:
        recorder.bytes_read += result.reading.bytes
        _add_read(recorder.evidence, result)
    if result.origin is Origin.STAGED:
        recorder.staged_bytes += result.reading.bytes


def record_failure(recorder: Recorder, plan: LoadPlan, origin: Origin) -> None:
    """How far the step from that origin got."""
    name, kind = _phase_of(plan, origin)
    nbytes = recorder.progress.done_bytes if recorder.progress else 0
    recorder.mark(name, nbytes, kind=kind)
    if origin is Origin.FILE:
        recorder.bytes_read += nbytes


def _phase_of(plan: LoadPlan, origin: Origin) -> tuple[str, str]:
    return _PHASES[origin] if origin is plan.origin else ("Copy the part that is in RAM", COPY)


def surplus_bytes(header: Header, destinations: Destinations) -> int:
    """What a file in half precision would not have had."""
    return sum(
        header.tensors[name].nbytes // 2
        for name, destination in destinations.items()
        if header.tensors[name].dtype == torch.float32 and _is_half_or_less(destination)
    )


def _add_read(evidence: Evidence, result: StepResult) -> None:
    reading, storage = result.reading, result.storage
    if storage is not None and reading.seconds > evidence.read_seconds:  # Of several files, the slowest counts.
        evidence.storage, evidence.storage_kind = storage.words, storage.kind
    elif evidence.read_bytes and result.was_in_page_cache:  # A second pass.
        return
    evidence.read_bytes += reading.bytes
    evidence.read_seconds += reading.seconds


def _is_half_or_less(destination: Tensor | Sequence[Portion]) -> bool:
    if isinstance(destination, Tensor):
        return destination.dtype.itemsize <= 2
    return all(_is_half_or_less(portion.tensor) for portion in destination)
