"""Tensors without values, on which a host's own code can rehearse a load.

The host renames, sorts and slices them, and each remembers where its values lie. Where the host
needs values, to transpose a matrix or guess the prediction type, they are read for it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .files import ModelFile

_MAX_READS = 16  # Each is a seek on a hard disk. A host that wants more is converting the file.
_FACTS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "nelement", "element_size", "is_floating_point")),
    Tensor.__len__,
    Tensor.__hash__,
}


class NeedsValuesError(Exception):
    """The load cannot be rehearsed without reading much of the file."""


class Origin(NamedTuple):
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
        return {name: Placeholder.make(stored[name].empty("meta"), Origin(file, name), self) for name in file.names}

    def read(self, origin: Origin, shape: torch.Size) -> Tensor:
        self.reads += 1
        try:
            if self.reads > _MAX_READS or origin.file.load is None:
                raise NeedsValuesError
            return origin.file.load.peek(origin.name).view(-1)[origin.first_element :][: shape.numel()].view(shape)
        except Exception as error:
            self.failure = error
            raise


class Placeholder(Tensor):
    origin: Origin
    blank: Tensor  # The same shape and dtype, without the cost of asking a subclass.
    values_read: Tensor | None
    maker: Placeholders

    @staticmethod
    def make(blank: Tensor, origin: Origin, maker: Placeholders) -> "Placeholder":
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
