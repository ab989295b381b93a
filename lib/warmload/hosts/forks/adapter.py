"""The part of an adapter that Forge, reForge and Neo share."""

import gc
import importlib
import sys
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from modules import hashes, processing, script_callbacks, sd_models, timer
from torch import Tensor

from ...timing.report import HASH
from ..patches import Function, Wrapper
from ..webui import settings
from ..webui.adapter import WebUiAdapter
from ..webui.hashes import Hashes
from ..webui.seams import PRESENT, Seams
from . import blueprint as blueprints
from . import readers
from .build import Build
from .switch import Rehearsal, Switch
from .uploads import Uploads, weights_of

_SHARED_SEAMS: Seams = {
    "modules.hashes": {"sha256": "filename, title, use_addnet_hash", "sha256_from_cache": "filename, title, ..."},
    "modules.processing": {"process_images_inner": "p, ..."},
    "modules.script_callbacks": {"model_loaded_callback": PRESENT},
    "modules.timer": {"Timer.record": "self, category, ..."},
}
_PINNED_RAM_IS_SCARCE = sys.platform == "win32"


class _ThisThread(threading.local):
    switch: Switch | None = None
    build: Build


class ForkAdapter(WebUiAdapter):
    """Forks change weekly, so each level of help is given only if its seams are as we know them."""

    READ_SEAMS: ClassVar[Seams]
    REUSE_SEAMS: ClassVar[Seams]
    MEMORY_MANAGER: ClassVar[str]

    def __init__(self) -> None:
        super().__init__(Hashes(retitles_selection=False))
        self._here = _ThisThread()
        self._uploads = Uploads(self.service.log)
        self._no_reuse: str | None = None
        self._rehearsals_work = False  # One has agreed with what the host then built.

    @abstractmethod
    def _loader_wrappers(self) -> Iterable[Wrapper]: ...

    def _wrappers(self) -> Iterator[Wrapper]:
        if self._has(readers.GUARD_SEAMS, "it may rename a file that it fails to read"):
            readers.stop_renaming()
        if not self._has(_SHARED_SEAMS, "it loads by itself") or not self._has(self.READ_SEAMS, "it loads by itself"):
            return
        can_reuse = self._has(self.REUSE_SEAMS, "files are read fast and kept warm, but each model is built anew")
        self._no_reuse = None if can_reuse else f"this version of {self.NAME} differs from the ones Warmload knows"
        yield from self._loader_wrappers()
        yield hashes, "sha256", self._hashes.sha256
        yield timer.Timer, "record", self._timer.record_step
        yield script_callbacks, "model_loaded_callback", self._announce_model
        yield processing, "process_images_inner", self._generate
        if self._has({self.MEMORY_MANAGER: {"load_models_gpu": "models, ..."}}, "uploads to the GPU are not timed"):
            yield importlib.import_module(self.MEMORY_MANAGER), "load_models_gpu", self._uploads.load_models_gpu

    def _read_settings(self) -> None:
        super()._read_settings()
        self._leave_pinned_ram_to_host()

    def _leave_pinned_ram_to_host(self) -> None:
        """Windows pins about half of RAM at most, and a host that swaps through pinned memory needs that more."""
        manager, cache = sys.modules.get(self.MEMORY_MANAGER), self.service.cache
        host_pins = getattr(manager, "PIN_SHARED_MEMORY", False) or getattr(manager, "MAX_PINNED_MEMORY", 0) > 0
        pinned_so_far, cache.may_pin = cache.may_pin, not (host_pins and _PINNED_RAM_IS_SCARCE)
        if pinned_so_far and not cache.may_pin:
            cache.clear()

    def _running_weights(self) -> Iterable[Tensor]:
        return weights_of(sd_models.model_data.sd_model)

    def _stands_aside(self) -> bool:
        return self._here.switch is not None or not settings.is_enabled()

    @contextmanager
    def _switching(self, info: Any, modules: Sequence[str] = ()) -> Iterator[Switch]:
        with self._recording(info, modules) as recorder:
            switch = self._here.switch = Switch(info, recorder, self.service, self._hashes)
            self._here.build = Build(switch)
            try:
                with self._hashes.deferred(), _no_automatic_collections():
                    yield switch
            finally:
                del self._here.switch, self._here.build
                recorder.settle_source()

    def _own_switch(self) -> Switch | None:
        switch = self._here.switch
        return switch if switch is not None and switch.files and not switch.is_done else None

    def _unless_others_take_part(self, rehearsal: Rehearsal, *functions: tuple[Any, str, Any]) -> Rehearsal | str:
        """An overwrite would pass by whatever another extension has wrapped around these functions."""
        if self._no_reuse is not None:
            return self._no_reuse
        if any(self._patches.is_replaced_by_others(*function) for function in functions):
            return "another extension takes part in loading"
        return rehearsal

    def _announce_model(self, original: Function, model: Any) -> Any:
        switch = self._here.switch
        if switch is None or switch.is_done:
            return original(model)
        self._rehearsals_work |= isinstance(blueprints.attached_to(model), blueprints.Blueprint)
        self._uploads.expect(model, switch.recorder)
        self._hashes.no_more_bytes(switch.info.filename)
        self._hashes.catch_up(model)  # Extensions' callbacks are next, and may want the hash.
        switch.recorder.mark("Finish the hash", kind=HASH)
        switch.is_done = True
        with self._hashes.deferred(False):
            return original(model)

    def _generate(self, original: Function, p: Any, *args: Any, **kwargs: Any) -> Any:
        self._apply_settings()
        if hasattr(model := sd_models.model_data.sd_model, "sd_checkpoint_info"):
            self._wait_for_hash(model)
        with self.host.foresight.generating(p):
            return original(p, *args, **kwargs)


@contextmanager
def _no_automatic_collections() -> Iterator[None]:
    """A switch's many short-lived objects would set off a scan of the whole heap, as long as the switch itself."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
