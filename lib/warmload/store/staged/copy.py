"""The format of a staged copy: a safetensors file whose metadata says what it stands for."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ...formats.header import LENGTH_BYTES, GgufTensor, Header, StoredTensor, encode_header, read_header
from ...system.identity import FileIdentity
from ..layout import Dtypes, dtypes_of
from .checksums import DamagedCopyError

FORMAT_VERSION = 2

# It comes first, so that a copy is known for ours even when the rest is damaged.
_MARK = re.compile(rb'\{"__metadata__":\{"warmload\.staged":"(\d{1,9})"')
_MARK_BYTES = 64
_SUM_DIGITS = 16
_SHA256_DIGITS = 64


class Original(NamedTuple):
    """What a copy records of the file that it stands for."""

    path: Path
    size: int
    modified_ns: int
    stamp: str | int  # Format 1 has a number, which says less.


@dataclass(frozen=True)
class Copy:
    """A staged copy, as its header describes it."""

    file: FileIdentity
    tensors: dict[str, StoredTensor]
    sums: dict[str, int]
    source: Original
    source_header: Header  # So that a load need not wake the slow drive.
    sha256: str | None  # The source's. A sharded one has none.

    def stands_for(self, source: FileIdentity) -> bool:
        return self.source == _as_original(source)

    @property
    def dtypes(self) -> Dtypes:
        return dtypes_of(self.tensors)


def version_of(path: Path) -> int | None:
    """None if the file is not marked as a staged copy."""
    with path.open("rb", buffering=0) as stream:
        match = _MARK.match(stream.read(_MARK_BYTES), LENGTH_BYTES)
    return int(match[1]) if match else None


def encode_copy_header(
    source: FileIdentity, header: Header, layout: Mapping[str, StoredTensor], sums: Mapping[str, int], sha256: str
) -> bytes:
    """Its length does not depend on the sums, nor on the hash's digits."""
    tensors = [[t.name, str(t.dtype).removeprefix("torch."), t.shape, t.start, t.end] for t in header.tensors.values()]
    metadata = {
        "warmload.staged": str(FORMAT_VERSION),
        "warmload.source": json.dumps(_as_original(source)._asdict(), default=str),
        "warmload.sha256": "" if source.shards else sha256.zfill(_SHA256_DIGITS),
        "warmload.header": json.dumps([tensors, header.metadata, header.data_start, header.trailing_bytes]),
        "warmload.sums": "".join(f"{sums.get(name, 0):0{_SUM_DIGITS}x}" for name in sorted(layout)),
    }
    if header.gguf:
        metadata["warmload.gguf"] = json.dumps(header.gguf)
    return encode_header(layout.values(), metadata | {"warmload.seal": _seal(metadata, layout.values(), 0)})


def read_copy(path: Path) -> Copy:
    """Checks the header and the length. The values are checked as they are loaded."""
    file = FileIdentity.of(path)
    header = read_header(file)
    metadata = dict(header.metadata)
    seal = metadata.pop("warmload.seal", None)
    if header.trailing_bytes or seal != _seal(metadata, header.tensors.values(), header.data_start):
        raise DamagedCopyError("Its header has changed.")
    try:
        source, sums = json.loads(metadata["warmload.source"]), metadata["warmload.sums"]
        stamp_key = "generation" if metadata["warmload.staged"] == "1" else "stamp"
        return Copy(
            file,
            header.tensors,
            {
                name: int(sums[i * _SUM_DIGITS : (i + 1) * _SUM_DIGITS], 16)
                for i, name in enumerate(sorted(header.tensors))
            },
            Original(Path(source["path"]), source["size"], source["modified_ns"], source[stamp_key]),
            _decode_header(metadata),
            metadata["warmload.sha256"] or None,
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:  # Also a dtype that only a newer torch has.
        raise DamagedCopyError("Its description of the original cannot be read.") from error


def _as_original(file: FileIdentity) -> Original:
    return Original(file.path, file.size, file.modified_ns, file.stamp)


def _decode_header(description: Mapping[str, str]) -> Header:
    rows, metadata, data_start, trailing_bytes = json.loads(description["warmload.header"])
    tensors = {
        name: StoredTensor(name, getattr(torch, dtype), tuple(shape), start, end)
        for name, dtype, shape, start, end in rows
    }
    gguf = {
        name: GgufTensor(kind, tuple(shape), None if original_shape is None else tuple(original_shape))
        for name, (kind, shape, original_shape) in json.loads(description.get("warmload.gguf", "{}")).items()
    }
    return Header(tensors, metadata, data_start, trailing_bytes, gguf)


def _seal(metadata: Mapping[str, str], tensors: Iterable[StoredTensor], data_start: int) -> str:
    rows = sorted((t.name, str(t.dtype), t.shape, t.start - data_start) for t in tensors)
    return f"{zlib.crc32(json.dumps([metadata, rows]).encode()):08x}"
