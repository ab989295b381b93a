"""Running spans through threads, so that reading, casting and uploading overlap."""

import threading
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from ..timing.activity import Activity
from .buffers import Buffer
from .plan import Span
from .sources import FileSource, Source
from .transfer import Transfer

Tap = Callable[[Span, Tensor], None]

_PROGRESS_SECONDS = 0.1


class Stream:
    """Each worker owns one buffer of the ring: it fetches a span, then delivers it.

    Fetches start in storage order, at most `source.depth` at a time. There is one more worker
    than that, so the source stays busy during a delivery. `taps` also see each span's bytes,
    in any order, and must not keep them.
    """

    def __init__(
        self, source: Source, spans: Sequence[Span], transfer: Transfer, taps: Mapping[str, Tap] | None = None
    ) -> None:
        self.reading = Activity("Read")
        self.writing = Activity("Copy into the model")
        self.taps = {Activity(name): tap for name, tap in (taps or {}).items()}
        self._source = source
        self._spans = spans
        self.transfer = transfer
        self._turn = threading.Condition()
        self._next_index = 0
        self._fetching = 0
        self._workers: list[threading.Thread] = []
        self._working = 0
        # Thread.join cannot serve: interrupted by Ctrl+C, it takes a running thread for finished.
        self._all_done = threading.Event()
        self._all_done.set()
        self._failure: BaseException | None = None

    def run(self, on_progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Returns or raises only when no thread and no upload is left running."""
        total = sum(span.nbytes for span in self._spans)
        try:
            with self._turn:
                self._hire()
            while not self._all_done.wait(_PROGRESS_SECONDS):
                on_progress(self.reading.bytes, total)
        except BaseException as error:
            self._fail(error)
            self._all_done.wait()
        finally:
            for worker in self._workers:
                worker.join()
            self.transfer.finish()
        failure, self._failure = self._failure, None
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # A cycle through the traceback would keep the model's tensors alive.
        on_progress(total, total)

    def _hire(self) -> None:
        while len(self._workers) < min(self._source.depth + 1, len(self._spans)) and self._failure is None:
            worker = threading.Thread(target=self._work, name="warmload-stream", daemon=True)
            worker.start()
            self._workers.append(worker)
            self._working += 1
            self._all_done.clear()

    def _work(self) -> None:
        try:
            buffer = self.transfer.new_buffer()
            while self._move_next_span(buffer):
                pass
        except BaseException as error:
            self._fail(error)
        with self._turn:
            self._working -= threading.current_thread() in self._workers  # Not if its start was interrupted.
            if not self._working:
                self._all_done.set()

    def _move_next_span(self, buffer: Buffer) -> bool:
        buffer.wait_until_free()
        span = self._take_turn()
        if span is None:
            return False
        if self._scatter(span):
            self._end_turn()
            return True
        with self.reading.working(span.nbytes):
            raw = self._source.fetch(span, buffer.memory)
        self._end_turn()
        with self.writing.working(span.nbytes):
            self.transfer.write(span, raw, buffer)
        for activity, tap in self.taps.items():
            with activity.working(span.nbytes):
                tap(span, raw)
        return True

    def _scatter(self, span: Span) -> bool:
        """Reads straight into tensors in RAM, where nothing else needs the bytes and no cast is due."""
        source = self._source
        if self.taps or not isinstance(source, FileSource) or not source.small_reads_are_cheap:
            return False
        places = self.transfer.places_in_ram(span)
        if places:
            with self.reading.working(span.nbytes):
                source.scatter(span, places)
        return bool(places)

    def _take_turn(self) -> Span | None:
        with self._turn:
            while self._failure is None and self._next_index < len(self._spans):
                if self._fetching < self._source.depth:
                    self._fetching += 1
                    self._next_index += 1
                    return self._spans[self._next_index - 1]
                self._turn.wait()
            return None

    def _end_turn(self) -> None:
        with self._turn:
            self._fetching -= 1
            self._turn.notify_all()
            self._hire()

    def _fail(self, error: BaseException) -> None:
        with self._turn:
            if self._failure is None:
                self._failure = error
            self._turn.notify_all()
