"""Where the bytes of a span come from."""

import io
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from torch import Tensor

from ..checkpoint.errors import explaining_os_errors
from ..checkpoint.identity import FileIdentity
from ..units import KIB
from .files import open_for_reading, read_at
from .memory import PAGE_BYTES, as_memoryview, copy_bytes, flat_bytes
from .pacing import FEW, Pacer
from .plan import SPAN_BYTES, Span

RAM_DEPTH = min(FEW, os.cpu_count() or 1)

_TRIAL_BYTES = 512 * KIB  # Small, because on a hard disk the trial is all seeking.


class Source(Protocol):
    @property
    def depth(self) -> int:
        """How many spans may be fetched at once."""

    def fetch(self, span: Span, buffer: Tensor) -> Tensor:
        """The span's bytes: a view of `buffer`, or of memory that the source already has."""


class FileSource:
    """Reads a file up to the offset `end`, at the pace that suits its storage."""

    def __init__(self, file: FileIdentity, end: int, allow_direct: bool = True) -> None:
        self._file = file
        self._end = end
        self._position = 0
        self._handles: dict[tuple[int, bool], io.FileIO] = {}
        self._pacer = Pacer(self._measure_overlap)
        if not allow_direct:
            self._pacer.refuse_direct()

    @property
    def depth(self) -> int:
        return self._pacer.depth

    def fetch(self, span: Span, buffer: Tensor) -> Tensor:
        with explaining_os_errors(self._file.path):
            began = time.perf_counter()
            raw = self._read_direct(span, buffer) if self._pacer.direct else None
            if raw is None:
                raw = self._read_buffered(span, buffer)
            self._position = span.end
            self._pacer.observe(span.nbytes, time.perf_counter() - began)
        return raw

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()

    def _handle(self, *, direct: bool) -> io.FileIO:
        key = (threading.get_ident(), direct)
        if key not in self._handles:
            self._handles[key] = open_for_reading(self._file.path, direct=direct)
        return self._handles[key]

    def _read_buffered(self, span: Span, buffer: Tensor) -> Tensor:
        lead = span.start % PAGE_BYTES  # Keeps each tensor as aligned in the buffer as in the file.
        raw = buffer[lead : lead + span.nbytes]
        read_at(self._handle(direct=False), self._file.path, span.start, as_memoryview(raw))
        return raw

    def _read_direct(self, span: Span, buffer: Tensor) -> Tensor | None:
        lead = span.start % PAGE_BYTES
        needed = lead + span.nbytes
        pages = as_memoryview(buffer[: needed + -needed % PAGE_BYTES])
        try:
            read_at(self._handle(direct=True), self._file.path, span.start - lead, pages, at_least=needed)
        except OSError:  # Some file systems refuse on opening, and others only on reading.
            self._pacer.refuse_direct()
            return None
        return buffer[lead:needed]

    def _measure_overlap(self) -> float:
        """Reads a little of several later spans at once. The system's cache keeps it for their turn."""
        offsets = [self._position + SPAN_BYTES * (index + 1) for index in range(FEW)]
        if offsets[-1] + _TRIAL_BYTES > self._end:
            return 0.0

        def timed_read(offset: int) -> float:
            with open_for_reading(self._file.path) as file:
                began = time.perf_counter()
                read_at(file, self._file.path, offset, memoryview(bytearray(_TRIAL_BYTES)))
                return time.perf_counter() - began

        with ThreadPoolExecutor(FEW, thread_name_prefix="warmload-trial") as pool:
            return FEW * _TRIAL_BYTES / max(pool.map(timed_read, offsets))


class TensorSource:
    """Serves tensors that are already in RAM, laid out by `header_for`."""

    depth = RAM_DEPTH

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._raw = {name: flat_bytes(tensor.detach().cpu().contiguous()) for name, tensor in tensors.items()}

    def fetch(self, span: Span, buffer: Tensor) -> Tensor:
        for tensor, start, end in span.pieces:
            raw = self._raw[tensor.name][start - tensor.start : end - tensor.start]
            copy_bytes(buffer.data_ptr() + start - span.start, raw)
        return buffer[: span.nbytes]
