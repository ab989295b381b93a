"""The tensor table of a GGUF file, parsed here because the gguf package maps the file and takes seconds."""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import BinaryIO, NamedTuple

import torch

from ..common.errors import CheckpointError, IncompleteError, cut_short, explaining_os_errors, quoted
from ..common.units import KIB, format_bytes
from ..system.identity import FileIdentity
from ..system.stalls import unless_stalled
from .foreign import GGUF_START, SNIFF_BYTES, describe_foreign
from .header import MAX_HEADER_BYTES, MAX_TENSORS, GgufTensor, Header, StoredTensor

MAX_KEYS = 200_000  # A tensor may have one.
MAX_ITEMS = 4_000_000  # Texts and lists. The largest vocabularies take a quarter.
MAX_NESTING = 8
MAX_VALUE_BYTES = 64 * KIB  # Only a vocabulary is larger.

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 8
_MAX_NAME_BYTES = 65_535
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_UINT32, _INT32, _TEXT, _LIST = 4, 5, 8, 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_NUMBER_BYTES = {kind: struct.calcsize(f"<{code}") for kind, code in _NUMBER_CODES.items()}


class GgufType(NamedTuple):
    """One of ggml's ways of storing values, in blocks."""

    name: str
    values: int  # In a block.
    nbytes: int  # Of a block.
    dtype: torch.dtype = torch.uint8


TYPES = {
    0: GgufType("F32", 1, 4, torch.float32),
    1: GgufType("F16", 1, 2, torch.float16),
    2: GgufType("Q4_0", 32, 18),
    3: GgufType("Q4_1", 32, 20),
    6: GgufType("Q5_0", 32, 22),
    7: GgufType("Q5_1", 32, 24),
    8: GgufType("Q8_0", 32, 34),
    10: GgufType("Q2_K", 256, 84),
    11: GgufType("Q3_K", 256, 110),
    12: GgufType("Q4_K", 256, 144),
    13: GgufType("Q5_K", 256, 176),
    14: GgufType("Q6_K", 256, 210),
    15: GgufType("Q8_K", 256, 292),
    16: GgufType("IQ2_XXS", 256, 66),
    17: GgufType("IQ2_XS", 256, 74),
    18: GgufType("IQ3_XXS", 256, 98),
    19: GgufType("IQ1_S", 256, 50),
    20: GgufType("IQ4_NL", 32, 18),
    21: GgufType("IQ3_S", 256, 110),
    22: GgufType("IQ2_S", 256, 82),
    23: GgufType("IQ4_XS", 256, 136),
    24: GgufType("I8", 1, 1, torch.int8),
    25: GgufType("I16", 1, 2, torch.int16),
    26: GgufType("I32", 1, 4, torch.int32),
    27: GgufType("I64", 1, 8, torch.int64),
    28: GgufType("F64", 1, 8, torch.float64),
    29: GgufType("IQ1_M", 256, 56),
    30: GgufType("BF16", 1, 2, torch.bfloat16),
    34: GgufType("TQ1_0", 256, 54),
    35: GgufType("TQ2_0", 256, 66),
    39: GgufType("MXFP4", 32, 17),
    40: GgufType("NVFP4", 64, 36),
    41: GgufType("Q1_0", 128, 18),
}


@lru_cache(maxsize=8)  # A vocabulary takes a tenth of a second to step over.
def read_gguf_header(file: FileIdentity) -> Header:
    """A quantised tensor is given as rows of bytes. The format's own padding does not count as trailing bytes."""

    def read() -> Header:
        with file.path.open("rb") as stream:
            return parse_gguf_header(file, stream)

    with explaining_os_errors(file.path):
        return unless_stalled(file.path, read)


@lru_cache(maxsize=64)
def read_gguf_metadata(file: FileIdentity) -> Mapping[str, object]:
    """Each key's value, or None in place of one beyond `MAX_VALUE_BYTES`."""

    def read() -> Mapping[str, object]:
        with file.path.open("rb") as stream:
            return _GgufParser(file, stream).metadata()

    with explaining_os_errors(file.path):
        return unless_stalled(file.path, read)


def parse_gguf_header(file: FileIdentity, stream: BinaryIO) -> Header:
    return _GgufParser(file, stream).header()


def in_original_rows(header: Header) -> Iterator[StoredTensor]:
    """The tensors of a file in any format, in rows at whose bounds a trainer's zeros would begin and end."""
    for name, tensor in header.tensors.items():
        if (described := header.gguf.get(name)) is None or not tensor.nbytes:
            yield tensor
            continue
        shape, (_, values, nbytes, _) = described.original_shape or described.shape, TYPES[described.type]
        if values > 1:  # Where blocks reach across rows, zeros may begin anywhere.
            has_rows = len(shape) > 1 and shape[-1] % values == 0
            shape = (*shape[:-1], shape[-1] // values * nbytes) if has_rows else (tensor.nbytes // 2, 2)
        yield tensor._replace(shape=shape)


def _is_too_large(shape: tuple[int, ...]) -> bool:
    """For torch, even if it has no values."""
    return math.prod(filter(None, shape)) >= 1 << 60


class _GgufParser:
    """Reads a GGUF header in one pass, within the limits above."""

    def __init__(self, file: FileIdentity, stream: BinaryIO) -> None:
        self._file = file
        self._stream = stream
        self._position = 0
        self._items = 0
        self._original_shapes: dict[str, tuple[int, ...]] = {}
        self._described: dict[str, GgufTensor] = {}
        self._values: dict[str, tuple[int, int, int]] = {}  # The type of each key's value, its start and its end.

    def header(self) -> Header:
        if not (start := self._stream.read(SNIFF_BYTES)).startswith(GGUF_START):
            error = CheckpointError if any(start) else IncompleteError
            raise error(f"{self._file.path.name} {describe_foreign(start, 'GGUF')}")
        self._stream.seek(0)
        _, version, tensor_count, key_count = self._numbers("<4sIQQ")
        if version == 1 or version in (each << 24 for each in _VERSIONS):
            how = "in version 1 of the format" if version == 1 else "for big-endian machines"
            raise CheckpointError(f"{self._file.path.name} is a GGUF file {how}. Use another version of the model.")
        if version not in _VERSIONS:
            raise self._damaged(f"it claims version {version} of the format")
        if tensor_count > MAX_TENSORS:
            raise self._damaged(f"it lists more than {MAX_TENSORS:,} tensors")
        alignment = self._read_metadata(key_count)
        rows = [self._tensor_row() for _ in range(tensor_count)]
        data_start = self._position + -self._position % alignment
        tensors = self._lay_out(sorted(rows, key=attrgetter("start")), data_start)
        data_end = max((tensor.end for tensor in tensors.values()), default=self._position)
        if (surplus := self._file.size - data_end) < 0:
            raise cut_short(self._file.path, f"{format_bytes(-surplus)} of {format_bytes(data_end)} are missing")
        header = Header(tensors, {}, data_start, gguf={name: self._described[name] for name in tensors})
        return header if surplus <= -data_end % alignment else replace(header, trailing_bytes=surplus)

    def metadata(self) -> dict[str, object]:
        self.header()
        found: dict[str, object] = {}
        for key, (kind, start, end) in self._values.items():
            self._position = self._stream.seek(start)
            found[key] = self._value(kind) if end - start <= MAX_VALUE_BYTES else None
        return found

    def _value(self, kind: int) -> object:
        if kind == _TEXT:
            return self._take(*self._numbers("<Q")).decode(errors="replace")
        if kind == _LIST:
            inner_kind, count = self._numbers("<IQ")
            return [self._value(inner_kind) for _ in range(count)]
        return self._numbers(f"<{_NUMBER_CODES[kind]}")[0]

    def _read_metadata(self, key_count: int) -> int:
        """Returns the alignment, notes the original shapes, and steps over the rest."""
        alignment = _DEFAULT_ALIGNMENT
        if key_count > MAX_KEYS:
            raise self._damaged(f"it has more than {MAX_KEYS:,} keys")
        for _ in range(key_count):
            key = self._name()
            (kind,) = self._numbers("<I")
            start = self._position
            if key == "general.alignment" and kind == _UINT32:
                (alignment,) = self._numbers("<I")
            elif key.startswith(_ORIGINAL_SHAPE) and kind == _LIST:
                self._read_original_shape(key.removeprefix(_ORIGINAL_SHAPE))
            else:
                self._skip_values(kind, 1, nesting=0)
            self._values[key] = (kind, start, self._position)
        if not alignment:
            raise self._damaged("its alignment is zero")
        return alignment

    def _read_original_shape(self, name: str) -> None:
        kind, count = self._numbers("<IQ")
        if kind != _INT32:  # Neo takes no other.
            self._skip_values(kind, count, nesting=1)
            return
        if count > _MAX_DIMENSIONS:
            raise self._damaged(f"{quoted(name)} has an impossible original shape")
        self._original_shapes[name] = self._numbers(f"<{count}I")

    def _skip_values(self, kind: int, count: int, nesting: int) -> None:
        if kind in _NUMBER_BYTES:
            self._skip(count * _NUMBER_BYTES[kind])
            return
        if kind not in (_TEXT, _LIST):
            raise self._damaged(f"it has a value of the unknown type {kind}")
        if nesting > MAX_NESTING:
            raise self._damaged(f"it is nested more than {MAX_NESTING} deep")
        self._count(count)
        for _ in range(count):
            if kind == _TEXT:
                self._skip(int.from_bytes(self._take(8), "little"))
            else:
                inner_kind, inner_count = self._numbers("<IQ")
                self._skip_values(inner_kind, inner_count, nesting + 1)

    def _tensor_row(self) -> StoredTensor:
        """Its offsets count from the start of the data."""
        name = self._name()
        (dimensions,) = self._numbers("<I")
        if dimensions > _MAX_DIMENSIONS:
            raise self._damaged(f"{quoted(name)} has an impossible shape")
        shape = self._numbers(f"<{dimensions}Q")[::-1]
        kind, start = self._numbers("<IQ")
        if kind not in TYPES:
            raise CheckpointError(
                f"{self._file.path.name} holds {quoted(name)} in the GGUF type {kind}, which Warmload does not know. "
                "Use another quantisation of the model, or download it again."
            )
        _, values, nbytes, dtype = TYPES[kind]
        if math.prod(shape) % values or _is_too_large(shape):
            raise self._damaged(f"{quoted(name)} has an impossible shape")
        original = self._original_shapes.get(name)
        if original is not None and (math.prod(original) != math.prod(shape) or _is_too_large(original)):
            raise self._damaged(f"{quoted(name)} has an impossible original shape")
        self._described[name] = GgufTensor(kind, shape, original)
        if values > 1:
            rows = shape[:-1] if shape[-1] % values == 0 else ()
            shape = (*rows, math.prod(shape[len(rows) :]) // values * nbytes)
        return StoredTensor(name, dtype, shape, start, start + math.prod(shape) * dtype.itemsize)

    def _lay_out(self, rows: list[StoredTensor], data_start: int) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        position = 0
        for row in rows:
            if row.name in tensors:
                raise self._damaged(f"the name {quoted(row.name)} appears twice")
            if row.nbytes and row.start < position:
                raise self._damaged(f"{quoted(row.name)} overlaps the tensor before it")
            if row.end >= 1 << 63:
                raise self._damaged(f"{quoted(row.name)} has an impossible shape")
            position = max(position, row.end)
            tensors[row.name] = row._replace(start=data_start + row.start, end=data_start + row.end)
        return tensors

    def _name(self) -> str:
        (length,) = self._numbers("<Q")
        if not 0 < length <= _MAX_NAME_BYTES:  # An unfinished download has zeros here.
            raise self._damaged(f"it has a name of {length:,} bytes")
        return self._take(length).decode(errors="replace")

    def _numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, nbytes: int) -> bytes:
        self._advance(nbytes)
        if len(data := self._stream.read(nbytes)) < nbytes:
            raise cut_short(self._file.path, "it ends inside its header")
        return data

    def _skip(self, nbytes: int) -> None:
        self._advance(nbytes)
        self._stream.seek(self._position)

    def _advance(self, nbytes: int) -> None:
        self._position += nbytes
        if self._position > MAX_HEADER_BYTES:
            raise self._damaged(f"it is larger than {format_bytes(MAX_HEADER_BYTES)}")

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise self._damaged(f"it has more than {MAX_ITEMS:,} texts and lists")

    def _damaged(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self._file.path.name} has a damaged header: {how}. Download the model again.")
