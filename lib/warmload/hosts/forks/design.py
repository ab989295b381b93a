"""What a host would build from a selection, learnt by rehearsing its load on tensors without values.

The host renames, sorts and slices these placeholders, and each remembers where its values lie. Where the host
needs values, to transpose a matrix or guess the prediction type, they are read for it.
"""

import inspect
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...system.identity import FileIdentity
from .files import ModelFile

_MAX_READS = 16  # Each is a seek on a hard disk. A host that wants more is converting the file.
_FACTS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "nelement", "element_size", "is_floating_point")),
    Tensor.__len__,
    Tensor.__hash__,
}
# Some files have these and some do not. No image depends on them.
_UNUSED_ENDINGS = ("position_ids", "logit_scale")
_UNUSED_BEGINNINGS = ("loss.", "model_ema.")
# Every other field of a config counts. A host may keep any decision there, as Neo does its test of Z-Image for fp16.
_IDLE_FIELDS = ("unet_key_prefix",)  # Where the weights lie in the file.
_MAX_DEPTH = 8


class NotReusableError(Exception):
    """A model cannot be overwritten. The text follows "because"."""


class NeedsValuesError(Exception):
    """The load cannot be rehearsed without reading much of the file."""


class StoredAt(NamedTuple):
    """Where the values of a tensor lie."""

    file: ModelFile
    name: str
    first_element: int = 0


class Placeholders:
    """Makes the placeholders of one rehearsal, and reads the values that it needs."""

    def __init__(self) -> None:
        self.reads = 0
        self.failure: Exception | None = None  # A host may swallow it, and decide as if the tensor were not there.

    def of(self, file: ModelFile) -> dict[str, Tensor]:
        if file.load is None:
            raise NeedsValuesError
        stored = file.load.header.tensors
        return {name: Placeholder.make(stored[name].empty("meta"), StoredAt(file, name), self) for name in file.names}

    def read(self, origin: StoredAt, shape: torch.Size) -> Tensor:
        self.reads += 1
        try:
            if self.reads > _MAX_READS or origin.file.load is None:
                raise NeedsValuesError
            return origin.file.load.peek(origin.name).view(-1)[origin.first_element :][: shape.numel()].view(shape)
        except Exception as error:
            self.failure = error
            raise


class Placeholder(Tensor):
    """A tensor of a rehearsal, whose values are read only if the host uses them."""

    origin: StoredAt
    blank: Tensor  # The same shape and dtype, without the cost of asking a subclass.
    values_read: Tensor | None
    maker: Placeholders

    @staticmethod
    def make(blank: Tensor, origin: StoredAt, maker: Placeholders) -> "Placeholder":
        placeholder = Tensor._make_subclass(Placeholder, blank)
        vars(placeholder).update(origin=origin, blank=blank, values_read=None, maker=maker)
        return placeholder

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        if isinstance(first, Placeholder) and first.values_read is None:
            if func in _FACTS:
                return func(first.blank, *args[1:], **(kwargs or {}))
            if func is Tensor.__getitem__ and isinstance(args[1], slice) and args[1].step is None:
                return first.rows(args[1])
        return func(*_with_values(args), **{key: _with_values(value) for key, value in (kwargs or {}).items()})

    def rows(self, rows: slice) -> "Placeholder":
        start, stop, _ = rows.indices(len(self.blank))
        blank = torch.empty((max(0, stop - start), *self.blank.shape[1:]), dtype=self.blank.dtype, device="meta")
        first_element = self.origin.first_element + start * self.blank.shape[1:].numel()
        return Placeholder.make(blank, self.origin._replace(first_element=first_element), self.maker)


def _with_values(argument: Any) -> Any:
    if isinstance(argument, Placeholder):
        if argument.values_read is None:  # Kept, since the host may change them in place.
            argument.values_read = argument.maker.read(argument.origin, argument.blank.shape)
        return argument.values_read
    return type(argument)(map(_with_values, argument)) if type(argument) in (list, tuple) else argument


class PlannedWeight(NamedTuple):
    """One weight of a design. Its values lie in a file, or the host has worked them out."""

    shape: torch.Size
    dtype: torch.dtype
    source: StoredAt | Tensor


PartWeights = dict[str, PlannedWeight]


class Design:
    """The weights of each part of a model, and its `traits`.

    Those are all else that construction depends on, each under the words that a user is told.
    """

    def __init__(self, parts: Mapping[str, Mapping[str, Any]], traits: dict[str, object]) -> None:
        self.parts = {
            name: {key: _weight(value) for key, value in state_dict.items() if not is_unused(key)}
            for name, state_dict in parts.items()
            if state_dict
        }
        shapes = {name: {key: weight.shape for key, weight in part.items()} for name, part in self.parts.items()}
        self.traits = traits | {"set of layers": shapes}

    def file_of(self, part: str) -> FileIdentity | None:
        """The file that all of a part's stored weights lie in, if there is just one."""
        origins = (weight.source for weight in self.parts[part].values() if isinstance(weight.source, StoredAt))
        files = {origin.file for origin in origins}
        return files.pop().identity if len(files) == 1 else None

    def main_dtypes(self) -> dict[str, tuple[torch.dtype, torch.dtype]]:
        """Each part's commonest dtype. Hosts count either tensors or elements."""
        dtypes = {}
        for name, part in self.parts.items():
            elements: Counter[torch.dtype] = Counter()
            for weight in part.values():
                elements[weight.dtype] += weight.shape.numel()
            tensors = Counter(weight.dtype for weight in part.values())
            dtypes[name] = (tensors.most_common(1)[0][0], elements.most_common(1)[0][0])
        return dtypes


def is_unused(key: str) -> bool:
    return key.endswith(_UNUSED_ENDINGS) or key.startswith(_UNUSED_BEGINNINGS)


def _weight(value: Any) -> PlannedWeight:
    if isinstance(value, Placeholder):
        if value.values_read is None:
            return PlannedWeight(value.blank.shape, value.blank.dtype, value.origin)
        value = value.values_read
    if not isinstance(value, Tensor):
        raise NeedsValuesError
    return PlannedWeight(value.shape, value.dtype, value)


def describe_config(config: Any, prediction: object) -> dict[str, object]:
    """The config object that a fork guesses from a checkpoint, as traits that can be compared.

    Those that users know by name come first, since the first that differs is the one they are told.
    """
    values = {name: getattr(config, name) for name in dir(config) if not name.startswith("__")}
    fields = {
        name: _frozen(value)
        for name, value in values.items()
        if name not in _IDLE_FIELDS and not inspect.ismethod(value)
    }
    return {
        "architecture": (type(config), fields.pop("unet_config"), fields.pop("latent_format")),
        "prediction type": prediction,
        "noise schedule": fields.pop("sampling_settings"),
        **{f"config's {name}": (value,) for name, value in fields.items()},  # A field of None is not a missing one.
    }


def _frozen(value: Any, depth: int = 0) -> object:
    """A copy that compares by value. What cannot be looked into equals only itself."""
    if isinstance(value, str | int | float | Enum | type):
        return value
    if depth > _MAX_DEPTH:
        return object()
    if inspect.isfunction(value):  # Flux 2's latent format makes a new lambda for each config.
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _frozen([captured, value.__defaults__, value.__kwdefaults__], depth + 1)
    if isinstance(value, Mapping):
        return {key: _frozen(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_frozen(item, depth + 1) for item in value]
    if isinstance(value, set):
        return frozenset(value)
    if hasattr(value, "tolist"):  # A tensor or an array.
        return value.dtype, value.tolist()
    if hasattr(value, "__dict__") and not callable(value):
        return type(value), _frozen(vars(value), depth + 1)
    return value
