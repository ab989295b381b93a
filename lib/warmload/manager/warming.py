"""Getting models into RAM before they are asked for, and keeping the pinned ones there."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..common.units import format_bytes
from ..formats.contents import refuse_add_ons
from ..formats.shards import find_model
from ..formats.weight_file import format_for
from ..loader.scheduler import Priority
from ..system import heap
from ..system.identity import FileIdentity
from ..timing.recorder import Recorder
from .catalog.catalog import Catalog, Model
from .errors import RefusedError
from .host import Host
from .modules import Modules, names_used_as_module
from .outlook import Choice, Outlook
from .pins import Pins
from .residency import FileState, Residency, used_bytes
from .service import Service

_BESIDE_THE_SAMPLER = (Priority.FORESEEN, Priority.GUESS, Priority.REFILL)


class Warming:
    """Prefetches the files of models for selections, preloads, pins and jobs, and says when the budget has no room."""

    def __init__(
        self, service: Service, host: Host, catalog: Catalog, pins: Pins, modules: Modules, outlook: Outlook
    ) -> None:
        self.pins = pins
        self.modules = modules
        self._outlook = outlook
        self._service = service
        self._host = host
        self._catalog = catalog
        self._pinned_add_ons: dict[str, list[FileState]] = {}  # By role.

    def read_for_job(self, soon: Sequence[Choice], later: Sequence[Choice]) -> None:
        """The models that the running job will load next, and after those."""
        paths = {path for choice in soon for path in choice.paths}
        self._outlook.note_job([*soon, *later])
        self._service.prefetcher.cancel(lambda job: job.priority is Priority.FORESEEN and job.path not in paths)
        for choice in soon if self._service.reads_ahead else ():
            self._prefetch(choice, Priority.FORESEEN)

    def read_selection(self, choice: Choice | None) -> None:
        """For a host that loads nothing until Generate. A file that stays selected goes on being read."""
        paths = choice.paths if choice else ()
        self._outlook.note_selection(choice)
        self._service.prefetcher.cancel(lambda job: job.priority is Priority.SELECTED and job.path not in paths)
        if choice is not None and self._service.reads_ahead:
            self._prefetch(choice, Priority.SELECTED)

    def guess(self, choice: Choice, priority: Priority, only: Path | None = None) -> None:
        """It wakes no drive for a file that is in RAM."""
        warm = {file.path for file, _ in self._service.store.contents()}
        held = {file.path for file in self._service.held_files}
        for path in {only} - warm if only else [path for path in choice.paths if path not in warm | held]:
            self._queue(choice.name, path, choice.paths, priority)

    def preload(self, model: Model) -> None:
        self._require_room(model, "preloaded")
        choice = Choice(model.name, tuple(file.path for file in self._residency().files_of(model)))
        self._outlook.note_preload(choice)
        self._prefetch(choice, Priority.PRELOAD)

    def pin(self, model: Model) -> None:
        self._require_room(model, "pinned")
        self.pins.add(model)
        self.apply_pins()
        self._read_pinned(model, self._pinned_files()[model.name], retries=True)

    def evict(self, model: Model) -> None:
        self._outlook.note_eviction(model.name)
        self._service.prefetcher.cancel(lambda job: job.name == model.name)
        paths = {model.path, *self.modules.paths_of(model.name)}
        self._service.store.evict(*paths - self.needed_by_others(model, self.users_of_modules()))

    def users_of_modules(self) -> dict[Path, set[str]]:
        """For each file, the names of the pinned, cached or awaited checkpoints that use it."""
        residency, users = self._residency(), dict[Path, set[str]]()
        wanted = {*self.pins.names, *(job.name for job in self._service.prefetcher.jobs())}
        for name, model in self._catalog.models.items():
            if name in wanted or residency.of_checkpoint(model).is_cached:
                for path in (model.path, *self.modules.paths_of(name)):
                    users.setdefault(path, set()).add(name)
        return users

    def needed_by_others(self, model: Model, users: dict[Path, set[str]]) -> set[Path]:
        """Those of its files that evicting it leaves in RAM."""
        shared = {path for path in self.modules.paths_of(model.name) if users.get(path, set()) - {model.name}}
        return shared | (self._service.store.pinned & {model.path})  # A pinned model may borrow its text encoder.

    def remember(self, name: str, modules: Sequence[Path]) -> None:
        """After each load. A pin moves to the modules that its checkpoint now has."""
        self.modules.remember(name, modules)
        self.apply_pins()

    def unpin(self, name: str) -> None:
        self.pins.change(remove=[name])
        self.apply_pins()

    def pin_add_ons(self, role: str, files: list[FileState]) -> None:
        self._pinned_add_ons = self._pinned_add_ons | {role: files}
        self.apply_pins()

    def pinned_bytes(self, *further: FileState) -> int:
        return used_bytes([*self._all_pinned(), *further])

    def why_no_room(self, model: Model) -> str | None:
        """What it needs, if that does not fit beside the pins. It asks no drive."""
        store, residency = self._service.store, self._residency()
        own = _not_held(residency.files_of(model))
        pinned = _not_held([file for other in self._pinned() for file in residency.files_of(other)])
        pinned += [file for files in self._pinned_add_ons.values() for file in files]
        needed, total, budget = used_bytes(own), used_bytes(own + pinned), store.budget_bytes
        if total <= budget:
            return None
        with_modules = " with its modules" if len(own) > 1 else ""
        others = f", of which other pins take {format_bytes(total - needed)}" if total > needed else ""
        return (
            f"{format_bytes(needed)}{with_modules}, and the budget is {format_bytes(budget)}{others}. "
            f"{store.budget_reason}"
        )

    def notices(self) -> list[str]:
        pinned_bytes = self.pinned_bytes()
        budget = self._service.store.budget_bytes
        if not self._service.store.is_enabled or pinned_bytes <= budget:
            return []
        return [
            f"The pinned models need {format_bytes(pinned_bytes)}, and the budget is now {format_bytes(budget)}. "
            "They are warmed again when RAM allows."
        ]

    def apply_pins(self) -> None:
        self._service.store.pinned = frozenset(file.path for file in self._all_pinned())

    def warm_pins(self) -> bool:
        """At start-up, and after RAM ran short. False if this is no time for it."""
        if self._service.is_loading() or self._host.is_working():
            return False
        self.modules.look_again(self.pins.names)
        self.apply_pins()
        self._catalog.examine_soon(self._pinned())
        residency = self._residency()
        if all(file.is_cached for model in self._pinned() for file in residency.files_of(model)):
            return True
        self._service.store.refresh_budget()
        self.apply_pins()
        pinned_files, admitted = self._pinned_files(), list[FileState]()
        for model in self._pinned():
            files = pinned_files.get(model.name, [])
            if model.facts and not model.problem and used_bytes(admitted + files) <= self._service.store.budget_bytes:
                admitted += files
                self._read_pinned(model, files, retries=False)
        return True

    def _prefetch(self, choice: Choice, priority: Priority) -> None:
        for path in choice.paths:
            self._queue(choice.name, path, choice.paths, priority)

    def _residency(self) -> Residency:
        return Residency(self._service, self.modules)

    def _pinned(self) -> list[Model]:
        return self.pins.among(self._catalog.models)

    def _all_pinned(self) -> list[FileState]:
        return [file for files in (*self._pinned_files().values(), *self._pinned_add_ons.values()) for file in files]

    def _pinned_files(self) -> dict[str, list[FileState]]:
        """By name. What the running model holds is cached too, for when it has gone, unless RAM is short."""
        residency = self._residency()
        pinned = {model.name: residency.files_of(model) for model in self._pinned()}
        if used_bytes(file for files in pinned.values() for file in files) <= self._service.store.budget_bytes:
            return pinned
        return {name: _not_held(files) for name, files in pinned.items()}

    def _read_pinned(self, model: Model, files: list[FileState], *, retries: bool) -> None:
        """`retries` is for the user's click. Otherwise a file is left out if reading it again would change nothing."""
        paths = [file.path for file in files]
        for file in files:
            failure = self._service.prefetcher.failures.get(file.path)
            is_hopeless = not format_for(file.path).is_streamed or (failure is not None and not failure.is_lack_of_ram)
            if not file.is_cached and (retries or not is_hopeless):
                self._queue(model.name, file.path, paths, Priority.PIN)

    def _require_room(self, model: Model, done: str) -> None:
        store = self._service.store
        if not store.is_enabled:
            raise RefusedError("Warmload is switched off in Settings.")
        if not (self._service.is_loading() or self._host.is_working()):
            store.refresh_budget()
        self.modules.look_again([model.name, *self.pins.names])
        if (need := self.why_no_room(model)) is not None:
            raise RefusedError(f"{model.name} cannot be {done}: it needs {need}")

    # In a job's thread

    def _queue(self, name: str, path: Path, paths: Sequence[Path], priority: Priority) -> None:
        self._service.prefetcher.add(name, path, priority, partial(self._read, path, paths, priority))

    def _read(self, path: Path, paths: Sequence[Path], priority: Priority, recorder: Recorder) -> None:
        service, file, is_checkpoint = self._service, find_model(path), path == paths[0]
        is_kept = not is_checkpoint and file in service.held_files and priority not in (Priority.PIN, Priority.REFILL)
        if not service.store.is_enabled or is_kept or self._is_cached(file, is_checkpoint=is_checkpoint):
            return
        if not self._host.is_working():  # A job may have more of its own share of RAM to take.
            self._find_room(file)
        load = service.open(file, recorder)
        load.is_gentle, load.may_fill_page_cache = priority in _BESIDE_THE_SAMPLER, priority is not Priority.REFILL
        if not is_checkpoint:
            load.prefetch(names_used_as_module(load.file))
            return
        refuse_add_ons(load.file.name, load.file.contents)
        with self._host.hashing(file) as job:
            load.hash_job = job
            load.prefetch(load.file.used_names, None if priority is Priority.SELECTED else service.usual_dtypes)

    def _find_room(self, file: FileIdentity) -> None:
        store = self._service.store
        store.refresh_budget()
        others = sum(holding.nbytes for holding in store.holdings() if holding.file != file)
        if store.follows_memory and others + file.size > store.budget_bytes:
            heap.trim()  # Merging LoRAs leaves hundreds of megabytes of gaps there.
            store.refresh_budget()

    def _is_cached(self, file: FileIdentity, *, is_checkpoint: bool) -> bool:
        holdings = (each for each in self._service.store.holdings() if each.file == file and each.is_warm)
        return any(not (is_checkpoint and holding.is_encoder_only) for holding in holdings)


def _not_held(files: list[FileState]) -> list[FileState]:
    return [file for file in files if not file.is_held]
