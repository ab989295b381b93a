"""Reading checkpoints in the background: one at a time, and only while nothing else needs the disk."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from ..common.console import logger
from ..common.errors import CheckpointError, ReadStoppedError, is_out_of_memory
from ..common.units import MIB, format_bytes, format_seconds
from ..system.memory import measure_memory
from ..timing.log import explain
from ..timing.recorder import Recorder
from ..timing.report import READ, READ_ORIGINAL, READ_STAGED

_POLL_SECONDS = 0.05
_MEMORY_CHECK_SECONDS = 0.2
_LEAST_AVAILABLE_BYTES = 512 * MIB
_SECONDS_TO_STOP = 2  # A read that hangs on a lost mount must not hold up a load from another drive.
_REMEMBERED_JOBS = 8


class Purpose(Enum):
    """The most urgent first. Each value completes "Reading began ..."."""

    FORESEEN = "while an earlier image was sampled"
    SELECTED = "on selection"
    PRELOAD = "on Preload"
    PIN = "because it is pinned"

    @property
    def rank(self) -> int:
        return list(Purpose).index(self)


class Failure(NamedTuple):
    text: str
    is_lack_of_ram: bool


class Job:
    def __init__(self, name: str, paths: Sequence[Path], purpose: Purpose, read: Callable[[Recorder], None]) -> None:
        self.name = name
        self.paths = list(paths)
        self.purpose = purpose
        self.read = read
        self.recorder = Recorder(name)
        self.is_cancelled = False
        self.is_set_aside = False  # It goes back into the queue, and what it has read is kept.
        self.is_awaited = False  # By a load, which keeps the selection that it began with.
        self.has_ended = threading.Event()

    def bytes_so_far(self) -> int:
        progress = self.recorder.progress
        return self.recorder.bytes_read + (progress.done_bytes if progress else 0)


class Prefetcher:
    """It never touches a model. The load that follows meets any error again, and reports it."""

    def __init__(self) -> None:
        self.host_may_read: Callable[[], bool] = lambda: False
        self.running: Job | None = None
        self.failures: dict[Path, Failure] = {}
        self._lock = threading.Lock()
        self._queue: list[Job] = []
        self._finished: dict[Path, Job] = {}
        self._has_worker = False
        self._holds = 0
        self._memory_checked_at = 0.0

    @property
    def must_wait(self) -> bool:
        return bool(self._holds) or self.host_may_read()

    def jobs(self) -> list[Job]:
        """The running one, then those that wait."""
        with self._lock:
            return self._jobs()

    def add(self, job: Job) -> None:
        with self._lock:
            if any((other.paths, other.purpose) == (job.paths, job.purpose) for other in self._jobs()):
                return
            self.failures.pop(job.paths[0], None)
            self._queue.append(job)
            if not self._has_worker:
                threading.Thread(target=self._work, name="warmload-prefetch", daemon=True).start()
                self._has_worker = True

    def cancel(self, unwanted: Callable[[Job], bool] = lambda job: True) -> None:
        with self._lock:
            self._queue = [job for job in self._queue if not unwanted(job)]
            self._finished = {path: job for path, job in self._finished.items() if not unwanted(job)}
            if self.running is not None and not self.running.is_awaited and unwanted(self.running):
                self.running.is_cancelled = True

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._holds += 1
        try:
            yield
        finally:
            with self._lock:
                self._holds -= 1

    @contextmanager
    def handing_over(self, paths: Sequence[Path], recorder: Recorder) -> Iterator[None]:
        """Around a load, which first waits for a read of its own files, and sets any other aside."""
        with self.held():
            awaited_bytes = self._take_over(paths, recorder)
            with self._lock:
                job = self._finished.pop(paths[0], None)
                self.failures.pop(paths[0], None)
            if job is not None and (awaited_bytes or job.purpose is Purpose.SELECTED):
                recorder.evidence = replace(job.recorder.evidence)
            try:
                yield
            finally:
                _credit(job, awaited_bytes, recorder)

    def _jobs(self) -> list[Job]:
        return [job for job in (self.running, *self._queue) if job is not None and not job.is_cancelled]

    def _take_over(self, paths: Sequence[Path], recorder: Recorder) -> int:
        """Returns the bytes that the load waited for."""
        with self._lock:
            self._queue = [job for job in self._queue if not _is_outdated_by(paths, job)]
            if (running := self.running) is not None:
                running.is_awaited = not (running.is_cancelled or running.is_set_aside) and _reads(running, paths)
                running.is_set_aside = not running.is_awaited
                running.is_cancelled |= running.is_set_aside and _is_outdated_by(paths, running)
        if running is not None and running.is_awaited:
            return _wait_as_part_of_load(running, recorder)
        if running is not None:
            running.has_ended.wait(_SECONDS_TO_STOP)
        return 0

    def _work(self) -> None:
        while (job := self._next_job()) is not None:
            is_unfinished = False
            try:
                job.read(job.recorder)
            except ReadStoppedError:
                is_unfinished = True
            except Exception as error:
                self.failures[job.paths[0]] = Failure(explain(error), is_out_of_memory(error))
                if not isinstance(error, CheckpointError) and not is_out_of_memory(error):
                    logger.warning("%s could not be read ahead. %s", job.name, explain(error))
            with self._lock:
                self.running = None
                if is_unfinished and not job.is_cancelled:
                    self._queue.insert(0, Job(job.name, job.paths, job.purpose, job.read))
                elif not is_unfinished and job.recorder.bytes_read and job.paths[0] not in self.failures:
                    self._finished = dict([*self._finished.items(), (job.paths[0], job)][-_REMEMBERED_JOBS:])
            job.has_ended.set()

    def _next_job(self) -> Job | None:
        while True:
            with self._lock:
                if not self._queue:
                    self._has_worker = False
                    return None
                if not self.must_wait:
                    job = min(self._queue, key=lambda job: job.purpose.rank)
                    self._queue.remove(job)
                    job.recorder = Recorder(job.name, before_each_read=self._wait_for_turn)
                    self.running = job
                    return job
            time.sleep(_POLL_SECONDS)

    def _wait_for_turn(self) -> None:
        job = self.running
        assert job is not None
        while not job.is_awaited:
            if job.is_cancelled or job.is_set_aside:
                raise ReadStoppedError
            if not self.must_wait:
                if self._is_outranked(job):
                    raise ReadStoppedError
                break
            with job.recorder.waiting.working():
                time.sleep(_POLL_SECONDS)
        if time.monotonic() - self._memory_checked_at >= _MEMORY_CHECK_SECONDS:
            self._memory_checked_at = time.monotonic()
            if measure_memory().available < _LEAST_AVAILABLE_BYTES:
                raise MemoryError("reading ahead stopped before the system would swap")

    def _is_outranked(self, job: Job) -> bool:
        with self._lock:
            job.is_set_aside |= not job.is_awaited and any(
                other.purpose.rank < job.purpose.rank and other.paths[0] != job.paths[0] for other in self._queue
            )
            return job.is_set_aside


def _reads(job: Job, paths: Collection[Path]) -> bool:
    return set(job.paths) <= set(paths)


def _is_outdated_by(paths: Sequence[Path], job: Job) -> bool:
    return job.purpose is Purpose.SELECTED or (job.purpose is Purpose.FORESEEN and _reads(job, paths))


def _wait_as_part_of_load(job: Job, recorder: Recorder) -> int:
    """The load shows the progress as its own. Returns the bytes that it waited for."""
    before = job.bytes_so_far()
    while not job.has_ended.wait(_POLL_SECONDS):
        if (progress := job.recorder.progress) is not None:
            recorder.show(progress)
    nbytes = max(0, job.recorder.bytes_read - before)
    if nbytes:
        recorder.mark(READ_STAGED if job.recorder.staged_bytes else READ_ORIGINAL, nbytes, kind=READ)
    return nbytes


def _credit(job: Job | None, awaited_bytes: int, recorder: Recorder) -> None:
    """A read on selection is part of the switch. Any other that ended in time has made it a warm one."""
    nbytes = job.recorder.bytes_read if job else awaited_bytes
    is_part_of_load = bool(awaited_bytes) or (job is not None and job.purpose is Purpose.SELECTED)
    was_of_use = is_part_of_load or recorder.bytes_read < nbytes  # It may have been evicted since.
    if job is not None and was_of_use and nbytes > awaited_bytes:
        recorder.note(
            f"Reading began {job.purpose.value}: {format_bytes(nbytes)} took "
            f"{format_seconds(job.recorder.evidence.read_seconds)}, and {1 - awaited_bytes / nbytes:.0%} was done "
            "before this load."
        )
    if is_part_of_load:
        recorder.bytes_read = max(recorder.bytes_read, nbytes)
        recorder.staged_bytes = max(recorder.staged_bytes, job.recorder.staged_bytes if job else 0)
        recorder.settle_source()
