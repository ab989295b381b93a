"""Writing one copy beside the load that reads its bytes, without ever holding that load up."""

import io
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from torch import Tensor

from ..common.errors import ReadStoppedError
from ..formats.header import StoredTensor
from ..store.staged.draft import Draft, Parcel
from ..store.staged.folder import BeingWrittenError, StagingFolder
from ..system.identity import FileIdentity
from ..timing.activity import Activity
from ..transfer.buffers import borrow_buffer, return_buffer
from ..transfer.sources import FileSource, Source
from ..transfer.spans import Span, plan_spans
from ..transfer.threads import cast_on_this_thread_only
from .hashing import HashJob

_BACKLOG_PARCELS = 32
_PARCELS_TO_JUDGE_BY = 12
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Surroundings:
    folder: StagingFolder
    is_worthwhile: Callable[[FileIdentity, Activity], bool]
    must_wait: Callable[[], bool]
    one_reader: threading.Lock
    on_end: Callable[["StageJob", Exception | None], None]


class StageJob:
    """What the load does not read, or reads faster than it can be written, is fetched afterwards."""

    def __init__(
        self,
        file: FileIdentity,
        draft: Draft,
        hash_job: HashJob | None,
        around: Surroundings,
        replaced: list["StageJob"],
    ) -> None:
        """Without the load's own `hash_job`, it brings one. The `replaced` jobs may still hold the copy's lock."""
        self.file = file
        self.is_writing = False
        self.is_written = False
        self.load_is_over = False
        self._draft = draft
        self._around = around
        self._replaced = replaced
        self._hash_may_read = threading.Event()
        self._hash_job = hash_job
        self._own_hash_job = self._new_hash_job() if hash_job is None and not file.shards else None
        self._reading = Activity("Read")
        self._tensors: Source | None = None
        self._backlog: deque[Parcel] = deque()
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        # No daemon, so that a script which loads a model and ends still leaves the copy.
        self._thread = threading.Thread(target=self._run, name="warmload-staging", daemon=False)

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def start(self, reading: Activity, spans: Sequence[Span] = (), tensors: Source | None = None) -> None:
        """`reading` times the source. `tensors` are those that another reader has left in RAM."""
        self._reading, self._tensors = reading, tensors
        if self._own_hash_job is not None:
            self._own_hash_job.expect(spans)
        self._thread.start()

    def offer(self, span: Span, raw: Tensor) -> None:
        if self._stopped.is_set():
            return
        try:
            if self._own_hash_job is not None:
                self._own_hash_job.offer(span, raw)
            if span.pieces and len(self._backlog) < _BACKLOG_PARCELS:
                parcel = self._draft.pack(span, raw)
                with self._changed:
                    self._backlog.append(parcel)
                    self._changed.notify()
        except MemoryError:  # The load needs the RAM more.
            self.cancel()

    def finish(self) -> None:
        """No more bytes will be offered."""
        with self._changed:
            self.load_is_over = True
            self._changed.notify()
        if self._thread.ident is None:  # The load failed before its first read.
            self._around.on_end(self, None)

    def cancel(self) -> None:
        self._stopped.set()
        self.finish()

    def wait(self, timeout: float | None = None) -> bool:
        if self._thread.is_alive():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        cast_on_this_thread_only()
        failure = None
        try:
            while self._replaced:
                (job := self._replaced.pop()).cancel()
                job.wait()
            with self._changed:
                self._changed.wait_for(lambda: self.load_is_over or len(self._backlog) >= _PARCELS_TO_JUDGE_BY)
            if not self._stopped.is_set() and self._around.is_worthwhile(self.file, self._reading):
                self._write()
        except (ReadStoppedError, BeingWrittenError):
            pass
        except Exception as error:
            failure = error
        self._stopped.set()
        if self._own_hash_job is not None:
            self._own_hash_job.cancel()
        self._backlog.clear()
        self._draft.free_buffers()
        self._tensors, self.is_writing = None, False
        self._around.on_end(self, failure)

    def _write(self) -> None:
        with self._around.folder.writing(self.file.path, self._draft.measure()) as copy:
            self.is_writing = True
            while (parcel := self._next_parcel()) is not None:
                self._draft.write(copy, parcel)
            self._draft.free_buffers()
            unfinished = self._draft.start_over_on_the_unfinished()
            if self._tensors is not None:
                self._fetch(copy, unfinished, self._tensors, self._require_running)
                self._tensors = None
            elif unfinished:
                with self._alone(), closing(FileSource(self.file, 0, allow_direct=False)) as source:
                    self._fetch(copy, unfinished, source, self._wait_for_turn)
                source.require_no_holes()
            sha256 = "" if self.file.shards else self._sha256()
            self.file.require_unchanged()
            self._require_running()
            self._draft.seal(copy, sha256)
        self.is_written = True

    def _next_parcel(self) -> Parcel | None:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self.load_is_over)
            self._require_running()
            return self._backlog.popleft() if self._backlog else None

    def _fetch(self, copy: io.FileIO, tensors: list[StoredTensor], source: Source, before: Callable[[], None]) -> None:
        buffer = borrow_buffer()
        for span in plan_spans(tensors):
            before()
            self._draft.write(copy, self._draft.pack(span, source.fetch(span, buffer)))
        return_buffer(buffer)  # Not after an error, when a stalled read may still write into it.

    def _sha256(self) -> str:
        if self._hash_job is not None and (sha256 := self._result_of(self._hash_job)):
            return sha256
        job = self._own_hash_job = self._own_hash_job or self._new_hash_job()  # The load may have abandoned its own.
        job.finish()
        with self._alone():
            self._hash_may_read.set()
            if sha256 := self._result_of(job):
                return sha256
        raise ReadStoppedError  # The file has changed or gone, and the next load will say so.

    def _new_hash_job(self) -> HashJob:
        return HashJob(self.file, self._hash_may_read, must_wait=self._around.must_wait)

    def _result_of(self, job: HashJob) -> str | None:
        while not job.wait(_POLL_SECONDS):
            self._require_running()
        return job.sha256

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """A hard disk serves one stream best."""
        while not self._around.one_reader.acquire(timeout=_POLL_SECONDS):
            self._require_running()
        try:
            yield
        finally:
            self._around.one_reader.release()

    def _wait_for_turn(self) -> None:
        while self._around.must_wait() and not self._stopped.wait(_POLL_SECONDS):
            pass
        self._require_running()

    def _require_running(self) -> None:
        if self._stopped.is_set():
            raise ReadStoppedError
