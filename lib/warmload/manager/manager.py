"""What a user can see of the models and do with them."""

import math
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..common.errors import CheckpointError
from ..common.state import StateFile
from ..common.units import format_bytes
from ..formats.damage import KNOWN_DAMAGE
from ..store.budget import parse_budget
from ..system.links import usual_path
from ..system.speed import DiskSpeed, measure_disk
from ..timing.history import History
from ..transfer.devices import known_upload_methods
from .add_ons.demand import Demand
from .add_ons.library import Library
from .add_ons.reader import AddOnReader
from .add_ons.usage import Usage
from .advisor import Advisor
from .catalog.catalog import Catalog, Model
from .catalog.folder import largest_first
from .checkup import Checkup
from .errors import RefusedError, UnknownNameError
from .guessing import Guessing
from .host import Host
from .modules import Modules
from .optimiser import Optimiser
from .outlook import Outlook
from .pins import Pins
from .residency import Residency
from .roles import CHECKPOINT, TITLES
from .rows import NEEDS_ONE_FILE, Row, rows_of
from .running import Running, running_at
from .service import Service
from .settings import RAM_BUDGET, SELECTION
from .stager import Stager
from .switcher import Switcher
from .upkeep import Upkeep
from .warming import Warming

_SECONDS_BETWEEN_LOOKS = 3


class Manager:
    """The list of a host's checkpoints, and the actions of the tab and the routes on them."""

    def __init__(self, service: Service, host: Host, state_folder: Path) -> None:
        self.service = service
        self.host = host
        self.pins = Pins(state_folder)
        self.modules = Modules(service, state_folder)
        self.disk_speeds: dict[Path, DiskSpeed] = {}
        self._history = History(state_folder)
        self.catalog = Catalog(host.folders(), host.accepts, state_folder, service.is_loading, host.is_working)
        self.usage = Usage(state_folder)
        self.add_on_reader = AddOnReader(service, host, self.usage)
        self.demand = Demand(service, host, self.usage, self.add_on_reader)
        self.outlook = Outlook(service, host, self.catalog, self.modules, self.demand.worths)
        self.demand.on_change = self.outlook.update
        self._warming = Warming(service, host, self.catalog, self.pins, self.modules, self.outlook)
        self.libraries = {
            role: Library(role, service, host, state_folder, self._warming, self.add_on_reader, self.demand)
            for role in TITLES
            if role != CHECKPOINT
        }
        guessing = Guessing(service, host, self.catalog, self.outlook, self._warming, self.demand)
        self._upkeep = Upkeep(service, host, self.catalog, self._warming, guessing, self.libraries.values(), self.usage)
        self.optimiser = Optimiser(service, host)
        self.switcher = Switcher(host.select, service.log)
        self.stager = Stager(service, host, self.catalog, self.modules, self.usage)
        self.advisor = Advisor(service, host, self.catalog, self._warming, self.stager, self.libraries)
        self.checkup = Checkup(service, host, self.catalog)
        self.read_for_job = self._warming.read_for_job
        self.read_selection = self._warming.read_selection
        self.remember_modules = self._warming.remember
        self._one_action_at_a_time = threading.Lock()
        self._one_disk_test = threading.Lock()
        service.log.keep_in(self._history)
        self._damage_file = KNOWN_DAMAGE.keep_in(state_folder)
        service.log.judge = self.advisor.on_load
        service.on_load = self._note_load
        service.scheduler.host_may_read = host.may_be_reading

    def start(self) -> None:
        """Returns at once. The folders are read, and the pinned and likely models warmed, in the background."""
        self.service.store.refresh_budget()
        self._upkeep.start()

    def stop(self) -> None:
        self.checkup.cancel()
        self._upkeep.stop()
        self.service.prefetcher.cancel()
        self.service.stage_in(None)
        self.optimiser.cancel()

    def library(self, role: str) -> "Manager | Library":
        """Both have a `catalog`, `rows` and the four actions."""
        return self if role == CHECKPOINT else self.libraries[role]

    def rows(self, models: Iterable[Model] | None = None) -> list[Row]:
        models = list(self.catalog.models.values() if models is None else models)
        self.modules.look_again((model.name for model in models), _SECONDS_BETWEEN_LOOKS)
        return rows_of(models, self.service, self.host, self._warming, self.running())

    def running(self) -> Running | None:
        if (path := self.host.active_path()) is None:
            return None
        loaded = next((file for file in reversed(self.service.loaded.values()) if usual_path(file.path) == path), None)
        return running_at(path, loaded, self.catalog)

    def warm_names(self) -> list[str]:
        """Of the models whose every file is in RAM."""
        residency = Residency(self.service, self.modules)
        file_names = {file.path.name for file, _ in self.service.store.contents()}  # Thousands of paths would be slow.
        likely = {name: model for name, model in self.catalog.models.items() if name.rpartition("/")[2] in file_names}
        self.modules.look_again(likely, math.inf)
        return [name for name, model in likely.items() if residency.is_warm(model)]

    def notices(self) -> list[str]:
        files: list[StateFile[Any]] = [
            self.modules.file,
            self._history.file,
            self.catalog.known.file,
            self._damage_file,
        ]
        files += [self.pins.file, self.usage.file, *(library.pins.file for library in self.libraries.values())]
        notices = [*self.host.notices(), *(file.problem for file in files if file.problem)]
        notices += [
            f"{device}: {method.explanation}."
            for device, method in known_upload_methods().items()
            if method.failed_check
        ]
        staging = self.service.staging
        return notices + self._warming.notices() + ([staging.problem] if staging and staging.problem else [])

    def fate_of(self, name: str) -> str:
        """A sentence if the file that was last loaded under that name is no longer there as it was."""
        loaded = reversed(self.service.loaded.values())
        file = next((file for file in loaded if self.catalog.links.name_of(usual_path(file.path)) == name), None)
        if file is not None:
            return running_at(usual_path(file.path), file, self.catalog).remark
        is_gone = self.catalog.is_scanned and self.catalog.usual_name(name) not in self.catalog.models
        return "It is no longer listed." * is_gone

    def switch(self, name: str) -> str:
        """Returns at once, with what will happen."""
        if reason := self.host.why_frozen(SELECTION):
            raise RefusedError(reason)
        name = (model := self.usable(name)).name
        if self.host.choice_for(model) is None:
            raise RefusedError(f"The web UI does not list {name} yet. It will when the running job has ended.")
        must_wait = self.service.is_loading() or self.host.is_working() or self.switcher.current not in (None, name)
        is_under_way, displaced = self.switcher.current == name, self.switcher.request(name)
        if not self.host.loads_on_selection:
            selected = "will be selected after this job" if must_wait else "is selected"
            return f"{name} {selected}. It loads at the next Generate."
        instead = f", in place of {displaced}" if displaced else ""
        return f"{name} {'loads next' if must_wait and not is_under_way else 'is being loaded'}{instead}."

    def change_budget(self, typed: str) -> str:
        try:
            parse_budget(typed)
        except ValueError as error:
            raise RefusedError(str(error)) from None
        self.host.change_settings({RAM_BUDGET: typed.strip()})
        return f"The budget is now {format_bytes(self.service.store.budget_bytes)}. {self.service.store.budget_reason}"

    def preload(self, name: str) -> Model:
        model = self.usable(name)
        with self._one_action_at_a_time:
            self._warming.preload(model)
        return model

    def pin(self, name: str) -> Model:
        model = self.usable(name)
        with self._one_action_at_a_time:
            self._warming.pin(model)
        return model

    def unpin(self, name: str) -> Model | None:
        """It stays warm for as long as any other would."""
        model = self.catalog.models.get(name) if name in self.pins.names else self.listed(name)
        with self._one_action_at_a_time:
            self._warming.unpin(model.name if model else name)
        return model

    def evict(self, name: str) -> Model:
        """The active model stays loaded: only its copy in the cache goes. So do modules that no other needs."""
        model = self.listed(name)
        with self._one_action_at_a_time:
            if model.name in self.pins.names:
                raise RefusedError(f"{name} is pinned. Unpin it first.")
            self._warming.evict(model)
        return model

    def usable(self, name: str) -> Model:
        model = self.listed(name)
        if model.problem:
            raise RefusedError(model.problem)
        if model.found.shards and not self.host.loads_shards:
            raise RefusedError(NEEDS_ONE_FILE)
        return model

    def test_disk(self, folder: Path) -> DiskSpeed:
        def give_way() -> None:
            if self.service.is_loading():
                raise RefusedError("A model is being loaded. Test the disk when that has ended.")

        if self.checkup.is_running:
            raise RefusedError("The check is running already.")
        files = largest_first(m.found for m in self.catalog.models.values() if m.path.is_relative_to(folder))
        if not files:
            raise RefusedError("The folder has no model to read. The test writes nothing, so it needs one.")
        with self._one_disk_test, self.service.scheduler.foreground():
            try:
                self.disk_speeds[folder] = measure_disk(files[0], give_way)
            except CheckpointError as error:
                raise RefusedError(str(error)) from error
        return self.disk_speeds[folder]

    def listed(self, name: str) -> Model:
        if (model := self.catalog.find(name)) is None:
            raise UnknownNameError(
                "There is no such checkpoint. It may have gone. Give a name from the list, not a path."
            )
        return model

    def _note_load(self, name: str, paths: Sequence[Path]) -> None:
        self.checkup.give_way()
        self.outlook.note_load(name, paths)
