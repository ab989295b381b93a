"""One switch of checkpoint in A1111.

The host stays in charge. It gets placeholders built from the header, chooses the config and runs
its own `load_model_weights`. Where that calls `load_state_dict`, we stream the file into the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from modules import devices, sd_models, sd_models_config, shared
from torch import Tensor

from ...formats.contents import EMA_PREFIX, TEXT_ENCODER, Contents, identify, part_of
from ...loader.load import Load
from ...manager.service import Service
from ...system.identity import FileIdentity, verified_usual_path
from ...timing.recorder import Recorder
from ...timing.report import HOST
from ...transfer.slots import Slot, misfits, require_fit, slots_of
from ..patches import Function
from ..webui import prediction
from ..webui.hashes import Hashes
from ..webui.pickles import read_pickle
from ..webui.prompts import forget_cached_prompts
from ..webui.transaction import Switch, SwitchCall
from . import checks, placement
from .request import ImageRequest
from .state import MODEL_STATES, ModelState, freeing_backups_afterwards, remove_loras

StateDict = dict[str, Any]

_FULL_SDXL_KEY = "model.diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_q.weight"


class A1111Switch(Switch):
    """One attempt at a switch in A1111, which supplies the weights where the host's loader asks for them."""

    def __init__(
        self, call: SwitchCall[Any], recorder: Recorder, service: Service, hashes: Hashes, request: ImageRequest
    ) -> None:
        super().__init__(call, recorder, service, hashes)
        self.is_forced = False  # Whether the file is loaded even if the host has its model.
        self.is_kept_by_host = False  # Whether the host only has to bring back a model that it has kept.
        self.unfit: list[Any] = []  # The models that the host must not overwrite.
        self.is_within_image = request.is_generating  # For a refiner or hires pass, or the way back from one.
        self.streams = False
        self.discards_outgoing = False
        self.vae_dtype_at_start = devices.dtype_vae
        self.awaits_weights = True
        self.half_built: Any = None  # The new model, if this switch builds one.
        self._request = request
        self._load: Load | None = None
        self._contents = Contents("")
        self._placeholders: StateDict = {}  # By the host's names.
        self._keep_alive: list[Tensor] = []  # So that no other tensor gets a placeholder's id.
        self._stored_names: dict[int, str] = {}  # From a placeholder's id to its name in the file.

    def open(self, *, others_see_weights: bool) -> None:
        """Checks the file, without touching the running model."""
        file = FileIdentity.of(verified_usual_path(self.info.filename))
        reader = None if self.info.is_safetensors else partial(_read_pickle, self.info)
        self._load = load = self.service.open(file, self.recorder, reader)
        placeholders = {name: tensor.empty("meta") for name, tensor in load.header.tensors.items()}
        self._stored_names = {id(placeholder): name for name, placeholder in placeholders.items()}
        self._keep_alive = list(placeholders.values())
        self._placeholders = sd_models.get_state_dict_from_checkpoint(placeholders)
        self._contents = identify(self._shapes())
        checks.require_checkpoint(self.info, self._contents)
        checks.require_vae(self.info)
        if not self.is_within_image:
            is_sd3 = self._contents.architecture == "SD 3"  # The host fetches its text encoders by itself.
            missing = [part for part in self._contents.missing_parts if not (is_sd3 and part == TEXT_ENCODER)]
            self._require_parts({part: f"no {part}" for part in missing})

        if others_see_weights:
            self.recorder.note("Another extension takes part in loading, so the web UI's own reader was used.")
        self.streams = not others_see_weights and not self._has_upcast_depth_model()
        load.hash_job = self.hashes.begin(self.info, file)
        self.recorder.mark("Check the header")
        if not self.streams and reader is None:
            load.read_into_page_cache(even_if_too_large=True)

    def models_to_rebuild(self, candidates: list[Any], *, keeps_added_layers: bool) -> list[Any]:
        """Those that the host would overwrite in place, although the result would differ from a new model's."""
        # Not `find_checkpoint_config`, where another extension's wrapper would be given placeholders.
        config = sd_models_config.find_checkpoint_config_near_filename(self.info)
        config = config or sd_models_config.guess_model_config_from_state_dict(self._placeholders, self.info.filename)
        self.recorder.mark("Identify the architecture")
        unfit = []
        for model in candidates:
            if model.used_config == config and (reason := self._why_not_reuse(model, keeps_added_layers)):
                self.recorder.note_rebuild(reason)
                unfit.append(model)
            elif model not in MODEL_STATES:
                unfit.append(model)
        if candidates and all(model.used_config != config for model in candidates):
            self.recorder.note_rebuild("its architecture or config differs from the previous one's")
        return unfit

    def state_dict(self, original: Function, timer: Any) -> Any:
        """Stands in for `get_checkpoint_state_dict`."""
        if not self.awaits_weights:
            return original(self.info, timer)
        if self.streams:
            return dict(self._placeholders)
        if self._load is not None:
            self._load.forget_unpacked()
        with self.hashes.deferred():
            return original(self.info, timer)

    def predicts_v(self, original: Function, state_dict: StateDict) -> bool:
        """Stands in for the SD 2 probe, the only part of choosing a config that needs real weights."""
        load = self._load
        if load is None or not self.awaits_weights:
            return bool(original(state_dict))

        def probe() -> bool:
            stored = {key: self._stored_names.get(id(value)) for key, value in state_dict.items()}
            wanted = {key: name for key, name in stored.items() if name and not key.startswith(EMA_PREFIX)}
            real = load.unpack(list(wanted.values())) if wanted else {}
            self.has_touched = True
            sd_models.send_model_to_cpu(sd_models.model_data.sd_model)  # The probe builds a second UNet in VRAM.
            answer = original(state_dict | {key: real[name] for key, name in wanted.items()})
            self.recorder.mark("Test the prediction type (once for each SD 2 file)", kind=HOST)
            return bool(answer)

        return prediction.predicts_v(load.file.identity, probe)

    def load_weights(self, original: Function, model: Any, state_dict: StateDict, timer: Any) -> None:
        """Runs the host's `load_model_weights`, supplying the weights when it asks for them."""
        self.awaits_weights = False  # Whatever an extension's callback loads later is its own affair.
        is_new = not hasattr(model, "sd_checkpoint_info")
        if is_new:
            MODEL_STATES[model], self.half_built = ModelState(model), model
        state = MODEL_STATES[model]
        # What one pass leaves to the next is part of the image, even on a fresh start.
        inherits = self._inherits_from(model)
        keeps_precision = self.is_within_image and not state.damaged
        state.file, state.damaged = None, True
        lacks = checks.lacking_parts(state.parameters, state_dict)
        if not inherits:
            self._require_parts(lacks)
        state.lacks = {} if inherits else lacks
        state.has_inherited_values = False
        if inherits and checks.VAE in lacks and checks.chosen_vae(self.info, {}):
            state.lacks = {checks.VAE: lacks[checks.VAE]}
        if not is_new:
            self._renew(model, state, state_dict, inherits=inherits)

        if not keeps_precision:
            devices.fp8 = False  # Otherwise the host halves even the noise schedule.
        if not self.is_within_image:
            devices.dtype_vae = self.vae_dtype_at_start
        has_other_precision = devices.dtype_vae != self.vae_dtype_at_start or _loses_precision(model)
        state.has_inherited_precision = self.is_within_image and has_other_precision
        with self._supplying_weights(model, is_new), self.hashes.deferred():
            try:
                original(model, self.info, state_dict, timer)
            finally:
                if self.streams:
                    sd_models.checkpoints_loaded.pop(self.info, None)  # It would keep our placeholders.

        state.file = self._load.file.identity if self._load else None
        state.damaged = False
        forget_cached_prompts()
        self.hashes.label(model)

    def _inherits_from(self, model: Any) -> bool:
        return model in self._request.models and not MODEL_STATES[model].damaged

    def _require_parts(self, lacks: dict[str, str]) -> None:
        checks.require_parts(self.info, lacks, self._request.coming_options)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: tuple(placeholder.shape) for key, placeholder in self._placeholders.items()}

    def _has_upcast_depth_model(self) -> bool:
        """The host gives such a model's weights a mixture of precisions that only its own loader reproduces."""
        return shared.cmd_opts.upcast_sampling and any(key.startswith("depth_model.") for key in self._placeholders)

    def _why_not_reuse(self, model: Any, keeps_added_layers: bool) -> str | None:
        state = MODEL_STATES.get(model)
        if state is None:
            return "the previous one was built without Warmload"
        shapes = self._shapes()
        if model.is_ssd or (model.is_sdxl and _FULL_SDXL_KEY not in shapes):
            return "SSD-1B has fewer layers than SDXL"
        if model.is_sd3 and (misfits(shapes, state.shapes) or _layers(shapes) != _layers(state.shapes)):
            return "its size differs from the previous one's"
        if model.is_sd3 and (model.text_encoders.t5xxl is not None) != shared.opts.sd3_enable_t5:
            return "the T5 setting has changed"
        require_fit(self.info.name, shapes, state.shapes)
        checks.require_diffusion_model(self.info, self._contents, shapes.keys() & state.shapes.keys())
        if self._has_upcast_depth_model():
            return "a depth model needs that under --upcast-sampling"
        if not self._inherits_from(model):
            self._require_parts(checks.lacking_parts(state.parameters, shapes))
        if not keeps_added_layers and state.structure.is_altered(model):
            return "an extension has changed the previous one"
        return None

    def _renew(self, model: Any, state: ModelState, state_dict: StateDict, *, inherits: bool) -> None:
        slots = slots_of(model)
        inherited: list[Slot] = []
        if inherits:
            remove_loras(model, checks.lacking_parts(state.parameters, state_dict))
            supplied = {*state.lacks, *([TEXT_ENCODER] if model.is_sd3 else [])}  # By the host, afterwards.
            inherited = [s for s in slots if not s.name_in(state_dict) and part_of(s.names[0]) not in supplied]
        else:
            state.reset(slots, state_dict)
        overwritten: list[Slot] = []
        kept: list[Slot] = []
        for slot in slots:
            if slot.name_in(state_dict):
                overwritten.append(slot)
            else:
                kept.append(slot)
        if not self._has_upcast_depth_model():
            placement.place_used(model, overwritten, kept)
        state.has_inherited_values = not all(map(state.is_as_built, inherited))
        state.outdate_empty_prompt()
        self.recorder.mark("Prepare the model's tensors")

    @contextmanager
    def _supplying_weights(self, model: Any, is_new: bool) -> Iterator[None]:
        def load_state_dict(state_dict: StateDict, *args: Any, **kwargs: Any) -> Any:
            if self.streams:
                self._stream(model, state_dict, is_new)
            self.hashes.no_more_bytes(self.info.filename)
            # With nothing left to copy, this resets LoRA state and fills what the file lacks.
            with freeing_backups_afterwards(model):
                return type(model).load_state_dict(model, state_dict, *args, **kwargs)

        model.load_state_dict = load_state_dict
        try:
            yield
        finally:
            del model.load_state_dict

    def _stream(self, model: Any, state_dict: StateDict, is_new: bool) -> None:
        assert self._load is not None
        stored = {key: name for key, value in state_dict.items() if (name := self._stored_names.get(id(value)))}
        slots = {key: slot for slot in slots_of(model) if (key := slot.name_in(stored))}
        if is_new:
            require_fit(self.info.name, self._shapes(), {key: tuple(slot.tensor.shape) for key, slot in slots.items()})
            checks.require_diffusion_model(self.info, self._contents, slots)
            placement.place_new(model, list(slots.values()))
        destinations: dict[str, Tensor] = {stored[key]: slot.tensor for key, slot in slots.items()}
        # A second pass may have halved the noise schedule, and an entry like that would serve no ordinary switch.
        buffers = {stored[key] for key, slot in slots.items() if not slot.is_parameter}
        self._load.fill(destinations, keep=buffers, are_new=is_new)
        self.service.usual_dtypes = {name: destinations[name].dtype for name in destinations.keys() - buffers}
        for key in stored:  # From this very dict: the host's patched loader holds it too.
            del state_dict[key]


def _loses_precision(model: Any) -> bool:
    """Whether the load will round to fp16 what stays wider on a fresh start."""
    schedule = dict(model.named_buffers(recurse=False)).get("alphas_cumprod")
    if devices.fp8:
        return schedule is not None or devices.dtype_vae != torch.float16
    return schedule is not None and schedule.dtype != torch.float32


def _layers(shapes: dict[str, tuple[int, ...]]) -> set[str]:
    return {name for name in shapes if ".joint_blocks." in name}


def _read_pickle(info: Any) -> dict[str, Tensor]:
    return read_pickle(Path(info.filename), partial(sd_models.read_state_dict, info.filename, map_location="cpu"))
