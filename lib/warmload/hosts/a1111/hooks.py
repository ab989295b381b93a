"""The host's functions that run within a switch. Outside one, and in other threads, they behave as they always did."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from modules import sd_models, sd_models_config, sd_vae

from ...manager.roles import VAE
from ..patches import Function, Wrapper
from ..webui import offload, vae
from ..webui.add_ons.readers import AddOnReaders
from ..webui.transaction import SwitchTransaction
from . import placement
from .state import MODEL_STATES
from .switch import A1111Switch


class Hooks:
    """Wrappers that hand the steps of the host's loader to this thread's switch."""

    def __init__(self, transaction: SwitchTransaction[A1111Switch], add_ons: AddOnReaders) -> None:
        self._add_ons = add_ons
        self._transaction = transaction

    def wrappers(self) -> Iterable[Wrapper]:
        return (
            (sd_models, "get_checkpoint_state_dict", self._get_checkpoint_state_dict),
            (sd_models, "read_state_dict", self._add_ons.read_state_dict),
            (sd_models, "load_model_weights", self._load_model_weights),
            (sd_models, "send_model_to_cpu", self._send_model_to_cpu),
            (sd_models, "send_model_to_trash", self._send_model_to_trash),
            (sd_models_config, "is_using_v_parameterization_for_sd2", self._predicts_v),
            (sd_vae, "store_base_vae", self._store_base_vae),
            (sd_vae, "load_vae_dict", self._load_vae_dict),
        )

    def _own_switch(self, info: Any) -> A1111Switch | None:
        switch = self._transaction.current
        return switch if switch is not None and switch.info is info else None

    def _get_checkpoint_state_dict(self, original: Function, checkpoint_info: Any, timer: Any) -> Any:
        switch = self._own_switch(checkpoint_info)
        return switch.state_dict(original, timer) if switch else original(checkpoint_info, timer)

    def _load_model_weights(
        self, original: Function, model: Any, checkpoint_info: Any, state_dict: Any, timer: Any
    ) -> Any:
        state = MODEL_STATES.get(model)
        if self._transaction.current is not None and state_dict is None and state is not None and state.damaged:
            return None  # The host's own rollback, by its slow reader. Ours follows.
        switch = self._own_switch(checkpoint_info)
        if switch is not None and switch.awaits_weights and state_dict is not None:
            return switch.load_weights(original, model, state_dict, timer)
        if state is None:
            return original(model, checkpoint_info, state_dict, timer)
        state.file = None
        result = original(model, checkpoint_info, state_dict, timer)
        state.damaged = state.has_inherited_values = state.has_inherited_precision = False
        state.lacks = {}
        return result

    def _send_model_to_cpu(self, original: Function, m: Any) -> Any:
        """Weights that are about to be overwritten or discarded need not cross the bus."""
        switch = self._transaction.current
        if switch is not None and switch.discards_outgoing and switch.awaits_weights and m and not m.lowvram:
            return None
        if m is not None:
            offload.make_room(self._transaction.service.store, m)
        return original(m)

    def _send_model_to_trash(self, original: Function, m: Any) -> Any:
        with placement.freeing_vram(m) if self._transaction.current is not None else nullcontext():
            return original(m)

    def _predicts_v(self, original: Function, state_dict: Any) -> Any:
        switch = self._transaction.current
        return switch.predicts_v(original, state_dict) if switch else original(state_dict)

    def _store_base_vae(self, original: Function, model: Any) -> Any:
        with vae.copying_to_ram(enabled=self._transaction.current is not None):
            return original(model)

    def _load_vae_dict(self, original: Function, filename: str, map_location: Any) -> Any:
        with self._add_ons.serving(VAE):
            return original(filename, map_location)
