"""Reading files before they are loaded, and handing such a read over to the load that wants it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from ..common.console import logger
from ..common.errors import CheckpointError, ReadStoppedError, is_out_of_memory
from ..common.units import MIB, format_bytes, format_seconds
from ..system.memory import measure_memory
from ..timing.log import explain
from ..timing.recorder import Recorder
from ..timing.report import READ, READ_ORIGINAL, READ_STAGED
from .scheduler import DiskScheduler, Job, Priority

_PROGRESS_SECONDS = 0.05
_MEMORY_CHECK_SECONDS = 0.2
_LEAST_AVAILABLE_BYTES = 512 * MIB
_SECONDS_TO_STOP = 2  # A read that hangs on a lost mount must not hold up a load from another drive.
_REMEMBERED_JOBS = 8
_BEGAN = {  # Each completes "Reading began ...".
    Priority.FORESEEN: "while an earlier image was sampled",
    Priority.SELECTED: "on selection",
    Priority.PRELOAD: "on Preload",
    Priority.PIN: "because it is pinned",
}

Read = Callable[[Recorder], None]


class Failure(NamedTuple):
    """Why a prefetch has failed."""

    text: str
    is_lack_of_ram: bool


class PrefetchJob(Job):
    """A read of a checkpoint, and perhaps its modules. One that is set aside keeps what it has, and goes on later."""

    STOPS_TO_GIVE_WAY = True

    def __init__(self, owner: "Prefetcher", name: str, paths: Sequence[Path], priority: Priority, read: Read) -> None:
        super().__init__(owner.scheduler, priority, paths[0])
        self.is_queued = True
        self.name = name
        self.paths = list(paths)
        self.recorder = Recorder(name)
        self._owner = owner
        self._read = read
        self._memory_checked_at = 0.0

    def run(self) -> None:
        while not self.is_cancelled:
            try:
                self.wait_for_turn()
                self.recorder = Recorder(self.name, before_each_read=self._before_each_read)
                self._read(self.recorder)
            except ReadStoppedError:
                self.recorder = Recorder(self.name)
                self.end_turn(stays_queued=True)
            except Exception as error:
                self._owner.note_failure(self, error)
                return
            else:
                self._owner.note_success(self)
                return

    def bytes_so_far(self) -> int:
        progress = self.recorder.progress
        return self.recorder.bytes_read + (progress.done_bytes if progress else 0)

    def _before_each_read(self) -> None:
        with self.recorder.waiting.working():
            self.wait_for_turn()
        if monotonic() - self._memory_checked_at >= _MEMORY_CHECK_SECONDS:
            self._memory_checked_at = monotonic()
            if measure_memory().available < _LEAST_AVAILABLE_BYTES:
                raise MemoryError("reading ahead stopped before the system would swap")


class Prefetcher:
    """The prefetch jobs and their outcomes. None touches a model: the load meets any error again, and reports it."""

    def __init__(self, scheduler: DiskScheduler) -> None:
        self.scheduler = scheduler
        self.failures: dict[Path, Failure] = {}
        self._finished: dict[Path, PrefetchJob] = {}  # Guarded by the scheduler's lock.

    @property
    def running(self) -> PrefetchJob | None:
        return next((job for job in self.scheduler.jobs(PrefetchJob) if job.has_turn), None)

    def jobs(self) -> list[PrefetchJob]:
        """Those that read, then those that wait."""
        jobs = [job for job in self.scheduler.jobs(PrefetchJob) if not job.is_cancelled]
        return sorted(jobs, key=lambda job: not job.has_turn)

    def add(self, name: str, paths: Sequence[Path], priority: Priority, read: Read) -> None:
        """The checkpoint is the first of the paths."""
        with self.scheduler.changing():
            if not any((job.paths, job.priority) == (list(paths), priority) for job in self.jobs()):
                self.failures.pop(paths[0], None)
                self.scheduler.start(PrefetchJob(self, name, paths, priority, read))

    def cancel(self, is_unwanted: Callable[[PrefetchJob], bool] = lambda job: True) -> None:
        with self.scheduler.changing():
            self._finished = {path: job for path, job in self._finished.items() if not is_unwanted(job)}
            for job in self.jobs():
                if is_unwanted(job) and not job.is_awaited:
                    job.cancel()

    @contextmanager
    def handing_over(self, paths: Sequence[Path], recorder: Recorder) -> Iterator[None]:
        """Around a load, which first waits for a read of its own files, and sets any other aside."""
        with self.scheduler.foreground():
            awaited_bytes = self._take_over(paths, recorder)
            with self.scheduler.changing():
                job = self._finished.pop(paths[0], None)
                self.failures.pop(paths[0], None)
            if job is not None and (awaited_bytes or job.priority is Priority.SELECTED):
                recorder.evidence = replace(job.recorder.evidence)
            try:
                yield
            finally:
                _credit(job, awaited_bytes, recorder)

    def note_success(self, job: PrefetchJob) -> None:
        if job.recorder.bytes_read:
            with self.scheduler.changing():
                self._finished = dict([*self._finished.items(), (job.path, job)][-_REMEMBERED_JOBS:])

    def note_failure(self, job: PrefetchJob, error: Exception) -> None:
        self.failures[job.path] = Failure(explain(error), is_out_of_memory(error))
        if not isinstance(error, CheckpointError) and not is_out_of_memory(error):
            logger.warning("%s could not be read ahead. %s", job.name, explain(error))

    def _take_over(self, paths: Sequence[Path], recorder: Recorder) -> int:
        """Returns the bytes that the load waited for."""
        with self.scheduler.changing():
            jobs = self.scheduler.jobs(PrefetchJob)
            for job in jobs:
                is_ours = set(job.paths) <= set(paths)
                if is_ours and job.has_turn and not (job.is_cancelled or job.must_stop):
                    job.hurry()
                elif job.priority is Priority.SELECTED or (is_ours and job.priority is Priority.FORESEEN):
                    job.cancel()
                elif job.has_turn:
                    job.must_stop = True
        self.scheduler.wait_until(lambda: all(job.is_awaited or not job.has_turn for job in jobs), _SECONDS_TO_STOP)
        return sum(_wait_as_part_of_load(job, recorder) for job in jobs if job.is_awaited)


def _wait_as_part_of_load(job: PrefetchJob, recorder: Recorder) -> int:
    """The load shows the progress as its own. Returns the bytes that it waited for."""
    before = job.bytes_so_far()
    while not job.wait(_PROGRESS_SECONDS):
        if (progress := job.recorder.progress) is not None:
            recorder.show(progress)
    nbytes = max(0, job.recorder.bytes_read - before)
    if nbytes:
        recorder.mark(READ_STAGED if job.recorder.staged_bytes else READ_ORIGINAL, nbytes, kind=READ)
    return nbytes


def _credit(job: PrefetchJob | None, awaited_bytes: int, recorder: Recorder) -> None:
    """A read on selection is part of the switch. Any other that ended in time has made it a warm one."""
    nbytes = job.recorder.bytes_read if job else awaited_bytes
    is_part_of_load = bool(awaited_bytes) or (job is not None and job.priority is Priority.SELECTED)
    was_of_use = is_part_of_load or recorder.bytes_read < nbytes  # It may have been evicted since.
    if job is not None and was_of_use and nbytes > awaited_bytes:
        recorder.note(
            f"Reading began {_BEGAN[job.priority]}: {format_bytes(nbytes)} took "
            f"{format_seconds(job.recorder.evidence.read_seconds)}, and {1 - awaited_bytes / nbytes:.0%} was done "
            "before this load."
        )
    if is_part_of_load:
        recorder.bytes_read = max(recorder.bytes_read, nbytes)
        recorder.staged_bytes = max(recorder.staged_bytes, job.recorder.staged_bytes if job else 0)
        recorder.settle_source()
