"""A file of weights in any format and role, and the table of formats."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import PurePath

from ..common.errors import CheckpointError, IncompleteError, cut_short, explaining_os_errors
from ..common.typed import parse_path
from ..system.identity import FileIdentity
from ..system.stalls import unless_stalled
from .contents import Contents, identify, used_names
from .foreign import SNIFF_BYTES, ZIP_START, describe_foreign, format_of, is_gguf, is_safetensors
from .header import Header
from .index import is_index
from .integrity import require_no_known_damage
from .quantisation import describe_storage, quantisation_of
from .shards import header_of


@dataclass(frozen=True)
class Format:
    """A way of storing tensors in files."""

    name: str
    has_name: Callable[[str], bool]  # Whether a file's name is of this format.
    read_header: Callable[[FileIdentity], Header]  # It raises for a file that is foreign, short or damaged.
    is_streamed: bool  # Whether Warmload reads its tensors. Otherwise a web UI unpacks them.


def _check_pickle(file: FileIdentity) -> Header:
    """A first look, so that the cause of a refusal is known. It lists no tensors: only a web UI may unpickle."""

    def look() -> tuple[bytes, bool]:
        with file.path.open("rb") as stream:
            start = stream.read(SNIFF_BYTES)
            return start, start.startswith(ZIP_START) and not zipfile.is_zipfile(stream)  # Its directory comes last.

    require_no_known_damage(file)
    with explaining_os_errors(file.path):
        start, lacks_its_end = unless_stalled(file.path, look)
    if lacks_its_end:
        raise cut_short(file.path, "its end is missing")
    if format_of(start) not in (None, ".ckpt"):  # The oldest .ckpt files have no signature.
        error = CheckpointError if any(start) else IncompleteError
        raise error(f"{file.path.name} {describe_foreign(start, '.ckpt')}")
    return Header({}, {}, 0)


SAFETENSORS = Format("safetensors", is_safetensors, header_of, is_streamed=True)
SHARDS = Format("shards", is_index, header_of, is_streamed=True)
GGUF = Format(
    "GGUF",
    is_gguf,
    header_of,
    is_streamed=True,
)
PICKLE = Format("pickle", lambda name: True, _check_pickle, is_streamed=False)
FORMATS = (SAFETENSORS, SHARDS, GGUF, PICKLE)


def format_for(path: str | PurePath) -> Format:
    """The format that a web UI takes a file for, by its name."""
    name = PurePath(path).name
    return next(each for each in FORMATS if each.has_name(name))


def refuse_gguf(path: str | PathLike[str]) -> None:
    """For what hands out or casts values. It goes by the name, so that nothing is downloaded in vain."""
    if is_gguf(name := parse_path(path).name):
        raise CheckpointError(
            f"{name} is a GGUF file, whose blocks Warmload does not unpack into values. "
            "Load it in Forge or Neo, or use the model's safetensors version."
        )


@dataclass(frozen=True, eq=False)
class WeightFile:
    """One version of a file or a set of shards, with its tensor table and what that says of its role and family."""

    identity: FileIdentity
    format: Format
    header: Header

    @classmethod
    def read(cls, identity: FileIdentity, file_format: Format | None = None) -> "WeightFile":
        """Reads and checks the header. The format is by default the one that the name implies."""
        file_format = file_format or format_for(identity.path)
        return cls(identity, file_format, file_format.read_header(identity))

    @property
    def name(self) -> str:
        return self.identity.path.name

    @cached_property
    def contents(self) -> Contents:
        return replace(identify(self.header.shapes), quantisation=quantisation_of(self.header))

    @property
    def precision(self) -> str:
        """Of the tensors that a host may use, with their quantisation."""
        return describe_storage(self.header, self.used_names, self.contents.quantisation)

    @cached_property
    def used_names(self) -> list[str]:
        return used_names(self.header.tensors)
