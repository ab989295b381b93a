"""Giving the host each checkpoint's SHA-256 without a second read, and without holding up the switch."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from modules import cache, hashes, sd_models, shared

from ...common.console import logger
from ...common.errors import BrokenDownloadError, CheckpointError
from ...formats.damage import KNOWN_DAMAGE, Damage
from ...loader.hashing import HashJob
from ...manager.service import Service
from ...manager.settings import SELECTION
from ...system.identity import FileIdentity, verified_usual_path
from ...system.stalls import if_responsive
from ..patches import Function
from .list_changes import LIST_CHANGES, sparing_aliases

STORE = "warmload-hashed-files-1"  # A section of the host's own cache. The number is the format's version.
BY_PATH = "warmload-hashes-by-path-1"  # For a file's other names.

_CHECKPOINTS = "checkpoint/"


@dataclass
class _Pending:
    """A hash that is under way, with the web UI's entry for its file."""

    info: Any
    modified: float
    job: HashJob


class Hashes:
    """The hash jobs of checkpoints, whose results go into the web UI's own store and onto its models."""

    def __init__(self, service: Service, *, retitles_selection: bool) -> None:
        """A1111 writes the hash into the name of the selected checkpoint. The forks leave that alone."""
        self.on_finished: Callable[[], None] = lambda: None
        self._retitles_selection = retitles_selection
        self._service = service
        self._lock = threading.RLock()
        self._pending: dict[str, _Pending] = {}  # By file name.
        self._failed: dict[str, FileIdentity] = {}
        self._computed: dict[FileIdentity, str] = {}
        self._deferring = threading.local()

    def begin(self, info: Any, file: FileIdentity) -> HashJob | None:
        """Returns a job for the load to feed, unless the hash is known, unwanted or already under way."""
        with self._lock:
            if not _damage_of(file):  # A prefetch may have passed its checks before the find.
                self._failed.pop(info.filename, None)
            earlier = self._pending.pop(info.filename, None)
            if earlier is not None and earlier.job.file == file:
                earlier.info = info
                self._pending[info.filename] = earlier
                self._service.scheduler.renew(earlier.job)
                return None
        if earlier is not None:
            earlier.job.cancel()

        modified = os.path.getmtime(info.filename)
        _forget_if_of_another_file(_key(info), file, modified)
        if shared.cmd_opts.no_hashing:
            return None
        if sha256 := hashes.sha256_from_cache(info.filename, _key(info)):
            _share(file, sha256)
            return None
        if sha256 := _shared(file) or self._service.staged_sha256(file):
            self._computed[file] = sha256
            _remember(info, file, modified, sha256)
            return None
        job = HashJob(self._service.scheduler, file, partial(self._on_done, info.filename))
        with self._lock:
            self._pending[info.filename] = _Pending(info, modified, job)
        return job

    def no_more_bytes(self, filename: str) -> None:
        if (pending := self._pending.get(filename)) is not None:
            pending.job.finish()

    def abandon(self, filename: str) -> None:
        with self._lock:
            pending = self._pending.pop(filename, None)
        if pending is not None:
            pending.job.cancel()

    @contextmanager
    def deferred(self, active: bool = True) -> Iterator[None]:
        """The host asks for the hash during its load. Here it is told that there is none yet."""
        before, self._deferring.active = getattr(self._deferring, "active", False), active
        try:
            yield
        finally:
            self._deferring.active = before

    def sha256(self, original: Function, filename: str, title: str, use_addnet_hash: bool = False) -> Any:
        if filename in self._pending and not use_addnet_hash:
            if getattr(self._deferring, "active", False):
                return None
            self.wait_for(filename)
        is_new = title.startswith(_CHECKPOINTS) and not (use_addnet_hash or hashes.sha256_from_cache(filename, title))
        sha256 = original(filename, title, use_addnet_hash)
        if is_new and sha256:  # The host has read the file by itself.
            with suppress(CheckpointError):
                cache.cache(STORE)[title] = FileIdentity.of(verified_usual_path(filename)).stamp
        return sha256

    def hurry(self, filename: str) -> HashJob | None:
        """The job then reads even during a switch, which may be the very thing that waits."""
        with self._lock:  # A job that has left the list may still be labelling its model.
            pending = self._pending.get(filename)
        if pending is None:
            return None
        pending.job.finish()
        pending.job.hurry()
        return pending.job

    def wait_for(self, filename: str) -> None:
        if (job := self.hurry(filename)) is not None:
            job.wait()

    def unfinished(self) -> dict[str, FileIdentity]:
        """The files whose hash is under way or has failed, by name."""
        with self._lock:
            return self._failed | {filename: pending.job.file for filename, pending in self._pending.items()}

    def short_hash(self, file: FileIdentity) -> str | None:
        """Of a file that was once `unfinished`, whatever has its name by now."""
        return self._computed.get(file, "")[:10] or None

    def require_no_hole(self, info: Any) -> None:
        """The hash reads what the load did not, and may have found one in the running model's file."""
        file = self._failed.get(info.filename)
        if file is not None and (damage := _damage_of(file)) is not None:
            raise BrokenDownloadError(damage.message)

    def repeat_if_failed(self, info: Any) -> None:
        """Once, when the drive answers again. A bad sector would otherwise cost every image a read of the file."""
        file = self._failed.get(info.filename)
        if file is None or _damage_of(file):
            return
        with suppress(CheckpointError, OSError):
            if if_responsive(lambda: FileIdentity.of(file.path)) == file:
                self.begin(info, file)
                self.wait_for(info.filename)
                if info.filename in self._failed and not _damage_of(file):
                    del self._failed[info.filename]
                    logger.warning(
                        "%s could not be read for its hash, so its images have none. Check its drive.", info.name
                    )

    def is_pending(self, filename: str) -> bool:
        return filename in self._pending

    def label(self, model: Any) -> None:
        """Gives a model its hash, if that is done. It may have been loading, or off the host's list, at the time."""
        with self._lock:
            self._label(model.sd_checkpoint_info, [model])

    def _on_done(self, filename: str, job: HashJob) -> None:
        with self._lock:
            pending = self._pending.get(filename)
            if pending is None or pending.job is not job:
                return
            try:
                if job.sha256 is not None:
                    self._computed[job.file] = job.sha256
                    _remember(pending.info, job.file, pending.modified, job.sha256)
                else:
                    self._failed[filename] = job.file
            finally:
                del self._pending[filename]
            if job.sha256 is not None:  # Labelling asks for the file's date, and its drive may be what failed.
                self._label(pending.info, _loaded_models())
        self.on_finished()
        disconnect_this_thread()

    def _label(self, info: Any, models: list[Any]) -> None:
        """Does what the host's loader would have done with the hash."""
        if info.filename in self._pending or not hashes.sha256_from_cache(info.filename, _key(info)):
            return
        old_title = info.title
        # A refresh of the list makes new entries, and only a listed one may be retitled in it.
        listed = sd_models.checkpoint_aliases.get(info.name)
        if listed is not None and listed.filename == info.filename:
            with LIST_CHANGES.changing(), sparing_aliases(listed):
                listed.calculate_shorthash()
            info.sha256, info.shorthash = listed.sha256, listed.shorthash
            info.title, info.short_title = listed.title, listed.short_title
        else:
            info.calculate_shorthash()
        if self._retitles_selection and shared.opts.data.get(SELECTION) == old_title:
            shared.opts.data[SELECTION] = info.title
        for model in models:
            # An overwrite takes both attributes off. One with another hash is from an earlier version of the file.
            own_info, own_hash = (getattr(model, name, None) for name in ("sd_checkpoint_info", "sd_model_hash"))
            if own_info is not None and own_info.filename == info.filename and own_hash in (None, info.shorthash):
                model.sd_model_hash = info.shorthash
                if sd_models.model_data.sd_model in (model, None):
                    shared.opts.data["sd_checkpoint_hash"] = info.sha256


def disconnect_this_thread() -> None:
    """The host's stores open a database for each thread. A job's would stay open until the next full collection."""
    for section in "hashes", STORE, BY_PATH:
        if close := getattr(cache.cache(section), "close", None):  # Before A1111 1.9, a store is a dict.
            close()


def carry_over(earlier: FileIdentity, renamed: FileIdentity) -> None:
    if sha256 := _shared(earlier):
        _share(renamed, sha256)
    disconnect_this_thread()


def _shared(file: FileIdentity) -> str | None:
    stamp, sha256 = cache.cache(BY_PATH).get(ascii(str(file.path))) or (None, None)
    return sha256 if stamp == file.stamp else None


def _share(file: FileIdentity, sha256: str) -> None:
    if _shared(file) != sha256:
        cache.cache(BY_PATH)[ascii(str(file.path))] = [file.stamp, sha256]


def _damage_of(file: FileIdentity) -> Damage | None:
    return KNOWN_DAMAGE.of(file.path, *file.version)


def _forget_if_of_another_file(key: str, file: FileIdentity, modified: float) -> None:
    """The host trusts a hash unless the file's date has gone forwards. One that has no stamp yet gets this file's."""
    known, stamps = cache.cache("hashes"), cache.cache(STORE)
    entry, stamp = known.get(key), stamps.get(key)
    if not entry:
        return
    has_other_date = entry.get("mtime") != modified
    if stamp not in (None, file.stamp) or (has_other_date and not shared.cmd_opts.no_hashing):
        del known[key]
    elif stamp is None:
        stamps[key] = file.stamp


def _remember(info: Any, file: FileIdentity, modified: float, sha256: str) -> None:
    cache.cache(STORE)[_key(info)] = file.stamp
    cache.cache("hashes")[_key(info)] = {"mtime": modified, "sha256": sha256}
    _share(file, sha256)
    cache.dump_cache()


def _loaded_models() -> list[Any]:
    data = sd_models.model_data
    return list(getattr(data, "loaded_sd_models", [data.sd_model]))  # Forge has only one, or a dummy.


def _key(info: Any) -> str:
    return f"{_CHECKPOINTS}{info.name}"
