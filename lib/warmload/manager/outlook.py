"""Which models will be needed, and in what order."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ..store.forecast import is_browsing, likely_order
from ..store.worth import HARD_DISK_SPEED, decayed, interleaved, worth_of
from .catalog.catalog import Catalog
from .host import Host
from .modules import Modules
from .service import Service

_LOADS_A_PRELOAD_LASTS = 3


class Choice(NamedTuple):
    """A model's name and its files, the checkpoint first."""

    name: str
    paths: tuple[Path, ...]


class Outlook:
    """Tells the cache its order: the running job's models, the selection, preloads, and then the forecast.

    Add-ons go between the forecast's models, by the wait that a byte of each saves.
    """

    def __init__(
        self, service: Service, host: Host, catalog: Catalog, modules: Modules, add_ons: Callable[[], dict[Path, float]]
    ) -> None:
        self._add_ons = add_ons
        self.guesses: list[Choice] = []  # What is worth reading unasked.
        self.order: list[Choice] = []
        self._service = service
        self._host = host
        self._catalog = catalog
        self._modules = modules
        self._lock = threading.RLock()
        self._job: Sequence[Choice] = ()
        self._selection: Choice | None = None
        self._loading: Choice | None = None
        self._preloads: dict[Choice, int] = {}  # Each with the loads that it has yet to last, the newest last.
        self._dismissed: set[str] = set()
        self._checkpoints: dict[str, Path] = {}  # Of this run's loads, until the catalog knows them.

    def note_job(self, choices: Sequence[Choice]) -> None:
        with self._lock:
            if choices != self._job:
                self._job = choices
                self.update()

    def note_selection(self, choice: Choice | None) -> None:
        with self._lock:
            self._selection = choice
            self.update()

    def note_preload(self, choice: Choice) -> None:
        with self._lock:
            self._preloads.pop(choice, None)
            self._preloads[choice] = _LOADS_A_PRELOAD_LASTS
            self.update()

    def note_eviction(self, name: str) -> None:
        """The user has no use for it, until it is loaded again."""
        with self._lock:
            self._dismissed.add(name)
            self._preloads = {choice: left for choice, left in self._preloads.items() if choice.name != name}
            self.update()

    def note_load(self, name: str, paths: Sequence[Path]) -> None:
        """At its start, and without paths at its end."""
        with self._lock:
            self._loading = Choice(name, tuple(paths)) if paths else None
            if paths:
                self._selection, self._checkpoints[name] = None, paths[0]
                self._dismissed.discard(name)
                preloads = self._preloads.items()
                self._preloads = {choice: left - 1 for choice, left in preloads if left and choice.name != name}
            self.update()

    def update(self) -> None:
        with self._lock:
            coming = self._selection or self._selected_at_start()
            current = self._loading or coming
            names = [report.checkpoint for report in reversed(self._service.log.reports) if not report.error]
            known = {name: choice for name in set(names) if (choice := self._choice_of(name))}
            if current is not None:
                names.append(current.name)
                known[current.name] = current
            history = [name for name, _ in groupby(name for name in names if name in known)]
            likely = [known[name] for name in likely_order(history) if name not in self._dismissed]
            first = [coming] if coming and not self._loading else []
            self.order = [*self._job, *first, *reversed(self._preloads), *likely]
            worths = self._worths() | dict.fromkeys(history[-1:], 0.0)  # The running model needs no copy yet.
            ranks = [math.inf] * (len(self.order) - len(likely)) + [worths[choice.name] for choice in likely]
            models = zip(self._files_to_keep(self.order), ranks, strict=True)
            self._service.store.expect(interleaved(models, self._add_ons()))
            following = [choice for choice in likely if choice.name != history[-1]][:1]
            unread = [] if self._selection else first
            is_known = self._job or self._loading or (self._selection and self._host.active_path())
            self.guesses = [] if is_known else unread + ([] if is_browsing(history) else following)

    def _worths(self) -> dict[str, float]:
        loads: dict[str, float] = defaultdict(float)
        speeds: dict[str, float] = {}
        now = time.time()
        for report in self._service.log.reports:
            name, evidence = report.checkpoint, report.evidence
            loads[name] += decayed(1, now - report.started_at)
            if evidence.read_seconds and evidence.read_bytes:
                speeds[name] = min(evidence.read_bytes / evidence.read_seconds, speeds.get(name, math.inf))
        return {name: worth_of(count, speeds.get(name, HARD_DISK_SPEED)) for name, count in loads.items()}

    def _files_to_keep(self, order: list[Choice]) -> list[set[Path]]:
        """A module that the running model holds needs no copy for as long as each model uses it."""
        held, files = {file.path for file in self._service.held_files}, []
        for choice in order:
            held.intersection_update(choice.paths)
            files.append(set(choice.paths) - held)
        return files

    def _selected_at_start(self) -> Choice | None:
        if self._host.active_path() is not None or (path := self._host.selected_path()) is None:
            return None
        models = self._catalog.models.items()
        name = next((name for name, model in models if name.endswith(path.name) and model.path == path), None)
        return None if name is None or name in self._dismissed else self._choice_of(name)

    def _choice_of(self, name: str) -> Choice | None:
        if (model := self._catalog.models.get(name)) is None:
            path = self._checkpoints.get(name)
        else:
            self._checkpoints.pop(name, None)
            path = None if model.problem else model.path
        return None if path is None else Choice(name, (path, *self._modules.paths_of(name)))
