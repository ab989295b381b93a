"""Collecting a load's phases and progress while it runs."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from torch import Tensor

from ..common.units import format_bytes, format_seconds, format_speed
from ..formats.dtypes import describe_precision
from ..system.identity import FileIdentity
from .activity import Activity
from .report import OWN, Evidence, LoadReport, Phase

_NEGLIGIBLE_SECONDS = 0.001


@dataclass(frozen=True)
class Progress:
    """How far the running phase has come."""

    done_bytes: int
    total_bytes: int
    seconds: float

    def __str__(self) -> str:
        text = f"{format_bytes(self.done_bytes)} of {format_bytes(self.total_bytes)}"
        if not self.done_bytes:
            return text
        left = self.seconds * (self.total_bytes - self.done_bytes) / self.done_bytes
        return f"{text} at {format_speed(self.done_bytes, self.seconds)}, {format_seconds(left)} left"


class Recorder:
    """The record of a running load. Each `mark` claims the time since the last, so phases add up to the wall time."""

    def __init__(self, checkpoint: str, before_each_read: Callable[[], None] = lambda: None) -> None:
        """A read in the background waits in `before_each_read`, or is stopped by what that raises."""
        self.checkpoint = checkpoint
        self.checkpoint_file: FileIdentity | None = None  # The first that it has opened.
        self.before_each_read = before_each_read
        self.reading: Callable[[], AbstractContextManager[object]] = nullcontext  # Around a load's use of a drive.
        self.waiting = Activity("Wait")
        self.evidence = Evidence()
        self.source = "disk"
        self.reuses_model = False  # None of the host's steps then builds or discards one.
        self.reads_fast_storage = False  # Known for a read ahead.
        self.bytes_read = 0
        self.staged_bytes = 0  # Those of them that came from staged copies.
        self.bytes_loaded = 0
        self.precision = ""
        self.device = ""
        self.missing: tuple[str, ...] = ()
        self.notes: list[str] = []
        self.progress: Progress | None = None
        self.progress_listeners: list[Callable[[Progress], None]] = []
        self._phases: list[Phase] = []
        self.started_at = time.time()
        self._origin = time.perf_counter()
        self._claimed = 0.0
        self._waited_earlier = 0.0

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._origin

    def settle_source(self) -> None:
        """After a load of several files, or one that was read beforehand: where most of its bytes came from."""
        self.source = "ram" if not self.bytes_read else "staged" if self.staged_bytes * 2 > self.bytes_read else "disk"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_rebuild(self, reason: str) -> None:
        self.evidence.rebuilt_because = reason
        self.note(f"The model was built anew, because {reason}.")

    def describe(self, loaded: Collection[Tensor]) -> None:
        sizes = [(tensor.dtype, tensor.numel() * tensor.dtype.itemsize) for tensor in loaded]
        self.device = " + ".join(sorted(map(str, {tensor.device for tensor in loaded})))
        self.precision = describe_precision(sizes)
        self.bytes_loaded = sum(nbytes for _, nbytes in sizes)

    def advance(self, done_bytes: int, total_bytes: int) -> None:
        waited = self.waiting.seconds - self._waited_earlier
        self.show(Progress(done_bytes, total_bytes, self.elapsed - self._claimed - waited))

    def show(self, progress: Progress) -> None:
        self.progress = progress
        for listener in self.progress_listeners:
            listener(progress)

    def mark(self, name: str, nbytes: int = 0, overlapping: Iterable[Activity] = (), *, kind: str = OWN) -> None:
        """Ends a phase. An instant one is left to the next, to keep the list short."""
        now = self.elapsed
        if nbytes or not self._phases or now - self._claimed >= _NEGLIGIBLE_SECONDS:
            parts = tuple(self._part(activity, kind) for activity in overlapping if activity.bytes)
            self._claim(name, now, nbytes, parts, kind)

    def finish(self, error: str | None = None) -> LoadReport:
        self.mark("Stop after the error" if error else "Finish")
        return LoadReport(
            checkpoint=self.checkpoint,
            source=self.source,
            seconds=self._claimed,
            bytes_read=self.bytes_read,
            phases=tuple(self._phases),
            error=error,
            bytes_loaded=self.bytes_loaded,
            precision=self.precision,
            device=self.device,
            started_at=self.started_at,
            missing=self.missing,
            notes=tuple(self.notes),
            evidence=replace(self.evidence),
        )

    def _part(self, activity: Activity, kind: str) -> Phase:
        start = max(self._claimed, activity.began - self._origin)
        return Phase(activity.name, activity.seconds, activity.bytes, start, kind=kind)

    def _claim(self, name: str, now: float, nbytes: int, parts: tuple[Phase, ...], kind: str) -> None:
        if self._phases and self._phases[-1].name == name and not nbytes:
            self._phases[-1] = replace(self._phases[-1], seconds=now - self._phases[-1].start)
        else:
            self._phases.append(Phase(name, now - self._claimed, nbytes, self._claimed, parts, kind))
        self._claimed, self._waited_earlier = now, self.waiting.seconds
        self.progress = None
