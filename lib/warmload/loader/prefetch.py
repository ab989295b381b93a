"""Reading files before they are loaded, and handing such a read over to the load that wants it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..common.console import logger
from ..common.errors import CheckpointError, ReadStoppedError, is_out_of_memory
from ..common.units import format_bytes, format_seconds
from ..store.ram import RamStore
from ..system.priority import lower_thread_priority
from ..timing.log import explain
from ..timing.recorder import Recorder
from ..timing.report import READ, READ_ORIGINAL, READ_STAGED, Evidence
from .scheduler import DiskScheduler, Job, Priority

_PROGRESS_SECONDS = 0.05
_SECONDS_TO_STOP = 2  # A read that hangs on a lost mount must not hold up a load from another drive.
_SECONDS_TO_STOP_UNASKED = 0.1
_HEAD_START = 0.1  # Of a file.
_REMEMBERED_JOBS = 24
_OUTDATED_BY_ANY_LOAD = (Priority.SELECTED, Priority.GUESS)
_OUTDATED_BY_OWN_LOAD = (Priority.FORESEEN, Priority.REFILL)
_BEGAN = {  # Each completes "Reading began ...".
    Priority.ADD_ON_NOW: "when the job arrived",
    Priority.ADD_ON_LATER: "while the job sampled",
    Priority.FORESEEN: "while an earlier image was sampled",
    Priority.SELECTED: "on selection",
    Priority.PRELOAD: "on Preload",
    Priority.PIN: "because it is pinned",
    Priority.GUESS: "because it was likely to be next",
    Priority.REFILL: "after its last load",
}

Read = Callable[[Recorder], None]


class Failure(NamedTuple):
    """Why a prefetch has failed."""

    text: str
    is_lack_of_ram: bool


class PrefetchJob(Job):
    """A read of one file of the model `name`. One that is set aside keeps what it has, and goes on later."""

    STOPS_TO_GIVE_WAY = True

    def __init__(self, owner: "Prefetcher", name: str, path: Path, priority: Priority, read: Read) -> None:
        super().__init__(owner.scheduler, priority, path)
        self.is_queued = True
        self.name = name
        self.recorder = Recorder(name)
        self._owner = owner
        self._read = read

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

    @property
    def is_worth_joining(self) -> bool:
        """A load that reads for itself writes its model meanwhile. An unasked read also has too low a priority."""
        if not self.has_turn or self.is_cancelled or self.must_stop or self.priority.is_unasked:
            return False
        progress = self.recorder.progress
        return bool(
            self.recorder.bytes_read or (progress and progress.done_bytes >= _HEAD_START * progress.total_bytes)
        )

    def bytes_so_far(self) -> int:
        progress = self.recorder.progress
        return self.recorder.bytes_read + (progress.done_bytes if progress else 0)

    def _before_each_read(self) -> None:
        with self.recorder.waiting.working():
            self.wait_for_turn()
        if self.is_awaited and self.recorder.reads_fast_storage:  # The load is quicker straight into its model.
            self.cancel()
            raise ReadStoppedError
        if self.priority.is_unasked:
            lower_thread_priority()


class Prefetcher:
    """The prefetch jobs and their outcomes. None touches a model: the load meets any error again, and reports it."""

    def __init__(self, scheduler: DiskScheduler, store: RamStore) -> None:
        self.scheduler = scheduler
        self._store = store
        self.failures: dict[Path, Failure] = {}
        self._finished: dict[Path, PrefetchJob] = {}  # Guarded by the scheduler's lock.

    @property
    def running(self) -> PrefetchJob | None:
        return next((job for job in self.scheduler.jobs(PrefetchJob) if job.has_turn), None)

    def jobs(self) -> list[PrefetchJob]:
        """Those that read, then those that wait."""
        jobs = [job for job in self.scheduler.jobs(PrefetchJob) if not job.is_cancelled]
        return sorted(jobs, key=lambda job: not job.has_turn)

    def add(self, name: str, path: Path, priority: Priority, read: Read) -> None:
        with self.scheduler.changing():
            if not any((job.name, job.path, job.priority) == (name, path, priority) for job in self.jobs()):
                self.failures.pop(path, None)
                self.scheduler.start(PrefetchJob(self, name, path, priority, read))

    def cancel(self, is_unwanted: Callable[[PrefetchJob], bool] = lambda job: True) -> None:
        with self.scheduler.changing():
            self._finished = {path: job for path, job in self._finished.items() if not is_unwanted(job)}
            for job in self.jobs():
                if is_unwanted(job) and not job.is_awaited:
                    job.cancel()

    @contextmanager
    def handing_over(self, paths: Collection[Path], recorder: Recorder) -> Iterator[None]:
        """Around a load, which first waits for a running read of one of its files, and sets any other aside."""
        with self.scheduler.foreground():
            awaited = self._take_over(paths, recorder)
            with self.scheduler.changing():
                jobs = [job for path in paths if (job := self._finished.pop(path, None))]
                for path in paths:
                    self.failures.pop(path, None)
            own = [job for job in jobs if awaited.get(job.path) or job.priority is Priority.SELECTED]
            if own:
                recorder.evidence = _joined([job.recorder.evidence for job in own])
            cached = {file.path for file, _ in self._store.contents()}
            try:
                yield
            finally:
                _note_head_start(jobs if own or recorder.bytes_read < _bytes_read(jobs) else [], awaited, recorder)
                if own or any(awaited.values()):
                    _count_as_read(own, awaited, cached, recorder)

    def join(self, path: Path, recorder: Recorder) -> Recorder | None:
        """Waits for a running read of an add-on. Returns the record of any that was made for the running job."""
        with self.scheduler.changing():
            jobs = [job for job in self.scheduler.jobs(PrefetchJob) if job.path == path]
            for job in jobs:
                if job.has_turn and not (job.is_cancelled or job.must_stop or job.priority.is_unasked):
                    job.hurry()
                elif job.priority is not Priority.PIN:
                    job.cancel()
        self.scheduler.wait_until(lambda: all(job.is_awaited or not job.has_turn for job in jobs), _SECONDS_TO_STOP)
        awaited = [job for job in jobs if job.is_awaited]
        for job in awaited:
            _wait_as_part_of_load(job, recorder)
        with self.scheduler.changing():
            self.failures.pop(path, None)
            done = self._finished.pop(path, None)
        return done.recorder if done and (done in awaited or done.priority.is_for_add_on) else None

    def note_success(self, job: PrefetchJob) -> None:
        if job.recorder.bytes_read:
            with self.scheduler.changing():
                self._finished = dict([*self._finished.items(), (job.path, job)][-_REMEMBERED_JOBS:])

    def note_failure(self, job: PrefetchJob, error: Exception) -> None:
        if job.priority.is_unasked:
            return
        self.failures[job.path] = Failure(explain(error), is_out_of_memory(error))
        if not isinstance(error, CheckpointError) and not is_out_of_memory(error):
            logger.warning("%s could not be read ahead. %s", job.name, explain(error))

    def _take_over(self, paths: Collection[Path], recorder: Recorder) -> dict[Path, int]:
        """Returns the bytes of each file that the load waited for. It reads those that are still queued by itself."""
        with self.scheduler.changing():
            jobs = [job for job in self.scheduler.jobs(PrefetchJob) if job.path in paths or not job.is_cancelled]
            jobs = [job for job in jobs if job.priority is not Priority.ADD_ON_NOW]  # It pauses while the load reads.
            for job in jobs:
                is_ours = job.path in paths
                if is_ours and job.is_worth_joining:
                    job.hurry()
                elif job.priority in _OUTDATED_BY_ANY_LOAD or (is_ours and job.priority in _OUTDATED_BY_OWN_LOAD):
                    job.cancel()
                elif job.has_turn:
                    job.must_stop = True
        matters = any(job.has_turn and (job.path in paths or not job.priority.is_unasked) for job in jobs)
        seconds = _SECONDS_TO_STOP if matters else _SECONDS_TO_STOP_UNASKED
        self.scheduler.wait_until(lambda: all(job.is_awaited or not job.has_turn for job in jobs), seconds)
        return {job.path: _wait_as_part_of_load(job, recorder) for job in jobs if job.is_awaited}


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


def _bytes_read(jobs: list[PrefetchJob]) -> int:
    return sum(job.recorder.bytes_read for job in jobs)


def _joined(evidence: list[Evidence]) -> Evidence:
    """The drive is that of the largest read."""
    return replace(
        max(evidence, key=lambda each: each.read_bytes),
        read_bytes=sum(each.read_bytes for each in evidence),
        read_seconds=sum(each.read_seconds for each in evidence),
        lacking_bytes=sum(each.lacking_bytes for each in evidence),
    )


def _note_head_start(jobs: list[PrefetchJob], awaited: dict[Path, int], recorder: Recorder) -> None:
    """For the jobs that were of use. What they read may have been evicted since."""
    nbytes, awaited_bytes = _bytes_read(jobs), sum(awaited.get(job.path, 0) for job in jobs)
    if nbytes > awaited_bytes:
        seconds = sum(job.recorder.evidence.read_seconds for job in jobs)
        recorder.note(
            f"Reading began {_BEGAN[jobs[0].priority]}: {format_bytes(nbytes)} took {format_seconds(seconds)}, and "
            f"{1 - awaited_bytes / nbytes:.0%} was done before this load."
        )


def _count_as_read(jobs: list[PrefetchJob], awaited: dict[Path, int], cached: set[Path], recorder: Recorder) -> None:
    """A read on selection, or one that was awaited, is part of the switch. Any other has made it a warm one."""
    kept = [job for job in jobs if job.path in cached]  # The load has read the others again, and counted them.
    others = [job for job in jobs if job not in kept]
    awaited_others = sum(awaited.values()) - sum(awaited.get(job.path, 0) for job in kept)
    recorder.bytes_read = _bytes_read(kept) + max(recorder.bytes_read, _bytes_read(others), awaited_others)
    recorder.staged_bytes = max(recorder.staged_bytes, sum(job.recorder.staged_bytes for job in others))
    recorder.staged_bytes += sum(job.recorder.staged_bytes for job in kept)
    recorder.settle_source()
