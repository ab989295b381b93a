"""Finding runs of zeros in the bytes that a read brings anyway, and telling a download's holes among them.

A trainer or merger blanks whole tensors, rows or columns. A downloader knows nothing of those, so
its zeros begin or end in the middle of a row of ordinary values.
"""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ..common.units import KIB, MIB
from .contents import BARE_MODEL, CHECKPOINT, identify
from .header import StoredTensor

MIN_RUN_BYTES = 16 * KIB  # The least that a torrent client asks for.

_BLOCK_BYTES = MIN_RUN_BYTES // 2
_WORD_BYTES = 8
_REACH_BYTES = MIN_RUN_BYTES + _WORD_BYTES  # A longer stretch of a run has a zero block of its own.

ReadBytes = Callable[[int, int], bytes]  # Takes a start and an end.

BACKWARDS, FORWARDS = -1, 1

_MIN_ROW_ELEMENTS = 64  # A kernel's own height and width are no rows.
_PACKED_BYTES = 1 * MIB  # A flat tensor of this size is a packed matrix, as in NF4.
_PACKED_ROW_ELEMENTS = 32
_SCALES_OF_BLOCKS = ("absmax", "scale", "scales")  # Their rows may have any length.
_VALUE_BYTES = 8
_PIECE_BYTES = 256 * KIB  # The least that a torrent of a model has.
_NEAR_BYTES = 64
_MAX_CONTEXT_BYTES = 256 * KIB
_LOOKS_FOR_A_TENSOR = 4  # A sparse one has thousands of runs.
_PROBE_BYTES = 4 * KIB
_LOST_END_BYTES = 4 * MIB
_LOST_END_TENSORS = 3
_LOST_END_PROBES = 16
_NEARLY_ALL = 0.9
_ZEROS = re.compile(b"\0+")


class Extent(NamedTuple):
    """A range of bytes."""

    start: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start


class ZeroScanner:
    """Collects the runs of zeros in reads that come in any order, from any thread."""

    def __init__(self) -> None:
        self._scanned: list[tuple[int, int]] = []
        self._zeros: list[tuple[int, int]] = []

    def scan(self, offset: int, data: memoryview) -> None:
        """Looks at one word in every 16 KiB, and closer only where that is zero."""
        if not data:
            return
        self._scanned.append((offset, offset + len(data)))
        seeds = _zero_blocks(data) if len(data) >= _BLOCK_BYTES else []
        if not data[0] and not any(data[:_WORD_BYTES]):
            seeds.append((0, 0))
        if not data[-1] and not any(data[-_WORD_BYTES:]):
            seeds.append((len(data), len(data)))
        for start, end in seeds:
            before = bytes(data[max(0, start - _REACH_BYTES) : start])
            after = bytes(data[end : end + _REACH_BYTES])
            self._zeros.append((offset + start - leading_zeros(before[::-1]), offset + end + leading_zeros(after)))

    def runs(self) -> list[Extent]:
        """The long runs, and those that may go on in bytes that were not read."""
        limits = self.limits() if self._zeros else set()
        return [run for run in _joined(self._zeros) if run.nbytes >= MIN_RUN_BYTES or limits.intersection(run)]

    def limits(self) -> set[int]:
        """The offsets at which the scanned bytes border on others."""
        return {offset for extent in _joined(self._scanned) for offset in extent}


def leading_zeros(data: bytes) -> int:
    return len(data) - len(data.lstrip(b"\0"))


def _zero_blocks(data: memoryview) -> list[tuple[int, int]]:
    count = len(data) // _BLOCK_BYTES
    # A long run covers one of these words and a block beside it, or else the last block.
    words = np.ndarray((count + 1) // 2, np.uint64, data, strides=(2 * _BLOCK_BYTES,))
    if np.count_nonzero(words) == len(words) and any(data[(count - 1) * _BLOCK_BYTES :][:_WORD_BYTES]):
        return []
    later = 2 * np.flatnonzero(words == 0)
    suspects = np.concatenate([later[later > 0] - 1, later, [count - 1]])
    blocks = np.ndarray((count, _BLOCK_BYTES // _WORD_BYTES), np.uint64, data)
    starts = (suspects[blocks[suspects].max(axis=1) == 0] * _BLOCK_BYTES).tolist()
    return list(_joined((start, start + _BLOCK_BYTES) for start in starts))


def _joined(ranges: Iterable[tuple[int, int]]) -> list[Extent]:
    starts: list[int] = []
    ends: list[int] = []
    for start, end in sorted(ranges):  # There is one for each tensor, so no object is made here.
        if not ends or start > ends[-1]:
            starts.append(start)
            ends.append(end)
        elif end > ends[-1]:
            ends[-1] = end
    return list(map(Extent, starts, ends))


class HoleFinder:
    """Judges runs of zeros among the tensors of one file. It reads only around edges that need a closer look."""

    def __init__(self, tensors: Iterable[StoredTensor], read: ReadBytes) -> None:
        self._tensors = sorted([tensor for tensor in tensors if tensor.end > tensor.start], key=attrgetter("start"))
        self._starts = [tensor.start for tensor in self._tensors]
        self._data = Extent(self._starts[0], self._tensors[-1].end) if self._tensors else Extent(0, 0)
        self._read = read
        self._looks: Counter[str] = Counter()

    def first_hole(self, runs: Iterable[Extent], limits: Collection[int] = ()) -> Extent | None:
        """A run that touches one of the `limits` is followed into the bytes beyond it."""
        for start, end in runs:
            run = Extent(
                self._follow(start, BACKWARDS) if start in limits else max(start, self._data.start),
                self._follow(end, FORWARDS) if end in limits else min(end, self._data.end),
            )
            if run.nbytes >= MIN_RUN_BYTES and self._is_hole(run):
                return run
        return None

    def _is_hole(self, run: Extent) -> bool:
        first, last = self._tensor_around(run.start), self._tensor_around(run.end)
        if first and self._cuts_row(first, run.start, BACKWARDS) and not _is_padding(first, run.end - first.end):
            return True
        if last and self._cuts_row(last, run.end, FORWARDS) and not _is_padding(last, last.start - run.start):
            return True
        # An edge may fall between two rows by chance, and in a file that is aligned to pages it often does.
        if run.end == self._data.end:
            return (first is not None and _is_on_grid(run.start, MIB)) or self._is_lost_end(run, first)
        if first is None or last is None:
            return False
        is_deep_in_two = first is not last and min(first.end - run.start, run.end - last.start) >= MIN_RUN_BYTES
        return all(_is_on_grid(edge, MIN_RUN_BYTES if is_deep_in_two else _PIECE_BYTES) for edge in run)

    def _is_lost_end(self, run: Extent, first: StoredTensor | None) -> bool:
        """Whether a run to the end of the file is too unlike a part that was blanked."""
        later = self._tensors[bisect_left(self._starts, run.start) :]
        if len(later) < _LOST_END_TENSORS or self._data.end - later[0].start < _LOST_END_BYTES:
            return False
        share = run.nbytes / self._data.nbytes
        if first is None:
            shapes = {tensor.name: tensor.shape for tensor in later}
            is_lost = share >= _NEARLY_ALL and identify(shapes).kind in (CHECKPOINT, BARE_MODEL, "VAE")
        else:
            is_most = share >= 1 / 2 and "emb" not in first.name  # An embedding's last rows may be unused.
            is_lost = is_most or _is_flat(first) or _is_on_grid(run.start, _PROBE_BYTES)
        probed = [first or later[0], *later[:: len(later) // _LOST_END_PROBES + 1]]  # `_follow` may skip values.
        return is_lost and not any(any(self._look(t.end, BACKWARDS, _PROBE_BYTES, _extent(t))) for t in probed)

    def _tensor_around(self, offset: int) -> StoredTensor | None:
        """None at a tensor's bounds, or as near to them as a value's own zero bytes reach."""
        index = bisect_left(self._starts, offset - _VALUE_BYTES) - 1
        return self._tensors[index] if index >= 0 and offset + _VALUE_BYTES < self._tensors[index].end else None

    def _cuts_row(self, tensor: StoredTensor, edge: int, outwards: int) -> bool:
        """Whether the run takes more of a row than the zeros beside it explain, as sparse values or padding would."""
        row, chance = _row_bytes(tensor), 2 * tensor.dtype.itemsize
        taken = outwards * (edge - tensor.start) % row
        if taken <= chance or self._looks[tensor.name] == _LOOKS_FOR_A_TENSOR:
            return False
        self._looks[tensor.name] += 1
        beside = self._look(edge, outwards, min(row + KIB, _MAX_CONTEXT_BYTES), _extent(tensor))
        taken = (taken + leading_zeros(beside)) % row  # The scanner may miss the last few bytes of a run.
        longest = max(map(len, _ZEROS.findall(beside)), default=0)
        is_dense = len(beside) >= min(row, _MAX_CONTEXT_BYTES) and 4 * longest < len(beside)
        is_dense &= bytes(_NEAR_BYTES // 4) not in beside[:_NEAR_BYTES]  # A row may be dead but for a few values.
        return is_dense and taken > chance + 4 * longest

    def _follow(self, edge: int, outwards: int) -> int:
        """Where the zeros end, found with a few small reads: by steps that double, and then halve."""
        edge = min(max(edge, self._data.start), self._data.end)
        step, has_overshot = 0, False
        while True:
            seen = self._look(edge + outwards * step, outwards, _PROBE_BYTES, self._data)
            if leading_zeros(seen) == _PROBE_BYTES:
                edge += outwards * (step + _PROBE_BYTES)
                step = step if has_overshot else 2 * step + _PROBE_BYTES
            elif step:
                step = step // 2 if step > _PROBE_BYTES else 0
                has_overshot = True
            else:
                return edge + outwards * leading_zeros(seen)

    def _look(self, offset: int, outwards: int, nbytes: int, within: Extent) -> bytes:
        """The bytes beyond an offset, the nearest first."""
        start, end = sorted((offset, offset + outwards * nbytes))
        start, end = max(start, within.start), min(end, within.end)
        return self._read(start, end)[::outwards] if start < end else b""


def _row_bytes(tensor: StoredTensor) -> int:
    if _is_flat(tensor):
        is_packed = tensor.nbytes >= _PACKED_BYTES and not tensor.name.endswith(_SCALES_OF_BLOCKS)
        return tensor.dtype.itemsize * (_PACKED_ROW_ELEMENTS if is_packed else 1)
    sizes = [size for size in tensor.shape if size > 1]
    rows = [math.prod(sizes[axis:]) for axis in range(1, len(sizes))]
    return tensor.dtype.itemsize * min((row for row in rows if row >= _MIN_ROW_ELEMENTS), default=rows[0])


def _is_flat(tensor: StoredTensor) -> bool:
    return sum(size > 1 for size in tensor.shape) < 2


def _is_padding(tensor: StoredTensor, bytes_beyond: int) -> bool:
    """Whether a run fills up one end of a flat tensor, and goes no further."""
    return _is_flat(tensor) and 0 <= bytes_beyond < MIN_RUN_BYTES


def _is_on_grid(offset: int, step: int) -> bool:
    return min(offset % step, -offset % step) < _VALUE_BYTES


def _extent(tensor: StoredTensor) -> Extent:
    return Extent(tensor.start, tensor.end)
