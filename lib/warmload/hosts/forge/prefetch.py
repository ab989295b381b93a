"""Reading a selection while the user types, since Forge loads nothing until Generate."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from modules import sd_models

from ...loader.scheduler import Priority
from ...manager.host import Host
from ...manager.service import Service
from ...timing.recorder import Recorder
from ..forks import blueprint as blueprints
from ..forks.files import ModelFile, cold, set_budget
from ..forks.uploads import weights_of
from ..webui.listing import listed_name


class SelectionReader:
    """Reads into our cache, or into the system's where ours has no room."""

    def __init__(self, service: Service, host: Host) -> None:
        self.running_architecture: str | None = None
        self._service = service
        self._host = host

    def start(self, info: Any, modules: Sequence[str]) -> None:
        filenames = [info.filename, *modules]
        paths = [Path(filename).absolute() for filename in filenames]
        self._service.prefetcher.cancel(lambda job: job.priority is Priority.SELECTED and job.paths != paths)
        self._service.prefetcher.add(listed_name(info), paths, Priority.SELECTED, partial(self._read, filenames))

    def cancel(self) -> None:
        self._service.prefetcher.cancel(lambda job: job.priority is Priority.SELECTED)

    def _read(self, filenames: list[str], recorder: Recorder) -> None:
        files = [ModelFile(filename, recorder, self._service, None) for filename in filenames]
        if not cold(files):
            return
        for file in cold(self._make_room(files)):
            if file is files[0]:
                with self._host.hashing(file.identity) as job:
                    file.feed_hash(job)
                    file.prefetch()
            else:
                file.prefetch()

    def _make_room(self, files: list[ModelFile]) -> list[ModelFile]:
        """Returns the files that are worth reading."""
        model = sd_models.model_data.sd_model
        blueprint = blueprints.attached_to(model)
        architecture = files[0].require_checkpoint().architecture
        if isinstance(blueprint, str) or architecture != self.running_architecture:
            set_budget(self._service, files, weights_of(model), sum(file.nbytes for file in files))
            return files
        set_budget(self._service, files, weights_of(model))
        return [file for file in files if file.identity not in blueprint.sources.values()]
