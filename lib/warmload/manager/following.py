"""Keeping the cache and the pins in step with the files of one list."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from ..common.errors import CheckpointError
from ..formats.shards import find_model
from ..system.identity import FileIdentity
from ..system.stalls import if_responsive
from .catalog.catalog import Catalog, Model
from .catalog.renames import renames
from .host import Host
from .pins import Pins
from .service import Service


class Follower:
    """Frees what is outdated, and lets a cached copy and a pin follow their file to another name."""

    def __init__(self, service: Service, host: Host, catalog: Catalog, pins: Pins) -> None:
        self.seen: dict[str, Model] = {}
        self._service = service
        self._host = host
        self._catalog = catalog
        self._pins = pins

    def step(self) -> dict[str, str]:
        """Returns the new names of renamed files, by the old."""
        self._gather_under_usual_paths()
        is_scanned, before, after = self._catalog.is_scanned, self.seen, self._catalog.models
        renamed = {} if after is before else self._follow(before, after)
        self.seen = after
        if is_scanned:
            self._pins.check_files(after)
        return renamed

    def _follow(self, before: dict[str, Model], after: dict[str, Model]) -> dict[str, str]:
        renamed = renames(*({name: model.found for name, model in each.items()} for each in (before, after)))
        self._move({before[old].path: after[new].path for old, new in renamed.items()})
        gone = [model for name, model in before.items() if name not in after or after[name].found != model.found]
        self._free(gone, after)
        for name in after.keys() - before.keys():  # A read may have failed while it was away.
            self._service.prefetcher.failures.pop(after[name].path, None)
        other_names = {name: usual for name in self._pins.names if (usual := self._catalog.usual_name(name)) != name}
        self._pins.rename(other_names | renamed)
        return other_names | renamed

    def _gather_under_usual_paths(self) -> None:
        """A web UI's first load may come before the first scan has found the links."""
        holdings = [] if self._service.is_loading() else self._service.store.holdings()
        paths = {holding.file.path for holding in holdings if not holding.is_filling}
        moves = {path: usual for path in paths if (usual := self._catalog.links.resolve(path)) != path}
        if moves:
            self._move(moves)
            self._service.store.evict(*moves)

    def _move(self, moves: dict[Path, Path]) -> None:
        store = self._service.store
        held = {holding.file.path for holding in store.holdings()}
        files = {old: file for old, new in moves.items() if old in held and (file := _look_up(new))}
        for old, file in files.items():
            with suppress(CheckpointError, OSError):
                if (earlier := if_responsive(partial(store.move, old, file))) is not None:
                    self._host.note_rename(earlier, file)
        for file in files.values():  # Afterwards, since two files may have swapped their names.
            store.drop_other_versions(file)

    def _free(self, gone: list[Model], models: dict[str, Model]) -> None:
        paths, current = {model.path for model in gone}, {model.path: model.found.version for model in models.values()}
        for file in (holding.file for holding in self._service.store.holdings()):
            if file.path in paths and current.get(file.path) != file.version:
                self._service.store.evict(file.path)
        for model in gone:
            self._service.prefetcher.failures.pop(model.path, None)
            if (now := models.get(model.name)) is not None and _looks_alike(now, model):
                self._drop_other_versions(now)

    def _drop_other_versions(self, model: Model) -> None:
        """The table knows what is warm or staged by size and date alone."""
        cache, staging = self._service.store, self._service.staging
        is_held = any(holding.file.path == model.path for holding in cache.holdings())
        is_staged = staging is not None and model.path in staging.versions
        if (is_held or is_staged) and (file := _look_up(model.path)):
            cache.drop_other_versions(file)
            if staging is not None:
                staging.find(file)  # It removes a stale copy.


def _look_up(path: Path) -> FileIdentity | None:
    with suppress(CheckpointError):
        return if_responsive(lambda: find_model(path))
    return None


def _looks_alike(now: Model, before: Model) -> bool:
    """Whether it may be another file, although it has the same size and date."""
    return now.found.version == before.found.version and now.found.mark != before.found.mark
