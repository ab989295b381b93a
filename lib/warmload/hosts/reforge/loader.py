"""Takes over reForge's checkpoint loader. Every way of switching ends in `load_model`."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from modules import sd_models, sd_models_config, sd_vae, shared

from ...formats.contents import TEXT_ENCODER
from ...formats.foreign import is_safetensors
from ...manager.roles import VAE
from ...timing.recorder import Recorder
from ...timing.report import BUILD
from ..forks import blueprint as blueprints
from ..forks.files import ModelFile
from ..forks.loader import ForkLoader, skipping_collections
from ..forks.placeholders import NeedsValuesError
from ..forks.switch import ForkSwitch
from ..patches import Function, Wrapper, wrapped
from ..webui import prediction, settings, vae
from ..webui.adapter import Adapter
from ..webui.choices import Choices
from ..webui.clients import CLIENT
from ..webui.listing import path_of, path_of_module
from ..webui.transaction import SwitchCall
from . import encoders
from .blank_casts import skipping_blank_casts
from .rehearsal import modules_of, rehearse, require_whole_checkpoint


class ReforgeLoader(ForkLoader):
    """The `Loader` for reForge, which loads a checkpoint as soon as it is selected, on a thread of its own."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self.choices = Choices(_on_main_thread)
        self._swallowed: str | None = None
        self._users_choice: Any = None  # The running model may be one that a job has borrowed.

    def wrappers(self) -> Iterator[Wrapper]:
        yield sd_models, "load_model", self._load_model
        yield sd_models, "get_checkpoint_state_dict", self._get_checkpoint_state_dict
        yield sd_models.forge_loader, "load_model_for_a1111", self._make_model
        yield sd_models_config, "is_using_v_parameterization_for_sd2", self._predicts_v
        yield sd_vae, "load_vae", self._load_vae
        yield importlib.import_module("modules_forge.main_thread"), "run_and_wait_result", self._run_on_main_thread
        if self.why_no_reuse is None:
            yield sd_models, "force_memory_deallocation", self._scan_heap
        yield from super().wrappers()

    def before_process(self, original: Function, runner: Any, p: Any) -> Any:
        if not self._adapter.host.foresight.is_generating:
            self._users_choice = settings.selection()
        return original(runner, p)

    def _run_on_main_thread(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """That thread swallows errors, and only a request's own thread can tell its client."""
        self._swallowed = None
        result = original(*args, **kwargs)
        if (error := self._swallowed) is not None:
            CLIENT.tell(error)
        elif not self._adapter.host.foresight.is_working:
            self._users_choice = settings.selection()
        return result

    def _keep_error(self, message: str) -> None:
        self._swallowed = message

    def _load_model(
        self,
        original: Function,
        checkpoint_info: Any = None,
        already_loaded_state_dict: Any = None,
        forced_reload: bool = False,
    ) -> Any:
        with self._transaction.lock:
            if self._transaction.stands_aside:
                return original(checkpoint_info, already_loaded_state_dict, forced_reload)
            info = checkpoint_info or sd_models.select_checkpoint()
            if not forced_reload and _loaded_from(info) is not None:
                return self._activate(original, info)
            return self._transaction.run(self._call(original, info, already_loaded_state_dict, forced_reload))

    def _activate(self, original: Function, info: Any) -> Any:
        if _loaded_from(info) is sd_models.model_data.sd_model:
            return original(info)
        with self._transaction.recording(info) as recorder:
            recorder.source = "ram"
            recorder.note("The web UI had kept this model loaded.")
            return original(info)

    # The steps of a switch

    def _call(self, load_model: Function, info: Any, supplied_weights: Any, forced: bool) -> SwitchCall[ForkSwitch]:
        return SwitchCall(
            info,
            begin=self._begin,
            check=partial(self._check, supplied_weights),
            apply=partial(_apply, partial(load_model, info, supplied_weights, forced)),
            discard=_discard,
            restore=partial(self._restore, load_model),
            on_error=self._keep_error,
            may_repeat=supplied_weights is None,
        )

    def _check(self, supplied_weights: Any, switch: ForkSwitch) -> None:
        if supplied_weights is not None:
            switch.recorder.note("Another extension supplied the weights.")
            return
        encoder = encoders.filename_for(switch.info)
        modules = [] if encoder is None or encoder == switch.info.filename else [encoder]
        switch.open(modules, partial(sd_models.read_state_dict, map_location="cpu"))
        _add_modules(switch, modules)
        for filename in modules:
            switch.files[filename].narrow_to(TEXT_ENCODER)
        require_whole_checkpoint(switch)
        loader = sd_models.forge_loader
        bypassed = (
            (loader, "load_model_for_a1111", loader),
            (loader, "load_state_dict_guess_config", loader),
            (loader, "find_checkpoint_config", sd_models_config),
            (sd_models, "get_checkpoint_state_dict", sd_models),
        )
        self._plan(switch, _next_to_go(switch.info), rehearse, bypassed)

    def _restore(self, load_model: Function, failed: SwitchCall[ForkSwitch]) -> None:
        if _loaded_from(failed.info) is not None:
            return
        settings.reselect(self._users_choice or failed.previous, instead_of=failed.info)
        if _loaded_from(failed.previous) is None:
            self._transaction.attempt(self._call(load_model, failed.previous, None, False))
        elif sd_models.model_data.sd_model is None:
            self._activate(load_model, failed.previous)

    # The host's functions that run within a switch

    def _scan_heap(self, original: Function) -> Any:
        switch = self._transaction.current
        if switch is not None and (switch.reused is not None or switch.has_freed_weights):
            return None
        result = original()
        if switch is not None:
            switch.recorder.mark("Free memory, as the web UI does after building", kind=BUILD)
        return result

    def _get_checkpoint_state_dict(self, original: Function, checkpoint_info: Any, timer: Any) -> Any:
        switch, host_reader = self._own_switch(), partial(original, checkpoint_info, timer)
        if switch is None or checkpoint_info is not switch.info:
            return host_reader()
        if switch.reused is not None:
            return {}
        is_shared = self._adapter.patches.is_replaced_by_others(sd_models, "get_checkpoint_state_dict")
        return switch.build.tensors_for(switch.checkpoint, host_reader, must_call_host=is_shared)

    def _make_model(self, original: Function, timer: Any, checkpoint_info: Any = None, state_dict: Any = None) -> Any:
        switch = self._own_switch()
        if switch is None or checkpoint_info is not switch.info:
            return original(timer=timer, checkpoint_info=checkpoint_info, state_dict=state_dict)
        if switch.reused is None:
            model = switch.build.run(partial(_construct, original, switch, timer, state_dict))
            switch.build.modules = modules_of(model)
            switch.adopt(model)
            return model
        model = switch.overwrite()
        encoders.record_in_use(model, checkpoint_info)
        model.sd_checkpoint_info, model.sd_model_checkpoint = checkpoint_info, checkpoint_info.filename
        model.sd_model_hash = checkpoint_info.calculate_shorthash()
        return model

    def _predicts_v(self, original: Function, state_dict: Any) -> Any:
        """The host finds that out by building and running a whole UNet."""
        switch = self._own_switch()
        if switch is None:
            return original(state_dict)
        file = switch.checkpoint.identity
        if switch.placeholders is not None and prediction.remembered(file) is None:
            raise NeedsValuesError
        if switch.placeholders is not None:
            return prediction.remembered(file)
        if switch.build.placeholders is not None:  # The model's own stay unread.
            state_dict = switch.build.placeholders.of(switch.checkpoint)
        try:
            return prediction.predicts_v(file, partial(original, state_dict))
        finally:
            switch.build.parts.clear()  # That UNet. The model's own parts come later.

    def _load_vae(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        switch = self._own_switch()
        if switch is None:
            add_ons = self._adapter.add_ons
            with add_ons.serving(VAE), wrapped(sd_models, "read_state_dict", add_ons.read_state_dict):
                return original(model, *args, **kwargs)

        def read(host_reader: Function, checkpoint_file: str, *args: Any, **kwargs: Any) -> Any:
            if self._own_switch() is None or not is_safetensors(checkpoint_file):
                return host_reader(checkpoint_file, *args, **kwargs)
            _add_modules(switch, [checkpoint_file])
            recorder = Recorder(checkpoint_file)
            tensors = ModelFile(checkpoint_file, recorder, switch.service, None).private_tensors()
            switch.recorder.bytes_read += recorder.bytes_read
            switch.recorder.staged_bytes += recorder.staged_bytes
            return sd_models.get_state_dict_from_checkpoint(tensors)

        # A VAE that the memory manager has moved may be written only in the mode in which it was moved.
        was_moved = any(weight.is_inference() for weight in model.first_stage_model.parameters())
        mode = torch.inference_mode(was_moved or torch.is_inference_mode_enabled())
        with mode, vae.copying_to_ram(enabled=True), wrapped(sd_models, "read_state_dict", read):
            return original(model, *args, **kwargs)


def _on_main_thread(call: Callable[[], Any]) -> Any:
    return importlib.import_module("modules_forge.main_thread").run_and_wait_result(call)


def _apply(load_model: Function, switch: ForkSwitch) -> Any:
    outgoing = _next_to_go(switch.info)
    for part in switch.let_go():  # The host builds every part anew.
        part.empty()
    switch.service.held_files = switch.service.held_files if switch.reused is not None else frozenset()
    if switch.reused is None and not switch.has_freed_weights:
        return load_model()
    sd_models.model_data.loaded_sd_models.remove(outgoing)  # The host now has nothing to tear down.
    with skipping_collections():
        return load_model()


def _add_modules(switch: ForkSwitch, filenames: list[str]) -> None:
    """The host names them only as it loads."""
    switch.call.modules = list(dict.fromkeys([*switch.call.modules, *filenames]))
    paths = [path_of(switch.info), *map(path_of_module, switch.call.modules)]
    switch.service.note_files(switch.recorder.checkpoint, paths)


def _construct(load_model_for_a1111: Function, switch: ForkSwitch, timer: Any, state_dict: Any) -> Any:
    if switch.build.placeholders is None:
        state_dict = sd_models.get_checkpoint_state_dict(switch.info, timer)
    with encoders.supplying(switch, state_dict), skipping_blank_casts():
        return load_model_for_a1111(timer=timer, checkpoint_info=switch.info, state_dict=state_dict)


def _discard(switch: ForkSwitch, error: BaseException) -> None:
    data = sd_models.model_data
    if (unfinished := _loaded_from(switch.info)) is not None:  # The host lists it before it has its VAE.
        data.loaded_sd_models.remove(unfinished)
    if data.sd_model not in data.loaded_sd_models:
        data.sd_model = None  # Better no image than one from a mixture of two models.
    blueprints.detach(switch.reused)
    switch.service.held_files = frozenset()


def _loaded_from(info: Any) -> Any:
    return next((model for model in sd_models.model_data.loaded_sd_models if model.filename == info.filename), None)


def _next_to_go(info: Any) -> Any:
    """The model that the host would tear down to make room."""
    loaded = sd_models.model_data.loaded_sd_models
    if (same := _loaded_from(info)) is not None:
        return same
    return loaded[-1] if loaded and len(loaded) >= shared.opts.sd_checkpoints_limit else None
