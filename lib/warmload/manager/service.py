"""The cache with its budget, the staged copies, the log of loads, and the reader in the background."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from ..loader.load import Load
from ..loader.prefetch import Prefetcher
from ..loader.staging import Staging
from ..loader.supply import Reader
from ..store.budget import cache_budget, explain_budget
from ..store.entry import Wanted
from ..store.ram import WarmCache
from ..system.identity import FileIdentity
from ..system.memory import measure_memory
from ..timing.log import LoadLog
from ..timing.recorder import Progress, Recorder


class Service:
    def __init__(self) -> None:
        self.cache = WarmCache(0)
        self.log = LoadLog()
        self.prefetcher = Prefetcher()
        self.staging: Staging | None = None
        self.usual_dtypes: Wanted = {}  # Of the last model, in a host whose precision does not follow the file's.
        self.is_enabled = True
        self.chosen_budget_bytes: int | None = None
        self.budget_reason = ""
        self._cpu_weight_bytes = 0

    def is_loading(self) -> bool:
        return self.log.running is not None

    def open(self, file: FileIdentity, recorder: Recorder, reader: Reader | None = None) -> Load:
        return Load(file, recorder, self.cache, reader, self.staging)

    def stage_in(self, folder: Path | None, limit_bytes: int = 0, host_name: str = "") -> None:
        """None ends staging. The copies stay where they are."""
        if self.staging is not None and self.staging.folder.path == folder:
            self.staging.folder.limit_bytes = limit_bytes
            return
        if self.staging is not None:
            self.staging.cancel()
        self.staging = (
            Staging(folder, limit_bytes, disk_is_needed=self.needs_disk, host_name=host_name) if folder else None
        )

    def is_staged(self, file: FileIdentity) -> bool:
        return self.staging is not None and self.staging.find(file) is not None

    def staged_sha256(self, file: FileIdentity) -> str | None:
        return self.staging.sha256_of(file) if self.staging else None

    def needs_disk(self) -> bool:
        return self.prefetcher.must_wait or self.prefetcher.running is not None

    def rebudget(self, weights: Iterable[Tensor] = (), incoming_bytes: int = 0) -> None:
        """Called before each load and each generation with the model's tensors, or the size of the next."""
        on_cpu = sum(tensor.numel() * tensor.dtype.itemsize for tensor in weights if tensor.is_cpu)
        self._cpu_weight_bytes = max(incoming_bytes, on_cpu)
        self.refresh_budget()

    def refresh_budget(self) -> None:
        """Measures the memory again, for the model that was last described."""
        filled = self.cache.filled_bytes
        memory = measure_memory(untouched_bytes=max(0, self.cache.held_bytes - filled))
        terms = memory, filled, self._cpu_weight_bytes, self.chosen_budget_bytes
        self.cache.budget_bytes = cache_budget(*terms) if self.is_enabled else 0
        self.budget_reason = explain_budget(*terms) if self.is_enabled else "Warmload is switched off in Settings."

    @contextmanager
    def loading(self, name: str, paths: Sequence[Path], *listeners: Callable[[Progress], None]) -> Iterator[Recorder]:
        """Around each load. The checkpoint is the first of its files."""
        with self.log.recording(name) as recorder:
            recorder.progress_listeners += listeners
            with self.prefetcher.handing_over(paths, recorder):
                yield recorder
