"""Finding long runs of zeros in the bytes that a read brings anyway."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..common.units import KIB

MIN_RUN_BYTES = 16 * KIB  # The least that a torrent client asks for.

_BLOCK_BYTES = MIN_RUN_BYTES // 2
_WORD_BYTES = 8
_REACH_BYTES = MIN_RUN_BYTES + _WORD_BYTES  # A longer stretch of a run has a zero block of its own.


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
        self._scanned.append((offset, offset + len(data)))
        seeds = _zero_blocks(data) if len(data) >= _BLOCK_BYTES else []
        if not any(data[:_WORD_BYTES]):
            seeds.append((0, 0))
        if not any(data[-_WORD_BYTES:]):
            seeds.append((len(data), len(data)))
        for start, end in seeds:
            before, after = bytes(data[max(0, start - _REACH_BYTES) : start]), bytes(data[end : end + _REACH_BYTES])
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
    joined: list[Extent] = []
    for start, end in sorted(ranges):
        if joined and start <= joined[-1].end:
            joined[-1] = Extent(joined[-1].start, max(end, joined[-1].end))
        else:
            joined.append(Extent(start, end))
    return joined
