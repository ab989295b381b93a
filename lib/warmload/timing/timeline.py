"""The record of one job: where the time went between Generate and the first step, and what it waited for later."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..common.units import format_seconds
from .report import COPY, HASH, READ, Phase
from .verdicts import Verdict

# The kinds of phase that a job has, beside those of a load.
QUEUE = "queue"
LOAD = "load"
MERGE = "merge"
MOVE = "move"
ENCODE = "encode"
UNATTRIBUTED = "unattributed"

CHECKPOINT = "checkpoint"  # The role of a model's own files.
WAITS_FOR_WEIGHTS = (LOAD, READ, COPY, HASH, MERGE, MOVE)

_REST = ("Not attributed", UNATTRIBUTED)
_NEGLIGIBLE_SECONDS = 0.005
_NOTABLE_SECONDS = 0.2


@dataclass(frozen=True)
class FileRead:
    """One file that a job has opened."""

    name: str
    role: str
    source: str  # "disk", "staged" or "ram".
    seconds: float  # That the job waited for it.
    bytes_read: int  # Also those that were read while the job did something else.
    storage: str = ""  # In words, if it is slower than an NVMe drive.
    read_seconds: float = 0.0  # For which that storage was busy.
    listed_as: str = ""  # An add-on's name in the list of its role.

    def joined(self, later: "FileRead") -> "FileRead":
        """A host may open a file twice, as for its hash and for its tensors."""
        main = max(self, later, key=lambda file: (file.read_seconds, file.bytes_read))
        return replace(main, seconds=self.seconds + later.seconds)


@dataclass(frozen=True)
class JobReport:
    """What one job waited for. It has the names of files, and nothing of a prompt."""

    started_at: float  # Unix time, at Generate.
    seconds: float  # Until sampling began.
    phases: tuple[Phase, ...]  # Their seconds add up to `seconds`.
    files: tuple[FileRead, ...] = ()
    later_waits: tuple[Phase, ...] = ()  # Since sampling began. Each has the `start` of its first occurrence.
    problems: tuple[str, ...] = ()
    has_sampled: bool = True
    verdicts: tuple[Verdict, ...] = ()

    def seconds_of(self, *kinds: str) -> float:
        return sum(phase.seconds for phase in (*self.phases, *self.later_waits) if phase.kind in kinds)

    @property
    def is_notable(self) -> bool:
        """Not for any file, since a web UI opens its upscaler again for each image."""
        has_read = any(file.storage or file.role == CHECKPOINT for file in self.files)
        return has_read or bool(self.problems) or self.seconds_of(*WAITS_FOR_WEIGHTS) >= _NOTABLE_SECONDS

    def summary(self) -> str:
        longest = max((*self.phases, *self.later_waits), key=lambda phase: phase.seconds)
        later = sum(phase.seconds for phase in self.later_waits)
        return (
            f"Sampling began after {format_seconds(self.seconds)}"
            + f", and later waited for {format_seconds(later)}" * (later >= _NOTABLE_SECONDS)
            + f" (longest step: {longest.name}, {format_seconds(longest.seconds)})."
        )


class Timeline:
    """A running job. Each moment belongs to the innermost open span, so the phases add up to the wall time."""

    def __init__(self) -> None:
        self.began_at = time.time()
        self.has_sampled = False
        self.problems: dict[str, None] = {}
        self._origin = self._claimed = time.perf_counter()
        self._queue_seconds = 0.0
        self._open = [_REST]
        self._phases: dict[str, Phase] = {}
        self._later: dict[str, Phase] = {}
        self._files: dict[tuple[str, str], FileRead] = {}

    def note_queue(self, queued_at: float) -> None:
        self._queue_seconds = max(0, self.began_at - queued_at)

    def note_file(self, file: FileRead) -> None:
        key = file.role, file.name
        self._files[key] = self._files[key].joined(file) if key in self._files else file

    @contextmanager
    def span(self, name: str, kind: str) -> Iterator[None]:
        self._claim()
        self._open.append((name, kind))
        try:
            yield
        finally:
            self._claim()
            self._open.remove((name, kind))

    def begin_sampling(self) -> None:
        self._claim()
        self.has_sampled = True

    def report(self) -> JobReport:
        self._claim()
        timed = [Phase("Wait in the queue", self._queue_seconds, kind=QUEUE), *self._phases.values()]
        total = sum(phase.seconds for phase in timed)
        phases: list[Phase] = []
        start = 0.0
        for phase in timed:
            if phase.kind != UNATTRIBUTED and phase.seconds >= _NEGLIGIBLE_SECONDS:
                phases.append(replace(phase, start=start))
                start += phase.seconds
        return JobReport(
            started_at=self.began_at - self._queue_seconds,
            seconds=total,
            phases=(*phases, Phase(_REST[0], total - start, start=start, kind=UNATTRIBUTED)),
            files=tuple(self._files.values()),
            later_waits=tuple(phase for phase in self._later.values() if phase.seconds >= _NEGLIGIBLE_SECONDS),
            problems=tuple(self.problems),
            has_sampled=self.has_sampled,
        )

    def _claim(self) -> None:
        (name, kind), now = self._open[-1], time.perf_counter()
        if not self.has_sampled or kind in WAITS_FOR_WEIGHTS:
            phases = self._later if self.has_sampled else self._phases
            earlier = phases.get(name)
            start = earlier.start if earlier else self._queue_seconds + self._claimed - self._origin
            phases[name] = Phase(name, now - self._claimed + (earlier.seconds if earlier else 0), 0, start, kind=kind)
        self._claimed = now
