"""The contents of one copy, gathered from spans that come in any order."""

import io
from typing import NamedTuple

from torch import Tensor

from ...formats.header import Header, StoredTensor
from ...system.files import write_all
from ...system.identity import FileIdentity
from ...system.raw import allocate, as_memoryview
from ...transfer.spans import BUFFER_BYTES, Span
from ...transfer.writers import TensorWrite, write_on_cpu
from ..layout import Dtypes, layout_for
from .checksums import MODULUS, word_sum
from .copy import encode_copy_header

_ALIGNMENT = 8


class Run(NamedTuple):
    """Consecutive bytes of one tensor of the copy."""

    name: str
    offset: int  # From the start of the copy's data.
    raw: Tensor


class Parcel(NamedTuple):
    """What one span gives the copy, already in the copy's precision."""

    runs: list[Run]
    buffer: Tensor


class Draft:
    """A copy that is being written. Any thread may `pack`, and the rest is for the thread that writes."""

    def __init__(self, source: FileIdentity, header: Header, wanted: Dtypes) -> None:
        self.source = source
        self._header = header
        self._layout = layout_for(header, wanted)
        self._sums = dict.fromkeys(self._layout, 0)
        self._unwritten = {name: tensor.nbytes for name, tensor in self._layout.items()}
        self._idle_buffers: list[Tensor] = []
        self._data_start = 0

    def measure(self) -> int:
        """The size of the finished file. It is asked before any write."""
        self._data_start = len(self._encode(""))
        return self._data_start + sum(tensor.nbytes for tensor in self._layout.values())

    def pack(self, span: Span, raw: Tensor) -> Parcel:
        buffer = self._buffer_for(span.nbytes + _ALIGNMENT * len(span.pieces))
        runs, position = [], 0
        for piece in span.pieces:
            if (kept := self._layout.get(piece.tensor.name)) is not None:
                dtype, offset = piece.tensor.dtype, kept.start + piece.first_element * kept.dtype.itemsize
                position += (offset - position) % _ALIGNMENT
                room = buffer[position : position + (piece.end - piece.start) // dtype.itemsize * kept.dtype.itemsize]
                write_on_cpu(
                    TensorWrite(room.view(kept.dtype), 0, raw[piece.start - span.start : piece.end - span.start], dtype)
                )
                runs.append(Run(kept.name, offset, room))
                position += room.numel()
        return Parcel(runs, buffer)

    def write(self, file: io.FileIO, parcel: Parcel) -> None:
        for name, offset, raw in parcel.runs:
            data = as_memoryview(raw)
            self._sums[name] = (self._sums[name] + word_sum(data, self._data_start + offset)) % MODULUS
            self._unwritten[name] -= len(data)
            file.seek(self._data_start + offset)
            write_all(file, data)
        self._idle_buffers.append(parcel.buffer)

    def start_over_on_the_unfinished(self) -> list[StoredTensor]:
        """Returns the source's tensors that have to be written again, each in whole."""
        names = [name for name, nbytes in self._unwritten.items() if nbytes]
        self._sums |= dict.fromkeys(names, 0)
        self._unwritten |= {name: self._layout[name].nbytes for name in names}
        return [self._header.tensors[name] for name in names]

    def seal(self, file: io.FileIO, sha256: str) -> None:
        file.seek(0)
        write_all(file, memoryview(self._encode(sha256)))

    def free_buffers(self) -> None:
        self._idle_buffers.clear()

    def _encode(self, sha256: str) -> bytes:
        return encode_copy_header(self.source, self._header, self._layout, self._sums, sha256)

    def _buffer_for(self, nbytes: int) -> Tensor:
        try:
            return self._idle_buffers.pop() if nbytes <= BUFFER_BYTES else allocate(nbytes)
        except IndexError:
            return allocate(BUFFER_BYTES)
