"""Setting staging up from the tab: a proposal, a preview, the user's consent, and undoing it."""

import os
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common.errors import CheckpointError
from ..common.units import format_bytes
from ..formats.shards import find_model
from ..formats.weight_file import WeightFile, format_for
from ..loader import stage_job
from ..loader.staging import Staging
from ..store.staged import folder as staged
from ..system import drives, volumes
from ..system.stalls import if_responsive
from .add_ons.usage import Usage
from .catalog.catalog import Catalog
from .errors import RefusedError
from .host import Host
from .modules import Modules
from .service import Service
from .settings import DEFAULT_LIMIT_GB, STAGING_FOLDER, STAGING_LIMIT, parse_staging

_SECONDS_BETWEEN_LOOKS = 60
_SECONDS_FOR_A_LOOK = 0.3
_MOST_FILES = 12  # Any others are staged at their next load.
_LEAST_ROOM_BYTES = 2 * 10**9


class Proposal(NamedTuple):
    """A folder on a fast drive, and a limit that leaves half of its room."""

    folder: str
    limit: str
    drive: str


class Preview(NamedTuple):
    """What agreeing would do."""

    folder: Path
    limit_bytes: int
    files: dict[Path, int]  # The most that each copy takes.
    replaced: Staging | None  # In another folder, whose copies go.


class Stager:
    """It changes the same settings as the host's own page, and only where that page may."""

    def __init__(self, service: Service, host: Host, catalog: Catalog, modules: Modules, usage: Usage) -> None:
        self._service = service
        self._host = host
        self._catalog = catalog
        self._modules = modules
        self._usage = usage
        self._answers: dict[Path, bool] = {}  # By a slow file's folder.
        self._looks: dict[Path, tuple[threading.Thread, float]] = {}

    @property
    def why_frozen(self) -> str | None:
        return self._host.why_frozen(STAGING_FOLDER) or self._host.why_frozen(STAGING_LIMIT)

    def has_drive_for(self, path: Path) -> bool:
        """Whether that file could be staged. A poll asks, so a stalled drive is waited for once, and briefly."""

        def look() -> None:
            self._answers[path.parent] = bool(_proposals([path]))

        if self.why_frozen or not self._service.store.is_enabled:
            return False
        thread, began = self._looks.get(path.parent, (None, 0.0))
        if thread is None or (time.monotonic() - began > _SECONDS_BETWEEN_LOOKS and not thread.is_alive()):
            (thread := threading.Thread(target=look, name="warmload-read", daemon=True)).start()
            self._looks[path.parent] = thread, time.monotonic()
            thread.join(_SECONDS_FOR_A_LOOK)
        return self._answers.get(path.parent, False)

    def proposals(self) -> list[Proposal]:
        self._require_allowed()
        return if_responsive(lambda: _proposals(self._slow_files() or self._some_models())) or []

    def preview(self, typed_folder: str, typed_limit: str) -> Preview:
        """It writes nothing."""
        self._require_allowed()
        try:
            folder, limit_bytes = parse_staging(
                typed_folder, typed_limit, self._host.all_folders(), must_be_absolute=True
            )
        except ValueError as error:
            raise RefusedError(str(error)) from None
        if folder is None or not limit_bytes:
            raise RefusedError("Staging needs a folder, and a limit above zero.")
        if (files := if_responsive(lambda: self._files_for(folder, limit_bytes))) is None:
            raise RefusedError("The staging folder's drive, or that of the models, does not answer.")
        earlier = self._service.staging
        is_other = earlier and if_responsive(lambda: drives.real_path(earlier.folder.path) != drives.real_path(folder))
        return Preview(folder, limit_bytes, files, earlier if is_other else None)

    def agree(self, typed_folder: str, typed_limit: str) -> Preview:
        preview = self.preview(typed_folder, typed_limit)
        try:
            preview.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=preview.folder).close()
        except OSError as error:
            raise RefusedError(f"The staging folder cannot be written ({error.strerror}).") from None
        self._host.change_settings({STAGING_LIMIT: typed_limit.strip(), STAGING_FOLDER: str(preview.folder)})
        if preview.replaced is not None:
            preview.replaced.remove_all()
        for path in preview.files if (staging := self._service.staging) else ():
            with suppress(CheckpointError):  # Its row says why.
                assert staging is not None
                staging.stage_now(WeightFile.read(find_model(path)))
        return preview

    def undo(self) -> str:
        """Ends staging, and removes the copies."""
        self._require_allowed()
        if (staging := self._service.staging) is None:
            raise RefusedError("Staging is off already.")
        self._host.change_settings({STAGING_FOLDER: ""})
        if staging.remove_all():
            return "Staging is off, and its copies are removed."
        return f"Staging is off. Copies in {staging.folder.path} were out of reach or in use. You may delete them."

    def _require_allowed(self) -> None:
        if reason := self.why_frozen or (
            not self._service.store.is_enabled and "Warmload is switched off in Settings."
        ):
            raise RefusedError(reason)

    def _files_for(self, folder: Path, limit_bytes: int) -> dict[Path, int]:
        place = volumes.nearest_existing(folder)
        if not os.path.isdir(place):
            cause = "is a file" if os.path.exists(place) else "is not there. Check that its drive is connected"
            raise RefusedError(f"The staging folder cannot be made, since {place} {cause}.")
        if not drives.can_write_in(place):
            raise RefusedError(f"The staging folder cannot be written: {place} is read-only, or another user's.")
        slow = self._slow_files()
        if (sources := slow or self._some_models()) and not _elsewhere(sources, folder):
            raise RefusedError("The staging folder is on the same drive as the models, so copies would be no faster.")
        free = shutil.disk_usage(place).free
        if (room := min(limit_bytes, free - staged.FREE_BYTES_LEFT)) <= 0:
            left = format_bytes(staged.FREE_BYTES_LEFT)
            raise RefusedError(
                f"The staging folder's drive has only {format_bytes(free)} free, and {left} are left alone."
            )
        files, staging = dict[Path, int](), self._service.staging
        for path in _elsewhere(slow, folder)[:_MOST_FILES]:
            with suppress(CheckpointError):
                file = find_model(path)
                is_there = staging and staging.folder.path == folder and staging.versions.get(path) == file.version
                if file.size <= room:
                    room -= file.size
                    files |= {} if is_there else {path: file.size}
        return files

    def _slow_files(self) -> list[Path]:
        """Those that have been slow to read, the latest first. Only a web UI can unpack a pickle, at its next load."""
        reports, paths = self._service.log.reports, []
        slow = {r.checkpoint for r in reports if r.evidence.read_bytes < r.evidence.read_seconds * stage_job.SLOW_SPEED}
        for name in dict.fromkeys(report.checkpoint for report in reports if report.checkpoint in slow):
            if (model := self._catalog.models.get(name)) is not None and not model.problem:
                paths += [model.path, *self._modules.paths_of(name)]
        return [path for path in dict.fromkeys([*paths, *self._usage.slow()]) if format_for(path).is_streamed]

    def _some_models(self) -> list[Path]:
        """One of each subfolder, since links may lead to other drives."""
        models = (model for model in self._catalog.models.values() if not model.problem)
        return list({model.path.parent: model.path for model in models}.values())


def _elsewhere(paths: list[Path], folder: Path) -> list[Path]:
    found = []
    for path in paths:
        with suppress(OSError):
            found += [] if stage_job.on_one_drive(path, folder) else [path]
    return found


def _proposals(sources: list[Path]) -> list[Proposal]:
    return [
        Proposal(
            str(volume.folder),
            str(min(DEFAULT_LIMIT_GB, room // 2 // 10**9)),
            f"{volume.storage.words} with {format_bytes(volume.free_bytes)} free",
        )
        for volume in volumes.fast_volumes()
        if (room := volume.free_bytes - staged.FREE_BYTES_LEFT) >= _LEAST_ROOM_BYTES
        and (not sources or _elsewhere(sources, volume.folder))
    ]
