"""Getting models into RAM before they are asked for, and keeping the pinned ones there."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from ..common.units import format_bytes
from ..formats.contents import refuse_add_ons
from ..formats.shards import find_model
from ..formats.weight_file import format_for
from ..loader.scheduler import Priority
from ..store.eviction import Claim
from ..timing.recorder import Recorder
from .catalog.catalog import Catalog, Model
from .errors import RefusedError
from .host import Host
from .pins import Pins
from .service import Service


class Warming:
    """Prefetches checkpoints for preloads, pins and jobs, and says when the budget has no room for one."""

    def __init__(self, service: Service, host: Host, catalog: Catalog, pins: Pins) -> None:
        self.pins = pins
        self._service = service
        self._host = host
        self._catalog = catalog

    def prefetch(self, name: str, path: Path, priority: Priority) -> None:
        claim = Claim.ORDINARY if priority is Priority.FORESEEN else Claim.INSISTENT
        self._service.prefetcher.add(name, [path], priority, partial(self._read, path, claim))

    def change_pins(self, *, add: Collection[str] = (), remove: Collection[str] = ()) -> None:
        self.pins.change(add=add, remove=remove)
        self.apply_pins()

    def notices(self) -> list[str]:
        notices = []
        pinned_bytes, budget = sum(map(self._size_in_ram, self._pinned())), self._service.store.budget_bytes
        if self._service.store.is_enabled and pinned_bytes > budget:
            notices.append(
                f"The pinned models need {format_bytes(pinned_bytes)}, and the budget is now {format_bytes(budget)}. "
                "They are warmed again when RAM allows."
            )
        return notices

    def apply_pins(self) -> None:
        self._service.store.pinned = frozenset(model.path for model in self._pinned())

    def warm_pins(self) -> bool:
        """At start-up, and after RAM ran short. False if this is no time for it."""
        if self._service.is_loading() or self._host.is_working():
            return False
        self.apply_pins()
        self._catalog.examine_soon(self._pinned())
        warm = {file.path for file, _ in self._service.store.contents()}
        if all(model.path in warm for model in self._pinned()):
            return True
        self._service.store.refresh_budget()
        room = self._service.store.budget_bytes
        for model in self._pinned():
            if model.facts and not model.problem and self._size_in_ram(model) <= room:
                room -= self._size_in_ram(model)
                failure = self._service.prefetcher.failures.get(model.path)
                is_hopeless = failure is not None and not failure.is_lack_of_ram
                if model.path not in warm and format_for(model.name).is_streamed and not is_hopeless:
                    self.prefetch(model.name, model.path, Priority.PIN)
        return True

    def require_room(self, model: Model, done: str) -> None:
        if not self._service.store.is_enabled:
            raise RefusedError("Warmload is switched off in Settings.")
        if not (self._service.is_loading() or self._host.is_working()):
            self._service.store.refresh_budget()
        needed, budget = self._size_in_ram(model), self._service.store.budget_bytes
        others = sum(self._size_in_ram(other) for other in self._pinned() if other.name != model.name)
        if needed + others > budget:
            pinned = f", of which other pins take {format_bytes(others)}" if others else ""
            raise RefusedError(
                f"{model.name} cannot be {done}: it needs {format_bytes(needed)}, and the budget is "
                f"{format_bytes(budget)}{pinned}. {self._service.store.budget_reason}"
            )

    def _size_in_ram(self, model: Model) -> int:
        """A load may have kept it in a narrower precision than the file's."""
        held = [nbytes for file, nbytes in self._service.store.contents() if file.path == model.path]
        return min(held, default=model.facts.used_bytes if model.facts else 0)

    def _read(self, path: Path, claim: Claim, recorder: Recorder) -> None:
        file, cache = find_model(path), self._service.store
        if self._service.store.is_enabled and file not in dict(cache.contents()):
            if not self._host.is_working():  # A job has set the budget before it took its own share of RAM.
                self._service.store.refresh_budget()
            load = self._service.open(file, recorder)
            refuse_add_ons(load.file.name, load.file.contents)
            with self._host.hashing(file) as job:
                load.hash_job, load.claim = job, claim
                load.prefetch(load.file.used_names, self._service.usual_dtypes)

    def _pinned(self) -> list[Model]:
        return [model for name in self.pins.names if (model := self._catalog.models.get(name))]
