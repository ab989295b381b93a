"""Noticing a damaged copy at the pace of an NVMe drive, which a CRC cannot keep on a small CPU."""

import threading
from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from ...common.errors import CheckpointError
from ...formats.header import StoredTensor
from ...system.raw import as_memoryview
from ...transfer.spans import Span

MODULUS = 1 << 64

_WORD_BYTES = 8
_PAGE_BYTES = 4096


class DamagedCopyError(CheckpointError):
    """A staged copy is not as it was written."""


def word_sum(data: memoryview, offset: int) -> int:
    """Adds up a file's 64-bit words, as far as they lie in `data`. The sums of adjacent pieces add up too.

    Those of page n count 2n + 1 times, so that a page in the wrong place is noticed.
    """
    head = min(len(data), -offset % _WORD_BYTES)
    tail = len(data) - (len(data) - head) % _WORD_BYTES
    total = _weight(offset) * int.from_bytes(data[:head], "little") << 8 * (offset % _WORD_BYTES)
    total += _weight(offset + tail) * int.from_bytes(data[tail:], "little")
    if tail > head:
        words, first = np.frombuffer(data[head:tail], "<u8"), offset + head
        starts = np.arange(-(first % _PAGE_BYTES // _WORD_BYTES), len(words), _PAGE_BYTES // _WORD_BYTES)
        starts[0] = 0
        weights = np.arange(_weight(first), _weight(first) + 2 * len(starts), 2, dtype=np.uint64)
        total += int(np.add.reduceat(words, starts).dot(weights))
    return total % MODULUS


def _weight(offset: int) -> int:
    return 2 * (offset // _PAGE_BYTES) + 1


class Checker:
    """A tap that raises as soon as it has seen the whole of a damaged tensor."""

    def __init__(self, tensors: Iterable[StoredTensor], sums: Mapping[str, int]) -> None:
        self._owed = {tensor.name: (tensor.nbytes, sums[tensor.name]) for tensor in tensors}
        self._lock = threading.Lock()

    def __call__(self, span: Span, raw: Tensor) -> None:
        data = as_memoryview(raw)
        for tensor, start, end in span.pieces:
            seen = word_sum(data[start - span.start : end - span.start], start)
            with self._lock:
                nbytes, rest = self._owed[tensor.name]
                nbytes, rest = self._owed[tensor.name] = nbytes - (end - start), (rest - seen) % MODULUS
            if rest and not nbytes:
                raise DamagedCopyError(f"The values of {tensor.name} have changed.")
