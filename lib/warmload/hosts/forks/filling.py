"""Giving tensors their values, by one pass over each file."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...timing.recorder import Recorder
from ...timing.report import HOST
from ...transfer.transfer import Portion
from .files import ModelFile
from .placeholders import PlannedWeight, StoredAt


class Filling:
    """The tensors that are to be written, and the steps that need their values."""

    def __init__(self) -> None:
        self.written: list[Tensor] = []
        self._portions: dict[ModelFile, dict[str, list[Portion]]] = {}
        self._steps: list[Callable[[], None]] = []

    @property
    def files(self) -> list[ModelFile]:
        return list(self._portions)

    def write(self, weight: PlannedWeight, tensor: Tensor) -> None:
        """The tensor gets a plain cast of the weight's values."""
        if isinstance(weight.source, StoredAt) and (weight.form is None or weight.form.is_verbatim):
            self.read(weight.source, tensor)
            return
        values = self.value_of(weight)

        def copy() -> None:
            with torch.inference_mode():
                tensor.copy_(values().reshape(tensor.shape))

        self.written.append(tensor)
        self.then(copy)

    def read(self, origin: StoredAt, tensor: Tensor) -> None:
        """The tensor gets the stored elements."""
        self.written.append(tensor)
        portions = self._portions.setdefault(origin.file, {}).setdefault(origin.name, [])
        portions.append(Portion(tensor, origin.first_element))

    def value_of(self, weight: PlannedWeight) -> Callable[[], Tensor]:
        """For a step: what the host would have had in its state dict, in RAM."""
        source, form = weight.source, weight.form
        if isinstance(source, Tensor):
            return lambda: source
        assert form is not None
        raw = source.file.load.header.tensors[source.name].empty()
        self._portions.setdefault(source.file, {}).setdefault(source.name, []).append(Portion(raw))
        return lambda: form.convert(raw)

    def then(self, step: Callable[[], None]) -> None:
        self._steps.append(step)

    def run(self, recorder: Recorder, *, are_new: bool = False) -> None:
        """Lets go of each tensor as soon as it can, since a layer may make a copy of its own."""
        while self._portions:
            file = next(iter(self._portions))
            portions = self._portions.pop(file)
            file.fill({name: _simplest(file, name, each) for name, each in portions.items()}, are_new=are_new)
            del portions
        if self.written:
            recorder.describe(self.written)
        self.written.clear()
        steps, self._steps = self._steps[::-1], []
        if steps:
            while steps:
                steps.pop()()
            recorder.mark("Hand the weights to the web UI's layers", kind=HOST)


def _simplest(file: ModelFile, name: str, portions: list[Portion]) -> Tensor | list[Portion]:
    """A whole tensor with one destination can be read straight into it."""
    stored = torch.Size(file.load.header.tensors[name].shape)
    return portions[0].tensor if len(portions) == 1 and portions[0].tensor.numel() == stored.numel() else portions
