"""Where the bytes of a span come from."""

import ctypes
import io
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

from torch import Tensor

from ..common.errors import changed_while_reading, explaining_os_errors
from ..formats.header import StoredTensor
from ..formats.holes import ZeroScanner
from ..formats.integrity import require_no_holes
from ..formats.shards import find_model, header_of
from ..system.drives import storage_of
from ..system.files import open_for_reading, read_at
from ..system.identity import SHARD_STRIDE, FileIdentity
from ..system.raw import PAGE_BYTES, copy_bytes, flat_bytes, memory_at
from ..system.stalls import if_responsive, unless_stalled
from .pacing import FEW, FileProbes, Pacer
from .spans import Span
from .threads import CORES

# Copying from RAM keeps a core busy, so more threads than cores only get in each other's way.
RAM_DEPTH = max(2, min(FEW, CORES))
_SAMPLE_BYTES = 64


class Source(Protocol):
    """Where a stream gets the bytes of its spans."""

    @property
    def depth(self) -> int:
        """How many spans may be fetched at once."""

    @property
    def is_in_ram(self) -> bool:
        """Whether a fetch keeps a core busy, rather than waiting for a drive."""

    def fetch(self, span: Span, buffer: Tensor) -> Tensor:
        """The span's bytes: a view of `buffer`, or of memory that the source already has."""


class FileSource:
    """Reads a file or its shards up to the offset `end`, at the pace that suits their storage."""

    def __init__(self, model: FileIdentity, end: int, allow_direct: bool = True) -> None:
        self._model = model
        self._paths = [file.path for file in model.files]
        # A local drive that hangs gets an error from the system. A mount may wait for ever.
        self.storage = unless_stalled(model.path, lambda: storage_of(self._paths[0]))
        self.may_stall = not self.storage.sends_events
        self._is_closed = False
        self._samples: dict[int, bytes] = {}  # Of each span, by their offset.
        self._zeros = ZeroScanner()
        self._idle_handles: dict[tuple[int, bool], list[io.FileIO]] = {}  # By shard, and whether direct.
        self._probes = FileProbes(model, end)
        self._pacer = Pacer(self._probes, allow_direct=allow_direct)

    @property
    def depth(self) -> int:
        return RAM_DEPTH if self.is_in_ram else self._pacer.depth

    @property
    def is_in_ram(self) -> bool:
        return self._pacer.fast_and_buffered

    @property
    def is_direct(self) -> bool:
        return self._pacer.direct

    @property
    def is_fast(self) -> bool:
        return self._pacer.direct or self._pacer.fast_and_buffered

    @property
    def gains_from_overlap(self) -> bool:
        return self._pacer.depth > 1

    def fetch(self, span: Span, buffer: Tensor) -> Tensor:
        """After a StalledError, the buffer must never be used again."""
        if self.may_stall:
            return unless_stalled(self._paths[span.start // SHARD_STRIDE], lambda: self._fetch(span, buffer))
        return self._fetch(span, buffer)

    def _fetch(self, span: Span, buffer: Tensor) -> Tensor:
        lead = span.start % PAGE_BYTES  # Keeps each tensor as aligned in the buffer as in the file.
        shard, start = divmod(span.start, SHARD_STRIDE)
        with self._paced(span):
            if not (self._pacer.direct and self._read_direct(shard, start - lead, lead + span.nbytes, buffer)):
                lead ^= PAGE_BYTES // 2  # AMD's processors copy a fifth slower between equal offsets in two pages.
                with self._handle(shard, direct=False) as file:
                    read_at(file, self._paths[shard], start, memory_at(buffer.data_ptr() + lead, span.nbytes))
        self._take_sample(span.start, span.end, buffer.data_ptr() + lead)
        self._zeros.scan(span.start, memory_at(buffer.data_ptr() + lead, span.nbytes))
        return buffer[lead : lead + span.nbytes]

    def scatter(self, span: Span, addresses: Sequence[int]) -> None:
        """Reads each piece of a span into its own place, which saves the copy out of a buffer."""
        shard = span.start // SHARD_STRIDE
        with self._paced(span), self._handle(shard, direct=False) as file:
            for (_, start, end), address in zip(span.pieces, addresses, strict=True):
                read_at(file, self._paths[shard], start % SHARD_STRIDE, data := memory_at(address, end - start))
                self._zeros.scan(start, data)
        self._take_sample(start, end, address)

    def require_one_version(self, tensors: Collection[StoredTensor] = ()) -> None:
        """After the reads: they must all have come from one version of the file, and from no hole in it."""
        self._require_same_bytes(tensors)
        self.require_no_holes()

    def require_no_holes(self) -> None:
        require_no_holes(self._model, self._zeros)

    def _require_same_bytes(self, tensors: Collection[StoredTensor]) -> None:
        """A replacement may have kept size and date, while a chmod looks much the same."""
        self._model.require_unchanged()
        if all(FileIdentity.of(file.path) == file for file in self._model.files):
            return
        now = header_of(find_model(self._model.path)).tensors if tensors else {}
        is_same = all(now.get(tensor.name) == tensor for tensor in tensors)
        with explaining_os_errors(self._model.path):
            if not is_same or not all(
                unless_stalled(self._model.path, partial(self._has, *each)) for each in self._samples.items()
            ):
                raise changed_while_reading(self._model.path)

    def close(self) -> None:
        self._is_closed = True
        if self.may_stall:  # Closing asks the mount too.
            if_responsive(lambda: self._close_idle_handles(math.inf))
        else:
            self._close_idle_handles(math.inf)

    def _take_sample(self, start: int, end: int, address: int) -> None:
        nbytes = min(_SAMPLE_BYTES, end - start)
        self._samples[end - nbytes] = ctypes.string_at(address + end - nbytes - start, nbytes)

    def _has(self, position: int, sample: bytes) -> bool:
        (shard, offset), found = divmod(position, SHARD_STRIDE), bytearray(len(sample))
        with open_for_reading(self._paths[shard]) as file:
            read_at(file, self._paths[shard], offset, memoryview(found))
        return found == sample

    def _close_idle_handles(self, below_shard: float) -> None:
        for (shard, _), handles in self._idle_handles.copy().items():
            with suppress(IndexError):  # Another reader may take the last one.
                while shard < below_shard:
                    handles.pop().close()

    @contextmanager
    def _paced(self, span: Span) -> Iterator[None]:
        began, depth = time.perf_counter(), self._pacer.depth
        with explaining_os_errors(self._paths[span.start // SHARD_STRIDE]):
            yield
            self._probes.position = span.end
            self._pacer.observe(span.nbytes, time.perf_counter() - began, depth)

    @contextmanager
    def _handle(self, shard: int, *, direct: bool) -> Iterator[io.FileIO]:
        """Single reads all get the same handle, so the system sees one stream and reads ahead."""
        idle = self._idle_handles.setdefault((shard, direct), [])
        try:
            file = idle.pop()
        except IndexError:
            self._close_idle_handles(below_shard=shard)
            file = open_for_reading(self._paths[shard], direct=direct)
        try:
            yield file
        finally:
            idle.append(file)
            if self._is_closed:  # The read was given up, and has come back after all.
                self.close()

    def _read_direct(self, shard: int, offset: int, nbytes: int, buffer: Tensor) -> bool:
        pages = memory_at(buffer.data_ptr(), nbytes + -nbytes % PAGE_BYTES)
        try:
            with self._handle(shard, direct=True) as file:
                read_at(file, self._paths[shard], offset, pages, at_least=nbytes)
        except OSError:  # Some file systems refuse on opening, and others only on reading.
            self._pacer.refuse_direct()
            return False
        return True


class TensorSource:
    """Serves tensors that are already in RAM, laid out by `header_for`."""

    depth = RAM_DEPTH
    is_in_ram = True

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._raw = {name: flat_bytes(tensor.detach().cpu().contiguous()) for name, tensor in tensors.items()}

    def fetch(self, span: Span, buffer: Tensor) -> Tensor:
        for tensor, start, end in span.pieces:
            raw = self._raw[tensor.name][start - tensor.start : end - tensor.start]
            copy_bytes(buffer.data_ptr() + start - span.start, raw)
        return buffer[: span.nbytes]
