"""Reading a selection while the user types, since Forge loads nothing until Generate."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ...checkpoint.errors import CheckpointError
from ...timing.recorder import Recorder
from ...units import format_bytes, format_seconds
from ..forks.files import ModelFile, cold, share_budget
from ..service import Service
from ..webui.adapter import listed_name
from ..webui.hashes import Hashes

_POLL_SECONDS = 0.05


class _CancelledError(Exception):
    """Raised from a progress report, it stops the read."""


class Prefetch:
    """Reads into our cache, or into the system's where ours has no room. It never touches a model."""

    def __init__(
        self,
        info: Any,
        modules: Sequence[str],
        service: Service,
        hashes: Hashes,
        make_room: Callable[[list[ModelFile]], list[ModelFile]],
        may_start: threading.Event,
        after: "Prefetch | None",
    ) -> None:
        """`make_room` sets the budget, and returns those of the files that are worth reading."""
        self.filenames = [info.filename, *modules]
        self._info = info
        self._service = service
        self._hashes = hashes
        self._make_room = make_room
        self._may_start = may_start
        self._after = after
        self._recorder = Recorder(listed_name(info))
        self._seconds = 0.0
        self.is_cancelled = False
        self._thread = threading.Thread(target=self._run, name="warmload-prefetch", daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        self.is_cancelled = True

    def join(self) -> None:
        self._thread.join()

    def hand_over(self, recorder: Recorder) -> int:
        """Waits as part of a load, which shows the progress as its own. Returns the bytes read."""
        before = self._bytes_so_far()
        while self._thread.is_alive():
            self._thread.join(_POLL_SECONDS)
            if (progress := self._recorder.progress) is not None:
                recorder.show(progress)
        nbytes = self._recorder.bytes_read
        if nbytes > before:
            recorder.mark("Read weights from disk", nbytes - before)
        if before:
            recorder.note(
                f"Reading began on selection: {format_bytes(nbytes)} took {format_seconds(self._seconds)}, "
                f"and {min(1, before / max(1, nbytes)):.0%} was done before this load."
            )
        return nbytes

    def _bytes_so_far(self) -> int:
        progress = self._recorder.progress
        return self._recorder.bytes_read + (progress.done_bytes if progress else 0)

    def _run(self) -> None:
        if self._after is not None:  # A hard disk serves one stream.
            self._after.join()
            self._after = None
        while not self.is_cancelled and not self._may_start.wait(_POLL_SECONDS):
            pass
        self._recorder = recorder = Recorder(self._recorder.checkpoint)
        recorder.progress_listeners.append(lambda progress: self._stop_if_cancelled())
        self._service.log.reading_ahead = recorder
        try:
            with suppress(_CancelledError, CheckpointError, MemoryError), self._hashes.paused():
                self._read()  # The load that follows meets any error again, and reports it.
        finally:
            self._seconds, self._service.log.reading_ahead = recorder.elapsed, None

    def _read(self) -> None:
        self._stop_if_cancelled()
        files = [ModelFile(filename, self._recorder, self._service.cache, None) for filename in self.filenames]
        files[0].require_checkpoint()
        if not cold(files):
            return
        wanted = self._make_room(files)
        share_budget(files, self._service.cache.budget_bytes)
        for file in wanted:
            self._stop_if_cancelled()
            if file is files[0]:
                self._read_with_hash(file)
            else:
                _warm_up(file)

    def _read_with_hash(self, file: ModelFile) -> None:
        job = self._hashes.begin(self._info, file.identity)
        file.feed_hash(job)
        try:
            _warm_up(file)
        except BaseException:
            if job is not None:
                self._hashes.abandon(self._info.filename)
            raise
        self._hashes.no_more_bytes(self._info.filename)

    def _stop_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise _CancelledError


def _warm_up(file: ModelFile) -> None:
    if not file.is_warm and (file.load is None or not file.load.warm_up(file.names)):
        file.read_ahead()
