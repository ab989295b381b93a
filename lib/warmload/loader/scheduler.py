"""Who may read from a drive: a load or the web UI first, and otherwise one job of that drive's queue."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum, auto
from pathlib import Path
from typing import ClassVar, TypeVar

from ..common.errors import ReadStoppedError
from ..system.stalls import if_responsive

_HOST_POLL_SECONDS = 0.05  # A web UI does not tell when a job has failed.
_UNKNOWN_DRIVE = -1

SomeJob = TypeVar("SomeJob", bound="Job")


class Priority(IntEnum):
    """Why a job reads, the most urgent first."""

    ADD_ON_NOW = auto()  # The running job needs it before its first step.
    ADD_ON_LATER = auto()
    FORESEEN = auto()  # The running job will ask for the file.
    SELECTED = auto()
    PRELOAD = auto()
    PIN = auto()
    HASH = auto()
    GUESS = auto()  # The likeliest next model.
    REFILL = auto()  # A file that a load from fast storage has not kept.
    STAGE = auto()
    CONVERT = auto()

    @property
    def is_for_add_on(self) -> bool:
        return self in (Priority.ADD_ON_NOW, Priority.ADD_ON_LATER)

    @property
    def is_unasked(self) -> bool:
        """Nobody will miss such a read, so it must cost nothing and fail quietly."""
        return self in (Priority.GUESS, Priority.REFILL)


class Job(ABC):
    """Work on a thread of its own, which waits for its turn before each read.

    It joins its drive's queue at its first `wait_for_turn`. It keeps the turn between reads, and while it is paused for
    a load, until it is outranked or calls `end_turn`. The scheduler's lock guards its flags.
    """

    STOPS_TO_GIVE_WAY: ClassVar[bool] = False  # To free what it holds. Any other job pauses.
    DELAYS_EXIT: ClassVar[bool] = False

    def __init__(self, scheduler: "DiskScheduler", priority: Priority, path: Path) -> None:
        self.scheduler = scheduler
        self.priority = priority
        self.path = path
        self.drive: int | None = None  # Until it is known, the job stands in every queue.
        self.is_queued = False
        self.has_turn = False
        self.must_stop = False  # It is to end its turn, and then queue again.
        self.is_awaited = False  # A user waits for it, so it reads whatever else goes on.
        self.reads_beside_host = False  # Its drive is too fast for the web UI's own reads to suffer.
        self.is_cancelled = False
        self.has_ended = False

    @abstractmethod
    def run(self) -> None: ...

    def wait_for_turn(self) -> None:
        """Raises ReadStoppedError if the job is cancelled, or must stop."""
        self.scheduler.wait_for_turn(self)

    def end_turn(self, *, stays_queued: bool = False) -> None:
        with self.scheduler.changing():
            self.has_turn = self.must_stop = False
            self.is_queued = stays_queued

    def hurry(self) -> None:
        with self.scheduler.changing():
            self.is_awaited = True

    def cancel(self) -> None:
        with self.scheduler.changing():
            self.is_cancelled = True

    def wait(self, timeout: float | None = None) -> bool:
        """True once the job has ended."""
        return self.scheduler.wait_until(lambda: self.has_ended, timeout)


class DiskScheduler:
    """Gives each drive to one job at a time: a hard disk serves one stream, and a lost mount holds up no other."""

    def __init__(self) -> None:
        self.host_may_read: Callable[[], bool] = lambda: False
        self._changed = threading.Condition()
        self._jobs: list[Job] = []  # Oldest first.
        self._foreground = 0
        self._reading = 0

    @property
    def is_busy(self) -> bool:
        """Whether every job must wait."""
        return bool(self._foreground) or self.host_may_read()

    def jobs(self, kind: type[SomeJob]) -> list[SomeJob]:
        with self._changed:
            return [job for job in self._jobs if isinstance(job, kind)]

    def start(self, job: Job) -> None:
        thread = threading.Thread(target=self._run, args=(job,), name="warmload-job", daemon=not job.DELAYS_EXIT)
        with self.changing():
            self._jobs.append(job)
            try:
                thread.start()
            except BaseException:  # After Ctrl+C the thread may run all the same, and must not wait for its load.
                job.cancel()
                self._jobs.remove(job)
                raise

    def renew(self, job: Job) -> None:
        """Makes a job the newest, which among hashes is the first."""
        with self.changing():
            self._jobs.sort(key=lambda other: other is job)

    @contextmanager
    def foreground(self) -> Iterator[None]:
        """Around a load or a disk test. Jobs on other drives wait too, since they would take its CPU."""
        with self.changing():
            self._foreground += 1
        try:
            yield
        finally:
            with self.changing():
                self._foreground -= 1

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around the reads of a load, or of an add-on that the web UI waits for. They hold back every job."""
        with self.changing():
            self._reading += 1
        try:
            yield
        finally:
            with self.changing():
                self._reading -= 1

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the lock, and then wakes whoever waits."""
        with self._changed:
            yield
            self._changed.notify_all()

    def wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, timeout)

    def wait_for_turn(self, job: Job) -> None:
        with self._changed:
            if not job.is_queued:
                job.is_queued = True
                self._changed.notify_all()
            while not self._take_turn(job, host_may_read := self.host_may_read()):
                self._changed.wait(_HOST_POLL_SECONDS if host_may_read else None)

    def _take_turn(self, job: Job, host_may_read: bool) -> bool:
        """Grants the turn, or takes it away. True if the job may read now."""
        if job.is_cancelled or job.must_stop:
            raise ReadStoppedError
        if job.is_awaited:
            return True
        queued = (other for other in self._jobs if other.has_turn or (other.is_queued and not other.is_cancelled))
        rivals = [other for other in queued if other.drive in (job.drive, None)]
        if job.has_turn and any(self._outranks(other, job) for other in rivals):
            if job.STOPS_TO_GIVE_WAY:
                job.must_stop = True
                raise ReadStoppedError
            job.has_turn = False
            self._changed.notify_all()
        if self._must_wait(job, rivals, host_may_read):
            return False
        if not any(other.has_turn for other in rivals):
            able = (other for other in rivals if other.is_awaited or not self._must_wait(other, rivals, host_may_read))
            job.has_turn = job is min(able, key=self._place_in_queue)
        return job.has_turn

    def _must_wait(self, job: Job, rivals: list[Job], host_may_read: bool) -> bool:
        if job.priority is Priority.ADD_ON_NOW:  # It reads while the web UI builds and encodes, after the checkpoint.
            is_selected = not job.has_turn and any(other.priority is Priority.SELECTED for other in rivals)
            return bool(self._reading) or is_selected or any(other.is_awaited for other in rivals)
        return bool(self._foreground or self._reading) or (host_may_read and not job.reads_beside_host)

    def _outranks(self, other: Job, job: Job) -> bool:
        if (other.priority, job.priority) == (Priority.ADD_ON_NOW, Priority.SELECTED):
            return False
        would_take_over = job.STOPS_TO_GIVE_WAY and other.path == job.path  # It would only go on with the same read.
        is_rival = other.drive == job.drive and not (other.is_cancelled or would_take_over)
        return is_rival and self._place_in_queue(other) < self._place_in_queue(job)

    def _place_in_queue(self, job: Job) -> tuple[int, ...]:
        age = self._jobs.index(job)
        return not job.is_awaited, job.priority, -age if job.priority is Priority.HASH else age  # The newest is in use.

    def _run(self, job: Job) -> None:
        try:
            drive = _drive_of(job.path)
            with self.changing():
                job.drive = drive
            job.run()
        finally:
            with self.changing():
                self._jobs = [other for other in self._jobs if other is not job]
                job.has_turn, job.has_ended = False, True


def _drive_of(path: Path) -> int:
    with suppress(OSError):
        if (status := if_responsive(lambda: os.stat(path))) is not None:
            return status.st_dev
    return _UNKNOWN_DRIVE
