"""Neo's setting `refiner_fast_sd`, with which it loads a refiner over the running diffusion model, and back."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from modules import sd_models
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from ...timing.recorder import Recorder
from ..forks import blueprint as blueprints
from ..forks.files import ModelFile
from ..forks.filling import Filling
from ..forks.part import Part
from ..forks.placeholders import NeedsValuesError, Placeholder, Placeholders, StoredAt, metadata_of, plan_weights
from ..patches import Function, Wrapper, wrapped
from ..webui.adapter import Adapter
from ..webui.seams import PRESENT, Seams

_STATE = "modules.sd_samplers_common"
_MARK = "ORIGINAL_CHECKPOINT"  # Only the two functions that do this name it.
_SEAMS: Seams = {_STATE: {_MARK: PRESENT}, "backend.state_dict": {"load_state_dict": "model, sd, ..."}}


class FastRefiner:
    """Neo's code gets placeholders, and the weights stream into the model when it loads them."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._placeholders = Placeholders()

    def wrappers(self) -> Iterator[Wrapper]:
        if self._adapter.has(_SEAMS, "it reads a refiner by itself under refiner_fast_sd"):
            yield importlib.import_module("backend.utils"), "load_torch_file", self._load_torch_file
            yield importlib.import_module("backend.state_dict"), "load_state_dict", self._load_state_dict

    def _load_torch_file(self, original: Function, ckpt: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_code
        if (
            _MARK not in caller.co_names
            or args
            or kwargs.keys() - {"return_metadata"}
            or _entry_for(ckpt) is None
            or self._adapter.transaction.stands_aside
        ):
            return original(ckpt, *args, **kwargs)
        file = ModelFile(ckpt, Recorder(""), self._adapter.service)
        file.require_checkpoint()
        self._placeholders = Placeholders()
        try:
            tensors = self._placeholders.of(file)
            return (tensors, metadata_of(file)) if kwargs.get("return_metadata") else tensors
        except NeedsValuesError:
            return original(ckpt, **kwargs)

    def _load_state_dict(
        self, original: Function, module: nn.Module, sd: Mapping[str, Any], *args: Any, **kw: Any
    ) -> Any:
        model, transaction = sd_models.model_data.sd_model, self._adapter.transaction
        _bar_refills(model, module)
        if (filename := self._file_of(sd)) is None:
            return original(module, sd, *args, **kw)
        try:
            with transaction.lock, transaction.recording(_entry_for(filename)) as recorder:
                self._placeholders.raise_failure()
                write = partial(self._write, ModelFile(filename, recorder, self._adapter.service), recorder)
                with wrapped(nn.Module, "load_state_dict", write):  # Neo's function may convert some weights first.
                    return original(module, sd, *args, **kw)
        except BaseException:  # The model may be a mixture, and Neo would take it for the original.
            blueprints.detach(model)
            sd_models.model_data.forge_hash, self._adapter.service.held_files = "", frozenset()
            setattr(importlib.import_module(_STATE), _MARK, None)
            raise

    def _file_of(self, sd: Mapping[str, Any]) -> str | None:
        ours = (each for each in sd.values() if isinstance(each, Placeholder) and each.maker is self._placeholders)
        return next((each.origin.file.filename for each in ours), None)

    def _write(
        self, file: ModelFile, recorder: Recorder, original: Function, module: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        sd = args[0] if args else kwargs["state_dict"]
        if self._file_of(sd) is None:
            return original(module, *args, **kwargs)
        weights = {
            key: weight._replace(source=weight.source._replace(file=file))
            if isinstance(weight.source, StoredAt)
            else weight
            for key, weight in plan_weights(sd).items()
        }
        part, filling = Part(module), Filling()
        part.expect(weights)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        part.load(weights, None, filling)
        filling.run(recorder)
        recorder.settle_source()
        recorder.note("The diffusion model alone was overwritten, as the setting refiner_fast_sd asks.")
        return _IncompatibleKeys(*part.finish_loading(weights))


def _bar_refills(model: Any, module: nn.Module) -> None:
    """What a second load leaves in a quantised layer cannot be undone, whoever has read the file."""
    if isinstance(blueprint := blueprints.attached_to(model), blueprints.Blueprint):
        for built in blueprint.parts.values():
            if built.module is module and built.refilled_layers:
                built.obstacle = "the web UI has loaded a refiner over the previous one's quantised layers"


def _entry_for(filename: object) -> Any:
    return next((info for info in sd_models.checkpoints_list.values() if info.filename == filename), None)
