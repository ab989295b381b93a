"""Reading and writing the safetensors header.

The safetensors library gives no byte offsets, and can only write what is in RAM all at once.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ..common.errors import CheckpointError, IncompleteError, cut_short, explaining_os_errors, quoted
from ..common.units import format_bytes
from ..system.identity import FileIdentity
from ..system.stalls import unless_stalled
from .bounded_json import BeyondLimitsError, parse_json
from .dtypes import FORMAT_DTYPES, is_castable
from .foreign import SNIFF_BYTES, describe_foreign

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_DIMENSIONS = 64  # torch's own limit.
MAX_TENSORS = 100_000  # An SDXL checkpoint has 2,515.
_ZEROS_OF_A_DOWNLOAD = 16
_KEPT_HEADERS = 8
_KEPT_HEADER_BYTES = 1_000_000

DATA_ALIGNMENT = 4096  # What direct reads need.

_CODES = {getattr(torch, name, None): code for code, (_, name) in FORMAT_DTYPES.items()}


class StoredTensor(NamedTuple):
    """Where one tensor's bytes lie, counted from the start of the file or cache entry."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    def empty(self, device: torch.device | str = "cpu", dtype: torch.dtype | None = None) -> torch.Tensor:
        """Room for this tensor. `dtype` applies only if it holds floats."""
        cast = dtype is not None and is_castable(self.dtype)
        return torch.empty(self.shape, dtype=dtype if cast else self.dtype, device=device)


class GgufTensor(NamedTuple):
    """What the bytes of one tensor of a GGUF file stand for."""

    type: int  # The number of its ggml type.
    shape: tuple[int, ...]  # In values and in torch's order, as the tensor table gives it.
    original_shape: tuple[int, ...] | None  # ComfyUI-GGUF notes it where it has reshaped a tensor to fit the blocks.


@dataclass(frozen=True)
class Header:
    """The table of a model's tensors, with its metadata and the bounds of its data."""

    tensors: dict[str, StoredTensor]  # In file order.
    metadata: dict[str, str]
    data_start: int
    trailing_bytes: int = 0
    gguf: dict[str, GgufTensor] = field(default_factory=dict)  # `tensors` has the quantised ones as rows of bytes.

    @property
    def is_in_file(self) -> bool:
        """False if it describes what another reader returned, so that no tensor can be read by itself."""
        return self.data_start > 0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of a GGUF file count values, not bytes."""
        if self.gguf:
            return {name: tensor.original_shape or tensor.shape for name, tensor in self.gguf.items()}
        return {name: tensor.shape for name, tensor in self.tensors.items()}


class _DamageError(Exception):
    """A fault in the header, worded to follow "has a damaged header:"."""


def read_header(file: FileIdentity) -> Header:
    """Reads the header and checks it against the file's size. No weights are read."""
    with explaining_os_errors(file.path):
        text = unless_stalled(file.path, lambda: _read_text(file))
    return (_parse_known_header if len(text) <= _KEPT_HEADER_BYTES else parse_header)(file, text)


@lru_cache(maxsize=_KEPT_HEADERS)
def _parse_known_header(file: FileIdentity, text: bytes) -> Header:
    """Parsing takes a twentieth of a load from fast storage. Only the very same bytes skip it."""
    return parse_header(file, text)


def _read_text(file: FileIdentity) -> bytes:
    with file.path.open("rb") as stream:
        length = header_length(file, stream.read(SNIFF_BYTES))
        stream.seek(LENGTH_BYTES)
        return stream.read(length)


def header_length(file: FileIdentity, start: bytes) -> int:
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    may_be_json = len(start) > LENGTH_BYTES and start[LENGTH_BYTES:].lstrip()[:1] in (b"{", b"")
    if not may_be_json or not 2 <= length < 1 << 32:
        error = CheckpointError if any(start) else IncompleteError
        raise error(f"{file.path.name} {describe_foreign(start)}")
    if length > MAX_HEADER_BYTES:
        raise _beyond_limits(file, f"is larger than {format_bytes(MAX_HEADER_BYTES)}")
    if LENGTH_BYTES + length > file.size:
        raise cut_short(file.path, "it ends inside its header")
    return length


def parse_header(file: FileIdentity, text: bytes) -> Header:
    data_start = LENGTH_BYTES + len(text)
    if text.endswith(bytes(_ZEROS_OF_A_DOWNLOAD)):
        raise cut_short(file.path, "its header ends in zeros")
    try:
        entries = _parse_json(text)
        metadata = _parse_metadata(entries.pop("__metadata__", None))
        if len(entries) > MAX_TENSORS:
            raise BeyondLimitsError(f"lists more than {MAX_TENSORS:,} tensors")
        tensors = [_parse_tensor(file, name, entry, data_start) for name, entry in entries.items()]
        tensors.sort(key=attrgetter("start", "end"))
        data_end = _end_of_tiling(tensors, data_start)
    except BeyondLimitsError as limit:
        raise _beyond_limits(file, str(limit)) from None
    except _DamageError as damage:
        raise CheckpointError(f"{file.path.name} has a damaged header: {damage}. Download the model again.") from None
    if data_end > file.size:
        raise cut_short(file.path, f"{format_bytes(data_end - file.size)} of {format_bytes(data_end)} are missing")
    return Header({tensor.name: tensor for tensor in tensors}, metadata, data_start, file.size - data_end)


def _beyond_limits(file: FileIdentity, how: str) -> CheckpointError:
    return CheckpointError(f"{file.path.name} has a header that no real model has: it {how}. Download the model again.")


def _parse_json(text: bytes) -> dict[str, Any]:
    try:
        entries = parse_json(text, object_pairs_hook=_without_duplicates)
    except ValueError as error:
        raise _DamageError("it is not valid JSON") from error
    if not isinstance(entries, dict):
        raise _DamageError("it is not a table of tensors")
    return entries


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        seen = set()
        for name, value in pairs:
            if name in seen and not isinstance(value, str):  # As in safetensors, metadata may repeat a key.
                raise _DamageError(f"the name {quoted(name)} appears twice")
            seen.add(name)
    return entries


def _parse_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _DamageError("its metadata is not a table of text")
    return metadata


def _are_sizes(values: object) -> bool:
    if not isinstance(values, list):
        return False
    for value in values:  # noqa: SIM110  A generator would double the cost, for every tensor of every load.
        if type(value) is not int or not 0 <= value < 1 << 63:
            return False
    return True


def _parse_tensor(file: FileIdentity, name: str, entry: object, data_start: int) -> StoredTensor:
    if not isinstance(entry, dict):
        raise _DamageError(f"{quoted(name)} does not describe a tensor")
    code = entry.get("dtype")
    shape: Any = entry.get("shape")
    offsets: Any = entry.get("data_offsets")
    if not isinstance(code, str) or code not in FORMAT_DTYPES:
        raise _DamageError(f"{quoted(name)} has the unknown dtype {quoted(code)}")
    if not _are_sizes(shape) or len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 60:
        raise _DamageError(f"{quoted(name)} has an impossible shape")
    if not _are_sizes(offsets) or len(offsets) != 2:
        raise _DamageError(f"{quoted(name)} has impossible offsets")
    bits, torch_name = FORMAT_DTYPES[code]
    if math.prod(shape) * bits != (offsets[1] - offsets[0]) * 8:
        raise _DamageError(f"the shape of {quoted(name)} does not match its offsets")

    dtype = getattr(torch, torch_name, None)
    if dtype is None:
        raise CheckpointError(
            f"{file.path.name} holds {code} tensors, which torch {torch.__version__} cannot represent. "
            "Use an fp16 or bf16 version of the model."
        )
    if bits == 4:  # torch counts a pair of 4-bit values as one element.
        if shape[-1] % 2:
            raise _DamageError(f"the rows of {quoted(name)} end in the middle of a byte")
        shape = [*shape[:-1], shape[-1] // 2]
    return StoredTensor(name, dtype, tuple(shape), data_start + offsets[0], data_start + offsets[1])


def _end_of_tiling(tensors: list[StoredTensor], position: int) -> int:
    for tensor in tensors:
        if tensor.start < position:
            raise _DamageError(f"{quoted(tensor.name)} overlaps the tensor before it")
        if tensor.start > position:
            raise _DamageError(f"there is a gap before {quoted(tensor.name)}")
        position = tensor.end
    return position


def encode_header(layout: Iterable[StoredTensor], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the data. The layout counts from the data's start."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    for tensor in layout:
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        if code == "F4":  # torch counts a pair of values as one element.
            shape[-1] *= 2
        entries[tensor.name] = {"dtype": code, "shape": shape, "data_offsets": [tensor.start, tensor.end]}
    text = json.dumps(entries, separators=(",", ":")).encode("ascii")
    text += b" " * (-(LENGTH_BYTES + len(text)) % DATA_ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
