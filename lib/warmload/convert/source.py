"""What the converter reads: tensors that lie whole in a file or in shards, or in slices across ranks."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from ..common.errors import CheckpointError, explaining_os_errors, quoted
from ..formats.bounded_json import BeyondLimitsError, parse_json
from ..formats.foreign import is_safetensors
from ..formats.header import Header, StoredTensor
from ..formats.index import RANK_FILE, is_index, is_one_of_several_shards
from ..formats.shards import find_model, header_of, headers_of_shards, joined
from ..formats.weight_file import refuse_gguf
from ..system.clutter import is_clutter
from ..system.identity import SHARD_STRIDE, FileIdentity, PathLike
from .ranks import ONE_SAVE, absent_file, why_incomplete

_OFFSETS_KEY = "DCP_SHARDING_INFO"  # In the metadata that torch.distributed.checkpoint writes.
_OF_ONE_FILE = (_OFFSETS_KEY, "DCP_VERSION")


class Slice(NamedTuple):
    """A stored tensor that is a block of a larger one, or all of it."""

    stored: StoredTensor
    offsets: tuple[int, ...]  # Of its first element in the whole tensor.

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(offset + size for offset, size in zip(self.offsets, self.stored.shape, strict=True))


class SourceTensor(NamedTuple):
    """One tensor of the model to convert, and the slices that make it up."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    slices: Sequence[Slice]


@dataclass(frozen=True)
class SourceModel:
    """The model to convert: one file, its shards, or the per-rank files of a save."""

    file: FileIdentity
    tensors: dict[str, SourceTensor]
    metadata: dict[str, str]
    incomplete_because: str | None = None  # Why it may be incomplete. It can then be listed, but not converted.


def open_source(path: PathLike, ranks: int | None = None, file_count: int | None = None) -> SourceModel:
    """One rank's file stands for all those beside it. The numbers are those of the save, as the user states them."""
    refuse_gguf(path)
    if files := _possible_slices(Path(path).absolute()):
        headers = headers_of_shards(files)
        if RANK_FILE.fullmatch(files[0].path.name) or all(_OFFSETS_KEY in header.metadata for header in headers):
            return _from_slices(files, headers, ranks, file_count)
    model = find_model(path)
    name, header = model.path.name, header_of(model)
    if is_one_of_several_shards(name):
        raise CheckpointError(f"{name} is only one shard of a model. To merge them all, name their index or folder.")
    if (ranks, file_count) != (None, None):
        raise CheckpointError(f"{name} is not a folder of per-rank slices. Leave out --ranks and --files.")
    headers = headers_of_shards(model.shards) if model.shards else [header]
    for file, each in zip(model.files, headers, strict=True):
        if _OFFSETS_KEY in each.metadata and any(map(any, _offsets_in(file, each).values())):
            raise CheckpointError(f"{file.path.name} holds only one rank's slices. Name the folder of all the ranks.")
    tensors = {key: _unsliced(stored) for key, stored in header.tensors.items()}
    metadata = _merged_metadata(model.files, headers) if model.shards else header.metadata
    return SourceModel(model, tensors, metadata)


def is_about_quantisation(metadata_key: str) -> bool:
    return "quant" in metadata_key.lower()


def _unsliced(stored: StoredTensor) -> SourceTensor:
    origin = (0,) * len(stored.shape)
    return SourceTensor(stored.dtype, stored.shape, [Slice(stored, origin)])


def _possible_slices(path: Path) -> list[FileIdentity]:
    is_rank_file = RANK_FILE.fullmatch(path.name) is not None and os.path.isfile(path)
    folder = path.parent if is_rank_file else path
    if not os.path.isdir(folder):
        return []
    with explaining_os_errors(folder):
        names = sorted(name for name in os.listdir(folder) if not is_clutter(name))
    if not is_rank_file and any(map(is_index, names)):
        return []
    chosen = list(filter(RANK_FILE.fullmatch, names)) or list(filter(is_safetensors, names))
    return [FileIdentity.of(folder / name) for name in chosen]


def _from_slices(
    files: list[FileIdentity], headers: list[Header], ranks: int | None, file_count: int | None
) -> SourceModel:
    slices: dict[str, list[Slice]] = {}
    for file, header in zip(files, headers, strict=True):
        for name, offsets in _offsets_in(file, header).items():
            slices.setdefault(name, []).append(Slice(header.tensors[name], offsets))
    file_names = [file.path.name for file in files]
    incomplete_because = why_incomplete(files[0].path.parent.name, file_names, ranks, file_count)
    tensors = {name: _put_together(name, each, files) for name, each in slices.items()}
    return SourceModel(files[0].with_shards(files), tensors, _merged_metadata(files, headers), incomplete_because)


def _merged_metadata(files: Sequence[FileIdentity], headers: Sequence[Header]) -> dict[str, str]:
    merged = {key: value for key, value in joined({}, headers).metadata.items() if key not in _OF_ONE_FILE}
    for file, header in zip(files, headers, strict=True):
        for key in filter(is_about_quantisation, header.metadata):
            if header.metadata[key] != merged[key]:
                raise CheckpointError(
                    f"{file.path.name} describes its quantisation, in {quoted(key)}, unlike the files before it, "
                    "and one file can hold only one description. Get the model's single-file version."
                )
    return merged


def _offsets_in(file: FileIdentity, header: Header) -> dict[str, tuple[int, ...]]:
    try:
        saved = parse_json(header.metadata[_OFFSETS_KEY].encode())
        offsets = {name: tuple(saved[name]["saved_offsets"]) for name in header.tensors}
    except (ValueError, TypeError, KeyError, BeyondLimitsError):
        offsets = None
    if offsets is None or not all(
        len(each) == len(header.tensors[name].shape) and all(type(offset) is int and offset >= 0 for offset in each)
        for name, each in offsets.items()
    ):
        raise CheckpointError(f"{file.path.name} does not say where its slices belong. Save the checkpoint again.")
    return offsets


def _put_together(name: str, slices: list[Slice], files: list[FileIdentity]) -> SourceTensor:
    def file_of(each: Slice) -> str:
        return files[each.stored.start // SHARD_STRIDE].path.name

    first = slices[0]
    for other in slices:
        if (other.stored.dtype, len(other.offsets)) != (first.stored.dtype, len(first.offsets)):
            raise CheckpointError(f"{file_of(first)} and {file_of(other)} disagree about what {name!r} is. {ONE_SAVE}")
    filled = [each for each in slices if each.stored.nbytes] or slices
    shape = tuple(map(max, zip(*(each.ends for each in filled), strict=True)))
    if pair := _overlapping([each for each in filled if each.stored.nbytes]):
        raise CheckpointError(f"The slices of {name!r} in {' and '.join(map(file_of, pair))} overlap. {ONE_SAVE}")
    if sum(math.prod(each.stored.shape) for each in filled) != math.prod(shape):
        absent = absent_file([file.path.name for file in files])
        cause = f"{absent} is not there. " if absent else ""
        raise CheckpointError(f"The slices of {name!r} leave a gap. {cause}{ONE_SAVE}")
    return SourceTensor(first.stored.dtype, shape, filled)


def _overlapping(slices: list[Slice]) -> tuple[Slice, Slice] | None:
    """Sweeps along the dimension that is cut most, so that thousands of ranks are not all compared."""
    if len(slices) < 2:
        return None
    if not slices[0].offsets:
        return slices[0], slices[1]
    axis = max(range(len(slices[0].offsets)), key=lambda axis: len({each.offsets[axis] for each in slices}))
    ordered = sorted(slices, key=lambda each: each.offsets[axis])
    for position, one in enumerate(ordered, 1):
        for other in islice(ordered, position, None):
            if other.offsets[axis] >= one.ends[axis]:
                break
            if all(
                max(a, b) < min(c, d)
                for a, b, c, d in zip(one.offsets, other.offsets, one.ends, other.ends, strict=True)
            ):
                return one, other
    return None
