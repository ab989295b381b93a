"""Takes over Forge's checkpoint loader. Every way of switching ends in `forge_model_reload`."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from modules import processing, sd_models
from torch import nn

from ...formats.foreign import is_safetensors
from ...loader.retry import retrying_with_room
from ...timing.report import BUILD
from ..forks import blueprint as blueprints
from ..forks import sharded
from ..forks.adapter import ForkAdapter
from ..forks.design import Design
from ..forks.overwrite import overwrite
from ..forks.placeholders import Placeholders
from ..forks.readers import uncovering_read_errors
from ..forks.switch import Rehearsal, Switch
from ..patches import Function, Wrapper
from ..webui import settings
from ..webui.seams import PRESENT, Seams
from .prefetch import SelectionReader
from .rehearsal import LOADER, rehearse, require_some_modules
from .selection import Selection, selected_info

Parameters = dict[str, Any]  # A selection, as Forge keeps it.

_UTILS = "backend.utils"
_ENTRY = "modules_forge.main_entry"
_SELECTION_SEAMS: Seams = {
    _ENTRY: {"refresh_model_loading_parameters": "...", "make_checkpoint_manager_ui": ""},
    "modules.processing": {"need_global_unload": PRESENT},
}
_MODULE_LIST_SEAMS: Seams = {_ENTRY: {"find_files_with_extensions": "base_path, extensions"}}
_KNOWN_PARAMETERS = {"checkpoint_info", "additional_modules"}
_PLAIN_WORDS = {"vae": "VAE", "unet": "diffusion model", "transformer": "diffusion model"}


class ForgeAdapter(ForkAdapter):
    NAME = "Forge"
    EXTENSIONS = (*ForkAdapter.EXTENSIONS, ".gguf")
    DROPDOWN = ".model_selection"
    MEMORY_MANAGER = "backend.memory_management"
    READ_SEAMS: ClassVar[Seams] = {
        "modules.sd_models": {"forge_model_reload": "...", "forge_loader": PRESENT, "FakeInitialModel": PRESENT},
        "modules.processing": {"forge_model_reload": PRESENT},
        _UTILS: {"load_torch_file": "ckpt, ..."},
        LOADER: {"load_torch_file": PRESENT, "forge_loader": "sd, ..."},
    }
    LOADER_SEAMS: ClassVar[Seams] = {
        "modules.sd_models": {"forge_model_reload": ""},
        "modules.processing": {"apply_circular_forge": PRESENT},
        LOADER: {
            "forge_loader": "sd, additional_state_dicts",
            "split_state_dict": "...",
            "load_huggingface_component": "guess, component_name, ...",
        },
    }
    REUSE_SEAMS: ClassVar[Seams] = {
        **LOADER_SEAMS,
        MEMORY_MANAGER: {"current_loaded_models": PRESENT, "unload_all_models": ""},
        "backend.patcher.base": {"ModelPatcher.forge_unpatch_model": "self, target_device"},
        "backend.patcher.lora": {"LoraLoader.refresh": "self, lora_patches, offload_device, force_refresh"},
    }

    def __init__(self) -> None:
        super().__init__()
        self.host.pairs_vaes_by_name = False  # It still has the function, but never calls it.
        self._selection = Selection(self.service)
        self._selection_reader = SelectionReader(self.service, self.host)
        self._split_in_force: object = None

    def _loader_wrappers(self) -> Iterator[Wrapper]:
        loader = importlib.import_module(LOADER)
        yield sd_models, "forge_model_reload", self._reload
        yield processing, "forge_model_reload", self._reload
        yield sd_models, "forge_loader", self._make_model
        yield loader, "load_torch_file", self._load_torch_file
        if self._no_reuse is None:
            yield loader, "load_huggingface_component", self._build_component
        if self._has(_MODULE_LIST_SEAMS, "a text encoder in shards is not listed"):
            yield importlib.import_module(_ENTRY), "find_files_with_extensions", sharded.list_modules
        if self._has(_SELECTION_SEAMS, "reading starts at Generate and not on selection"):
            entry = importlib.import_module(_ENTRY)
            yield entry, "refresh_model_loading_parameters", self._select
            yield entry, "make_checkpoint_manager_ui", self._make_dropdown

    # On selection

    def _make_dropdown(self, original: Function) -> Any:
        result = original()
        if (dropdown := getattr(importlib.import_module(_ENTRY), "ui_checkpoint", None)) is not None:
            self._selection.watch(dropdown)
        return result

    def _select(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = self._selection.refresh(original, *args, **kwargs)
        if selected_info() is None or not settings.is_enabled() or _selection_is_loaded():
            self._selection_reader.cancel()
        else:
            self._read_settings()
            self._selection_reader.start(selected_info(), _modules_of(sd_models.model_data.forge_loading_parameters))
        return result

    # On Generate

    def _reload(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._one_switch_at_a_time:
            if self._stands_aside() or selected_info() is None or _selection_is_loaded():
                return original(*args, **kwargs)
            parameters, reload = sd_models.model_data.forge_loading_parameters, partial(original, *args, **kwargs)
            return retrying_with_room(partial(self._switch, parameters, reload), self.service.cache)

    def _switch(self, parameters: Parameters, reload: Function) -> Any:
        data, modules = sd_models.model_data, _modules_of(parameters)
        with self._switching(parameters["checkpoint_info"], modules) as switch:
            switch.open(modules, importlib.import_module(_UTILS).load_torch_file)
            switch.plan(self._rehearsal(parameters), _running_model(), is_trusted=self._rehearsals_work)
            require_some_modules(switch)
            switch.let_go()
            try:
                if switch.reused is not None:
                    data.sd_model = None  # The host now has nothing to unload or collect.
                    if self._split_in_force not in (None, self._wanted_split()):
                        importlib.import_module(self.MEMORY_MANAGER).unload_all_models()
                with _as_if_still_selected(parameters):
                    result = reload()
            except BaseException:
                if not switch.is_done:  # The host would believe the previous model loaded, and crash on going back.
                    blueprints.detach(switch.reused)
                    data.sd_model, data.forge_hash = sd_models.FakeInitialModel(), ""
                raise
            self._selection_reader.running_architecture = switch.contents.architecture
            return result

    def _generate(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._split_in_force = self._wanted_split()
        return super()._generate(original, *args, **kwargs)

    def _wanted_split(self) -> object:
        """The settings GPU Weights and Swap Location. After a load, Forge takes it that they have been applied."""
        manager = importlib.import_module(self.MEMORY_MANAGER)
        return [getattr(manager, name, None) for name in ("current_inference_memory", "PIN_SHARED_MEMORY")]

    def _rehearsal(self, parameters: Parameters) -> Rehearsal | str:
        loader = importlib.import_module(LOADER)
        return self._unless_others_take_part(
            partial(self._rehearse, parameters),
            (sd_models, "forge_loader", loader),
            (loader, "split_state_dict", loader),
            (loader, "load_huggingface_component", loader),
            _reader(),
        )

    def _rehearse(self, parameters: Parameters, switch: Switch, placeholders: Placeholders) -> Design:
        design = rehearse(switch)
        others = {key: str(value) for key, value in parameters.items() if key not in _KNOWN_PARAMETERS}
        design.traits["storage precision"] = (others, self._deciding_dtypes(design))
        return design

    def _deciding_dtypes(self, design: Design) -> object:
        """Forge follows a file's precision only if that is fp8."""
        return {part: [d for d in dtypes if d.itemsize == 1] for part, dtypes in design.main_dtypes().items()}

    # Steps within a switch

    def _make_model(self, original: Function, sd: Any, *args: Any, **kwargs: Any) -> Any:
        switch = self._own_switch()
        modules = (args[0] if args else kwargs.get("additional_state_dicts")) or []
        if switch is None or list(dict.fromkeys([sd, *modules])) != list(switch.files):
            return original(sd, *args, **kwargs)
        if switch.reused is not None:
            return self._overwrite(switch)
        with self._here.build.noting_options(), uncovering_read_errors():
            model = original(sd, *args, **kwargs)
        self._here.build.adopt(model)
        return model

    def _overwrite(self, switch: Switch) -> Any:
        return overwrite(switch)

    def _load_torch_file(self, original: Function, ckpt: Any, *args: Any, **kwargs: Any) -> Any:
        switch, host_reader = self._own_switch(), partial(original, ckpt, *args, **kwargs)
        if switch is None or ckpt not in switch.files or args or kwargs.keys() - {"return_metadata", "safe_load"}:
            return sharded.read(ckpt, **kwargs) if sharded.is_alias(ckpt) else host_reader()
        file = switch.files[ckpt]
        if switch.placeholders is not None:
            tensors = switch.placeholders.of(file)
        else:
            is_shared = self._patches.is_replaced_by_others(*_reader())
            tensors = self._here.build.tensors_for(ckpt, host_reader, must_call_host=is_shared)
        if not kwargs.get("return_metadata") or isinstance(tensors, tuple):
            return tensors
        metadata = dict(file.load.header.metadata) if file.load is not None and is_safetensors(ckpt) else None
        return tensors, metadata or None  # Neo's quantised formats are described there.

    def _build_component(self, original: Function, guess: Any, component_name: str, *args: Any, **kwargs: Any) -> Any:
        switch = self._own_switch()
        if switch is None:
            return original(guess, component_name, *args, **kwargs)
        if not self._here.build.modules:
            switch.recorder.mark("Sort the weights into parts", kind=BUILD)
        component = original(guess, component_name, *args, **kwargs)
        if isinstance(component, nn.Module):
            self._here.build.modules[component_name] = component
        kind = component_name.rstrip("_23").replace("_", " ")
        switch.recorder.mark(f"Build the {_PLAIN_WORDS.get(kind, kind)}", kind=BUILD)
        return component


def _reader() -> tuple[Any, str, Any]:
    return importlib.import_module(LOADER), "load_torch_file", importlib.import_module(_UTILS)


@contextmanager
def _as_if_still_selected(parameters: Parameters) -> Iterator[None]:
    """A choice made while the file was read is for the next job, as it is without us."""
    data = sd_models.model_data
    latest, data.forge_loading_parameters = data.forge_loading_parameters, parameters
    try:
        yield
    finally:
        if data.forge_loading_parameters is parameters:
            data.forge_loading_parameters = latest


def _running_model() -> Any:
    model = sd_models.model_data.sd_model
    return model if hasattr(model, "forge_objects") else None


def _modules_of(parameters: Parameters) -> list[str]:
    return list(parameters.get("additional_modules") or [])


def _selection_is_loaded() -> bool:
    data = sd_models.model_data
    return bool(data.forge_hash == str(data.forge_loading_parameters))


ADAPTER = ForgeAdapter()
