"""Writing a selection into the model that is already there, wherever its memory manager has put each weight."""

from typing import Any

import torch
from torch import Tensor

from ...transfer.transfer import Portion
from . import blueprint as blueprints
from .blueprint import Blueprint
from .files import ModelFile, set_budget
from .switch import Switch
from .uploads import weights_of


def overwrite(switch: Switch) -> Any:
    model, design = switch.reused, switch.design
    blueprint = blueprints.attached_to(model)
    assert design is not None
    assert isinstance(blueprint, Blueprint)
    set_budget(switch.service, list(switch.files.values()), weights_of(model))
    # A module that stays chosen is left as it is. The checkpoint is not, since extensions write into that.
    sources = switch.module_sources(design)
    kept = {name for name, file in sources.items() if blueprint.holds(name, file)}
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # The GPU may still be reading weights that lie in RAM.
    written = blueprint.renew(model, {name: part for name, part in design.parts.items() if name not in kept})

    destinations: dict[ModelFile, dict[str, list[Portion]]] = {}
    for weight, tensor in written:
        if isinstance(weight.source, Tensor):
            with torch.inference_mode():
                tensor.copy_(weight.source.reshape(tensor.shape))
        else:
            file, name, first_element = weight.source
            destinations.setdefault(file, {}).setdefault(name, []).append(Portion(tensor, first_element))
    for file, portions in destinations.items():
        assert file.load is not None
        file.load.fill({name: _simplest(file, name, each) for name, each in portions.items()}, keep=file.names)
    blueprint.sources = sources
    switch.recorder.describe([tensor for _, tensor in written])
    switch.recorder.note("The running model was overwritten in place.")
    return model


def _simplest(file: ModelFile, name: str, portions: list[Portion]) -> Tensor | list[Portion]:
    """A whole tensor with one destination can be read straight into it."""
    is_whole = len(portions) == 1 and portions[0].tensor.numel() == torch.Size(file.shapes[name]).numel()
    return portions[0].tensor if is_whole else portions
