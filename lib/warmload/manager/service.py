"""What a host loads with: the RAM cache, the staged copies, the disk scheduler and the log."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

from ..formats.weight_file import WeightFile, format_for
from ..loader.keeping import Afterwards
from ..loader.load import Load
from ..loader.prefetch import Prefetcher
from ..loader.scheduler import DiskScheduler
from ..loader.staging import Staging
from ..loader.unpacked import Unpacker
from ..store.layout import Dtypes
from ..store.locking import Locking
from ..store.ram import RamStore
from ..system.identity import FileIdentity
from ..timing.job_log import JobLog
from ..timing.log import LoadLog
from ..timing.recorder import Progress, Recorder
from ..timing.timeline import CHECKPOINT, LOAD, FileRead


class Service:
    """The long-lived parts of the loader, one set for each host."""

    def __init__(self) -> None:
        self.store = RamStore()
        self.locking = Locking(self.store)
        self.afterwards = Afterwards(self.locking)
        self.log = LoadLog()
        self.jobs = JobLog()
        self.scheduler = DiskScheduler()
        self.prefetcher = Prefetcher(self.scheduler, self.store)
        self.staging: Staging | None = None
        self.usual_dtypes: Dtypes = {}  # Of the last model, in a host whose precision does not follow the file's.
        self.held_files: frozenset[FileIdentity] = frozenset()  # Modules that the next switch keeps, and need not read.
        self.loaded: dict[Path, FileIdentity] = {}  # Each checkpoint as it was when last loaded, the latest last.
        self.on_load: Callable[[str, Sequence[Path]], None] = lambda name, paths: None  # Without paths at its end.

    @property
    def reads_ahead(self) -> bool:
        """Whether it makes reads that the user did not ask for."""
        return self.store.is_enabled and self.afterwards.may_read

    def is_loading(self) -> bool:
        return self.log.running is not None

    def open(
        self, file: FileIdentity, recorder: Recorder, unpacker: Unpacker | None = None, known: WeightFile | None = None
    ) -> Load:
        recorder.checkpoint_file = recorder.checkpoint_file or file
        return Load(file, recorder, self.store, unpacker, self.staging, format_for(file.path), self.afterwards, known)

    def note_files(self, name: str, paths: Sequence[Path]) -> None:
        """Those of the load under way. A module that the running model holds will not be read, and gets no shelter."""
        self.store.loading = frozenset(paths) - {file.path for file in self.held_files}
        self.on_load(name, paths)

    def note_loaded(self, file: FileIdentity) -> None:
        self.loaded = {path: other for path, other in self.loaded.items() if path != file.path} | {file.path: file}

    def stage_in(self, folder: Path | None, limit_bytes: int = 0, host_name: str = "") -> None:
        """None ends staging. The copies stay where they are."""
        if self.staging is not None and self.staging.folder.path == folder:
            self.staging.folder.limit_bytes = limit_bytes
            return
        if self.staging is not None:
            self.staging.cancel()
        self.staging = Staging(folder, limit_bytes, scheduler=self.scheduler, host_name=host_name) if folder else None

    def staged_sha256(self, identity: FileIdentity) -> str | None:
        return self.staging.sha256_of(identity) if self.staging else None

    @contextmanager
    def loading(self, name: str, paths: Sequence[Path], *listeners: Callable[[Progress], None]) -> Iterator[Recorder]:
        """Around each load. The checkpoint is the first of its files."""
        try:
            with self.jobs.span(f"Load {PurePath(name).name}", LOAD), self.log.recording(name) as recorder:
                recorder.progress_listeners += listeners
                recorder.reading = self.scheduler.reading
                self.note_files(name, paths)
                with self.prefetcher.handing_over(paths, recorder):
                    yield recorder
                if recorder.checkpoint_file is not None:
                    self.note_loaded(recorder.checkpoint_file)
            self.jobs.note_file(
                FileRead(PurePath(name).name, CHECKPOINT, recorder.source, recorder.elapsed, recorder.bytes_read)
            )
        finally:
            self.note_files(name, ())
