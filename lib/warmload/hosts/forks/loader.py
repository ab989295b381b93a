"""The part of a loader that Forge, reForge and Neo share."""

import gc
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from modules import script_callbacks, sd_models
from torch import nn

from ...manager.service import Service
from ...timing.recorder import Recorder
from ..patches import Function, Wrapper
from ..webui import offload
from ..webui.adapter import Adapter
from ..webui.choices import Choices
from ..webui.hashes import Hashes
from ..webui.seams import PRESENT, Seams
from ..webui.transaction import SwitchCall, SwitchTransaction
from . import blueprint as blueprints
from . import controlnets, detection, lora_changes, readers
from .placement import MANAGER_SEAMS, Placement
from .switch import ForkSwitch, Rehearsal
from .uploads import Uploads

HostFunction = tuple[Any, str, Any]  # The module that it is called through, its name, and the module that defines it.

_SHARED_SEAMS: Seams = {
    "modules.hashes": {"sha256": "filename, title, use_addnet_hash", "sha256_from_cache": "filename, title, ..."},
    "modules.processing": {"process_images_inner": "p, ..."},
    "modules.script_callbacks": {"model_loaded_callback": PRESENT},
    "modules.timer": {"Timer.record": "self, category, ..."},
}


class ForkLoader:
    """The base of the forks' `Loader`s. Forks change weekly, so each level of help has its own seams."""

    def __init__(self, adapter: Adapter) -> None:
        assert adapter.spec.patcher is not None
        assert adapter.spec.memory_manager is not None
        self.choices = Choices()
        self.why_no_reuse: str | None = None
        self._adapter = adapter
        self._transaction: SwitchTransaction[ForkSwitch] = adapter.transaction
        self._patcher = adapter.spec.patcher
        self._memory_manager = adapter.spec.memory_manager
        self._uploads = Uploads(adapter.service.log, _before_first_use)
        self._sees_uploads = False
        if adapter.spec.copies_whole_controlnets:
            adapter.add_ons.is_adopted = partial(controlnets.will_adopt, self._memory_manager)
        self._may_use_gpu = False
        self._rehearsals_work = False  # One has agreed with what the host then built.

    def prepare(self) -> bool:
        has, spec = self._adapter.has, self._adapter.spec
        if has(readers.GUARD_SEAMS, "it may rename a file that it fails to read"):
            readers.stop_renaming()
        if not has(_SHARED_SEAMS, "it loads by itself") or not has(spec.seams, "it loads by itself"):
            return False
        without_reuse = "files are read fast and kept warm, but each model is built anew"
        upload_seams = {self._memory_manager: {"load_models_gpu": "models, ..."}}
        self._sees_uploads = has(upload_seams, f"{without_reuse}, and uploads to the GPU are not timed")
        can_reuse = self._sees_uploads and has(spec.reuse_seams, without_reuse)
        self.why_no_reuse = None if can_reuse else f"this version of {spec.name} differs from the ones Warmload knows"
        placement_seams = {self._memory_manager: MANAGER_SEAMS}
        self._may_use_gpu = can_reuse and has(placement_seams, "a new model goes to the GPU by way of RAM")
        return True

    def wrappers(self) -> Iterator[Wrapper]:
        yield script_callbacks, "model_loaded_callback", self._announce_model
        yield from detection.wrappers()
        copies_all = self._adapter.spec.copies_whole_controlnets
        yield from controlnets.wrappers(self._adapter.add_ons.of_controlnets, copies_all=copies_all)
        if self._sees_uploads:
            yield importlib.import_module(self._memory_manager), "load_models_gpu", self._uploads.load_models_gpu
        unload_seams = {self._memory_manager: {"LoadedModel.model_unload": "self, ..."}}
        if self._adapter.has(unload_seams, "the cache gives way only while weights come back into RAM, not before"):
            yield importlib.import_module(self._memory_manager).LoadedModel, "model_unload", self._unload
        module = str(self._adapter.spec.patcher_module)
        changes_by_way_of_ram = self._patcher.changes_loras_in_ram and self.why_no_reuse is None
        if changes_by_way_of_ram and self._adapter.has({module: lora_changes.SEAMS}, "new LoRAs move a model to RAM"):
            yield importlib.import_module(module).ModelPatcher, "partially_load", lora_changes.partially_load

    def _unload(self, original: Function, loaded: Any, *args: Any, **kwargs: Any) -> Any:
        asked = args[0] if args else kwargs.get("avoid_model_moving", kwargs.get("memory_to_free"))
        if asked is not True and isinstance(module := getattr(loaded.model, "model", None), nn.Module):
            offload.make_room(self._adapter.service.store, module, at_most_bytes=asked or None)
        return original(loaded, *args, **kwargs)

    def before_process(self, original: Function, runner: Any, p: Any) -> Any:
        return original(runner, p)

    @contextmanager
    def generating(self) -> Iterator[None]:
        yield

    def _begin(self, call: SwitchCall[Any], recorder: Recorder, service: Service, hashes: Hashes) -> ForkSwitch:
        is_retry = service.store.is_suspended  # Memory has run out, perhaps on the GPU.
        placement = Placement(self._memory_manager, may_use_gpu=self._may_use_gpu and not is_retry)
        return ForkSwitch(call, recorder, service, hashes, patcher=self._patcher, placement=placement)

    def _own_switch(self) -> ForkSwitch | None:
        """This thread's switch, from the opening of its files until its model is whole."""
        switch = self._transaction.current
        return switch if switch is not None and switch.files and not switch.is_done else None

    def _plan(self, switch: ForkSwitch, outgoing: Any, rehearsal: Rehearsal, bypassed: Iterable[HostFunction]) -> None:
        """An overwrite would pass by whatever another extension has wrapped around the `bypassed` functions."""
        obstacle = self.why_no_reuse
        if obstacle is None and any(self._adapter.patches.is_replaced_by_others(*function) for function in bypassed):
            obstacle = "another extension takes part in loading"
        switch.plan(obstacle or rehearsal, outgoing, is_trusted=self._rehearsals_work)

    def _announce_model(self, original: Function, model: Any) -> Any:
        switch = self._transaction.current
        if switch is None or switch.is_done:
            return original(model)
        self._rehearsals_work |= isinstance(blueprints.attached_to(model), blueprints.Blueprint)
        self._uploads.expect(model, switch.recorder)
        switch.hashes.no_more_bytes(switch.info.filename)
        switch.hashes.label(model)
        switch.is_done = True
        with switch.hashes.deferred(False):
            return original(model)


def _before_first_use(patcher: Any) -> None:
    if isinstance(blueprint := blueprints.attached_to(sd_models.model_data.sd_model), blueprints.Blueprint):
        blueprint.before_first_use(patcher)


@contextmanager
def skipping_collections() -> Iterator[None]:
    """Around the host's loader. Each takes as long as a whole overwrite, and would find no weights to free."""
    sd_models.gc = SimpleNamespace(**vars(gc) | {"collect": lambda *args: 0})
    try:
        yield
    finally:
        sd_models.gc = gc
