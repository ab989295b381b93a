"""Writing one copy beside the load that reads its bytes, without ever holding that load up."""

import io
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import Path

from torch import Tensor

from ..common.errors import ReadStoppedError
from ..formats.header import StoredTensor
from ..store.staged.draft import Draft, Parcel
from ..store.staged.folder import BeingWrittenError, StagingFolder
from ..system import drives
from ..system.volumes import nearest_existing
from ..timing.activity import Activity
from ..transfer.buffers import borrow_buffer, return_buffer
from ..transfer.sources import FileSource, TensorSource
from ..transfer.spans import Span, plan_spans
from ..transfer.threads import cast_on_this_thread_only
from .fed_job import FedJob
from .hashing import HashJob
from .scheduler import DiskScheduler, Priority

SLOW_SPEED = 600e6  # Anything up to a SATA SSD.

_BACKLOG_PARCELS = 32
_PARCELS_TO_JUDGE_BY = 12


class StageJob(FedJob):
    """Writes one staged copy. What the load skips, or reads faster than it is written, is fetched afterwards."""

    DELAYS_EXIT = True  # A script that loads a model and ends still leaves the copy.

    def __init__(
        self,
        scheduler: DiskScheduler,
        folder: StagingFolder,
        draft: Draft,
        hash_job: HashJob | None,
        reading: Activity | None,
        on_end: Callable[["StageJob", Exception | None], None],
    ) -> None:
        """Without the load's own `hash_job`, it brings one.

        `reading` has timed the original, if it is in RAM. Without it, the original is known to be slow.
        """
        super().__init__(scheduler, Priority.STAGE, draft.source.path)
        self.file = draft.source
        self.folder = folder
        self.is_writing = False
        self.is_written = False
        self._draft = draft
        self._reading = reading
        self._on_end = on_end
        self._hash_job = hash_job
        self._own_hash_job = HashJob(scheduler, self.file) if hash_job is None and not self.file.shards else None
        self._tensors: TensorSource | None = None
        self._backlog: deque[Parcel] = deque()

    def expect(self, spans: Sequence[Span], reading: Activity) -> None:
        """Told which spans the load will offer, and what times their reads."""
        self._reading = reading
        if self._own_hash_job is not None:
            self._own_hash_job.expect(spans)

    def take_tensors(self, tensors: TensorSource) -> None:
        """In place of spans, those that another reader has left in RAM."""
        self._tensors = tensors

    def offer(self, span: Span, raw: Tensor) -> None:
        if self.is_cancelled:
            return
        try:
            if self._own_hash_job is not None:
                self._own_hash_job.offer(span, raw)
            if span.pieces and len(self._backlog) < _BACKLOG_PARCELS:
                parcel = self._draft.pack(span, raw)
                with self._backlog_changed:
                    self._backlog.append(parcel)
                    self._backlog_changed.notify()
        except MemoryError:  # The load needs the RAM more.
            self.cancel()

    def run(self) -> None:
        cast_on_this_thread_only()
        failure = None
        try:
            self._replace_earlier_jobs()
            with self._backlog_changed:
                self._backlog_changed.wait_for(lambda: self._load_is_over or len(self._backlog) >= _PARCELS_TO_JUDGE_BY)
            if not self.is_cancelled and self._is_worthwhile():
                self._write()
        except (ReadStoppedError, BeingWrittenError):
            pass
        except Exception as error:
            failure = error
        self.cancel()  # The load may still be offering spans.
        if self._own_hash_job is not None:
            self._own_hash_job.cancel()
        self._backlog.clear()
        self._draft.free_buffers()
        self._tensors, self.is_writing = None, False
        self._on_end(self, failure)

    def _replace_earlier_jobs(self) -> None:
        """One for an older version of the file may still hold the copy's lock."""
        for job in takewhile(lambda job: job is not self, self.scheduler.jobs(StageJob)):
            if job.path == self.path and job.folder is self.folder:
                job.cancel()
                job.wait()

    def _is_worthwhile(self) -> bool:
        """A slow drive's file may be in the page cache just now, so its kind counts as well as its speed."""
        path = self.file.files[0].path
        storage = drives.storage_of(path)
        is_slow = storage.kind == drives.HARD_DISK or not storage.sends_events
        if not is_slow and self._reading and self._reading.bytes >= self._reading.seconds * SLOW_SPEED:
            return False
        return not on_one_drive(path, self.folder.path)

    def _write(self) -> None:
        with self.folder.writing(self.file.path, self._draft.measure()) as copy:
            self.is_writing = True
            while (parcel := self._next_parcel()) is not None:
                self._draft.write(copy, parcel)
            self._draft.free_buffers()
            unfinished = self._draft.start_over_on_the_unfinished()
            if self._tensors is not None:
                self._fetch(copy, unfinished, self._tensors, self._require_running)
                self._tensors = None
            elif unfinished:
                with closing(FileSource(self.file, 0, allow_direct=False)) as source:
                    self._fetch(copy, unfinished, source, self.wait_for_turn)
                source.require_no_holes()
                self.end_turn()
            sha256 = "" if self.file.shards else self._sha256()
            self.file.require_unchanged()
            self._require_running()
            self._draft.seal(copy, sha256)
        self.is_written = True

    def _next_parcel(self) -> Parcel | None:
        with self._backlog_changed:
            self._backlog_changed.wait_for(lambda: self._backlog or self._load_is_over)
            self._require_running()
            return self._backlog.popleft() if self._backlog else None

    def _fetch(
        self,
        copy: io.FileIO,
        tensors: list[StoredTensor],
        source: FileSource | TensorSource,
        before: Callable[[], None],
    ) -> None:
        buffer = borrow_buffer()
        for span in plan_spans(tensors):
            before()
            raw = source.fetch(span, buffer)
            # A staging folder that hangs must not hold the original's drive.
            self.end_turn(stays_queued=self.is_queued)
            self._draft.write(copy, self._draft.pack(span, raw))
        return_buffer(buffer)  # Not after an error, when a stalled read may still write into it.

    def _sha256(self) -> str:
        if self._hash_job is not None and (sha256 := self._result_of(self._hash_job)):
            return sha256
        self._own_hash_job = self._own_hash_job or HashJob(self.scheduler, self.file)  # The load's was abandoned.
        self._own_hash_job.finish()
        if sha256 := self._result_of(self._own_hash_job):
            return sha256
        raise ReadStoppedError  # The file has changed or gone, and the next load will say so.

    def _result_of(self, job: HashJob) -> str | None:
        self.scheduler.wait_until(lambda: job.has_ended or self.is_cancelled)
        self._require_running()
        return job.sha256

    def _require_running(self) -> None:
        if self.is_cancelled:
            raise ReadStoppedError


def on_one_drive(source: Path, folder: Path) -> bool:
    """A copy would then gain little, and writing it would halve a hard disk's pace."""
    return source.stat().st_dev == nearest_existing(folder).stat().st_dev
