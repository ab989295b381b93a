"""Running spans through threads, so that reading, casting and uploading overlap."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from ..system.stalls import StalledError
from ..timing.activity import Activity
from .buffers import Buffer, Ring
from .pacing import FEW, MANY
from .sources import RAM_DEPTH, FileSource, Source
from .spans import Span
from .threads import Task, ThreadPool
from .transfer import Transfer

Tap = Callable[[Span, Tensor], None]

_PROGRESS_SECONDS = 0.1


class Stream:
    """One pass of spans from a source into a transfer.

    Readers fetch spans in storage order, at most `source.depth` at a time.

    Where they wait for a drive, other threads deliver the spans, so that the drive never idles.
    Bytes from RAM are delivered by their reader, while they are still in its core's cache.
    `taps` also see each span's bytes, in any order, and must not keep them.
    """

    def __init__(
        self,
        source: Source,
        spans: Sequence[Span],
        transfer: Transfer,
        taps: Mapping[str, Tap] | None = None,
        max_readers: int = MANY,
    ) -> None:
        self.reading = Activity("Read")
        self.writing = Activity("Copy into the model")
        self.taps = {Activity(name): tap for name, tap in (taps or {}).items()}
        self.transfer = transfer
        self._source = source
        self._spans = spans
        self._max_readers = max_readers
        self._ring = Ring(transfer.new_buffer)
        self._pool = ThreadPool()
        self._lock = threading.Lock()
        self._next_index = 0
        self._readers = 0
        self._before_each_read: Callable[[], None] = lambda: None

    def run(
        self,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
        before_each_read: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns or raises only when no thread and no upload is left running."""
        self._before_each_read = before_each_read
        total = sum(span.nbytes for span in self._spans)
        try:
            self._pool.run(self._add_readers, lambda: on_progress(self.reading.bytes, total), _PROGRESS_SECONDS)
        finally:
            self.transfer.finish()
        on_progress(total, total)

    @property
    def _depth(self) -> int:
        return min(self._source.depth, self._max_readers)

    def _add_readers(self) -> None:
        with self._lock:
            while self._readers < min(self._depth, len(self._spans) - self._next_index):
                self._readers += 1
                self._submit(self._read)

    def _submit(self, task: Task) -> None:
        self._pool.submit(task, threads=self._readers + RAM_DEPTH)  # Readers alone would starve deliveries.

    def _read(self) -> None:
        while (span := self._next_span()) is not None:
            self._before_each_read()
            if not self._scatter(span):
                self._fetch(span)
            self._add_readers()

    def _next_span(self) -> Span | None:
        """None dismisses the reader: the work is done, or the depth has dropped."""
        with self._lock:
            if self._pool.failed or self._next_index == len(self._spans) or self._readers > self._depth:
                self._readers -= 1
                return None
            span, *following = self._spans[self._next_index : self._next_index + 2]
            self._next_index += 1
            is_fast = isinstance(self._source, FileSource) and self._source.is_fast
            if is_fast and following and following[0].start == span.end:  # Each request has a fixed cost.
                self._next_index += 1
                return span.joined(following[0])
            return span

    def _fetch(self, span: Span) -> None:
        depth, is_in_ram = self._depth, self._source.is_in_ram
        is_free_at_once = is_in_ram and self.transfer.gpu is None  # Otherwise some await delivery or the bus.
        buffer = self._ring.take(size=depth + (1 if is_free_at_once else FEW))
        try:
            buffer.wait_until_free()
            with self.reading.working(span.nbytes):
                raw = self._source.fetch(span, buffer.memory)
            if not is_in_ram:
                self._submit(partial(self._deliver, span, raw, buffer))
                return
        except StalledError:
            self.transfer.disown_buffers()
            self._ring.write_off()
            raise
        except BaseException:
            self._ring.give_back(buffer)
            raise
        self._deliver(span, raw, buffer)

    def _deliver(self, span: Span, raw: Tensor, buffer: Buffer) -> None:
        try:
            with self.writing.working(span.nbytes):
                self.transfer.write(span, raw, buffer)
            for activity, tap in self.taps.items():
                with activity.working(span.nbytes):
                    tap(span, raw)
        finally:
            self._ring.give_back(buffer)

    def _scatter(self, span: Span) -> bool:
        """Reads straight into tensors in RAM, where nothing else needs the bytes and no cast is due."""
        source = self._source
        if self.taps or not isinstance(source, FileSource) or not source.is_in_ram or source.may_stall:
            return False
        addresses = self.transfer.in_ram.addresses(span)
        if addresses:
            with self.reading.working(span.nbytes):
                source.scatter(span, addresses)
        return bool(addresses)
