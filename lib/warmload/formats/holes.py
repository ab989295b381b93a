"""Telling a hole, which a downloader has yet to fill, from zeros that are meant.

A trainer or merger blanks whole tensors, rows or columns. A downloader knows nothing of those, so
its zeros begin or end in the middle of a row of ordinary values.
"""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from ..common.units import KIB, MIB
from .header import StoredTensor
from .zeros import MIN_RUN_BYTES, Extent, leading_zeros

ReadBytes = Callable[[int, int], bytes]  # Takes a start and an end.

BACKWARDS, FORWARDS = -1, 1

_MIN_ROW_ELEMENTS = 64  # A kernel's own height and width are no rows.
_PACKED_BYTES = 1 * MIB  # A flat tensor of this size is a packed matrix, as in NF4.
_PACKED_ROW_ELEMENTS = 32
_MAX_CONTEXT_BYTES = 256 * KIB
_LOOKS_FOR_A_TENSOR = 4  # A sparse one has thousands of runs.
_PROBE_BYTES = 4 * KIB
_LOST_END_BYTES = 4 * MIB
_LOST_END_TENSORS = 3
_LOST_END_PROBES = 16
_ZEROS = re.compile(b"\0+")


class HoleFinder:
    """Judges runs of zeros among the tensors of one file. It reads only around edges that need a closer look."""

    def __init__(self, tensors: Iterable[StoredTensor], read: ReadBytes) -> None:
        self._tensors = sorted((tensor for tensor in tensors if tensor.nbytes), key=lambda tensor: tensor.start)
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
        if first and self._cuts_row(first, run.start, BACKWARDS):
            return True
        if last and self._cuts_row(last, run.end, FORWARDS):
            return True
        # An edge may fall between two rows by chance, and in a file that is aligned to pages it often does.
        if first is None or first.end - run.start < MIN_RUN_BYTES:
            return False
        if run.end == self._data.end:
            return self._is_lost_end(first)
        is_in_pieces = all(min(edge % MIN_RUN_BYTES, -edge % MIN_RUN_BYTES) < 8 for edge in run)
        return is_in_pieces and last is not None and last is not first and run.end - last.start >= MIN_RUN_BYTES

    def _is_lost_end(self, first: StoredTensor) -> bool:
        """Whether much follows a tensor, and only zeros. `_follow` may have stepped over some values."""
        later = self._tensors[bisect_left(self._starts, first.end) :]
        if len(later) < _LOST_END_TENSORS or self._data.end - first.end < _LOST_END_BYTES:
            return False
        probed = [first, *later[:: len(later) // _LOST_END_PROBES + 1]]
        return not any(any(self._look(t.end, BACKWARDS, _PROBE_BYTES, Extent(t.start, t.end))) for t in probed)

    def _tensor_around(self, offset: int) -> StoredTensor | None:
        """None at a tensor's bounds."""
        index = bisect_left(self._starts, offset) - 1
        return self._tensors[index] if index >= 0 and offset < self._tensors[index].end else None

    def _cuts_row(self, tensor: StoredTensor, edge: int, outwards: int) -> bool:
        """Whether the run takes more of a row than the zeros beside it explain, as sparse values or padding would."""
        row, chance = _row_bytes(tensor), 2 * tensor.dtype.itemsize
        taken = outwards * (edge - tensor.start) % row
        if taken <= chance or self._looks[tensor.name] == _LOOKS_FOR_A_TENSOR:
            return False
        self._looks[tensor.name] += 1
        beside = self._look(edge, outwards, min(row + KIB, _MAX_CONTEXT_BYTES), Extent(tensor.start, tensor.end))
        taken = (taken + leading_zeros(beside)) % row  # The scanner may miss the last few bytes of a run.
        longest = max(map(len, _ZEROS.findall(beside)), default=0)
        is_dense = len(beside) >= min(row, _MAX_CONTEXT_BYTES) and 4 * longest < len(beside)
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
                step, has_overshot = step // 2 if step > _PROBE_BYTES else 0, True
            else:
                return edge + outwards * leading_zeros(seen)

    def _look(self, offset: int, outwards: int, nbytes: int, within: Extent) -> bytes:
        """The bytes beyond an offset, the nearest first."""
        start, end = sorted((offset, offset + outwards * nbytes))
        start, end = max(start, within.start), min(end, within.end)
        return self._read(start, end)[::outwards] if start < end else b""


def _row_bytes(tensor: StoredTensor) -> int:
    sizes = [size for size in tensor.shape if size > 1]
    if len(sizes) < 2:
        return tensor.dtype.itemsize * (_PACKED_ROW_ELEMENTS if tensor.nbytes >= _PACKED_BYTES else 1)
    rows = [math.prod(sizes[axis:]) for axis in range(1, len(sizes))]
    return tensor.dtype.itemsize * min((row for row in rows if row >= _MIN_ROW_ELEMENTS), default=rows[0])
