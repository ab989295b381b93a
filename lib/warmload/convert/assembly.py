"""Putting the new file's bytes together in RAM, in order, one batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.units import MIB
from ..formats.header import StoredTensor
from ..transfer.devices import make_writer
from ..transfer.sources import FileSource
from ..transfer.spans import plan_spans
from ..transfer.stream import Stream
from ..transfer.transfer import Transfer
from .ranges import finite_peak_of, is_in_range, peak_of
from .recipe import Recipe
from .source import Slice, Whole

BATCH_BYTES = 64 * MIB


class Band(NamedTuple):
    """Consecutive rows of a tensor of the new file, and where in them each stored run belongs."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: list[tuple[StoredTensor, tuple[slice, ...]]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def batches_of(recipe: Recipe) -> Iterator[list[Band]]:
    batch: list[Band] = []
    nbytes = 0
    for tensor in recipe.layout.values():
        for band in _bands_of(tensor, recipe.source.tensors[tensor.name]):
            if batch and nbytes + band.nbytes > BATCH_BYTES:
                yield batch
                batch, nbytes = [], 0
            batch.append(band)
            nbytes += band.nbytes
    if batch:
        yield batch


def assemble(
    batch: Sequence[Band], room: Tensor, source: FileSource, before_each_read: Callable[[], None]
) -> list[tuple[str, float]]:
    """Fills `room`. Returns the name and the largest finite magnitude of each band that was cast."""
    rooms = room.split([band.nbytes for band in batch])
    bands = [(band, raw.view(band.dtype).view(band.shape)) for band, raw in zip(batch, rooms, strict=True)]
    _read(source, [(run, values[where]) for band, values in bands for run, where in band.parts], before_each_read)

    def peak(band: Band, values: Tensor) -> float:
        if is_in_range(found := peak_of(values), band.dtype):
            return found
        # Only the stored values tell whether the cast made these infinities or zeros.
        return max(_stored_peak(source, run, before_each_read) for run, _ in band.parts)

    return [(band.name, peak(band, values)) for band, values in bands if band.dtype != band.parts[0][0].dtype]


def _bands_of(tensor: StoredTensor, whole: Whole) -> Iterator[Band]:
    if not tensor.nbytes:
        return
    shape, slices = whole.shape, whole.slices
    if len(slices) == 1:  # Flat, so that even a single huge row is cut up.
        shape = (math.prod(shape),)
        slices = [Slice(slices[0].stored._replace(shape=shape), (0,))]
    rows_at_once = max(1, BATCH_BYTES // 2 // (tensor.nbytes // shape[0]))
    for first in range(0, shape[0], rows_at_once):
        end = min(shape[0], first + rows_at_once)
        parts = [_part(each, first, end) for each in slices if each.offsets[0] < end and first < each.ends[0]]
        yield Band(tensor.name, tensor.dtype, (end - first, *shape[1:]), parts)


def _part(piece: Slice, first_row: int, end_row: int) -> tuple[StoredTensor, tuple[slice, ...]]:
    stored, first, end = piece.stored, max(first_row, piece.offsets[0]), min(end_row, piece.ends[0])
    row_bytes = stored.nbytes // stored.shape[0]
    start = stored.start + (first - piece.offsets[0]) * row_bytes
    run = StoredTensor(
        str(start), stored.dtype, (end - first, *stored.shape[1:]), start, start + (end - first) * row_bytes
    )
    return run, (slice(first - first_row, end - first_row), *map(slice, piece.offsets[1:], piece.ends[1:]))


def _read(source: FileSource, runs: list[tuple[StoredTensor, Tensor]], before_each_read: Callable[[], None]) -> None:
    transfer = Transfer({run.name: destination for run, destination in runs}, make_writer)
    Stream(source, plan_spans(run for run, _ in runs), transfer).run(before_each_read=before_each_read)


def _stored_peak(source: FileSource, run: StoredTensor, before_each_read: Callable[[], None]) -> float:
    _read(source, [(run, values := run.empty())], before_each_read)
    return finite_peak_of(values)
