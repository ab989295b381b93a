"""Takes over Forge's checkpoint loader. Every way of switching ends in `forge_model_reload`."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from modules import processing, sd_models

from ...formats.modules import require_fitting_modules
from ...manager.outlook import Choice
from ..forks import blueprint as blueprints
from ..forks import sharded
from ..forks.design import Design, main_dtypes
from ..forks.loader import ForkLoader, HostFunction, skipping_collections
from ..forks.placeholders import PartWeights, Placeholders, metadata_of
from ..forks.readers import uncovering_read_errors
from ..forks.switch import ForkSwitch
from ..patches import Function, Wrapper
from ..webui import settings
from ..webui.adapter import Adapter
from ..webui.listing import listed_name, path_of, path_of_module
from ..webui.seams import PRESENT, Seams
from ..webui.transaction import SwitchCall
from .rehearsal import LOADER, rehearse, require_some_modules
from .selection import Selection, selected_info
from .shelf import Component, Shelf

Parameters = dict[str, Any]  # A selection, as Forge keeps it.

_UTILS = "backend.utils"
_ENTRY = "modules_forge.main_entry"
_SELECTION_SEAMS: Seams = {
    _ENTRY: {"refresh_model_loading_parameters": "..."},
    "modules.processing": {"need_global_unload": PRESENT},
}
_MODULE_LIST_SEAMS: Seams = {_ENTRY: {"find_files_with_extensions": "base_path, extensions"}}
_KNOWN_PARAMETERS = {"checkpoint_info", "additional_modules"}


def _fp8_dtypes(weights: PartWeights) -> object:
    """Forge follows a file's precision only if that is fp8."""
    return [dtype for dtype in main_dtypes(weights) if dtype.itemsize == 1]


@dataclass(frozen=True)
class ForgeVariant:
    """Where a web UI with Forge's loader does otherwise. The defaults are Forge's own."""

    prepare: Callable[[], None] = lambda: None  # Runs at each start of the page, whatever the seams are like.
    deciding_dtypes: Callable[[PartWeights], object] = _fp8_dtypes  # The stored ones that construction depends on.
    arguments_set_by_parts: tuple[str, ...] = ()  # The `dynamic_args` that constructing a diffusion model sets.
    reads_wan_vae: bool = False
    traits_of_path: Callable[[str], dict[str, object]] = lambda filename: {}
    overwrite: Callable[[ForkSwitch], Any] = ForkSwitch.overwrite
    reuse_wrappers: Callable[[], Iterable[Wrapper]] = tuple  # Needed only while models may be overwritten.


class ForgeLoader(ForkLoader):
    """The `Loader` for Forge and Neo, which load nothing until Generate."""

    choices: Selection

    def __init__(self, adapter: Adapter, variant: ForgeVariant | None = None) -> None:
        super().__init__(adapter)
        self.choices = Selection(adapter.service)
        self._variant = variant or ForgeVariant()
        self._split_in_force: object = None
        self._shelf = Shelf(self._variant.deciding_dtypes, self._variant.arguments_set_by_parts)

    def prepare(self) -> bool:
        self._variant.prepare()
        return super().prepare()

    def wrappers(self) -> Iterator[Wrapper]:
        loader = importlib.import_module(LOADER)
        yield sd_models, "forge_model_reload", self._reload
        yield processing, "forge_model_reload", self._reload
        yield sd_models, "forge_loader", self._make_model
        yield loader, "load_torch_file", self._load_torch_file
        if self.why_no_reuse is None:
            yield loader, "load_huggingface_component", self._build_component
            yield from self._variant.reuse_wrappers()
        if self._adapter.has(_MODULE_LIST_SEAMS, "a text encoder in shards is not listed"):
            yield importlib.import_module(_ENTRY), "find_files_with_extensions", sharded.list_modules
        if self._adapter.has(_SELECTION_SEAMS, "reading starts at Generate and not on selection"):
            yield importlib.import_module(_ENTRY), "refresh_model_loading_parameters", self._select
        yield from super().wrappers()

    @contextmanager
    def generating(self) -> Iterator[None]:
        self._split_in_force = self._wanted_split()
        with super().generating():
            yield

    # On selection

    def _select(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = self.choices.refresh(original, *args, **kwargs)
        manager, info = self._adapter.host.manager, selected_info()
        if info is None or not settings.is_enabled() or _selection_is_loaded():
            manager.read_selection(None)
        else:
            self._adapter.read_settings()
            modules = _modules_of(sd_models.model_data.forge_loading_parameters)
            manager.read_selection(Choice(listed_name(info), (path_of(info), *map(path_of_module, modules))))
        return result

    # On Generate

    def _reload(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._transaction.lock:
            if not settings.is_enabled():
                self._adapter.service.held_files = frozenset()
            if self._transaction.stands_aside or selected_info() is None or _selection_is_loaded():
                return original(*args, **kwargs)
            parameters = sd_models.model_data.forge_loading_parameters
            # Nothing is restored or shown: the job fails with the error, and the next one loads the selection.
            call = SwitchCall(
                parameters["checkpoint_info"],
                begin=self._begin,
                check=partial(self._check, parameters),
                apply=partial(self._apply, parameters, partial(original, *args, **kwargs)),
                discard=_discard,
                modules=_modules_of(parameters),
            )
            return self._transaction.run(call)

    def _check(self, parameters: Parameters, switch: ForkSwitch) -> None:
        loader = importlib.import_module(LOADER)
        switch.open(switch.call.modules, importlib.import_module(_UTILS).load_torch_file)
        checkpoint, *modules = (file.load.file for file in switch.files.values())
        require_fitting_modules(checkpoint, modules, reads_wan_vae=self._variant.reads_wan_vae)
        bypassed = (
            (sd_models, "forge_loader", loader),
            (loader, "split_state_dict", loader),
            (loader, "load_huggingface_component", loader),
            _reader(),
        )
        self._plan(switch, _running_model(), partial(self._rehearse, parameters), bypassed)
        require_some_modules(switch)

    def _apply(self, parameters: Parameters, forge_model_reload: Function, switch: ForkSwitch) -> Any:
        if switch.reused is not None:
            sd_models.model_data.sd_model = None  # The host now has nothing to unload or collect.
            if self._split_in_force not in (None, self._wanted_split()):
                importlib.import_module(self._memory_manager).unload_all_models()
        try:
            self._shelf.put(switch.let_go())
            with (
                _as_if_still_selected(parameters),
                skipping_collections() if switch.has_freed_weights else nullcontext(),
            ):
                return forge_model_reload()
        finally:
            self._shelf.empty_all()

    def _wanted_split(self) -> object:
        """The settings GPU Weights and Swap Location. After a load, Forge takes it that they have been applied."""
        manager = importlib.import_module(self._memory_manager)
        return [getattr(manager, name, None) for name in ("current_inference_memory", "PIN_SHARED_MEMORY")]

    def _rehearse(self, parameters: Parameters, switch: ForkSwitch, placeholders: Placeholders) -> Design:
        design = rehearse(switch)
        dtypes = {name: self._variant.deciding_dtypes(weights) for name, weights in design.parts.items()}
        design.traits["storage precision"] = (_other_parameters(parameters), dtypes)
        design.traits |= self._variant.traits_of_path(switch.info.filename)
        return design

    # The host's functions that run within a switch

    def _make_model(self, original: Function, sd: Any, *args: Any, **kwargs: Any) -> Any:
        switch = self._own_switch()
        modules = (args[0] if args else kwargs.get("additional_state_dicts")) or []
        if switch is None or list(dict.fromkeys([sd, *modules])) != list(switch.files):
            return original(sd, *args, **kwargs)
        if switch.reused is not None:
            return self._variant.overwrite(switch)
        model = switch.build.run(uncovering_read_errors()(partial(original, sd, *args, **kwargs)))
        switch.adopt(model)
        return model

    def _load_torch_file(self, original: Function, ckpt: Any, *args: Any, **kwargs: Any) -> Any:
        switch = self._own_switch()
        host_reader = (
            partial(sharded.read, ckpt, **kwargs)
            if sharded.is_alias(ckpt)
            else partial(original, ckpt, *args, **kwargs)
        )
        if switch is None or ckpt not in switch.files or args or kwargs.keys() - {"return_metadata", "safe_load"}:
            return host_reader()
        file = switch.files[ckpt]
        if switch.placeholders is not None:
            tensors = switch.placeholders.of(file)
        else:
            is_shared = self._adapter.patches.is_replaced_by_others(*_reader())
            tensors = switch.build.tensors_for(file, host_reader, must_call_host=is_shared)
        if not kwargs.get("return_metadata") or isinstance(tensors, tuple):
            return tensors
        return tensors, metadata_of(file)

    def _build_component(self, original: Function, guess: Any, *args: Any, **kwargs: Any) -> Any:
        switch = self._own_switch()
        if switch is None or kwargs:
            return original(guess, *args, **kwargs)
        parameters = _other_parameters(sd_models.model_data.forge_loading_parameters)
        return self._shelf.provide(switch, Component(guess, *args), partial(original, guess, *args), parameters)


def _discard(switch: ForkSwitch, error: BaseException) -> None:
    if not switch.is_done:  # The host would believe the previous model loaded, and crash on going back.
        blueprints.detach(switch.reused)
        data = sd_models.model_data
        data.sd_model, data.forge_hash = sd_models.FakeInitialModel(), ""
        switch.service.held_files = frozenset()


def _reader() -> HostFunction:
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


def _other_parameters(parameters: Parameters) -> dict[str, str]:
    """Such as the storage precision."""
    return {key: str(value) for key, value in parameters.items() if key not in _KNOWN_PARAMETERS}


def _modules_of(parameters: Parameters) -> list[str]:
    return list(parameters.get("additional_modules") or [])


def _selection_is_loaded() -> bool:
    data = sd_models.model_data
    return bool(data.forge_hash == str(data.forge_loading_parameters))
