"""Tensors without values, which a host gets in place of a file's.

The host renames, sorts and slices them, and each remembers where its values lie. Where the host needs values, to
transpose a matrix or guess the prediction type, they are read for it.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats.dtypes import is_castable
from ...formats.foreign import is_safetensors
from ...system.identity import FileIdentity
from .files import ModelFile
from .gguf import GgufForm, GgufForms, gguf_metadata

_FACTS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "nelement", "element_size", "is_floating_point")),
    Tensor.__len__,
    Tensor.__hash__,
}
_GGUF_FACTS = ("gguf_cls", "tensor_type", "computation_dtype", "baked")
_ON_THE_CPU = torch.device("cpu")


class NeedsValuesError(Exception):
    """Placeholders will not do, or only by reading much of the file."""


class StoredAt(NamedTuple):
    """Where the values of a tensor lie."""

    file: ModelFile
    name: str
    first_element: int = 0


class PlannedWeight(NamedTuple):
    """One value of a state dict. It lies in a file, or the host has worked it out."""

    shape: torch.Size
    dtype: torch.dtype
    source: StoredAt | Tensor
    form: GgufForm | None = None

    @property
    def is_text(self) -> bool:
        """Such as the JSON that describes a layer's quantisation."""
        return self.dtype == torch.uint8 and len(self.shape) == 1 and self.form is None


PartWeights = dict[str, PlannedWeight]


class Placeholders:
    """Makes the placeholders of one rehearsal or build, and reads the values that it needs."""

    def __init__(self, limit_bytes: float = math.inf) -> None:
        self.were_made = False
        self.bytes_read = 0
        self.failure: Exception | None = None  # A host may swallow it, and decide as if the tensor were not there.
        self._limit_bytes = limit_bytes
        self._forms = GgufForms()

    def of(self, file: ModelFile) -> dict[str, Tensor]:
        if not file.can_be_streamed:
            raise NeedsValuesError
        self.were_made, header = True, file.load.header
        blanks = {name: _blank((stored := header.tensors[name]).shape, stored.dtype) for name in file.names}
        if not header.gguf:
            return {name: Placeholder.make(blank, StoredAt(file, name), self) for name, blank in blanks.items()}
        try:
            forms = {name: self._forms.of(header.gguf[name], blank) for name, blank in blanks.items()}
        except Exception as error:  # The host's reader does what we do not foresee, or does not know the type.
            raise NeedsValuesError from error
        return {name: GgufPlaceholder.of(form, StoredAt(file, name), self) for name, form in forms.items()}

    def read(self, origin: StoredAt) -> Tensor:
        """The whole of the stored tensor."""
        self.bytes_read += origin.file.load.header.tensors[origin.name].nbytes
        try:
            if self.bytes_read > self._limit_bytes:
                raise NeedsValuesError
            return origin.file.peek(origin.name)
        except Exception as error:
            self.failure = error
            raise

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure


class Placeholder(Tensor):
    """A tensor whose values are read only if the host uses them."""

    origin: StoredAt
    blank: Tensor  # The same shape and dtype, without the cost of asking a subclass.
    form: GgufForm | None
    values_read: Tensor | None
    maker: Placeholders
    cast_from: torch.dtype | None = None  # The stored dtype, if the host has asked for another.

    @classmethod
    def make(cls, blank: Tensor, origin: StoredAt, maker: Placeholders, form: GgufForm | None = None) -> "Placeholder":
        placeholder = Tensor._make_subclass(cls, blank)
        vars(placeholder).update(origin=origin, blank=blank, form=form, values_read=None, maker=maker)
        return placeholder

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        if isinstance(first, Placeholder) and first.values_read is None:
            if func in _FACTS:
                return func(first.blank, *args[1:], **(kwargs or {}))
            if func == Tensor.device.__get__:
                return _ON_THE_CPU
            if first.form is None and first.cast_from is None:
                if func is Tensor.__getitem__ and isinstance(args[1], slice) and args[1].step is None:
                    return first.rows(args[1])
                if func is Tensor.to and len(args) == 2 and not kwargs and _is_cast(first.blank.dtype, args[1]):
                    return first.cast(args[1])
        return func(*_with_values(args), **{key: _with_values(value) for key, value in (kwargs or {}).items()})

    def rows(self, rows: slice) -> "Placeholder":
        start, stop, _ = rows.indices(len(self.blank))
        blank = _blank((max(0, stop - start), *self.blank.shape[1:]), self.blank.dtype)
        first_element = self.origin.first_element + start * self.blank.shape[1:].numel()
        return Placeholder.make(blank, self.origin._replace(first_element=first_element), self.maker)

    def cast(self, dtype: torch.dtype) -> "Placeholder":
        placeholder = Placeholder.make(_blank(self.blank.shape, dtype), self.origin, self.maker)
        placeholder.cast_from = self.blank.dtype
        return placeholder

    def with_values(self) -> Tensor:
        """They are kept, since the host may change them in place."""
        if self.values_read is None:
            raw = self.maker.read(self.origin)
            if self.form is not None:
                values = self.form.convert(raw)
            else:
                values = raw.view(-1)[self.origin.first_element :][: self.blank.numel()].view(self.blank.shape)
                values = values.to(self.blank.dtype)
            vars(self)["values_read"] = values
        assert self.values_read is not None
        return self.values_read


class GgufPlaceholder(Placeholder):
    """One for the host's `ParameterGGUF`, which has attributes and methods of its own."""

    form: GgufForm

    @staticmethod
    def of(form: GgufForm, origin: StoredAt, maker: Placeholders) -> Placeholder:
        blank = _blank(form.storage_shape, form.dtype)
        return (Placeholder if form.wrapper is None else GgufPlaceholder).make(blank, origin, maker, form)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.form.shape

    def __getattr__(self, name: str) -> Any:
        is_known = name in _GGUF_FACTS or not hasattr(self.form.wrapper, name)
        return getattr(self.form.wrapper if is_known and self.values_read is None else self.with_values(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.with_values(), name, value)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self.with_values().to(*args, **kwargs)

    def dequantize_as_pytorch_parameter(self) -> Any:
        if self.values_read is None:  # It is put off, since a text encoder that is kept never needs it.
            return GgufPlaceholder.of(self.form.dequantised(), self.origin, self.maker)
        parameter: Any = self.values_read
        return parameter.dequantize_as_pytorch_parameter()


@lru_cache(maxsize=1024)  # A model has thousands of tensors, and few shapes.
def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device="meta")


def _is_cast(stored: torch.dtype, asked: object) -> bool:
    return isinstance(asked, torch.dtype) and asked != stored and is_castable(asked) and is_castable(stored)


def _with_values(argument: Any) -> Any:
    if isinstance(argument, Placeholder):
        return argument.with_values()
    return type(argument)(map(_with_values, argument)) if type(argument) in (list, tuple) else argument


def metadata_of(file: ModelFile) -> Any:
    """What Neo's reader gives beside the tensors. Its quantised formats are described there."""
    if not file.load.header.gguf:
        return (is_safetensors(file.filename) and dict(file.load.header.metadata)) or None
    try:
        return gguf_metadata(file.identity)
    except Exception as error:  # The host's reader does what we do not foresee.
        raise NeedsValuesError from error


def files_of(weights: PartWeights) -> set[FileIdentity]:
    files = {weight.source.file for weight in weights.values() if isinstance(weight.source, StoredAt)}
    return {file.identity for file in files}


def plan_weights(state_dict: Mapping[str, Any], *, are_adopted: bool = False) -> PartWeights:
    """Layers that adopt their weights keep each one's dtype, so a cast by the host can happen in the stream."""
    return {key: _plan(value, are_adopted) for key, value in state_dict.items()}


def _plan(value: Any, is_adopted: bool) -> PlannedWeight:
    if isinstance(value, Placeholder):
        shape = value.blank.shape if value.form is None else value.form.shape
        stored = PlannedWeight(shape, value.cast_from or value.blank.dtype, value.origin, value.form)
        if value.values_read is None and (is_adopted or value.cast_from is None):
            return stored
        values = value.with_values()
        if stored.is_text and torch.equal(values, value.origin.file.peek(value.origin.name)):  # It was only looked at.
            return stored
        value = values
    if not isinstance(value, Tensor):
        raise NeedsValuesError
    return PlannedWeight(value.shape, value.dtype, value)
