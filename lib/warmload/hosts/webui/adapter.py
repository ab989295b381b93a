"""Warmload inside a web UI: its wrappers, its settings and its tab."""

import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, Protocol

from modules import hashes, processing, script_callbacks, scripts, shared, timer

from ...common.console import logger
from ...loader.scheduler import Priority
from ...manager.service import Service
from ...manager.settings import apply
from ...store import locking
from ...system.stalls import STALL_LIMIT
from ..patches import Function, Patches, Wrapper
from ..specs import HostSpec
from . import choices, foresight, infotexts, jobs, settings, web
from .add_ons.readers import AddOnReaders
from .hashes import Hashes
from .host import WebUiHost
from .job_steps import JobSteps
from .seams import Seams, first_difference, forget_sources
from .transaction import SwitchTransaction

_HOSTS_PACKAGE = __name__.rsplit(".", 2)[0]


class Loader(Protocol):
    """The code that takes over one web UI's checkpoint loader, and hands each switch to the `SwitchTransaction`."""

    choices: choices.Choices

    def prepare(self) -> bool:
        """Runs at each start of the page. False if this version of the web UI must load by itself."""

    def wrappers(self) -> Iterable[Wrapper]:
        """Outside a switch of our own, and in other threads, each wrapped function behaves as it always did."""

    def before_process(self, original: Function, runner: Any, p: Any) -> Any:
        """Wraps the scripts' `before_process`, which is the first sign of a request for images."""

    def generating(self) -> AbstractContextManager[None]:
        """Surrounds each `process_images_inner`."""


class Adapter:
    """Everything that Warmload keeps in a web UI. What differs between web UIs is in `spec` and `loader`."""

    def __init__(self, spec: HostSpec) -> None:
        self.spec = spec
        self.service = Service()
        self.hashes = Hashes(self.service, retitles_selection=spec.retitles_selection)
        self.infotexts = infotexts.Infotexts(self.hashes, self.service.log)
        self.host = WebUiHost(spec.name, spec.extensions, self.service, self.hashes)
        self.host.sorts_choices = spec.dropdown_is_sorted
        self.host.pairs_vaes_by_name = spec.pairs_vaes_by_name
        self.host.keeps_loras_across_switches = spec.keeps_loras_across_switches
        self.host.advice = spec.advice
        self.patches = Patches()
        self.transaction: SwitchTransaction[Any] = SwitchTransaction(self.host.manager, self.hashes, self.read_settings)
        self.jobs = jobs.Jobs(spec, self.host.manager, self.host.foresight)
        self.add_ons = AddOnReaders(self.host.manager, self.jobs, lambda: self.transaction.current is not None)
        self._job_steps = JobSteps(spec, self.service)
        self._job_patches = Patches()  # Around the others, since they wrap some of the same functions.
        self.loader: Loader = pkgutil.resolve_name(f"{_HOSTS_PACKAGE}.{spec.loader}")(self)
        self.host.select_entry, self.host.loads_on_selection = self.loader.choices.select, self.loader.choices.LOADS

    def install(self) -> None:
        """Takes over the checkpoint loader and registers the callbacks. Safe to repeat."""
        self.host.limitations = []
        wrappers = list(self.transaction.timer.wrappers())
        if loads := self.loader.prepare():
            wrappers += [
                *self.loader.wrappers(),
                (hashes, "sha256", self.hashes.sha256),
                (timer.Timer, "record", self.transaction.timer.record_step),
                (processing, "process_images_inner", self._generate),
            ]
            if self.has(infotexts.SEAMS, "sampling waits for a new file's hash"):
                self.infotexts.install(self.patches)
        if self.has(foresight.SEAMS, "a job's next checkpoint is not read ahead"):
            wrappers += self.host.foresight.wrappers()
        if self.has(choices.SEAMS, "an API client may not hear of a refusal"):
            wrappers += self.loader.choices.wrappers()
            wrappers.append((scripts.ScriptRunner, "before_process", self._before_process))
            script_callbacks.on_app_started(self.loader.choices.app_started)
        for owner, name, handler in wrappers:
            self.patches.wrap(owner, name, handler)
        for owner, name, handler in self._job_wrappers() if loads else ():
            self._job_patches.wrap(owner, name, handler)
        forget_sources()
        self.read_settings()
        STALL_LIMIT.is_interrupted = lambda: bool(shared.state.job and getattr(shared.state, "interrupted", False))
        script_callbacks.on_ui_settings(lambda: settings.register(self._apply_settings))
        web.register(self.host.manager, self.spec.dropdown)

    def uninstall(self) -> None:
        """Gives the loader back."""
        self.host.manager.stop()
        with self.transaction.lock:
            self.infotexts.settle()
            self._job_patches.undo()
            self.patches.undo()

    def has(self, seams: Seams, or_else: str) -> bool:
        """Whether the seams are as we know them. If not, the user is told what follows from that."""
        if difference := first_difference(seams):
            name = self.spec.name
            notice = f"This {name} differs from the versions that Warmload knows ({difference}), so {or_else}."
            self.host.limitations.append(notice)
            logger.warning(notice)
        return difference is None

    def read_settings(self) -> None:
        service = self.service
        service.store.is_enabled, service.afterwards.may_read = settings.is_enabled(), settings.reads_ahead()
        if not service.store.is_enabled:  # The web UI may load any file meanwhile.
            service.loaded = {}
        self.host.settings_problems = apply(settings.values(), service, self.host.folders(), self.spec.name)
        if self.spec.memory_manager is not None:
            self._leave_pinned_ram_to_host(self.spec.memory_manager)

    def _job_wrappers(self) -> Iterator[Wrapper]:
        yield hashes, "sha256", self.add_ons.sha256
        if hasattr(upscalers := sys.modules.get("modules.modelloader"), "load_spandrel_model"):
            yield upscalers, "load_spandrel_model", self.add_ons.load_upscaler
        if self.has(jobs.SEAMS, "jobs are not timed, and their add-ons are not read ahead"):
            yield from self.jobs.wrappers()
            yield from self._job_steps.wrappers()

    def _apply_settings(self) -> None:
        self.read_settings()
        if not self.service.store.is_enabled:
            self.service.prefetcher.cancel()
        elif not self.service.reads_ahead:
            self.service.prefetcher.cancel(lambda job: job.priority not in (Priority.PRELOAD, Priority.PIN))
        self.service.store.refresh_budget()

    def _leave_pinned_ram_to_host(self, memory_manager: str) -> None:
        """A host that swaps through pinned memory needs it more."""
        manager = sys.modules.get(memory_manager)
        host_pins = getattr(manager, "PIN_SHARED_MEMORY", False) or getattr(manager, "MAX_PINNED_MEMORY", 0) > 0
        if host_pins and locking.LOCKS_ARE_SCARCE:
            self.service.locking.give_up()

    def _before_process(self, original: Function, runner: Any, p: Any) -> Any:
        return self.loader.before_process(partial(self.loader.choices.before_process, original), runner, p)

    def _generate(self, original: Function, p: Any, *args: Any, **kwargs: Any) -> Any:
        self.host.manager.checkup.give_way()
        self._apply_settings()
        self.service.locking.before_job(_pixels_at_once(p))
        with (
            self.jobs.generating(p),
            self.add_ons.serving(),
            self.loader.generating(),
            self.infotexts.generating(p),
            self.host.foresight.generating(p),
        ):
            return original(p, *args, **kwargs)


def _pixels_at_once(request: Any) -> float:
    def number(name: str) -> float:
        return float(getattr(request, name, None) or 1)

    pixels = number("width") * number("height")
    if getattr(request, "enable_hr", False):
        pixels = max(pixels * number("hr_scale") ** 2, max(number("hr_resize_x"), number("hr_resize_y")) ** 2)
    return pixels * number("batch_size")


@cache
def adapter_for(spec: HostSpec) -> Adapter:
    return Adapter(spec)
