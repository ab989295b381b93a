"""Finding a checkpoint's copy, and deciding to make one."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..common.errors import CheckpointError
from ..common.typed import existing_or_parsed
from ..common.units import format_bytes
from ..formats.header import read_header
from ..formats.weight_file import WeightFile
from ..store.layout import Dtypes, as_stored
from ..store.staged.copy import FORMAT_VERSION, Copy, Original, read_copy, version_of
from ..store.staged.draft import Draft
from ..store.staged.folder import Kept, NotStagedError, StagingFolder
from ..store.staged.migration import migrated
from ..system.identity import FileIdentity, PathLike
from ..system.links import usual_path
from ..system.stalls import if_responsive, is_drive_error
from ..timing.activity import Activity
from .hashing import HashJob
from .scheduler import DiskScheduler
from .stage_job import StageJob

_SECONDS_TO_STOP = 5


class Staging:
    """The staged copies in one folder, to pass to `load_file` or `load_into`. Threads and processes may share it.

    Trouble with the folder never fails a load. `problem` then says what it was.
    """

    def __init__(
        self, folder: PathLike, limit_bytes: int, *, scheduler: DiskScheduler | None = None, host_name: str = ""
    ) -> None:
        if limit_bytes < 0:
            raise ValueError(f"The staging limit cannot be negative, but is {limit_bytes} bytes.")
        self.folder = StagingFolder(existing_or_parsed(folder).absolute(), int(limit_bytes), host_name)
        self.scheduler = scheduler or DiskScheduler()
        self.problem: str | None = None
        self.held_bytes = 0  # These two are as of the last `refresh`.
        self.versions: dict[Path, tuple[int, int]] = {}  # Of each source that has a copy.
        self._trimmed_to: int | None = None
        self._sources: dict[Kept, Original | None] | None = None

    @property
    def being_written(self) -> list[Path]:
        return [job.file.path for job in self._jobs() if job.is_writing]

    def describe(self) -> str:
        count = len(self.versions)
        held = f"{format_bytes(self.held_bytes)} of {format_bytes(self.folder.limit_bytes)}"
        return f"{count} staged cop{'y' if count == 1 else 'ies'}, {held}"

    def wait(self, timeout: float | None = None) -> bool:
        """For the copies that are being written. False if one is still unfinished after `timeout` seconds each."""
        return all(job.wait(timeout) for job in self._jobs())

    def cancel(self) -> None:
        for job in self._jobs():
            job.cancel()

    def refresh(self) -> None:
        """Applies a changed limit and looks at the folder. It reads only copies that are new or were used."""
        if self._trimmed_to != self.folder.limit_bytes and os.path.isdir(self.folder.path):
            self._trimmed_to = self.folder.limit_bytes
            with suppress(OSError, NotImplementedError):  # A folder that we may only read is still of use.
                self.folder.trim()
        self._look()

    def _look(self) -> dict[Kept, Original | None]:
        try:
            copies = self.folder.copies()
        except OSError:
            copies = []
        known = self._sources or {}
        self._sources = sources = {copy: known[copy] if copy in known else _source_of(copy) for copy in copies}
        self.versions = {
            usual_path(source.path): (source.size, source.modified_ns)
            for copy, source in sources.items()
            if source is not None and copy.path == self.folder.path_for(source.path)
        }
        self.held_bytes = sum(copy.size for copy in copies)
        return sources

    def find(self, source: FileIdentity) -> Copy | None:
        """Also one that was made under another path to the file. A stale or damaged copy is removed."""
        if (copy := self._find_for(source)) is not None:
            return copy
        originals = self._sources if self._sources is not None else if_responsive(self._look) or {}
        for original in filter(None, originals.values()):
            if original.path != source.path and (original.size, original.modified_ns) == source.version:
                with suppress(CheckpointError):
                    other = if_responsive(partial(FileIdentity.of, original.path))
                    if other is not None and other.is_link_to(source):
                        return self._find_for(other)
        return None

    def _find_for(self, source: FileIdentity) -> Copy | None:
        path = self.folder.path_for(source.path)
        try:
            file = FileIdentity.of(path)
            version = version_of(path)
            if path.is_symlink() or (version > FORMAT_VERSION if version else _is_safetensors(file)):
                return None
        except (CheckpointError, OSError):
            return None
        try:
            copy = read_copy(path)
        except CheckpointError as error:
            if not is_drive_error(error):
                self.discard(file, source)
            return None
        if copy.stands_for(source):
            return copy
        try:
            if (current := migrated(copy, source)) is not None:
                return current
        except CheckpointError:  # Nothing is known against the copy, and the load will say what is wrong.
            return None
        _remove(file)
        return None

    def sha256_of(self, source: FileIdentity) -> str | None:
        copy = self.find(source)
        return copy.sha256 if copy else None

    def note_use(self, copy: Copy) -> None:
        with suppress(OSError):
            os.utime(copy.file.path)

    def discard(self, file: FileIdentity, source: FileIdentity) -> str:
        """Returns a note for the load."""
        if not os.path.exists(file.path):
            return f"The staged copy of {source.path.name} has gone, so the original was used."
        _remove(file)
        self.problem = f"The staged copy of {source.path.name} was damaged or unreadable, so the original was used."
        return self.problem

    def begin(
        self, file: WeightFile, dtypes: Dtypes, hash_job: HashJob | None, reading: Activity | None
    ) -> StageJob | None:
        """A job for the load to feed, unless one is under way."""
        draft = Draft(file.identity, file.header, dtypes)
        with self.scheduler.changing():
            if any(job.file == file.identity and not job.is_cancelled for job in self._jobs()):
                return None
            job = StageJob(self.scheduler, self.folder, draft, hash_job, reading, self._on_end)
            self.scheduler.start(job)
            return job

    def stage_now(self, file: WeightFile) -> None:
        """In the background, without waiting for a load."""
        if (job := self.begin(file, as_stored(file.header, file.used_names), None, None)) is not None:
            job.finish()

    def remove_all(self) -> bool:
        """False if copies may be left: in use, another user's, or on a drive that is away."""
        self.cancel()
        self.wait(_SECONDS_TO_STOP)
        if not if_responsive(lambda: os.path.isdir(self.folder.path)):
            return False
        with suppress(OSError, NotImplementedError):
            self.folder.empty()
        return not self._look()

    def _jobs(self) -> list[StageJob]:
        return [job for job in self.scheduler.jobs(StageJob) if job.folder is self.folder]

    def _on_end(self, job: StageJob, failure: Exception | None) -> None:
        if isinstance(failure, OSError):
            cause = f"the staging folder cannot be written ({failure.strerror or type(failure).__name__})"
            self.problem = f"{job.file.path.name} was not staged: {cause}."
        elif failure is not None:
            cause = str(failure) if isinstance(failure, NotStagedError | CheckpointError) else repr(failure)
            self.problem = f"{job.file.path.name} was not staged: {cause.rstrip('.')}."
        elif job.is_written:
            self.problem = None
            self.refresh()


def _source_of(copy: Kept) -> Original | None:
    with suppress(CheckpointError):
        return read_copy(copy.path).source if copy.version <= FORMAT_VERSION else None
    return None


def _is_safetensors(file: FileIdentity) -> bool:
    """A sound file without our mark is not ours. A damaged one, under a name made from the source's path, is."""
    try:
        return not any(key.startswith("warmload.") for key in read_header(file).metadata)
    except CheckpointError:
        return False


def _remove(file: FileIdentity) -> None:
    """Unless another process has put a wider copy there. Each use changes the date, so that tells nothing."""
    with suppress(OSError):
        if file.path.stat().st_size == file.size:
            file.path.unlink()
