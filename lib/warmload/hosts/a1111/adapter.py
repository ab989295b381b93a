"""Takes over A1111's checkpoint loader. Every way of switching ends in one of two functions wrapped here."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from modules import devices, hashes, processing, sd_models, sd_models_config, sd_vae, shared, timer

from ...common.console import logger
from ...common.errors import CheckpointError
from ...loader.retry import retrying_with_room
from ...system.identity import FileIdentity
from ...system.stalls import if_responsive
from ...timing.log import explain
from ..patches import Function, Wrapper
from ..webui import settings, web
from ..webui.adapter import WebUiAdapter
from ..webui.hashes import Hashes
from . import checks, conditioning, parts, recovery
from .blueprint import BLUEPRINTS
from .request import Request
from .steps import Steps
from .switch import Switch

_FUNCTIONS_THAT_SEE_WEIGHTS = (
    (sd_models, "read_state_dict"),
    (sd_models, "get_checkpoint_state_dict"),
    (sd_models, "load_model_weights"),
    (sd_models_config, "find_checkpoint_config"),
)


class Adapter(WebUiAdapter):
    NAME = "A1111"

    def __init__(self) -> None:
        super().__init__(Hashes(retitles_selection=True))
        self._request = Request()
        self._displaced: Any = None  # The user's own choice, while a model that a request borrowed is running.
        self._steps = Steps()
        self._refused_replacement: FileIdentity | None = None
        self._vae_dtype_at_start: torch.dtype | None = None

    def _wrappers(self) -> Iterable[Wrapper]:
        return (
            (sd_models, "reload_model_weights", self._reload_model_weights),
            (sd_models, "load_model", self._load_model),
            *self._steps.wrappers(),
            (hashes, "sha256", self._hashes.sha256),
            (timer.Timer, "record", self._timer.record_step),
            (sd_vae, "reload_vae_weights", recovery.reload_vae),
            (processing, "process_images_inner", self._generate),
        )

    def _before_process(self, original: Function, runner: Any, p: Any) -> Any:
        return self._request.before_process(partial(super()._before_process, original), runner, p)

    def _running_weights(self) -> Iterable[torch.Tensor]:
        model = sd_models.model_data.sd_model
        return model.parameters() if model is not None else ()

    # The two entrances

    def _reload_model_weights(
        self, original: Function, sd_model: Any = None, info: Any = None, forced_reload: bool = False
    ) -> Any:
        with self._one_switch_at_a_time, self._request.loading_checkpoint():
            model = sd_models.model_data.sd_model
            if not settings.is_enabled():
                self._displaced = None
            if self._stands_aside() or (sd_model is not None and sd_model is not model):
                return original(sd_model, info, forced_reload)
            wanted = info or sd_models.select_checkpoint()
            forced_reload |= model is not None and sd_models.check_fp8(model) != devices.fp8
            forced_reload |= recovery.is_mixture(model) or self._holds_leftovers(wanted)
            if forced_reload or model is None or model.sd_model_checkpoint != wanted.filename:
                if model is not None and self._displaced is not None and self._request.is_under_way:
                    self._hashes.wait_for(model.sd_checkpoint_info.filename)  # The next infotext names it by that.
                model = self._reload(original, wanted, forced_reload)
            else:
                model = original(sd_model, wanted, False)
                if info is None and not self._request.only_borrows:
                    self._displaced = None
            return self._reload_if_replaced(original, wanted, model)

    def _load_model(
        self, original: Function, checkpoint_info: Any = None, already_loaded_state_dict: Any = None
    ) -> Any:
        wants_any_model = checkpoint_info is None and sd_models.model_data.sd_model is None
        with self._one_switch_at_a_time:
            if self._stands_aside():
                return original(checkpoint_info, already_loaded_state_dict)
            if wants_any_model and already_loaded_state_dict is None and sd_models.model_data.sd_model is not None:
                return sd_models.model_data.sd_model  # Another thread loaded one while this one waited.
            info = checkpoint_info or sd_models.select_checkpoint()

            def build(switch: Switch) -> Any:
                if already_loaded_state_dict is None:
                    self._open(switch)
                else:
                    switch.recorder.source = "ram"
                    switch.recorder.note("Another extension supplied the weights.")
                switch.touched = True
                return original(info, already_loaded_state_dict)

            # The host empties a state dict as it loads it.
            return self._switch_or_restore(info, build, may_repeat=already_loaded_state_dict is None)

    def _stands_aside(self) -> bool:
        return self._steps.switch is not None or not settings.is_enabled()

    def _holds_leftovers(self, info: Any) -> bool:
        """Whether the host keeps that checkpoint loaded with something that an earlier job's pass inherited."""
        model = _loaded_from(info)
        if model is None or model in self._request.models or (blueprint := BLUEPRINTS.get(model)) is None:
            return False
        # A pass would be given the same precision again.
        return blueprint.has_inherited_values or (blueprint.has_inherited_precision and not self._request.is_generating)

    def _reload(self, original: Function, info: Any, forced: bool) -> Any:
        return self._switch_or_restore(info, lambda switch: self._run_host_reload(switch, original, forced))

    def _run_host_reload(self, switch: Switch, original: Function, forced: bool) -> Any:
        loaded, forced = list(sd_models.model_data.loaded_sd_models), forced or switch.follows_failure
        if (kept := _loaded_from(switch.info)) is not None and not forced:
            if kept in BLUEPRINTS:
                parts.require(switch.info, BLUEPRINTS[kept].lacks, self._request.coming_options)
            checks.require_vae(switch.info, already_loaded=getattr(kept, "loaded_vae_file", None))
            switch.recorder.source, switch.touched = "ram", True
            switch.recorder.note("The web UI had kept this model loaded.")
            try:
                model = original(None, switch.info, False)
            except Exception:
                recovery.discard_running_model()  # It may lack its VAE, or be half-way to the device.
                raise
            devices.dtype_vae = next(model.first_stage_model.parameters()).dtype
            return model
        self._open(switch)
        unfit = switch.models_to_rebuild(loaded, keeps_added_layers=self._request.needs_added_layers())
        switch.discards_outgoing = switch.streams and shared.opts.sd_checkpoints_limit <= 1 and len(loaded) <= 1
        switch.touched = True
        with _hiding_configs(unfit):
            model = original(None, switch.info, forced)
        if forced:  # The host keeps listing a model that it has rebuilt from the same file.
            recovery.unlist_trashed()
        return model

    def _reload_if_replaced(self, original: Function, info: Any, model: Any) -> Any:
        """Follows the file of the running model, between images. A half-written one leaves the model as it is."""
        blueprint = BLUEPRINTS.get(model) if model is not None and not self._request.is_generating else None
        if blueprint is None or blueprint.file is None:
            return model
        with suppress(CheckpointError):
            file = if_responsive(lambda: FileIdentity.of(info.filename)) or blueprint.file
            is_other_version = file.path == blueprint.file.path and not file.is_same_file(blueprint.file)
            if is_other_version and file != self._refused_replacement:
                self._refused_replacement = file
                self._reload(original, info, True)
                self._refused_replacement = None
        return sd_models.model_data.sd_model

    def _open(self, switch: Switch) -> None:
        others = any(self._patches.is_replaced_by_others(*function) for function in _FUNCTIONS_THAT_SEE_WEIGHTS)
        switch.open(others_see_weights=others)
        # After NaNs the host widens the VAE for good, which a fresh start would not have done.
        switch.vae_dtype_at_start = self._vae_dtype_at_start = self._vae_dtype_at_start or devices.dtype_vae

    # One switch

    def _switch_or_restore(self, info: Any, run: Callable[[Switch], Any], *, may_repeat: bool = True) -> Any:
        previous = getattr(sd_models.model_data.sd_model, "sd_checkpoint_info", None)
        has_touched = False

        def attempt() -> Any:
            nonlocal has_touched
            switch = None
            try:
                with self._switching(info) as switch:
                    switch.follows_failure = has_touched
                    return run(switch)
            except Exception as error:
                if switch is not None and switch.touched:
                    has_touched = True
                    if not recovery.is_running(info, previous):
                        recovery.free_failed_load(error, switch.half_built)
                        recovery.keep_only_reusable(previous)
                raise

        try:
            model = retrying_with_room(attempt, self.service.cache) if may_repeat else attempt()
        except Exception as error:
            web.warn(explain(error))
            if previous is not None and not recovery.is_running(info, previous):
                if has_touched:
                    self._restore(previous)
                settings.reselect(self._displaced or previous, instead_of=info)
            raise
        self._displaced = (self._request.users_choice or previous) if self._request.only_borrows else None
        return model

    def _restore(self, previous: Any) -> None:
        try:
            with sd_models.SkipWritingToConfig(), self._switching(previous) as switch:
                switch.recorder.note("Restored after the failed load.")
                self._run_host_reload(switch, sd_models.reload_model_weights, True)
        except Exception:
            recovery.discard_running_model()  # Better no image than one from a mixture of two models.
            logger.error("No model is loaded. Choose a checkpoint to go on.")

    @contextmanager
    def _switching(self, info: Any) -> Iterator[Switch]:
        with self._recording(info) as recorder:
            switch = self._steps.switch = Switch(info, recorder, self.service, self._hashes, self._request)
            try:
                yield switch
            finally:
                self._steps.switch = None

    # Generation

    def _generate(self, original: Function, p: Any, *args: Any, **kwargs: Any) -> Any:
        model = sd_models.model_data.sd_model
        if recovery.is_mixture(model):
            raise CheckpointError("The last load failed half-way, so no image is made. Choose a checkpoint to go on.")
        blueprint = BLUEPRINTS.get(model) if model is not None else None
        self._apply_settings()
        if blueprint is not None:
            if parts.VAE in blueprint.lacks and not model.loaded_vae_file:  # Its VAE has since been taken away.
                raise parts.no_vae(model.sd_checkpoint_info, blueprint.lacks)
            conditioning.refresh_empty_prompt(model, blueprint)
            self._wait_for_hash(model)
        with self._request.generating(), self.host.foresight.generating(p):
            return original(p, *args, **kwargs)


def _loaded_from(info: Any) -> Any:
    loaded = sd_models.model_data.loaded_sd_models
    return next((model for model in loaded if model.sd_checkpoint_info.filename == info.filename), None)


@contextmanager
def _hiding_configs(models: list[Any]) -> Iterator[None]:
    """The host builds a new model whenever the config differs from the old one's."""
    configs = [model.used_config for model in models]
    for model in models:
        model.used_config = None
    try:
        yield
    finally:
        for model, config in zip(models, configs, strict=True):
            model.used_config = config


ADAPTER = Adapter()
