"""The web UI's own steps in a job's timeline: extensions, LoRAs, the prompt, and moves between RAM and VRAM."""

import importlib
import sys
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from ...manager.service import Service
from ...timing.report import EXTENSION, HOST
from ...timing.timeline import ENCODE, MERGE, MOVE
from ..patches import Function, Patches, Wrapper
from ..specs import HostSpec
from .phases import extension_of

_MERGING = "Merge LoRAs"
_SCRIPTS_BEFORE_SAMPLING = {
    *("before_process", "process", "before_process_batch", "after_extra_networks_activate", "process_batch"),
    "process_before_every_sampling",
}


class JobSteps:
    """A step that this web UI lacks, or has under another name, counts as not attributed."""

    def __init__(self, spec: HostSpec, service: Service) -> None:
        self._spec = spec
        self._service = service
        self._log = service.jobs
        self._while_merging = Patches()
        self._merged: tuple[list[object], object] = ([], None)  # A1111's LoRAs, and the load that they went into.

    def wrappers(self) -> Iterator[Wrapper]:
        steps: dict[str, Function] = {
            "modules.scripts:ScriptRunner.ordered_scripts": self._ordered_scripts,
            "modules.extra_networks:activate": self._activate,
            "modules.sd_samplers_common:Sampler.callback_state": self._after_step,
            "modules.processing:StableDiffusionProcessing.get_conds_with_caching": partial(
                self._timed, "Encode the prompt", ENCODE
            ),
        }
        if self._spec.memory_manager is not None:
            moving = partial(self._timed, "Move weights between RAM and VRAM", MOVE)
            steps[f"{self._spec.memory_manager}:load_models_gpu"] = moving
            steps["backend.patcher.lora:LoraLoader.refresh"] = partial(self._timed, _MERGING, MERGE)
            steps[f"{self._spec.patcher_module}:ModelPatcher.patch_weight_to_device"] = self._patch_weight
        for place, handler in steps.items():
            module, _, path = place.partition(":")
            *classes, name = path.split(".")
            owner: object = importlib.import_module(module) if module == "modules.scripts" else sys.modules.get(module)
            for each in classes:
                owner = getattr(owner, each, None)
            if hasattr(owner, name):
                yield owner, name, handler

    def _timed(self, name: str, kind: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._log.span(name, kind):
            return original(*args, **kwargs)

    def _patch_weight(self, original: Function, patcher: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        if key not in patcher.patches:
            return original(patcher, key, *args, **kwargs)
        return self._timed(_MERGING, MERGE, original, patcher, key, *args, **kwargs)

    def _ordered_scripts(self, original: Function, runner: Any, method_name: str) -> Any:
        scripts = original(runner, method_name)
        return self._each_timed(scripts) if self._log.running and method_name in _SCRIPTS_BEFORE_SAMPLING else scripts

    def _each_timed(self, scripts: list[Any]) -> Iterator[Any]:
        for script in scripts:
            with self._log.span(*_step_of(str(script.filename))):
                yield script

    def _activate(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = self._timed("Fit the LoRAs to the model", HOST, original, *args, **kwargs)
        networks = sys.modules.get("networks")
        if self._spec.patcher is None and hasattr(networks, "network_apply_weights"):
            self._time_merging_in_a1111(networks)
        return result

    def _time_merging_in_a1111(self, networks: Any) -> None:
        """Each layer merges as it runs, so the first step holds most of it. Timing them all is not free."""
        wanted: list[object] = [(n.name, n.te_multiplier, n.unet_multiplier) for n in networks.loaded_networks]
        before, self._merged = self._merged, (wanted, [each.started_at for each in self._service.log.reports[:1]])
        if before != self._merged and (wanted or before[0]):
            self._while_merging.wrap(networks, "network_apply_weights", partial(self._timed, _MERGING, MERGE))

    def _after_step(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._while_merging.undo()
        return original(*args, **kwargs)


@lru_cache(maxsize=256)
def _step_of(script_file: str) -> tuple[str, str]:
    owner = extension_of(script_file)
    return (f"Run the extension {owner}", EXTENSION) if owner else ("Run the web UI's own scripts", HOST)
