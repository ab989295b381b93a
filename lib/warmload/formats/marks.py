"""Telling an architecture by the names and sizes of its tensors.

A mark is the start of a name. With a leading `*` it may be anywhere in a name, and `|` separates spellings.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

Shapes = Mapping[str, tuple[int, ...]]

ROWS, COLUMNS, VALUES = 0, 1, None


class Size(NamedTuple):
    """The mark of a tensor with a certain size. It spells the name to its end."""

    name: str
    size: int
    axis: int | None = ROWS


Mark = str | Size


class Names:
    """The names and shapes of some tensors, to look marks up in."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self._text = "\n".join(["", *shapes, ""])  # One search for each mark, since a checkpoint has thousands.

    def has(self, mark: Mark) -> bool:
        if isinstance(mark, Size):
            return any(self._size(name, mark.axis) == mark.size for name in self._find(mark.name, ending="\n"))
        return any(spelling in self._text for spelling in _spellings(mark))

    def marked(self, mark: str) -> set[str]:
        return set(self._find(mark))

    def below(self, prefix: str) -> "Names":
        """Those that begin with the prefix, without it."""
        return Names({name[len(prefix) :]: shape for name, shape in self.shapes.items() if name.startswith(prefix)})

    def _find(self, mark: str, ending: str = "") -> Iterator[str]:
        for spelling in _spellings(mark):
            end = 0
            while (at := self._text.find(spelling + ending, end)) >= 0:
                end = self._text.index("\n", at + 1)
                name = self._text[self._text.rindex("\n", 0, at + 1) + 1 : end]
                if name in self.shapes:  # Not so if it has a line break of its own.
                    yield name

    def _size(self, name: str, axis: int | None) -> int | None:
        """In values, also where two of them share a byte."""
        shape = self.shapes[name]
        if f"{name}_scale_2" in self.shapes and len(shape) == 2:  # NVFP4
            shape = (shape[0], 2 * shape[1])
        elif f"{name}.absmax" in self.shapes:  # bitsandbytes flattens the matrix.
            values, rows = 2 * math.prod(shape), self._rows_by_bias(name)
            if not rows:
                return values if axis is VALUES else None
            shape = (rows, values // rows)
        if axis is None:
            return math.prod(shape)
        return shape[axis] if axis < len(shape) else None

    def _rows_by_bias(self, name: str) -> int | None:
        """An attention's keys have no bias, but are as many as its outputs."""
        biases = (name.removesuffix("weight") + "bias", name.removesuffix("to_k.weight") + "to_out.0.bias")
        return next((math.prod(self.shapes[bias]) for bias in biases if bias in self.shapes), None)


def _spellings(mark: str) -> Iterable[str]:
    return (spelling[1:] if spelling.startswith("*") else f"\n{spelling}" for spelling in mark.split("|"))


@dataclass(frozen=True)
class Architecture:
    """A kind of network: it has all of the `marks`, and none of those in `absent`."""

    name: str
    marks: tuple[Mark, ...]
    absent: tuple[Mark, ...] = ()

    def fits(self, names: Names) -> bool:
        return all(map(names.has, self.marks)) and not any(map(names.has, self.absent))
