"""Refusing a download that has a sound header and wrong weights: shifted by surplus bytes, or with holes."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor

from ..common.errors import BrokenDownloadError, changed_while_reading, explaining_os_errors, quoted
from ..common.units import KIB, MIB, format_bytes
from ..system.identity import SHARD_STRIDE, FileIdentity
from ..system.raw import flat_bytes
from ..system.stalls import unless_stalled
from .damage import KNOWN_DAMAGE
from .foreign import SNIFF_BYTES, format_of, is_gguf, is_safetensors
from .gguf import in_original_rows, read_gguf_header
from .header import Header, StoredTensor, read_header
from .holes import MIN_RUN_BYTES, Extent, HoleFinder, ZeroScanner, leading_zeros

MAX_PADDING_BYTES = 16 * MIB

_PADDING = b"\0\r\n"
_BYTES_BEFORE_PADDING = 16
_RECHECKED_BYTES = 4 * KIB
_SCANNED_BYTES = 32 * MIB  # At a time, since the scanner copies what it suspects.
_LET_IT_FINISH = "as an unfinished download does. Let it finish, or download the model again."


def checked_header(file: FileIdentity) -> Header:
    """The header of one file, after the checks that need only its end."""
    require_no_known_damage(file)
    header = read_gguf_header(file) if is_gguf(file.path.name) else read_header(file)
    data_end = file.size - header.trailing_bytes
    if header.trailing_bytes and not _ends_in_padding(file, header):
        raise BrokenDownloadError(
            f"{file.path.name} has {format_bytes(header.trailing_bytes)} more than its header describes, so its "
            "weights may be shifted, as after a download that was resumed wrongly. Download the model again."
        )
    if hole := _first_hole(file, header, [Extent(data_end, data_end)], {data_end}):
        raise BrokenDownloadError(_describe(file, header, hole))
    return header


def require_no_holes(model: FileIdentity, scanner: ZeroScanner) -> None:
    """Judges what a read of a model has seen, by offsets that count across its shards."""
    if not (runs := scanner.runs()):
        return
    limits = scanner.limits()
    for shard, file in enumerate(model.files):
        base = shard * SHARD_STRIDE
        own = [Extent(run.start - base, run.end - base) for run in runs if run.start // SHARD_STRIDE == shard]
        if not own or (header := _header_again(file)) is None:
            continue
        if hole := _first_hole(file, header, own, {limit - base for limit in limits}):
            message = _describe(file, header, hole)
            KNOWN_DAMAGE.add(file, message, hole.start)
            raise BrokenDownloadError(message)


def require_no_holes_in_mapping(file: FileIdentity, header: Header, mapped: Mapping[str, Tensor]) -> None:
    """For a web UI's own tensors of a file in the page cache. It copies nothing, and spares their later page faults."""
    scanner = ZeroScanner()
    for name, tensor in mapped.items():
        data = flat_bytes(tensor).numpy().data if tensor.numel() else memoryview(b"")
        for start in range(0, len(data), _SCANNED_BYTES):
            scanner.scan(header.tensors[name].start + start, data[start : start + _SCANNED_BYTES])
    file.require_unchanged()
    require_no_holes(file, scanner)


def require_no_holes_in_tensors(file: FileIdentity, tensors: Mapping[str, Tensor]) -> None:
    """The same for what a web UI has unpacked from a pickle, whose layout in the file is unknown."""
    for name, tensor in tensors.items():
        nbytes = tensor.numel() * tensor.dtype.itemsize
        if nbytes < MIN_RUN_BYTES or not tensor.is_cpu or tensor.layout != torch.strided or not tensor.is_contiguous():
            continue
        data = flat_bytes(tensor.detach()).numpy().data
        scanner = ZeroScanner()
        scanner.scan(0, data)
        stored = StoredTensor(name, tensor.dtype, tuple(tensor.shape), 0, nbytes)
        if hole := HoleFinder([stored], partial(_slice, data)).first_hole(scanner.runs()):
            message = f"{file.path.name} has {format_bytes(hole.nbytes)} of zeros in {quoted(name)}, {_LET_IT_FINISH}"
            KNOWN_DAMAGE.add(file, message, None)
            raise BrokenDownloadError(message)


def require_no_known_damage(model: FileIdentity) -> None:
    for file in model.files:
        if (damage := KNOWN_DAMAGE.of(file.path, file.size, file.modified_ns)) is None:
            continue
        # A torrent client that maps the file fills a hole without changing any date.
        if damage.stamp == file.stamp and (
            damage.zeros_at is None or not any(_read(file, damage.zeros_at, damage.zeros_at + _RECHECKED_BYTES))
        ):
            raise BrokenDownloadError(damage.message)
        KNOWN_DAMAGE.forget(file.path)


def _ends_in_padding(file: FileIdentity, header: Header) -> bool:
    """Whether what follows the last tensor cannot be weights that were pushed out."""
    if header.trailing_bytes > MAX_PADDING_BYTES:
        return False
    data_end = file.size - header.trailing_bytes
    if any(trailer := _read(file, data_end, file.size)):
        return not trailer.strip(_PADDING)
    # Zeros may be the last weights themselves, if the model ends in zeros.
    zeros = leading_zeros(_read(file, max(0, data_end - _BYTES_BEFORE_PADDING), data_end)[::-1])
    fits_last_tensors = any(0 <= data_end - len(trailer) - t.start <= zeros for t in header.tensors.values())
    return zeros < _BYTES_BEFORE_PADDING and not fits_last_tensors


def _first_hole(file: FileIdentity, header: Header, runs: Iterable[Extent], limits: Collection[int]) -> Extent | None:
    return HoleFinder(in_original_rows(header), partial(_read, file)).first_hole(runs, limits)


def _describe(file: FileIdentity, header: Header, hole: Extent) -> str:
    if hole.end == max(tensor.end for tensor in header.tensors.values()):
        return f"{file.path.name} ends in zeros, {_LET_IT_FINISH}"
    where = f"{format_bytes(hole.nbytes)} of zeros after its first {format_bytes(hole.start)}"
    return f"{file.path.name} has {where}, {_LET_IT_FINISH}"


@lru_cache(maxsize=2)
def _header_again(file: FileIdentity) -> Header | None:
    """Only a file with long runs of zeros needs it. A pickle has none."""
    found = format_of(_read(file, 0, min(SNIFF_BYTES, file.size)))
    if found == ".gguf":
        return read_gguf_header(file)
    return read_header(file) if found == ".safetensors" or is_safetensors(file.path.name) else None


def _slice(data: memoryview, start: int, end: int) -> bytes:
    return bytes(data[start:end])


def _read(file: FileIdentity, start: int, end: int) -> bytes:
    with explaining_os_errors(file.path):
        return unless_stalled(file.path, lambda: _read_range(file, start, end))


def _read_range(file: FileIdentity, start: int, end: int) -> bytes:
    with file.path.open("rb") as stream:
        stream.seek(start)
        data = stream.read(end - start)
    if len(data) < end - start:
        raise changed_while_reading(file.path)
    return data
