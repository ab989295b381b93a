"""The files of one role in the web UI's folders, and what a user can do with them."""

import threading
from collections.abc import Iterable
from pathlib import Path

from ...common.units import format_bytes
from ...formats.weight_file import format_for
from ...loader.scheduler import Priority
from ..catalog.catalog import Catalog, Model
from ..errors import RefusedError, UnknownNameError
from ..following import Follower
from ..host import Host
from ..pins import Pins
from ..residency import Residency
from ..roles import TITLES, AddOn
from ..rows import ACTIVE, COLD, QUEUED, READING, STAGED, STAGING, WARM, Row
from ..service import Service
from ..warming import Warming
from .demand import Demand
from .reader import AddOnReader

_EXTENSIONS = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin", ".patch")
_ONLY_HOST_UNPACKS = "Only the web UI can unpack this file, so it stays in RAM from its next use on."


class Library:
    """Its folders are first looked at when somebody asks, or has pinned a file. They may hold ten thousand."""

    def __init__(
        self,
        role: str,
        service: Service,
        host: Host,
        state_folder: Path,
        warming: Warming,
        reader: AddOnReader,
        demand: Demand,
    ) -> None:
        self.role = role
        self.pins = Pins(state_folder, role)
        self._service = service
        self._host = host
        self._state_folder = state_folder
        self._warming = warming
        self._reader = reader
        self._demand = demand
        self._catalog: Catalog | None = None
        self._follower: Follower | None = None
        self._lock = threading.RLock()

    @property
    def catalog(self) -> Catalog:
        with self._lock:
            if self._catalog is None:
                folders, service = self._host.folders_of(self.role), self._service
                self._catalog = Catalog(
                    folders, _accepts, self._state_folder, service.is_loading, self._host.is_working, self.role
                )
                self._follower = Follower(service, self._host, self._catalog, self.pins)
                self._catalog.start()
            return self._catalog

    def stop(self) -> None:
        with self._lock:
            catalog, self._catalog, self._follower = self._catalog, None, None
        if catalog is not None:
            catalog.stop()

    def follow(self) -> None:
        if (follower := self._follower) is not None:
            seen = follower.seen
            follower.step()
            if follower.seen is not seen:
                self._apply_pins()

    def rows(self, models: Iterable[Model] | None = None) -> list[Row]:
        service, residency, pins = self._service, self._residency(), set(self.pins.names)
        jobs = {job.path: READING if job.has_turn else QUEUED for job in reversed(service.prefetcher.jobs())}
        copies, being_staged = (
            (service.staging.versions, service.staging.being_written) if service.staging else ({}, [])
        )
        held = {file.path for file in service.held_files}

        def row(model: Model) -> Row:
            file, facts, path = residency.of_checkpoint(model), model.facts, model.path
            staged, failure = copies.get(path) == model.found.version, service.prefetcher.failures.get(path)
            is_active = path in held or self._demand.is_held(AddOn(self.role, path))
            is_unpacked_later = model.name in pins and not file.is_cached and not format_for(path).is_streamed
            return Row(
                name=model.name,
                state=ACTIVE if is_active else WARM if file.is_cached else STAGED if staged else COLD,
                pinned=model.name in pins,
                size=model.found.size,
                problem=model.problem,
                incomplete=model.is_incomplete,
                architecture=facts.architecture if facts else "",
                precision=facts.precision if facts else "",
                cached=file.is_cached,
                ram_bytes=file.ram_bytes,
                background=jobs.get(path, STAGING if path in being_staged else None),
                warning=failure.text if failure else _ONLY_HOST_UNPACKS if is_unpacked_later else None,
                staged=staged,
                shards=len(model.found.shards),
                total_size=model.found.size,
                evictable_bytes=file.ram_bytes,
            )

        return list(map(row, self.catalog.models.values() if models is None else models))

    def preload(self, name: str) -> Model:
        model = self._with_room(name, "preloaded")
        self._demand.note_preload(model.path)
        self._reader.read_ahead(AddOn(self.role, model.path), Priority.PRELOAD)
        return model

    def pin(self, name: str) -> Model:
        model = self._with_room(name, "pinned")
        self.pins.add(model)
        self._apply_pins()
        self._reader.read_ahead(AddOn(self.role, model.path), Priority.PIN)
        return model

    def unpin(self, name: str) -> Model | None:
        model = self.catalog.models.get(name) if name in self.pins.names else self._listed(name)
        self.pins.change(remove=[model.name if model else name])
        self._apply_pins()
        return model

    def evict(self, name: str) -> Model:
        model = self._listed(name)
        if model.name in self.pins.names:
            raise RefusedError(f"{name} is pinned. Unpin it first.")
        if model.path in self._service.store.pinned:
            raise RefusedError(f"{name} belongs to a pinned checkpoint. Unpin that first.")
        self._demand.note_eviction(model.path)
        self._service.prefetcher.cancel(lambda job: job.path == model.path)
        self._service.store.evict(model.path)
        return model

    def warm_pins(self) -> None:
        """At start-up, after a pinned file has changed, and after RAM ran short."""
        if not self.pins.names:
            return
        self.catalog.examine_soon(self._pinned())
        self._apply_pins()
        service, residency = self._service, self._residency()
        if self._warming.pinned_bytes() > service.store.budget_bytes:
            return
        for model in self._pinned():
            failure = service.prefetcher.failures.get(model.path)
            is_hopeless = not format_for(model.path).is_streamed or (failure and not failure.is_lack_of_ram)
            if model.facts and not (model.problem or is_hopeless or residency.of_checkpoint(model).is_cached):
                self._reader.read_ahead(AddOn(self.role, model.path), Priority.PIN)

    @property
    def pinned_models(self) -> list[Model]:
        return self._pinned() if self.pins.names else []

    def _pinned(self) -> list[Model]:
        return self.pins.among(self.catalog.models)

    def _apply_pins(self) -> None:
        residency = self._residency()
        self._warming.pin_add_ons(self.role, [residency.of_checkpoint(model) for model in self._pinned()])

    def _residency(self) -> Residency:
        return Residency(self._service, self._warming.modules)

    def _listed(self, name: str) -> Model:
        if (model := self.catalog.find(name)) is None:
            raise UnknownNameError(f"There is no such {TITLES[self.role]}. Give a name from its list, not a path.")
        return model

    def _with_room(self, name: str, done: str) -> Model:
        model, store = self._listed(name), self._service.store
        if model.problem or not store.is_enabled:
            raise RefusedError(model.problem or "Warmload is switched off in Settings.")
        if not (self._service.is_loading() or self._host.is_working()):
            store.refresh_budget()
        file = self._residency().of_checkpoint(model)
        if (total := self._warming.pinned_bytes(file)) > store.budget_bytes:
            others = f", of which other pins take {format_bytes(total - file.used_bytes)}" * (total > file.used_bytes)
            raise RefusedError(
                f"{name} cannot be {done}: it needs {format_bytes(file.used_bytes)}, and the budget is "
                f"{format_bytes(store.budget_bytes)}{others}. {store.budget_reason}"
            )
        return model


def _accepts(file_name: str) -> bool:
    return file_name.lower().endswith(_EXTENSIONS)
