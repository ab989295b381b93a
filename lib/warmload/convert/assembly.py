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
from .plan import ConversionPlan
from .source import Slice, SourceTensor

BATCH_BYTES = 64 * MIB


class BlockRead(NamedTuple):
    """Consecutive stored rows, and where in a block they belong."""

    stored: StoredTensor
    where: tuple[slice, ...]


class RowBlock(NamedTuple):
    """Consecutive rows of a tensor of the new file, and the reads that fill them."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    reads: list[BlockRead]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def batches_of(plan: ConversionPlan) -> Iterator[list[RowBlock]]:
    batch: list[RowBlock] = []
    nbytes = 0
    for tensor in plan.layout.values():
        for block in _blocks_of(tensor, plan.source.tensors[tensor.name]):
            if batch and nbytes + block.nbytes > BATCH_BYTES:
                yield batch
                batch, nbytes = [], 0
            batch.append(block)
            nbytes += block.nbytes
    if batch:
        yield batch


def assemble(
    batch: Sequence[RowBlock], room: Tensor, source: FileSource, before_each_read: Callable[[], None]
) -> list[tuple[str, float]]:
    """Fills `room`. Returns the name and the largest finite magnitude of each block that was cast."""
    rooms = room.split([block.nbytes for block in batch])
    blocks = [(block, raw.view(block.dtype).view(block.shape)) for block, raw in zip(batch, rooms, strict=True)]
    destinations = [(read.stored, values[read.where]) for block, values in blocks for read in block.reads]
    _read(source, destinations, before_each_read)

    peaks = []
    for block, values in blocks:
        if block.dtype == block.reads[0].stored.dtype:
            continue
        peak = peak_of(values)
        if not is_in_range(peak, block.dtype):  # Only the stored values tell whether the cast is to blame.
            peak = max(_stored_peak(source, read.stored, before_each_read) for read in block.reads)
        peaks.append((block.name, peak))
    return peaks


def _blocks_of(tensor: StoredTensor, whole: SourceTensor) -> Iterator[RowBlock]:
    if not tensor.nbytes:
        return
    shape, slices = whole.shape, whole.slices
    if len(slices) == 1:  # Flat, so that even a single huge row is cut up.
        shape = (math.prod(shape),)
        slices = [Slice(slices[0].stored._replace(shape=shape), (0,))]
    rows_at_once = max(1, BATCH_BYTES // 2 // (tensor.nbytes // shape[0]))
    for first in range(0, shape[0], rows_at_once):
        end = min(shape[0], first + rows_at_once)
        reads = [_read_of(each, first, end) for each in slices if each.offsets[0] < end and first < each.ends[0]]
        yield RowBlock(tensor.name, tensor.dtype, (end - first, *shape[1:]), reads)


def _read_of(piece: Slice, first_row: int, end_row: int) -> BlockRead:
    """What a slice holds of these rows of its tensor."""
    stored = piece.stored
    first, end = max(first_row, piece.offsets[0]), min(end_row, piece.ends[0])
    row_bytes = stored.nbytes // stored.shape[0]
    start = stored.start + (first - piece.offsets[0]) * row_bytes
    shape = (end - first, *stored.shape[1:])
    rows = StoredTensor(str(start), stored.dtype, shape, start, start + shape[0] * row_bytes)
    other_axes = map(slice, piece.offsets[1:], piece.ends[1:])
    return BlockRead(rows, (slice(first - first_row, end - first_row), *other_axes))


def _read(source: FileSource, runs: list[tuple[StoredTensor, Tensor]], before_each_read: Callable[[], None]) -> None:
    transfer = Transfer({run.name: destination for run, destination in runs}, make_writer)
    Stream(source, plan_spans(run for run, _ in runs), transfer).run(before_each_read=before_each_read)


def _stored_peak(source: FileSource, run: StoredTensor, before_each_read: Callable[[], None]) -> float:
    values = run.empty()
    _read(source, [(run, values)], before_each_read)
    return finite_peak_of(values)


def is_in_range(peak: float, dtype: torch.dtype) -> bool:
    """For a tensor's largest magnitude. Below the normal numbers, all its values would lose digits or vanish."""
    rounded = float(torch.tensor(peak, dtype=torch.float64).to(dtype))
    return torch.finfo(dtype).tiny <= rounded <= torch.finfo(dtype).max


def peak_of(values: Tensor) -> float:
    """The largest magnitude, found by the bits, which is many times faster than fp16 arithmetic on a CPU."""
    raw, width = values.view(-1).view(torch.uint8).numpy(), values.dtype.itemsize
    sign = 1 << (8 * width - 1)
    bits = max(int(raw.view(f"i{width}").max()), int(raw.view(f"u{width}").max()) - sign)
    return float(torch.frombuffer(bytearray(bits.to_bytes(width, "little")), dtype=values.dtype))


def finite_peak_of(values: Tensor) -> float:
    """Slower, but passes over infinities and NaNs, which a cast leaves as they are."""
    return max(float(piece.double().nan_to_num(0, 0, 0).abs().max()) for piece in values.view(-1).split(MIB))
