"""Cutting the wanted tensors into large reads, in storage order."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import torch

from ..common.units import KIB, MIB
from ..formats.header import Header, StoredTensor

BUFFER_BYTES = 8 * MIB  # A power of two, since torch rounds pinned memory up to one.
# A buffer holds two, since fast reads join them, widened to whole pages for a direct read.
SPAN_BYTES = BUFFER_BYTES // 2 - 64 * KIB

_KEPT_PLANS = 12
_TENSORS_OF_KEPT_PLANS = range(100, 10_000)  # A smaller one costs nothing, and would push out a model's.


class Piece(NamedTuple):
    """A run of whole elements of one tensor."""

    tensor: StoredTensor
    start: int
    end: int

    @property
    def first_element(self) -> int:
        return (self.start - self.tensor.start) // self.tensor.dtype.itemsize


@dataclass
class Span:
    """One read. It may include unwanted bytes between its pieces. Loads share it, so none may change it."""

    start: int
    end: int
    pieces: list[Piece] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    def joined(self, following: "Span") -> "Span":
        return Span(self.start, following.end, self.pieces + following.pieces)


def plan_spans(tensors: Iterable[StoredTensor], *, bridge_bytes: int = 0, span_bytes: int = SPAN_BYTES) -> list[Span]:
    """Spans end on a grid of `span_bytes`, or just before it where an element lies across the line.

    Gaps of up to `bridge_bytes` are read through, where that is cheaper than seeking past them.
    """
    in_order = tuple(sorted(tensors, key=attrgetter("start")))
    return list((_cut_known if len(in_order) in _TENSORS_OF_KEPT_PLANS else _cut)(in_order, bridge_bytes, span_bytes))


def _cut(tensors: tuple[StoredTensor, ...], bridge_bytes: int, span_bytes: int) -> list[Span]:
    spans: list[Span] = []
    position = 0
    for tensor in tensors:
        if tensor.start == tensor.end:
            continue
        if spans and 0 < tensor.start - position <= bridge_bytes:
            gap = StoredTensor("", torch.uint8, (tensor.start - position,), position, tensor.start)
            _extend(spans, gap, span_bytes, wanted=False)
        _extend(spans, tensor, span_bytes, wanted=True)
        position = tensor.end
    return spans


_cut_known = lru_cache(maxsize=_KEPT_PLANS)(_cut)  # Files of one architecture share a plan for their copies in RAM.


def plan_raw_spans(start: int, end: int) -> list[Span]:
    """Spans over a range of bytes, whatever they hold."""
    spans: list[Span] = []
    _extend(spans, StoredTensor("", torch.uint8, (end - start,), start, end), SPAN_BYTES, wanted=False)
    return spans


def _extend(spans: list[Span], tensor: StoredTensor, span_bytes: int, *, wanted: bool) -> None:
    _, dtype, _, start, last = tensor
    itemsize = dtype.itemsize
    while start < last:
        cell = (start + itemsize - 1) // span_bytes  # Where the first element ends.
        room = (cell + 1) * span_bytes - start
        end = min(last, start + room - room % itemsize)
        if not spans or spans[-1].end != start or (start - 1) // span_bytes != cell:
            spans.append(Span(start, end))
        spans[-1].end = end
        if wanted:
            spans[-1].pieces.append(Piece(tensor, start, end))
        start = end


def pack(tensors: Iterable[tuple[str, torch.dtype, tuple[int, ...]]]) -> dict[str, StoredTensor]:
    """Lays tensors end to end. The widest dtypes go first, which aligns them all without padding."""
    layout = {}
    position = 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -tensor[1].itemsize):
        end = position + torch.Size(shape).numel() * dtype.itemsize
        layout[name] = StoredTensor(name, dtype, shape, position, end)
        position = end
    return layout


def header_for(tensors: dict[str, torch.Tensor]) -> Header:
    """Describes tensors that are already in RAM as if they were a file."""
    return Header(pack((name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()), {}, 0)
