"""Reading one add-on: ahead of its use, or for the web UI's own reader, which is waiting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor

from ...formats.header import Header
from ...formats.integrity import require_no_holes_in_mapping, require_no_holes_in_tensors, require_no_known_damage
from ...formats.loras import family_of_lora
from ...formats.nested import is_just_tensors, nested, tensors_in
from ...formats.shards import find_model
from ...formats.weight_file import WeightFile
from ...loader.hashing import HashJob
from ...loader.load import Load
from ...loader.scheduler import Priority
from ...loader.stage_job import SLOW_SPEED
from ...store.worth import HARD_DISK_SPEED
from ...system import drives
from ...system.arena import ARENA
from ...system.identity import FileIdentity
from ...system.page_cache import bytes_in_page_cache
from ...system.stalls import if_responsive
from ...timing.recorder import Recorder
from ..host import Host
from ..modules import names_used_as_module
from ..roles import LORA, TEXT_ENCODER, VAE, AddOn
from ..service import Service
from .usage import Usage

HostMap = Callable[[], dict[str, Tensor]]  # Gives the tensors that the web UI will get if it maps the file.

_KEPT_HASHES = 64
_KEPT_HEADERS = 16
_ASKED_TO_KEEP = (Priority.PIN, Priority.PRELOAD, Priority.REFILL)


class _NotKeptError(Exception):
    """A pickle holds more than the cache could give back."""


class AddOnReader:
    """A file on slow storage is read in order and kept. Any other is checked once, and then left to the web UI.

    That maps it, which costs less than a private copy.
    """

    def __init__(self, service: Service, host: Host, usage: Usage) -> None:
        self._service = service
        self._host = host
        self._usage = usage
        self._hash_jobs: dict[FileIdentity, HashJob] = {}
        self._opened: dict[FileIdentity, WeightFile] = {}

    def read_ahead(self, add_on: AddOn, priority: Priority) -> None:
        self._service.prefetcher.add(add_on.title, add_on.path, priority, partial(self._read_ahead, add_on, priority))

    def header(self, add_on: AddOn) -> Header:
        return self._open(FileIdentity.of(add_on.path), Recorder("")).header

    def tensors(
        self, add_on: AddOn, recorder: Recorder, is_adopted: Callable[[Header], bool], host_map: HostMap | None
    ) -> dict[str, Tensor] | None:
        """Private ones, as stored. None if the web UI had better map the file."""
        with self._serving(add_on, recorder) as load:
            file, stored = load.file.identity, load.header.tensors
            # Our copy is then the only one. Without reading ahead, the load would make another for the cache.
            if is_adopted(load.header) and self._service.reads_ahead:
                load.is_read_again = True
                tensors = ARENA.empty_all({name: (each.shape, each.dtype) for name, each in stored.items()})
            elif (is_cached := _is_in_page_cache(file)) or _is_quick_to_read(add_on, load):
                self._prepare_mapping(add_on, load, recorder, host_map if is_cached else None)
                return None
            else:
                tensors = {name: each.empty() for name, each in stored.items()}
            with self._reading(add_on, load, recorder):
                if tensors:
                    load.fill(tensors, are_new=True)
            return tensors

    def keep_afterwards(self, add_on: AddOn) -> None:
        """For a file from the page cache, which will forget it, if its drive is slow."""
        is_cached = any(file.path == add_on.path for file, _ in self._service.store.contents())
        if self._usage.of(add_on).speed and self._service.reads_ahead and not is_cached:
            self.read_ahead(add_on, Priority.REFILL)

    def unpickle(self, add_on: AddOn, recorder: Recorder, host_reader: Callable[[], Any], *, may_keep: bool) -> Any:
        """What the web UI's own reader returns now, or a private copy of what it once did."""
        results: list[Any] = []

        def read() -> None:
            results.append(host_reader())
            recorder.bytes_read = file.size

        def unpack() -> dict[str, Tensor]:
            read()
            if not is_just_tensors(results[0]):
                raise _NotKeptError
            return tensors_in(results[0])

        with self._serving(add_on, recorder) as load, suppress(_NotKeptError):
            file = load.file.identity
            self._fetch(add_on, load, recorder)
            if not may_keep or add_on.role == VAE:  # As a fork's module, a VAE is kept under other names.
                read()
            elif known := load.header.tensors:
                tensors = {name: stored.empty() for name, stored in known.items()}
                self._service.open(file, recorder, unpack).fill(tensors, are_new=True)
                return nested(tensors)
            elif self._usage.of(add_on).speed or file.path in self._service.store.pinned:
                unpacked = self._service.open(file, Recorder(""), unpack)  # It looks for holes.
                unpacked.prefetch(list(unpacked.header.tensors))
                self._usage.note(add_on, sound_stamp=file.stamp)
                return results[0]
            else:
                read()
        if not self._usage.is_sound(file):
            require_no_holes_in_tensors(file, tensors_in(results[0]))
            self._usage.note(add_on, sound_stamp=file.stamp)
        return results[0]

    def hash_of(self, add_on: AddOn, recorder: Recorder) -> str | None:
        """From the read that the web UI is about to need, or has just had. None leaves the hashing to it."""
        if (job := self._hash_jobs.get(FileIdentity.of(add_on.path))) is None or not job.has_ended:
            with self._serving(add_on, recorder) as load:
                self._fetch(add_on, load, recorder)
            job = self._hash_jobs.get(load.file.identity)
        if job is None:
            return None
        job.hurry()
        job.wait()
        return job.digest

    def _open(self, file: FileIdentity, recorder: Recorder) -> Load:
        """One use opens a file several times, and a LoRA's header has thousands of entries."""
        if (known := self._opened.get(file)) is not None:
            require_no_known_damage(file)
        load = self._service.open(file, recorder, known=known)
        if load.file.format.is_streamed:
            self._opened = dict([*self._opened.items(), (file, load.file)][-_KEPT_HEADERS:])
        return load

    def _read_ahead(self, add_on: AddOn, priority: Priority, recorder: Recorder) -> None:
        if not self._service.store.is_enabled:
            return
        if not self._host.is_working():
            self._service.store.refresh_budget()
        load = self._open(find_model(add_on.path), recorder)
        load.is_gentle, load.may_fill_page_cache = True, priority is not Priority.REFILL
        self._fetch(add_on, load, recorder, must_keep=priority in _ASKED_TO_KEEP)

    def _fetch(self, add_on: AddOn, load: Load, recorder: Recorder, *, must_keep: bool = False) -> None:
        is_cached = not must_keep and _is_in_page_cache(load.file.identity)
        is_mapped = is_cached or (not must_keep and _is_quick_to_read(add_on, load))
        with self._reading(add_on, load, recorder):
            if not is_mapped:
                load.prefetch(_names(add_on, load))
            elif self._needs_read(load, is_cached=is_cached):
                load.read_into_page_cache(even_if_too_large=True)

    def _prepare_mapping(self, add_on: AddOn, load: Load, recorder: Recorder, host_map: HostMap | None) -> None:
        file = load.file.identity
        with self._reading(add_on, load, recorder):
            if self._needs_read(load, is_cached=host_map is not None):
                load.read_into_page_cache(even_if_too_large=True)
            elif host_map is not None and not self._usage.is_sound(file):
                require_no_holes_in_mapping(file, load.header, host_map())
                recorder.bytes_read = file.size
        if not _is_warm(add_on, load):
            recorder.bytes_read = file.size

    def _needs_read(self, load: Load, *, is_cached: bool) -> bool:
        """For the hash or the check of a file that the web UI will map."""
        is_unchecked = load.file.format.is_streamed and not self._usage.is_sound(load.file.identity)
        return load.hash_job is not None or (is_unchecked and not is_cached)

    @contextmanager
    def _serving(self, add_on: AddOn, recorder: Recorder) -> Iterator[Load]:
        early = self._service.prefetcher.join(add_on.path, recorder)
        with self._service.scheduler.reading():
            yield self._open(FileIdentity.of(add_on.path), recorder)
        if early is not None and early.evidence.read_seconds >= recorder.evidence.read_seconds:  # It met the drive.
            recorder.bytes_read, recorder.staged_bytes = early.bytes_read, early.staged_bytes
            recorder.evidence = early.evidence

    @contextmanager
    def _reading(self, add_on: AddOn, load: Load, recorder: Recorder) -> Iterator[None]:
        """Hashes what passes if the web UI will ask for that, and remembers what the read has shown."""
        file, job = load.file.identity, None
        if not _is_warm(add_on, load) and file not in self._hash_jobs:
            start = self._host.where_hash_begins(add_on, load.header)
            load.hash_job = job = None if start is None else HashJob(self._service.scheduler, file, start=start)
        try:
            yield
        except BaseException:
            if job is not None:
                job.cancel()
            raise
        if job is not None:
            job.finish()
            self._hash_jobs = dict([*self._hash_jobs.items(), (file, job)][-_KEPT_HASHES:])
        self._learn(add_on, load, recorder)

    def _learn(self, add_on: AddOn, load: Load, recorder: Recorder) -> None:
        file, evidence = load.file.identity, recorder.evidence
        if self._usage.is_sound(file) and not recorder.bytes_read:
            return
        if not recorder.staged_bytes:
            speed = evidence.read_bytes / evidence.read_seconds if evidence.read_seconds else SLOW_SPEED
            if speed >= SLOW_SPEED:  # That may be the page cache's.
                speed = self._usage.of(add_on).speed or HARD_DISK_SPEED * _is_on_slow_drive(file)
            self._usage.note(add_on, speed=speed)
        has_seen_all = recorder.bytes_read >= sum(tensor.nbytes for tensor in load.header.tensors.values())
        if load.file.format.is_streamed and (has_seen_all or _is_warm(add_on, load)):
            family = family_of_lora(load.header.shapes) if add_on.role == LORA else None
            self._usage.note(add_on, sound_stamp=file.stamp, family=family or "")


def _names(add_on: AddOn, load: Load) -> list[str]:
    return names_used_as_module(load.file) if add_on.role == TEXT_ENCODER else list(load.header.tensors)


def _is_warm(add_on: AddOn, load: Load) -> bool:
    return load.is_warm(_names(add_on, load))


def _is_quick_to_read(add_on: AddOn, load: Load) -> bool:
    """Asking a slow drive would wake it, so it is not asked about a file that we have."""
    return not _is_warm(add_on, load) and load.is_original_fast


def _is_in_page_cache(file: FileIdentity) -> bool:
    with suppress(OSError):
        return if_responsive(lambda: bytes_in_page_cache(file.path)) == file.size
    return False


def _is_on_slow_drive(file: FileIdentity) -> bool:
    storage = if_responsive(lambda: drives.storage_of(file.path))
    return storage is None or storage.kind == drives.HARD_DISK or not storage.sends_events
