"""Turning down a bad checkpoint when it is chosen, so that the previous one stays selected."""

import importlib
import inspect
import os
from collections.abc import Iterable, Iterator
from typing import Any

from modules import call_queue, processing, scripts, sd_models, shared

from ...common.errors import CheckpointError
from ...manager.service import Service
from ...manager.settings import SELECTION
from ...timing.recorder import Recorder
from ..forks.files import ModelFile
from ..patches import Function, Wrapper
from ..webui import settings
from ..webui.choices import Choices, not_listed, require_listed
from ..webui.clients import Options
from ..webui.listing import listed_name

_MODULES = "forge_additional_modules"
_NOT_MODULES = ("Use same choices", "Built-in")


class Selection(Choices):
    """The `Choices` of a host that loads nothing until Generate.

    During a job nothing is turned down here, or its request would get another model's image. The load refuses.
    """

    LOADS = False

    def __init__(self, service: Service) -> None:
        self._service = service
        self._accepted: str | None = None

    def wrappers(self) -> Iterator[Wrapper]:
        yield from super().wrappers()
        yield scripts.ScriptRunner, "run", _run_script

    def select(self, choice: str, is_outdated: bool) -> None:
        change = _entry().checkpoint_change
        has_presets = "preset" in inspect.signature(change).parameters  # Neo keeps a checkpoint for each.
        with call_queue.queue_lock:
            change(choice, **{"preset": shared.opts.data.get("forge_preset")} if has_presets else {})
            if is_outdated:
                sd_models.model_data.forge_hash = ""
                _entry().refresh_model_loading_parameters()

    def set_options(self, original: Function, options: Options) -> Any:
        """A missing part is left to the load, since its module may come with the next request."""
        changed = {key: value for key, value in options.items() if value != shared.opts.data.get(key)}
        require_listed(changed.get(SELECTION))  # A client may post back all the options that it got, stale ones too.
        info = sd_models.checkpoint_aliases.get(options.get(SELECTION))
        if info is not None and (problem := self._problem_with(info)) is not None:
            self._service.log.add(Recorder(listed_name(info)).finish(problem))
            raise CheckpointError(problem)
        for module in _paths_of(changed.get(_MODULES)):
            ModelFile(module, Recorder(""), self._service, None)
        return original(options)

    def check_job(self, p: Any) -> None:
        super().check_job(p)
        _paths_of(p.override_settings.get(_MODULES))
        if getattr(p, "enable_hr", False):
            _paths_of(getattr(p, "hr_additional_modules", None))
        name = p.override_settings.get(SELECTION)
        if not shared.state.job and (info := sd_models.checkpoint_aliases.get(name)) is not None:
            # An extension's own route has begun no job, so `refresh` would take this for the user's choice.
            ModelFile(info.filename, Recorder(""), self._service, None).require_checkpoint()

    def refresh(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `refresh_model_loading_parameters`."""
        previous, needed_unload = selected_info(), processing.need_global_unload
        parameters = sd_models.model_data.forge_loading_parameters
        result = original(*args, **kwargs)
        info = selected_info()
        if info is None or sd_models.model_data.forge_loading_parameters is parameters:  # Neo's `refresh=False`.
            return result
        if not settings.is_enabled() or (problem := self._problem_with(info)) is None:
            self._accepted = shared.opts.data.get(SELECTION)
        elif not shared.state.job and (previous is None or previous.filename != info.filename):
            self._service.log.add(Recorder(listed_name(info)).finish(problem))
            if self._accepted is not None:
                _put_back(self._accepted)
                result = original(*args, **kwargs)
                processing.need_global_unload = needed_unload
        return result

    def _problem_with(self, info: Any) -> str | None:
        try:  # With the cache, choosing a warm file wakes no disk.
            ModelFile(info.filename, Recorder(""), self._service, None).require_checkpoint()
        except CheckpointError as error:
            return str(error)
        return None


def selected_info() -> Any:
    return sd_models.model_data.forge_loading_parameters.get("checkpoint_info")


def _entry() -> Any:
    return importlib.import_module("modules_forge.main_entry")


def _paths_of(modules: Iterable[str] | None) -> list[str]:
    """The host would leave out a module that it does not list, and draw without it."""
    known = {os.path.basename(path): path for path in shared.opts.data.get(_MODULES) or ()}
    known |= getattr(_entry(), "module_list", {})
    names = [os.path.basename(module) for module in modules or () if module and module not in _NOT_MODULES]
    if unlisted := [name for name in names if name not in known]:
        raise not_listed(unlisted[0])
    return [str(known[name]) for name in names]


def _run_script(original: Function, *args: Any, **kwargs: Any) -> Any:
    """X/Y/Z writes each cell's checkpoint past the selection, and leaves it there if the cell is refused."""
    before = selected_info()
    try:
        return original(*args, **kwargs)
    finally:
        if settings.is_enabled() and selected_info() not in (before, settings.selection()):
            _entry().refresh_model_loading_parameters()


def _put_back(accepted: str) -> None:
    options = shared.opts.data
    refused = options.get(SELECTION)
    for key, value in list(options.items()):  # Neo also keeps a checkpoint for each of its presets.
        if key.startswith((SELECTION, "forge_checkpoint_")) and value == refused:
            options[key] = accepted
    if not shared.cmd_opts.freeze_settings:
        shared.opts.save(shared.config_filename)
