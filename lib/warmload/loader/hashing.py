"""A file's SHA-256, computed from the bytes that a load reads anyway."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from ..common.errors import CheckpointError, ReadStoppedError, explaining_os_errors
from ..common.units import MIB
from ..formats.holes import ZeroScanner
from ..formats.integrity import require_no_holes
from ..system.files import open_for_reading, read_at
from ..system.identity import FileIdentity
from ..system.raw import as_memoryview
from ..system.stalls import if_responsive, unless_stalled
from ..timing.activity import Activity
from ..transfer.spans import SPAN_BYTES, Span
from .fed_job import FedJob
from .scheduler import DiskScheduler, Priority

MAX_BACKLOG_BYTES = 96 * MIB
_SECONDS_TO_STOP = 2  # It may be waiting for a lost mount.


class HashJob(FedJob):
    """A file's SHA-256, computed beside a load without ever slowing it.

    SHA-256 needs every byte in order. Where the load skips a range or outruns the hash, the job
    stops taking bytes, and after `finish` reads the rest itself, in its turn.
    """

    def __init__(
        self,
        scheduler: DiskScheduler,
        file: FileIdentity,
        on_done: Callable[["HashJob"], None] = lambda job: None,
        start: int = 0,
    ) -> None:
        """The bytes before `start` are left out, as some web UIs leave out a LoRA's header."""
        super().__init__(scheduler, Priority.HASH, file.path)
        self.file = file
        self.hashing = Activity("SHA-256")
        self.digest: str | None = None  # It stays None if the file has changed, is broken or cannot be read.
        self.bytes_reread = 0
        self._on_done = on_done
        self._start = start
        self._digest = hashlib.sha256()
        self._backlog: dict[int, bytes] = {}
        self._backlog_bytes = 0
        self._position = 0
        self._accept_below = file.size
        scheduler.start(self)

    @property
    def sha256(self) -> str | None:
        """Of the whole file."""
        return None if self._start else self.digest

    def expect(self, spans: Sequence[Span]) -> None:
        """Told the load's plan, so that nothing beyond its first gap is held in vain."""
        position = 0
        for span in spans:
            if span.start != position:
                break
            position = span.end
        with self._backlog_changed:
            self._accept_below = position

    def offer(self, span: Span, raw: Tensor) -> None:
        with self._backlog_changed:
            if self._backlog_bytes + span.nbytes > MAX_BACKLOG_BYTES:
                self._accept_below = min(self._accept_below, span.start)
            if span.start >= self._accept_below or self._load_is_over:
                return
            self._backlog_bytes += span.nbytes
        data = as_memoryview(raw).tobytes()
        with self._backlog_changed:
            self._backlog[span.start] = data
            self._backlog_changed.notify()

    @property
    def was_given_everything(self) -> bool:
        with self._backlog_changed:
            return self._accept_below == self.file.size and self._position + self._backlog_bytes == self.file.size

    def cancel(self) -> None:
        super().cancel()
        self.wait(_SECONDS_TO_STOP)

    def run(self) -> None:
        try:
            while (data := self._next_offered()) is not None:
                with self.hashing.working(len(data)):
                    self._add(self._position - len(data), memoryview(data))
            self._backlog.clear()
            self._hash_the_rest()
            if not self.is_cancelled:
                self.file.require_unchanged()
                self.digest = self._digest.hexdigest()
        except (CheckpointError, MemoryError, ReadStoppedError):
            self.digest = None
        if not self.is_cancelled:
            self._on_done(self)

    def _add(self, position: int, data: memoryview) -> None:
        self._digest.update(data[max(0, self._start - position) :])

    def _next_offered(self) -> bytes | None:
        with self._backlog_changed:
            self._backlog_changed.wait_for(lambda: self._position in self._backlog or self._load_is_over)
            data = None if self.is_cancelled else self._backlog.pop(self._position, None)
            if data is not None:
                self._position += len(data)
                self._backlog_bytes -= len(data)
            return data

    def _hash_the_rest(self) -> None:
        if self._position == self.file.size:
            return
        self.wait_for_turn()
        buffer = memoryview(bytearray(SPAN_BYTES))
        path, zeros = self.file.path, ZeroScanner()
        with explaining_os_errors(path), ExitStack() as stack:
            stack.callback(self.end_turn)
            file = unless_stalled(path, lambda: open_for_reading(path))
            stack.callback(if_responsive, file.close)
            for position in range(self._position, self.file.size, len(buffer)):
                self.wait_for_turn()
                chunk = buffer[: self.file.size - position]
                unless_stalled(path, partial(read_at, file, path, position, chunk))
                zeros.scan(position, chunk)
                self._add(position, chunk)
                self.bytes_reread += len(chunk)
        require_no_holes(self.file, zeros)  # Of a file that the web UI maps by itself, we see no other bytes.
