"""Takes over A1111's checkpoint loader. Every way of switching ends in one of two functions wrapped here."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from modules import devices, sd_models, sd_models_config, sd_vae, shared

from ...common.errors import CheckpointError
from ...system.identity import FileIdentity
from ...system.stalls import if_responsive
from ..patches import Function, Wrapper
from ..webui import settings
from ..webui.adapter import Adapter
from ..webui.choices import Choices
from ..webui.transaction import SwitchCall, SwitchTransaction
from . import checks, recovery
from .hooks import Hooks
from .request import ImageRequest
from .state import MODEL_STATES
from .switch import A1111Switch

_FUNCTIONS_THAT_SEE_WEIGHTS = (
    (sd_models, "read_state_dict"),
    (sd_models, "get_checkpoint_state_dict"),
    (sd_models, "load_model_weights"),
    (sd_models_config, "find_checkpoint_config"),
)


class A1111Loader:
    """The `Loader` for A1111."""

    def __init__(self, adapter: Adapter) -> None:
        self.choices = Choices()
        self._adapter = adapter
        self._transaction: SwitchTransaction[A1111Switch] = adapter.transaction
        self._request = ImageRequest()
        self._begin = partial(A1111Switch, request=self._request)
        self._displaced: Any = None  # The user's own choice, while a model that a request borrowed is running.
        self._refused_replacement: FileIdentity | None = None
        self._vae_dtype_at_start: torch.dtype | None = None

    def prepare(self) -> bool:
        return True  # It would not have been taken for A1111 if a seam differed.

    def wrappers(self) -> Iterable[Wrapper]:
        return (
            (sd_models, "reload_model_weights", self._reload_model_weights),
            (sd_models, "load_model", self._load_model),
            (sd_vae, "reload_vae_weights", recovery.reload_vae),
            *Hooks(self._transaction, self._adapter.add_ons).wrappers(),
        )

    def before_process(self, original: Function, runner: Any, p: Any) -> Any:
        return self._request.before_process(original, runner, p)

    @contextmanager
    def generating(self) -> Iterator[None]:
        model = sd_models.model_data.sd_model
        if recovery.is_mixture(model):
            raise CheckpointError("The last load failed half-way, so no image is made. Choose a checkpoint to go on.")
        state = MODEL_STATES.get(model) if model is not None else None
        if state is not None:
            if checks.VAE in state.lacks and not model.loaded_vae_file:  # Its VAE has since been taken away.
                raise checks.no_vae(model.sd_checkpoint_info, state.lacks)
            state.refresh_empty_prompt(model)
        with self._request.generating():
            yield

    # The two entrances

    def _reload_model_weights(
        self, original: Function, sd_model: Any = None, info: Any = None, forced_reload: bool = False
    ) -> Any:
        with self._transaction.lock, self._request.loading_checkpoint():
            model = sd_models.model_data.sd_model
            if not settings.is_enabled():
                self._displaced = None
            if self._transaction.stands_aside or (sd_model is not None and sd_model is not model):
                return original(sd_model, info, forced_reload)
            wanted = info or sd_models.select_checkpoint()
            forced_reload |= model is not None and sd_models.check_fp8(model) != devices.fp8
            forced_reload |= recovery.is_mixture(model) or self._holds_leftovers(wanted)
            if forced_reload or model is None or model.sd_model_checkpoint != wanted.filename:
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
        with self._transaction.lock:
            if self._transaction.stands_aside:
                return original(checkpoint_info, already_loaded_state_dict)
            if wants_any_model and already_loaded_state_dict is None and sd_models.model_data.sd_model is not None:
                return sd_models.model_data.sd_model  # Another thread loaded one while this one waited.
            info = checkpoint_info or sd_models.select_checkpoint()
            return self._switch(
                info,
                check=partial(self._check_build, already_loaded_state_dict),
                apply=lambda switch: original(info, already_loaded_state_dict),
                may_repeat=already_loaded_state_dict is None,
            )

    def _holds_leftovers(self, info: Any) -> bool:
        """Whether the host keeps that checkpoint loaded with something that an earlier job's pass inherited."""
        model = _loaded_from(info)
        if model is None or model in self._request.models or (state := MODEL_STATES.get(model)) is None:
            return False
        # A pass would be given the same precision again.
        return state.has_inherited_values or (state.has_inherited_precision and not self._request.is_generating)

    def _reload_if_replaced(self, original: Function, info: Any, model: Any) -> Any:
        """Follows the file of the running model, between images. A half-written one leaves the model as it is."""
        state = MODEL_STATES.get(model) if model is not None and not self._request.is_generating else None
        if state is None or state.file is None:
            return model
        with suppress(CheckpointError):
            file = if_responsive(lambda: FileIdentity.of(info.filename)) or state.file
            is_its_file = model.sd_checkpoint_info.filename == info.filename
            is_other_version = is_its_file and not file.is_same_content(state.file)
            if is_other_version and file != self._refused_replacement:
                self._refused_replacement = file
                self._reload(original, info, True)
                self._refused_replacement = None
        return sd_models.model_data.sd_model

    def _reload(self, original: Function, info: Any, forced: bool) -> Any:
        return self._switch(info, check=partial(self._check_reload, forced), apply=partial(_apply_reload, original))

    # The steps of a switch

    def _switch(
        self,
        info: Any,
        check: Callable[[A1111Switch], None],
        apply: Callable[[A1111Switch], Any],
        may_repeat: bool = True,
    ) -> Any:
        call = SwitchCall(
            info,
            begin=self._begin,
            check=check,
            apply=apply,
            discard=recovery.discard_failed_load,
            restore=self._restore,
            may_repeat=may_repeat,
        )
        model = self._transaction.run(call)
        self._displaced = (self._request.users_choice or call.previous) if self._request.only_borrows else None
        return model

    def _check_build(self, supplied_weights: Any, switch: A1111Switch) -> None:
        if supplied_weights is None:
            self._open(switch)
        else:
            switch.recorder.source = "ram"
            switch.recorder.note("Another extension supplied the weights.")

    def _check_reload(self, forced: bool, switch: A1111Switch) -> None:
        loaded = list(sd_models.model_data.loaded_sd_models)
        switch.is_forced = forced or switch.call.has_touched
        if (kept := _loaded_from(switch.info)) is not None and not switch.is_forced:
            if kept in MODEL_STATES:
                checks.require_parts(switch.info, MODEL_STATES[kept].lacks, self._request.coming_options)
            checks.require_vae(switch.info, already_loaded=getattr(kept, "loaded_vae_file", None))
            switch.is_kept_by_host = True
            switch.recorder.source = "ram"
            switch.recorder.note("The web UI had kept this model loaded.")
            return
        self._open(switch)
        switch.unfit = switch.models_to_rebuild(loaded, keeps_added_layers=self._request.needs_added_layers())
        switch.discards_outgoing = switch.streams and shared.opts.sd_checkpoints_limit <= 1 and len(loaded) <= 1

    def _open(self, switch: A1111Switch) -> None:
        patches = self._adapter.patches
        others = any(patches.is_replaced_by_others(*function) for function in _FUNCTIONS_THAT_SEE_WEIGHTS)
        switch.open(others_see_weights=others)
        # After NaNs the host widens the VAE for good, which a fresh start would not have done.
        switch.vae_dtype_at_start = self._vae_dtype_at_start = self._vae_dtype_at_start or devices.dtype_vae

    def _restore(self, failed: SwitchCall[A1111Switch]) -> None:
        if recovery.is_running(failed.info, failed.previous):
            return
        try:
            if failed.has_touched:
                self._load_back(failed.previous)
        finally:
            settings.reselect(self._displaced or failed.previous, instead_of=failed.info)

    def _load_back(self, previous: Any) -> None:
        def check(switch: A1111Switch) -> None:
            switch.recorder.note("Restored after the failed load.")
            self._check_reload(True, switch)

        apply = partial(_apply_reload, sd_models.reload_model_weights)
        try:
            with sd_models.SkipWritingToConfig():
                self._transaction.attempt(SwitchCall(previous, begin=self._begin, check=check, apply=apply))
        except Exception:
            recovery.discard_running_model()  # Better no image than one from a mixture of two models.
            raise


def _apply_reload(reload_model_weights: Function, switch: A1111Switch) -> Any:
    if switch.is_kept_by_host:
        try:
            model = reload_model_weights(None, switch.info, False)
        except Exception:
            recovery.discard_running_model()  # It may lack its VAE, or be half-way to the device.
            raise
        devices.dtype_vae = next(model.first_stage_model.parameters()).dtype
        return model
    with _hiding_configs(switch.unfit):
        model = reload_model_weights(None, switch.info, switch.is_forced)
    if switch.is_forced:  # The host keeps listing a model that it has rebuilt from the same file.
        recovery.unlist_trashed()
    return model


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
