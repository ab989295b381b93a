"""Reading a selection while the user types, since Forge loads nothing until Generate."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from modules import sd_models

from ...checkpoint.errors import CheckpointError
from ...timing.recorder import Recorder
from ...units import format_bytes, format_seconds
from ..forks import blueprint as blueprints
from ..forks.files import ModelFile, cold, share_budget
from ..forks.switch import Switch
from ..forks.uploads import weights_of
from ..service import Service
from ..webui.adapter import listed_name
from ..webui.hashes import Hashes

_POLL_SECONDS = 0.05


class _CancelledError(Exception):
    """Raised from a progress report, it stops the read."""


class _Job:
    def __init__(self, info: Any, modules: Sequence[str]) -> None:
        self.info = info
        self.filenames = [info.filename, *modules]
        self.recorder = Recorder(listed_name(info))
        self.seconds = 0.0
        self.is_cancelled = False
        self.is_awaited = False  # By a load, which keeps the selection that it began with.
        self.has_ended = threading.Event()

    def stop_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise _CancelledError

    def bytes_so_far(self) -> int:
        progress = self.recorder.progress
        return self.recorder.bytes_read + (progress.done_bytes if progress else 0)


class Prefetcher:
    """Reads into our cache, or into the system's where ours has no room. It never touches a model."""

    def __init__(self, service: Service, hashes: Hashes) -> None:
        self._service = service
        self._hashes = hashes
        self._lock = threading.Lock()
        self._job: _Job | None = None
        self._no_load_is_reading = threading.Event()
        self._no_load_is_reading.set()
        self._running_architecture: str | None = None

    def start(self, info: Any, modules: Sequence[str]) -> None:
        with self._lock:
            earlier, job = self._job, _Job(info, modules)
            if earlier is None or earlier.is_cancelled or earlier.filenames != job.filenames:
                self.cancel()
                threading.Thread(target=self._run, args=(job, earlier), name="warmload-prefetch", daemon=True).start()
                self._job = job

    def cancel(self) -> None:
        if (job := self._job) is not None and not job.is_awaited:
            job.is_cancelled = True

    @contextmanager
    def handing_over(self, switch: Switch, modules: Sequence[str]) -> Iterator[None]:
        """Around a load, which first waits for the read of its own files, and stops any other."""
        nbytes = 0
        with self._lock:
            self._no_load_is_reading.clear()
            if (job := self._job) is not None:
                job.is_cancelled |= job.filenames != [switch.info.filename, *modules]
                job.is_awaited = True
        try:
            if job is not None:
                nbytes = 0 if job.is_cancelled else _wait_as_part_of_load(job, switch.recorder)
                job.is_cancelled = True  # It must not stand in for a later selection of the same files.
                job.has_ended.wait()
            yield
            self._running_architecture = switch.contents.architecture
        finally:
            self._no_load_is_reading.set()
            switch.recorder.bytes_read = max(switch.recorder.bytes_read, nbytes)

    def _run(self, job: _Job, earlier: _Job | None) -> None:
        try:
            if earlier is not None:  # A hard disk serves one stream.
                earlier.has_ended.wait()
            while not (job.is_cancelled or job.is_awaited) and not self._no_load_is_reading.wait(_POLL_SECONDS):
                pass
            self._service.log.reading_ahead = job.recorder = Recorder(job.recorder.checkpoint)
            job.recorder.progress_listeners.append(lambda progress: job.stop_if_cancelled())
            with suppress(_CancelledError, CheckpointError, MemoryError), self._hashes.paused():
                self._read(job)  # The load that follows meets any error again, and reports it.
        finally:
            job.seconds, self._service.log.reading_ahead = job.recorder.elapsed, None
            job.has_ended.set()

    def _read(self, job: _Job) -> None:
        job.stop_if_cancelled()
        files = [ModelFile(filename, job.recorder, self._service.cache, None) for filename in job.filenames]
        if not cold(files):
            return
        for file in self._make_room(files):
            job.stop_if_cancelled()
            if file is files[0]:
                self._read_with_hash(job.info, file)
            else:
                _warm_up(file)

    def _make_room(self, files: list[ModelFile]) -> list[ModelFile]:
        """Returns the files that are worth reading."""
        model = sd_models.model_data.sd_model
        blueprint = blueprints.attached_to(model)
        architecture = files[0].require_checkpoint().architecture
        if isinstance(blueprint, str) or architecture != self._running_architecture:
            self._service.rebudget(weights_of(model), sum(file.nbytes for file in files))
            wanted = files
        else:
            self._service.rebudget(weights_of(model))
            wanted = [file for file in files if file.identity not in blueprint.sources.values()]
        share_budget(files, self._service.cache.budget_bytes)
        return wanted

    def _read_with_hash(self, info: Any, file: ModelFile) -> None:
        hash_job = self._hashes.begin(info, file.identity)
        file.feed_hash(hash_job)
        try:
            _warm_up(file)
        except BaseException:
            if hash_job is not None:
                self._hashes.abandon(info.filename)
            raise
        self._hashes.no_more_bytes(info.filename)


def _warm_up(file: ModelFile) -> None:
    if not file.is_warm and (file.load is None or not file.load.warm_up(file.names)):
        file.read_ahead()


def _wait_as_part_of_load(job: _Job, recorder: Recorder) -> int:
    """The load shows the progress as its own. Returns the bytes read."""
    before = job.bytes_so_far()
    while not job.has_ended.wait(_POLL_SECONDS):
        if (progress := job.recorder.progress) is not None:
            recorder.show(progress)
    nbytes = job.recorder.bytes_read
    if nbytes > before:
        recorder.mark("Read weights from disk", nbytes - before)
    if before:
        recorder.note(
            f"Reading began on selection: {format_bytes(nbytes)} took {format_seconds(job.seconds)}, "
            f"and {min(1, before / max(1, nbytes)):.0%} was done before this load."
        )
    return nbytes
